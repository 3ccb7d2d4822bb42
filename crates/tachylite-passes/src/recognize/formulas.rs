//! The composites that match as plain formulas: GELU, layer and RMS norms, and softmax.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::sync::LazyLock;

use tachylite_ir::Reduction::{Max, Mean, Sum};
use tachylite_ir::ScalarOp::{Erf, Exp, Gelu, GeluTanh, Rsqrt, Sqrt, Tanh};
use tachylite_ir::{DType, Norm, Op, Scalar, ValueId, inverse_permutation};

use super::pattern::{Bindings, Pattern};
use crate::rewrite::{Rewriter, Rewritten, need, splat_value};

fn x() -> Pattern {
    Pattern::Variable(0)
}

fn epsilon() -> Pattern {
    Pattern::Variable(1)
}

/// The variables of the first pattern that the value matches. Patterns are built on first use.
macro_rules! match_any {
    ($rewriter:expr, $value:expr, $patterns:expr) => {{
        static PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| $patterns.into());
        find(&PATTERNS, $rewriter, $value)
    }};
}

fn find(patterns: &[Pattern], rewriter: &Rewriter<'_>, value: ValueId) -> Option<Bindings> {
    let is_float = rewriter.checked_type(value).ok()?.dtype.is_float();
    let mut patterns = patterns.iter().filter(|_| is_float);
    patterns.find_map(|pattern| pattern.find(rewriter, value))
}

pub(super) fn gelu(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    let found = match_any!(rewriter, value, {
        [x() * 0.5 * ((x() * FRAC_1_SQRT_2).apply(Erf) + 1.0)]
    });
    need!(let Some(Bindings { values: [Some(input), _], .. }) = found);
    rewriter.emit(Gelu, &[input]).map(Some)
}

pub(super) fn gelu_tanh(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    const CUBIC: f64 = 0.044715;
    let found = match_any!(rewriter, value, {
        let expanded = x() + x() * x() * x() * CUBIC;
        let factored = x() * (x() * x() * CUBIC + 1.0);
        [expanded, factored].map(|cubic| x() * 0.5 * ((cubic * FRAC_2_PI.sqrt()).apply(Tanh) + 1.0))
    });
    need!(let Some(Bindings { values: [Some(input), _], .. }) = found);
    rewriter.emit(GeluTanh, &[input]).map(Some)
}

/// A layer norm is the RMS norm of centred rows.
pub(super) fn normalize(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    let found = match_any!(rewriter, value, {
        let mean_square = || (x() * x()).per_row(Mean) + epsilon();
        [
            x() / mean_square().apply(Sqrt).along_row(),
            x() * mean_square().apply(Rsqrt).along_row(),
            x() / mean_square().pow(0.5).along_row(),
            x() * mean_square().pow(-0.5).along_row(),
        ]
    });
    need!(let Some(Bindings { values: [Some(rows), Some(epsilon)], axis: Some(axis) }) = found);
    need!(let Some(epsilon) = splat_value(rewriter, epsilon));
    // The operator's epsilon is an `f32`, which would change an `f64` result.
    need!(epsilon.dtype() != DType::F64);
    let epsilon = Scalar::from_f64(DType::F32, epsilon.to_f64());
    let centred = match_any!(rewriter, rows, [x() - x().per_row(Mean).along_row()]);
    let centred = centred.filter(|centred| centred.axis == Some(axis));
    let (norm, input) = match centred.and_then(|centred| centred.values[0]) {
        Some(uncentred) => (Norm::Layer, uncentred),
        None => (Norm::Rms, rows),
    };
    along(rewriter, axis, Op::Normalize { norm, epsilon }, input)
}

pub(super) fn softmax(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    let found = match_any!(rewriter, value, {
        let weights = || (x() - x().per_row(Max).along_row()).apply(Exp);
        [weights() / weights().per_row(Sum).along_row()]
    });
    need!(let Some(Bindings { values: [Some(input), _], axis: Some(axis) }) = found);
    along(rewriter, axis, Op::Softmax, input)
}

/// Applies an operator on rows along any axis.
fn along(rewriter: &mut Rewriter<'_>, axis: usize, op: Op, input: ValueId) -> Rewritten {
    let mut to_last: Vec<_> = (0..rewriter.ty(input).rank()).collect();
    to_last[axis..].rotate_left(1);
    let rows = rewriter.transpose(input, &to_last)?;
    let result = rewriter.emit(op, &[rows])?;
    rewriter
        .transpose(result, &inverse_permutation(&to_last))
        .map(Some)
}
