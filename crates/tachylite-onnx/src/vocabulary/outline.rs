//! Copying the part of a module that some values need into a module of its own.

use std::collections::{BTreeSet, HashMap};

use tachylite_ir::{Module, Result, ValueId};

/// What `outputs` are computed from, in order, looking no further back than `is_boundary` values.
fn needed(
    module: &Module,
    outputs: &[ValueId],
    is_boundary: impl Fn(ValueId) -> bool,
) -> BTreeSet<ValueId> {
    let (mut needed, mut unvisited) = (BTreeSet::new(), outputs.to_vec());
    while let Some(value) = unvisited.pop() {
        if needed.insert(value) && !is_boundary(value) {
            unvisited.extend(&module[value].inputs);
        }
    }
    needed
}

/// Copies the `values` that `copies` lacks, and makes `outputs` the results.
fn copy_into(
    mut target: Module,
    mut copies: HashMap<ValueId, ValueId>,
    source: &Module,
    values: BTreeSet<ValueId>,
    outputs: &[ValueId],
) -> Result<Module> {
    for value in values {
        if !copies.contains_key(&value) {
            let instruction = &source[value];
            let inputs: Vec<_> = instruction
                .inputs
                .iter()
                .map(|input| copies[input])
                .collect();
            let (origin, op) = (instruction.origin.clone(), instruction.op.clone());
            copies.insert(value, target.add_from(origin, op, &inputs)?);
        }
    }
    let outputs: Vec<_> = outputs.iter().map(|output| copies[output]).collect();
    target.set_outputs(&outputs)?;
    Ok(target)
}

/// Drops the instructions that only served to work out sizes.
pub(crate) fn without_dead_code(module: &Module) -> Result<Module> {
    let roots = [module.parameters(), module.outputs()].concat();
    let live = needed(module, &roots, |_| false);
    let pruned = Module::new(module.name());
    copy_into(pruned, HashMap::new(), module, live, module.outputs())
}
