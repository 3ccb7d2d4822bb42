//! Matmul, and convolution as a matmul whose rows are read through a window.

use tachylite_ir::{DType, Result};

use super::driver::{self, Depth, PanelFormat, Rhs};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::Grouping;
use crate::base::window::Window;
use crate::kernels::binder::Binder;
use crate::kernels::contraction::{Contraction, Weights};
use crate::kernels::expr::Epilogue;
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::launch::{Grid, Launch, Layer};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Element, SaturatedBlock, TILE_ROWS};
use crate::weights::{Packing, Panels};

/// The most rows in a chunk. With a slice of the depth each, they fill half of a 512 KiB cache.
const MAX_ROWS: usize = 24 * TILE_ROWS;

/// The most sums in a chunk, which stay in the second cache until the epilogue has run.
const MAX_SUMS: usize = 16 << 10;

/// The most weights that stay in the second cache while rows stream past them.
const FEW_WEIGHTS: usize = 64 << 10;

/// Fetching a weight takes about as long as using it for this many rows.
const FETCH_ROWS: usize = 12;

/// The fewest rows for which a thread fetches all the weights itself.
const BAND: usize = 4 * FETCH_ROWS;

struct Product {
    contraction: Contraction,
    element: Element,
    cuts: Cuts,
    table: IndirectionBuffer,
    depth: Depth,
    epilogue: Epilogue,
    panel: Slot<f32>,
    spare: Slot<()>,
}

/// How one product of a batch is cut into chunks.
struct Cuts {
    rows: Split,
    columns: Split,
    /// Whether consecutive chunks share their weights, rather than their rows.
    column_major: bool,
}

impl Cuts {
    fn new(binder: &mut Binder<'_>, contraction: &Contraction) -> Self {
        let (window, products) = (&contraction.input.window, contraction.batch.len());
        let (height, columns, threads) = (window.rows(), contraction.columns, binder.threads);
        let weights = columns.saturating_mul(window.taps() * contraction.depth);
        let is_cached = binder.weight.is_some() && binder.all_weights <= 2 * FEW_WEIGHTS;
        let fetch_rows = if is_cached { 1 } else { FETCH_ROWS };
        let mut chunks = binder.chunks_for([products, height.max(fetch_rows), weights]);
        if height < FETCH_ROWS {
            // Few weights may well be in a cache, and then take far less time than was assumed.
            // Many stream best in long runs.
            let shares = weights.saturating_mul(products) / (2 * FEW_WEIGHTS * threads);
            chunks = chunks.min(shares.max(1) * threads);
        }
        let chunks = chunks.div_ceil(products);
        let share = |wanted: usize| wanted.next_multiple_of(threads.min(chunks));

        // With few weights the time goes on the results, and whole rows of them stream best.
        let has_few_weights = weights <= FEW_WEIGHTS;
        let most_rows = if has_few_weights {
            (MAX_SUMS / columns).clamp(4 * TILE_ROWS, MAX_ROWS)
        } else {
            MAX_ROWS
        };
        let mut rows = Split::at_most(
            height,
            1,
            most_rows.min(IndirectionBuffer::most_rows(&contraction.input)),
        );

        // Threads take consecutive chunks. If each has a band of rows tall enough to hide the
        // fetching of all the weights, activations stay with one core from layer to layer. If not,
        // each reads its own part of the larger operand and shares the smaller.
        let column_major = height < BAND * threads && columns * window.taps() > height;
        if !column_major {
            rows = rows.at_least(share(rows.parts()).min(height / (2 * TILE_ROWS)));
        }
        let width = binder.microkernels.panel_width();
        let mut across = Split::at_most(
            columns,
            width,
            (MAX_SUMS / rows.longest()).next_multiple_of(width),
        );
        let wanted = across.parts().max(chunks.div_ceil(rows.parts()));
        match (column_major, has_few_weights) {
            (true, _) => across = across.at_least(share(wanted)),
            (false, false) => across = across.at_least(wanted),
            (false, true) => {}
        }
        let wanted = rows.parts().max(chunks.div_ceil(across.parts()));
        let wanted = if column_major { wanted } else { share(wanted) };
        rows = rows.at_least(wanted.min(height / (2 * TILE_ROWS)));
        if height > rows.parts() * 2 * TILE_ROWS {
            rows = Split::into_parts(height, TILE_ROWS, rows.parts());
        }
        Self {
            rows,
            columns: across,
            column_major,
        }
    }
}

pub fn bind(binder: &mut Binder<'_>, contraction: Contraction, element: Element) -> Result<()> {
    let cuts = Cuts::new(binder, &contraction);
    let (input, depth, rows) = (&contraction.input, contraction.depth, cuts.rows);
    let table = IndirectionBuffer::for_product(
        binder,
        input,
        Extent::new(rows.longest(), depth),
        element.zeros(),
    );
    let depth = Depth::new(table.taps, table.depth);
    let grouping = Grouping::split(contraction.first_column, binder.shape.len());
    let phase = Product {
        contraction,
        element,
        table,
        depth,
        epilogue: match element {
            Element::Float => Epilogue::with_head(binder, &grouping)?,
            _ => Epilogue::new(binder, &grouping)?,
        },
        panel: depth.panel_scratch(binder),
        spare: binder.values(DType::F32, rows.longest() * cuts.columns.longest()),
        cuts,
    };
    binder.push(phase);
    Ok(())
}

