//! Bringing lazy constants into the explicit quantised form, which is the only one that targets
//! keep compressed.
//!
//! Views, concatenations, casts and scalings of a quantised constant move into its codes, scales
//! and zero points. A dequantisation that a model spells out as `cast`, `sub` and `mul` is the same
//! steps, starting from bytes with a scale of 1. Nothing is evaluated.

use tachylite_ir::ScalarOp::{Cast, Mul, Sub};
use tachylite_ir::{Blockwise, Constant, Contents, DType, Op, Quantized, Result, ValueId};

use crate::blockwise::Spread;
use crate::lazy::LazyOps;
use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(crate) const RULES: &[Rule] = &[make_weights_explicit];

/// More steps than any exporter or pass puts between codes and their matmul.
const MAX_STEPS: usize = 12;

/// Only weights are rewritten, since that drops the roundings between the steps, as kernels that
/// read codes do.
fn make_weights_explicit(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let (Op::MatMul { .. } | Op::GatherMatMul) = rewriter.op(value));
    let mut inputs = rewriter[value].inputs.to_vec();
    need!(let Op::Literal(weights) = rewriter.op(inputs[1]));
    need!(weights.as_quantized().is_none());
    need!(let Some(quantized) = to_quantized(weights));
    inputs[1] = rewriter.literal(&Constant::quantized(quantized)?)?;
    rewriter.emit_copy(value, &inputs).map(Some)
}

/// A stack of matrices `[E, K, N]` side by side as `[K, E * N]`, which a target can pack as it does
/// any matmul's weights. A quantised stack stays quantised.
pub fn stack_as_matrix(stack: &Constant, [count, depth, columns]: [usize; 3]) -> Result<Constant> {
    let swapped = (stack.reshape(&[count, depth, columns])?).then(Op::Transpose(vec![1, 0, 2]))?;
    let matrix = swapped.reshape(&[depth, count * columns])?;
    to_quantized(&matrix).map_or(Ok(matrix), Constant::quantized)
}

/// A constant as codes, scales and zero points, if it is quantised or lazily made from one that is.
pub(crate) fn to_quantized(constant: &Constant) -> Option<Quantized> {
    within(constant, MAX_STEPS)
}

fn within(constant: &Constant, steps: usize) -> Option<Quantized> {
    let (op, inputs) = match constant.contents() {
        Contents::Quantized(quantized) => return Some(quantized.clone()),
        Contents::Lazy { op, inputs } if constant.dtype().is_float() => (op, inputs),
        _ => return None,
    };
    let (shape, steps) = (constant.shape(), steps.checked_sub(1)?);
    let inner = |input| within(input, steps);
    let [one, zero] = [1.0_f32, 0.0].map(|number| Blockwise::uniform(number.into(), shape));
    let (codes, scales, zero_points) = match (op, &inputs[..]) {
        (Op::Elementwise(Cast(_)), [codes]) if is_byte(codes.dtype()) => (codes.clone(), one, zero),
        (Op::Elementwise(Cast(_)), [floats]) if is_round_trip(floats, constant.dtype()) => {
            return None;
        }
        (Op::Elementwise(Cast(_)), [floats]) => parts(inner(floats)?),
        // The arithmetic of a quantised constant is no wider than `f32`.
        (Op::Elementwise(_), _) if constant.dtype() == DType::F64 => return None,
        (Op::Elementwise(Sub), [floats, subtrahend]) => {
            let (codes, scales, zero_points) = parts(inner(floats)?);
            if scales != one || zero_points != zero {
                return None;
            }
            (codes, one, Spread::of(subtrahend, steps).blockwise)
        }
        (Op::Elementwise(Mul), [left, right]) => {
            let (found, factor) = (inner(left).map(|found| (found, right)))
                .or_else(|| Some((inner(right)?, left)))?;
            let (codes, scales, zero_points) = parts(found);
            let mut factor = Spread::of(factor, steps);
            if scales != one {
                factor = Spread::new(&scales, shape).times(&factor).ok()?;
            }
            (codes, factor.blockwise, zero_points)
        }
        _ if op.is_view() || matches!(op, Op::Concat { .. }) => {
            let found: Vec<_> = inputs.iter().map(inner).collect::<Option<_>>()?;
            let moved = |parameters: fn(&Quantized) -> &Blockwise| {
                let spread = |each| Spread::new(parameters(each), each.codes().shape());
                let inputs = Vec::from_iter(found.iter().map(spread));
                Some(Spread::moved(op, &inputs, shape).ok()??.blockwise)
            };
            let codes = Vec::from_iter(found.iter().map(|each| each.codes().clone()));
            let codes = match op {
                Op::Reshape(_) => codes[0].reshape(shape),
                _ => Constant::lazy(op.clone(), codes),
            };
            (
                codes.ok()?,
                moved(Quantized::scales)?,
                moved(Quantized::zero_points)?,
            )
        }
        _ => return None,
    };
    Quantized::new(constant.dtype(), codes, scales, zero_points).ok()
}

/// Whether casting to `dtype` widens what another cast has just narrowed. Such a pair is there only
/// for its rounding.
fn is_round_trip(floats: &Constant, dtype: DType) -> bool {
    let Contents::Lazy {
        op: Op::Elementwise(Cast(narrow)),
        inputs,
    } = floats.contents()
    else {
        return false;
    };
    narrow.bits() < dtype.bits().min(inputs[0].dtype().bits())
}

fn parts(quantized: Quantized) -> (Constant, Blockwise, Blockwise) {
    (
        quantized.codes().clone(),
        quantized.scales().clone(),
        quantized.zero_points().clone(),
    )
}

pub(crate) fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}
