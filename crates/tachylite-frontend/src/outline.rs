//! Outlining: copying the part of a module that some values need.

use std::collections::{BTreeSet, HashMap};

use tachylite_ir::{Instruction, Module, Op, Origin, Result, ValueId};

/// What `outputs` are computed from, in order, looking no further back than `is_boundary` values.
pub(crate) fn needed(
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

/// Copies the `values` that `copies` lacks, and enters them there. They keep their origins unless
/// one is given.
pub(crate) fn copy_into(
    target: &mut Module,
    copies: &mut HashMap<ValueId, ValueId>,
    source: &Module,
    values: BTreeSet<ValueId>,
    origin: Option<&Origin>,
) -> Result<()> {
    for value in values {
        if !copies.contains_key(&value) {
            let instruction = &source[value];
            let inputs = Vec::from_iter(instruction.inputs.iter().map(|input| copies[input]));
            let origin = origin.or(instruction.origin.as_ref()).cloned();
            copies.insert(
                value,
                target.add_from(origin, instruction.op.clone(), &inputs)?,
            );
        }
    }
    Ok(())
}

/// Whether an instruction may fail a run, and so must be run only where the model runs it.
pub(crate) fn may_fail(op: &Op) -> bool {
    op.contains(|op| matches!(op, Op::Check(_) | Op::Host(_)))
}

/// The module that computes `outputs` from `parameters`, and the values from outside that it takes
/// as further parameters. It has its own copy of views and of what `is_known`, so that its kernels
/// can fuse them. Whatever else does not depend on the parameters stays outside, unless it is impure,
/// or [may fail](may_fail) and the module `may_not_run`.
pub(crate) fn outline(
    source: &Module,
    parameters: &[ValueId],
    outputs: &[ValueId],
    is_known: impl Fn(ValueId) -> bool,
    may_not_run: bool,
) -> Result<(Module, Vec<ValueId>)> {
    let mut varying: BTreeSet<_> = parameters.iter().copied().collect();
    let first = varying.first().copied();
    for value in needed(source, outputs, |value| Some(value) < first) {
        let Instruction { op, inputs, .. } = &source[value];
        let stays_inside = Some(value) > first && (!op.is_pure() || (may_not_run && may_fail(op)));
        if stays_inside || inputs.iter().any(|input| varying.contains(input)) {
            varying.insert(value);
        }
    }
    let is_captured = |value: ValueId| {
        let op = &source[value].op;
        let is_copied = op.is_view() || (is_known(value) && !matches!(op, Op::Parameter { .. }));
        !varying.contains(&value) && !is_copied
    };
    let values = needed(source, outputs, |value| {
        parameters.contains(&value) || is_captured(value)
    });
    let captured: Vec<_> = values
        .iter()
        .copied()
        .filter(|&value| is_captured(value))
        .collect();

    let (mut body, mut copies) = (Module::new("body"), HashMap::new());
    for (position, &value) in parameters.iter().chain(&captured).enumerate() {
        copies.insert(
            value,
            body.parameter(format!("input_{position}"), source.ty(value).clone())?,
        );
    }
    copy_into(&mut body, &mut copies, source, values, None)?;
    body.set_outputs(&Vec::from_iter(outputs.iter().map(|output| copies[output])))?;
    Ok((body, captured))
}
