//! The launch of a contraction: a batch of GEMMs whose rows are read through an indirection buffer.

use tachylite_ir::{DType, Result};

use super::blocking::Cuts;
use super::driver::Driver;
use super::gemv::max_compressed_rows;
use super::rhs::{PackedRhs, Rhs};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::view::Grouping;
use crate::base::window::Window;
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::contraction::{Contraction, Weights};
use crate::kernels::expr::Epilogue;
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::launch::{Grid, Launch, Layer};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{GemmConfig, SaturatedBlock};
use crate::weights::{Packing, Panels};

struct Gemm {
    contraction: Contraction,
    cuts: Cuts,
    /// The layout of packed weights.
    panels: Panels,
    table: IndirectionBuffer,
    driver: Driver,
    epilogue: Epilogue,
    spare: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, contraction: Contraction, config: GemmConfig) -> Result<()> {
    let (input, spec, compression) = (&contraction.input, config.spec, binder.compression);
    let (k, columns) = (input.window.taps() * contraction.depth, contraction.columns);
    let panels = match compression {
        Some(form) => Panels::compressed(form, k, columns, binder.microkernels),
        None => Panels::row_major(spec, k, columns).packed(spec),
    };
    let cuts = Cuts::new(binder, &contraction, spec.mr, panels.width);
    let rows = cuts.rows.longest();
    let is_gemv = input.window.taps() == 1
        && match (&contraction.weights, compression) {
            (_, Some(form)) => rows <= max_compressed_rows(form, binder.microkernels),
            (Weights::Live(view), _) => rows == 1 && view.dtype == DType::F32,
            _ => false,
        };
    binder.set_algorithm(match is_gemv {
        true => Algorithm::Gemv(compression),
        false => Algorithm::Gemm(spec, compression),
    });
    let table = IndirectionBuffer::for_product(
        binder,
        input,
        Extent::new(rows, contraction.depth),
        config.zero_word(),
    );
    let grouping = Grouping::split(contraction.first_column, binder.shape.len());
    let phase = Gemm {
        contraction,
        panels,
        epilogue: match config.is_float() {
            true => Epilogue::with_head(binder, &grouping)?,
            false => Epilogue::new(binder, &grouping)?,
        },
        driver: Driver::new(binder, config, rows, (table.taps, table.depth)),
        table,
        spare: binder.values(spec.accumulator, rows * cuts.columns.longest()),
        cuts,
    };
    binder.push(phase);
    Ok(())
}

impl Gemm {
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

    /// Computes a block of one product. `next` is the product and the column that are likely next.
    ///
    /// # Safety
    /// As for [`Layer::run_block`].
    unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        (product, block): (usize, Block),
        next: Option<(usize, usize)>,
    ) {
        let Contraction {
            input,
            batch,
            weights,
            ..
        } = &self.contraction;
        let total_depth = self.table.taps * self.table.depth;
        let result = self
            .contraction
            .locate(product, &block, input.window.rows());
        let mut finish = self.epilogue.finish(worker, &result, self.spare);
        let mut hazards = None;
        let rhs = match weights {
            Weights::Packed(place) => {
                let (panels, first) = (self.panels, (product, block.columns.start));
                let mut packed = PackedRhs::new(worker.base(*place), panels, first, next);
                let left = product * panels.padded_columns + block.columns.start;
                match worker.packing(*place) {
                    Packing::Compressed(form) => packed.compression = Some(*form),
                    Packing::Saturating(found) => hazards = Some((found, left)),
                    _ => {}
                }
                if self.driver.config().is_shifted {
                    let compensation = (panels.offset(batch.len(), 0) + left) as isize;
                    finish.start = Some(MatrixPtr::dense(worker.element(*place, compensation), 0));
                }
                Rhs::Packed(packed)
            }
            Weights::Live(view) => {
                let top = Block::new(0..0, block.columns.clone());
                let corner = self.contraction.locate(product, &top, total_depth);
                Rhs::Unpacked {
                    view,
                    corner: (corner.rows.start, corner.columns.start),
                }
            }
        };
        // SAFETY: the block is this chunk's, and the scratch memory was sized for the largest.
        unsafe {
            let taps = self
                .table
                .fill(worker, input, batch.offset(product), block.rows.clone());
            (self.driver.activate(worker)).multiply(taps, &rhs, block.extent(), &finish);
            if let Some((hazards, left)) = hazards {
                let clipped = SaturatedBlock {
                    taps,
                    per_tap: self.table.depth,
                    left,
                    sums: finish.output,
                    extent: block.extent(),
                    spare: worker.scratch(self.driver.buffer),
                };
                worker.microkernels.undo_saturation(hazards, clipped);
            }
            self.epilogue
                .complete(worker, &result, finish.output.cast());
        }
    }
}

impl Launch for Gemm {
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
        let next = next.map(|(product, block)| (product, block.columns.start));
        // SAFETY: the block is this chunk's.
        unsafe { self.compute(worker, self.chunk(chunk), next) }
    }
}

impl Layer for Gemm {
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
