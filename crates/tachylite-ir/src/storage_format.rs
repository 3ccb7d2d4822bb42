//! The encodings of the numeric [storage types](DType::is_storage): 2- and 4-bit integers, FP8, FP6
//! and FP4.

use crate::DType;

/// The encoding of a number of 8 bits or fewer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageFormat {
    /// An integer in two's complement, or without a sign.
    Integer {
        /// The width.
        bits: u32,
        /// Whether the top bit counts negatively.
        signed: bool,
    },
    /// A sign, an exponent and a mantissa.
    Float(Minifloat),
    /// 2 to the power of the code less 127. The code 255 is NaN.
    PowerOfTwo,
}

/// A float whose top bit is its sign. The other bits, its magnitude, grow with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloat {
    /// The width.
    pub bits: u32,
    /// The width of the mantissa.
    pub mantissa_bits: u32,
    /// The exponent field of 1.0.
    pub bias: i32,
    /// The largest finite magnitude. Those above it are NaN, but for an infinity.
    pub largest: u8,
    /// The magnitude of infinity.
    pub infinity: Option<u8>,
    /// The code that NaN is written as. It may take the place of the negative zero.
    pub nan: Option<u8>,
}

impl StorageFormat {
    /// The encoding of a type, if it is a numeric storage type.
    pub fn of(dtype: DType) -> Option<Self> {
        let integer = |bits, signed| Self::Integer { bits, signed };
        let float = |bits, mantissa_bits, bias, largest, infinity, nan| {
            Self::Float(Minifloat {
                bits,
                mantissa_bits,
                bias,
                largest,
                infinity,
                nan,
            })
        };
        Some(match dtype {
            DType::I4 => integer(4, true),
            DType::U4 => integer(4, false),
            DType::I2 => integer(2, true),
            DType::U2 => integer(2, false),
            DType::F8E4M3FN => float(8, 3, 7, 0x7e, None, Some(0x7f)),
            DType::F8E4M3FNUZ => float(8, 3, 8, 0x7f, None, Some(0x80)),
            DType::F8E5M2 => float(8, 2, 15, 0x7b, Some(0x7c), Some(0x7e)),
            DType::F8E5M2FNUZ => float(8, 2, 16, 0x7f, None, Some(0x80)),
            DType::F8E8M0 => Self::PowerOfTwo,
            DType::F6E2M3 => float(6, 3, 1, 0x1f, None, None),
            DType::F6E3M2 => float(6, 2, 3, 0x1f, None, None),
            DType::F4E2M1 => float(4, 1, 1, 0x7, None, None),
            _ => return None,
        })
    }

    /// The width of a code.
    pub fn bits(self) -> u32 {
        match self {
            Self::Integer { bits, .. } | Self::Float(Minifloat { bits, .. }) => bits,
            Self::PowerOfTwo => 8,
        }
    }

    /// The byte that a tensor holds for the code in the low bits of `code`.
    pub fn extend(self, code: u8) -> u8 {
        let unused = 8 - self.bits();
        match self {
            Self::Integer { signed: true, .. } => ((code << unused) as i8 >> unused) as u8,
            _ => code << unused >> unused,
        }
    }

    /// The value of the code in the low bits of `code`.
    pub fn decode(self, code: u8) -> f64 {
        let code = self.extend(code);
        match self {
            Self::Integer { .. } => (code as i8).into(),
            Self::Float(format) => format.decode(code),
            Self::PowerOfTwo if code == u8::MAX => f64::NAN,
            Self::PowerOfTwo => 2.0_f64.powi(i32::from(code) - 127),
        }
    }

    /// The byte of a finite value that no other is nearer than.
    pub(crate) fn nearest(self, value: f64) -> u8 {
        let value = value.clamp(f32::MIN.into(), f32::MAX.into());
        let distance = |code: &u8| (self.decode(*code) - value).abs();
        let finite = (0..=u8::MAX).filter(|&code| self.decode(code).is_finite());
        let by_side = |code: &u8| self.decode(*code) * -value.signum();
        let nearest = finite.min_by(|left, right| {
            let by_distance = distance(left).total_cmp(&distance(right));
            by_distance.then(by_side(left).total_cmp(&by_side(right)))
        });
        self.extend(nearest.unwrap_or(0))
    }
}

impl Minifloat {
    /// The sign bit.
    pub fn sign(self) -> u8 {
        1 << (self.bits - 1)
    }

    fn decode(self, code: u8) -> f64 {
        let magnitude = code & !self.sign();
        let exponent = i32::from(magnitude >> self.mantissa_bits);
        let fraction = (f64::from(magnitude) / f64::from(1 << self.mantissa_bits)).fract();
        let size = match exponent {
            _ if Some(magnitude) == self.infinity => f64::INFINITY,
            _ if Some(code) == self.nan || magnitude > self.largest => f64::NAN,
            0 => fraction * 2.0_f64.powi(1 - self.bias),
            _ => (1.0 + fraction) * 2.0_f64.powi(exponent - self.bias),
        };
        if code == magnitude { size } else { -size }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Scalar};

    #[test]
    fn extremes_are_those_of_the_standards() {
        for (dtype, lowest, highest) in [
            (DType::I4, -8.0, 7.0),
            (DType::U2, 0.0, 3.0),
            (DType::F8E4M3FN, -448.0, 448.0),
            (DType::F8E4M3FNUZ, -240.0, 240.0),
            (DType::F8E5M2, -57344.0, 57344.0),
            (DType::F6E2M3, -7.5, 7.5),
            (DType::F6E3M2, -28.0, 28.0),
            (DType::F4E2M1, -6.0, 6.0),
        ] {
            assert_eq!(Scalar::from_f64(dtype, -1e30).to_f64(), lowest, "{dtype}");
            assert_eq!(Scalar::from_f64(dtype, 1e30).to_f64(), highest, "{dtype}");
        }
    }
}
