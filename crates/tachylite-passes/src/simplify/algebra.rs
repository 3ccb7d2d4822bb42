//! Algebraic simplification of scalar operators. No rule relies on values being finite.

use tachylite_ir::ScalarOp::{
    Add, And, Cast, Div, Mul, Neg, Not, Or, Pow, Rsqrt, Select, Sqrt, Sub,
};
use tachylite_ir::{DType, Op, Scalar, ValueId};

use crate::rewrite::{Rewriter, Rewritten, Rule, either_order, need, splat_value};

pub(super) const RULES: &[Rule] = &[
    drop_identity_operand,
    cancel_involution,
    merge_casts,
    simplify_select,
    expand_small_power,
    form_rsqrt,
];

/// x + 0, x − 0, x · 1, x / 1 and their like.
fn drop_identity_operand(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::Elementwise(op), [left, right])) = rewriter.parts(value));
    let dtype = rewriter.ty(value).dtype;
    let identity = match op {
        // Adding +0 would turn −0 into +0.
        Add => Scalar::from_f64(dtype, -0.0),
        Sub | Or => Scalar::from_i64(dtype, 0),
        Mul | Div | Pow => Scalar::from_i64(dtype, 1),
        And => Scalar::from_i64(dtype, -1),
        _ => return Ok(None),
    };
    let orders = either_order([left, right]);
    let orders = &orders[..if op.is_commutative() { 2 } else { 1 }];
    let found = (orders.iter()).find(|(_, other)| splat_value(rewriter, *other) == Some(identity));
    Ok(found.map(|&(kept, _)| kept))
}

fn cancel_involution(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Elementwise(op @ (Neg | Not)) = rewriter.op(value));
    let inner = rewriter.operands(rewriter.input(value), op);
    Ok(inner.map(|[original]| original))
}

/// Drops a cast to the same type, and one to a wider type that is cast again.
fn merge_casts(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Elementwise(Cast(target)) = rewriter.op(value));
    let input = rewriter.input(value);
    if rewriter.ty(input).dtype == target {
        return Ok(Some(input));
    }
    need!(let &Op::Elementwise(Cast(between)) = rewriter.op(input));
    let source = rewriter.input(input);
    need!(widens(rewriter.ty(source).dtype, between));
    rewriter.cast(source, target).map(Some)
}

/// Whether a cast keeps every value, and also the rules by which a further cast treats it: floats
/// clamp to an integer type where integers wrap.
fn widens(from: DType, to: DType) -> bool {
    let keeps_sign = to.is_signed_integer() || !from.is_signed_integer();
    let same_kind =
        (from.is_float() && to.is_float()) || (from.is_integer() && to.is_integer() && keeps_sign);
    from == DType::Bool || (same_kind && to.bits() > from.bits())
}

fn simplify_select(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([condition, chosen, otherwise]) = rewriter.operands(value, Select));
    if let Some([opposite]) = rewriter.operands(condition, Not) {
        let swapped = rewriter.emit(Select, &[opposite, otherwise, chosen])?;
        return Ok(Some(swapped));
    }
    Ok(match splat_value(rewriter, condition) {
        Some(known) if known == true.into() => Some(chosen),
        Some(_) => Some(otherwise),
        None => (chosen == otherwise).then_some(chosen),
    })
}

/// x² and x³ as products.
fn expand_small_power(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([base, exponent]) = rewriter.operands(value, Pow));
    need!(let Some(exponent @ (2.0 | 3.0)) = splat_value(rewriter, exponent).map(Scalar::to_f64));
    let mut power = base;
    for _ in 1..exponent as usize {
        power = rewriter.emit(Mul, &[power, base])?;
    }
    Ok(Some(power))
}

/// 1 / √x.
fn form_rsqrt(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([numerator, denominator]) = rewriter.operands(value, Div));
    need!(splat_value(rewriter, numerator).is_some_and(|scalar| scalar.to_f64() == 1.0));
    need!(let Some([radicand]) = rewriter.operands(denominator, Sqrt));
    rewriter.emit(Rsqrt, &[radicand]).map(Some)
}
