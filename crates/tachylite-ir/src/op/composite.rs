//! Softmax, norms, determinants and inverses: composite operators, which the passes decompose into
//! simpler ones for a target that lacks their kernels.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, flop_per_element};
use super::infer::exactly;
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

/// The logarithm of the softmax, which is accurate even where that underflows or rounds to 1.
pub const LOG_SOFTMAX: Definition<()> = Definition {
    name: "log_softmax",
    half_precision: |_| HalfPrecision::MayOverflow,
    ..SOFTMAX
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

/// `[batch.., N, N]`: the determinant of each matrix of `f32` or `f64`. `N` is a constant.
pub const DETERMINANT: Definition<()> = Definition {
    name: "determinant",
    infer: |(), inputs| {
        let input = square_matrices(inputs)?;
        Ok(TensorType::new(input.dtype, &input.shape[..input.rank() - 2]).into())
    },
    ..INVERSE
};

/// The inverse of each such matrix. That of a singular one is not finite.
pub const INVERSE: Definition<()> = Definition {
    name: "inverse",
    attributes: |_| Ok(()),
    infer: |(), inputs| Ok(square_matrices(inputs)?.clone().into()),
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::IfSmall,
    half_precision: |_| HalfPrecision::Never,
    flops: |_, inputs, _| inputs[0].shape.count() * &inputs[0].shape[inputs[0].rank() - 1],
};

fn square_matrices<'a>(inputs: &[&'a TensorType]) -> Result<&'a TensorType> {
    let [input] = exactly(inputs)?;
    let is_square = match &input.shape[..] {
        [.., rows, columns] => rows == columns && rows.as_constant().is_some(),
        _ => false,
    };
    require!(
        is_square && input.dtype.is_float() && input.dtype.bits() >= 32,
        "takes square matrices of f32 or f64, of a fixed size, not {input}"
    );
    Ok(input)
}

fn float_rows(inputs: &[&TensorType]) -> Result<Type> {
    let [input] = exactly(inputs)?;
    require!(
        input.dtype.is_float() && input.rank() > 0,
        "takes floats with at least one axis, not {input}"
    );
    Ok(input.clone().into())
}
