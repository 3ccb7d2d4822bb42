//! Paging: turns one step of a decoder into a module whose KV cache is kept in blocks, and whose length
//! is data.
//!
//! An exporter writes `present = concat(past, new)`, attends over that under a mask, and derives positions
//! from shapes, so every token has new shapes. The paged module has the same shapes for every token.
//!
//! | step | what it does |
//! |---|---|
//! | [`inputs`] | Replaces the mask and the positions by their formulas, for one unpadded sequence. |
//! | [`cache`] | Writes the new rows into a pool, and makes attention read that. [`band`] finds its mask's form. |
//! | [`padding`] | Turns whatever still depends on the past length into data. |

mod band;
mod cache;
mod causality;
mod inputs;
mod padding;

use tachylite_ir::{DType, Dim, Module, Op, Result, ValueId, bail};

pub use self::causality::is_causal;
use crate::users::Users;

/// What a parameter of a decoder is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DecoderInput {
    /// The new tokens, along the last axis.
    Tokens,
    /// A 1 for every token so far.
    Mask,
    /// The positions of the new tokens, along the last axis.
    Positions,
    /// The number of earlier tokens.
    PastLength,
    /// Keys or values of the earlier tokens.
    Cache {
        /// The output that has those of the new tokens too.
        output: usize,
        /// The axis of the positions.
        axis: usize,
        /// The type of the pool, unless the model widens the output from a narrower one.
        dtype: DType,
    },
    /// A state of a fixed size, such as a convolution's or linear attention's.
    Recurrent {
        /// The output that is its next value.
        output: usize,
    },
    /// Anything else. It stays a parameter.
    Other,
}

impl DecoderInput {
    /// Whether it is fed from an output of the step before.
    pub fn is_state(&self) -> bool {
        matches!(self, Self::Cache { .. } | Self::Recurrent { .. })
    }

    /// Whether the paged module still takes it.
    pub fn stays_a_parameter(&self) -> bool {
        matches!(self, Self::Tokens | Self::Other)
    }
}

/// The sizes of a paged module's own parameters.
#[derive(Clone, Debug)]
pub struct PagedSizes {
    /// The slots in a block.
    pub block_size: usize,
    /// The entries of the block table.
    pub table_width: Dim,
    /// The blocks in each pool of keys or values.
    pub blocks: Dim,
    /// The rows in each pool of recurrent states.
    pub states: Dim,
}

/// The lengths of a step, in terms of the module's own symbols.
struct Lengths {
    past: Dim,
    new: Dim,
}

impl Lengths {
    fn total(&self) -> Dim {
        &self.past + &self.new
    }
}

/// The paged form of an optimised decoder of one sequence, or `Unsupported` with the reason why it
/// has none. There is one of `inputs` for each parameter. The result has these parameters:
///
/// 1. `i32[1]`, the sequence's length with the new tokens;
/// 2. `i32[1, table_width]`, its block table;
/// 3. `i32[2]`, the row that holds its recurrent states, and the row for the next ones;
/// 4. a pool for each cache, `[slots, heads, features]`, or recurrent state, `[states, ..]`;
/// 5. the tokens and the other inputs, in their order.
///
/// Its outputs are the `logits`, and then the pools.
pub fn page_decoder(
    module: &Module,
    inputs: &[DecoderInput],
    logits: usize,
    sizes: &PagedSizes,
) -> Result<Module> {
    let (module, lengths) = inputs::substitute(module, inputs)?;
    let module = cache::page(&module, inputs, logits, &lengths, sizes)?;
    let originals = &module.parameters()[module.parameters().len() - inputs.len()..];
    let replaced = (originals.iter().zip(inputs)).filter(|(_, input)| !input.stays_a_parameter());
    let module = without_parameters(&module, replaced.map(|(&value, _)| value).collect())?;
    padding::past_as_data(&module, &lengths, &(&sizes.table_width * sizes.block_size))
}

fn without_parameters(module: &Module, dropped: Vec<ValueId>) -> Result<Module> {
    let users = Users::new(module);
    let mut result = Module::new(module.name());
    let mut copies = vec![None; module.len()];
    let copies_of = |values: &[ValueId], copies: &[Option<ValueId>]| {
        Vec::from_iter(values.iter().filter_map(|value| copies[value.index()]))
    };
    for (value, instruction) in module.iter() {
        match &instruction.op {
            Op::Parameter { name, .. } if dropped.contains(&value) => {
                if users.count(value) > 0 {
                    bail!(Unsupported, "{name:?} is read by more than attention");
                }
            }
            op => {
                let (origin, inputs) = (&instruction.origin, &instruction.inputs);
                let copy = result.add_from(origin.clone(), op.clone(), &copies_of(inputs, &copies));
                copies[value.index()] = Some(copy?);
            }
        }
    }
    result.set_outputs(&copies_of(module.outputs(), &copies))?;
    Ok(result)
}
