//! The operators.
//!
//! The set is closed and small: importers lower to it, so a target needs only a few kernel
//! families. Broadcasts are explicit and types are never promoted.

use std::sync::Arc;

use crate::{Constant, DType, Dim, Fused, Module, Scalar, ScalarOp, Shape, TensorType};

/// What an instruction does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// An input of the module. Arguments bind to parameters in order.
    Parameter {
        /// The name that users and error messages know it by.
        name: Arc<str>,
        /// Its type.
        ty: TensorType,
    },
    /// A constant.
    Literal(Constant),
    /// The vector 0, 1, 2, ...
    Iota {
        /// The element type, a number.
        dtype: DType,
        /// The number of elements.
        length: Dim,
    },
    /// The value of a dim, as an `i64` with no axes.
    DimValue(Dim),

    /// The same elements, in row-major order, under another shape.
    Reshape(Shape),
    /// Reorders axes: axis `i` of the result is axis `permutation[i]` of the input.
    Transpose(Vec<usize>),
    /// Repeats axes of size 1 to reach a shape of the same rank.
    Broadcast(Shape),
    /// Evenly spaced positions along one axis.
    Slice(Slice),

    /// A scalar operator on inputs of one shape.
    Elementwise(ScalarOp),

    /// Joins one or more inputs along an axis.
    Concat {
        /// The axis.
        axis: usize,
    },
    /// Surrounds the input with a constant.
    Pad {
        /// What to add to each axis, never negative.
        padding: Vec<Padding>,
        /// The constant.
        value: Scalar,
    },
    /// `(data, indices)`: replaces an axis of the data by the axes of the `i32` or `i64` indices.
    /// A negative index counts from the end, and one still out of range is clamped. Gathering from
    /// an empty axis gives zeros.
    Gather {
        /// The axis of the data.
        axis: usize,
    },

    /// Combines the elements along some axes, which the result lacks.
    Reduce {
        /// How to combine.
        reduction: Reduction,
        /// The axes, in increasing order.
        axes: Vec<usize>,
    },
    /// Combines the elements under a sliding window. Padding takes no part.
    WindowReduce {
        /// How to combine: [`Reduction::Sum`] or [`Reduction::Max`].
        reduction: Reduction,
        /// The window along every axis; [`Window::UNIT`] leaves an axis alone.
        windows: Vec<Window>,
    },

    /// `[batch.., M, K] x [batch.., K, N]`, or `[batch.., M, K] x [K, N]`.
    MatMul {
        /// The type of the sums, and of the result if it is an integer type. Float results have
        /// the inputs' type. Integer inputs may differ in type; float inputs may not.
        accumulator: DType,
    },
    /// `(input, weights)`: a grouped convolution over any number of spatial axes.
    Conv(Conv),

    /// Softmax along the last axis.
    Softmax,
    /// Normalises along the last axis, with no scale or bias.
    Normalize {
        /// Whether the mean is removed first.
        norm: Norm,
        /// The `f32` added to the mean square before its root is taken.
        epsilon: Scalar,
    },
    /// `(query [.., S, D], key [.., T, D], value [.., T, E])` and optionally `mask [.., S, T]`:
    /// `softmax(scale * query * keyᵀ + mask) * value`.
    Attention(Attention),

    /// `(condition, inputs..)`: runs one of two modules on the inputs. Gives a tuple.
    If {
        /// Runs if the condition, one `bool`, is true.
        then_branch: Arc<Module>,
        /// Runs otherwise.
        else_branch: Arc<Module>,
    },
    /// `(trip limit, condition, carried.., invariant..)`: runs the body while the condition holds,
    /// at most `trip limit` times. Gives the tuple of the last carried values.
    Loop {
        /// Maps `(trip number, carried.., invariant..)` to `(condition, carried..)`. The limit and
        /// the trip number are `i64`s with no axes.
        body: Arc<Module>,
    },
    /// Runs the first module whose parameters have the inputs' actual shapes. Gives a tuple.
    SelectModule {
        /// The candidates, whose shapes are constant wherever the inputs' differ from them.
        modules: Vec<Arc<Module>>,
        /// The types of the results, in terms of the inputs' symbols.
        results: Vec<TensorType>,
    },
    /// Runs a module on one of the program's targets. Gives a tuple.
    RunOnTarget {
        /// The position in the list of targets.
        target_id: usize,
        /// The module.
        body: Arc<Module>,
    },
    /// One member of a tuple.
    GetTupleElem {
        /// Its position.
        index: usize,
    },

    /// One kernel of a lowered module.
    Fused(Arc<Fused>),
}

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

    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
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

    fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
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

