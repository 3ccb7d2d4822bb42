//! The limit on sharing.
//!
//! Whatever walks a module or a recipe takes a shared part once for each use. So a few lines that use
//! each of 48 levels twice would stand for 2⁴⁸ instructions. Sharing comes in where modules and constants
//! have names: in text, and in a program's builder. Both count every use after the first here.

use crate::{Constant, Contents, Instruction, Module, Op, Result, ensure};

/// A thousand uses of a layer of 250 instructions.
const MAX_REPEATED: usize = 1 << 18;

/// So many inputs, outputs or parts of dims count as one more instruction.
const PARTS_PER_INSTRUCTION: usize = 32;

/// A count of the instructions that a program repeats.
#[derive(Clone, Copy, Debug, Default)]
pub struct Repeats(usize);

impl Repeats {
    /// Counts a further use of a module. Fails if that passes the limit.
    pub fn add_module(&mut self, module: &Module) -> Result<()> {
        self.add(module.outputs().len())?;
        (module.iter()).try_for_each(|(_, instruction)| self.add_instruction(instruction))
    }

    /// The same for a constant.
    pub(crate) fn add_constant(&mut self, constant: &Constant) -> Result<()> {
        let Contents::Recipe { inputs, .. } = constant.contents() else {
            return Ok(());
        };
        self.add(inputs.len() + constant.shape().len())?;
        inputs.iter().try_for_each(|input| self.add_constant(input))
    }

    fn add_instruction(&mut self, Instruction { op, inputs, ty, .. }: &Instruction) -> Result<()> {
        let dims = ty.tensors().iter().flat_map(|ty| ty.shape.iter());
        self.add(inputs.len() + dims.map(|dim| dim.parts()).sum::<usize>())?;
        if let Op::Literal(constant) = op {
            self.add_constant(constant)?;
        }
        (op.modules().into_iter()).try_for_each(|module| self.add_module(module))
    }

    fn add(&mut self, parts: usize) -> Result<()> {
        self.0 += 1 + parts / PARTS_PER_INSTRUCTION;
        ensure!(
            self.0 <= MAX_REPEATED,
            Unsupported,
            "modules and constants that are used more than once repeat over {MAX_REPEATED} instructions"
        );
        Ok(())
    }
}
