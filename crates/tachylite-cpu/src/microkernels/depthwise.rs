//! Depthwise convolution of a run of neighbouring pixels. Their windows overlap, so each input is
//! loaded once and meets several weights. Groups that fit a vector are a few such convolutions,
//! whose sums change lanes between one and the next.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::args::TileArgs;
use crate::simd::{Simd, Vector};

/// The pixels in a run. It divides the widths that image classifiers have, and there are registers
/// for it with seven weights beside it.
pub const RUN: usize = 7;

/// The windows that runs are compiled for, as their taps and stride along the last axis.
pub const RUN_WINDOWS: [(usize, usize); 5] = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)];

/// The inputs along the last axis that a run reads.
pub const fn run_span((taps, stride): (usize, usize)) -> usize {
    (RUN - 1) * stride + taps
}

/// Computes part of one line of output. The block's rows are its pixels. An input of `u8` is
/// converted as it is loaded, and its sums, which must be exact in `f32`, are stored as `i32`.
///
/// # Safety
/// The window must be one of [`RUN_WINDOWS`]. For each of its `count` outer taps, the indirection
/// buffer must have [`run_span`] lines with an address for each run, and the weights `depth` rows
/// for each tap of the window, as [`SmallGroups`](super::channelwise::SmallGroups) describes. All
/// must be as wide as the block.
pub(super) unsafe fn depthwise<S: Simd>(
    simd: S,
    window: (usize, usize),
    reads_bytes: bool,
    args: &TileArgs,
) {
    let line = match reads_bytes {
        true => line_for::<S, true>(window),
        false => line_for::<S, false>(window),
    };
    // SAFETY: the contract is the same.
    unsafe { line(simd, args) }
}

fn line_for<S: Simd, const BYTES: bool>(window: (usize, usize)) -> unsafe fn(S, &TileArgs) {
    match window {
        (3, 1) => line::<S, BYTES, 3, 1>,
        (3, _) => line::<S, BYTES, 3, 2>,
        (5, 1) => line::<S, BYTES, 5, 1>,
        (5, _) => line::<S, BYTES, 5, 2>,
        _ => line::<S, BYTES, 7, 1>,
    }
}

/// # Safety
/// As for [`depthwise`].
unsafe fn line<S: Simd, const BYTES: bool, const TAPS: usize, const STRIDE: usize>(
    simd: S,
    args: &TileArgs,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let args = TileArgs { ..*args };
            for index in 0..args.extent.rows.div_ceil(RUN) {
                for_vectors!(S, args.extent.columns, |column, lanes| {
                    // SAFETY: the run starts within the block, and the lanes lie within it.
                    unsafe { run::<S, BYTES, TAPS, STRIDE>(simd, &args, index, column, lanes) };
                });
            }
        },
    );
}

/// # Safety
/// As for [`depthwise`], and the run must start within the block and the lanes lie within it.
#[inline(always)]
unsafe fn run<S: Simd, const BYTES: bool, const TAPS: usize, const STRIDE: usize>(
    simd: S,
    args: &TileArgs,
    index: usize,
    column: usize,
    lanes: usize,
) {
    let (taps, post_ops) = (args.taps, args.post_ops.from(index * RUN, column));
    let (span, pixels) = (run_span((TAPS, STRIDE)), args.extent.rows - index * RUN);
    let (channel, mut sums) = (taps.offset + column, [simd.splat(0.0); RUN]);
    // SAFETY: the indirection buffer has every input of the run, and only pixels within the block
    // are stored.
    unsafe {
        for distance in (0..args.depth).rev() {
            let mut entry = taps.table.at(0, index);
            for outer_tap in 0..taps.count {
                let mut weights = [simd.splat(0.0); TAPS];
                for tap in 0..TAPS {
                    weights[tap] = simd.load(
                        args.weights
                            .at((outer_tap * TAPS + tap) * args.depth + distance, column),
                    );
                }
                // Spelled out, since the compiler gives up unrolling loops this large.
                macro_rules! positions {
                    ($($position:literal)*) => {$(if $position < span {
                        let input = match BYTES {
                            true => simd.load_bytes((*entry).cast::<u8>().add(channel), lanes).integer_to_float(),
                            false => simd.load_first((*entry).add(channel), lanes),
                        };
                        entry = entry.wrapping_offset(taps.table.stride);
                        for pixel in 0..RUN {
                            let tap = usize::wrapping_sub($position, pixel * STRIDE);
                            if tap < TAPS {
                                sums[pixel] = input.mul_add(weights[tap], sums[pixel]);
                            }
                        }
                    })*};
                }
                positions!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
            }
            if distance > 0 {
                for pixel in 0..RUN {
                    sums[pixel] = sums[pixel].shuffle_xor(distance ^ (distance - 1));
                }
            }
        }
        for pixel in 0..RUN {
            if pixel < pixels {
                match BYTES {
                    true => simd.store_first(
                        post_ops.output.at(pixel, 0),
                        lanes,
                        sums[pixel].float_to_integer(),
                    ),
                    false => post_ops.write(simd, sums[pixel], (pixel, 0), lanes),
                }
            }
        }
    }
}
