//! Winograd convolution, F(2×2, 3×3) and F(4×4, 3×3), over the last two spatial axes.
//!
//! A chunk takes a few tiles through all three steps, so the transformed inputs and products never
//! leave its core's cache. The taps of any earlier axes count as more input channels. Tiles with
//! [outliers](super::winograd_outliers) are summed directly instead.

use std::ops::Range;

use tachylite_ir::{DType, Result};

use super::winograd_outliers::{Direct, has_outlier};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::{Split, pieces};
use crate::base::view::{Grouping, Place};
use crate::base::window::Windowed;
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::expr::Epilogue;
use crate::kernels::gemm::{Driver, PackedRhs, Rhs};
use crate::kernels::indirection::{IndirectionBuffer, rows_at};
use crate::kernels::launch::{Grid, Launch};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Indirection, Planes, PostOps, Prefetch, TileArgs, WinogradTile};
use crate::weights::{MAX_TILES, Panels, tiles_per_chunk};

/// About how many output channels' products are held at a time.
const GROUP: usize = 64;

/// Added to the length of a plane, so that the positions of a tile fall in different cache sets.
const STAGGER: usize = 16;

/// The most lines in a tile.
const MAX_LINES: usize = 4;

/// The untransformed weights of each tap that are transformed at a time. A line of positions made
/// from them stays in or near L1.
const SLICE: usize = 2048;

/// The form in which the weights are stored.
pub enum Filters {
    /// A matrix for each position.
    Transformed,
    /// One matrix, with nine rows for each step of the depth.
    Untransformed {
        factors: Vec<[f32; 3]>,
        /// Room for a line of positions.
        line: Slot<f32>,
    },
}

impl Filters {
    pub fn untransformed(binder: &mut Binder<'_>, tile_size: WinogradTile) -> Self {
        Self::Untransformed {
            factors: tile_size.weight_factors(),
            line: binder.scratch(tile_size.side() * (SLICE + STAGGER)),
        }
    }
}

/// Some steps of a panel of untransformed filters.
struct Slice {
    start: *mut f32,
    steps: Range<usize>,
    columns: Range<usize>,
    /// The steps by the columns, in whole vectors.
    extent: Extent,
}

impl Slice {
    /// The part to prefetch during the GEMM for one position of the slice before.
    fn share(&self, position: usize, tile_size: WinogradTile) -> Prefetch {
        let len = 9 * self.extent.len() / tile_size.positions();
        Prefetch {
            start: self.start.wrapping_add(position * len),
            len,
        }
    }
}

struct Winograd {
    tile_size: WinogradTile,
    /// A window whose rows are tiles, and whose taps are their inputs.
    input: Windowed,
    weights: Place,
    filters: Filters,
    panels: Panels,
    /// The height and width of an output image.
    image: Extent,
    /// Tiles by output channels.
    grid: Grid,
    indirection: IndirectionBuffer,
    /// The input channels, for each tap of any earlier axes.
    depth: usize,
    /// The output channels whose products are held at a time: whole panels.
    group: usize,
    driver: Driver,
    epilogue: Epilogue,
    transformed: Slot<f32>,
    products: Slot<f32>,
    rows: Slot<*const f32>,
    buffers: [Slot<()>; MAX_LINES],
    direct: Direct,
}

