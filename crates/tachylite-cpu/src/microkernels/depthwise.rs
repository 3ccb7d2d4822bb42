//! Depthwise convolution of a run of neighbouring pixels. Their windows overlap, so each input is
//! loaded once and meets several weights. Groups that fit a vector are a few such convolutions, whose
//! sums change lanes between one and the next.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::args::TileArgs;
use crate::simd::{Simd, Vector};

/// The pixels in a run. It divides the widths that image classifiers have, and there are registers
/// for it with seven weights beside it.
pub const RUN: usize = 7;

/// The windows that runs are compiled for, as their taps and step along the last axis.
pub const RUN_WINDOWS: [(usize, usize); 5] = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)];

/// The inputs along the last axis that a run reads.
pub const fn run_span((taps, step): (usize, usize)) -> usize {
    (RUN - 1) * step + taps
}

/// Computes part of one line of output. The panel's rows are its pixels.
///
/// # Safety
/// The window must be one of [`RUN_WINDOWS`]. For each of its `count` outer taps, the panel's table
/// must have [`run_span`] lines with an address for each run, and the weights `depth` rows for each
/// tap of the window, as [`SmallGroups`](super::channelwise::SmallGroups) describes. All must be as
/// wide as the panel.
pub(super) unsafe fn depthwise<S: Simd>(simd: S, window: (usize, usize), panel: &TileArgs) {
    let line = match window {
        (3, 1) => line::<S, 3, 1>,
        (3, _) => line::<S, 3, 2>,
        (5, 1) => line::<S, 5, 1>,
        (5, _) => line::<S, 5, 2>,
        _ => line::<S, 7, 1>,
    };
    // SAFETY: the contract is the same.
    unsafe { line(simd, panel) }
}

/// # Safety
/// As for [`depthwise`].
unsafe fn line<S: Simd, const TAPS: usize, const STEP: usize>(simd: S, panel: &TileArgs) {
    simd.vectorize(
        #[inline(always)]
        || {
            let panel = TileArgs { ..*panel };
            for index in 0..panel.extent.rows.div_ceil(RUN) {
                for_vectors!(S, panel.extent.columns, |column, lanes| {
                    // SAFETY: the run starts within the panel, and the lanes lie within it.
                    unsafe { run::<S, TAPS, STEP>(simd, &panel, index, column, lanes) };
                });
            }
        },
    );
}

/// # Safety
/// As for [`depthwise`], and the run must start within the panel and the lanes lie within it.
#[inline(always)]
unsafe fn run<S: Simd, const TAPS: usize, const STEP: usize>(
    simd: S,
    panel: &TileArgs,
    index: usize,
    column: usize,
    lanes: usize,
) {
    let (taps, finish) = (panel.taps, panel.finish.from(index * RUN, column));
    let (span, pixels) = (run_span((TAPS, STEP)), panel.extent.rows - index * RUN);
    let mut sums = [simd.splat(0.0); RUN];
    // SAFETY: the table has every input of the run, and only pixels within the panel are finished.
    unsafe {
        for distance in (0..panel.depth).rev() {
            let mut entry = taps.table.at(0, index);
            for outer_tap in 0..taps.count {
                let mut weights = [simd.splat(0.0); TAPS];
                for tap in 0..TAPS {
                    weights[tap] = simd.load(
                        panel
                            .weights
                            .at((outer_tap * TAPS + tap) * panel.depth + distance, column),
                    );
                }
                // Spelled out, since the compiler gives up unrolling loops this large.
                macro_rules! positions {
                    ($($position:literal)*) => {$(if $position < span {
                        let input = simd.load_first((*entry).add(taps.offset + column), lanes);
                        entry = entry.wrapping_offset(taps.table.stride);
                        for pixel in 0..RUN {
                            let tap = usize::wrapping_sub($position, pixel * STEP);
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
                    sums[pixel] = sums[pixel].exchange(distance ^ (distance - 1));
                }
            }
        }
        for pixel in 0..RUN {
            if pixel < pixels {
                finish.write(simd, sums[pixel], (pixel, 0), lanes);
            }
        }
    }
}
