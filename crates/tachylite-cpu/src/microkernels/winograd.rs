//! The transforms of Winograd's minimal filtering, for 3×3 windows.
//!
//! A tile of `m × m` outputs depends on `(m + 2)²` inputs. Inputs and weights are evaluated as
//! polynomials at `m + 2` points per axis, multiplied point by point, and interpolated back. Summed
//! over channels, each of the `(m + 2)²` *positions* is one GEMM.

use super::args::{Indirection, PostOps};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// The size of the output tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WinogradTile {
    /// 2.25 times fewer multiplications, 1.8 times more weights.
    Two = 2,
    /// Four times fewer multiplications, four times more weights.
    Four = 4,
}

// `Four` evaluates at 0, ±NEAR, ±FAR and infinity. Points placed on both sides of one keep the
// transforms' entries close in size, and so lose fewer digits than the usual ±1 and ±2. Both are
// short binary fractions, so their powers are exact.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;

/// The longest side of an input tile.
pub const MAX_SIDE: usize = 6;

/// Few activations are larger than this, and no-data marks from -9999 on are.
const LARGE: f32 = 6000.0;

impl WinogradTile {
    /// The side of an output tile.
    pub fn outputs(self) -> usize {
        self as usize
    }

    /// The side of an input tile.
    pub fn side(self) -> usize {
        self.outputs() + 2
    }

    /// The number of GEMMs.
    pub fn positions(self) -> usize {
        self.side() * self.side()
    }

    /// Per point, the factors of three neighbouring weights along one axis.
    pub fn weight_factors(self) -> Vec<[f32; 3]> {
        let points: &[f32] = match self {
            Self::Two => &[0.0, 1.0, -1.0],
            Self::Four => &[0.0, NEAR, -NEAR, FAR, -FAR],
        };
        let factors = |&point: &f32| {
            let others = points.iter().filter(|&&other| other != point);
            let scale: f32 = others.map(|other| point - other).product();
            [1.0, point, point * point].map(|power| power / scale)
        };
        points
            .iter()
            .map(factors)
            .chain([[0.0, 0.0, 1.0]])
            .collect()
    }
}

/// Rows of tiles by channels, for each position.
#[derive(Clone, Copy)]
pub struct Planes {
    pub first: MatrixPtr,
    /// The distance from one position to the next, in elements.
    pub stride: usize,
}

impl Planes {
    #[inline(always)]
    pub fn plane(self, position: usize) -> MatrixPtr {
        self.first.from(0, position * self.stride)
    }

    /// The planes that start at a tile and a channel.
    pub fn from(self, tile: usize, channel: usize) -> Self {
        Self {
            first: self.first.from(tile, channel),
            ..self
        }
    }
}

/// Transforms filters for one line of positions. `factors` are a tile size's
/// [`weight_factors`](WinogradTile::weight_factors).
///
/// # Safety
/// `taps` must have nine planes and `output` one for each factor, all of the extent, whose rows are
/// whole vectors.
#[inline(always)]
pub(super) unsafe fn transform_filters<S: Simd>(
    simd: S,
    factors: &[[f32; 3]],
    line: usize,
    taps: Planes,
    extent: Extent,
    output: Planes,
) {
    let (side, vertical) = (factors.len(), factors[line]);
    let (origin, near, far) = (factors[0][0], factors[1], factors[3]);
    for row in 0..extent.rows {
        for column in (0..extent.columns).step_by(S::LANES) {
            let at = |planes: Planes, position| planes.plane(position).at(row, column);
            let mut sums = [simd.splat(0.0); 3];
            // SAFETY: the vector is within each plane.
            unsafe {
                for (x, sum) in sums.iter_mut().enumerate() {
                    *sum = simd.load(at(taps, x)) * simd.splat(vertical[0]);
                    for y in [1, 2] {
                        *sum = simd
                            .load(at(taps, 3 * y + x))
                            .mul_add(simd.splat(vertical[y]), *sum);
                    }
                }
                simd.store(at(output, 0), sums[0] * simd.splat(origin));
                // Opposite points differ only in the sign of the middle weight.
                for (point, [first, middle, last]) in [(1, near), (3, far)] {
                    if point + 1 < side {
                        let even = sums[2].mul_add(simd.splat(last), sums[0] * simd.splat(first));
                        let odd = sums[1] * simd.splat(middle);
                        simd.store(at(output, point), even + odd);
                        simd.store(at(output, point + 1), even - odd);
                    }
                }
                simd.store(at(output, side - 1), sums[2]);
            }
        }
    }
}

