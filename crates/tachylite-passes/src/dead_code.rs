//! Dead code elimination (DCE).

use std::sync::Arc;

use tachylite_ir::{Module, Op, Result, ValueId};

/// Drops the instructions that no output depends on, in nested modules too. Parameters stay, since
/// arguments bind by position, and so does [`Op::Compress`], whose symbol others may use.
pub fn eliminate_dead_code(module: &Module) -> Result<Module> {
    let mut is_live = vec![false; module.len()];
    for root in module.outputs().iter().chain(module.parameters()) {
        is_live[root.index()] = true;
    }
    for (value, instruction) in module.iter().rev() {
        is_live[value.index()] |= matches!(instruction.op, Op::Compress { .. });
        if is_live[value.index()] {
            for input in &instruction.inputs {
                is_live[input.index()] = true;
            }
        }
    }

    let mut result = Module::new(module.name());
    let mut copies: Vec<Option<ValueId>> = vec![None; module.len()];
    let copies_of = |values: &[ValueId], copies: &[Option<ValueId>]| -> Vec<ValueId> {
        let copy = |value: &ValueId| copies[value.index()];
        values.iter().filter_map(copy).collect()
    };
    for (value, instruction) in module.iter().filter(|(value, _)| is_live[value.index()]) {
        let mut op = instruction.op.clone();
        for nested in op.modules_mut() {
            *nested = Arc::new(eliminate_dead_code(nested)?);
        }
        let inputs = copies_of(&instruction.inputs, &copies);
        copies[value.index()] = Some(result.add_from(instruction.origin.clone(), op, &inputs)?);
    }
    result.set_outputs(&copies_of(module.outputs(), &copies))?;
    Ok(result)
}
