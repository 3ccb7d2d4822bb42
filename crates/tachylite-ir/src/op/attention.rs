//! Attention, over tensors and over a paged KV cache. Both are composites.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind};
use super::infer::{tensor, typed};
use crate::{DType, Dim, Result, Scalar, Shape, TensorType, Type, bail};

/// The attributes of [`ATTENTION`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The `f32` that scores are multiplied by before the mask is added.
    pub scale: Scalar,
    /// An `f32` that bounds the scaled scores: each x becomes `softcap * tanh(x / softcap)`.
    pub softcap: Option<Scalar>,
    /// Whether a row whose softmax is NaN, as when the mask is −∞ throughout, gets weights of 0.
    pub zero_nan_rows: bool,
}

/// Scaled dot-product attention. From `(query [.., S, D], key [.., T, D], value [.., T, E])` and
/// optionally `mask [.., S, T]` it gives `softmax(scale * query * keyᵀ + mask) * value`.
///
/// After the mask may come `sinks [.., S, 1]`: for each row, one more score that draws weight but has
/// no value.
pub const ATTENTION: Definition<Attention> = Definition {
    name: "attention",
    attributes: |visit| {
        Ok(Attention {
            scale: visit.named("scale", |attention| &attention.scale)?,
            softcap: visit.optional("softcap", None, |attention| &attention.softcap)?,
            zero_nan_rows: visit.flag("zero_nan_rows", |attention| &attention.zero_nan_rows)?,
        })
    },
    infer: |_, inputs| {
        let (&[query, key, value, ref extras @ ..], 3..=5) = (inputs, inputs.len()) else {
            bail!(InvalidModel, "takes 3 to 5 inputs, not {}", inputs.len());
        };
        let rank = query.rank();
        let alike = |input: &&TensorType| input.dtype == query.dtype && input.rank() == rank;
        require!(
            query.dtype.is_float()
                && rank >= 2
                && inputs.iter().all(alike)
                && query.shape.with(rank - 2, 0) == key.shape.with(rank - 2, 0)
                && key.shape[..rank - 1] == value.shape[..rank - 1],
            "the query {query}, key {key} and value {value} do not fit together"
        );
        let scores = query.shape.with(rank - 1, &key.shape[rank - 2]);
        if let Some(mask) = extras.first() {
            require!(mask.shape == scores, "the mask is {mask}, not {scores}");
        }
        if let Some(sinks) = extras.get(1) {
            let rows = scores.with(rank - 1, 1);
            require!(sinks.shape == rows, "the sinks are {sinks}, not {rows}");
        }
        let shape = query.shape.with(rank - 1, &value.shape[rank - 1]);
        Ok(tensor(query.dtype, shape))
    },
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::IfSmall,
    half_precision: |_| HalfPrecision::Always,
    flops: |_, inputs, elements| {
        let (query, key) = (inputs[0], inputs[1]);
        (query.shape.count() + elements) * &key.shape[key.rank() - 2] * 2
    },
};

/// The attributes of [`PAGED_ATTENTION`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PagedAttention {
    /// As for [`Attention`].
    pub scale: Scalar,
    /// As for [`Attention`].
    pub softcap: Option<Scalar>,
    /// The slots in a block. It is a power of two.
    pub block_size: usize,
    /// Whether a query sees no key after its own position.
    pub causal: bool,
    /// A query sees no key that lies this far before it, or farther.
    pub window: Option<usize>,
    /// Whether a bias follows the lengths among the inputs.
    pub has_bias: bool,
    /// Whether the last input is the sinks.
    pub has_sinks: bool,
}

/// The inputs of [`PAGED_ATTENTION`] by name, or anything that there is one of for each.
#[derive(Clone, Copy, Debug)]
pub struct PagedInputs<T> {
    /// `[B, H, S, D]`: the last `S` positions of each of `B` sequences.
    pub query: T,
    /// `[slots, G, D]`. Each of the `G` heads is shared by `H / G` neighbouring heads of the query.
    pub keys: T,
    /// `[slots, G, E]`.
    pub values: T,
    /// `i32[B, W]`. Position `j` of sequence `b` is in slot
    /// `block_table[b, j / block_size] * block_size + j % block_size`.
    pub block_table: T,
    /// `i32[B]`: the positions that each sequence has, those of the query included.
    pub lengths: T,
    /// `[B, H, S, W * block_size]`, which is added to the scores.
    pub bias: Option<T>,
    /// `[B, H, S, 1]`, as for [`ATTENTION`].
    pub sinks: Option<T>,
}

