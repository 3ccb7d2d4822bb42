//! Targets that exist only as their limits.

use tachylite_ir::{Fused, Layout, Module, Op, Operand, TensorType};
use tachylite_passes::Limits;

/// A target that has or lacks each ability throughout.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub composites: bool,
    pub views: bool,
    pub prologues: bool,
    pub epilogues: bool,
    pub stores: bool,
    pub buffers: usize,
}

impl Abilities {
    /// The least that a target may offer.
    pub const NONE: Self = Self {
        composites: false,
        views: false,
        prologues: false,
        epilogues: false,
        stores: false,
        buffers: 8,
    };

    pub fn random(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut likely = || random.f64() < 0.75;
        Self {
            composites: likely(),
            views: likely(),
            prologues: likely(),
            epilogues: likely(),
            stores: likely(),
            buffers: if likely() { 32 } else { 8 },
        }
    }

    /// Fails if a lowered module asks for more than the target offers.
    pub fn check(&self, module: &Module) -> Result<(), String> {
        for (value, instruction) in module.iter() {
            let is_possible = match &instruction.op {
                Op::Fused(kernel) => {
                    instruction.inputs.len() + kernel.stores.len() <= self.buffers
                        && self.can_build(kernel)
                }
                Op::Parameter { .. } | Op::Literal(_) | Op::GetTupleElem { .. } | Op::Assemble => {
                    true
                }
                _ => false,
            };
            if !is_possible {
                return Err(format!("{value} is beyond {self:?} in {module}"));
            }
        }
        Ok(())
    }

    fn can_build(&self, kernel: &Fused) -> bool {
        let Some(anchor) = &kernel.anchor else {
            return true;
        };
        let is_plain = |operand: &Operand| {
            (operand.expr.as_load()).is_some_and(|(_, layout)| layout.is_contiguous())
        };
        let is_composite = matches!(
            anchor,
            Op::ArgReduce(_)
                | Op::Softmax
                | Op::LogSoftmax
                | Op::Normalize { .. }
                | Op::Attention(_)
        );
        (self.composites || !is_composite)
            && (kernel.operands.iter())
                .all(|operand| is_plain(operand) || self.fuses_prologue(anchor, 0, operand))
            && (self.epilogues || (kernel.epilogue.len(), kernel.stores.len()) == (1, 1))
            && ((self.epilogues && self.stores)
                || (kernel.stores.iter()).all(|store| store.layout.is_contiguous()))
    }
}

impl Limits for Abilities {
    fn has_composite(&self, _: &Op, _: &[&TensorType]) -> bool {
        self.composites
    }

    fn fuses_prologue(&self, _: &Op, _: usize, operand: &Operand) -> bool {
        self.views && (self.prologues || operand.expr.as_load().is_some())
    }

    fn fuses_epilogue(&self, _: &Op) -> bool {
        self.epilogues
    }

    fn fuses_store(&self, _: &Op, _: &Layout) -> bool {
        self.stores
    }

    fn max_buffers(&self) -> usize {
        self.buffers
    }
}
