//! Whether a convolution is quicker by Winograd's algorithm, and with which tiles.
//!
//! Transformed filters are up to four times as large. Those of a small layer are stored so. Those
//! of a large one are transformed as they are used, which saves memory and the time to fetch it.

use std::cmp::min_by;

use tachylite_ir::{Conv, DType, Window};

use crate::microkernels::{GemmSpec, Microkernels, WinogradTile};

/// No chunk has more tiles than this, whatever the microkernel.
pub const MAX_TILES: usize = 32;

/// The most tiles in a chunk. More would use each weight more often, but push the transformed
/// inputs out of L2.
pub fn tiles_per_chunk(spec: &GemmSpec) -> usize {
    24_usize.next_multiple_of(spec.mr).min(MAX_TILES)
}

/// The most weights that storing a layer's filters transformed may add: 32 MiB for pictures. For
/// volumes, whose activations already take several times the memory, it is 2 MiB.
const MAX_GROWTH: [usize; 2] = [8 << 20, 512 << 10];

/// Transforming one element, in or out, takes as long as this many multiply-adds in a tile.
const TRANSFORM: f64 = 12.0;

/// Making one transformed weight takes as long as this many.
const TRANSFORM_WEIGHT: f64 = 6.0;

/// Fetching a weight from memory takes as long as this many vector multiply-adds.
const FETCH: f64 = 1.6;

/// The share of the lesser of arithmetic and fetching that does not hide behind the greater.
const EXPOSED: f64 = 0.3;

/// A convolution whose last two axes have windows of three at every position.
struct CostModel {
    images: usize,
    height: usize,
    width: usize,
    /// The input channels, for each tap of any earlier axes.
    depth: usize,
    outputs: usize,
    lanes: usize,
    tiles_per_chunk: usize,
}

/// Costs are in multiply-adds, per pair of an input and an output channel.
impl CostModel {
    fn new(
        conv: &Conv,
        result: &[usize],
        channels: usize,
        microkernels: &dyn Microkernels,
    ) -> Option<Self> {
        let ([outer @ .., vertical, horizontal], &[ref images @ .., height, width, outputs]) =
            (&conv.windows[..], result)
        else {
            return None;
        };
        let fits = |window: &Window| (window.size, window.stride, window.dilation) == (3, 1, 1);
        (conv.groups == 1 && fits(vertical) && fits(horizontal)).then(|| Self {
            images: images.iter().product(),
            height,
            width,
            depth: channels * outer.iter().map(|window| window.size).product::<usize>(),
            outputs,
            lanes: microkernels.lanes(),
            tiles_per_chunk: tiles_per_chunk(microkernels.gemms().for_floats(DType::F32).spec),
        })
    }

    fn cost(&self, arithmetic: f64, weights: usize) -> f64 {
        let fetching = FETCH * (self.lanes * weights) as f64;
        arithmetic.max(fetching) + EXPOSED * arithmetic.min(fetching)
    }

    fn tiled_cost(&self, tile_size: WinogradTile, is_stored: bool) -> f64 {
        let (side, positions) = (tile_size.outputs(), tile_size.positions());
        let tiles = self.images * self.height.div_ceil(side) * self.width.div_ceil(side);
        let transforms = TRANSFORM / self.outputs as f64 + TRANSFORM / self.depth as f64;
        let products = tiles as f64 * (1.0 + transforms);
        if is_stored {
            return self.cost(positions as f64 * products, positions);
        }
        let filters = TRANSFORM_WEIGHT * tiles.div_ceil(self.tiles_per_chunk) as f64;
        self.cost(positions as f64 * (products + filters), 9)
    }
}

/// The tile with which Winograd's algorithm, which always runs in `f32`, beats a convolution on the
/// `direct` microkernel by most, if any does; and whether its filters are stored transformed.
pub fn best_tile(
    conv: &Conv,
    result: &[usize],
    channels: usize,
    direct: &GemmSpec,
    microkernels: &dyn Microkernels,
) -> Option<(WinogradTile, bool)> {
    let model = CostModel::new(conv, result, channels, microkernels)?;
    let max_growth = MAX_GROWTH[usize::from(model.depth > channels)];
    let choice =
        |tile_size: WinogradTile| match (tile_size.positions() - 9) * model.depth * model.outputs
            <= max_growth
        {
            true => (model.tiled_cost(tile_size, true), (tile_size, true)),
            false => (model.tiled_cost(tile_size, false), (tile_size, false)),
        };
    let (cost, best) = min_by(
        choice(WinogradTile::Two),
        choice(WinogradTile::Four),
        |left, right| left.0.total_cmp(&right.0),
    );
    let pixels = model.images * model.height * model.width;
    let arithmetic = 9.0 * pixels as f64 * 100.0 / f64::from(direct.rate);
    (cost < model.cost(arithmetic, 9_usize.div_ceil(direct.per_word()))).then_some(best)
}
