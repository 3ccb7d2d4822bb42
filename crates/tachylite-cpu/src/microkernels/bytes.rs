//! Loads and stores of 8-bit integers, which dequantise or quantise on the way if asked to.

use tachylite_ir::DType;

use super::elementwise::{Dequantizer, Quantizer};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// Copies rows of `i8` or `u8` as `i32`, or with a dequantiser as `f32`.
///
/// # Safety
/// Both matrices must hold the extent.
#[inline(always)]
pub(super) unsafe fn load_bytes<S: Simd>(
    simd: S,
    dtype: DType,
    dequantizer: Option<Dequantizer>,
    source: MatrixPtr<u8>,
    destination: MatrixPtr,
    extent: Extent,
) {
    // Flipping a byte's sign bit and taking it off again extends the sign.
    let sign = simd.splat(f32::from_bits(if dtype == DType::I8 { 128 } else { 0 }));
    macro_rules! each {
        (|$code:ident| $value:expr) => {
            for row in 0..extent.rows {
                let (from, to) = (source.at(row, 0), destination.at(row, 0));
                for_vectors!(S, extent.columns, |column, lanes| {
                    // SAFETY: the lanes are within the extent.
                    let bytes = unsafe { simd.load_bytes(from.add(column), lanes) };
                    let $code = bytes.xor(sign).integer_sub(sign);
                    // SAFETY: the lanes are within the extent.
                    unsafe { simd.store_first(to.add(column), lanes, $value) };
                });
            }
        };
    }
    match dequantizer {
        Some(dequantizer) => each!(|code| dequantizer.apply(code.integer_to_float())),
        None => each!(|code| code),
    }
}

/// Copies rows of `i32`, or with a quantiser of `f32`, as bytes.
///
/// # Safety
/// Both matrices must hold the extent.
#[inline(always)]
pub(super) unsafe fn store_bytes<S: Simd>(
    simd: S,
    quantizer: Option<Quantizer>,
    source: MatrixPtr,
    destination: MatrixPtr<u8>,
    extent: Extent,
) {
    macro_rules! each {
        (|$value:ident| $code:expr) => {
            for row in 0..extent.rows {
                let (from, to) = (source.at(row, 0), destination.at(row, 0));
                for_vectors!(S, extent.columns, |column, lanes| {
                    // SAFETY: the lanes are within the extent.
                    let $value = unsafe { simd.load_first(from.add(column), lanes) };
                    // SAFETY: the lanes are within the extent.
                    unsafe { simd.store_bytes(to.add(column), lanes, $code) };
                });
            }
        };
    }
    let Some(quantizer) = quantizer else {
        return each!(|code| code);
    };
    match quantizer.divisor {
        Some(step) => each!(|x| quantizer.code(quantizer.without_nan(x / simd.splat(step)))),
        None => each!(|x| quantizer.code(quantizer.without_nan(x))),
    }
}
