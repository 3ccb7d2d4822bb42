//! The GEMM driver: the loops around a microkernel for one block of the result, as in BLIS.
//!
//! K is cut into blocks. For each K block the RHS comes a panel at a time, and every tile of rows
//! passes over that panel while it is in L1. Meanwhile the microkernel prefetches the next panel,
//! so that weights used only once per run still cost almost nothing.

use std::ops::Range;

use tachylite_ir::DType;

use super::gemv;
use super::k_blocks::KBlocks;
use super::rhs::{PAIRED_ROWS, PackedRhs, Rhs};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::kernels::binder::Binder;
use crate::kernels::indirection::rows_at;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{GemmConfig, GemmMicrokernel, Indirection, PostOps, Prefetch, TileArgs};

/// The most words in a block of K. Longer blocks reload their sums less often, and shorter ones
/// keep a block's input in L2 while the panels go by.
const KC: usize = 512;

/// K blocks start on cache lines of the input, and so on whole words of compressed weights.
const K_GRAIN: usize = 16;

/// A microkernel, with the blocking and the scratch memory for GEMMs of one depth.
#[derive(Clone, Copy)]
pub struct Driver {
    config: GemmConfig,
    /// The words that are read through each tap.
    per_tap: usize,
    /// K in elements, which need not fill the last word.
    elements: usize,
    k_blocks: KBlocks,
    /// Room for a K block of a row-major panel, or for a row of the input, or for limbs.
    pub buffer: Slot<f32>,
    /// For a microkernel that needs packing.
    packed: Option<PackedOperands>,
}

/// Room for a K block of each operand in the microkernel's layouts.
#[derive(Clone, Copy)]
struct PackedOperands {
    lhs: Slot<f32>,
    /// The indirection buffer that points into `lhs`.
    rows: Slot<*const f32>,
    rhs: Slot<f32>,
}

impl Driver {
    /// A driver for blocks of at most `rows` rows, whose K is `taps` times `per_tap` words.
    pub fn new(
        binder: &mut Binder<'_>,
        config: GemmConfig,
        rows: usize,
        (taps, per_tap): (usize, usize),
    ) -> Self {
        let (spec, k) = (config.spec, taps * per_tap);
        let k_blocks = match spec.needs_packing() {
            // Packing joins the taps, so only the end of K needs padding.
            true => KBlocks::new(1, k, K_GRAIN.max(spec.words_per_step()), KC),
            false => KBlocks::new(taps, per_tap, K_GRAIN, KC),
        };
        let width = spec.nr.max(binder.microkernels.tile_width());
        let limbs = gemv::limbs_room(binder, Extent::new(rows, k));
        let packed_len = spec.padded_k(k.min(KC));
        let slack = usize::from(spec.rhs == DType::BF16) * PAIRED_ROWS;
        Self {
            config,
            per_tap,
            elements: k * spec.per_word(),
            k_blocks,
            buffer: binder.scratch(((k_blocks.longest() + slack) * width).max(limbs)),
            packed: spec.needs_packing().then(|| PackedOperands {
                lhs: binder.scratch(rows.next_multiple_of(spec.mr) * packed_len),
                rows: binder.scratch(rows),
                rhs: binder.scratch(spec.nr * packed_len),
            }),
        }
    }

    /// Like [`Self::new`], for one tap of so many elements.
    pub fn flat(binder: &mut Binder<'_>, config: GemmConfig, rows: usize, elements: usize) -> Self {
        let k = elements.div_ceil(config.spec.per_word());
        Self {
            elements,
            ..Self::new(binder, config, rows, (1, k))
        }
    }

    /// The driver for fewer elements. This one's must be one tap and one K block.
    #[must_use]
    pub fn shortened(&self, elements: usize) -> Self {
        assert!(elements <= self.elements && self.k_blocks.count() == 1);
        let k = elements.div_ceil(self.config.spec.per_word());
        Self {
            per_tap: k,
            elements,
            k_blocks: KBlocks::new(1, k, K_GRAIN, KC),
            ..*self
        }
    }

    /// The driver for another microkernel with the same layouts.
    #[must_use]
    pub fn with_config(&self, config: GemmConfig) -> Self {
        Self { config, ..*self }
    }

    pub fn config(&self) -> GemmConfig {
        self.config
    }

    /// Sets up the worker's thread for the microkernel, until the result is dropped. A thread
    /// may have one active driver at a time.
    pub fn activate<'a>(&'a self, worker: &'a Worker<'a>) -> ActiveDriver<'a> {
        let microkernel = worker.microkernels.gemms().get(self.config);
        microkernel.set_up_thread();
        ActiveDriver {
            driver: self,
            worker,
            microkernel,
        }
    }
}

/// A driver on a thread that is set up for its microkernel.
pub struct ActiveDriver<'a> {
    driver: &'a Driver,
    worker: &'a Worker<'a>,
    microkernel: &'a dyn GemmMicrokernel,
}

