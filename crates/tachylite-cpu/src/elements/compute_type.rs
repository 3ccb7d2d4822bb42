//! Compute types: what elements are widened to while they are computed on.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tachylite_ir::{DType, Scalar};

use super::number::Number;
use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};

/// How the values of an element type are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComputeType {
    /// A byte that is 0 or 1.
    Bool,
    /// `f32`, for floats of up to 32 bits.
    F32,
    /// `f64`.
    F64,
    /// `i32`, for the integers that it can hold, wrapped into their type's range.
    I32,
    /// `i64`, for the other integers, likewise. A `u64` keeps its bits.
    I64,
}

impl ComputeType {
    /// Whether kernels compute with this element type at all.
    pub fn exists_for(dtype: DType) -> bool {
        use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        matches!(
            dtype,
            Bool | I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | F16 | BF16 | F32 | F64
        )
    }

    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::F16 | DType::BF16 | DType::F32 => Self::F32,
            DType::F64 => Self::F64,
            DType::U32 | DType::I64 | DType::U64 => Self::I64,
            _ => Self::I32,
        }
    }

    /// The element type that is stored exactly as it is computed.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I32 => DType::I32,
            Self::I64 => DType::I64,
        }
    }

    pub fn size(self) -> usize {
        self.dtype().bytes_for(1)
    }

    /// Whether the type has every value of its compute type.
    pub fn holds_all(dtype: DType) -> bool {
        dtype == DType::Bool || Self::is_native(dtype)
    }

    /// Whether memory of this type can be computed on where it lies. A [`BoolByte`] cannot.
    pub fn is_native(dtype: DType) -> bool {
        matches!(
            dtype,
            DType::F32 | DType::F64 | DType::I32 | DType::I64 | DType::U64
        )
    }
}

/// Wraps an integer into the range of `dtype`.
pub fn wrap(dtype: DType) -> impl Fn(i64) -> i64 + Copy {
    let mask = (u64::MAX >> (64 - dtype.bits())) as i64;
    let sign = if dtype.is_signed_integer() {
        1 << (dtype.bits() - 1)
    } else {
        0
    };
    move |value| ((value & mask) ^ sign).wrapping_sub(sign)
}

/// The Rust type of either integer [`ComputeType`]. Operators are written once, for `i64`, and the
/// compiler narrows them.
pub trait Integer: Copy + Into<i64> {
    fn truncate(value: i64) -> Self;

    /// The one operator that the compiler cannot narrow.
    fn shift_right(self, count: Self) -> Self;
}

