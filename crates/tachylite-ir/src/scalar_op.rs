//! The operators that act on one element at a time.

use std::fmt;

use crate::{DType, Result, ensure};

/// The element types that an operator takes.
#[derive(Clone, Copy)]
enum Domain {
    Any,
    Numbers,
    Floats,
    Integers,
    IntegersAndBool,
}

impl Domain {
    fn contains(self, dtype: DType) -> bool {
        match self {
            Self::Any => true,
            Self::Numbers => dtype != DType::Bool,
            Self::Floats => dtype.is_float(),
            Self::Integers => dtype.is_integer(),
            Self::IntegersAndBool => !dtype.is_float(),
        }
    }
}

macro_rules! scalar_ops {
    ($($(#[$doc:meta])* $variant:ident($name:literal, $arity:literal, $domain:ident),)*) => {
        /// An operator on scalars. Its operands have one type, which is also the result's unless
        /// the operator says otherwise. Integer arithmetic wraps.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum ScalarOp {
            $($(#[$doc])* $variant,)*
            /// Converts to another type. To a float: rounds to nearest even, overflowing to
            /// infinity. Float to integer: drops the fraction and clamps; NaN gives 0. Integer to
            /// integer: wraps. To `bool`: whether the value is not 0.
            Cast(DType),
        }

        impl ScalarOp {
            /// Every operator but [`ScalarOp::Cast`].
            pub const PLAIN: &[Self] = &[$(Self::$variant),*];

            fn description(self) -> (&'static str, usize, Domain) {
                match self {
                    $(Self::$variant => ($name, $arity, Domain::$domain),)*
                    Self::Cast(_) => ("cast", 1, Domain::Any),
                }
            }
        }
    };
}

scalar_ops! {
    /// −x.
    Neg("neg", 1, Numbers),
    /// |x|.
    Abs("abs", 1, Numbers),
    /// −1, 0 or 1; NaN for NaN.
    Sign("sign", 1, Numbers),
    /// Rounds down.
    Floor("floor", 1, Floats),
    /// Rounds up.
    Ceil("ceil", 1, Floats),
    /// Rounds to nearest, halves to even.
    Round("round", 1, Floats),
    /// √x.
    Sqrt("sqrt", 1, Floats),
    /// 1 / √x.
    Rsqrt("rsqrt", 1, Floats),
    /// eˣ.
    Exp("exp", 1, Floats),
    /// The natural logarithm.
    Log("log", 1, Floats),
    /// The sine.
    Sin("sin", 1, Floats),
    /// The cosine.
    Cos("cos", 1, Floats),
    /// The arctangent.
    Atan("atan", 1, Floats),
    /// The hyperbolic tangent.
    Tanh("tanh", 1, Floats),
    /// The error function.
    Erf("erf", 1, Floats),
    /// 1 / (1 + e⁻ˣ).
    Sigmoid("sigmoid", 1, Floats),
    /// x / 2 · (1 + erf(x / √2)).
    Gelu("gelu", 1, Floats),
    /// x / 2 · (1 + tanh(√(2 / π) · (x + 0.044715 x³))).
    GeluTanh("gelu_tanh", 1, Floats),
    /// Logical or bitwise complement.
    Not("not", 1, IntegersAndBool),
    /// x + y.
    Add("add", 2, Numbers),
    /// x − y.
    Sub("sub", 2, Numbers),
    /// x · y.
    Mul("mul", 2, Numbers),
    /// x / y. Integers round towards 0, and division by 0 gives 0.
    Div("div", 2, Numbers),
    /// The remainder with the sign of x. An integer remainder by 0 is 0.
    Rem("rem", 2, Numbers),
    /// xʸ, as C's `pow` for floats. For integers and a negative y it is 0 unless |x| = 1.
    Pow("pow", 2, Numbers),
    /// The smaller; NaN if either is.
    Min("min", 2, Numbers),
    /// The larger; NaN if either is.
    Max("max", 2, Numbers),
    /// Logical or bitwise and.
    And("and", 2, IntegersAndBool),
    /// Logical or bitwise or.
    Or("or", 2, IntegersAndBool),
    /// Logical or bitwise exclusive or.
    Xor("xor", 2, IntegersAndBool),
    /// Shifts left. A negative count, or one of the width or more, shifts every bit out.
    ShiftLeft("shift_left", 2, Integers),
    /// Shifts right, keeping a signed type's sign. Counts are as for [`ScalarOp::ShiftLeft`].
    ShiftRight("shift_right", 2, Integers),
    /// x = y, as a `bool`.
    Equal("equal", 2, Any),
    /// x < y, as a `bool`.
    Less("less", 2, Numbers),
    /// x ≤ y, as a `bool`.
    LessEqual("less_equal", 2, Numbers),
    /// The second operand where the first, a `bool`, is true, and else the third.
    Select("select", 3, Any),
}

impl ScalarOp {
    /// The name in the text form.
    pub fn name(self) -> &'static str {
        self.description().0
    }

    /// Whether the two operands may be swapped.
    pub fn is_commutative(self) -> bool {
        use ScalarOp::{Add, And, Equal, Max, Min, Mul, Or, Xor};
        matches!(self, Add | Mul | Min | Max | And | Or | Xor | Equal)
    }

    /// The type of the result. Fails if the operator does not take these operands.
    pub fn result_type(self, operands: &[DType]) -> Result<DType> {
        let (name, arity, domain) = self.description();
        ensure!(
            operands.len() == arity,
            InvalidModel,
            "{name} takes {arity} inputs, not {}",
            operands.len()
        );
        let values = match (self, operands) {
            (Self::Select, [condition, values @ ..]) => {
                ensure!(
                    *condition == DType::Bool,
                    InvalidModel,
                    "the condition is {condition}, not bool"
                );
                values
            }
            _ => operands,
        };
        let (dtype, last) = (values[0], values[values.len() - 1]);
        ensure!(
            dtype == last,
            InvalidModel,
            "element types differ: {dtype} and {last}"
        );
        ensure!(
            domain.contains(dtype),
            InvalidModel,
            "{name} does not take {dtype}"
        );
        Ok(match self {
            Self::Cast(target) => target,
            Self::Equal | Self::Less | Self::LessEqual => DType::Bool,
            _ => dtype,
        })
    }
}

impl fmt::Display for ScalarOp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
