//! The verifier.
//!
//! [`Module::add`] checks each instruction once. A later substitution of dims can still break it,
//! and a pass can change what a module means to its callers, so tests check again after every pass.

use std::collections::BTreeSet;

use crate::{Instruction, Module, Result, ValueId, ensure};

/// Checks that every instruction, in nested modules too, uses only earlier values and has the type
/// that its operator gives, and that parameters have distinct names.
pub fn verify(module: &Module) -> Result<()> {
    for (value, instruction) in module.iter() {
        verify_instruction(module, value, instruction).map_err(|error| {
            let (module, op) = (module.name(), instruction.op.name());
            error.context(format_args!("module {module:?}: {value} = {op}"))
        })?;
    }
    let mut names = BTreeSet::new();
    for (name, _) in module.parameter_types() {
        ensure!(
            names.insert(name),
            InvalidModel,
            "module {:?} has two parameters named {name:?}",
            module.name()
        );
    }
    Ok(())
}

fn verify_instruction(module: &Module, value: ValueId, instruction: &Instruction) -> Result<()> {
    let Instruction { op, inputs, ty, .. } = instruction;
    ensure!(
        inputs.iter().all(|&input| input < value),
        InvalidModel,
        "uses a later value"
    );
    let inferred = module.result_type(op, inputs)?;
    ensure!(
        inferred == *ty,
        InvalidModel,
        "has the type {ty}, but gives {inferred}"
    );
    op.modules().into_iter().try_for_each(|body| verify(body))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Dim, Op, Shape, Symbol, TensorType};

    #[test]
    fn the_offending_instruction_is_named() {
        let size = Dim::from(Symbol(0));
        let mut module = Module::new("main");
        let ty = TensorType::new(DType::F32, [&size * 2]);
        let input = module.parameter("x", ty).unwrap();
        let pairs = Op::Reshape(Shape::new([size, 2.into()]));
        module.add(pairs, &[input]).unwrap();
        verify(&module).unwrap();

        let error = verify(&module.map_dims(&|dim| dim + 1)).unwrap_err();
        assert_eq!(
            error.to_string(),
            "module \"main\": %1 = reshape: cannot reshape f32[2*s0 + 1] to [s0 + 1, 3]"
        );
    }
}
