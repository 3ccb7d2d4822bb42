//! Microkernels whose vectors run along the channels: depthwise and small-group convolution with
//! any window, and pooling.

use std::ops::Range;

use super::args::TileArgs;
use super::tile::{Accumulate, Prefetcher, Tap, tile};
use crate::simd::{Simd, Vector};

/// The output pixels in a full tile. Six row pointers fit the general registers of x86-64.
pub const CHANNELWISE_ROWS: usize = 6;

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
                        *sum = *sum + (input * weights[vector]).shuffle_xor(distance);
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

/// The kinds of block whose columns each depend on nearby columns of the input alone.
#[derive(Clone, Copy, Debug)]
pub enum Channelwise {
    /// See [`Depthwise`].
    Depthwise,
    /// See [`SmallGroups`].
    SmallGroups,
    /// See [`Pool`].
    Sum,
    /// See [`Pool`].
    Maximum,
}

/// Computes a block of any width.
///
/// # Safety
/// The arguments must be as `kind` describes.
pub(super) unsafe fn channelwise<S: Simd>(simd: S, kind: Channelwise, args: &TileArgs) {
    // SAFETY: each kind is given to the step that it names.
    unsafe {
        match kind {
            Channelwise::Depthwise => all_tiles::<S, Depthwise>(simd, args),
            Channelwise::SmallGroups => all_tiles::<S, SmallGroups>(simd, args),
            Channelwise::Sum => all_tiles::<S, Pool<false>>(simd, args),
            Channelwise::Maximum => all_tiles::<S, Pool<true>>(simd, args),
        }
    }
}

/// # Safety
/// The arguments must be as `A` describes.
unsafe fn all_tiles<S: Simd, A: Accumulate>(simd: S, args: &TileArgs) {
    let rows = args.extent.rows;
    let whole = rows - rows % CHANNELWISE_ROWS;
    // SAFETY: the two ranges cover the block's rows, each with a whole number of tiles.
    unsafe {
        tiles::<S, A, CHANNELWISE_ROWS>(simd, args, 0..whole);
        tiles::<S, A, 1>(simd, args, whole..rows);
    }
}

/// # Safety
/// As for [`all_tiles`], and `rows` must be a whole number of tiles within the block.
unsafe fn tiles<S: Simd, A: Accumulate, const ROWS: usize>(
    simd: S,
    args: &TileArgs,
    rows: Range<usize>,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let args = TileArgs { ..*args };
            let columns = args.extent.columns;
            let paired = columns - columns % (2 * S::LANES);
            let idle = &mut Prefetcher::new(&args, 0, 0);
            for top in rows.step_by(ROWS) {
                // SAFETY: each tile lies within the block's columns.
                unsafe {
                    for left in (0..paired).step_by(2 * S::LANES) {
                        tile::<S, A, ROWS, 2>(simd, &args, (top, left), S::LANES, idle);
                    }
                    for left in (paired..columns).step_by(S::LANES) {
                        let lanes = S::LANES.min(columns - left);
                        tile::<S, A, ROWS, 1>(simd, &args, (top, left), lanes, idle);
                    }
                }
            }
        },
    );
}
