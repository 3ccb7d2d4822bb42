//! Naive pooling, a row at a time, for the types that have no microkernel: `f64` and integers.

use tachylite_ir::{DType, Reduction, Result};

use super::algorithm::Algorithm;
use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::Epilogue;
use super::launch::Launch;
use super::worker::{Slot, Worker};
use crate::base::matrix::{Block, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::Grouping;
use crate::base::window::Windowed;
use crate::elements::{self, ComputeType};

struct Pool {
    input: Windowed,
    reduction: Reduction,
    dtype: DType,
    rows: Split,
    columns: usize,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

/// The columns of the grouping are the channels.
pub fn pool(
    binder: &mut Binder<'_>,
    input: Windowed,
    grouping: &Grouping,
    reduction: Reduction,
) -> Result<()> {
    binder.set_algorithm(Algorithm::Naive);
    let len = |axes: &[usize]| axes.iter().map(|&axis| binder.shape[axis]).product();
    let (rows, columns, dtype) = (
        len(&grouping.rows),
        len(&grouping.columns),
        binder.anchor_dtype(),
    );
    let chunks = binder.chunks_for([rows, columns, input.window.taps(), ELEMENT_COST]);
    let launch = Pool {
        input,
        reduction,
        dtype,
        rows: Split::into_parts(rows, 1, chunks),
        columns,
        epilogue: Epilogue::new(binder, grouping)?,
        buffer: binder.values(dtype, columns),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for Pool {
    fn chunks(&self) -> usize {
        self.rows.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (input, op) = (&self.input, (self.reduction.combiner(), self.dtype));
        let size = ComputeType::of(self.dtype).size() as isize;
        for row in self.rows.part(chunk) {
            let block = Block::new(row..row + 1, 0..self.columns);
            let output = self.epilogue.output(worker, &block, self.buffer);
            let offsets = (0..input.window.taps()).filter_map(|tap| input.window.offset(row, tap));
            // SAFETY: the row is this chunk's. The output holds it, and so does the input at each tap.
            unsafe {
                elements::fill(self.reduction.identity(self.dtype), output, block.extent());
                for offset in offsets {
                    let values = worker.element::<u8>(input.place, (input.offset + offset) * size);
                    let values = MatrixPtr::dense(values, 0).cast();
                    let operands = [output, values, values];
                    elements::apply(worker.microkernels, op, operands, output, block.extent());
                }
                self.epilogue.complete(worker, &block, output);
            }
        }
    }
}