macro_rules! integers {
    ($($signed:ty: $unsigned:ty),*) => {$(
        impl Integer for $signed {
            #[inline(always)]
            fn truncate(value: i64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn shift_right(self, count: Self) -> Self {
                self >> (count as $unsigned).min((Self::BITS - 1).into())
            }
        }
    )*};
}

integers!(i32: u32, i64: u64);

/// An element as it lies in memory.
pub trait Element: Copy {
    /// The Rust type of its [`ComputeType`].
    type Wide: Number;

    fn widen(self) -> Self::Wide;

    fn narrow(wide: Self::Wide) -> Self;

    fn widen_all(stored: &[Self], wide: &mut [Self::Wide]) {
        wide.iter_mut()
            .zip(stored)
            .for_each(|(wide, stored)| *wide = stored.widen());
    }

    fn narrow_all(wide: &[Self::Wide], stored: &mut [Self]) {
        stored
            .iter_mut()
            .zip(wide)
            .for_each(|(stored, &wide)| *stored = Self::narrow(wide));
    }
}

macro_rules! primitives {
    ($($stored:ty => $wide:ty),*) => {$(
        impl Element for $stored {
            type Wide = $wide;

            fn widen(self) -> $wide {
                self as $wide
            }

            fn narrow(wide: $wide) -> Self {
                wide as Self
            }
        }
    )*};
}

primitives!(i8 => i32, u8 => i32, i16 => i32, u16 => i32, i32 => i32, u32 => i64, i64 => i64);
primitives!(u64 => u64, f32 => f32, f64 => f64);

macro_rules! halves {
    ($($stored:ty),*) => {$(
        impl Element for $stored {
            type Wide = f32;

            fn widen(self) -> f32 {
                self.to_f32()
            }

            fn narrow(wide: f32) -> Self {
                Self::from_f32(wide)
            }

            fn widen_all(stored: &[Self], wide: &mut [f32]) {
                stored.convert_to_f32_slice(wide);
            }

            fn narrow_all(wide: &[f32], stored: &mut [Self]) {
                stored.convert_from_f32_slice(wide);
            }
        }
    )*};
}

halves!(f16, bf16);

/// A `bool` in memory that may hold any byte, as a weight's file can.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct BoolByte(u8);

impl Element for BoolByte {
    type Wide = u8;

    fn widen(self) -> u8 {
        u8::from(self.0 != 0)
    }

    fn narrow(wide: u8) -> Self {
        Self(wide)
    }
}

/// Calls a function that is generic over [`Element`] with the Rust type of a [`DType`].
macro_rules! with_stored {
    ($dtype:expr, $($function:ident)::+($($argument:expr),*)) => {{
        use tachylite_ir::DType;
        match $dtype {
            DType::Bool => $($function)::+::<$crate::elements::BoolByte>($($argument),*),
            DType::I8 => $($function)::+::<i8>($($argument),*),
            DType::U8 => $($function)::+::<u8>($($argument),*),
            DType::I16 => $($function)::+::<i16>($($argument),*),
            DType::U16 => $($function)::+::<u16>($($argument),*),
            DType::I32 => $($function)::+::<i32>($($argument),*),
            DType::U32 => $($function)::+::<u32>($($argument),*),
            DType::I64 => $($function)::+::<i64>($($argument),*),
            DType::U64 => $($function)::+::<u64>($($argument),*),
            DType::F16 => $($function)::+::<half::f16>($($argument),*),
            DType::BF16 => $($function)::+::<half::bf16>($($argument),*),
            DType::F32 => $($function)::+::<f32>($($argument),*),
            DType::F64 => $($function)::+::<f64>($($argument),*),
            other => unreachable!("binding refuses {other}"),
        }
    }};
}
pub(crate) use with_stored;

/// Calls a function that is generic over [`Number`] with the one that a type of numbers is computed
/// as.
macro_rules! with_numbers {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::elements::ComputeType;
        match ComputeType::of($dtype) {
            ComputeType::F32 => $function::<f32>($($argument),*),
            ComputeType::F64 => $function::<f64>($($argument),*),
            ComputeType::I32 => $function::<i32>($($argument),*),
            ComputeType::I64 if $dtype == DType::U64 => $function::<u64>($($argument),*),
            ComputeType::I64 => $function::<i64>($($argument),*),
            ComputeType::Bool => unreachable!("truth values are not numbers"),
        }
    }};
}
pub(crate) use with_numbers;

/// Sets every value of a block to `value`.
///
/// # Safety
/// The matrix must hold the extent, in the value's compute type.
pub unsafe fn fill(value: Scalar, matrix: AnyMatrixPtr, extent: Extent) {
    /// # Safety
    /// The matrix must hold the extent.
    unsafe fn rows<T: Copy>(value: T, matrix: MatrixPtr<T>, extent: Extent) {
        for row in 0..extent.rows {
            // SAFETY: the row is within the extent.
            unsafe { std::slice::from_raw_parts_mut(matrix.at(row, 0), extent.columns) }
                .fill(value);
        }
    }

    // SAFETY: the matrix is used with its compute type.
    unsafe {
        match ComputeType::of(value.dtype()) {
            ComputeType::Bool => rows(value.to_i128() as u8, matrix.cast(), extent),
            ComputeType::F32 => rows(value.to_f64() as f32, matrix.cast(), extent),
            ComputeType::F64 => rows(value.to_f64(), matrix.cast(), extent),
            ComputeType::I32 => rows(value.to_i128() as i32, matrix.cast(), extent),
            ComputeType::I64 => rows(value.to_i128() as i64, matrix.cast(), extent),
        }
    }
}
