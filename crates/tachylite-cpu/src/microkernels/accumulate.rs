//! The ways in which one tap changes the sums of a register tile.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::tile::TileArgs;
use crate::base::matrix::MatrixPtr;
use crate::simd::{CACHE_LINE, Simd, Vector};

/// Steps of the depth loop per iteration, enough to hide its counter and prefetches.
const UNROLL: usize = 4;

// The instructions that multiply a word of the input by a vector of weights.
pub(super) const FLOATS: u8 = 0;
pub(super) const PAIRS: u8 = 1;
pub(super) const QUADS: u8 = 2;
pub(super) const CLIPPED_QUADS: u8 = 3;

/// The position of the prefetches within the upcoming weights.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    address: *const u8,
    step: usize,
}

impl Prefetcher {
    /// Prefetches per iteration: one for every two cache lines of weights that it reads, so that
    /// two tiles are enough to fetch a whole panel.
    #[inline(always)]
    fn per_iteration(width: usize) -> usize {
        (UNROLL * width * size_of::<f32>()).div_ceil(2 * CACHE_LINE)
    }

    /// Spreads the fetches evenly over the panel's work, since a burst would stall it.
    pub fn new(panel: &TileArgs, tiles: usize, width: usize) -> Self {
        let iterations = tiles * panel.taps.count * (panel.depth / UNROLL);
        let fetches = (iterations * Self::per_iteration(width)).max(1);
        let step = (panel.upcoming.len * size_of::<f32>())
            .div_ceil(fetches)
            .min(CACHE_LINE);
        // With nothing to fetch, any mapped address will do. An unmapped one would walk the page tables
        // every time.
        let start = if step == 0 {
            panel.weights.start
        } else {
            panel.upcoming.start
        };
        Self {
            address: start.cast(),
            step,
        }
    }
}

/// How one tap changes the sums of a tile.
pub(super) trait Accumulate: Copy {
    /// What the sums start from when there is no bias.
    const IDENTITY: f32 = 0.0;

    /// # Safety
    /// The inputs and the weights must be as the implementing type describes.
    unsafe fn tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        tap: Tap<ROWS>,
        prefetcher: &mut Prefetcher,
    );
}

/// The operands of one tap of one tile.
#[derive(Clone, Copy)]
pub(super) struct Tap<const ROWS: usize> {
    pub inputs: [*const f32; ROWS],
    pub weights: MatrixPtr,
    pub depth: usize,
    /// The lanes in use in the last vector of a row.
    pub last_lanes: usize,
}

#[inline(always)]
pub(super) fn lanes_of<S: Simd, const VECTORS: usize>(vector: usize, last_lanes: usize) -> usize {
    if vector + 1 == VECTORS {
        last_lanes
    } else {
        S::LANES
    }
}

impl<const ROWS: usize> Tap<ROWS> {
    /// # Safety
    /// `step` must be less than the depth.
    #[inline(always)]
    unsafe fn weights<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        step: usize,
    ) -> [S::Vector; VECTORS] {
        let mut weights = [simd.splat(0.0); VECTORS];
        for (vector, weight) in weights.iter_mut().enumerate() {
            // SAFETY: a tap has `depth` rows of `VECTORS` whole vectors.
            *weight = unsafe { simd.load(self.weights.at(step, vector * S::LANES)) };
        }
        weights
    }

    /// # Safety
    /// The input rows must be as wide as the tile.
    #[inline(always)]
    unsafe fn input<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        row: usize,
        vector: usize,
    ) -> S::Vector {
        let lanes = lanes_of::<S, VECTORS>(vector, self.last_lanes);
        // SAFETY: these lanes are within the tile's width.
        unsafe { simd.load_first(self.inputs[row].add(vector * S::LANES), lanes) }
    }

    /// # Safety
    /// `step` must be less than the depth, and the input rows that long. Quads need their
    /// instructions.
    #[inline(always)]
    unsafe fn outer_product<S: Simd, const PRODUCT: u8, const VECTORS: usize>(
        &self,
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        step: usize,
    ) {
        // SAFETY: the caller vouches for `step`.
        unsafe {
            let weights = self.weights::<S, VECTORS>(simd, step);
            for row in 0..ROWS {
                let input = simd.splat(self.inputs[row].add(step).read_unaligned());
                for vector in 0..VECTORS {
                    let (sum, weights) = (sums[row][vector], weights[vector]);
                    sums[row][vector] = match PRODUCT {
                        FLOATS => input.mul_add(weights, sum),
                        PAIRS => sum.add_pairs(input, weights),
                        QUADS => simd.add_quads(sum, input, weights),
                        _ => simd.add_clipped_quads(sum, input, weights),
                    };
                }
            }
        }
    }
}

