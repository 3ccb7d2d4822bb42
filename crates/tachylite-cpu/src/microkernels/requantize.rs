//! Requantisation: from the integer sums of a quantised layer to its bytes, in one loop.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::elementwise::{Dequantizer, Quantizer};
use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::simd::{MAX_LANES, Simd, Vector};

/// The steps, in order, with operands of type `T` that each have an element for every sum.
pub struct Requantize<T> {
    /// The `i32` that are taken from the sums.
    pub shifts: Option<T>,
    /// The `f32` that multiply them, or else the one number that does.
    pub scales: Option<T>,
    pub scale: f32,
    pub bias: Option<T>,
    /// A rounding to the codes that the layer's own result would have had.
    pub rounding: Option<(Quantizer, Dequantizer)>,
    /// `u8` codes to add.
    pub residual: Option<(T, Dequantizer)>,
    pub last: Quantizer,
    pub output: T,
}

impl<T> Requantize<T> {
    #[inline(always)]
    pub fn map<U>(&self, convert: impl Fn(&T) -> U + Copy) -> Requantize<U> {
        Requantize {
            shifts: self.shifts.as_ref().map(convert),
            scales: self.scales.as_ref().map(convert),
            scale: self.scale,
            bias: self.bias.as_ref().map(convert),
            rounding: self.rounding,
            residual: (self.residual.as_ref())
                .map(|(codes, dequantizer)| (convert(codes), *dequantizer)),
            last: self.last,
            output: convert(&self.output),
        }
    }
}

/// # Safety
/// Every matrix must hold the extent, in the type that its field has.
#[inline(always)]
pub(super) unsafe fn requantize<S: Simd>(
    simd: S,
    steps: &Requantize<AnyMatrixPtr>,
    sums: MatrixPtr,
    extent: Extent,
) {
    // A copy cannot be changed by the stores, so its fields need not be read again.
    let steps = steps.map(|&matrix| matrix);
    let whole = extent.columns - extent.columns % (4 * S::LANES);
    // SAFETY: every vector, or its lanes in use, is within the extent.
    unsafe {
        for row in 0..extent.rows {
            for column in (0..whole).step_by(4 * S::LANES) {
                steps.apply::<_, 4>(simd, sums, (row, column), S::LANES);
            }
            for_vectors!(S, extent.columns - whole, |column, lanes| {
                steps.apply::<_, 1>(simd, sums, (row, whole + column), lanes);
            });
        }
    }
}

impl Requantize<AnyMatrixPtr> {
    /// Takes a few vectors through each step together, since one alone is a long chain.
    ///
    /// # Safety
    /// The matrices must have `lanes` elements of each vector.
    #[inline(always)]
    unsafe fn apply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        sums: MatrixPtr,
        (row, left): (usize, usize),
        lanes: usize,
    ) {
        let mut values = [simd.splat(0.0); VECTORS];
        macro_rules! each {
            (|$value:pat_param, $column:pat_param| $next:expr) => {
                for vector in 0..VECTORS {
                    let ($value, $column) = (values[vector], left + vector * S::LANES);
                    values[vector] = $next;
                }
            };
        }
        macro_rules! words {
            ($matrix:expr, $column:expr) => {
                simd.load_first($matrix.cast::<f32>().at(row, $column), lanes)
            };
        }
        macro_rules! quantize {
            ($quantizer:expr) => {
                if let Some(divisor) = $quantizer.divisor {
                    each!(|real, _| real / simd.splat(divisor));
                }
                each!(|steps, _| $quantizer.code(steps));
            };
        }
        // SAFETY: the caller vouches for the elements.
        unsafe {
            each!(|_, column| words!(sums, column));
            if let Some(shifts) = self.shifts {
                each!(|sum, column| sum.integer_sub(words!(shifts, column)));
            }
            match self.scales {
                Some(scales) => {
                    each!(|sum, column| sum.integer_to_float() * words!(scales, column))
                }
                None => each!(|sum, _| sum.integer_to_float() * simd.splat(self.scale)),
            }
            if let Some(bias) = self.bias {
                each!(|real, column| real + words!(bias, column));
            }
            if let Some((quantizer, dequantizer)) = self.rounding {
                quantize!(quantizer);
                each!(|code, _| dequantizer.apply(code));
            }
            if let Some((codes, dequantizer)) = self.residual {
                each!(|real, column| {
                    let codes = load_bytes(simd, codes.cast::<u8>().at(row, column), lanes);
                    real + dequantizer.apply(codes.integer_to_float())
                });
            }
            quantize!(self.last);
            each!(|code, _| code.float_to_integer());
            for vector in 0..VECTORS {
                let output = self.output.cast::<u8>().at(row, left + vector * S::LANES);
                store_bytes(simd, output, lanes, values[vector]);
            }
        }
    }
}

/// # Safety
/// There must be `lanes` bytes at `source`.
#[inline(always)]
pub(super) unsafe fn load_bytes<S: Simd>(simd: S, source: *const u8, lanes: usize) -> S::Vector {
    let mut bytes = [0; MAX_LANES];
    // SAFETY: the caller vouches for `source`, and the array holds any vector's bytes.
    unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), lanes) };
    simd.widen_bytes(bytes)
}

/// # Safety
/// There must be room for `lanes` bytes at `destination`.
#[inline(always)]
pub(super) unsafe fn store_bytes<S: Simd>(
    simd: S,
    destination: *mut u8,
    lanes: usize,
    words: S::Vector,
) {
    // SAFETY: the caller vouches for `destination`, and the array has a byte for each lane.
    unsafe { destination.copy_from_nonoverlapping(simd.low_bytes(words).as_ptr(), lanes) };
}
