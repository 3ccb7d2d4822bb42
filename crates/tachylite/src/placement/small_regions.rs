//! Keeping small regions on the host, to spare a round trip to a device.
//!
//! A device's region that exchanges values with host work moves to the host if the host would finish it
//! in less time than the copies and the submission take. Users know it as an *island*. The device's own
//! speed plays no part, so the user's order holds for anything larger, even on a device that is slower
//! than the host.

use std::collections::BTreeSet;

use tachylite_ir::{Op, ValueId};
use tachylite_target::Work;

use super::Placer;
use super::assign::{Assignment, Assignments};
use super::graph::{Constraint, Graph};
use super::partition::Partition;
use crate::Reason;
use crate::open_target::Role;

impl Placer<'_> {
    pub(super) fn keep_small_regions_on_host(&self, graph: &Graph, assignments: &mut Assignments) {
        for (device, members) in Partition::new(graph, assignments).regions() {
            let is_free = |&member: &ValueId| graph.constraint(member) == Constraint::Anywhere;
            if !self.targets[device].is_device() || !members.iter().all(is_free) {
                continue;
            }
            let Some(host) = self.adjacent_host(graph, assignments, members) else {
                continue;
            };
            let speed = self.targets[device].speed();
            let saved_bytes = self.bytes_saved(graph, assignments, members, device);
            let round_trip = speed.seconds_per_run + saved_bytes / speed.transfer_bytes_per_second;
            if self.seconds_on(host, graph, members) < round_trip {
                for member in members {
                    assignments[member.index()] = Some(Assignment {
                        target: host,
                        reason: Reason::Island,
                        refusal: None,
                    });
                }
            }
        }
    }

    /// The first host target that could take over, if the members exchange values with any.
    fn adjacent_host(
        &self,
        graph: &Graph,
        assignments: &Assignments,
        members: &[ValueId],
    ) -> Option<usize> {
        let on_host = |value: ValueId| {
            let assignment = assignments[value.index()].as_ref();
            assignment.filter(|assignment| !self.targets[assignment.target].is_device())
        };
        let is_host_kernel = |value: ValueId| matches!(graph.module[value].op, Op::Host(_));
        let is_host_result = |value: ValueId| {
            let call = graph.module[value].inputs.first();
            call.is_some_and(|&call| is_host_kernel(call))
        };
        let is_adjacent = |&member: &ValueId| {
            let mut readers = graph
                .readers(member)
                .iter()
                .filter_map(|&reader| on_host(reader));
            // A cut where a budget runs out is intended.
            graph
                .operands(member)
                .any(|operand| on_host(operand).is_some() || is_host_result(operand))
                || graph.readers(member).iter().copied().any(is_host_kernel)
                || readers.any(|reader| reader.reason != Reason::OverBudget)
        };
        if !members.iter().any(is_adjacent) {
            return None;
        }
        let takes_all = |&target: &usize| {
            members
                .iter()
                .all(|&member| self.supports(graph, member, target).is_ok())
        };
        let is_listed_host = |&target: &usize| {
            self.targets[target].role == Role::Listed && !self.targets[target].is_device()
        };
        (0..self.targets.len())
            .filter(is_listed_host)
            .find(takes_all)
    }

    /// How many fewer bytes would cross to and from the device if the members left it.
    fn bytes_saved(
        &self,
        graph: &Graph,
        assignments: &Assignments,
        members: &[ValueId],
        device: usize,
    ) -> f64 {
        let crosses = |value: ValueId, moved: &[ValueId]| {
            // What is outside all regions is taken to be where the inputs and outputs are.
            let outside = !self.targets[device].offload_copy;
            let is_on_device = |value: &ValueId| match &assignments[value.index()] {
                Some(assignment) => {
                    assignment.target == device && moved.binary_search(value).is_err()
                }
                None => outside,
            };
            let ends = graph.readers(value).iter().map(is_on_device);
            (ends.chain(graph.is_output(value).then_some(outside)))
                .any(|end| end != is_on_device(&value))
        };
        let operands = members.iter().flat_map(|&member| graph.operands(member));
        let touched: BTreeSet<_> = operands.chain(members.iter().copied()).collect();
        let saved = |value| {
            let bytes = graph.module.ty(value).bytes(self.hints).unwrap_or(0) as f64;
            bytes * (f64::from(crosses(value, &[])) - f64::from(crosses(value, members)))
        };
        touched.into_iter().map(saved).sum()
    }

    fn seconds_on(&self, target: usize, graph: &Graph, members: &[ValueId]) -> f64 {
        let (module, speed) = (&graph.module, self.targets[target].speed());
        let seconds = |&member: &ValueId| {
            let instruction = &module[member];
            let inputs: Vec<_> = instruction
                .inputs
                .iter()
                .map(|&input| module.ty(input))
                .collect();
            let work = Work::of_op(&instruction.op, &inputs, module.ty(member), self.hints);
            work.map_or(f64::INFINITY, |work| speed.seconds(work))
        };
        members.iter().map(seconds).sum()
    }
}
