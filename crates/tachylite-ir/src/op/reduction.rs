//! Reductions: along whole axes, under a sliding window, and as a prefix scan.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::{check_axis, exactly, tensor};
use crate::{DType, Dim, Result, Scalar, ScalarOp, TensorType, Window};

/// A window of up to so many elements can sum values of 1,000 in `f16`, so ordinary pooling does not
/// keep what follows it in `f32`.
const SMALL_WINDOW: usize = 64;

/// A way to combine numbers. Floats accumulate in at least `f32`, and NaN propagates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum; 0 of nothing.
    Sum,
    /// The sum divided by the count, for floats only; NaN of nothing.
    Mean,
    /// The product; 1 of nothing.
    Product,
    /// The smallest; the type's highest value of nothing.
    Min,
    /// The largest; the type's lowest value of nothing.
    Max,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: [Self; 5] = [Self::Sum, Self::Mean, Self::Product, Self::Min, Self::Max];

    /// The name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    /// The operator that combines the running value with one more element.
    pub fn combiner(self) -> ScalarOp {
        match self {
            Self::Sum | Self::Mean => ScalarOp::Add,
            Self::Product => ScalarOp::Mul,
            Self::Min => ScalarOp::Min,
            Self::Max => ScalarOp::Max,
        }
    }

    /// The value that the reduction starts from.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum | Self::Mean => Scalar::from_i64(dtype, 0),
            Self::Product => Scalar::from_i64(dtype, 1),
            Self::Min => Scalar::highest(dtype),
            Self::Max => Scalar::lowest(dtype),
        }
    }
}

/// Combines the elements along some axes, which are in increasing order. The result lacks those axes.
pub const REDUCE: Definition<(Reduction, Vec<usize>)> = Definition {
    name: "reduce",
    attributes: |visit| {
        let reduction = visit.positional(|(reduction, _)| reduction)?;
        Ok((reduction, visit.named("axes", |(_, axes)| axes)?))
    },
    infer: |(reduction, axes), inputs| {
        let [input] = exactly(inputs)?;
        require!(
            input.dtype.is_float() || (input.dtype.is_integer() && *reduction != Reduction::Mean),
            "cannot take the {} of {input}",
            reduction.name()
        );
        require!(
            axes.is_sorted_by(|left, right| left < right),
            "the axes {axes:?} do not increase"
        );
        axes.iter().try_for_each(|&axis| check_axis(input, axis))?;
        let kept = (0..input.rank()).filter(|axis| !axes.contains(axis));
        let shape = kept.map(|axis| input.shape[axis].clone());
        Ok(tensor(input.dtype, shape.collect()))
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |(reduction, _)| match reduction {
        Reduction::Sum | Reduction::Product => HalfPrecision::MayOverflow,
        Reduction::Mean | Reduction::Min | Reduction::Max => HalfPrecision::FollowsInputs,
    },
    flops: |_, inputs, _| inputs[0].shape.count(),
};

/// Pooling: the sum or the maximum of the elements under a sliding window. Padding takes no part.
/// Every axis has a window, and [`Window::UNIT`] leaves its axis alone.
pub const WINDOW_REDUCE: Definition<(Reduction, Vec<Window>)> = Definition {
    name: "window_reduce",
    attributes: |visit| {
        let reduction = visit.positional(|(reduction, _)| reduction)?;
        Ok((reduction, visit.positional(|(_, windows)| windows)?))
    },
    infer: |(reduction, windows), inputs| {
        let [input] = exactly(inputs)?;
        require!(
            matches!(reduction, Reduction::Sum | Reduction::Max) && input.dtype != DType::Bool,
            "cannot take a windowed {} of {input}",
            reduction.name()
        );
        require!(
            windows.len() == input.rank(),
            "{} windows do not fit {input}",
            windows.len()
        );
        let sizes = windows.iter().zip(input.shape.iter());
        let shape = sizes.map(|(window, size)| window.checked_output_size(size));
        Ok(tensor(input.dtype, shape.collect::<Result<_>>()?))
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::IfSmall,
    half_precision: |(reduction, windows)| {
        let sizes = windows.iter().map(|window| window.size);
        match *reduction == Reduction::Sum && sizes.fold(1, usize::saturating_mul) > SMALL_WINDOW {
            true => HalfPrecision::MayOverflow,
            false => HalfPrecision::FollowsInputs,
        }
    },
    flops: |(_, windows), _, elements| {
        elements * windows.iter().map(|window| window.size).product::<Dim>()
    },
};

/// An inclusive prefix scan: combines each element with all those before it along the last axis, by a
/// reduction other than the mean.
pub const SCAN: Definition<Reduction> = Definition {
    name: "scan",
    attributes: |visit| visit.positional(|reduction| reduction),
    infer: |&reduction, inputs| {
        let [input] = exactly(inputs)?;
        check_running(input, reduction)?;
        Ok(input.clone().into())
    },
    kind: OpKind::Anchor,
    access: Access::Rowwise,
    folding: Folding::Always,
    half_precision: |reduction| match reduction {
        Reduction::Sum | Reduction::Product => HalfPrecision::MayOverflow,
        Reduction::Mean | Reduction::Min | Reduction::Max => HalfPrecision::Never,
    },
    flops: no_flops,
};

/// Checks that numbers can be combined one at a time, with no final step.
pub(super) fn check_running(input: &TensorType, reduction: Reduction) -> Result<()> {
    require!(
        input.dtype != DType::Bool && input.rank() > 0 && reduction != Reduction::Mean,
        "cannot keep a running {} of {input}",
        reduction.name()
    );
    Ok(())
}