/// A matrix product: each input row has `depth` words, and each meets a row of weights. A word is
/// the [`Element`](super::Element) that the instruction `PRODUCT` takes.
#[derive(Clone, Copy)]
pub(super) struct Dense<const PRODUCT: u8>;

impl<const PRODUCT: u8> Accumulate for Dense<PRODUCT> {
    #[inline(always)]
    unsafe fn tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        tap: Tap<ROWS>,
        prefetcher: &mut Prefetcher,
    ) {
        let mut step = 0;
        if const { PRODUCT == FLOATS && ROWS == 1 } {
            // One row has too few sums to hide the latency of a multiply-add, so each step of an
            // iteration gets its own.
            let mut chains = [[[simd.splat(0.0); VECTORS]; ROWS]; UNROLL];
            while step < tap.depth / UNROLL * UNROLL {
                for chain in &mut chains {
                    // SAFETY: `step` is less than the depth.
                    unsafe { tap.outer_product::<S, PRODUCT, VECTORS>(simd, chain, step) };
                    step += 1;
                }
            }
            for chain in chains {
                for vector in 0..VECTORS {
                    sums[0][vector] = sums[0][vector] + chain[0][vector];
                }
            }
        }
        while step < tap.depth / UNROLL * UNROLL {
            for _ in 0..Prefetcher::per_iteration(VECTORS * S::LANES) {
                simd.prefetch(prefetcher.address);
                prefetcher.address = prefetcher.address.wrapping_add(prefetcher.step);
            }
            // SAFETY: all four steps are less than the depth.
            unsafe {
                tap.outer_product::<S, PRODUCT, VECTORS>(simd, sums, step);
                tap.outer_product::<S, PRODUCT, VECTORS>(simd, sums, step + 1);
                tap.outer_product::<S, PRODUCT, VECTORS>(simd, sums, step + 2);
                tap.outer_product::<S, PRODUCT, VECTORS>(simd, sums, step + 3);
            }
            step += UNROLL;
        }
        for step in step..tap.depth {
            // SAFETY: `step` is less than the depth.
            unsafe { tap.outer_product::<S, PRODUCT, VECTORS>(simd, sums, step) };
        }
    }
}

/// A depthwise convolution: each input row is as wide as the tile, and the depth is one.
#[derive(Clone, Copy)]
pub(super) struct Depthwise;

impl Accumulate for Depthwise {
    #[inline(always)]
    unsafe fn tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        tap: Tap<ROWS>,
        _: &mut Prefetcher,
    ) {
        // SAFETY: there is one row of weights, and the inputs are as wide as the tile.
        unsafe {
            let weights = tap.weights::<S, VECTORS>(simd, 0);
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let input = tap.input::<S, VECTORS>(simd, row, vector);
                    *sum = input.mul_add(weights[vector], *sum);
                }
            }
        }
    }
}

/// A convolution whose groups have `depth` channels in and out, a power of two that a vector holds.
/// Each input row is as wide as the tile. In row `d` of the weights, input channel `c` has its
/// weight for output channel `c ^ d`, which lies in the same vector.
#[derive(Clone, Copy)]
pub(super) struct SmallGroups;

impl Accumulate for SmallGroups {
    #[inline(always)]
    unsafe fn tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        tap: Tap<ROWS>,
        _: &mut Prefetcher,
    ) {
        for distance in 0..tap.depth {
            // SAFETY: `distance` is less than the depth, and the inputs are as wide as the tile.
            unsafe {
                let weights = tap.weights::<S, VECTORS>(simd, distance);
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        let input = tap.input::<S, VECTORS>(simd, row, vector);
                        *sum = *sum + (input * weights[vector]).exchange(distance);
                    }
                }
            }
        }
    }
}

/// Pooling by sum or by maximum: each input row is as wide as the tile, and there are no weights.
#[derive(Clone, Copy)]
pub(super) struct Pool<const MAXIMUM: bool>;

impl<const MAXIMUM: bool> Accumulate for Pool<MAXIMUM> {
    const IDENTITY: f32 = if MAXIMUM { f32::NEG_INFINITY } else { 0.0 };

    #[inline(always)]
    unsafe fn tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        tap: Tap<ROWS>,
        _: &mut Prefetcher,
    ) {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (vector, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the inputs are as wide as the tile.
                let input = unsafe { tap.input::<S, VECTORS>(simd, row, vector) };
                *sum = if MAXIMUM {
                    sum.maximum(input)
                } else {
                    *sum + input
                };
            }
        }
    }
}
