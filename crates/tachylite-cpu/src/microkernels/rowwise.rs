//! Softmax, normalisation and reductions, a few rows at a time while they are in L1.

use std::f32::consts::LOG2_E;
use std::ops::{Add, Mul, Range};

use tachylite_ir::{Norm, Reduction};

use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::simd::pair::Four;
use crate::simd::{MAX_LANES, Simd, Vector, math};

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

/// The most rows that take each step before any takes the next. One row's wait for its sum then
/// overlaps with another's loads.
const GROUP: usize = 8;

/// The weights that are summed before being set aside, so that a long row loses few digits.
const SPAN: usize = 4096;

/// Cuts rows into groups that fit L1.
#[inline(always)]
fn groups(extent: Extent) -> impl Iterator<Item = Range<usize>> {
    pieces(0..extent.rows, (4096 / extent.columns).clamp(1, GROUP))
}

/// `value` in its first `lanes` lanes and `filler` in the rest.
#[inline(always)]
fn first_or<S: Simd>(simd: S, value: S::Vector, lanes: usize, filler: f32) -> S::Vector {
    if lanes == S::LANES {
        return value;
    }
    value.blend(
        lane_numbers(simd).less(simd.splat(lanes as f32)),
        simd.splat(filler),
    )
}

#[inline(always)]
fn lane_numbers<S: Simd>(simd: S) -> S::Vector {
    let numbers: [f32; MAX_LANES] = std::array::from_fn(|lane| lane as f32);
    // SAFETY: the array holds any vector.
    unsafe { simd.load(numbers.as_ptr()) }
}

/// `e^(score - peak)`.
#[inline(always)]
pub(super) fn weight<V: Vector>(score: V, peak: V) -> V {
    math::exp2((score - peak) * score.splat_like(LOG2_E))
}

/// `log Σ e^x` in each lane, where the greatest `x` is 0. That one's 1 is left out of the sum,
/// where it would swamp the other terms.
pub(super) struct LogSum<V> {
    lesser: V,
    /// The number of zeros.
    peaks: V,
}

impl<V: Vector> LogSum<V> {
    #[inline(always)]
    pub fn new(zero: V) -> Self {
        Self {
            lesser: zero,
            peaks: zero,
        }
    }

    #[inline(always)]
    pub fn add(&mut self, x: V) {
        let is_peak = x.equal(x.splat_like(0.0));
        self.peaks = (self.peaks + x.splat_like(1.0)).blend(is_peak, self.peaks);
        self.lesser = self.lesser.blend(is_peak, self.lesser + math::exp(x));
    }

    #[inline(always)]
    pub fn logarithm(self) -> V {
        let one = self.peaks.splat_like(1.0);
        let excess = self.lesser + (self.peaks - one);
        // The rounding of the sum is divided out again.
        let sum = excess + one;
        excess.blend(sum.equal(one), math::log(sum) * (excess / (sum - one)))
    }
}

/// The logarithm of the softmax along each row.
///
/// # Safety
/// The matrices must hold the extent. The output may be the input.
#[inline(always)]
pub(super) unsafe fn log_softmax<S: Simd>(
    simd: S,
    input: MatrixPtr,
    output: MatrixPtr,
    extent: Extent,
) {
    let (zero, len) = (simd.splat(0.0), extent.columns);
    for rows in groups(extent) {
        let mut statistics = [(zero, zero); GROUP];
        // SAFETY: every access is to lanes of these rows.
        unsafe {
            for (row, (peak, _)) in rows.clone().zip(&mut statistics) {
                *peak = write_scores(simd, 1.0, None, [input.at(row, 0), output.at(row, 0)], len);
            }
            for (row, (peak, logarithm)) in rows.clone().zip(&mut statistics) {
                let mut total = LogSum::new(zero);
                for span in pieces(0..len, SPAN) {
                    let (scores, mut sum) = (output.at(row, span.start), LogSum::new(zero));
                    for_vectors!(S, span.len(), |column, lanes| {
                        let shifted = simd.load_first(scores.add(column), lanes) - *peak;
                        // Empty lanes count as peaks, whose exponential is quick, and come off below.
                        sum.add(first_or(simd, shifted, lanes, 0.0));
                    });
                    total.lesser = total.lesser + sum.lesser;
                    total.peaks = total.peaks + sum.peaks;
                }
                let empty = simd.splat((len.next_multiple_of(S::LANES) - len) as f32);
                total.lesser = simd.reduce_sum(total.lesser);
                total.peaks = simd.reduce_sum(total.peaks) - empty;
                *logarithm = total.logarithm();
            }
            for (row, &(peak, logarithm)) in rows.zip(&statistics) {
                let scores = output.at(row, 0);
                for_vectors!(S, len, |column, lanes| {
                    let shifted = simd.load_first(scores.add(column), lanes) - peak;
                    simd.store_first(scores.add(column), lanes, shifted - logarithm);
                });
            }
        }
    }
}

