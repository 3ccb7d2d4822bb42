//! Matching the quantisation and dequantisation of activations.

use tachylite_ir::ScalarOp::{Add, Cast, Div, Mul, Round, Sub, Xor};
use tachylite_ir::{DType, Op, Reduction, Result, Scalar, ValueId, Window};

use crate::quantized::is_byte;
use crate::rewrite::{Rewriter, Rewritten, broadcast_constant, either_order, need, splat_value};

/// More instructions than any exporter puts between a tensor's codes and their use.
pub(crate) const MAX_STEPS: usize = 8;

/// What an unsigned code is above the signed one for the same number.
pub(super) const SHIFT: f64 = 128.0;

/// `(codes - zero) * scale`, in any float.
#[derive(Clone, Copy)]
pub(super) struct Dequantize {
    pub codes: ValueId,
    pub zero: f64,
    pub scale: f64,
}

impl Dequantize {
    /// Views of the value become views of its codes.
    pub fn find(rewriter: &mut Rewriter<'_>, value: ValueId) -> Result<Option<Self>> {
        Self::within(rewriter, value, MAX_STEPS)
    }

    fn within(rewriter: &mut Rewriter<'_>, value: ValueId, steps: usize) -> Result<Option<Self>> {
        need!(let Some(steps) = steps.checked_sub(1));
        let (op, inputs) = (rewriter.op(value).clone(), rewriter[value].inputs.clone());
        match (op, &inputs[..]) {
            (Op::Elementwise(Cast(DType::F32)), &[codes]) => {
                let (zero, scale) = (0.0, 1.0);
                Ok(is_byte(rewriter.ty(codes).dtype).then_some(Self { codes, zero, scale }))
            }
            (Op::Elementwise(Cast(DType::F16 | DType::BF16)), &[input]) => {
                Self::within(rewriter, input, steps)
            }
            (Op::Elementwise(Sub), &[input, zero]) => {
                need!(let Some(zero) = uniform_value(rewriter, zero));
                need!(let Some(found @ Self { scale: 1.0, .. }) = Self::within(rewriter, input, steps)?);
                let zero = found.zero + zero;
                Ok(Some(Self { zero, ..found }))
            }
            (Op::Elementwise(Mul), &[left, right]) => {
                let scaled = |(input, factor)| Some((input, uniform_value(rewriter, factor)?));
                need!(let Some((input, factor)) = either_order([left, right]).into_iter().find_map(scaled));
                need!(let Some(found) = Self::within(rewriter, input, steps)?);
                let scale = found.scale * factor;
                Ok(Some(Self { scale, ..found }))
            }
            (view, &[input]) if view.is_view() => {
                need!(let Some(found) = Self::within(rewriter, input, steps)?);
                let codes = rewriter.emit(view, &[found.codes])?;
                Ok(Some(Self { codes, ..found }))
            }
            _ => Ok(None),
        }
    }

    /// The same numbers, with unsigned codes.
    pub fn unsigned(self, rewriter: &mut Rewriter<'_>) -> Result<Self> {
        if rewriter.ty(self.codes).dtype == DType::U8 {
            return Ok(self);
        }
        Ok(Self {
            codes: flip_signedness(rewriter, self.codes)?,
            zero: self.zero + SHIFT,
            ..self
        })
    }

    fn emit(self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let floats = rewriter.cast(self.codes, DType::F32)?;
        let centred = rewriter.with_scalar(Sub, floats, self.zero)?;
        rewriter.with_scalar(Mul, centred, self.scale)
    }
}

/// `cast(round(steps) + zero)` to a byte.
pub(crate) struct Quantize {
    pub steps: ValueId,
    pub zero: f64,
    pub dtype: DType,
}

impl Quantize {
    pub fn find(rewriter: &Rewriter<'_>, value: ValueId) -> Option<Self> {
        let (&Op::Elementwise(Cast(dtype)), [whole]) = rewriter.parts(value)? else {
            return None;
        };
        let (rounded, zero) = match rewriter.operands(whole, Add) {
            Some([rounded, zero]) => (rounded, zero_point(rewriter, zero)?),
            None => (whole, 0.0),
        };
        let [steps] = rewriter.operands(rounded, Round)?;
        (is_byte(dtype) && rewriter.ty(steps).dtype == DType::F32).then_some(Self {
            steps,
            zero,
            dtype,
        })
    }

    pub fn emit(self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let mut whole = rewriter.emit(Round, &[self.steps])?;
        if self.zero != 0.0 {
            whole = rewriter.with_scalar(Add, whole, self.zero)?;
        }
        rewriter.cast(whole, self.dtype)
    }
}

/// Bytes moved by [`SHIFT`] into the other 8-bit type.
pub(super) fn flip_signedness(rewriter: &mut Rewriter<'_>, codes: ValueId) -> Result<ValueId> {
    let dtype = match rewriter.ty(codes).dtype {
        DType::U8 => DType::I8,
        _ => DType::U8,
    };
    let wrapped = rewriter.cast(codes, dtype)?;
    let top_bit = rewriter.splat(Scalar::from_bits(dtype, 0x80), &rewriter.shape(wrapped))?;
    rewriter.emit(Xor, &[wrapped, top_bit])
}

/// The value of a splat that is small and whole, so that sums with it are exact.
pub(super) fn zero_point(rewriter: &Rewriter<'_>, value: ValueId) -> Option<f64> {
    let number = splat_value(rewriter, value)?.to_f64();
    (number == f64::from(number as i16)).then_some(number)
}

/// The one number that a stored constant, or a broadcast of it, holds throughout.
fn uniform_value(rewriter: &Rewriter<'_>, value: ValueId) -> Option<f64> {
    let tensor = broadcast_constant(rewriter, value)?.stored().ok()??;
    let mut elements = Scalar::elements_of(&tensor);
    let first = elements.next()?;
    elements.all(|other| other == first).then(|| first.to_f64())
}

/// The largest of some numbers is that of the largest code.
pub(super) fn pool_codes(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::WindowReduce { reduction: Reduction::Max, windows } = rewriter.op(value));
    // A window of nothing but padding gives −∞, for which there is no code.
    let meets_input = |window: &Window| {
        let ends = [&window.padding.before, &window.padding.after].map(|end| end.as_constant());
        let is_short = |end: Option<i64>| end.is_some_and(|end| end < window.size as i64);
        window.dilation == 1 && ends.into_iter().all(is_short)
    };
    need!(windows.iter().all(meets_input));
    let (pool, input) = (rewriter.op(value).clone(), rewriter.input(value));
    need!(let Some(found) = Dequantize::find(rewriter, input)?);
    need!(found.scale > 0.0);
    let codes = rewriter.emit(pool, &[found.codes])?;
    let floats = Dequantize { codes, ..found }.emit(rewriter)?;
    rewriter.cast(floats, rewriter.ty(value).dtype).map(Some)
}

/// Quantising just as the input was dequantised gives its codes back.
pub(super) fn keep_codes(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some(Quantize { steps, zero, dtype }) = Quantize::find(rewriter, value));
    need!(let Some([real, scale]) = rewriter.operands(steps, Div));
    need!(let Some(scale) = uniform_value(rewriter, scale));
    need!(let Some(found) = Dequantize::find(rewriter, real)?);
    let is_exact = (scale as f32).is_normal() && ((scale * 4.0 * SHIFT) as f32).is_finite();
    let is_same = (found.scale, found.zero, rewriter.ty(found.codes).dtype) == (scale, zero, dtype);
    Ok((is_exact && is_same && zero.abs() <= 2.0 * SHIFT).then_some(found.codes))
}
