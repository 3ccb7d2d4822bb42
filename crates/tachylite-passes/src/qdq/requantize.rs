//! Requantisation: shortening the way from one layer's sums to the next layer's codes.
//!
//! `round(max(sums * a + b, 0) / s)` becomes `round(sums * (a / s) + b / s)`. Rounding then sees
//! numbers that differ in their last bits, so a code on the edge of a step may move by one.

use tachylite_ir::ScalarOp::{Add, Div, Max, Min, Mul, Sub};
use tachylite_ir::{Op, Result, Scalar, ScalarOp, ValueId};

use super::codes::Quantize;
use crate::rewrite::{
    Rewriter, Rewritten, Rule, broadcast_constant, either_order, need, splat_value,
};

pub(super) const RULES: &[Rule] = &[scale_early, drop_lower_bound];

/// Enough for a bias, a residual and both bounds.
const MAX_STEPS: usize = 6;

/// Moves a quantisation's scale into the constants that its input is computed with.
fn scale_early(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some(found) = Quantize::find(rewriter, value));
    need!(let Some((&Op::Elementwise(op @ (Mul | Div)), [real, scale])) = rewriter.parts(found.steps));
    need!(is_positive(rewriter, scale) && takes_scale(rewriter, real, MAX_STEPS));
    let steps = scaled(rewriter, real, op, scale)?;
    Quantize { steps, ..found }.emit(rewriter).map(Some)
}

fn is_positive(rewriter: &Rewriter<'_>, value: ValueId) -> bool {
    let stored = broadcast_constant(rewriter, value).and_then(|constant| constant.stored().ok()?);
    let is_positive = |scalar: Scalar| scalar.to_f64() > 0.0 && scalar.to_f64().is_finite();
    stored.is_some_and(|tensor| Scalar::elements_of(&tensor).all(is_positive))
}

/// The two factors of a product, the constant one last.
fn with_constant_factor(rewriter: &Rewriter<'_>, value: ValueId) -> Option<(ValueId, ValueId)> {
    let mut orders = either_order(rewriter.operands(value, Mul)?).into_iter();
    orders.find(|&(_, factor)| broadcast_constant(rewriter, factor).is_some())
}

/// Whether the value can be scaled by changing its constants alone.
fn takes_scale(rewriter: &Rewriter<'_>, value: ValueId, steps: usize) -> bool {
    let passes_it_on = || {
        let inputs = &rewriter[value].inputs;
        matches!(rewriter.op(value), Op::Elementwise(Add | Sub | Max | Min))
            && steps > 0
            && !rewriter.is_shared(value)
            && (inputs.iter()).all(|&input| takes_scale(rewriter, input, steps - 1))
    };
    broadcast_constant(rewriter, value).is_some()
        || with_constant_factor(rewriter, value).is_some()
        || passes_it_on()
}

/// `value op scale`, for a value that [takes the scale](takes_scale).
fn scaled(
    rewriter: &mut Rewriter<'_>,
    value: ValueId,
    op: ScalarOp,
    scale: ValueId,
) -> Result<ValueId> {
    if splat_value(rewriter, value).is_some_and(|number| number.to_f64() == 0.0) {
        return Ok(value);
    }
    if broadcast_constant(rewriter, value).is_some() {
        return rewriter.emit(op, &[value, scale]);
    }
    if let Some((varying, factor)) = with_constant_factor(rewriter, value) {
        let factor = rewriter.emit(op, &[factor, scale])?;
        return rewriter.emit(Mul, &[varying, factor]);
    }
    let mut inputs = rewriter[value].inputs.clone();
    for input in &mut inputs {
        *input = scaled(rewriter, *input, op, scale)?;
    }
    rewriter.emit(rewriter.op(value).clone(), &inputs)
}

/// A cast clamps by itself, so a rectifier adds nothing if 0 has the lowest code.
fn drop_lower_bound(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some(found) = Quantize::find(rewriter, value));
    need!(let Some([steps, bound]) = rewriter.operands(found.steps, Max));
    need!(let Some(bound) = splat_value(rewriter, bound));
    need!(bound.to_f64() + found.zero <= Scalar::lowest(found.dtype).to_f64());
    Quantize { steps, ..found }.emit(rewriter).map(Some)
}
