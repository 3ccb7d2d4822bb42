//! How large a value is, and how far two right evaluations of it may differ.
//!
//! Inputs are small multiples of an eighth, so many values involve no rounding at all. Only those
//! may reach an operator with a jump in it, such as a comparison.

use tachylite_ir::{DType, Op, Reduction, ScalarOp};

/// Float inputs and weights are multiples of this.
pub const INPUT_GRAIN: f64 = 0.125;

/// Keeps every value, and the product of two, inside the range of `f16`.
const LARGEST_SIZE: f64 = 250.0;

/// Errors are estimated, not bounded. A wrong rewrite is off by far more than this many times.
const SAFETY_FACTOR: f64 = 8.0;

#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    /// The largest magnitude to expect.
    pub size: f64,
    /// The error to expect, which is 0 if nothing was rounded.
    error: f64,
    /// What every element is a multiple of, or 0.
    grain: f64,
}

/// The spacing of a type's numbers just above 1, allowing a few units for approximated functions.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2_f64.powi(-10),
        DType::BF16 => 2_f64.powi(-7),
        _ => 2_f64.powi(-21),
    }
}

impl Accuracy {
    /// Of a value that may be infinite or ill-conditioned, and of all that is computed from it.
    pub const UNKNOWN: Self = Self {
        size: f64::INFINITY,
        error: f64::INFINITY,
        grain: 0.0,
    };

    pub fn exact(size: f64, grain: f64) -> Self {
        let error = 0.0;
        Self { size, error, grain }
    }

    pub fn of_input(dtype: DType) -> Self {
        match dtype.is_float() {
            true => Self::exact(2.0, INPUT_GRAIN),
            false => Self::exact(4.0, 1.0),
        }
    }

    pub fn of_number(number: f64, dtype: DType) -> Self {
        let mut grains = (0..4).map(|halvings| 0.5_f64.powi(halvings));
        let grain = grains.find(|grain| number % grain == 0.0);
        Self::exact(number.abs(), grain.unwrap_or(0.0)).rounded(dtype)
    }

    pub fn is_exact(self) -> bool {
        self.error == 0.0
    }

    /// How far a right result may be off, if that is little enough for a test to mean something.
    pub fn tolerance(self) -> Option<f64> {
        let tolerance = self.error * SAFETY_FACTOR;
        (self.size <= LARGEST_SIZE && tolerance <= 0.1 * self.size).then_some(tolerance)
    }

    /// After a function whose values stay within `size` and whose slope stays within `slope`.
    pub fn through(self, size: f64, slope: f64, dtype: DType) -> Self {
        let error = self.error * slope + size.max(1.0) * epsilon(dtype);
        let grain = 0.0;
        Self { size, error, grain }
    }

    /// Of a value whose elements come from either.
    pub fn either(self, other: Self) -> Self {
        Self {
            size: self.size.max(other.size),
            error: self.error.max(other.error),
            grain: self.grain.min(other.grain),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            size: self.size + other.size,
            error: self.error + other.error,
            grain: self.grain.min(other.grain),
        }
    }

    pub fn times(self, other: Self) -> Self {
        Self {
            size: self.size * other.size,
            error: self.error * other.size + other.error * self.size,
            grain: self.grain * other.grain,
        }
    }

    /// Of a sum of so many such values. Their signs vary, so it grows as a random walk does.
    pub fn summed(self, terms: f64) -> Self {
        Self {
            size: self.size * terms.sqrt().max(1.0),
            error: self.error * terms.sqrt().max(1.0),
            grain: self.grain,
        }
    }

