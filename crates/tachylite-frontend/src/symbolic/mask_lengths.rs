//! Following a sequence's length from its mask.
//!
//! Exporters count the ones of a mask to tell attention how much of its cache is in use. If the
//! plan is guarded on the mask having nothing else, that count is a size.

use tachylite_ir::{DType, Dim, Op, Reduction, Result, ScalarOp};

use crate::{Dependence, Value};

/// The most instructions that are followed.
const MAX_STEPS: usize = 16;

impl Value<'_> {
    /// The `i32` or `i64` that every element is, if that can be known without running the model.
    pub fn as_uniform_dim(self) -> Result<Option<Dim>> {
        self.uniform_dim(&mut { MAX_STEPS })
    }

    fn uniform_dim(self, steps_left: &mut usize) -> Result<Option<Dim>> {
        self.tracer.check()?;
        let Some((op, inputs)) = self.definition().filter(|_| *steps_left > 0) else {
            return Ok(None);
        };
        *steps_left -= 1;
        let is_size = matches!(self.dtype(), DType::I32 | DType::I64);
        let mut operand = |position: usize| inputs[position].uniform_dim(steps_left);
        Ok(match op {
            _ if self.dtype().is_float() => None,
            _ if self.dependence() < Dependence::Data && self.count() == 1 => Some(self.to_dim()?),
            Op::Parameter { .. } => {
                let is_ones = self
                    .tracer
                    .env
                    .borrow_mut()
                    .hinted()?
                    .input_is_all_ones(self.id)?;
                is_ones.then_some(Dim::ONE)
            }
            _ if !is_size => None,
            Op::Reshape(_) | Op::Broadcast(_) | Op::Elementwise(ScalarOp::Cast(_)) => operand(0)?,
            Op::Elementwise(ScalarOp::Add) => operand(0)?.zip(operand(1)?).map(|(x, y)| x + y),
            Op::Elementwise(ScalarOp::Sub) => operand(0)?.zip(operand(1)?).map(|(x, y)| x - y),
            Op::Reduce {
                reduction: Reduction::Sum,
                axes,
            } => {
                let terms: Dim = axes.iter().map(|&axis| inputs[0].dim(axis)).product();
                operand(0)?.map(|term| term * terms)
            }
            Op::Reduce {
                reduction: Reduction::Max,
                ..
            } if inputs[0].count() != 0 => operand(0)?,
            _ => None,
        })
    }
}
