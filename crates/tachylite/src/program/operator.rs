//! The operators that a program is built from.

use std::ops::Range;

use tachylite_ir::{DType, Norm, Op, Origin, Reduction, ScalarOp};

use crate::Extent;

/// What an instruction of a [`Program`](crate::Program) does.
///
/// Elementwise operators broadcast their inputs as NumPy does. Types are never promoted. The IR's
/// manual gives the outcome of each edge case.
///
/// ```
/// use tachylite::{DType, Extent, Operator, Program};
///
/// let mut program = Program::new();
/// let main = program.main();
/// let x = program.add_parameter(main, "x", DType::F32, &["rows".into(), 8.into()])?;
/// let sums = program.add_instruction(main, Operator::reduce_sum(&[1]).named("sums"), &[x])?;
/// assert_eq!(program.type_of(sums)?, (DType::F32, vec![Extent::from("rows")]));
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Operator {
    pub(super) kind: Kind,
    /// The function that made it, by whose name pins and saved models know it.
    pub(super) type_name: &'static str,
    pub(super) node_name: String,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Control(Control),
    Tensor(TensorOp),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Control {
    RunOnTarget(usize),
    If,
    Loop,
    Select,
}

/// An operator that runs no module. All but the first need their inputs' types to become IR.
#[derive(Clone, Debug)]
pub(super) enum TensorOp {
    Plain(Op),
    Elementwise(ScalarOp),
    Reshape(Vec<Extent>),
    Broadcast(Vec<Extent>),
    Slice {
        axis: usize,
        range: Range<usize>,
    },
    Pad {
        padding: Vec<(usize, usize)>,
        value: f64,
    },
    MatMul,
    Conv {
        windows: Windows,
        groups: usize,
    },
    MaxPool {
        sizes: Vec<usize>,
        windows: Windows,
    },
    NonMaxSuppression,
}

/// How the windows of a convolution or a pool move. Each list has one entry for each spatial axis.
///
/// ```
/// use tachylite::{DType, Extent, Operator, Program, Windows};
///
/// let mut program = Program::new();
/// let main = program.main();
/// let x = program.add_parameter(main, "x", DType::F32, &[8.into(), 8.into()])?;
/// let windows = Windows::new().strides(&[2, 2]).padding(&[(1, 1), (0, 0)]);
/// let pooled = program.add_instruction(main, Operator::max_pool(&[3, 3], windows), &[x])?;
/// assert_eq!(program.type_of(pooled)?.1, [4, 3].map(Extent::from));
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Windows {
    pub(super) strides: Option<Vec<usize>>,
    pub(super) dilations: Option<Vec<usize>>,
    pub(super) padding: Option<Vec<(usize, usize)>>,
}

impl Windows {
    /// Windows at every position, with no gaps and no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    #[must_use]
    pub fn strides(mut self, strides: &[usize]) -> Self {
        self.strides = Some(strides.to_vec());
        self
    }

    /// The distance between the taps of a window.
    #[must_use]
    pub fn dilations(mut self, dilations: &[usize]) -> Self {
        self.dilations = Some(dilations.to_vec());
        self
    }

    /// The positions added before and after the input.
    #[must_use]
    pub fn padding(mut self, padding: &[(usize, usize)]) -> Self {
        self.padding = Some(padding.to_vec());
        self
    }
}

macro_rules! elementwise {
    ($($name:ident => $op:ident, $doc:literal;)*) => {
        /// The functions that follow.
        pub(super) const ELEMENTWISE: &[fn() -> Self] = &[$(Self::$name),*];

        $(
            #[doc = $doc]
            pub fn $name() -> Self {
                Self::tensor(stringify!($name), TensorOp::Elementwise(ScalarOp::$op))
            }
        )*
    };
}

macro_rules! reductions {
    ($($name:ident => $reduction:ident, $doc:literal;)*) => {
        $(
            #[doc = concat!($doc, " along some axes, which the result lacks.")]
            pub fn $name(axes: &[usize]) -> Self {
                let (reduction, mut axes) = (Reduction::$reduction, axes.to_vec());
                axes.sort_unstable();
                Self::plain(stringify!($name), Op::Reduce { reduction, axes })
            }
        )*
    };
}

impl Operator {
    fn new(type_name: &'static str, kind: Kind) -> Self {
        Self {
            kind,
            type_name,
            node_name: String::new(),
        }
    }

    fn tensor(type_name: &'static str, op: TensorOp) -> Self {
        Self::new(type_name, Kind::Tensor(op))
    }

    fn plain(type_name: &'static str, op: Op) -> Self {
        Self::tensor(type_name, TensorOp::Plain(op))
    }

    pub(super) fn origin(&self) -> Origin {
        Origin {
            operator: self.type_name.into(),
            name: self.node_name.as_str().into(),
        }
    }

    /// Names the instruction, for messages, profiles and [pins](crate::Options::pin_node). To
    /// [pin an operator](crate::Options::pin_operator), give the name of the function that makes it.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.node_name = name.into();
        self
    }

    /// Runs one module on the target with this id, which is 0 for `None`. It takes as many inputs
    /// as the module has parameters, and gives the tuple of its results.
    pub fn run_on_target(target_id: impl Into<Option<usize>>) -> Self {
        let target_id = target_id.into().unwrap_or(0);
        Self::new(
            "run_on_target",
            Kind::Control(Control::RunOnTarget(target_id)),
        )
    }

    /// `(condition, inputs..)`: runs the first of two modules if the condition, one `bool`, is
    /// true, and else the second. It gives the tuple of that one's results.
    pub fn if_else() -> Self {
        Self::new("if_else", Kind::Control(Control::If))
    }

    /// `(trip limit, condition, carried..)`: runs one module while the condition holds, at most
    /// `trip limit` times, and gives the tuple of the last carried values.
    ///
    /// The module maps `(trip number, carried..)` to `(condition, carried..)`. The limit and the
    /// trip number are `i64`s with no axes.
    pub fn loop_while() -> Self {
        Self::new("loop_while", Kind::Control(Control::Loop))
    }

    /// Runs the first of its modules whose parameters have the inputs' actual shapes, and gives the
    /// tuple of its results. It is an error if none has.
    pub fn select_module() -> Self {
        Self::new("select_module", Kind::Control(Control::Select))
    }

    /// One member of a tuple.
    pub fn get_tuple_elem(index: usize) -> Self {
        Self::plain("get_tuple_elem", Op::GetTupleElem { index })
    }

    elementwise! {
        neg => Neg, "−x.";
        abs => Abs, "The magnitude.";
        sign => Sign, "−1, 0 or 1.";
        floor => Floor, "Rounds down.";
        ceil => Ceil, "Rounds up.";
        round => Round, "Rounds to the nearest whole number, and halves to even.";
        sqrt => Sqrt, "√x.";
        rsqrt => Rsqrt, "1 / √x.";
        exp => Exp, "eˣ.";
        log => Log, "The natural logarithm.";
        sin => Sin, "The sine.";
        cos => Cos, "The cosine.";
        atan => Atan, "The inverse tangent.";
        tanh => Tanh, "The hyperbolic tangent.";
        erf => Erf, "The error function.";
        sigmoid => Sigmoid, "1 / (1 + e⁻ˣ).";
        gelu => Gelu, "The exact GELU.";
        not => Not, "Logical or bitwise not.";
        add => Add, "x + y.";
        sub => Sub, "x − y.";
        mul => Mul, "x × y.";
        div => Div, "x / y. Integers round towards 0, and a divisor of 0 fails the run.";
        rem => Rem, "The remainder, with the sign of x. An integer divisor of 0 fails the run.";
        pow => Pow, "xʸ.";
        min => Min, "The smaller of two.";
        max => Max, "The larger of two.";
        and => And, "Logical or bitwise and.";
        or => Or, "Logical or bitwise or.";
        xor => Xor, "Logical or bitwise exclusive or.";
        equal => Equal, "x = y, as a `bool`.";
        less => Less, "x < y, as a `bool`.";
        less_equal => LessEqual, "x ≤ y, as a `bool`.";
        select => Select, "The second input where the first, a `bool`, is true, and else the third.";
    }

    /// Converts each element to another type.
    pub fn cast(dtype: DType) -> Self {
        Self::tensor("cast", TensorOp::Elementwise(ScalarOp::Cast(dtype)))
    }

    /// The same elements under another shape. One axis may be [`Extent::Unknown`], and takes
    /// whatever size is left.
    pub fn reshape(shape: &[Extent]) -> Self {
        Self::tensor("reshape", TensorOp::Reshape(shape.to_vec()))
    }

    /// Reorders axes: axis `i` of the result is axis `permutation[i]` of the input.
    pub fn transpose(permutation: &[usize]) -> Self {
        Self::plain("transpose", Op::Transpose(permutation.to_vec()))
    }

    /// Adds leading axes and repeats those of size 1, to reach a shape.
    pub fn broadcast(shape: &[Extent]) -> Self {
        Self::tensor("broadcast", TensorOp::Broadcast(shape.to_vec()))
    }

    /// A range of positions along one axis, all of which must exist.
    pub fn slice(axis: usize, range: Range<usize>) -> Self {
        Self::tensor("slice", TensorOp::Slice { axis, range })
    }

    /// Joins one or more inputs along an axis.
    pub fn concat(axis: usize) -> Self {
        Self::plain("concat", Op::Concat { axis })
    }

    /// Adds positions before and after each axis, filled with a value.
    pub fn pad(padding: &[(usize, usize)], value: f64) -> Self {
        let padding = padding.to_vec();
        Self::tensor("pad", TensorOp::Pad { padding, value })
    }

    /// `(data, indices)`: replaces an axis of the data by the axes of the indices. A negative index
    /// counts from the end, and one still out of range fails the run.
    pub fn gather(axis: usize) -> Self {
        Self::plain("gather", Op::Gather { axis })
    }

    reductions! {
        reduce_sum => Sum, "The sum";
        reduce_mean => Mean, "The mean";
        reduce_product => Product, "The product";
        reduce_min => Min, "The smallest element";
        reduce_max => Max, "The largest element";
    }

    /// The running sum along the last axis.
    pub fn cumulative_sum() -> Self {
        let reduction = Reduction::Sum;
        Self::plain("cumulative_sum", Op::Scan { reduction })
    }

    /// The `i64` positions of the largest few elements along the last axis, largest first.
    pub fn top_k(count: usize) -> Self {
        let (count, largest) = (count.into(), true);
        Self::plain("top_k", Op::TopK { count, largest })
    }

    /// `[batch.., M, K] x [batch.., K, N]`, or `[batch.., M, K] x [K, N]`. Integers of fewer than
    /// 32 bits give `i32`, here and in [`Operator::conv`].
    pub fn matmul() -> Self {
        Self::tensor("matmul", TensorOp::MatMul)
    }

    /// `(input [batch, channels, spatial..], weights [out, channels / groups, spatial..])`: a
    /// convolution.
    pub fn conv(windows: Windows, groups: usize) -> Self {
        Self::tensor("conv", TensorOp::Conv { windows, groups })
    }

    /// The largest element under each window of the given sizes, along the last few axes.
    pub fn max_pool(sizes: &[usize], windows: Windows) -> Self {
        let sizes = sizes.to_vec();
        Self::tensor("max_pool", TensorOp::MaxPool { sizes, windows })
    }

    /// Softmax along the last axis.
    pub fn softmax() -> Self {
        Self::plain("softmax", Op::Softmax)
    }

    /// (x − mean) / √(variance + ε) along the last axis.
    pub fn layer_norm(epsilon: f32) -> Self {
        Self::normalize("layer_norm", Norm::Layer, epsilon)
    }

    /// x / √(mean(x²) + ε) along the last axis.
    pub fn rms_norm(epsilon: f32) -> Self {
        Self::normalize("rms_norm", Norm::Rms, epsilon)
    }

    fn normalize(type_name: &'static str, norm: Norm, epsilon: f32) -> Self {
        let epsilon = epsilon.into();
        Self::plain(type_name, Op::Normalize { norm, epsilon })
    }

    /// `(boxes f32[B, N, 4], scores f32[B, C, N], limit i64[], overlap threshold f32[], score
    /// threshold f32[])`: the image, class and number of each box that is kept, as `i64[?, 3]`.
    ///
    /// A box is two opposite corners. For each image and class, those that score above the
    /// threshold are tried best first, until `limit` are kept. One is passed over if its
    /// intersection over union with a kept box is above the threshold.
    pub fn non_max_suppression() -> Self {
        Self::tensor("non_max_suppression", TensorOp::NonMaxSuppression)
    }
}
