//! Between ordinary numbers and the codes of narrow ones.

use tachylite_ir::{Constant, DType, Minifloat, Op, StorageFormat, Tensor};

use crate::Value;

const F32_MANTISSA_BITS: i64 = 23;
const F32_BIAS: i64 = 127;

/// What becomes of a number that is too large for a float type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overflow {
    /// The largest finite value.
    Saturate,
    /// Infinity, or else NaN, or else the largest value.
    Escape,
}

/// Which power of two stands for a number between two.
#[derive(Clone, Copy)]
pub enum Rounding {
    /// The larger.
    Up,
    /// The smaller.
    Down,
    /// The nearer, and of two the larger.
    Nearest,
}

/// The type whose elements stand for those of a storage type inside a module.
pub fn carrier(dtype: DType) -> DType {
    match StorageFormat::of(dtype) {
        Some(StorageFormat::Integer { signed: true, .. }) => DType::I8,
        Some(_) => DType::U8,
        None => dtype,
    }
}

impl Value<'_> {
    /// The numbers that these codes of `dtype` stand for. Those of other types pass through.
    pub fn decoded(self, dtype: DType) -> Self {
        match StorageFormat::of(dtype) {
            None | Some(StorageFormat::Integer { .. }) => self,
            Some(narrow) => {
                let table = (0..=u8::MAX).map(|code| narrow.decode(code) as f32);
                let table = self
                    .tracer
                    .constant(Tensor::vector(table.collect::<Vec<_>>()));
                table.gather(0, self.cast(DType::I32))
            }
        }
    }

    /// These numbers cast to any numeric type; for a narrow one, as its codes.
    pub fn encoded(self, dtype: DType, overflow: Overflow, rounding: Rounding) -> Self {
        let codes = match StorageFormat::of(dtype) {
            None => self,
            Some(StorageFormat::Float(format)) => self.cast(DType::F32).minifloat(format, overflow),
            Some(StorageFormat::PowerOfTwo) => {
                self.cast(DType::F32).power_of_two(overflow, rounding)
            }
            Some(StorageFormat::Integer { bits, signed }) => {
                let (whole, unused) = (self.cast(DType::I32), i64::from(32 - bits));
                let wrapped = if signed {
                    whole << unused >> unused
                } else {
                    whole & ((1 << bits) - 1)
                };
                // The standard leaves a float that does not fit open; its reference gives 0.
                if self.dtype().is_float() {
                    whole.only_if(whole.equal(wrapped), 0)
                } else {
                    wrapped
                }
            }
        };
        codes.cast(carrier(dtype))
    }

    /// The same bits as another type of the same width.
    pub fn bit_cast(self, dtype: DType) -> Self {
        match self.dtype() == dtype {
            true => self,
            false => self.apply(Op::BitCast(dtype)),
        }
    }

    fn minifloat(self, format: Minifloat, overflow: Overflow) -> Self {
        let (bias, mantissa_bits) = (i64::from(format.bias), i64::from(format.mantissa_bits));
        let (largest, sign) = (i64::from(format.largest), i64::from(format.sign()));
        let size = self
            .abs()
            .min(2.0 * StorageFormat::Float(format).decode(format.largest));
        let exponent = ((size.bit_cast(DType::I32) >> F32_MANTISSA_BITS) - F32_BIAS).max(1 - bias);
        // Scaled so that the last place is 1. A carry out of the mantissa raises the exponent.
        let scale =
            ((-exponent + (mantissa_bits + F32_BIAS)) << F32_MANTISSA_BITS).bit_cast(DType::F32);
        let magnitude =
            (size * scale).round().cast(DType::I32) + ((exponent + (bias - 1)) << mantissa_bits);

        let escape = format
            .infinity
            .or(format.nan)
            .filter(|_| overflow == Overflow::Escape);
        let magnitude = magnitude.replace_if(
            magnitude.greater(largest),
            escape.map_or(largest, i64::from),
        );
        let mut is_negative = self.bit_cast(DType::I32).less(0);
        if format.nan == Some(format.sign()) {
            is_negative = is_negative & !magnitude.equal(0);
        }
        let code = (magnitude | sign).only_if(is_negative, magnitude);
        code.replace_if(self.is_nan(), format.nan.map_or(sign, i64::from))
    }

    fn power_of_two(self, overflow: Overflow, rounding: Rounding) -> Self {
        const NAN: i64 = 255;
        let bits = self.bit_cast(DType::I32) & i64::from(i32::MAX);
        let nudge = match rounding {
            Rounding::Up => (1 << F32_MANTISSA_BITS) - 1,
            Rounding::Down => 0,
            Rounding::Nearest => 1 << (F32_MANTISSA_BITS - 1),
        };
        let highest = if overflow == Overflow::Saturate {
            NAN - 1
        } else {
            NAN
        };
        // The code 0 is not zero but the subnormal whose top bit alone is set.
        let code = ((bits + nudge) >> F32_MANTISSA_BITS).min(highest);
        let code = code.replace_if(bits.less_equal(1 << (F32_MANTISSA_BITS - 1)), 0);
        code.replace_if(bits.greater_equal(NAN << F32_MANTISSA_BITS), NAN)
    }

    /// Splits each byte into codes of `bits` bits, low ones first, along the last axis. Those of a
    /// constant stay packed.
    pub fn unpacked(self, bits: usize) -> Self {
        if bits >= 8 {
            return self;
        }
        let packed = |bytes: Constant| {
            let mut shape = bytes.shape().to_vec();
            let last = shape.last_mut()?;
            *last = last.checked_mul(8 / bits)?;
            Constant::packed(DType::U8, shape, bits as u32, bytes).ok()
        };
        if let Some(codes) = self.as_constant().and_then(packed) {
            return self.tracer.constant(codes);
        }
        let shifts = Tensor::vector((0..8_u8).step_by(bits).collect::<Vec<_>>());
        let codes = self.unsqueeze(self.rank()) >> self.tracer.constant(shifts);
        (codes & ((1 << bits) - 1)).merge(self.last_axis()..self.rank() + 1)
    }
}