impl Drop for ActiveDriver<'_> {
    fn drop(&mut self) {
        self.microkernel.release_thread();
    }
}

impl ActiveDriver<'_> {
    /// Turns rows of `f32` into the microkernel's words, each where it starts.
    ///
    /// # Safety
    /// The matrix must have so many rows of the driver's depth, which no other thread uses.
    pub unsafe fn narrow_in_place(&self, floats: MatrixPtr, rows: usize) {
        if self.driver.config.spec.lhs != DType::BF16 {
            return;
        }
        let halves = MatrixPtr {
            start: floats.start.cast::<u16>(),
            stride: 2 * floats.stride,
        };
        let depth = self.driver.elements;
        // SAFETY: each row's words take no more room than its floats.
        unsafe {
            (self.worker.microkernels).narrow(
                DType::BF16,
                floats,
                halves,
                Extent::new(rows, depth),
            );
            if depth % 2 == 1 {
                (0..rows).for_each(|row| *halves.at(row, depth) = 0);
            }
        }
    }

    /// Computes a block.
    ///
    /// # Safety
    /// `taps` must have an address for each row and tap, with a tap's words after it. The RHS and
    /// the matrices of the post-ops must cover the extent, which must not be empty, or higher than
    /// the driver was made for.
    pub unsafe fn multiply(
        &self,
        taps: Indirection,
        rhs: &Rhs<'_>,
        extent: Extent,
        post_ops: &PostOps,
    ) {
        let Driver {
            config,
            per_tap,
            buffer,
            ..
        } = *self.driver;
        let (spec, is_flat) = (config.spec, taps.count == 1 && per_tap > 0);
        if is_flat
            && spec.lhs == DType::F32
            // SAFETY: the contract is the same, and the buffer holds the limbs.
            && unsafe {
                gemv::try_multiply(self.worker, (taps, per_tap), rhs, extent, post_ops, buffer)
            }
        {
            return;
        }
        let (width, n_step, is_direct) = match rhs {
            Rhs::Packed(PackedRhs {
                compression: Some(_),
                panels,
                ..
            }) => (panels.width, self.worker.microkernels.lanes(), false),
            Rhs::Packed(_) => (spec.nr, spec.n_step, true),
            Rhs::Unpacked { .. } => (spec.nr, spec.n_step, false),
        };
        // One tile uses each weight once. Memory is quickest when they are simply read in order.
        let is_streamed = is_direct && extent.rows <= spec.mr && !spec.needs_packing();
        let k_blocks = match is_streamed {
            true => KBlocks::new(taps.count, per_tap, K_GRAIN, usize::MAX),
            false => self.driver.k_blocks,
        };
        let last_width = (extent.columns % width).next_multiple_of(n_step);
        let padded = |column: usize| {
            if column + width <= extent.columns {
                width
            } else {
                last_width
            }
        };
        let count = k_blocks.count();
        for index in 0..count {
            let (k, is_last) = (k_blocks.range(index), index + 1 == count);
            // SAFETY: the K block and the rows are the caller's.
            let (taps, depth) =
                unsafe { self.lhs(taps, k_blocks.taps_and_words(index), extent.rows) };
            // The residual comes first, since the output may be in its place.
            let post_ops = PostOps {
                initial: if index == 0 {
                    post_ops.initial
                } else {
                    Some(post_ops.output)
                },
                residual: post_ops.residual.filter(|_| index == 0),
                clamp: post_ops.clamp.filter(|_| is_last),
                output: post_ops.output,
                bf16_residual: post_ops.bf16_residual.filter(|_| index == 0),
                bf16_output: post_ops.bf16_output.filter(|_| is_last),
            };
            for columns in pieces(0..extent.columns, width) {
                let prefetch = match rhs {
                    Rhs::Packed(packed) if !is_streamed => {
                        let following = match packed.next {
                            _ if columns.end < extent.columns => {
                                Some((packed.start, columns.end, k.clone()))
                            }
                            _ if !is_last => Some((packed.start, 0, k_blocks.range(index + 1))),
                            next => next.map(|next| (next, 0, k_blocks.range(0))),
                        };
                        following.map_or(Prefetch::NONE, |(first, column, k)| {
                            let words = packed.words_for(spec, k);
                            Prefetch {
                                start: first.wrapping_add(
                                    packed.panels.offset(0, column) + words.start * padded(column),
                                ),
                                len: words.len() * padded(column),
                            }
                        })
                    }
                    _ => Prefetch::NONE,
                };
                let block = Block::new(k.clone(), columns);
                // SAFETY: the panel's K block is a part of the caller's RHS, and the arguments a
                // part of the caller's block.
                unsafe {
                    let args = TileArgs {
                        extent: Extent::new(extent.rows, block.columns.len()),
                        taps,
                        depth,
                        weights: self.rhs(rhs, &block, padded(block.columns.start)),
                        prefetch,
                        post_ops: post_ops.from(0, block.columns.start),
                    };
                    match is_direct {
                        true => self.microkernel.run(&args),
                        false => self.run_row_major(&args, k.len()),
                    }
                }
            }
        }
    }

    /// Multiplies one tap by row-major `f32` weights that the caller has just made.
    ///
    /// # Safety
    /// The arguments must cover their extent, which must be no higher than the driver was made for.
    /// Their depth must be at most the driver's.
    pub unsafe fn multiply_panel(&self, args: &TileArgs) {
        assert!(self.driver.packed.is_none() || args.depth <= KC);
        // SAFETY: the contract is the same.
        unsafe {
            let (taps, depth) = self.lhs(args.taps, (0..1, 0..args.depth), args.extent.rows);
            self.run_row_major(
                &TileArgs {
                    taps,
                    depth,
                    ..*args
                },
                args.depth,
            );
        }
    }

    /// A K block of the LHS as the microkernel reads it, and its depth per tap.
    ///
    /// # Safety
    /// The K block must be no longer than the driver's, and `input` must have it for so many rows.
    #[inline]
    unsafe fn lhs(
        &self,
        input: Indirection,
        (taps, words): (Range<usize>, Range<usize>),
        rows: usize,
    ) -> (Indirection, usize) {
        let Some(packed) = self.driver.packed else {
            let block = Indirection {
                table: input.table.from(taps.start, 0),
                count: taps.len(),
                offset: input.offset + words.start,
            };
            return (block, words.len());
        };
        let (spec, panels, k) = (
            self.driver.config.spec,
            self.worker.scratch(packed.lhs),
            words.len(),
        );
        let group = spec.lhs.bytes_for(spec.lhs_interleave.unwrap_or(0));
        let start_of = |row: usize| {
            let panel = panels.wrapping_add((row - row % spec.mr) * spec.padded_k(k));
            panel.wrapping_byte_add(row % spec.mr * group)
        };
        // SAFETY: both slots were sized for the most rows and the longest K block.
        unsafe {
            (self.microkernel).pack_lhs(
                input,
                self.driver.per_tap,
                &Block::new(0..rows, words),
                panels,
            );
            let table = self.worker.scratch(packed.rows);
            (rows_at(table, (0..rows).map(start_of)), spec.padded_k(k))
        }
    }

    /// A K block of a panel, `width` wide with its padding. Weights that are packed for the
    /// microkernel stay where they lie, and any others are written to the buffer as rows of
    /// words.
    ///
    /// # Safety
    /// The block must be one K block by the columns of one panel of the RHS.
    #[inline]
    unsafe fn rhs(&self, rhs: &Rhs<'_>, block: &Block, width: usize) -> MatrixPtr {
        let Self { driver, worker, .. } = *self;
        let spec = driver.config.spec;
        if let Rhs::Packed(packed) = rhs
            && packed.compression.is_none()
        {
            let words = packed.words_for(spec, block.rows.clone());
            return packed
                .panel(block.columns.start, width)
                .from(words.start, 0);
        }
        let buffer = MatrixPtr::dense(worker.scratch(driver.buffer), width);
        // SAFETY: K blocks start on multiples of the grain, and the buffer holds one of a panel.
        unsafe {
            match spec.rhs {
                DType::BF16 => {
                    let rows = 2 * block.rows.start..driver.elements.min(2 * block.rows.end);
                    rhs.read_pairs(worker, &Block::new(rows, block.columns.clone()), buffer);
                }
                _ => rhs.read(worker, block, buffer),
            }
        }
        buffer
    }

    /// Runs the microkernel on `k` rows of words of any width, packing them if it needs
    /// that.
    ///
    /// # Safety
    /// As for [`GemmMicrokernel::run`], but for the layout and the width of the weights.
    #[inline]
    unsafe fn run_row_major(&self, args: &TileArgs, k: usize) {
        let Some(packed) = self.driver.packed else {
            // SAFETY: such a microkernel takes row-major panels.
            return unsafe { self.microkernel.run(args) };
        };
        let (spec, panel) = (self.driver.config.spec, self.worker.scratch(packed.rhs));
        for columns in pieces(0..args.extent.columns, spec.nr) {
            let part = TileArgs {
                extent: Extent::new(args.extent.rows, columns.len()),
                weights: MatrixPtr::dense(panel, columns.len().next_multiple_of(spec.n_step)),
                post_ops: args.post_ops.from(0, columns.start),
                ..*args
            };
            // SAFETY: the columns are the caller's, and the slot holds a K block of a panel.
            unsafe {
                let size = Extent::new(k, columns.len());
                (self.microkernel).pack_rhs(args.weights.from(0, columns.start), size, panel);
                self.microkernel.run(&part);
            }
        }
    }
}
