//! Building the placed module, and the report of its regions.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tachylite_ir::{Module, Op, Result, ValueId};

use super::Placer;
use super::assign::Assignments;
use super::graph::Graph;
use super::partition::{Partition, Unit};
use super::weights::bytes_of;
use crate::{Fallback, Region};

/// A module that is being filled with copies of a graph's instructions.
struct Copier<'a> {
    graph: &'a Graph,
    module: Module,
    copies: HashMap<ValueId, ValueId>,
}

impl<'a> Copier<'a> {
    fn new(graph: &'a Graph, name: &str) -> Self {
        Self {
            graph,
            module: Module::new(name),
            copies: HashMap::new(),
        }
    }

    /// The copy of a value, which is made now if the value is duplicated and has none.
    fn get(&mut self, value: ValueId) -> Result<ValueId> {
        match self.copies.get(&value) {
            Some(&copy) => Ok(copy),
            None => self.copy(value, self.graph.module[value].op.clone()),
        }
    }

    fn get_all(&mut self, values: &[ValueId]) -> Result<Vec<ValueId>> {
        values.iter().map(|&value| self.get(value)).collect()
    }

    /// Copies an instruction, with `op` for its operator.
    fn copy(&mut self, value: ValueId, op: Op) -> Result<ValueId> {
        let instruction = &self.graph.module[value];
        let inputs = self.get_all(&instruction.inputs)?;
        let copy = self
            .module
            .add_from(instruction.origin.clone(), op, &inputs)?;
        self.copies.insert(value, copy);
        Ok(copy)
    }

    fn finish(mut self, outputs: &[ValueId]) -> Result<Module> {
        let outputs = self.get_all(outputs)?;
        self.module.set_outputs(&outputs)?;
        Ok(self.module)
    }
}

/// A region's instructions, and the values that cross its boundary.
struct Boundary<'a> {
    target: usize,
    members: &'a [ValueId],
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

impl<'a> Boundary<'a> {
    fn new(graph: &Graph, target: usize, members: &'a [ValueId]) -> Self {
        let is_outside = |value: &ValueId| members.binary_search(value).is_err();
        let operands = members.iter().flat_map(|&member| graph.operands(member));
        let inputs: BTreeSet<_> = operands.filter(is_outside).collect();
        let leaves = |&member: &ValueId| {
            graph.is_output(member) || graph.readers(member).iter().any(is_outside)
        };
        Self {
            target,
            members,
            inputs: inputs.into_iter().collect(),
            outputs: members.iter().copied().filter(leaves).collect(),
        }
    }

    fn body(&self, graph: &Graph, name: &str) -> Result<Module> {
        let mut body = Copier::new(graph, name);
        for (position, &input) in self.inputs.iter().enumerate() {
            let ty = graph.module.ty(input).clone();
            let parameter = body.module.parameter(format!("input_{position}"), ty)?;
            body.copies.insert(input, parameter);
        }
        body.get_all(self.members)?;
        body.finish(&self.outputs)
    }
}

impl Placer<'_> {
    pub(super) fn emit(
        &mut self,
        graph: &Graph,
        assignments: &Assignments,
        partition: &Partition,
    ) -> Result<Module> {
        let mut placed = Copier::new(graph, graph.module.name());
        placed.get_all(graph.module.parameters())?;
        let mut uploaded = BTreeSet::new();
        for (&(_, unit), members) in &partition.0 {
            let Unit::Region(target) = unit else {
                for &member in members {
                    let mut op = graph.module[member].op.clone();
                    for nested in op.modules_mut() {
                        *nested =
                            Arc::new(self.place_module(nested, graph.constraint(member).target())?);
                    }
                    placed.copy(member, op)?;
                }
                continue;
            };
            let boundary = Boundary::new(graph, target, members);
            let region = self.report_region(graph, assignments, &boundary, &mut uploaded);
            let op = Op::RunOnTarget {
                target_id: target,
                body: Arc::new(boundary.body(graph, &region.name)?),
            };
            self.regions.push(region);
            let inputs = placed.get_all(&boundary.inputs)?;
            let tuple = placed.module.add(op, &inputs)?;
            for (index, &output) in boundary.outputs.iter().enumerate() {
                let member = placed.module.add(Op::GetTupleElem { index }, &[tuple])?;
                placed.copies.insert(output, member);
            }
        }
        placed.finish(graph.module.outputs())
    }

    /// Describes the next region, and records its weights and fallbacks. `uploaded` holds the
    /// values that earlier regions have brought to each target.
    fn report_region(
        &mut self,
        graph: &Graph,
        assignments: &Assignments,
        boundary: &Boundary<'_>,
        uploaded: &mut BTreeSet<(usize, ValueId)>,
    ) -> Region {
        let target = &self.targets[boundary.target];
        let mut reasons = BTreeMap::new();
        let mut weights = BTreeMap::new();
        for &member in boundary.members {
            let Some(assignment) = &assignments[member.index()] else {
                continue;
            };
            *reasons.entry(assignment.reason).or_insert(0) += 1;
            for read in graph.duplicated_inputs(member) {
                if let Op::Literal(constant) = &graph.module[read].op {
                    self.weights.add(boundary.target, constant);
                    weights.insert(read, bytes_of(constant));
                }
            }
            let fallback = assignment.refusal.as_ref().map(|(wanted, cause)| Fallback {
                node: graph.describe(member),
                wanted: self.targets[*wanted].name(),
                target: target.name(),
                cause: cause.to_string(),
                reason: assignment.reason,
                was_placed_by_hand: graph.constraint(member).target().is_some(),
            });
            // The instructions of one node mostly fall back together.
            self.fallbacks
                .extend(fallback.filter(|new| self.fallbacks.last() != Some(new)));
        }

        let is_elsewhere = |value: &ValueId| match &assignments[value.index()] {
            Some(assignment) => !self.targets[assignment.target].shares_memory(target),
            None => target.offload_copy,
        };
        // A state stays where it is written.
        let is_in_place = |value: &ValueId| graph.module[*value].op.is_in_place();
        let writes = boundary.members.iter().filter(|member| is_in_place(member));
        uploaded.extend(writes.map(|&write| (boundary.target, graph.module[write].inputs[0])));
        let arrives =
            |&value: &ValueId| is_elsewhere(&value) && uploaded.insert((boundary.target, value));
        let departs = |&value: &ValueId| {
            (graph.is_output(value) && target.offload_copy && !is_in_place(&value))
                || graph.readers(value).iter().any(is_elsewhere)
        };
        let copied = |value| match target.is_device() {
            true => graph.module.ty(value).bytes(self.hints).unwrap_or(0) as u64,
            false => 0,
        };
        Region {
            name: format!("region_{}", self.regions.len()),
            target_id: boundary.target,
            target: target.name(),
            reasons: reasons.into_iter().collect(),
            weight_bytes: weights.values().sum(),
            bytes_uploaded: boundary
                .inputs
                .iter()
                .copied()
                .filter(arrives)
                .map(copied)
                .sum(),
            bytes_downloaded: boundary
                .outputs
                .iter()
                .copied()
                .filter(departs)
                .map(copied)
                .sum(),
        }
    }
}
