//! One scalar operator over a block of `f32`. Truth values are the floats 0 and 1.

use tachylite_ir::ScalarOp;

use crate::simd::{Simd, Vector, math};
use crate::strip::{Extent, Strip};

/// Applies `op` to as many of `operands` as it takes. Returns false, having done nothing, if it has
/// no vector loop.
///
/// # Safety
/// The strips that are used must hold the extent. The output may be one of the operands.
#[inline(always)]
pub(super) unsafe fn map<S: Simd>(
    simd: S,
    op: ScalarOp,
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
    match op {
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
    }
    true
}
