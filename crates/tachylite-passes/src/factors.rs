//! Quantised weights, taken apart again.

use tachylite_ir::ScalarOp::{Cast, Mul, Sub};
use tachylite_ir::{Constant, Contents, DType, Op};

use crate::lazy::{LazyOps, filled};

/// More steps than any exporter or pass puts between weights' codes and their product.
const MAX_STEPS: usize = 12;

/// A constant as `(codes - zero) * scale`. All three have its shape, and none is evaluated.
#[derive(Clone, Debug)]
pub struct Factors {
    /// Bytes, signed or not. Codes of fewer bits have a byte each.
    pub codes: Constant,
    /// The zero points, as `f32`.
    pub zero: Constant,
    /// The scales, as `f32`.
    pub scale: Constant,
}

impl Factors {
    /// The factors of a recipe that dequantises, perhaps beneath views, concatenations and casts
    /// among floats.
    pub fn of(constant: &Constant) -> Option<Self> {
        Self::within(constant, MAX_STEPS)
    }

    fn within(constant: &Constant, steps: usize) -> Option<Self> {
        let Contents::Lazy { op, inputs } = constant.contents() else {
            return None;
        };
        let steps = steps
            .checked_sub(1)
            .filter(|_| constant.dtype().is_float())?;
        let inner = |input| Self::within(input, steps);
        let splat = |number| filled(DType::F32, number, constant.shape()).ok();
        match (op, &inputs[..]) {
            (Op::Elementwise(Cast(_)), [codes]) if is_byte(codes.dtype()) => Some(Self {
                codes: codes.clone(),
                zero: splat(0.0)?,
                scale: splat(1.0)?,
            }),
            (Op::Elementwise(Cast(_)), [floats]) => inner(floats),
            (Op::Elementwise(Sub), [floats, zero]) => {
                let (found, zero) = (inner(floats)?, zero.cast(DType::F32).ok()?);
                let is_bare = found.zero == splat(0.0)? && found.scale == splat(1.0)?;
                is_bare.then_some(Self { zero, ..found })
            }
            (Op::Elementwise(Mul), [left, right]) => {
                let (found, factor) = (inner(left).map(|found| (found, right)))
                    .or_else(|| Some((inner(right)?, left)))?;
                let mut scale = factor.cast(DType::F32).ok()?;
                if found.scale != splat(1.0)? {
                    scale = found.scale.with(Mul, &scale).ok()?;
                }
                Some(Self { scale, ..found })
            }
            _ if op.is_view() || matches!(op, Op::Concat { .. }) => {
                let parts: Vec<_> = inputs.iter().map(inner).collect::<Option<_>>()?;
                let joined = |factor: fn(&Self) -> &Constant| {
                    Constant::lazy(op.clone(), parts.iter().map(factor).cloned().collect()).ok()
                };
                Some(Self {
                    codes: joined(|part| &part.codes)?,
                    zero: joined(|part| &part.zero)?,
                    scale: joined(|part| &part.scale)?,
                })
            }
            _ => None,
        }
    }
}

pub(crate) fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}
