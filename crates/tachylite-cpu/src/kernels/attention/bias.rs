//! A mask, a bias or sinks: an operand with a row for each query, evaluated a block at a time.

use tachylite_ir::Result;

use crate::base::matrix::{Block, MatrixPtr};
use crate::base::view::Grouping;
use crate::kernels::binder::Binder;
use crate::kernels::expr::{BoundExpr, Interpreter};
use crate::kernels::worker::{Slot, Worker};

/// The operand, and room for a block of it.
pub struct Bias(Interpreter, Slot<()>);

impl Bias {
    /// The operand at a position, if there is one, for blocks of up to `capacity` elements.
    pub fn new(
        binder: &mut Binder<'_>,
        position: Option<usize>,
        capacity: usize,
    ) -> Result<Option<Self>> {
        let Some(operand) = position.and_then(|position| binder.fused.operands.get(position))
        else {
            return Ok(None);
        };
        let (bound, by_rows) = (
            BoundExpr::new(binder, &operand.expr)?,
            Grouping::by_last_axis(binder.shape.len()),
        );
        Ok(Some(Self(
            Interpreter::prologue(binder, &bound, &by_rows),
            binder.values(operand.dtype(), capacity),
        )))
    }

    /// # Safety
    /// The block must lie within the operand, and be no larger than the capacity.
    pub unsafe fn evaluate(&self, worker: &Worker<'_>, block: &Block) -> MatrixPtr {
        // SAFETY: the contract is the same.
        unsafe { self.0.evaluate(worker, block, self.1) }.cast()
    }
}