    /// Once it is kept in a type. `size` is no strict bound, so exactness needs room to spare.
    fn rounded(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::exact(1.0, 1.0).unless_after(self),
            DType::I8 | DType::U8 => Self::exact(LARGEST_SIZE, 1.0).unless_after(self),
            _ if dtype.is_integer() => Self::exact(self.size, 1.0).unless_after(self),
            _ if self.is_exact() && 4.0 * self.size * epsilon(dtype) <= self.grain => self,
            _ => self.through(self.size, 1.0, dtype),
        }
    }

    /// This, unless it comes by a jump from a value that rounding could have moved across it.
    fn unless_after(self, source: Self) -> Self {
        if source.is_exact() {
            self
        } else {
            Self::UNKNOWN
        }
    }

    /// Of an operator's result. `terms` is how many elements it combines into each one.
    pub fn of_result(op: &Op, inputs: &[Self], terms: f64, dtype: DType) -> Self {
        if inputs.iter().any(|input| input.tolerance().is_none()) {
            return Self::UNKNOWN;
        }
        let Some(any) = inputs.iter().copied().reduce(Self::either) else {
            return Self::exact(terms, 1.0).rounded(dtype);
        };
        let first = inputs[0];
        match op {
            Op::Elementwise(op) => Self::of_scalar_op(*op, inputs, any, dtype),
            Op::Gather { .. } => first,
            Op::Pad { value, .. } => first.either(Self::of_number(value.to_f64(), dtype)),
            Op::Scatter { .. } => first.plus(inputs[2].summed(terms)).rounded(dtype),
            Op::Reduce { reduction, .. }
            | Op::WindowReduce { reduction, .. }
            | Op::Scan { reduction } => match reduction {
                Reduction::Sum => first.summed(terms * 2.0).rounded(dtype),
                Reduction::Mean => first.through(first.size, 1.0, dtype),
                Reduction::Product => Self::UNKNOWN,
                Reduction::Min | Reduction::Max => first,
            },
            Op::TopK { .. } => Self::exact(terms, 1.0).unless_after(first),
            Op::MatMul { .. } => first.times(inputs[1]).summed(terms).rounded(dtype),
            Op::Conv(_) => {
                // Winograd's transforms round what a direct sum would not.
                let sum = first.times(inputs[1]).summed(terms);
                sum.through(sum.size, 1.0, dtype)
            }
            Op::Softmax => first.softmax(dtype),
            Op::Normalize { epsilon, .. } => first.normalized(epsilon.to_f64(), dtype),
            _ if op.is_view() || matches!(op, Op::Concat { .. }) => any,
            _ => Self::UNKNOWN,
        }
    }

    pub fn softmax(self, dtype: DType) -> Self {
        (self.through(self.size, 1.0, dtype)).through(1.0, 0.5, dtype)
    }

    /// A row of equal elements has its errors magnified until the epsilon stops it.
    pub fn normalized(self, epsilon: f64, dtype: DType) -> Self {
        (self.through(self.size, 1.0, dtype)).through(4.0, epsilon.sqrt().recip(), dtype)
    }

    fn of_scalar_op(op: ScalarOp, inputs: &[Self], any: Self, dtype: DType) -> Self {
        use ScalarOp::*;
        let first = inputs[0];
        match op {
            Neg | Abs | Min | Max if dtype.is_float() => any,
            Select => inputs[1].either(inputs[2]),
            Add | Sub => first.plus(inputs[1]).rounded(dtype),
            Mul => first.times(inputs[1]).rounded(dtype),
            Neg | Abs | Min | Max | Cast(_) => any.rounded(dtype),
            Sign | Floor | Ceil | Round => Self::exact(any.size + 1.0, 1.0).unless_after(any),
            Equal | Less | LessEqual | Not | And | Or | Xor | Div | Rem if !dtype.is_float() => {
                any.plus(any).plus(Self::exact(1.0, 1.0)).rounded(dtype)
            }
            Sin | Cos => (first.through(first.size, 1.0, dtype)).through(1.0, 1.0, dtype),
            Atan | Tanh | Erf | Sigmoid => first.through(1.6, 1.2, dtype),
            Gelu | GeluTanh => first.through(first.size, 1.2, dtype),
            Exp => first.through(first.size.exp(), first.size.exp(), dtype),
            _ => Self::UNKNOWN,
        }
    }
}