/// Softmax along each row. The mask is added after the scale.
///
/// # Safety
/// The matrices must hold the extent. The output may be the input.
#[inline(always)]
pub(super) unsafe fn softmax<S: Simd>(
    simd: S,
    options: Softmax,
    mask: Option<MatrixPtr>,
    input: MatrixPtr,
    output: MatrixPtr,
    extent: Extent,
) {
    let len = extent.columns;
    for rows in groups(extent) {
        let mut statistics = [simd.splat(0.0); GROUP];
        // SAFETY: every access is to lanes of these rows.
        unsafe {
            for (row, peak) in rows.clone().zip(&mut statistics) {
                let mask = mask.map(|mask| mask.at(row, 0).cast_const());
                *peak = write_scores(
                    simd,
                    options.scale,
                    mask,
                    [input.at(row, 0), output.at(row, 0)],
                    len,
                );
            }
            for (row, statistic) in rows.clone().zip(&mut statistics) {
                *statistic = exponentiate(simd, *statistic, output.at(row, 0), len);
            }
            for (row, &sum) in rows.zip(&statistics) {
                if options.zero_nan_rows && simd.to_array(sum)[0].is_nan() {
                    output.at(row, 0).write_bytes(0, len);
                    continue;
                }
                let factor = simd.splat(1.0) / sum;
                for_vectors!(S, len, |column, lanes| {
                    let weight = simd.load_first(output.at(row, column), lanes);
                    simd.store_first(output.at(row, column), lanes, weight * factor);
                });
            }
        }
    }
}

/// Writes `input * scale + mask` and returns its maximum in every lane. A NaN may be lost from
/// that, but reaches the sum and so the whole row.
///
/// # Safety
/// Each row must hold `len` elements.
#[inline(always)]
pub(super) unsafe fn write_scores<S: Simd>(
    simd: S,
    scale: f32,
    mask: Option<*const f32>,
    [input, output]: [*mut f32; 2],
    len: usize,
) -> S::Vector {
    let mut peaks = simd.splat(f32::NEG_INFINITY);
    // SAFETY: the lanes are within the rows.
    unsafe {
        for_vectors!(S, len, |column, lanes| {
            let mut score = simd.load_first(input.add(column), lanes) * simd.splat(scale);
            if let Some(mask) = mask {
                score = score + simd.load_first(mask.add(column), lanes);
            }
            simd.store_first(output.add(column), lanes, score);
            peaks = peaks.clamp_min(first_or(simd, score, lanes, f32::NEG_INFINITY));
        });
    }
    simd.reduce_max(peaks)
}

