//! Optimisation barriers between nodes that are pinned differently.
//!
//! No pass moves anything across the boundary of a region. So before a module is optimised, consecutive
//! instructions with one pin are put in a region of their own, which placement inlines again.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tachylite_ir::{Instruction, Module, Op, OpKind, Result, Type, ValueId};

use super::Pins;

/// The module with its pinned instructions in regions, in nested modules too.
pub(crate) fn isolate_pins(module: &Module, pins: &Pins) -> Result<Module> {
    let mut isolator = Isolator {
        original: module,
        last_reads: last_reads(module),
        module: Module::new(module.name()),
        copies: HashMap::new(),
    };
    let (mut group, mut target) = (Vec::new(), 0);
    for (value, instruction) in module.iter() {
        let pin = pin_of(instruction, pins);
        // A leaf reads nothing, so it can go ahead of a group without ending it.
        if pin != Some(target) && !instruction.op.is_leaf() {
            isolator.enclose(&std::mem::take(&mut group), target)?;
        }
        if let Some(pin) = pin {
            group.push(value);
            target = pin;
            continue;
        }
        let mut op = instruction.op.clone();
        for nested in op.modules_mut() {
            *nested = Arc::new(isolate_pins(nested, pins)?);
        }
        let inputs = isolator.copies_of(&instruction.inputs);
        let copy = isolator
            .module
            .add_from(instruction.origin.clone(), op, &inputs)?;
        isolator.copies.insert(value, copy);
    }
    isolator.enclose(&group, target)?;
    let outputs = isolator.copies_of(module.outputs());
    isolator.module.set_outputs(&outputs)?;
    Ok(isolator.module)
}

/// The pin of an instruction that a target runs.
fn pin_of(instruction: &Instruction, pins: &Pins) -> Option<usize> {
    let is_computed = matches!(instruction.ty, Type::Tensor(_))
        && !matches!(instruction.op.kind(), OpKind::Leaf | OpKind::Host);
    pins.target_of(instruction.origin.as_ref().filter(|_| is_computed)?)
}

/// For each value, the position of its last reader; past the end for an output.
fn last_reads(module: &Module) -> Vec<usize> {
    let mut last_reads = vec![0; module.len()];
    for (value, instruction) in module.iter() {
        for input in &instruction.inputs {
            last_reads[input.index()] = value.index();
        }
    }
    for output in module.outputs() {
        last_reads[output.index()] = module.len();
    }
    last_reads
}

struct Isolator<'a> {
    original: &'a Module,
    last_reads: Vec<usize>,
    module: Module,
    copies: HashMap<ValueId, ValueId>,
}

impl Isolator<'_> {
    fn copies_of(&self, values: &[ValueId]) -> Vec<ValueId> {
        values.iter().map(|value| self.copies[value]).collect()
    }

    /// Appends a region that holds a group, and the leaves that it reads other than parameters.
    fn enclose(&mut self, group: &[ValueId], target_id: usize) -> Result<()> {
        let Some(end) = group.last() else {
            return Ok(());
        };
        let original = self.original;
        let read = group.iter().flat_map(|&value| &original[value].inputs);
        let all: BTreeSet<_> = read.chain(group).copied().collect();
        let (mut body, mut inner, mut arguments) =
            (Module::new("pinned"), HashMap::new(), Vec::new());
        for value in all {
            let Instruction {
                op, inputs, origin, ..
            } = &original[value];
            let is_constant = op.is_leaf() && !matches!(op, Op::Parameter { .. });
            let copy = if is_constant || group.binary_search(&value).is_ok() {
                let inputs = Vec::from_iter(inputs.iter().map(|input| inner[input]));
                body.add_from(origin.clone(), op.clone(), &inputs)?
            } else {
                arguments.push(self.copies[&value]);
                body.parameter(value.to_string(), original.ty(value).clone())?
            };
            inner.insert(value, copy);
        }
        let results = Vec::from_iter(
            group
                .iter()
                .filter(|value| self.last_reads[value.index()] > end.index()),
        );
        body.set_outputs(&Vec::from_iter(results.iter().map(|value| inner[value])))?;
        let body = Arc::new(body);
        let tuple = self
            .module
            .add(Op::RunOnTarget { target_id, body }, &arguments)?;
        for (index, &value) in results.into_iter().enumerate() {
            self.copies.insert(
                value,
                self.module.add(Op::GetTupleElem { index }, &[tuple])?,
            );
        }
        Ok(())
    }
}