pub fn bind(
    binder: &mut Binder<'_>,
    input: Windowed,
    channels: usize,
    (weights, filters): (Place, Filters),
    tile_size: WinogradTile,
) -> Result<()> {
    let rank = binder.shape.len();
    let (image, outputs) = (
        Extent::new(binder.shape[rank - 3], binder.shape[rank - 2]),
        binder.shape[rank - 1],
    );
    let by_pixel = input;
    let input = Windowed {
        window: by_pixel.window.clone().tiled(2, tile_size.outputs()),
        ..by_pixel
    };
    let (tiles, depth) = (
        input.window.rows(),
        input.window.taps() / tile_size.positions() * channels,
    );

    let config = binder.microkernels.gemms().for_floats(DType::F32);
    let (spec, group) = (config.spec, GROUP.next_multiple_of(config.spec.nr));
    let is_on_the_fly = matches!(filters, Filters::Untransformed { .. });
    binder.set_algorithm(Algorithm::Winograd {
        tile: tile_size,
        is_on_the_fly,
    });
    binder.account([tiles, tile_size.positions(), depth, outputs]);

    // Chunks that share tiles each transform them again, and chunks that share output channels each
    // stream the weights again. So there are no more chunks than it takes to occupy the threads.
    let mut rows = Split::at_most(tiles, 1, tiles_per_chunk(spec));
    if rows.parts() >= binder.threads {
        rows = rows.at_least(rows.parts().next_multiple_of(binder.threads));
    } else {
        let panels = outputs.div_ceil(spec.nr);
        rows = rows.at_least(binder.threads.div_ceil(panels).min(tiles.div_ceil(spec.mr)));
    }
    let columns = Split::into_parts(outputs, spec.nr, binder.threads / rows.parts());
    let most = rows.longest();
    let longest_line = Extent::new(most * tile_size.outputs(), channels);
    let launch = Winograd {
        tile_size,
        weights,
        filters,
        panels: match is_on_the_fly {
            true => Panels::row_major(spec, depth, outputs),
            false => Panels::row_major(spec, depth, outputs).packed(spec),
        },
        image,
        grid: Grid { rows, columns },
        indirection: IndirectionBuffer::new(binder, &input, Extent::new(most, channels), 0.0),
        input,
        depth,
        group,
        epilogue: Epilogue::with_post_ops(binder, &Grouping::by_last_axis(rank))?,
        transformed: binder.scratch(tile_size.positions() * (most * depth + STAGGER)),
        products: binder.scratch(tile_size.positions() * (most * group + STAGGER)),
        rows: binder.scratch(most),
        buffers: std::array::from_fn(|_| {
            binder.values(DType::F32, most * tile_size.outputs() * group)
        }),
        direct: Direct::new(binder, by_pixel, weights, longest_line),
        driver: Driver::new(binder, config, most, (1, depth)),
    };
    binder.push(launch);
    Ok(())
}

fn planes(start: *mut f32, extent: Extent) -> Planes {
    Planes {
        first: MatrixPtr::dense(start, extent.columns),
        stride: extent.len() + STAGGER,
    }
}

/// The transformed inputs of a chunk, and where their products with a group of channels go.
#[derive(Clone, Copy)]
struct Operands {
    /// The tiles at the first position.
    inputs: Indirection,
    /// The distance from one position of the inputs to the next.
    stride: usize,
    tiles: usize,
    products: Planes,
}

impl Operands {
    fn inputs(&self, position: usize, step: usize) -> Indirection {
        Indirection {
            offset: position * self.stride + step,
            ..self.inputs
        }
    }
}

impl Winograd {
    /// Computes the products for a group of channels. The channels from `then` on are likely next.
    ///
    /// # Safety
    /// The operands must have been made for this group, and the filters be transformed.
    unsafe fn multiply(
        &self,
        worker: &Worker<'_>,
        operands: Operands,
        group: &Range<usize>,
        then: usize,
    ) {
        let (driver, positions) = (self.driver.activate(worker), self.tile_size.positions());
        for position in 0..positions {
            let then = match position + 1 < positions {
                true => (position + 1, group.start),
                false => (0, then),
            };
            let rhs = PackedRhs::new(
                worker.base(self.weights),
                self.panels,
                (position, group.start),
                Some(then),
            );
            let extent = Extent::new(operands.tiles, group.len());
            let (taps, post_ops) = (
                operands.inputs(position, 0),
                PostOps::plain(operands.products.plane(position)),
            );
            // SAFETY: each position has inputs, weights and products of this extent.
            unsafe { driver.multiply(taps, &Rhs::Packed(rhs), extent, &post_ops) };
        }
    }

    /// The slices of untransformed filters for a group of channels, in the order that they are
    /// used.
    fn slices(&self, worker: &Worker<'_>, group: Range<usize>) -> impl Iterator<Item = Slice> {
        let (n_step, width) = (self.driver.config().spec.n_step, self.panels.width);
        let weights = worker.element::<f32>(self.weights, 0);
        pieces(0..self.depth, SLICE / width).flat_map(move |steps| {
            pieces(group.clone(), width).map(move |columns| {
                let extent = Extent::new(steps.len(), columns.len().next_multiple_of(n_step));
                let start = self.panels.offset(0, columns.start) + steps.start * extent.columns;
                Slice {
                    start: weights.wrapping_add(9 * start),
                    steps: steps.clone(),
                    columns,
                    extent,
                }
            })
        })
    }

