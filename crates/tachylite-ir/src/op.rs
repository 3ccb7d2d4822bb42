//! The operators.
//!
//! The set is closed and small: importers lower to it, so a target needs only a few kernel
//! families. Broadcasts are explicit and types are never promoted.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{
    Attention, Check, Constant, Conv, DType, Dim, Fused, Module, Norm, Padding, Reduction, Scalar,
    ScalarOp, Shape, Slice, Symbol, TensorType, Window,
};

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
    /// The same integers. The run fails if one that its results depend on does not pass.
    Check(Check),
    /// The same bits as another type of the same width. Neither type is `bool`.
    BitCast(DType),

    /// Joins one or more inputs along an axis.
    Concat {
        /// The axis.
        axis: usize,
    },
    /// `(state [N, rest..], rows [M, rest..])`: the two joined, in the state's own memory. The state
    /// is a parameter, and the result is an output. Whoever runs the module gives that output a
    /// destination which already begins with the state, so only the rows are written.
    Append,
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
    /// `(data [N, rest..], indices [M], updates [M, rest..])`: the data with each update applied,
    /// in order, to the row that its `i32` or `i64` index names. A negative index counts from the
    /// end, and one still out of range is skipped.
    Scatter {
        /// How a number is combined with its update, never by the mean. `None` replaces it.
        combine: Option<Reduction>,
    },
    /// `(data [N, rest..], keep [N])`: the rows whose `bool` is true. No target runs this: the
    /// facade does, and so learns a size that depends on data.
    Compress {
        /// The number of such rows: a symbol that no other instruction defines or uses earlier.
        length: Dim,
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
    /// Combines each element with all those before it along the last axis.
    Scan {
        /// How to combine, never by the mean.
        reduction: Reduction,
    },
    /// The `i64` positions of the first few numbers when the last axis is sorted. Equal numbers
    /// keep their order, and NaN is above every other.
    TopK {
        /// How many positions, at most the size of the axis.
        count: Dim,
        /// Whether the largest number comes first, or else the smallest.
        largest: bool,
    },
    /// `(boxes [B, N, 4], scores [B, C, N], limit, overlap threshold, score threshold)`: for each
    /// image and class, the numbers of the chosen boxes and then −1s, as `i64[B, C, N]`.
    ///
    /// A box is two opposite corners. Those that score above the threshold are tried best first,
    /// ties in order, until `limit` are chosen. One is passed over if its intersection over union
    /// with a chosen box is above the threshold. The limit is an `i64` and the thresholds are
    /// `f32`s, with no axes; boxes and scores are `f32`.
    NonMaxSuppression,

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
    /// In a lowered module, the tensor of which each input holds a different part. The inputs all
    /// have its type, and the kernels that give them write into one buffer, so nothing is copied.
    /// In the lowered form of [`Op::Append`] the first input is instead the state, which is shorter.
    Assemble,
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
            Self::Check(_) => "check",
            Self::BitCast(_) => "bit_cast",
            Self::Concat { .. } => "concat",
            Self::Append => "append",
            Self::Pad { .. } => "pad",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Compress { .. } => "compress",
            Self::Reduce { .. } => "reduce",
            Self::WindowReduce { .. } => "window_reduce",
            Self::Scan { .. } => "scan",
            Self::TopK { .. } => "top_k",
            Self::NonMaxSuppression => "non_max_suppression",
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
            Self::Assemble => "assemble",
        }
    }

    /// Whether the operator takes no inputs.
    pub fn is_leaf(&self) -> bool {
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

    /// Whether a kernel computes the operator as one node of an [`Expr`](crate::Expr).
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Elementwise(_) | Self::Check(_))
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

    /// The symbols that the operator mentions, those of nested modules included.
    pub fn symbols(&self) -> BTreeSet<Symbol> {
        let nested = self.modules().into_iter();
        let symbols = RefCell::new(BTreeSet::from_iter(nested.flat_map(|body| body.symbols())));
        self.map_own_dims(&|dim| {
            symbols.borrow_mut().extend(dim.symbols());
            dim.clone()
        });
        symbols.into_inner()
    }

    /// This operator with every dim in it replaced, those of nested modules included.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mut op = self.map_own_dims(map);
        for module in op.modules_mut() {
            *module = Arc::new(module.map_dims(map));
        }
        op
    }

    fn map_own_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Parameter { ty, .. } => *ty = ty.map_dims(map),
            Self::Iota { length: dim, .. }
            | Self::DimValue(dim)
            | Self::Compress { length: dim }
            | Self::TopK { count: dim, .. } => *dim = map(dim),
            Self::Reshape(shape) | Self::Broadcast(shape) => *shape = shape.map_dims(map),
            Self::Slice(slice) => {
                slice.start = map(&slice.start);
                slice.length = map(&slice.length);
            }
            Self::Check(check) => *check = check.map_dims(map),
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
        op
    }
}

impl From<ScalarOp> for Op {
    fn from(op: ScalarOp) -> Self {
        Self::Elementwise(op)
    }
}
