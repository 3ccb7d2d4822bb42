//! Quantising straight to the unsigned codes that integer products take.
//!
//! A model with signed activations would otherwise convert each to unsigned for its product, and
//! keep the signed copy too wherever a residual reads it.

use tachylite_ir::ScalarOp::{Add, Cast, Round, Sub, Xor};
use tachylite_ir::{DType, Module, Result, ValueId};

use crate::rewrite::{Rewriter, Rewritten, need, rewrite, splat_value};
use crate::simplify::followed_by_simplify;

/// What an unsigned code is above the signed one for the same number.
const SHIFT: f64 = 128.0;

pub(super) fn quantize_to_unsigned(module: &Module) -> Result<Module> {
    rewrite(
        module,
        &followed_by_simplify(&[convert, dequantize, merge_zero_points]),
    )
}

/// The value of a splat that is small and whole, so that sums with it are exact.
fn zero_point(rewriter: &Rewriter<'_>, value: ValueId) -> Option<f64> {
    let number = splat_value(rewriter, value)?.to_f64();
    (number == f64::from(number as i16)).then_some(number)
}

/// The unsigned codes, if the value is the signed codes `cast i8 (round(x) + zero)`.
fn unsigned_codes(rewriter: &mut Rewriter<'_>, signed: ValueId) -> Rewritten {
    need!(let Some([whole]) = rewriter.operands(signed, Cast(DType::I8)));
    let (rounded, zero) = match rewriter.operands(whole, Add) {
        Some([rounded, zero]) => (rounded, zero_point(rewriter, zero)),
        None => (whole, Some(0.0)),
    };
    need!(let (Some([_]), Some(zero)) = (rewriter.operands(rounded, Round), zero));
    need!(rewriter.ty(rounded).dtype == DType::F32);
    let mut moved = rounded;
    if zero + SHIFT != 0.0 {
        let zero = rewriter.splat_like(zero + SHIFT, rounded)?;
        moved = rewriter.emit(Add, &[rounded, zero])?;
    }
    rewriter.cast(moved, DType::U8).map(Some)
}

fn convert(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([wrapped, top_bit]) = rewriter.operands(value, Xor));
    need!(let Some([signed]) = rewriter.operands(wrapped, Cast(DType::U8)));
    need!(zero_point(rewriter, top_bit) == Some(SHIFT));
    unsigned_codes(rewriter, signed)
}

fn dequantize(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([signed]) = rewriter.operands(value, Cast(DType::F32)));
    need!(let Some(codes) = unsigned_codes(rewriter, signed)?);
    let floats = rewriter.cast(codes, DType::F32)?;
    let shift = rewriter.splat_like(SHIFT, floats)?;
    rewriter.emit(Sub, &[floats, shift]).map(Some)
}

fn merge_zero_points(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([shifted, second]) = rewriter.operands(value, Sub));
    need!(let Some([floats, first]) = rewriter.operands(shifted, Sub));
    need!(let Some([codes]) = rewriter.operands(floats, Cast(DType::F32)));
    need!(let [Some(first), Some(second)] = [first, second].map(|zero| zero_point(rewriter, zero)));
    need!(rewriter.ty(codes).dtype == DType::U8);
    let zero = rewriter.splat_like(first + second, floats)?;
    rewriter.emit(Sub, &[floats, zero]).map(Some)
}