    /// Transforms a slice of filters, a line of positions at a time, and adds its products.
    ///
    /// # Safety
    /// The products of the operands must start at the slice's first column.
    unsafe fn multiply_slice(
        &self,
        worker: &Worker<'_>,
        (factors, line): (&[[f32; 3]], Slot<f32>),
        operands: Operands,
        slice: &Slice,
        next: &Slice,
    ) {
        let (microkernels, side) = (worker.microkernels, self.tile_size.side());
        let line = planes(worker.scratch(line), slice.extent);
        let taps = Planes {
            first: MatrixPtr::dense(slice.start, 9 * slice.extent.columns),
            stride: slice.extent.columns,
        };
        let driver = self.driver.activate(worker);
        for y in 0..side {
            // SAFETY: the slice has nine taps, and the line room for the longest.
            unsafe { microkernels.transform_filters(factors, y, taps, slice.extent, line) };
            for x in 0..side {
                let position = y * side + x;
                let products = operands.products.plane(position);
                let args = TileArgs {
                    extent: Extent::new(operands.tiles, slice.columns.len()),
                    taps: operands.inputs(position, slice.steps.start),
                    depth: slice.steps.len(),
                    weights: line.plane(x),
                    prefetch: next.share(position, self.tile_size),
                    post_ops: PostOps {
                        initial: (slice.steps.start > 0).then_some(products),
                        ..PostOps::plain(products)
                    },
                };
                // SAFETY: the arguments are a part of the operands, with the weights just made.
                unsafe { driver.multiply_panel(&args) };
            }
        }
    }

    /// Computes the products for a group of channels, from filters in either form.
    ///
    /// # Safety
    /// The operands must have been made for this group, one of the chunk's `columns`.
    unsafe fn multiply_group(
        &self,
        worker: &Worker<'_>,
        operands: Operands,
        group: &Range<usize>,
        columns: &Range<usize>,
    ) {
        let then = match group.end < columns.end {
            true => group.end,
            false => columns.start,
        };
        let Filters::Untransformed { factors, line } = &self.filters else {
            // SAFETY: the filters are transformed.
            return unsafe { self.multiply(worker, operands, group, then) };
        };
        let slices = || self.slices(worker, group.clone());
        let following = slices()
            .skip(1)
            .chain(self.slices(worker, then..columns.end));
        for (slice, next) in slices().zip(following) {
            let operands = Operands {
                products: operands.products.from(0, slice.columns.start - group.start),
                ..operands
            };
            // SAFETY: the products now start at the slice's first column.
            unsafe { self.multiply_slice(worker, (factors, *line), operands, &slice, &next) };
        }
    }

    /// Cuts tiles where the image ends: the tiles before each run, its first pixel, and the lines
    /// and pixels that it has within the image.
    fn runs(&self, tiles: Range<usize>) -> impl Iterator<Item = (usize, usize, Extent)> {
        let (side, image) = (self.tile_size.outputs(), self.image);
        let bands = image.rows.div_ceil(side);
        let runs = self.input.window.runs(tiles);
        runs.map(move |(skipped, band, across)| {
            let (top, left) = (band % bands * side, across.start * side);
            let first = band / bands * image.len() + top * image.columns + left;
            let width = (across.len() * side).min(image.columns - left);
            let extent = Extent::new(side.min(image.rows - top), width);
            (skipped, first, extent)
        })
    }

    /// Transforms the inputs of some tiles, and tells which of them have outliers.
    ///
    /// # Safety
    /// The tiles must be a chunk's, and `transformed` must have room for them.
    unsafe fn transform(
        &self,
        worker: &Worker<'_>,
        tiles: Range<usize>,
        transformed: Planes,
    ) -> [bool; MAX_TILES] {
        const { assert!(MAX_TILES <= u32::BITS as usize) };
        let (tile_size, channels, microkernels) =
            (self.tile_size, self.indirection.depth, worker.microkernels);
        let (positions, extent) = (tile_size.positions(), Extent::new(tiles.len(), channels));
        // SAFETY: the indirection buffer was sized for the most tiles.
        let taps = unsafe { self.indirection.fill(worker, &self.input, 0, tiles.clone()) };
        let mut large = 0;
        for outer_tap in 0..taps.count / positions {
            let taps = Indirection {
                table: taps.table.from(outer_tap * positions, 0),
                count: positions,
                offset: 0,
            };
            let planes = transformed.from(0, outer_tap * channels);
            // SAFETY: these are the taps and the channels of one outer tap.
            large |= unsafe { microkernels.transform_input(tile_size, taps, extent, planes) };
        }
        let mut outliers = [false; MAX_TILES];
        for index in (0..tiles.len()).filter(|index| large >> index & 1 == 1) {
            let (tile, table) = (tiles.start + index, taps.table.from(0, index));
            outliers[index] = self.runs(tile..tile + 1).any(|(_, _, outputs)| {
                // SAFETY: the indirection buffer now starts at this tile.
                unsafe {
                    has_outlier(
                        microkernels,
                        tile_size,
                        Indirection { table, ..taps },
                        channels,
                        outputs,
                    )
                }
            });
        }
        outliers
    }

