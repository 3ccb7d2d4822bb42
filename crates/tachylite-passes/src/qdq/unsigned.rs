//! Quantising straight to the unsigned codes that integer GEMMs take.
//!
//! A model with signed activations would otherwise convert each to unsigned for its layer, and
//! keep the signed copy too wherever a residual reads it.

use tachylite_ir::ScalarOp::{Cast, Sub, Xor};
use tachylite_ir::{DType, Op, Reduction, ValueId};

use super::codes::{Quantize, SHIFT, zero_point};
use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(super) const RULES: &[Rule] = &[convert, dequantize, merge_zero_points];

/// More views and poolings than any exporter puts between a quantisation and its use.
const MAX_STEPS: usize = 4;

/// The unsigned codes, if the value is signed codes that a quantisation gives.
fn unsigned_codes(rewriter: &mut Rewriter<'_>, signed: ValueId, steps: usize) -> Rewritten {
    let op = rewriter.op(signed).clone();
    let is_max_pool = matches!(
        op,
        Op::WindowReduce {
            reduction: Reduction::Max,
            ..
        }
    );
    if steps > 0 && (op.is_view() || is_max_pool) {
        need!(let Some(codes) = unsigned_codes(rewriter, rewriter.input(signed), steps - 1)?);
        return rewriter.emit(op, &[codes]).map(Some);
    }
    need!(let Some(found @ Quantize { dtype: DType::I8, .. }) = Quantize::find(rewriter, signed));
    let unsigned = Quantize {
        zero: found.zero + SHIFT,
        dtype: DType::U8,
        ..found
    };
    unsigned.emit(rewriter).map(Some)
}

fn convert(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([wrapped, top_bit]) = rewriter.operands(value, Xor));
    need!(let Some([signed]) = rewriter.operands(wrapped, Cast(DType::U8)));
    need!(zero_point(rewriter, top_bit) == Some(SHIFT));
    unsigned_codes(rewriter, signed, MAX_STEPS)
}

fn dequantize(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([signed]) = rewriter.operands(value, Cast(DType::F32)));
    need!(let Some(codes) = unsigned_codes(rewriter, signed, MAX_STEPS)?);
    let floats = rewriter.cast(codes, DType::F32)?;
    rewriter.with_scalar(Sub, floats, SHIFT).map(Some)
}

fn merge_zero_points(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([shifted, second]) = rewriter.operands(value, Sub));
    need!(let Some([floats, first]) = rewriter.operands(shifted, Sub));
    need!(let Some([codes]) = rewriter.operands(floats, Cast(DType::F32)));
    need!(let [Some(first), Some(second)] = [first, second].map(|zero| zero_point(rewriter, zero)));
    need!(rewriter.ty(codes).dtype == DType::U8);
    rewriter.with_scalar(Sub, floats, first + second).map(Some)
}
