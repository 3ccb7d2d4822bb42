//! The launch of a contraction: a batch of GEMMs whose rows are read through an indirection buffer.

use std::ops::Range;

use tachylite_ir::{DType, Result};

use super::blocking::Blocking;
use super::driver::Driver;
use super::gemv::{max_compressed_rows, max_limb_rows};
use super::rhs::{PackedRhs, Rhs};
use super::shared_limbs::SharedLimbs;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::view::{Grouping, Place};
use crate::base::window::Window;
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::contraction::{Contraction, Weights};
use crate::kernels::expr::Epilogue;
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::launch::{Grid, Launch, Layer};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Compressed, GemmConfig, SaturatedBlock};
use crate::weights::{Packing, Panels};

struct Gemm {
    contraction: Contraction,
    blocking: Blocking,
    /// The layout of packed weights.
    panels: Panels,
    is_gemv: bool,
    limbs: Option<SharedLimbs>,
    indirection: IndirectionBuffer,
    driver: Driver,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, contraction: Contraction, config: GemmConfig) -> Result<()> {
    let (input, spec, compression) = (&contraction.input, config.spec, binder.compression);
    let (k, columns) = (input.window.taps() * contraction.depth, contraction.columns);
    let panels = match compression {
        Some(form) => Panels::compressed(form, k * spec.per_word(), columns, binder.microkernels),
        None => Panels::row_major(spec, k, columns).packed(spec),
    };
    let blocking = Blocking::new(binder, &contraction, spec.mr, panels.width);
    let rows = blocking.rows.longest();
    let is_gemv = input.window.taps() == 1
        && spec.lhs == DType::F32
        && match (&contraction.weights, compression) {
            (_, Some(form)) => rows <= max_compressed_rows(form, binder.microkernels),
            (Weights::Unpacked(view), _) => rows == 1 && view.dtype == DType::F32,
            _ => false,
        };
    binder.set_algorithm(match is_gemv {
        true => Algorithm::Gemv(compression),
        false => Algorithm::Gemm(spec, compression),
    });
    // Only a matmul has compressed weights, and its input is one tap.
    let shares_limbs = |&form: &Compressed| {
        is_gemv
            && (blocking.rows.parts(), contraction.batch.len()) == (1, 1)
            && rows <= max_limb_rows(form, binder.microkernels)
    };
    let limbs =
        (compression.filter(shares_limbs)).map(|form| SharedLimbs::new(binder, input, k, form));
    let indirection = IndirectionBuffer::for_gemm(
        binder,
        input,
        Extent::new(rows, contraction.depth),
        config.zero_word(),
    );
    let grouping = Grouping::split(contraction.first_column, binder.shape.len());
    let launch = Gemm {
        contraction,
        panels,
        is_gemv,
        limbs,
        epilogue: match spec.lhs {
            DType::F32 => Epilogue::with_post_ops(binder, &grouping)?,
            DType::BF16 => Epilogue::with_bf16_post_ops(binder, &grouping)?,
            _ => Epilogue::new(binder, &grouping)?,
        },
        driver: Driver::new(binder, config, rows, (indirection.taps, indirection.depth)),
        indirection,
        buffer: binder.values(spec.accumulator, rows * blocking.columns.longest()),
        blocking,
    };
    binder.push(launch);
    Ok(())
}

impl Gemm {
    /// A chunk's item of the batch, and its block of that item.
    fn chunk(&self, chunk: usize) -> (usize, Block) {
        let (down, across) = (self.blocking.rows.parts(), self.blocking.columns.parts());
        let (item, index) = (chunk / (down * across), chunk % (down * across));
        let (row, column) = match self.blocking.column_major {
            true => (index % down, index / down),
            false => (index / across, index % across),
        };
        (
            item,
            Block::new(
                self.blocking.rows.part(row),
                self.blocking.columns.part(column),
            ),
        )
    }

