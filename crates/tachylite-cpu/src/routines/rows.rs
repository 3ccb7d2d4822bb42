//! Softmax and normalisation, a row at a time while it is in the nearest cache.

use std::f32::consts::LOG2_E;

use tachylite_ir::Norm;

use crate::simd::{MAX_LANES, Simd, Vector, math};
use crate::strip::{Extent, Strip};

/// What surrounds a softmax in attention.
#[derive(Clone, Copy)]
pub struct Softmax {
    /// Multiplies the input first.
    pub scale: f32,
    /// Whether a row that would be NaN is zero instead.
    pub zero_nan_rows: bool,
}

impl Softmax {
    pub const PLAIN: Self = Self {
        scale: 1.0,
        zero_nan_rows: false,
    };
}

/// `value` in its first `lanes` lanes and `filler` in the rest.
#[inline(always)]
fn first_or<S: Simd>(simd: S, value: S::Vector, lanes: usize, filler: f32) -> S::Vector {
    if lanes == S::LANES {
        return value;
    }
    let numbers: [f32; MAX_LANES] = std::array::from_fn(|lane| lane as f32);
    // SAFETY: the array holds any vector.
    let numbers = unsafe { simd.load(numbers.as_ptr()) };
    value.where_or(numbers.less(simd.splat(lanes as f32)), simd.splat(filler))
}

/// Softmax along each row. The mask is added after the scale.
///
/// # Safety
/// The strips must hold the extent. The output may be the input.
#[inline(always)]
pub(super) unsafe fn softmax<S: Simd>(
    simd: S,
    options: Softmax,
    mask: Option<Strip>,
    input: Strip,
    output: Strip,
    extent: Extent,
) {
    for row in 0..extent.rows {
        // SAFETY: every access is to lanes of this row.
        unsafe {
            // A NaN is lost from the maximum, but reaches the sum and so the whole row.
            let mut peaks = simd.splat(f32::NEG_INFINITY);
            for_vectors!(S, extent.columns, |column, lanes| {
                let mut score =
                    simd.load_first(input.at(row, column), lanes) * simd.splat(options.scale);
                if let Some(mask) = mask {
                    score = score + simd.load_first(mask.at(row, column), lanes);
                }
                simd.store_first(output.at(row, column), lanes, score);
                peaks = peaks.at_least(first_or(simd, score, lanes, f32::NEG_INFINITY));
            });
            let peak = simd.peak(peaks);

            let mut sums = simd.splat(0.0);
            for_vectors!(S, extent.columns, |column, lanes| {
                let score = simd.load_first(output.at(row, column), lanes);
                let weight = math::exp2((score - peak) * simd.splat(LOG2_E));
                simd.store_first(output.at(row, column), lanes, weight);
                sums = sums + first_or(simd, weight, lanes, 0.0);
            });
            let sum = simd.total(sums);
            if options.zero_nan_rows && simd.to_array(sum)[0].is_nan() {
                output.at(row, 0).write_bytes(0, extent.columns);
                continue;
            }
            let factor = simd.splat(1.0) / sum;
            for_vectors!(S, extent.columns, |column, lanes| {
                let weight = simd.load_first(output.at(row, column), lanes);
                simd.store_first(output.at(row, column), lanes, weight * factor);
            });
        }
    }
}

/// The mean over a row of `x - centre`, or of its square, in every lane.
///
/// # Safety
/// `row` must hold `len` elements.
#[inline(always)]
unsafe fn moment<S: Simd, const SQUARED: bool>(
    simd: S,
    row: *const f32,
    len: usize,
    centre: S::Vector,
) -> S::Vector {
    // Independent sums hide the latency of an addition.
    const CHAINS: usize = 4;
    // Vectors per chain before the sums are set aside, so that long rows lose little more than short.
    const SPAN: usize = 64;

    let (mut sums, mut start) = (simd.splat(0.0), 0);
    while start < len {
        let piece = (len - start).min(SPAN * CHAINS * S::LANES);
        let mut chains = [simd.splat(0.0); CHAINS];
        for_vectors!(S, piece, |column, lanes| {
            // SAFETY: the lanes are within the row.
            let value = unsafe { simd.load_first(row.add(start + column), lanes) };
            let value = first_or(simd, value - centre, lanes, 0.0);
            let next = if SQUARED {
                value.mul_add(value, chains[0])
            } else {
                value + chains[0]
            };
            chains = [chains[1], chains[2], chains[3], next];
        });
        sums = sums + ((chains[0] + chains[1]) + (chains[2] + chains[3]));
        start += piece;
    }
    simd.total(sums) / simd.splat(len as f32)
}

/// Normalises each row.
///
/// # Safety
/// The strips must hold the extent. The output may be the input.
#[inline(always)]
pub(super) unsafe fn normalize<S: Simd>(
    simd: S,
    norm: Norm,
    epsilon: f32,
    input: Strip,
    output: Strip,
    extent: Extent,
) {
    // Each step is taken for several rows before the next, so that one row's wait for its sums
    // overlaps with another's loads.
    const GROUP: usize = 8;

    let (zero, len) = (simd.splat(0.0), extent.columns);
    for top in (0..extent.rows).step_by(GROUP) {
        let (input, output) = (input.from(top, 0), output.from(top, 0));
        let mut rows = [(zero, zero); GROUP];
        let rows = &mut rows[..GROUP.min(extent.rows - top)];
        // SAFETY: every access is to lanes of these rows.
        unsafe {
            if norm == Norm::Layer {
                for (row, (mean, _)) in rows.iter_mut().enumerate() {
                    *mean = moment::<S, false>(simd, input.at(row, 0), len, zero);
                }
            }
            for (row, (mean, factor)) in rows.iter_mut().enumerate() {
                let variance = moment::<S, true>(simd, input.at(row, 0), len, *mean);
                *factor = simd.splat(1.0) / (variance + simd.splat(epsilon)).sqrt();
            }
            for (row, &(mean, factor)) in rows.iter().enumerate() {
                for_vectors!(S, len, |column, lanes| {
                    let centred = simd.load_first(input.at(row, column), lanes) - mean;
                    simd.store_first(output.at(row, column), lanes, centred * factor);
                });
            }
        }
    }
}
