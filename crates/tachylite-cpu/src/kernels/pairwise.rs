//! Cache-blocked loops for the contractions that no GEMM microkernel has: matmul and convolution of
//! `f64` or of wide integers, and the squared distances between two sets of rows.

use std::slice;

use tachylite_ir::{DType, Node, Result, ScalarOp, bail};

use super::algorithm::Algorithm;
use super::binder::Binder;
use super::contraction::{Contraction, Weights};
use super::elementwise::NARROW;
use super::expr::{BoundExpr, Epilogue};
use super::launch::{Grid, Launch};
use super::worker::{Slot, Worker};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::base::view::{Access, Grouping, View};
use crate::base::window::{Window, Windowed};
use crate::elements::{self, ComputeType};
use crate::microkernels::{PANEL_BYTES, PairwiseArgs, Term};

/// The most rows in a panel, which then fills half of a small L1.
const KC: usize = 96;

/// The most rows in a block, which share the packing of each panel, and the most panels.
const MC: usize = 192;
const PANELS: usize = 4;

struct Pairwise {
    term: Term,
    contraction: Contraction,
    weights: View,
    /// The type of the result.
    dtype: DType,
    /// The blocks of one item of the batch.
    grid: Grid,
    epilogue: Epilogue,
    buffer: Slot<()>,
    /// Room for a block's sums, in whole panels.
    sums: Slot<u8>,
    panel: Slot<u8>,
    /// The address of each row at one tap, and what a row reads there in place of padding.
    rows: Slot<*const ()>,
    zeros: Slot<u8>,
}

/// The type in which both operands are read and summed.
pub fn operand_type(binder: &Binder<'_>) -> DType {
    ComputeType::of(binder.anchor_dtype()).dtype()
}

pub fn bind(binder: &mut Binder<'_>, contraction: Contraction, term: Term) -> Result<()> {
    let Weights::Unpacked(weights) = &contraction.weights else {
        bail!(Internal, "pairwise loops cannot read packed weights");
    };
    binder.set_algorithm(Algorithm::Pairwise);
    let (window, items) = (&contraction.input.window, contraction.batch.len());
    let (dtype, size) = (binder.anchor_dtype(), weights.dtype.bytes_for(1));
    let (extent, width) = (
        Extent::new(window.rows(), contraction.columns),
        PANEL_BYTES / size,
    );
    let chunks = binder.chunks_for([items, extent.len(), window.taps(), contraction.depth, 2]);
    let most = Extent::new(MC, PANELS * width);
    let grid = Grid::new(extent, chunks.div_ceil(items), Extent::new(6, width), most);
    let (largest, rank) = (grid.largest(), binder.shape.len());
    let launch = Pairwise {
        term,
        weights: weights.clone(),
        dtype,
        grid,
        epilogue: Epilogue::new(binder, &Grouping::split(contraction.first_column, rank))?,
        buffer: binder.values(dtype, largest.len()),
        sums: binder.scratch(largest.rows * largest.columns.div_ceil(width) * PANEL_BYTES),
        panel: binder.scratch(KC * PANEL_BYTES),
        rows: binder.scratch(largest.rows),
        zeros: binder.scratch(KC * size),
        contraction,
    };
    binder.push(launch);
    Ok(())
}

/// A sum along one axis as a contraction, if its terms are the squared differences between each row
/// of one operand and each row of another.
pub fn as_distances(
    binder: &Binder<'_>,
    bound: &BoundExpr<'_>,
    axis: usize,
) -> Option<Contraction> {
    let (expr, dtype) = (bound.expr, binder.anchor_dtype());
    let Node::Apply(ScalarOp::Mul, factors) = &expr[expr.last()] else {
        return None;
    };
    let Node::Apply(ScalarOp::Sub, sides) = &expr[factors[0]] else {
        return None;
    };
    let load = |side: usize| {
        let access = bound.reads[sides[side].index()].as_ref();
        access.filter(|_| matches!(expr[sides[side]], Node::Load { .. }))
    };
    let (first, second) = (load(0)?, load(1)?);
    if factors[0] != factors[1] || !matches!(dtype, DType::F32 | DType::F64) {
        return None;
    }
    let kept = Vec::from_iter((0..first.axes.len()).filter(|&other| other != axis));
    // The first of the axes from which on, up to `end`, an operand only repeats.
    let repeats_from = |access: &Access, end: usize| {
        let moves = |&kept: &usize| access.join([kept]).stride() != Some(0);
        kept[..end].iter().rposition(moves).map_or(0, |at| at + 1)
    };
    let (left, right) = match repeats_from(first, kept.len()) < kept.len() {
        true => (first, second),
        false => (second, first),
    };
    let first_column = repeats_from(left, kept.len());
    let (batch, rows) = kept[..first_column].split_at(repeats_from(right, first_column));
    let weights = right.view(&Grouping {
        rows: [batch, &[axis]].concat(),
        columns: kept[first_column..].to_vec(),
    });
    let suits = left.axes[axis].is_dense() && weights.columns.len() >= NARROW && !rows.is_empty();
    suits.then(|| Contraction {
        input: Windowed {
            place: left.place,
            offset: left.offset,
            window: Window::over_rows(&left.join(rows.iter().copied())),
        },
        batch: left.join(batch.iter().copied()),
        grouped: false,
        depth: left.axes[axis].len(),
        columns: weights.columns.len(),
        weights: Weights::Unpacked(weights),
        first_column,
        config: None,
    })
}

