//! Register tiles: the innermost loops of matmul, convolution and pooling.
//!
//! All of them compute a few rows by a few vectors of output in registers, as a sum over *taps*. A
//! table says where each row's input starts for each tap, so the input is read in place: a matmul
//! has one tap, a convolution has one per position of its window, and padding is a pointer to a row
//! of zeros. What differs is the [`Accumulate`] step.

use std::ops::Range;

use super::accumulate::{
    Accumulate, CLIPPED_QUADS, Dense, Depthwise, FLOATS, PAIRS, Pool, Prefetcher, QUADS,
    SmallGroups, Tap, lanes_of,
};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// The height of a full tile. Six row pointers fit the general registers of x86-64, and six rows
/// of accumulators take three quarters of the vector registers.
pub const TILE_ROWS: usize = 6;

/// What the 32-bit words of a product's operands hold. The sums of integers are `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Float,
    /// Two `i16`. Bytes that are widened to these multiply without saturating on any processor.
    Pairs,
    /// Four `u8` of the input, or four `i8` of the weights.
    Quads {
        /// Whether the input is signed, and has had [`Self::SHIFT`] added to it.
        is_shifted: bool,
    },
}

impl Element {
    pub const SHIFT: u8 = 128;

    pub fn per_word(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Pairs => 2,
            Self::Quads { .. } => 4,
        }
    }

    /// The word of the input that stands for zeros.
    pub fn zeros(self) -> f32 {
        match self {
            Self::Quads { is_shifted: true } => f32::from_ne_bytes([Self::SHIFT; 4]),
            _ => 0.0,
        }
    }
}

/// Where the rows of the input are.
#[derive(Clone, Copy)]
pub struct Indirection {
    /// One line per tap, holding an address per output row.
    pub table: MatrixPtr<*const f32>,
    pub count: usize,
    /// Added to every address, in elements.
    pub offset: usize,
}

/// What happens to sums while they are in registers: `clamp(start + sum + residual)`.
#[derive(Clone, Copy)]
pub struct PostOps {
    /// A bias, or the sums so far.
    pub start: Option<MatrixPtr>,
    pub residual: Option<MatrixPtr>,
    pub clamp: Option<(f32, f32)>,
    pub output: MatrixPtr,
}

impl PostOps {
    /// Stores the sums as they are.
    pub fn plain(output: MatrixPtr) -> Self {
        Self {
            start: None,
            residual: None,
            clamp: None,
            output,
        }
    }

    /// The same work for the part of the output that starts at an element.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        Self {
            start: self.start.map(|start| start.from(row, column)),
            residual: self.residual.map(|residual| residual.from(row, column)),
            clamp: self.clamp,
            output: self.output.from(row, column),
        }
    }

    /// Finishes the first lanes of one vector of sums.
    ///
    /// # Safety
    /// The strips must have those elements.
    #[inline(always)]
    pub(super) unsafe fn write<S: Simd>(
        &self,
        simd: S,
        mut sum: S::Vector,
        (row, column): (usize, usize),
        lanes: usize,
    ) {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if let Some(start) = self.start {
                sum = sum + simd.load_first(start.at(row, column), lanes);
            }
            if let Some(residual) = self.residual {
                sum = sum + simd.load_first(residual.at(row, column), lanes);
            }
            if let Some((low, high)) = self.clamp {
                sum = sum.at_least(simd.splat(low)).at_most(simd.splat(high));
            }
            simd.store_first(self.output.at(row, column), lanes, sum);
        }
    }
}

/// Weights that will be needed next, to be fetched from memory while the tiles compute.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub start: *const f32,
    pub len: usize,
}

impl Prefetch {
    pub const NONE: Self = Self {
        start: std::ptr::dangling(),
        len: 0,
    };
}

/// A block of output, and all that is needed to compute it.
pub struct TileArgs {
    pub extent: Extent,
    pub taps: Indirection,
    /// The rows of weights per tap.
    pub depth: usize,
    /// `depth` rows for each tap, padded to whole vectors.
    pub weights: MatrixPtr,
    pub upcoming: Prefetch,
    pub finish: PostOps,
}