    /// Computes a block of one item. `next` is the item and the column that are likely next.
    ///
    /// # Safety
    /// As for [`Layer::run_block`].
    unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        (item, block): (usize, Block),
        next: Option<(usize, usize)>,
    ) {
        let Contraction {
            input,
            batch,
            weights,
            ..
        } = &self.contraction;
        let result = self.contraction.locate(item, &block, input.window.rows());
        let mut post_ops = self.epilogue.post_ops(worker, &result, self.buffer);
        let mut saturating = None;
        let rhs = match weights {
            Weights::Packed(place) => {
                let (panels, first) = (self.panels, (item, block.columns.start));
                let mut packed = PackedRhs::new(worker.base(*place), panels, first, next);
                let left = item * panels.padded_columns + block.columns.start;
                match worker.packing(*place) {
                    Packing::Compressed(form) => packed.compression = Some(*form),
                    Packing::Saturating(found) => saturating = Some((found, left)),
                    _ => {}
                }
                if self.driver.config().is_shifted {
                    let compensation = (panels.offset(batch.len(), 0) + left) as isize;
                    post_ops.initial =
                        Some(MatrixPtr::dense(worker.element(*place, compensation), 0));
                }
                Rhs::Packed(packed)
            }
            Weights::Unpacked(view) => {
                let top = Block::new(0..0, block.columns.clone());
                let matrices = if self.contraction.grouped {
                    1
                } else {
                    batch.len()
                };
                let corner = (self.contraction).locate(item, &top, view.rows.len() / matrices);
                Rhs::Unpacked {
                    view,
                    corner: (corner.rows.start, corner.columns.start),
                }
            }
        };
        // SAFETY: the block is this chunk's, and the scratch memory was sized for the largest.
        unsafe {
            let taps = self
                .indirection
                .fill(worker, input, batch.offset(item), block.rows.clone());
            let microkernels = worker.microkernels;
            let multiply = |driver: &Driver| {
                (driver.activate(worker)).multiply(taps, &rhs, block.extent(), &post_ops);
            };
            match (
                self.limbs.and_then(|limbs| limbs.get(worker)),
                &rhs,
                saturating,
            ) {
                (Some(limbs), Rhs::Packed(packed), _) => {
                    microkernels.gemv_int4(limbs, packed.start, block.columns.len(), &post_ops);
                }
                (.., Some((saturating, left))) => {
                    let saturated = SaturatedBlock {
                        taps,
                        per_tap: self.indirection.depth,
                        left,
                        sums: post_ops.output,
                        extent: block.extent(),
                        buffer: worker.scratch(self.driver.buffer),
                    };
                    if microkernels.often_saturates(saturating, saturated) {
                        let exact = microkernels
                            .gemms()
                            .without_saturation(self.driver.config());
                        multiply(&self.driver.with_config(exact));
                    } else {
                        multiply(&self.driver);
                        microkernels.undo_saturation(saturating, saturated);
                    }
                }
                _ => multiply(&self.driver),
            }
            self.epilogue
                .complete(worker, &result, post_ops.output.cast());
        }
    }
}

impl Launch for Gemm {
    fn chunks(&self) -> usize {
        self.contraction.batch.len() * self.blocking.rows.parts() * self.blocking.columns.parts()
    }

    fn layer(&self) -> Option<&dyn Layer> {
        let Contraction { batch, weights, .. } = &self.contraction;
        let is_packed = matches!(weights, Weights::Packed(_));
        (batch.len() == 1 && is_packed && self.limbs.is_none()).then_some(self)
    }

    fn reads(&self, chunk: usize) -> Option<Block> {
        let ((group, block), depth) = (self.chunk(chunk), self.contraction.depth);
        let pixels = self.window().reads(block.rows);
        Some(Block::new(pixels, 0..depth).shifted(0, group * depth))
    }

    fn streams(&self, chunks: Range<usize>) -> Option<(Place, Range<usize>)> {
        let (true, &Weights::Packed(place)) = (self.is_gemv, &self.contraction.weights) else {
            return None;
        };
        let [(first, left), (last, right)] =
            [chunks.start, chunks.last()?].map(|chunk| self.chunk(chunk));
        let start = self.panels.offset(first, left.columns.start);
        Some((place, start..self.panels.offset(last, right.columns.end)))
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let next = (chunk + 1 < self.chunks()).then(|| self.chunk(chunk + 1));
        let next = next.map(|(item, block)| (item, block.columns.start));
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
            rows: self.blocking.rows,
            columns: self.blocking.columns,
        }
    }

    unsafe fn run_block(&self, worker: &Worker<'_>, block: Block) {
        // SAFETY: the contract is the same.
        unsafe { self.compute(worker, (0, block), None) }
    }
}
