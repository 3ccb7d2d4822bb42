//! Attention's additive mask, evaluated a block of scores at a time.

use tachylite_ir::Result;

use crate::base::matrix::{Block, MatrixPtr};
use crate::base::view::Grouping;
use crate::kernels::binder::Binder;
use crate::kernels::expr::{BoundExpr, Interpreter};
use crate::kernels::worker::{Slot, Worker};

/// What is added to the scores, and room for a block of it.
pub struct Mask(Interpreter, Slot<()>);

impl Mask {
    /// The kernel's mask, if it has one, for blocks of up to `capacity` scores.
    pub fn new(binder: &mut Binder<'_>, capacity: usize) -> Result<Option<Self>> {
        let Some(mask) = binder.fused.operands.get(3) else {
            return Ok(None);
        };
        let (bound, by_rows) = (
            BoundExpr::new(binder, &mask.expr)?,
            Grouping::by_last_axis(binder.shape.len()),
        );
        Ok(Some(Self(
            Interpreter::prologue(binder, &bound, &by_rows),
            binder.values(mask.dtype(), capacity),
        )))
    }

    /// # Safety
    /// The block must lie within the scores, and be no larger than the capacity.
    pub unsafe fn evaluate(&self, worker: &Worker<'_>, block: &Block) -> MatrixPtr {
        // SAFETY: the contract is the same.
        unsafe { self.0.evaluate(worker, block, self.1) }.cast()
    }
}