/// Computes the tile whose corner is at `top` and `left`.
///
/// # Safety
/// The panel must be as `A` describes, and the tile must lie within its extent.
#[inline(always)]
unsafe fn tile<S: Simd, A: Accumulate, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    panel: &TileArgs,
    (top, left): (usize, usize),
    last_lanes: usize,
    prefetcher: &mut Prefetcher,
) {
    let TileArgs {
        taps,
        depth,
        weights,
        finish,
        ..
    } = *panel;
    let column = |vector| left + vector * S::LANES;
    let lanes = |vector| lanes_of::<S, VECTORS>(vector, last_lanes);
    let mut sums = [[simd.splat(A::IDENTITY); VECTORS]; ROWS];

    /// Runs a statement for each sum. Closures could be left out of line, and spill the tile.
    macro_rules! each {
        (|$row:ident, $vector:ident, $sum:ident| $body:expr) => {
            for index in 0..ROWS {
                for $vector in 0..VECTORS {
                    let ($row, $sum) = (top + index, &mut sums[index][$vector]);
                    $body;
                }
            }
        };
    }

    // SAFETY: rows, columns, taps and depth all stay within what the panel describes.
    unsafe {
        if let Some(start) = finish.start {
            each!(|row, vector, sum| {
                *sum = simd.load_first(start.at(row, column(vector)), lanes(vector))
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
        if let Some(residual) = finish.residual {
            each!(|row, vector, sum| {
                *sum = *sum + simd.load_first(residual.at(row, column(vector)), lanes(vector))
            });
        }
        if let Some((low, high)) = finish.clamp {
            each!(|_row, _vector, sum| {
                *sum = sum.at_least(simd.splat(low)).at_most(simd.splat(high))
            });
        }
        each!(|row, vector, sum| {
            simd.store_first(finish.output.at(row, column(vector)), lanes(vector), *sum)
        });
    }
}

/// Computes a panel of a matrix product.
///
/// # Safety
/// The panel must be as [`Dense`] describes, at least one row high and at most one tile wide, and
/// its rows of weights adjacent. The processor must be able to multiply the elements.
pub(super) unsafe fn multiply<S: Simd>(simd: S, element: Element, panel: &TileArgs) {
    let Extent { rows, columns } = panel.extent;
    let (tiles, vectors) = (rows.div_ceil(TILE_ROWS), columns.div_ceil(S::LANES));
    let stacks = match element {
        // Rows are shared evenly among the tiles, since a tile of one or two rows has too few
        // independent sums to keep the multipliers busy.
        Element::Float => [
            (rows / tiles + 1, rows % tiles),
            (rows / tiles, tiles - rows % tiles),
        ],
        // Integers make do with two heights, which saves compiling the other four.
        _ => [(TILE_ROWS, rows / TILE_ROWS), (1, rows % TILE_ROWS)],
    };
    let mut prefetcher = Prefetcher::new(panel, tiles, vectors * S::LANES);
    let mut top = 0;
    for (height, count) in stacks {
        if count > 0 {
            let stack = match vectors {
                1 => stack_of::<S, 1>(simd, element, height),
                3 if const { S::TILE_VECTORS > 2 } => stack_of::<S, 3>(simd, element, height),
                4 if const { S::TILE_VECTORS > 2 } => stack_of::<S, 4>(simd, element, height),
                _ => stack_of::<S, 2>(simd, element, height),
            };
            // SAFETY: the two stacks cover the panel's rows exactly.
            unsafe { stack(simd, panel, top, count, &mut prefetcher) };
            top += height * count;
        }
    }
}

type Stack<S> = unsafe fn(S, &TileArgs, usize, usize, &mut Prefetcher);

fn stack_of<S: Simd, const VECTORS: usize>(simd: S, element: Element, height: usize) -> Stack<S> {
    match (element, height) {
        (Element::Float, 1) => stack::<S, FLOATS, 1, VECTORS>,
        (Element::Float, 2) => stack::<S, FLOATS, 2, VECTORS>,
        (Element::Float, 3) => stack::<S, FLOATS, 3, VECTORS>,
        (Element::Float, 4) => stack::<S, FLOATS, 4, VECTORS>,
        (Element::Float, 5) => stack::<S, FLOATS, 5, VECTORS>,
        (Element::Float, _) => stack::<S, FLOATS, TILE_ROWS, VECTORS>,
        (Element::Pairs, _) => integer_stack::<S, PAIRS, VECTORS>(height),
        _ if simd.has_quads() => integer_stack::<S, QUADS, VECTORS>(height),
        _ if const { S::HAS_CLIPPED_QUADS } => integer_stack::<S, CLIPPED_QUADS, VECTORS>(height),
        _ => unreachable!("this instruction set has no quads"),
    }
}

fn integer_stack<S: Simd, const PRODUCT: u8, const VECTORS: usize>(height: usize) -> Stack<S> {
    match height {
        1 => stack::<S, PRODUCT, 1, VECTORS>,
        _ => stack::<S, PRODUCT, TILE_ROWS, VECTORS>,
    }
}

/// Computes `count` tiles of one shape, from row `top` down.
///
/// # Safety
/// As for [`multiply`], and the tiles must lie within the panel and span its width.
unsafe fn stack<S: Simd, const PRODUCT: u8, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    panel: &TileArgs,
    top: usize,
    count: usize,
    prefetcher: &mut Prefetcher,
) {
    let body = inlined(
        #[inline(always)]
        || {
            // Restating the stride as a constant turns the weights' addresses into immediates.
            let weights = MatrixPtr::dense(panel.weights.start, VECTORS * S::LANES);
            let panel = TileArgs { weights, ..*panel };
            let last_lanes = panel.extent.columns - (VECTORS - 1) * S::LANES;
            let mut ahead = *prefetcher;
            for index in 0..count {
                let corner = (top + index * ROWS, 0);
                // SAFETY: the caller vouches for these tiles.
                unsafe {
                    tile::<S, Dense<PRODUCT>, ROWS, VECTORS>(
                        simd, &panel, corner, last_lanes, &mut ahead,
                    )
                };
            }
            *prefetcher = ahead;
        },
    );
    if const { PRODUCT == QUADS } {
        // SAFETY: the caller vouches for the processor.
        unsafe { simd.vectorize_quads(body) }
    } else {
        simd.vectorize(body)
    }
}

/// Only a closure that is an argument may have attributes.
#[inline(always)]
fn inlined<F: FnOnce()>(body: F) -> F {
    body
}

/// The kinds of panel whose columns each depend on nearby columns of the input alone.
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

/// Computes a panel of any width.
///
/// # Safety
/// The panel must be as `kind` describes.
pub(super) unsafe fn channelwise<S: Simd>(simd: S, kind: Channelwise, panel: &TileArgs) {
    // SAFETY: each kind is given to the step that it names.
    unsafe {
        match kind {
            Channelwise::Depthwise => all_bands::<S, Depthwise>(simd, panel),
            Channelwise::SmallGroups => all_bands::<S, SmallGroups>(simd, panel),
            Channelwise::Sum => all_bands::<S, Pool<false>>(simd, panel),
            Channelwise::Maximum => all_bands::<S, Pool<true>>(simd, panel),
        }
    }
}

/// # Safety
/// The panel must be as `A` describes.
unsafe fn all_bands<S: Simd, A: Accumulate>(simd: S, panel: &TileArgs) {
    let rows = panel.extent.rows;
    let whole = rows - rows % TILE_ROWS;
    // SAFETY: the two ranges cover the panel's rows, each with a whole number of tiles.
    unsafe {
        bands::<S, A, TILE_ROWS>(simd, panel, 0..whole);
        bands::<S, A, 1>(simd, panel, whole..rows);
    }
}

/// # Safety
/// As for [`all_bands`], and `rows` must be a whole number of tiles within the panel.
unsafe fn bands<S: Simd, A: Accumulate, const ROWS: usize>(
    simd: S,
    panel: &TileArgs,
    rows: Range<usize>,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let panel = TileArgs { ..*panel };
            let columns = panel.extent.columns;
            let paired = columns - columns % (2 * S::LANES);
            let idle = &mut Prefetcher::new(&panel, 0, 0);
            for top in rows.step_by(ROWS) {
                // SAFETY: each tile lies within the panel's columns.
                unsafe {
                    for left in (0..paired).step_by(2 * S::LANES) {
                        tile::<S, A, ROWS, 2>(simd, &panel, (top, left), S::LANES, idle);
                    }
                    for left in (paired..columns).step_by(S::LANES) {
                        let lanes = S::LANES.min(columns - left);
                        tile::<S, A, ROWS, 1>(simd, &panel, (top, left), lanes, idle);
                    }
                }
            }
        },
    );
}
