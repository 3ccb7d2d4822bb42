//! One function over a block of `f32`. Truth values are the floats 0 and 1.

use tachylite_ir::ScalarOp;

use crate::simd::{Simd, Vector, math};
use crate::strip::{Extent, Strip};

/// A scalar operator, or a few that often go together.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    Scalar(ScalarOp),
    Ramp(Ramp),
    /// `x / divisor`.
    Divide(f32),
    /// `x * y + z`, rounded twice.
    MulAdd,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x`, times a slope where it is negative.
    Leaky(f32),
}

/// `min(max(x * scale + shift, low), high)`, where no constant is NaN.
#[derive(Clone, Copy, Debug)]
pub struct Ramp {
    /// The scale, the shift and the two bounds.
    constants: [f32; 4],
    /// How many of them are settled.
    stages: usize,
}

impl Ramp {
    pub const IDENTITY: Self = Self {
        constants: [1.0, -0.0, f32::NEG_INFINITY, f32::INFINITY],
        stages: 0,
    };

    /// This ramp followed by an operator with a constant, if that is still a ramp.
    pub fn then(mut self, op: ScalarOp, constant: f32) -> Option<Self> {
        let order = [ScalarOp::Mul, ScalarOp::Add, ScalarOp::Max, ScalarOp::Min];
        let stage = (self.stages..order.len()).find(|&stage| order[stage] == op)?;
        (self.constants[stage], self.stages) = (constant, stage + 1);
        Some(self)
    }
}

/// Applies `function` to as many of `operands` as it takes. Returns false, having done nothing, if
/// it has no vector loop for them.
///
/// # Safety
/// The strips that are used must hold the extent. The output may be one of the operands.
#[inline(always)]
pub(super) unsafe fn map<S: Simd>(
    simd: S,
    function: Function,
    operands: [Strip; 3],
    output: Strip,
    extent: Extent,
) -> bool {
    macro_rules! each {
        (|$($operand:ident),*| $value:expr) => {
            for row in 0..extent.rows {
                let [$($operand,)* ..] = operands;
                for_vectors!(S, extent.columns, |column, lanes| {
                    // SAFETY: the lanes are within the extent.
                    $(let $operand = unsafe { simd.load_first($operand.at(row, column), lanes) };)*
                    let value = $value;
                    // SAFETY: the lanes are within the extent.
                    unsafe { simd.store_first(output.at(row, column), lanes, value) };
                });
            }
        };
    }

    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match function {
        Function::Ramp(Ramp {
            constants: [scale, shift, low, high],
            ..
        }) => each!(|x| {
            let line = x * simd.splat(scale) + simd.splat(shift);
            line.at_least(simd.splat(low)).at_most(simd.splat(high))
        }),
        Function::Divide(divisor) => each!(|x| x / simd.splat(divisor)),
        Function::Leaky(slope) => each!(|x| (x * simd.splat(slope)).where_or(x.less(zero), x)),
        Function::Silu => each!(|x| math::silu(x)),
        Function::MulAdd => each!(|x, y, z| x * y + z),
        Function::Scalar(op) => match op {
            // SAFETY: the operand holds the extent.
            ScalarOp::Sin | ScalarOp::Cos
                if unsafe { largest(simd, operands[0], extent) } > math::MOST_ANGLE =>
            {
                return false;
            }
            ScalarOp::Sin => each!(|x| math::sine::<_, false>(x)),
            ScalarOp::Cos => each!(|x| math::sine::<_, true>(x)),
            ScalarOp::Log => each!(|x| math::log(x)),
            ScalarOp::Neg => each!(|x| x.negate()),
            ScalarOp::Abs => each!(|x| x.abs()),
            ScalarOp::Floor => each!(|x| x.floor()),
            ScalarOp::Ceil => each!(|x| x.negate().floor().negate()),
            ScalarOp::Round => each!(|x| x.round()),
            ScalarOp::Sqrt => each!(|x| x.sqrt()),
            ScalarOp::Rsqrt => each!(|x| one / x.sqrt()),
            ScalarOp::Exp => each!(|x| math::exp(x)),
            ScalarOp::Tanh => each!(|x| math::tanh(x)),
            ScalarOp::Erf => each!(|x| math::erf(x)),
            ScalarOp::Sigmoid => each!(|x| math::sigmoid(x)),
            ScalarOp::Gelu => each!(|x| math::gelu(x)),
            ScalarOp::GeluTanh => each!(|x| math::gelu_tanh(x)),
            ScalarOp::Not => each!(|x| one - x),
            ScalarOp::Add => each!(|x, y| x + y),
            ScalarOp::Sub => each!(|x, y| x - y),
            ScalarOp::Mul | ScalarOp::And => each!(|x, y| x * y),
            ScalarOp::Div => each!(|x, y| x / y),
            ScalarOp::Min => each!(|x, y| x.minimum(y)),
            ScalarOp::Max | ScalarOp::Or => each!(|x, y| x.maximum(y)),
            ScalarOp::Xor => each!(|x, y| (x - y).abs()),
            ScalarOp::Equal => each!(|x, y| one.where_or(x.equal(y), zero)),
            ScalarOp::Less => each!(|x, y| one.where_or(x.less(y), zero)),
            ScalarOp::LessEqual => {
                each!(|x, y| one.where_or(x.less(y), one.where_or(x.equal(y), zero)))
            }
            ScalarOp::Select => each!(|condition, x, y| y.where_or(condition.equal(zero), x)),
            _ => return false,
        },
    }
    true
}

/// The greatest magnitude that is not NaN.
///
/// # Safety
/// The strip must hold the extent.
#[inline(always)]
unsafe fn largest<S: Simd>(simd: S, values: Strip, extent: Extent) -> f32 {
    let mut peaks = simd.splat(0.0);
    for row in 0..extent.rows {
        for_vectors!(S, extent.columns, |column, lanes| {
            // SAFETY: the lanes are within the extent.
            let magnitude = unsafe { simd.load_first(values.at(row, column), lanes) }.abs();
            peaks = magnitude.where_or(peaks.less(magnitude), peaks);
        });
    }
    simd.to_array(simd.peak(peaks))[0]
}
