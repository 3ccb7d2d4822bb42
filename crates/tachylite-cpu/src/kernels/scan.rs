//! Prefix scans along the last axis.
//!
//! The lines to scan are the rows of a matrix, or its columns if those are what lies side by side in
//! memory. Then a vector takes one step along many lines.

use tachylite_ir::{DType, Reduction, Result};

use super::binder::Binder;
use super::elementwise::{ELEMENT_COST, NARROW};
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::rowwise::adjacent_lines;
use super::worker::{Slot, Worker};
use crate::base::matrix::Block;
use crate::base::partition::{Split, pieces};
use crate::base::view::Grouping;
use crate::elements::ScanBlock;
use crate::simd::MAX_LANES;

/// The most elements in a block.
const BUFFERED: usize = 2 * BLOCK;

struct Scan {
    reduction: Reduction,
    dtype: DType,
    prologue: Interpreter,
    epilogue: Epilogue,
    /// Whether the lines are the columns.
    downwards: bool,
    lines: Split,
    len: usize,
    /// The lines in progress at a time, and room for their running values.
    group: usize,
    running: Slot<u64>,
    buffers: (Slot<()>, Slot<()>),
}

pub fn bind(binder: &mut Binder<'_>, reduction: Reduction) -> Result<()> {
    let (operand, last) = (&binder.fused.operands[0], binder.shape.len() - 1);
    let (lines, len) = (binder.shape[..last].iter().product(), binder.shape[last]);
    let bound = BoundExpr::new(binder, &operand.expr)?;
    let mut grouping = Grouping::by_last_axis(last + 1);
    let downwards = adjacent_lines(&bound, &grouping) >= NARROW;
    let (mut group, mut grain) = ((BUFFERED / len).max(1), 1);
    if downwards {
        (grouping, group, grain) = (grouping.transposed(), BLOCK, MAX_LANES);
    }
    let dtype = operand.dtype();
    let launch = Scan {
        reduction,
        dtype,
        prologue: Interpreter::prologue(binder, &bound, &grouping),
        epilogue: Epilogue::new(binder, &grouping)?,
        downwards,
        lines: Split::into_parts(
            lines,
            grain,
            binder.chunks_for([lines, len, 2 * ELEMENT_COST]),
        ),
        len,
        group,
        running: binder.scratch(group),
        buffers: (
            binder.values(dtype, BUFFERED),
            binder.values(dtype, BUFFERED),
        ),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for Scan {
    fn chunks(&self) -> usize {
        self.lines.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        for lines in pieces(self.lines.part(chunk), self.group) {
            for steps in pieces(0..self.len, BUFFERED / lines.len()) {
                let is_first = steps.start == 0;
                let block = match self.downwards {
                    true => Block::new(steps, lines.clone()),
                    false => Block::new(lines.clone(), steps),
                };
                // SAFETY: the lines are this chunk's, and the buffers hold the block. An operand
                // never shares its memory with the result.
                unsafe {
                    let scan = ScanBlock {
                        reduction: self.reduction,
                        downwards: self.downwards,
                        is_first,
                        running: worker.scratch(self.running),
                        input: self.prologue.evaluate(worker, &block, self.buffers.0),
                        output: self.epilogue.output(worker, &block, self.buffers.1),
                        extent: block.extent(),
                    };
                    scan.run(worker.microkernels, self.dtype);
                    self.epilogue.complete(worker, &block, scan.output);
                }
            }
        }
    }
}
