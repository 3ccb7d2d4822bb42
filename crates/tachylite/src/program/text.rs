//! Programs from the IR's text form, for the project's own tests.

use std::str::FromStr;

use tachylite_ir::{Dim, Error, Module, Op, Result, ensure, verify};

use super::Program;
use super::module_builder::{self, ModuleBuilder};
use crate::Extent;

/// Each symbol of a text gets an entry in a table.
const MAX_SYMBOLS: u32 = 1 << 16;

/// Reads the IR's text form, which may change in any release. Its symbols are named `s0`, `s1`, ...
impl FromStr for Program {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let module: Module = text.parse()?;
        let is_kernel = |instruction: &&tachylite_ir::Instruction| {
            matches!(instruction.op, Op::Fused(_) | Op::Assemble)
        };
        ensure!(
            !module_builder::all_instructions(&module)
                .iter()
                .any(is_kernel),
            Unsupported,
            "a program cannot hold fused kernels"
        );
        verify(&module)?;
        for (name, ty) in module.parameter_types() {
            let is_plain = |dim: &Dim| dim.as_constant().is_some() || dim.as_symbol().is_some();
            ensure!(
                ty.shape.iter().all(is_plain),
                Unsupported,
                "each axis of the parameter {name:?} must be a number or a symbol, but it is {ty}"
            );
        }
        let count = (module.symbols().last()).map_or(0, |last| last.0.saturating_add(1));
        ensure!(
            count <= MAX_SYMBOLS,
            Unsupported,
            "the text has too many symbols"
        );

        let mut program = Self::new();
        program.call_log = None;
        for number in 0..count {
            program.dim(&Extent::Named(format!("s{number}")));
        }
        let outputs = module.outputs().to_vec();
        program.modules[0] = ModuleBuilder::from(module);
        program.modules[0].set_results(outputs)?;
        Ok(program)
    }
}
