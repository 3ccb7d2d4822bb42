//! A limit on the size of a module with every use of its shared parts expanded: the defence against a
//! "billion laughs" input.
//!
//! Whatever walks a module or a lazy constant visits a shared part once for each use. So a few
//! lines that use each of 48 levels twice would stand for 2⁴⁸ instructions. Sharing comes in where
//! modules and constants have names: in text, and in a `Program`. Both count every use after the
//! first here.
//!
//! Only uses inside other uses can multiply in that way, so those have the tight limit. A module that
//! lists its calls one by one is as long as it looks, and is held only to what a machine can compile.

use crate::{Constant, Contents, Instruction, Module, Op, Result, ensure};

/// Five hundred uses of a block that uses a layer five hundred times.
const MAX_NESTED_USES: usize = 1 << 18;

/// Compiling so many takes tens of gigabytes.
const MAX_INSTRUCTIONS: usize = 1 << 25;

/// So many inputs, outputs or parts of dims count as one more instruction.
const PARTS_PER_INSTRUCTION: usize = 32;

/// What the second and later uses of modules and lazy constants add.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpandedSize {
    instructions: usize,
    /// The uses of modules and lazy constants among those.
    nested_uses: usize,
}

impl ExpandedSize {
    /// Counts a further use of a module. Fails if that passes a limit.
    pub fn add_module(&mut self, module: &Module) -> Result<()> {
        self.add(module.outputs().len())?;
        (module.iter()).try_for_each(|(_, instruction)| self.add_instruction(instruction))
    }

    /// The same for a constant.
    pub(crate) fn add_constant(&mut self, constant: &Constant) -> Result<()> {
        if let Contents::Stored(_) = constant.contents() {
            return Ok(());
        }
        let inputs = constant.contents().parts();
        self.add_nested_use()?;
        self.add(inputs.len() + constant.shape().len())?;
        inputs.iter().try_for_each(|input| self.add_constant(input))
    }

    fn add_instruction(&mut self, Instruction { op, inputs, ty, .. }: &Instruction) -> Result<()> {
        let dims = ty.tensors().iter().flat_map(|ty| ty.shape.iter());
        self.add(inputs.len() + dims.map(|dim| dim.parts()).sum::<usize>())?;
        if let Op::Literal(constant) = op {
            self.add_constant(constant)?;
        }
        op.modules().into_iter().try_for_each(|module| {
            self.add_nested_use()?;
            self.add_module(module)
        })
    }

    fn add_nested_use(&mut self) -> Result<()> {
        self.nested_uses += 1;
        ensure!(
            self.nested_uses <= MAX_NESTED_USES,
            Unsupported,
            "modules and constants that are used more than once use others over {MAX_NESTED_USES} times"
        );
        Ok(())
    }

    fn add(&mut self, parts: usize) -> Result<()> {
        self.instructions += 1 + parts / PARTS_PER_INSTRUCTION;
        ensure!(
            self.instructions <= MAX_INSTRUCTIONS,
            Unsupported,
            "modules and constants that are used more than once repeat over {MAX_INSTRUCTIONS} instructions"
        );
        Ok(())
    }
}
