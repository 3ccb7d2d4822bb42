//! Single typed values.

use std::fmt;

use half::{bf16, f16};

use crate::{DType, Element, StorageFormat, Tensor};

/// One value of any element type. Compared and hashed by its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    /// The element's bits, extended with zeros.
    bits: u64,
}

/// Rounds so that rounding again, to a 16-bit float, gives what rounding once would have.
#[inline]
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (kept, exact) = (f64::from(nearest).abs(), value.abs());
    let truncated = nearest.to_bits() - u32::from(kept > exact);
    f32::from_bits(truncated | u32::from(kept != exact))
}

impl Scalar {
    /// The scalar whose representation is the low bits of `bits`.
    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        let bits = match dtype {
            DType::Bool => u64::from(bits != 0),
            _ => bits & (u64::MAX >> (64 - dtype.bits())),
        };
        Self { dtype, bits }
    }

    /// The nearest float of the given type; for an integer type, the value without its fraction,
    /// clamped to the type's range.
    pub fn from_f64(dtype: DType, value: f64) -> Self {
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::F16 => f16::from_f32(round_to_odd(value)).to_bits().into(),
            DType::BF16 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
            _ if let Some(narrow) = StorageFormat::of(dtype) => narrow.nearest(value).into(),
            _ => {
                let (lowest, highest) = (Self::lowest(dtype), Self::highest(dtype));
                (value as i128).clamp(lowest.to_i128(), highest.to_i128()) as u64
            }
        };
        Self::from_bits(dtype, bits)
    }

    /// The nearest float of the given type; for an integer type, the value wrapped into its range.
    pub fn from_i64(dtype: DType, value: i64) -> Self {
        match dtype.is_float() || dtype.is_storage() {
            true => Self::from_f64(dtype, value as f64),
            false => Self::from_bits(dtype, value as u64),
        }
    }

    /// The value that no other is below: negative infinity for floats.
    pub fn lowest(dtype: DType) -> Self {
        match dtype {
            _ if dtype.is_float() => Self::from_f64(dtype, f64::NEG_INFINITY),
            _ if dtype.is_signed_integer() => Self::from_bits(dtype, 1 << (dtype.bits() - 1)),
            _ => Self::from_bits(dtype, 0),
        }
    }

    /// The value that no other is above: infinity for floats.
    pub fn highest(dtype: DType) -> Self {
        match dtype.is_float() {
            true => Self::from_f64(dtype, f64::INFINITY),
            false => Self::from_bits(dtype, !Self::lowest(dtype).bits),
        }
    }

    /// The elements of a tensor in row-major order.
    pub fn elements_of(tensor: &Tensor) -> impl ExactSizeIterator<Item = Self> {
        let dtype = tensor.dtype();
        let elements = tensor.as_bytes().chunks_exact(dtype.bytes_for(1));
        elements.map(move |bytes| Self::from_le_bytes(dtype, bytes))
    }

    /// The element that is stored in these little-endian bytes.
    pub fn from_le_bytes(dtype: DType, bytes: &[u8]) -> Self {
        let mut padded = [0; size_of::<u64>()];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::from_bits(dtype, u64::from_le_bytes(padded))
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The representation, extended with zeros.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self.dtype {
            DType::F16 => f16::from_bits(self.bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(self.bits as u16).to_f64(),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            DType::F64 => f64::from_bits(self.bits),
            dtype if let Some(narrow) = StorageFormat::of(dtype) => narrow.decode(self.bits as u8),
            _ => self.to_i128() as f64,
        }
    }

    /// The exact value of an integer or truth value; a float without its fraction.
    pub fn to_i128(self) -> i128 {
        let unused = 64 - self.dtype.bits();
        match self.dtype {
            dtype if dtype.is_float() || StorageFormat::of(dtype).is_some() => {
                self.to_f64() as i128
            }
            dtype if dtype.is_signed_integer() => ((self.bits << unused) as i64 >> unused).into(),
            _ => self.bits.into(),
        }
    }

    /// The value without its fraction, clamped to the range of `i64`.
    pub fn to_i64(self) -> i64 {
        self.to_i128().clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(element: T) -> Self {
        Self::from_le_bytes(T::DTYPE, bytemuck::bytes_of(&element))
    }
}

/// Prints the value alone, with enough digits to read it back.
impl fmt::Display for Scalar {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            DType::Bool => write!(formatter, "{}", self.bits != 0),
            DType::F64 => write!(formatter, "{:?}", self.to_f64()),
            dtype if dtype.is_float() => write!(formatter, "{:?}", self.to_f64() as f32),
            dtype if dtype.is_storage() => write!(formatter, "{}", self.to_f64()),
            _ => write!(formatter, "{}", self.to_i128()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_wrap_and_floats_clamp() {
        assert_eq!(Scalar::from_i64(DType::I8, 200), (-56_i8).into());
        assert_eq!(Scalar::from_f64(DType::I8, 200.0), i8::MAX.into());
        assert_eq!(Scalar::from_f64(DType::I16, -2.9), (-2_i16).into());
        assert_eq!(Scalar::from_f64(DType::U64, f64::NAN), 0_u64.into());
    }

    #[test]
    fn halves_are_rounded_once() {
        assert_eq!(
            Scalar::from_f64(DType::F16, 2049_f64.next_up()).to_f64(),
            2050.0
        );
        assert_eq!(
            Scalar::from_f64(DType::BF16, 257_f64.next_up()).to_f64(),
            258.0
        );
    }

    #[test]
    fn extremes_match_the_rust_types() {
        assert_eq!(Scalar::lowest(DType::I64), i64::MIN.into());
        assert_eq!(Scalar::highest(DType::U16), u16::MAX.into());
        assert_eq!(Scalar::highest(DType::Bool), true.into());
        assert_eq!(Scalar::lowest(DType::F16), f16::NEG_INFINITY.into());
    }
}