/// Transforms `SIDE` inputs along one axis.
#[inline(always)]
fn evaluate<V: Vector, const SIDE: usize>(x: [V; MAX_SIDE]) -> [V; MAX_SIDE] {
    if SIDE == 4 {
        return [
            x[2] - x[0],
            x[2] + x[1],
            x[2] - x[1],
            x[3] - x[1],
            x[4],
            x[5],
        ];
    }
    let [near, far] = [x[0].splat_like(NEAR), x[0].splat_like(FAR)];
    let [less_near, less_far] = [x[0].splat_like(-NEAR * NEAR), x[0].splat_like(-FAR * FAR)];
    let (product, sum) = (less_near * less_far, less_near + less_far);
    let (near_even, near_odd) = (x[2].mul_add(less_far, x[4]), x[1].mul_add(less_far, x[3]));
    let (far_even, far_odd) = (x[2].mul_add(less_near, x[4]), x[1].mul_add(less_near, x[3]));
    [
        x[0].mul_add(product, x[2].mul_add(sum, x[4])),
        near_odd.mul_add(near, near_even),
        near_odd.mul_add(near.negate(), near_even),
        far_odd.mul_add(far, far_even),
        far_odd.mul_add(far.negate(), far_even),
        x[1].mul_add(product, x[3].mul_add(sum, x[5])),
    ]
}

/// Turns `SIDE` products along one axis into `SIDE - 2` outputs.
#[inline(always)]
fn interpolate<V: Vector, const SIDE: usize>(x: [V; MAX_SIDE]) -> [V; MAX_SIDE - 2] {
    let (near_even, near_odd) = (x[1] + x[2], x[1] - x[2]);
    if SIDE == 4 {
        return [x[0] + near_even, near_odd + x[3], x[4], x[5]];
    }
    let (far_even, far_odd) = (x[3] + x[4], x[3] - x[4]);
    let any = x[0];
    let cubes = near_odd.mul_add(any.splat_like(NEAR * NEAR * NEAR), x[5]);
    [
        x[0] + near_even + far_even,
        far_odd.mul_add(any.splat_like(FAR), near_odd * any.splat_like(NEAR)),
        far_even.mul_add(
            any.splat_like(FAR * FAR),
            near_even * any.splat_like(NEAR * NEAR),
        ),
        far_odd.mul_add(any.splat_like(FAR * FAR * FAR), cubes),
    ]
}

/// Transforms input tiles. `extent` is tiles by channels.
///
/// Returns a bit for each tile that has an input that is not finite, or is well beyond [`LARGE`].
/// Inputs of several hundred can set the bit too.
///
/// # Safety
/// `taps` must have a line per position, with an address of `extent.columns` channels per tile, and
/// `planes` must have room for the extent at each position. There may be at most 32 tiles.
#[inline(always)]
pub(super) unsafe fn transform_input<S: Simd>(
    simd: S,
    tile_size: WinogradTile,
    taps: Indirection,
    extent: Extent,
    planes: Planes,
) -> u32 {
    // SAFETY: the side is the tiling's.
    unsafe {
        match tile_size {
            WinogradTile::Two => evaluate_tiles::<S, 4>(simd, taps, extent, planes),
            WinogradTile::Four => evaluate_tiles::<S, 6>(simd, taps, extent, planes),
        }
    }
}

/// # Safety
/// As for [`transform_input`].
#[inline(always)]
unsafe fn evaluate_tiles<S: Simd, const SIDE: usize>(
    simd: S,
    taps: Indirection,
    extent: Extent,
    planes: Planes,
) -> u32 {
    let (blank, mut large) = ([simd.splat(0.0); MAX_SIDE], 0);
    for tile in 0..extent.rows {
        for channel in (0..extent.columns).step_by(S::LANES) {
            let lanes = S::LANES.min(extent.columns - channel);
            let mut rows = [blank; MAX_SIDE];
            for (y, row) in rows.iter_mut().enumerate().take(SIDE) {
                let mut line = blank;
                for (x, value) in line.iter_mut().enumerate().take(SIDE) {
                    // SAFETY: the tap, the tile and the lanes are within the caller's bounds.
                    *value = unsafe {
                        simd.load_first((*taps.table.at(y * SIDE + x, tile)).add(channel), lanes)
                    };
                }
                *row = evaluate::<_, SIDE>(line);
            }
            for x in 0..SIDE {
                let column = evaluate::<_, SIDE>(column_of(&rows, x));
                for (y, value) in column.into_iter().enumerate().take(SIDE) {
                    let address = planes.plane(y * SIDE + x).at(tile, channel);
                    // SAFETY: the position, the tile and the lanes are within the caller's bounds.
                    unsafe { simd.store_first(address, lanes, value) };
                }
            }
        }
        // SAFETY: the tile has just been written.
        let is_large = unsafe { is_large::<S, SIDE>(simd, planes, tile, extent.columns) };
        large |= u32::from(is_large) << tile;
    }
    large
}