    /// Turns the products of some tiles and channels into results.
    ///
    /// # Safety
    /// The tiles and channels must be this thread's, and `products` must hold them.
    unsafe fn write(
        &self,
        worker: &Worker<'_>,
        tiles: Range<usize>,
        channels: Range<usize>,
        products: Planes,
    ) {
        for (skipped, first, size) in self.runs(tiles) {
            let (height, width) = (size.rows, size.columns);
            let line = |line: usize| {
                Block::new(first..first + width, channels.clone())
                    .shifted(line * self.image.columns, 0)
            };
            let post_ops: [PostOps; MAX_LINES] = std::array::from_fn(|index| {
                self.epilogue
                    .post_ops(worker, &line(index.min(height - 1)), self.buffers[index])
            });
            let (post_ops, extent) = (&post_ops[..height], Extent::new(width, channels.len()));
            // SAFETY: the lines are these tiles' pixels, and each buffer holds a line of every
            // tile.
            unsafe {
                worker.microkernels.transform_output(
                    self.tile_size,
                    products.from(skipped, 0),
                    extent,
                    post_ops,
                );
                for (index, line_ops) in post_ops.iter().enumerate() {
                    self.epilogue
                        .complete(worker, &line(index), line_ops.output.cast());
                }
            }
        }
    }

    /// Computes the results of some tiles and channels from the inputs as they are.
    ///
    /// # Safety
    /// The tiles and channels must be this thread's, and the channels at most a group.
    #[cold]
    unsafe fn write_directly(
        &self,
        worker: &Worker<'_>,
        tiles: Range<usize>,
        channels: Range<usize>,
    ) -> Result<()> {
        for (_, first, size) in self.runs(tiles) {
            for start in (first..).step_by(self.image.columns).take(size.rows) {
                let line = Block::new(start..start + size.columns, channels.clone());
                let post_ops = self.epilogue.post_ops(worker, &line, self.buffers[0]);
                // SAFETY: the line is of these tiles, and the buffer holds a line of every tile.
                unsafe {
                    self.direct.compute(worker, &line, &post_ops)?;
                    self.epilogue
                        .complete(worker, &line, post_ops.output.cast());
                }
            }
        }
        Ok(())
    }
}

impl Launch for Winograd {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    fn reads(&self, chunk: usize) -> Option<Block> {
        let pixels = self.input.window.reads(self.grid.block(chunk).rows);
        Some(Block::new(pixels, 0..self.indirection.depth))
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let Block {
            rows: tiles,
            columns,
        } = self.grid.block(chunk);
        let transformed = planes(
            worker.scratch(self.transformed),
            Extent::new(tiles.len(), self.depth),
        );
        // SAFETY: the block is this chunk's, and the scratch memory was sized for the most tiles.
        unsafe {
            let outliers = &self.transform(worker, tiles.clone(), transformed)[..tiles.len()];
            let rows = (0..tiles.len()).map(|tile| transformed.first.at(tile, 0));
            let taps = rows_at(worker.scratch(self.rows), rows);
            for group in pieces(columns.clone(), self.group) {
                let extent = Extent::new(tiles.len(), group.len());
                let products = planes(worker.scratch(self.products), extent);
                let operands = Operands {
                    inputs: taps,
                    stride: transformed.stride,
                    tiles: tiles.len(),
                    products,
                };
                if outliers.contains(&false) {
                    self.multiply_group(worker, operands, &group, &columns);
                }
                let mut done = 0;
                for alike in outliers.chunk_by(bool::eq) {
                    let span = tiles.start + done..tiles.start + done + alike.len();
                    if !alike[0] {
                        self.write(worker, span, group.clone(), products.from(done, 0));
                    } else if let Err(error) = self.write_directly(worker, span, group.clone()) {
                        worker.frame.fault.get_or_init(|| error);
                        return;
                    }
                    done += alike.len();
                }
            }
        }
    }
}
