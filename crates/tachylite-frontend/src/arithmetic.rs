//! Elementwise arithmetic, with implicit broadcasting.

use std::ops;

use tachylite_ir::{DType, Dim, ScalarOp};

use crate::{Tracer, Value};

/// A tensor, or a number that takes the element type of the tensor that it is used with.
pub trait Operand<'a> {
    /// The operand as a tensor that can be combined with `other`.
    fn like(self, other: Value<'a>) -> Value<'a>;
}

impl<'a> Operand<'a> for Value<'a> {
    fn like(self, _: Value<'a>) -> Value<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn like(self, other: Value<'a>) -> Value<'a> {
        other.tracer.number(other.dtype(), self)
    }
}

impl<'a> Operand<'a> for i64 {
    fn like(self, other: Value<'a>) -> Value<'a> {
        Dim::from(self).like(other)
    }
}

impl<'a> Operand<'a> for &Dim {
    fn like(self, other: Value<'a>) -> Value<'a> {
        other.tracer.size(other.dtype(), self)
    }
}

impl<'a> Operand<'a> for Dim {
    fn like(self, other: Value<'a>) -> Value<'a> {
        (&self).like(other)
    }
}

impl<'a> Tracer<'a> {
    /// The shape that both shapes broadcast to.
    pub fn broadcast_shapes(&'a self, left: &[Dim], right: &[Dim]) -> Vec<Dim> {
        let operands = || {
            format!(
                "{}, {}",
                self.shape_at_hints(left),
                self.shape_at_hints(right)
            )
        };
        self.broadcast_pair(left, right, &operands)
    }

    /// Asks about a size only where its form leaves doubt. `operands` describes them for an error.
    fn broadcast_pair(
        &'a self,
        left: &[Dim],
        right: &[Dim],
        operands: &dyn Fn() -> String,
    ) -> Vec<Dim> {
        let rank = left.len().max(right.len());
        let aligned = |shape: &[Dim], axis: usize| match (axis + shape.len()).checked_sub(rank) {
            Some(axis) => self.resolve(&shape[axis]),
            None => Dim::ONE,
        };
        let common = |axis| {
            let (first, second) = (aligned(left, axis), aligned(right, axis));
            if first == 1 {
                second
            } else if second == 1 || self.equal(&first, &second) || self.equal(&second, 1) {
                first
            } else {
                if !self.equal(&first, 1) {
                    let message = format!("the shapes do not broadcast: {}", operands());
                    self.fail(self.shape_error(&[&first, &second], message));
                }
                second
            }
        };
        (0..rank).map(common).collect()
    }

    /// A scalar operator on operands that are broadcast to one shape.
    pub fn elementwise(&'a self, op: ScalarOp, operands: &[Value<'a>]) -> Value<'a> {
        let types = || Vec::from_iter(operands.iter().map(Value::to_string)).join(", ");
        let widen = |shape: Vec<Dim>, operand: &Value| {
            self.broadcast_pair(&shape, &operand.shape(), &types)
        };
        let shape = operands.iter().fold(Vec::new(), widen);
        let operands = operands.iter().map(|operand| operand.broadcast_to(&shape));
        self.add(op, &operands.collect::<Vec<_>>())
    }
}

macro_rules! methods {
    (unary: $($unary:ident $unary_op:ident),*; binary: $($binary:ident $binary_op:ident),*) => {
        impl<'a> Value<'a> {
            $(#[doc = concat!("[`ScalarOp::", stringify!($unary_op), "`] of each element.")]
            pub fn $unary(self) -> Self {
                self.apply(ScalarOp::$unary_op)
            })*

            $(#[doc = concat!("[`ScalarOp::", stringify!($binary_op), "`] of each pair of elements.")]
            pub fn $binary(self, other: impl Operand<'a>) -> Self {
                self.binary(ScalarOp::$binary_op, other)
            })*
        }
    };
}

methods! {
    unary: abs Abs, sign Sign, floor Floor, ceil Ceil, round Round, sqrt Sqrt, exp Exp, log Log,
        sin Sin, cos Cos, atan Atan, tanh Tanh, sigmoid Sigmoid;
    binary: min Min, max Max, pow Pow, equal Equal, less Less, less_equal LessEqual
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident,)*) => {$(
        impl<'a, Right: Operand<'a>> ops::$name<Right> for Value<'a> {
            type Output = Self;

            fn $method(self, right: Right) -> Self {
                self.binary(ScalarOp::$op, right)
            }
        }

        impl<'a> ops::$name<Value<'a>> for f64 {
            type Output = Value<'a>;

            fn $method(self, right: Value<'a>) -> Value<'a> {
                self.like(right).binary(ScalarOp::$op, right)
            }
        }
    )*};
}

operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    Rem rem Rem,
    BitAnd bitand And,
    BitOr bitor Or,
    BitXor bitxor Xor,
    Shl shl ShiftLeft,
    Shr shr ShiftRight,
}

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(ScalarOp::Neg)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(ScalarOp::Not)
    }
}

impl<'a> Value<'a> {
    /// A scalar operator on this tensor and another operand.
    pub fn binary(self, op: ScalarOp, other: impl Operand<'a>) -> Self {
        self.tracer.elementwise(op, &[self, other.like(self)])
    }

    /// The elements converted to a type.
    pub fn cast(self, dtype: DType) -> Self {
        match self.dtype() == dtype {
            true => self,
            false => self.apply(ScalarOp::Cast(dtype)),
        }
    }

    /// Applies a formula of several steps in at least `f32`, so that it is rounded only once.
    pub fn with_upcast(self, formula: impl FnOnce(Self) -> Self) -> Self {
        formula(self.upcast()).cast(self.dtype())
    }

    /// A 16-bit float as `f32`; anything else as it is.
    pub fn upcast(self) -> Self {
        self.cast(self.dtype().accumulator())
    }

    /// As [`Value::upcast`], and an integer as one of 64 bits, so that a sum has room.
    pub fn upcast_for_sum(self) -> Self {
        match self.dtype() {
            dtype if dtype.is_signed_integer() => self.cast(DType::I64),
            dtype if dtype.is_integer() => self.cast(DType::U64),
            _ => self.upcast(),
        }
    }

    /// x > y.
    pub fn greater(self, other: impl Operand<'a>) -> Self {
        other.like(self).less(self)
    }

    /// x ≥ y.
    pub fn greater_equal(self, other: impl Operand<'a>) -> Self {
        other.like(self).less_equal(self)
    }

    /// Whether each element is NaN.
    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// x².
    pub fn square(self) -> Self {
        self * self
    }

    /// The nearest value from `lowest` to `highest`.
    pub fn clamp(self, lowest: impl Operand<'a>, highest: impl Operand<'a>) -> Self {
        self.max(lowest).min(highest)
    }

    /// This value where the condition holds, and `otherwise` elsewhere.
    pub fn only_if(self, condition: Self, otherwise: impl Operand<'a>) -> Self {
        (self.tracer).elementwise(ScalarOp::Select, &[condition, self, otherwise.like(self)])
    }

    /// `replacement` where the condition holds, and this value elsewhere.
    pub fn replace_if(self, condition: Self, replacement: impl Operand<'a>) -> Self {
        replacement.like(self).only_if(condition, self)
    }

    /// The remainder with the sign of the divisor.
    pub fn modulo(self, divisor: impl Operand<'a>) -> Self {
        let divisor = divisor.like(self);
        let remainder = self % divisor;
        let signs_differ = remainder.less(0) ^ divisor.less(0);
        remainder.replace_if(signs_differ & !remainder.equal(0), remainder + divisor)
    }
}