impl Pairwise {
    /// Adds to a block's sums the terms of some elements of one tap.
    ///
    /// # Safety
    /// The block must be one of the grid's, and the elements at most [`KC`] of the depth.
    unsafe fn add_terms(
        &self,
        worker: &Worker<'_>,
        (item, block): (usize, &Block),
        (tap, steps): (usize, std::ops::Range<usize>),
        sums: MatrixPtr<()>,
    ) {
        let Self {
            contraction,
            weights,
            ..
        } = self;
        let (input, size) = (&contraction.input, weights.dtype.bytes_for(1));
        let first = input.offset + contraction.batch.offset(item) + steps.start as isize;
        let base = worker.base(input.place);
        // SAFETY: the slot has room for the rows of any block.
        let rows =
            unsafe { slice::from_raw_parts_mut(worker.scratch(self.rows), block.rows.len()) };
        for (address, row) in rows.iter_mut().zip(block.rows.clone()) {
            *address = match input.window.offset(row, tap) {
                Some(offset) => base
                    .wrapping_offset((first + offset) * size as isize)
                    .cast(),
                None => worker.scratch(self.zeros).cast(),
            };
        }
        let (width, depth) = (PANEL_BYTES / size, contraction.depth);
        for columns in pieces(block.columns.clone(), width) {
            let sums = sums.skip(0, columns.start - block.columns.start, size);
            let part = Block::new(steps.clone(), columns).shifted(tap * depth, 0);
            let part = contraction.locate(item, &part, input.window.taps() * depth);
            // A few rows do not pay for packing.
            let needs_no_copy = rows.len() < NARROW && part.columns.len() == width;
            // SAFETY: the part lies within the weights, and the slot holds a whole panel.
            unsafe {
                let in_place = worker.in_place(weights, &part).filter(|_| needs_no_copy);
                let panel = in_place.unwrap_or_else(|| {
                    let panel = MatrixPtr::dense(worker.scratch(self.panel).cast::<()>(), width);
                    if part.columns.len() < width {
                        (panel.start.cast::<u8>()).write_bytes(0, steps.len() * PANEL_BYTES);
                    }
                    let base = worker.base(weights.place);
                    elements::load(worker.microkernels, weights, base, &part, panel);
                    panel
                });
                worker.microkernels.pairwise(&PairwiseArgs {
                    term: self.term,
                    dtype: weights.dtype,
                    rows,
                    panel,
                    panel_extent: part.extent(),
                    sums,
                });
            }
        }
    }
}

impl Launch for Pairwise {
    fn chunks(&self) -> usize {
        self.contraction.batch.len() * self.grid.len()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (item, block) = (
            chunk / self.grid.len(),
            self.grid.block(chunk % self.grid.len()),
        );
        let (window, dtype) = (&self.contraction.input.window, self.weights.dtype);
        let size = dtype.bytes_for(1);
        let stride = block.columns.len().next_multiple_of(PANEL_BYTES / size);
        let sums = MatrixPtr::dense(worker.scratch(self.sums), stride);
        let result = self.contraction.locate(item, &block, window.rows());
        let output = self.epilogue.output(worker, &result, self.buffer);
        // SAFETY: the block is this chunk's, and the slots were sized for the largest.
        unsafe {
            sums.start.write_bytes(0, block.rows.len() * stride * size);
            worker.scratch(self.zeros).write_bytes(0, KC * size);
            for tap in 0..window.taps() {
                for steps in pieces(0..self.contraction.depth, KC) {
                    self.add_terms(worker, (item, &block), (tap, steps), sums.cast());
                }
            }
            let (cast, sums) = ((ScalarOp::Cast(self.dtype), dtype), [sums.cast(); 3]);
            elements::apply(worker.microkernels, cast, sums, output, block.extent());
            self.epilogue.complete(worker, &result, output);
        }
    }
}
