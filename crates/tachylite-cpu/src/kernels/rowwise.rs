//! Softmax and norms: prologue, operator and epilogue over a few whole lines at a time.
//!
//! A line is the last axis. Lines are the rows of a matrix, or its columns if they are short or lie
//! side by side in memory, so that each lane of a vector has a line of its own.

use tachylite_ir::Result;

use super::binder::Binder;
use super::elementwise::{ELEMENT_COST, NARROW};
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::worker::{Slot, Worker};
use crate::base::matrix::Block;
use crate::base::partition::{Split, pieces};
use crate::base::view::Grouping;
use crate::microkernels::{LineOp, Softmax};
use crate::simd::MAX_LANES;

/// Lines shorter than this are quicker to transpose than to sum across the lanes of a vector.
pub const SHORT: usize = 32;

/// The longest lines that may be columns, each of which is summed in a single chain.
const MAX_COLUMN: usize = 256;

struct Lines {
    function: LineOp,
    prologue: Interpreter,
    epilogue: Epilogue,
    /// Whether the lines are the columns.
    downwards: bool,
    lines: Split,
    len: usize,
    /// The lines taken at a time, and room for them.
    group: usize,
    buffer: Slot<()>,
}

/// How many rows of an expression's matrix lie side by side in memory, if any load is transposed.
pub fn adjacent_lines(bound: &BoundExpr<'_>, grouping: &Grouping) -> usize {
    let views = bound.accesses().map(|access| access.view(grouping));
    let runs = views
        .filter(|view| view.is_transposed())
        .map(|view| view.rows.run_len());
    runs.max().unwrap_or(1)
}

/// Enough rows for a few blocks. Those that lie side by side are read a cache line at a time.
pub fn rows_at_a_time(len: usize, adjacent: usize) -> usize {
    (2 * BLOCK).div_ceil(len).max(adjacent.min(MAX_LANES))
}

pub fn bind(binder: &mut Binder<'_>, function: LineOp) -> Result<()> {
    let (operand, last) = (&binder.fused.operands[0], binder.shape.len() - 1);
    let (lines, len) = (binder.shape[..last].iter().product(), binder.shape[last]);
    let bound = BoundExpr::new(binder, &operand.expr)?;
    let mut grouping = Grouping::by_last_axis(last + 1);
    let adjacent = adjacent_lines(&bound, &grouping);
    let downwards = (len < SHORT && lines >= NARROW) || (len <= MAX_COLUMN && adjacent >= NARROW);
    let (mut group, mut grain) = (rows_at_a_time(len, adjacent), 1);
    if downwards {
        group = group.next_multiple_of(2 * MAX_LANES);
        (grouping, grain) = (grouping.transposed(), MAX_LANES);
    }
    let launch = Lines {
        function,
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
        buffer: binder.values(operand.dtype(), group * len),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for Lines {
    fn chunks(&self) -> usize {
        self.lines.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let microkernels = worker.microkernels;
        for lines in pieces(self.lines.part(chunk), self.group) {
            let block = match self.downwards {
                true => Block::new(0..self.len, lines),
                false => Block::new(lines, 0..self.len),
            };
            // SAFETY: the lines are this chunk's, and the buffer holds them. Softmax and norms of
            // doubles are decomposed, so their values are `f32`.
            unsafe {
                let input = self.prologue.evaluate(worker, &block, self.buffer).cast();
                let output = self.epilogue.output(worker, &block, self.buffer).cast();
                let extent = block.extent();
                match self.function {
                    function if self.downwards => {
                        microkernels.columnwise(function, input, output, extent)
                    }
                    LineOp::Softmax => {
                        microkernels.softmax(Softmax::PLAIN, None, input, output, extent)
                    }
                    LineOp::LogSoftmax => microkernels.log_softmax(input, output, extent),
                    LineOp::Normalize(norm, epsilon) => {
                        microkernels.normalize(norm, epsilon, input, output, extent);
                    }
                }
                self.epilogue.complete(worker, &block, output.cast());
            }
        }
    }
}