impl PagedAttention {
    /// Names the inputs, if there are as many as the attributes say.
    pub fn inputs<T>(&self, inputs: impl IntoIterator<Item = T>) -> Result<PagedInputs<T>> {
        let count = 5 + usize::from(self.has_bias) + usize::from(self.has_sinks);
        let mut inputs = Vec::from_iter(inputs);
        let given = inputs.len();
        let sinks = inputs.pop_if(|_| self.has_sinks);
        let bias = inputs.pop_if(|_| self.has_bias);
        let Ok([query, keys, values, block_table, lengths]) = <[T; 5]>::try_from(inputs) else {
            bail!(InvalidModel, "takes {count} inputs, not {given}");
        };
        Ok(PagedInputs {
            query,
            keys,
            values,
            block_table,
            lengths,
            bias,
            sinks,
        })
    }
}

/// Attention over a KV cache that is kept in blocks, as in vLLM. The cache's length is data, so one
/// binding serves every token, and sequences of different lengths share a step.
///
/// It takes [`PagedInputs`], and gives `[B, H, S, E]`. Query `i` is at position `length - S + i`. What a
/// slot or the bias holds beyond a sequence's length does not matter, even if it is NaN. A query that sees no
/// key, or only keys whose bias is −∞, gives 0. Lengths and block numbers are clamped into their ranges.
pub const PAGED_ATTENTION: Definition<PagedAttention> = Definition {
    name: "paged_attention",
    attributes: |visit| {
        Ok(PagedAttention {
            scale: visit.named("scale", |attention| &attention.scale)?,
            softcap: visit.optional("softcap", None, |attention| &attention.softcap)?,
            block_size: visit.named("block_size", |attention| &attention.block_size)?,
            causal: visit.flag("causal", |attention| &attention.causal)?,
            window: visit.optional("window", None, |attention| &attention.window)?,
            has_bias: visit.flag("bias", |attention| &attention.has_bias)?,
            has_sinks: visit.flag("sinks", |attention| &attention.has_sinks)?,
        })
    },
    infer: infer_paged,
    kind: OpKind::Anchor,
    access: Access::Contraction,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::FollowsInputs,
    // The lengths are not known, so this counts full tables.
    flops: |attention, inputs, elements| {
        (inputs[0].shape.count() + elements) * &inputs[3].shape[1] * attention.block_size * 2
    },
};

fn infer_paged(attention: &PagedAttention, inputs: &[&TensorType]) -> Result<Type> {
    let inputs = attention.inputs(inputs.iter().copied())?;
    let (query, keys, values) = (inputs.query, inputs.keys, inputs.values);
    let (table, block_size) = (inputs.block_table, attention.block_size);
    let ([batch, heads, rows, depth], [slots, shared, key_depth], [.., width], [_, blocks]) = (
        &query.shape[..],
        &keys.shape[..],
        &values.shape[..],
        &table.shape[..],
    ) else {
        bail!(
            InvalidModel,
            "the query {query}, keys {keys} and block table {table} need 4, 3 and 2 axes"
        );
    };
    let is_shared = |count: i64| count > 0 && heads.is_multiple_of(count as usize);
    require!(
        query.dtype.is_float()
            && keys.dtype == query.dtype
            && key_depth == depth
            && shared.as_constant().is_some_and(is_shared)
            && *values == typed(query.dtype, keys.shape.with(2, width)),
        "the query {query}, keys {keys} and values {values} do not fit together"
    );
    require!(
        block_size.is_power_of_two()
            && block_size <= 1 << 30
            && slots.is_multiple_of(block_size)
            && *slots != 0,
        "{slots} slots are not whole blocks of {block_size}, or that is no power of two"
    );
    let indices = |shape: &[&Dim]| typed(DType::I32, shape.iter().copied().cloned().collect());
    let scores = |keys: Dim| typed(query.dtype, query.shape.with(3, keys));
    for (name, given, expected) in [
        ("block table", Some(table), indices(&[batch, blocks])),
        ("lengths", Some(inputs.lengths), indices(&[batch])),
        ("bias", inputs.bias, scores(blocks * block_size)),
        ("sinks", inputs.sinks, scores(Dim::ONE)),
    ] {
        if let Some(given) = given {
            require!(
                *given == expected,
                "the {name} must be {expected}, not {given}"
            );
        }
    }
    let shape = Shape::new([batch, heads, rows, width].map(Dim::clone));
    Ok(tensor(query.dtype, shape))
}
