//! Softmax and norms down the columns of a block, with one column in each lane.
//!
//! No lane needs another's values, which suits an axis that is short or is not the innermost.

use tachylite_ir::Norm;

use super::rowwise::{LogSum, weight};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// A function of a whole row or column.
#[derive(Clone, Copy)]
pub enum LineOp {
    Softmax,
    LogSoftmax,
    /// With its epsilon.
    Normalize(Norm, f32),
}

/// # Safety
/// The matrices must hold the extent. The output may be the input.
#[inline(always)]
pub(super) unsafe fn columnwise<S: Simd>(
    simd: S,
    function: LineOp,
    input: MatrixPtr,
    output: MatrixPtr,
    extent: Extent,
) {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    for column in (0..extent.columns).step_by(S::LANES) {
        let lanes = S::LANES.min(extent.columns - column);
        macro_rules! read {
            ($matrix:ident, |$x:ident| $body:expr) => {
                for row in 0..extent.rows {
                    // SAFETY: the lanes are within the extent.
                    let $x = unsafe { simd.load_first($matrix.at(row, column), lanes) };
                    $body;
                }
            };
        }
        macro_rules! write {
            ($matrix:ident, |$x:ident| $value:expr) => {
                for row in 0..extent.rows {
                    // SAFETY: the lanes are within the extent.
                    let $x = unsafe { simd.load_first($matrix.at(row, column), lanes) };
                    let value = $value;
                    // SAFETY: the lanes are within the extent.
                    unsafe { simd.store_first(output.at(row, column), lanes, value) };
                }
            };
        }
        if let LineOp::Normalize(norm, epsilon) = function {
            let (mut mean, mut squares, count) = (zero, zero, simd.splat(extent.rows as f32));
            if norm == Norm::Layer {
                read!(input, |x| mean = mean + x);
                mean = mean / count;
            }
            read!(input, |x| squares = (x - mean).mul_add(x - mean, squares));
            let factor = one / (squares / count + simd.splat(epsilon)).sqrt();
            write!(input, |x| (x - mean) * factor);
            continue;
        }
        // A NaN may be lost from the peak, but reaches the sum and so the whole column.
        let mut peak = simd.splat(f32::NEG_INFINITY);
        read!(input, |x| peak = peak.clamp_min(x));
        if let LineOp::LogSoftmax = function {
            let mut sum = LogSum::new(zero);
            read!(input, |x| sum.add(x - peak));
            let logarithm = sum.logarithm();
            write!(input, |x| (x - peak) - logarithm);
        } else {
            let mut sum = zero;
            write!(input, |x| {
                let weight = weight(x, peak);
                sum = sum + weight;
                weight
            });
            let factor = one / sum;
            write!(output, |x| x * factor);
        }
    }
}
