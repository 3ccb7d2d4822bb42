//! Softmax and normalisation: prologue, function and epilogue over a few rows at a time.

use tachylite_ir::{Norm, Result};

use super::Phase;
use super::elementwise::ELEMENT_COST;
use crate::axis::{Split, pieces};
use crate::bind::{Binder, Slot};
use crate::eval::{BLOCK, Epilogue, Formula, Program};
use crate::frame::Worker;
use crate::routines::Softmax;
use crate::strip::Block;
use crate::view::Grouping;

#[derive(Clone, Copy)]
pub enum Function {
    Softmax,
    /// With its epsilon.
    Normalize(Norm, f32),
}

struct Rows {
    function: Function,
    prologue: Program,
    epilogue: Epilogue,
    rows: Split,
    columns: usize,
    /// The rows taken at a time, and room for them.
    group: usize,
    spare: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, function: Function) -> Result<()> {
    let grouping = Grouping::by_last_axis(binder.shape.len());
    let (count, columns) = (
        binder.shape.iter().product::<usize>(),
        binder.shape[grouping.rows.len()],
    );
    let formula = Formula::new(binder, &binder.fused.operands[0].expr)?;
    let group = (2 * BLOCK).div_ceil(columns);
    let phase = Rows {
        function,
        prologue: Program::prologue(binder, &formula, &grouping),
        epilogue: Epilogue::new(binder, &grouping)?,
        rows: Split::into_parts(
            count / columns,
            1,
            binder.chunks_for(count.saturating_mul(2 * ELEMENT_COST)),
        ),
        columns,
        group,
        spare: binder.lanes(group * columns),
    };
    binder.push(phase);
    Ok(())
}

impl Phase for Rows {
    fn chunks(&self) -> usize {
        self.rows.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        for rows in pieces(self.rows.part(chunk), self.group) {
            let block = Block::new(rows, 0..self.columns);
            // SAFETY: the rows are this chunk's, the spare holds them, and both routines may work
            // in place. Doubles never get here, so the lanes are `f32`.
            unsafe {
                let input = self.prologue.evaluate(worker, &block, self.spare).cast();
                let output = self.epilogue.output(worker, &block, self.spare);
                match self.function {
                    Function::Softmax => worker.routines.softmax(
                        Softmax::PLAIN,
                        None,
                        input,
                        output.cast(),
                        block.extent(),
                    ),
                    Function::Normalize(norm, epsilon) => {
                        worker.routines.normalize(
                            norm,
                            epsilon,
                            input,
                            output.cast(),
                            block.extent(),
                        );
                    }
                }
                self.epilogue.complete(worker, &block, output);
            }
        }
    }
}
