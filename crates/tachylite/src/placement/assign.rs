//! Greedy assignment: in order, each instruction goes to the first target that supports it and has
//! room for its weights.

use tachylite_ir::{Error, Op, Result, ValueId, error};

use super::Placer;
use super::graph::{Constraint, Graph};
use super::weights::bytes_of;
use crate::Reason;
use crate::open_target::Role;

/// Where an instruction runs, and why.
#[derive(Clone)]
pub(super) struct Assignment {
    pub target: usize,
    pub reason: Reason,
    /// The target that it would have run on, and why it could not.
    pub refusal: Option<(usize, Error)>,
}

/// By position, the assignment of each [compute](super::graph::Class::Compute) instruction.
pub(super) type Assignments = Vec<Option<Assignment>>;

impl Placer<'_> {
    pub(super) fn assign(&mut self, graph: &Graph) -> Result<Assignments> {
        let mut assignments: Assignments = vec![None; graph.module.len()];
        for value in graph.computed() {
            let assignment = (self.choose(graph, value, &assignments))
                .map_err(|error| error.context(graph.describe(value)))?;
            for constant in graph.weights(value) {
                self.committed.add(assignment.target, constant);
            }
            assignments[value.index()] = Some(assignment);
        }
        Ok(assignments)
    }

    fn choose(
        &mut self,
        graph: &Graph,
        value: ValueId,
        assignments: &Assignments,
    ) -> Result<Assignment> {
        let assigned = |target, reason| Assignment {
            target,
            reason,
            refusal: None,
        };
        let mut refusal = None;
        match graph.constraint(value) {
            Constraint::Pin(target) => {
                self.admits(graph, value, target)
                    .map_err(|error| error.context("it is pinned"))?;
                return Ok(assigned(target, Reason::Pinned));
            }
            Constraint::Region(target) => match self.supports(graph, value, target) {
                Ok(()) => {
                    return (self.has_room(graph, value, target))
                        .map(|()| assigned(target, Reason::ByHand));
                }
                Err(error) => refusal = Some((target, Reason::Unsupported, error)),
            },
            Constraint::Anywhere if graph.module[value].op.is_view() => {
                let viewed = graph
                    .operands(value)
                    .find_map(|operand| assignments[operand.index()].as_ref());
                if let Some(viewed) =
                    viewed.filter(|viewed| self.targets[viewed.target].role != Role::Fallback)
                    && self.supports(graph, value, viewed.target).is_ok()
                {
                    return Ok(assigned(viewed.target, Reason::Follows));
                }
            }
            Constraint::Anywhere => {}
        }

        // A full target still takes what fits and has nowhere else to go, ahead of the fallback.
        let targets = self.targets;
        let with_role =
            |role| (0..targets.len()).filter(move |&target| targets[target].role == role);
        let listed =
            |even_if_full| with_role(Role::Listed).map(move |target| (target, even_if_full));
        let fallback = with_role(Role::Fallback).map(|target| (target, true));
        let mut failure = None;
        for (target, even_if_full) in listed(false).chain(listed(true)).chain(fallback) {
            let Err((reason, error)) = self.try_target(graph, value, target, even_if_full) else {
                let refusal = refusal.filter(|(refuser, ..)| *refuser != target);
                return Ok(match refusal {
                    None => assigned(target, Reason::FirstChoice),
                    Some((refuser, reason, error)) => Assignment {
                        target,
                        reason,
                        refusal: Some((refuser, error)),
                    },
                });
            };
            refusal.get_or_insert((target, reason, error.clone()));
            failure = Some(error);
        }
        let error = failure.unwrap_or_else(|| error!(Internal, "there is no target"));
        Err(Error::new(
            error.kind(),
            format_args!("{error}; list cpu as a target too, to run it there"),
        ))
    }

    /// Whether a target takes an instruction. If its budget has run out, it is marked as full.
    fn try_target(
        &mut self,
        graph: &Graph,
        value: ValueId,
        target: usize,
        even_if_full: bool,
    ) -> Result<(), (Reason, Error)> {
        (self.supports(graph, value, target)).map_err(|error| (Reason::Unsupported, error))?;
        let budget = self.targets[target].weight_budget;
        if self.is_full[target] && !even_if_full {
            let name = self.targets[target].name();
            let error = error!(
                OutOfMemory,
                "{name} has spent its weight budget of {budget} bytes"
            );
            return Err((Reason::OverBudget, error));
        }
        self.has_room(graph, value, target).map_err(|error| {
            // A weight that could never fit says nothing of those after it.
            self.is_full[target] |= graph.weights(value).map(bytes_of).sum::<u64>() <= budget;
            (Reason::OverBudget, error)
        })
    }

    fn admits(&self, graph: &Graph, value: ValueId, target: usize) -> Result<()> {
        self.supports(graph, value, target)?;
        self.has_room(graph, value, target)
    }

    /// Whether the target runs the instruction, and the duplicated ones that come with it.
    pub(super) fn supports(&self, graph: &Graph, value: ValueId, target: usize) -> Result<()> {
        let (module, target) = (&graph.module, &self.targets[target]);
        for instruction in [value]
            .into_iter()
            .chain(graph.duplicated_inputs(value))
            .map(|value| &module[value])
        {
            if !matches!(instruction.op, Op::Literal(_)) {
                let inputs: Vec<_> = instruction
                    .inputs
                    .iter()
                    .map(|&input| module.ty(input))
                    .collect();
                let on_target =
                    |error: Error| error.context(format_args!("{} cannot run it", target.name()));
                target
                    .supports(&instruction.op, &inputs)
                    .map_err(on_target)?;
            }
        }
        Ok(())
    }

    fn has_room(&self, graph: &Graph, value: ValueId, target: usize) -> Result<()> {
        let weights: Vec<_> = graph.weights(value).collect();
        let (used, budget) = (
            self.committed.bytes(target),
            self.targets[target].weight_budget,
        );
        let cost = self.committed.cost(target, &weights);
        match cost == 0 || used.saturating_add(cost) <= budget {
            true => Ok(()),
            false => Err(error!(
                OutOfMemory,
                "{} has no room for {cost} more bytes of weights: it holds {used}, and its budget is {budget}",
                self.targets[target].name()
            )),
        }
    }
}
