//! Element types.

use std::fmt;
use std::str::FromStr;

use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

use crate::{Error, error};

mod sealed {
    pub trait Sealed: super::NoUninit + super::CheckedBitPattern {}
}

/// A Rust type that can be the element of a [`Tensor`](crate::Tensor).
pub trait Element: sealed::Sealed + Copy + Default + PartialOrd + fmt::Debug + Send + Sync {
    /// The element type that this Rust type stands for.
    const DTYPE: DType;
}

macro_rules! dtypes {
    (
        $($variant:ident($element:ident) $doc:literal,)*;
        $($stored:ident($name:literal) $stored_doc:literal,)*
    ) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)*
            $(#[doc = $stored_doc] $stored,)*
        }

        impl DType {
            /// Every element type but the [storage types](Self::is_storage).
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            const STORAGE: &[Self] = &[$(Self::$stored),*];

            /// Whether a model's inputs and outputs may have this type, but no target computes in it.
            /// In a tensor such a number takes a whole byte, and a signed integer fills it.
            pub const fn is_storage(self) -> bool {
                matches!(self, $(Self::$stored)|*)
            }

            /// The bits that one element takes in a tensor; for strings, the fewest.
            #[inline]
            pub const fn bits(self) -> usize {
                match self {
                    $(Self::$variant => 8 * size_of::<$element>(),)*
                    $(Self::$stored)|* => 8,
                }
            }

            /// The type's name, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($element),)*
                    $(Self::$stored => $name,)*
                }
            }
        }

        $(
            impl sealed::Sealed for $element {}

            impl Element for $element {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes! {
    Bool(bool) "A truth value, stored as a byte that is 0 or 1.",
    I8(i8) "An 8-bit signed integer.",
    U8(u8) "An 8-bit unsigned integer.",
    I16(i16) "A 16-bit signed integer.",
    U16(u16) "A 16-bit unsigned integer.",
    I32(i32) "A 32-bit signed integer.",
    U32(u32) "A 32-bit unsigned integer.",
    I64(i64) "A 64-bit signed integer.",
    U64(u64) "A 64-bit unsigned integer.",
    F16(f16) "An IEEE half-precision float.",
    BF16(bf16) "A 16-bit float with the range of `f32`.",
    F32(f32) "An IEEE single-precision float.",
    F64(f64) "An IEEE double-precision float.",
    ;
    I4("i4") "A 4-bit signed integer.",
    U4("u4") "A 4-bit unsigned integer.",
    I2("i2") "A 2-bit signed integer.",
    U2("u2") "A 2-bit unsigned integer.",
    F8E4M3FN("f8e4m3fn") "An 8-bit float with 4 exponent bits and no infinity.",
    F8E4M3FNUZ("f8e4m3fnuz") "An 8-bit float with 4 exponent bits, no infinity and one zero.",
    F8E5M2("f8e5m2") "An 8-bit float with 5 exponent bits.",
    F8E5M2FNUZ("f8e5m2fnuz") "An 8-bit float with 5 exponent bits, no infinity and one zero.",
    F8E8M0("f8e8m0") "An 8-bit power of two.",
    F6E2M3("f6e2m3") "A finite 6-bit float with 2 exponent bits.",
    F6E3M2("f6e3m2") "A finite 6-bit float with 3 exponent bits.",
    F4E2M1("f4e2m1") "A finite 4-bit float.",
    String("string") "Text; see [`Tensor::from_strings`](crate::Tensor::from_strings).",
}

impl DType {
    /// Whether this is a floating-point type of 16 bits or more.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed or unsigned integer type of 8 bits or more.
    pub const fn is_integer(self) -> bool {
        self.is_signed_integer() || matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether this is a signed integer type of 8 bits or more.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// The bytes that `count` elements take, or `usize::MAX` if that overflows.
    #[inline]
    pub const fn bytes_for(self, count: usize) -> usize {
        match count.checked_mul(self.bits()) {
            Some(bits) => bits.div_ceil(8),
            None => usize::MAX,
        }
    }

    /// The type in which sums of this type accumulate unless an operator says otherwise: `f32` for
    /// the 16-bit floats, else the type itself.
    #[doc(hidden)]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            other => other,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Reads the [name](DType::name) of any type.
impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let mut known = Self::ALL.iter().chain(Self::STORAGE).copied();
        known
            .find(|dtype| dtype.name() == name)
            .ok_or_else(|| error!(InvalidInput, "unknown element type {name:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_parses_back() {
        for dtype in [DType::Bool, DType::BF16, DType::I4, DType::String] {
            assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        }
        assert!("float".parse::<DType>().is_err());
    }
}