impl Product {
    /// A chunk's product, and its block of that product.
    fn chunk(&self, chunk: usize) -> (usize, Block) {
        let (down, across) = (self.cuts.rows.parts(), self.cuts.columns.parts());
        let (product, index) = (chunk / (down * across), chunk % (down * across));
        let (row, column) = match self.cuts.column_major {
            true => (index % down, index / down),
            false => (index / across, index % across),
        };
        (
            product,
            Block::new(self.cuts.rows.part(row), self.cuts.columns.part(column)),
        )
    }

    /// Computes a block of one product. `then` is the product and the column that are likely next.
    ///
    /// # Safety
    /// As for [`Layer::run_block`].
    unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        (product, block): (usize, Block),
        then: Option<(usize, usize)>,
    ) {
        let Contraction {
            input,
            batch,
            columns,
            weights,
            ..
        } = &self.contraction;
        let total_depth = self.table.taps * self.table.depth;
        let result = self
            .contraction
            .locate(product, &block, input.window.rows());
        let mut finish = self.epilogue.finish(worker, &result, self.spare);
        let mut hazards = None;
        let factors = match weights {
            Weights::Packed(place) => {
                let (words, rows) = match worker.packing(*place) {
                    &Packing::Compressed(form) => (
                        PanelFormat::Compressed(form, self.panel),
                        form.block_row(total_depth),
                    ),
                    _ => (PanelFormat::Whole(self.element), total_depth),
                };
                let panels = Panels::new(rows, *columns, worker.microkernels);
                let left = product * panels.padded_columns + block.columns.start;
                if let Packing::Saturating(found) = worker.packing(*place) {
                    hazards = Some((found, left));
                }
                if self.element == (Element::Quads { is_shifted: true }) {
                    let shifts = panels.offset(batch.len(), 0) + left;
                    finish.start =
                        Some(MatrixPtr::dense(worker.element(*place, shifts as isize), 0));
                }
                Rhs::packed(
                    worker.base(*place),
                    words,
                    panels,
                    (product, block.columns.start),
                    then,
                )
            }
            Weights::Live(view) => {
                let top = Block::new(0..0, block.columns.clone());
                let corner = self.contraction.locate(product, &top, total_depth);
                Rhs::Live {
                    view,
                    corner: (corner.rows.start, corner.columns.start),
                    spare: self.panel,
                }
            }
        };
        // SAFETY: the block is this chunk's, and the scratch memory was sized for the largest.
        unsafe {
            let taps = self
                .table
                .fill(worker, input, batch.offset(product), block.rows.clone());
            driver::multiply(worker, taps, &self.depth, factors, block.extent(), &finish);
            if let Some((hazards, left)) = hazards {
                let clipped = SaturatedBlock {
                    taps,
                    per_tap: self.table.depth,
                    left,
                    sums: finish.output,
                    extent: block.extent(),
                    spare: worker.scratch(self.panel),
                };
                worker.microkernels.undo_saturation(hazards, clipped);
            }
            self.epilogue
                .complete(worker, &result, finish.output.cast());
        }
    }
}

impl Launch for Product {
    fn chunks(&self) -> usize {
        self.contraction.batch.len() * self.cuts.rows.parts() * self.cuts.columns.parts()
    }

    fn layer(&self) -> Option<&dyn Layer> {
        let Contraction { batch, weights, .. } = &self.contraction;
        (batch.len() == 1 && matches!(weights, Weights::Packed(_))).then_some(self)
    }

    fn reads(&self, chunk: usize) -> Option<Block> {
        let ((group, block), depth) = (self.chunk(chunk), self.contraction.depth);
        let pixels = self.window().reads(block.rows);
        Some(Block::new(pixels, 0..depth).shifted(0, group * depth))
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let next = (chunk + 1 < self.chunks()).then(|| self.chunk(chunk + 1));
        let then = next.map(|(product, block)| (product, block.columns.start));
        // SAFETY: the block is this chunk's.
        unsafe { self.compute(worker, self.chunk(chunk), then) }
    }
}

impl Layer for Product {
    fn window(&self) -> &Window {
        &self.contraction.input.window
    }

    fn grid(&self) -> Grid {
        Grid {
            rows: self.cuts.rows,
            columns: self.cuts.columns,
        }
    }

    unsafe fn run_block(&self, worker: &Worker<'_>, block: Block) {
        // SAFETY: the contract is the same.
        unsafe { self.compute(worker, (0, block), None) }
    }
}
