//! Composite operators, which the passes decompose into simpler ones for a target that lacks their
//! kernels.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, flop_per_element};
use super::infer::{exactly, tensor};
use crate::{Result, Scalar, TensorType, Type};

/// Softmax along the last axis.
pub const SOFTMAX: Definition<()> = Definition {
    name: "softmax",
    attributes: |_| Ok(()),
    infer: |(), inputs| float_rows(inputs),
    kind: OpKind::Anchor,
    access: Access::Rowwise,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Normalizes,
    flops: flop_per_element,
};

/// The kinds of [`NORMALIZE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Norm {
    /// (x − mean) / √(variance + ε).
    Layer,
    /// x / √(mean(x²) + ε).
    Rms,
}

/// Layer norm or RMS norm along the last axis, with no scale or bias. The epsilon is an `f32`.
pub const NORMALIZE: Definition<(Norm, Scalar)> = Definition {
    name: "normalize",
    attributes: |visit| {
        let norms = [("layer", Norm::Layer), ("rms", Norm::Rms)];
        let norm = visit.choice(&norms, |(norm, _)| norm)?;
        Ok((norm, visit.named("epsilon", |(_, epsilon)| epsilon)?))
    },
    infer: |_, inputs| float_rows(inputs),
    kind: OpKind::Anchor,
    access: Access::Rowwise,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Normalizes,
    flops: flop_per_element,
};

/// The attributes of [`ATTENTION`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The `f32` that scores are multiplied by before the mask is added.
    pub scale: Scalar,
    /// Whether a row whose softmax is NaN, as when the mask is −∞ throughout, gets weights of 0.
    pub zero_nan_rows: bool,
}

/// Scaled dot-product attention. From `(query [.., S, D], key [.., T, D], value [.., T, E])` and
/// optionally `mask [.., S, T]` it gives `softmax(scale * query * keyᵀ + mask) * value`.
pub const ATTENTION: Definition<Attention> = Definition {
    name: "attention",
    attributes: |visit| {
        Ok(Attention {
            scale: visit.named("scale", |attention| &attention.scale)?,
            zero_nan_rows: visit.flag("zero_nan_rows", |attention| &attention.zero_nan_rows)?,
        })
    },
    infer: |_, inputs| {
        let (operands, mask) = match inputs {
            [operands @ .., mask] if operands.len() == 3 => (operands, Some(mask)),
            _ => (inputs, None),
        };
        let [query, key, value] = exactly(operands)?;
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
        if let Some(mask) = mask {
            require!(mask.shape == scores, "the mask is {mask}, not {scores}");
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

fn float_rows(inputs: &[&TensorType]) -> Result<Type> {
    let [input] = exactly(inputs)?;
    require!(
        input.dtype.is_float() && input.rank() > 0,
        "takes floats with at least one axis, not {input}"
    );
    Ok(input.clone().into())
}
