//! The integer loops that quantised models spend their time in. They are plain loops, which the
//! compiler vectorises for each instruction set.

use crate::base::matrix::{AnyMatrixPtr, Extent};
use crate::simd::Simd;

/// A function from or to `i32`.
#[derive(Clone, Copy, Debug)]
pub enum IntegerOp {
    Add,
    Sub,
    Mul,
    And,
    Xor,
    ShiftRight,
    /// These wrap their results into the range of `i8`.
    SubI8,
    WrapI8,

    FromI8,
    FromU8,
    ToByte,
    ToI16,
}

/// Applies `function` to as many of `operands` as it takes.
///
/// # Safety
/// Each matrix in use must hold the extent, in the type that the function has there.
#[inline(always)]
pub(super) unsafe fn integer_op<S: Simd>(
    _: S,
    function: IntegerOp,
    operands: [AnyMatrixPtr; 2],
    output: AnyMatrixPtr,
    extent: Extent,
) {
    macro_rules! each {
        (|$($operand:ident: $type:ty),*| -> $result:ty $value:block) => {
            for row in 0..extent.rows {
                let [$($operand,)* ..] = operands;
                $(let $operand = $operand.cast::<$type>().at(row, 0);)*
                let output = output.cast::<$result>().at(row, 0);
                for column in 0..extent.columns {
                    // SAFETY: the element is within the extent.
                    $(let $operand = unsafe { *$operand.add(column) };)*
                    let value = $value;
                    // SAFETY: the element is within the extent.
                    unsafe { *output.add(column) = value };
                }
            }
        };
    }

    match function {
        IntegerOp::Add => each!(|x: i32, y: i32| -> i32 { x.wrapping_add(y) }),
        IntegerOp::Sub => each!(|x: i32, y: i32| -> i32 { x.wrapping_sub(y) }),
        IntegerOp::Mul => each!(|x: i32, y: i32| -> i32 { x.wrapping_mul(y) }),
        IntegerOp::And => each!(|x: i32, y: i32| -> i32 { x & y }),
        IntegerOp::Xor => each!(|x: i32, y: i32| -> i32 { x ^ y }),
        IntegerOp::ShiftRight => each!(|x: i32, y: u32| -> i32 { x >> y.min(i32::BITS - 1) }),
        IntegerOp::SubI8 => each!(|x: i32, y: i32| -> i32 { (x.wrapping_sub(y) as i8).into() }),
        IntegerOp::WrapI8 => each!(|x: i32| -> i32 { (x as i8).into() }),
        IntegerOp::FromI8 => each!(|x: i8| -> i32 { x.into() }),
        IntegerOp::FromU8 => each!(|x: u8| -> i32 { x.into() }),
        IntegerOp::ToByte => each!(|x: i32| -> u8 { x as u8 }),
        IntegerOp::ToI16 => each!(|x: i32| -> i16 { x as i16 }),
    }
}