/// Whether a transformed tile has a value that is large or not finite, at the nine positions that
/// between them depend on all its inputs.
///
/// # Safety
/// `planes` must hold so many channels of the tile.
#[inline(always)]
unsafe fn is_large<S: Simd, const SIDE: usize>(
    simd: S,
    planes: Planes,
    tile: usize,
    channels: usize,
) -> bool {
    let (zero, limit) = (simd.splat(0.0), simd.splat(LARGE * LARGE));
    let mut found = zero;
    for_vectors!(S, channels, |channel, lanes| {
        let mut squares = zero;
        for y in [0, 1, SIDE - 1] {
            for x in [0, 1, SIDE - 1] {
                let address = planes.plane(y * SIDE + x).at(tile, channel);
                // SAFETY: the position and the lanes are within the tile.
                let value = unsafe { simd.load_first(address, lanes) };
                squares = value.mul_add(value, squares);
            }
        }
        found = found.blend(squares.less(limit), limit);
    });
    simd.to_array(simd.reduce_sum(found))[0] > 0.0
}

/// The sum of the squares of a row.
///
/// # Safety
/// `row` must have `len` elements.
#[inline(always)]
pub(super) unsafe fn sum_of_squares<S: Simd>(simd: S, row: *const f32, len: usize) -> f32 {
    let mut sum = simd.splat(0.0);
    for_vectors!(S, len, |column, lanes| {
        // SAFETY: the lanes are within the row.
        let value = unsafe { simd.load_first(row.add(column), lanes) };
        sum = value.mul_add(value, sum);
    });
    simd.to_array(simd.reduce_sum(sum))[0]
}

#[inline(always)]
fn column_of<V: Copy, const N: usize>(rows: &[[V; N]; MAX_SIDE], x: usize) -> [V; MAX_SIDE] {
    [
        rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x],
    ]
}

/// Turns the products of tiles that lie side by side into lines of output. `extent` is the pixels
/// of one line by channels; it and `lines` stop short where the image ends.
///
/// # Safety
/// `planes` must hold the tiles that cover the extent, and each of `lines` the extent.
#[inline(always)]
pub(super) unsafe fn transform_output<S: Simd>(
    simd: S,
    tile_size: WinogradTile,
    planes: Planes,
    extent: Extent,
    lines: &[PostOps],
) {
    // SAFETY: the side is the tiling's.
    unsafe {
        match tile_size {
            WinogradTile::Two => interpolate_tiles::<S, 4>(simd, planes, extent, lines),
            WinogradTile::Four => interpolate_tiles::<S, 6>(simd, planes, extent, lines),
        }
    }
}

/// # Safety
/// As for [`transform_output`].
#[inline(always)]
unsafe fn interpolate_tiles<S: Simd, const SIDE: usize>(
    simd: S,
    planes: Planes,
    extent: Extent,
    lines: &[PostOps],
) {
    let zero = simd.splat(0.0);
    for (tile, left) in (0..extent.rows).step_by(SIDE - 2).enumerate() {
        for channel in (0..extent.columns).step_by(S::LANES) {
            let lanes = S::LANES.min(extent.columns - channel);
            let mut columns = [[zero; MAX_SIDE - 2]; MAX_SIDE];
            for (x, column) in columns.iter_mut().enumerate().take(SIDE) {
                let mut products = [zero; MAX_SIDE];
                for (y, product) in products.iter_mut().enumerate().take(SIDE) {
                    let address = planes.plane(y * SIDE + x).at(tile, channel);
                    // SAFETY: the position, the tile and the lanes are within the caller's bounds.
                    *product = unsafe { simd.load_first(address, lanes) };
                }
                *column = interpolate::<_, SIDE>(products);
            }
            for (y, &line) in lines.iter().enumerate().take(SIDE - 2) {
                let sums = interpolate::<_, SIDE>(column_of(&columns, y));
                for (pixel, sum) in (left..).zip(sums).take(SIDE - 2) {
                    if pixel >= extent.rows {
                        break;
                    }
                    // SAFETY: the pixel and the lanes are within the extent.
                    unsafe { line.write(simd, sum, (pixel, channel), lanes) };
                }
            }
        }
    }
}
