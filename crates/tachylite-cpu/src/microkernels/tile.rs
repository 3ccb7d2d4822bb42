//! The register tile that the GEMM and channelwise microkernels share.
//!
//! A few rows by a few vectors of output stay in registers while they are summed over *taps*. An
//! indirection buffer, as in XNNPACK, says where each row's input starts for each tap, so the input
//! is read in place: a matmul has one tap, a convolution has one per position of its window, and
//! padding is a pointer to a row of zeros. What differs is the [`Accumulate`] step.

use super::args::TileArgs;
use crate::base::matrix::MatrixPtr;
use crate::simd::{CACHE_LINE, Simd, Vector};

/// Steps of the depth loop per iteration, enough to hide its counter and prefetches.
pub(super) const UNROLL: usize = 4;

/// The position of the prefetches within the weights that are needed next.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    pub address: *const u8,
    pub step: usize,
}

impl Prefetcher {
    /// Prefetches per iteration: one for every two cache lines of weights that it reads, so that
    /// two tiles are enough to fetch a whole panel.
    #[inline(always)]
    pub fn per_iteration(width: usize) -> usize {
        (UNROLL * width * size_of::<f32>()).div_ceil(2 * CACHE_LINE)
    }

    /// Spreads the fetches evenly over the block's work, since a burst would stall it.
    pub fn new(args: &TileArgs, tiles: usize, width: usize) -> Self {
        let iterations = tiles * args.taps.count * (args.depth / UNROLL);
        let fetches = (iterations * Self::per_iteration(width)).max(1);
        let step = (args.prefetch.len * size_of::<f32>())
            .div_ceil(fetches)
            .min(CACHE_LINE);
        // With nothing to fetch, any mapped address will do. An unmapped one would walk the page
        // tables every time.
        let start = if step == 0 {
            args.weights.start
        } else {
            args.prefetch.start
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

    /// Whether the post-ops may have matrices of `bf16`.
    const TAKES_BF16: bool = false;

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
fn lanes_of<S: Simd, const VECTORS: usize>(vector: usize, last_lanes: usize) -> usize {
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
    pub unsafe fn weights<S: Simd, const VECTORS: usize>(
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
    pub unsafe fn input<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        row: usize,
        vector: usize,
    ) -> S::Vector {
        let lanes = lanes_of::<S, VECTORS>(vector, self.last_lanes);
        // SAFETY: these lanes are within the tile's width.
        unsafe { simd.load_first(self.inputs[row].add(vector * S::LANES), lanes) }
    }
}

/// Computes the tile whose corner is at `top` and `left`.
///
/// # Safety
/// The arguments must be as `A` describes, and the tile must lie within their extent.
#[inline(always)]
pub(super) unsafe fn tile<S: Simd, A: Accumulate, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    args: &TileArgs,
    (top, left): (usize, usize),
    last_lanes: usize,
    prefetcher: &mut Prefetcher,
) {
    let TileArgs {
        taps,
        depth,
        weights,
        post_ops,
        ..
    } = *args;
    let column = |vector| left + vector * S::LANES;
    let lanes = |vector| lanes_of::<S, VECTORS>(vector, last_lanes);
    let mut sums = [[simd.splat(A::IDENTITY); VECTORS]; ROWS];

    /// Runs a statement for each sum. Closures could be left out of line, and a loop over the rows
    /// left rolled, and either would spill the tile.
    macro_rules! each {
        (|$row:ident, $vector:ident, $sum:ident| $body:expr) => {
            each!(0 1 2 3 4 5 |$row, $vector, $sum| $body)
        };
        ($($index:literal)* |$row:ident, $vector:ident, $sum:ident| $body:expr) => {$(
            if const { $index < ROWS } {
                for $vector in 0..VECTORS {
                    let ($row, $sum) = (top + $index, &mut sums[$index % ROWS][$vector]);
                    $body;
                }
            }
        )*};
    }
    const { assert!(ROWS <= 6) };

    // SAFETY: rows, columns, taps and depth all stay within what the arguments describe.
    unsafe {
        if let Some(initial) = post_ops.initial {
            each!(|row, vector, sum| {
                *sum = simd.load_first(initial.at(row, column(vector)), lanes(vector))
            });
        }
        for tap in 0..taps.count {
            let mut inputs = taps.table.at(tap, top).cast::<[*const f32; ROWS]>().read();
            for input in &mut inputs {
                *input = input.wrapping_add(taps.offset + left);
            }
            let weights = weights.from(tap * depth, left);
            A::tap(
                simd,
                &mut sums,
                Tap {
                    inputs,
                    weights,
                    depth,
                    last_lanes,
                },
                prefetcher,
            );
        }
        if let Some(residual) = post_ops.residual {
            each!(|row, vector, sum| {
                *sum = *sum + simd.load_first(residual.at(row, column(vector)), lanes(vector))
            });
        }
        if const { A::TAKES_BF16 }
            && let Some(residual) = post_ops.bf16_residual
        {
            each!(|row, vector, sum| {
                *sum = *sum + simd.load_bf16(residual.at(row, column(vector)), lanes(vector))
            });
        }
        if let Some((low, high)) = post_ops.clamp {
            each!(|_row, _vector, sum| {
                *sum = sum.clamp_min(simd.splat(low)).clamp_max(simd.splat(high))
            });
        }
        if const { A::TAKES_BF16 }
            && let Some(output) = post_ops.bf16_output
        {
            each!(|row, vector, sum| {
                simd.store_bf16(output.at(row, column(vector)), lanes(vector), *sum)
            });
            return;
        }
        each!(|row, vector, sum| {
            simd.store_first(post_ops.output.at(row, column(vector)), lanes(vector), *sum)
        });
    }
}