/// Replaces each score by `e^(score - peak)`, and returns their sum in every lane.
///
/// # Safety
/// The row must hold `len` elements.
#[inline(always)]
pub(super) unsafe fn exponentiate<S: Simd>(
    simd: S,
    peak: S::Vector,
    row: *mut f32,
    len: usize,
) -> S::Vector {
    let (mut sums, whole) = (simd.splat(0.0), len - len % (4 * S::LANES));
    // SAFETY: the lanes are within the row.
    unsafe {
        for start in (0..whole).step_by(SPAN) {
            let mut partial = simd.splat(0.0);
            for column in (start..whole.min(start + SPAN)).step_by(4 * S::LANES) {
                let weights = weight(Four::load(simd, row.add(column)), Four::repeat(peak));
                weights.store(simd, row.add(column));
                partial = partial + weights.sum();
            }
            sums = sums + partial;
        }
        for_vectors!(S, len - whole, |column, lanes| {
            let weights = weight(simd.load_first(row.add(whole + column), lanes), peak);
            simd.store_first(row.add(whole + column), lanes, weights);
            sums = sums + first_or(simd, weights, lanes, 0.0);
        });
    }
    simd.reduce_sum(sums)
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
    // Vectors per chain before the sums are set aside, so that long rows lose little more than
    // short.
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
    simd.reduce_sum(sums) / simd.splat(len as f32)
}

/// Normalises each row.
///
/// # Safety
/// The matrices must hold the extent. The output may be the input.
#[inline(always)]
pub(super) unsafe fn normalize<S: Simd>(
    simd: S,
    norm: Norm,
    epsilon: f32,
    input: MatrixPtr,
    output: MatrixPtr,
    extent: Extent,
) {
    let (zero, len) = (simd.splat(0.0), extent.columns);
    for group in groups(extent) {
        let (input, output) = (input.from(group.start, 0), output.from(group.start, 0));
        let mut rows = [(zero, zero); GROUP];
        let rows = &mut rows[..group.len()];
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

/// Reduces each row to one of `results`. A mean is taken as a sum.
///
/// # Safety
/// The matrix must hold the extent, and `results` an element for each row.
#[inline(always)]
pub(super) unsafe fn reduce_rows<S: Simd>(
    simd: S,
    reduction: Reduction,
    input: MatrixPtr,
    results: *mut f32,
    extent: Extent,
) {
    let whole = extent.columns - extent.columns % (4 * S::LANES);
    macro_rules! reduce {
        ($identity:expr, $combine:path) => {
            for rows in pieces(0..extent.rows, S::LANES) {
                let mut vectors = [simd.splat($identity); MAX_LANES];
                for (row, vector) in rows.clone().zip(&mut vectors) {
                    let row = input.at(row, 0);
                    if whole > 0 {
                        let mut chains = Four::repeat(*vector);
                        for column in (0..whole).step_by(4 * S::LANES) {
                            // SAFETY: the vectors are within the row.
                            chains = $combine(chains, unsafe { Four::load(simd, row.add(column)) });
                        }
                        let pair = $combine(chains.0, chains.1);
                        *vector = $combine(pair.0, pair.1);
                    }
                    for_vectors!(S, extent.columns - whole, |column, lanes| {
                        // SAFETY: the lanes are within the row.
                        let value = unsafe { simd.load_first(row.add(whole + column), lanes) };
                        *vector = $combine(*vector, first_or(simd, value, lanes, $identity));
                    });
                }
                // Each level halves the lanes of two vectors and puts them in one, until each row
                // has a single lane.
                for level in 0..S::LANES.ilog2() {
                    let bit = simd.splat(f32::from_bits(1 << level));
                    let is_high = lane_numbers(simd).float_to_integer().and(bit);
                    let is_low = is_high.integer_to_float().equal(simd.splat(0.0));
                    for pair in 0..rows.len().div_ceil(2 << level) {
                        let (low, high) = (vectors[2 * pair], vectors[2 * pair + 1]);
                        let partners = high.blend(is_low, low).shuffle_xor(1 << level);
                        vectors[pair] = $combine(low.blend(is_low, high), partners);
                    }
                }
                // SAFETY: there is a result for each row.
                unsafe { simd.store_first(results.add(rows.start), rows.len(), vectors[0]) };
            }
        };
    }
    match reduction {
        Reduction::Sum | Reduction::Mean => reduce!(0.0, Add::add),
        Reduction::Product => reduce!(1.0, Mul::mul),
        Reduction::Min => reduce!(f32::INFINITY, Vector::minimum),
        Reduction::Max => reduce!(f32::NEG_INFINITY, Vector::maximum),
    }
}
