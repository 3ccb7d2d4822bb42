//! The attributes of operators.

use crate::{DType, Dim, Scalar, ScalarOp};

/// The positions `start + i * step` for `i` below `length`, all of which must exist.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    /// The axis that is sliced.
    pub axis: usize,
    /// The first position.
    pub start: Dim,
    /// The number of positions.
    pub length: Dim,
    /// The distance between positions; negative to go backwards.
    pub step: i64,
}

/// Positions added at the ends of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Padding {
    /// How many come before the first element.
    pub before: Dim,
    /// How many come after the last.
    pub after: Dim,
}

impl Padding {
    /// No padding.
    pub const NONE: Self = Self {
        before: Dim::ZERO,
        after: Dim::ZERO,
    };

    pub(crate) fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        Self {
            before: map(&self.before),
            after: map(&self.after),
        }
    }
}

/// A window sliding along one axis: tap `k` of output `i` reads position
/// `i * stride + k * dilation - padding.before`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The number of taps.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// Positions outside the input that windows may cover, never negative.
    pub padding: Padding,
}

impl Window {
    /// The window that passes an axis through.
    pub const UNIT: Self = Self {
        size: 1,
        stride: 1,
        dilation: 1,
        padding: Padding::NONE,
    };

    /// The distance from the first tap to just past the last.
    pub fn span(&self) -> Dim {
        (Dim::from(self.size) - 1) * self.dilation + 1
    }

    /// The number of windows that fit along an axis of the given size.
    pub fn output_size(&self, input: &Dim) -> Dim {
        let padded = input + &self.padding.before + &self.padding.after;
        (padded - self.span()).div_floor(self.stride) + 1
    }

    pub(crate) fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        Self {
            padding: self.padding.map_dims(map),
            ..*self
        }
    }
}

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

    /// The operator that folds one more element in.
    pub fn combiner(self) -> ScalarOp {
        match self {
            Self::Sum | Self::Mean => ScalarOp::Add,
            Self::Product => ScalarOp::Mul,
            Self::Min => ScalarOp::Min,
            Self::Max => ScalarOp::Max,
        }
    }

    /// The value that the fold starts from.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum | Self::Mean => Scalar::from_i64(dtype, 0),
            Self::Product => Scalar::from_i64(dtype, 1),
            Self::Min => Scalar::highest(dtype),
            Self::Max => Scalar::lowest(dtype),
        }
    }
}

/// The attributes of [`Op::Conv`](crate::Op::Conv). Padding reads as 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// One window for each spatial axis, of the weights' size along it.
    pub windows: Vec<Window>,
    /// The number of independent groups that the channels are split into.
    pub groups: usize,
    /// Where the channels are.
    pub layout: ConvLayout,
    /// As for [`Op::MatMul`](crate::Op::MatMul).
    pub accumulator: DType,
}

/// The order of a convolution's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvLayout {
    /// Input and result `[batch, channels, spatial..]`, weights `[out, in / groups, spatial..]`.
    ChannelsFirst,
    /// Input and result `[batch, spatial.., channels]`, weights `[out, spatial.., in / groups]`.
    ChannelsLast,
}

impl ConvLayout {
    /// The channel axis of a tensor of the given rank.
    pub fn channel_axis(self, rank: usize) -> usize {
        match self {
            Self::ChannelsFirst => 1,
            Self::ChannelsLast => rank - 1,
        }
    }

    /// The spatial axes of a tensor of the given rank.
    pub fn spatial_axes(self, rank: usize) -> std::ops::Range<usize> {
        match self {
            Self::ChannelsFirst => 2..rank,
            Self::ChannelsLast => 1..rank - 1,
        }
    }
}

/// The kinds of [`Op::Normalize`](crate::Op::Normalize).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Norm {
    /// (x − mean) / √(variance + ε).
    Layer,
    /// x / √(mean(x²) + ε).
    Rms,
}

/// The attributes of [`Op::Attention`](crate::Op::Attention).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The `f32` that scores are multiplied by before the mask is added.
    pub scale: Scalar,
    /// Whether a row whose softmax is NaN, as when the mask is −∞ throughout, gets weights of 0.
    pub zero_nan_rows: bool,
}
