//! The module of a paged step: the model paged, cut down to the last token's logits, and batched.

use std::sync::Arc;

use tachylite_frontend::decompose_recurrent;
use tachylite_ir::{Dim, Module, Op, Reduction, Result, Shape, Sizes, Symbol, ensure};
use tachylite_passes::{DecoderInput, PagedSizes, Pipeline, page_decoder, vmap};

use super::blocks::BLOCK_SIZE;
use super::prediction::LOGITS;
use crate::state::with_last_row;

/// The parameters of a paged step that come before its pools: lengths, block tables and state rows.
pub(super) const TABLES: usize = 3;

/// The shape in a step of so many sequences of what has this shape for each.
pub(super) fn with_batch(count: usize, shape: &[usize]) -> Vec<usize> {
    let batch = (count > 1).then_some(count);
    batch.into_iter().chain(shape.iter().copied()).collect()
}

/// The sizes that a paged step has besides the model's own, whose symbols come after the model's.
#[derive(Clone, Copy)]
pub(super) struct StepSizes<Size> {
    pub sequences: Size,
    pub table_width: Size,
    pub blocks: Size,
    pub states: Size,
}

impl StepSizes<usize> {
    const TYPICAL: Self = Self {
        sequences: 8,
        table_width: 16,
        blocks: 16,
        states: 4,
    };

    /// Appends the sizes to the model's, and returns their symbols.
    pub fn append_to(self, Sizes(sizes): &mut Sizes) -> StepSizes<Dim> {
        let mut append = |size: usize| {
            sizes.push(size as i64);
            Dim::from(Symbol(sizes.len() as u32 - 1))
        };
        StepSizes {
            sequences: append(self.sequences),
            table_width: append(self.table_width),
            blocks: append(self.blocks),
            states: append(self.states),
        }
    }
}

/// The rewrite of an optimised model into a paged step.
///
/// The step has the parameters that [`page_decoder`] lists. It gives the
/// [predictions](super::prediction), and then the pools.
#[derive(Clone, PartialEq)]
pub(crate) struct PagedStep {
    pub(super) roles: Arc<[DecoderInput]>,
    /// The position of the logits among the model's outputs.
    pub(super) logits: usize,
    /// Whether the tables, the tokens and the predictions have a leading axis of sequences.
    pub(super) is_batch: bool,
}

impl PagedStep {
    pub fn apply(&self, module: &Module, hints: &mut Sizes, pipeline: Pipeline) -> Result<Module> {
        let is_hinted = |symbol: &Symbol| (symbol.0 as usize) < hints.0.len();
        ensure!(
            module.symbols().iter().all(is_hinted),
            Unsupported,
            "a shape depends on computed data"
        );
        let dims = StepSizes::TYPICAL.append_to(hints);
        let sizes = PagedSizes {
            block_size: BLOCK_SIZE,
            table_width: dims.table_width,
            blocks: dims.blocks,
            states: dims.states,
        };
        // A model that draws random numbers has a last parameter for their seed.
        let mut roles = self.roles.to_vec();
        roles.resize(module.parameters().len(), DecoderInput::Other);
        let module = self.without_other_outputs(module, pipeline)?;
        let module = page_decoder(&module, &roles, self.logits, &sizes)?;
        let module = with_likeliest_token(with_last_row(&module, LOGITS, pipeline)?)?;
        if !self.is_batch {
            return Ok(module);
        }
        let mut is_mapped = vec![false; module.parameters().len()];
        is_mapped[..TABLES].fill(true);
        let kept = (roles.iter().rev()).filter(|role| role.stays_a_parameter());
        for (is_mapped, role) in is_mapped.iter_mut().rev().zip(kept) {
            *is_mapped = *role == DecoderInput::Tokens;
        }
        // Batching has no rule for a recurrent layer, whose one step needs no loop.
        let module = decompose_recurrent(&module, &|_, _| true)?;
        vmap(&module, &is_mapped, &dims.sequences)
    }

    /// The module with the logits in place of each output that a decoder ignores. Attention whose weights
    /// were an output can only then be recognised.
    fn without_other_outputs(&self, module: &Module, pipeline: Pipeline) -> Result<Module> {
        let mut outputs = vec![module.outputs()[self.logits]; module.outputs().len()];
        for role in self.roles.iter() {
            if let DecoderInput::Cache { output, .. } | DecoderInput::Recurrent { output } = *role {
                outputs[output] = module.outputs()[output];
            }
        }
        let mut pruned = module.clone();
        pruned.set_outputs(&outputs)?;
        match outputs == module.outputs() {
            true => Ok(pruned),
            false => pipeline.optimize(&pruned),
        }
    }
}

/// The module with its logits as a vector, followed by the index and the value of the highest.
fn with_likeliest_token(mut module: Module) -> Result<Module> {
    let mut outputs = module.outputs().to_vec();
    let ty = module.ty(outputs[LOGITS]).clone();
    let count = ty.shape.count();
    ensure!(
        ty.dtype.is_float() && ty.shape.last() == Some(&count) && count != 0,
        Unsupported,
        "the logits are {ty}, and not one row of floats"
    );
    let logits = module.add(Op::Reshape(Shape::new([count])), &[outputs[LOGITS]])?;
    let (largest, count) = (true, Dim::ONE);
    let token = module.add(Op::TopK { largest, count }, &[logits])?;
    let (reduction, axes) = (Reduction::Max, vec![0]);
    let highest = module.add(Op::Reduce { reduction, axes }, &[logits])?;
    outputs.splice(..1, [logits, token, highest]);
    module.set_outputs(&outputs)?;
    Ok(module)
}
