//! Operands in memory: read in place where their type and layout suit the kernel, and else staged
//! in a temporary by a launch of its own.

use std::borrow::Cow;

use tachylite_ir::{DType, Expr, Result, ScalarOp};

use super::binder::Binder;
use super::elementwise;
use crate::base::view::Access;
use crate::elements::ComputeType;

impl<'a> Binder<'a> {
    /// An operand in memory: where it lies if that `suits` the anchor, and else in a contiguous
    /// buffer of its compute type that an extra launch writes. Call this before taking scratch
    /// memory.
    pub fn operand(&mut self, position: usize, suits: impl Fn(&Access) -> bool) -> Result<Access> {
        let operand = &self.fused.operands[position];
        if let Some((input, layout)) = operand.expr.as_load() {
            let access = self.load(input, layout)?;
            if suits(&access) {
                return Ok(access);
            }
        }
        self.stage(position, ComputeType::of(operand.dtype()).dtype())
    }

    /// An operand cast to a type, in a contiguous buffer that an extra launch writes.
    pub fn stage(&mut self, position: usize, dtype: DType) -> Result<Access> {
        self.operand_as(position, dtype, |_| false)
    }

    /// Like [`Self::operand`], for an anchor that reads only one type.
    pub fn operand_as(
        &mut self,
        position: usize,
        dtype: DType,
        suits: impl Fn(&Access) -> bool,
    ) -> Result<Access> {
        let order = Vec::from_iter(0..self.fused.operands[position].shape.len());
        self.operand_in_order(position, dtype, &order, suits)
    }

    /// Like [`Self::operand_as`], but a copy has its axes in the given order, outermost first.
    pub fn operand_in_order(
        &mut self,
        position: usize,
        dtype: DType,
        order: &[usize],
        suits: impl Fn(&Access) -> bool,
    ) -> Result<Access> {
        if let Some((input, layout)) = self.fused.operands[position].expr.as_load() {
            let access = self.load(input, layout)?;
            if access.dtype == dtype && suits(&access) {
                return Ok(access);
            }
        }
        let shape = self.operand_shape(position)?;
        let mut staged = self.temporary(
            dtype,
            &Vec::from_iter(order.iter().map(|&axis| shape[axis])),
        );
        for (&axis, stored) in order.iter().zip(staged.axes.clone()) {
            staged.axes[axis] = stored;
        }
        self.write_operand(position, staged.clone())?;
        Ok(staged)
    }

    /// An operand's expression, made fit to be stored as `dtype`.
    pub fn operand_expr(&self, position: usize, dtype: DType) -> Result<Cow<'a, Expr>> {
        let operand = &self.fused.operands[position];
        let mut expr = Cow::Borrowed(&operand.expr);
        // Within one compute type, the store does the conversion.
        if ComputeType::of(dtype) != ComputeType::of(operand.dtype()) {
            expr.to_mut()
                .apply(ScalarOp::Cast(dtype), &[operand.expr.last()])?;
        }
        Ok(expr)
    }

    /// Adds a launch that stores an operand, cast to the destination's type.
    pub fn write_operand(&mut self, position: usize, destination: Access) -> Result<()> {
        let expr = self.operand_expr(position, destination.dtype)?;
        let shape = self.operand_shape(position)?;
        elementwise::write(self, &expr, &shape, destination)
    }

    /// Like [`Self::operand`], for an anchor that reads only compute types.
    pub fn native_operand(
        &mut self,
        position: usize,
        suits: impl Fn(&Access) -> bool,
    ) -> Result<Access> {
        self.operand(position, |access| {
            ComputeType::is_native(access.dtype) && suits(access)
        })
    }
}