/// The attributes of [`Op::Conv`]. Padding reads as 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// One window for each spatial axis, of the weights' size along it.
    pub windows: Vec<Window>,
    /// The number of independent groups that the channels are split into.
    pub groups: usize,
    /// Where the channels are.
    pub layout: ConvLayout,
    /// As for [`Op::MatMul`].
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

/// The kinds of [`Op::Normalize`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Norm {
    /// (x − mean) / √(variance + ε).
    Layer,
    /// x / √(mean(x²) + ε).
    Rms,
}

/// The attributes of [`Op::Attention`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The `f32` that scores are multiplied by before the mask is added.
    pub scale: Scalar,
    /// Whether a row whose softmax is NaN, as when the mask is −∞ throughout, gets weights of 0.
    pub zero_nan_rows: bool,
}

impl Op {
    /// The name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Parameter { .. } => "parameter",
            Self::Literal(_) => "literal",
            Self::Iota { .. } => "iota",
            Self::DimValue(_) => "dim_value",
            Self::Reshape(_) => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Broadcast(_) => "broadcast",
            Self::Slice(_) => "slice",
            Self::Elementwise(op) => op.name(),
            Self::Concat { .. } => "concat",
            Self::Pad { .. } => "pad",
            Self::Gather { .. } => "gather",
            Self::Reduce { .. } => "reduce",
            Self::WindowReduce { .. } => "window_reduce",
            Self::MatMul { .. } => "matmul",
            Self::Conv(_) => "conv",
            Self::Softmax => "softmax",
            Self::Normalize { .. } => "normalize",
            Self::Attention(_) => "attention",
            Self::If { .. } => "if",
            Self::Loop { .. } => "loop",
            Self::SelectModule { .. } => "select_module",
            Self::RunOnTarget { .. } => "run_on_target",
            Self::GetTupleElem { .. } => "get_tuple_elem",
            Self::Fused(_) => "fused",
        }
    }

    /// Whether the operator takes no inputs.
    pub fn is_source(&self) -> bool {
        matches!(
            self,
            Self::Parameter { .. } | Self::Literal(_) | Self::Iota { .. } | Self::DimValue(_)
        )
    }

    /// Whether the operator only changes how its input is indexed.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape(_) | Self::Transpose(_) | Self::Broadcast(_) | Self::Slice(_)
        )
    }

    /// The modules nested in the operator.
    pub fn modules(&self) -> Vec<&Arc<Module>> {
        match self {
            Self::If {
                then_branch,
                else_branch,
            } => vec![then_branch, else_branch],
            Self::Loop { body } | Self::RunOnTarget { body, .. } => vec![body],
            Self::SelectModule { modules, .. } => modules.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// The modules nested in the operator, to be replaced.
    pub fn modules_mut(&mut self) -> Vec<&mut Arc<Module>> {
        match self {
            Self::If {
                then_branch,
                else_branch,
            } => vec![then_branch, else_branch],
            Self::Loop { body } | Self::RunOnTarget { body, .. } => vec![body],
            Self::SelectModule { modules, .. } => modules.iter_mut().collect(),
            _ => Vec::new(),
        }
    }

    /// This operator with every dim in it replaced, those of nested modules included.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Parameter { ty, .. } => *ty = ty.map_dims(map),
            Self::Iota { length: dim, .. } | Self::DimValue(dim) => *dim = map(dim),
            Self::Reshape(shape) | Self::Broadcast(shape) => *shape = shape.map_dims(map),
            Self::Slice(slice) => {
                slice.start = map(&slice.start);
                slice.length = map(&slice.length);
            }
            Self::Pad { padding, .. } => {
                *padding = padding.iter().map(|ends| ends.map_dims(map)).collect();
            }
            Self::WindowReduce { windows, .. } | Self::Conv(Conv { windows, .. }) => {
                *windows = windows.iter().map(|window| window.map_dims(map)).collect();
            }
            Self::SelectModule { results, .. } => {
                *results = results.iter().map(|ty| ty.map_dims(map)).collect();
            }
            Self::Fused(fused) => *fused = Arc::new(fused.map_dims(map)),
            _ => {}
        }
        for module in op.modules_mut() {
            *module = Arc::new(module.map_dims(map));
        }
        op
    }
}

impl From<ScalarOp> for Op {
    fn from(op: ScalarOp) -> Self {
        Self::Elementwise(op)
    }
}
