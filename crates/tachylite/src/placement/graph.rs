//! The dataflow graph that is partitioned: a module with the user's regions inlined, and with a class
//! and a constraint for each instruction.

use std::collections::HashSet;

use tachylite_ir::{Constant, Module, Op, OpKind, Result, ValueId};

use super::Pins;

/// The longest chain of instructions that is duplicated for each reader.
const LONGEST_DUPLICATED_CHAIN: usize = 16;

/// What placement does with an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// Nothing needs it.
    Dead,
    /// It stays outside all regions: a parameter, control flow, a host kernel, or a member of a tuple.
    Outer,
    /// It costs nothing, so each region that uses it gets a copy. A broadcast thus crosses between
    /// targets as its small input, and a weight never crosses at all.
    Duplicated,
    /// It is assigned a target.
    Compute,
}

/// Where the user has asked for an instruction to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Constraint {
    Anywhere,
    /// It is inside a `run_on_target`, the innermost of which names this target.
    Region(usize),
    Pin(usize),
}

impl Constraint {
    pub fn target(self) -> Option<usize> {
        match self {
            Self::Anywhere => None,
            Self::Region(target) | Self::Pin(target) => Some(target),
        }
    }
}

pub(super) struct Graph {
    /// The instructions, with no `run_on_target` among them.
    pub module: Module,
    outputs: HashSet<ValueId>,
    constraints: Vec<Constraint>,
    classes: Vec<Class>,
    /// For each value, the live instructions that read it, directly or through duplicated ones.
    readers: Vec<Vec<ValueId>>,
}

impl Graph {
    pub fn new(module: &Module, enclosing: Option<usize>, pins: &Pins) -> Result<Self> {
        let mut graph = Self {
            module: Module::new(module.name()),
            outputs: HashSet::new(),
            constraints: Vec::new(),
            classes: Vec::new(),
            readers: Vec::new(),
        };
        let outputs = graph.inline(module, None, enclosing, pins)?;
        graph.module.set_outputs(&outputs)?;
        graph.outputs.extend(outputs);
        graph.classes = graph.classify();
        let mut readers = vec![Vec::new(); graph.module.len()];
        for (value, _) in graph.module.iter() {
            if matches!(graph.class(value), Class::Compute | Class::Outer) {
                graph
                    .operands(value)
                    .for_each(|operand| readers[operand.index()].push(value));
            }
        }
        Ok(Self { readers, ..graph })
    }

    /// Appends a module's instructions, with `arguments` for its parameters if there are any given.
    fn inline(
        &mut self,
        module: &Module,
        arguments: Option<&[ValueId]>,
        enclosing: Option<usize>,
        pins: &Pins,
    ) -> Result<Vec<ValueId>> {
        let mut arguments = arguments.unwrap_or_default().iter();
        // One copy for most values, and the members of the tuple for a region.
        let mut copies: Vec<Vec<ValueId>> = Vec::with_capacity(module.len());
        let copies_of = |values: &[ValueId], copies: &[Vec<ValueId>]| -> Vec<_> {
            let all = values.iter().flat_map(|value| &copies[value.index()]);
            all.copied().collect()
        };
        for (_, instruction) in module.iter() {
            let inputs = copies_of(&instruction.inputs, &copies);
            let reads_region =
                || matches!(module[instruction.inputs[0]].op, Op::RunOnTarget { .. });
            copies.push(match &instruction.op {
                Op::Parameter { .. } if let Some(&argument) = arguments.next() => vec![argument],
                Op::RunOnTarget { target_id, body } => {
                    self.inline(body, Some(&inputs), Some(*target_id), pins)?
                }
                Op::GetTupleElem { index } if reads_region() => vec![inputs[*index]],
                op => {
                    let origin = instruction.origin.clone();
                    let pin = origin.as_ref().and_then(|origin| pins.target_of(origin));
                    let constraint = pin
                        .map(Constraint::Pin)
                        .or(enclosing.map(Constraint::Region));
                    self.constraints
                        .push(constraint.unwrap_or(Constraint::Anywhere));
                    vec![self.module.add_from(origin, op.clone(), &inputs)?]
                }
            });
        }
        Ok(copies_of(module.outputs(), &copies))
    }

    fn classify(&self) -> Vec<Class> {
        let module = &self.module;
        let is_outer = |op: &Op| op.kind() == OpKind::Host || matches!(op, Op::Parameter { .. });
        let (mut is_live, mut is_needed_outside) =
            (vec![false; module.len()], vec![false; module.len()]);
        for output in module.outputs() {
            (is_live[output.index()], is_needed_outside[output.index()]) = (true, true);
        }
        for (value, instruction) in module.iter().rev() {
            is_live[value.index()] |=
                matches!(instruction.op, Op::Parameter { .. } | Op::Compress { .. });
            if is_live[value.index()] {
                for input in &instruction.inputs {
                    is_live[input.index()] = true;
                    is_needed_outside[input.index()] |= is_outer(&instruction.op);
                }
            }
        }

        let mut classes = Vec::with_capacity(module.len());
        // Whether a value is a leaf other than a parameter, or a duplicated view of one.
        let mut is_free: Vec<bool> = Vec::with_capacity(module.len());
        let mut chain_lengths: Vec<usize> = Vec::with_capacity(module.len());
        for (value, instruction) in module.iter() {
            let op = &instruction.op;
            let behind =
                (instruction.inputs.first()).map_or(0, |input| chain_lengths[input.index()]);
            let may_duplicate =
                !is_needed_outside[value.index()] && behind < LONGEST_DUPLICATED_CHAIN;
            let free = op.is_leaf() || (op.is_view() && is_free[instruction.inputs[0].index()]);
            // A slice stays with what it slices, so that less crosses.
            let follows_readers = op.is_view()
                && !matches!(op, Op::Slice(_))
                && self.constraint(value) == Constraint::Anywhere;
            let class = match op {
                _ if !is_live[value.index()] => Class::Dead,
                _ if is_outer(op) => Class::Outer,
                Op::Literal(_) => Class::Duplicated,
                _ if may_duplicate && (free || follows_readers) => Class::Duplicated,
                _ => Class::Compute,
            };
            classes.push(class);
            chain_lengths.push(if class == Class::Duplicated {
                behind + 1
            } else {
                0
            });
            is_free.push(free && class == Class::Duplicated);
        }
        classes
    }

    pub fn class(&self, value: ValueId) -> Class {
        self.classes[value.index()]
    }

    pub fn constraint(&self, value: ValueId) -> Constraint {
        self.constraints[value.index()]
    }

    pub fn readers(&self, value: ValueId) -> &[ValueId] {
        &self.readers[value.index()]
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.outputs.contains(&value)
    }

    /// The instructions that are given a target, in order.
    pub fn computed(&self) -> impl Iterator<Item = ValueId> {
        let values = self.module.iter().map(|(value, _)| value);
        values.filter(|&value| self.class(value) == Class::Compute)
    }

    /// Everything that an instruction reads: its inputs, and what its duplicated inputs read.
    fn all_reads(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        let behind = |value: &ValueId| {
            let input = self.module[*value].inputs.first().copied();
            input.filter(|_| self.class(*value) == Class::Duplicated)
        };
        let inputs = self.module[value].inputs.iter();
        inputs.flat_map(move |&input| std::iter::successors(Some(input), behind))
    }

    /// The values that an instruction reads and that are not duplicated.
    pub fn operands(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.all_reads(value)
            .filter(|&read| self.class(read) != Class::Duplicated)
    }

    /// The duplicated instructions that go into the same region as this one.
    pub fn duplicated_inputs(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.all_reads(value)
            .filter(|&read| self.class(read) == Class::Duplicated)
    }

    pub fn weights(&self, value: ValueId) -> impl Iterator<Item = &Constant> {
        self.duplicated_inputs(value)
            .filter_map(|read| match &self.module[read].op {
                Op::Literal(constant) => Some(constant),
                _ => None,
            })
    }

    /// The instruction as a user knows it.
    pub fn describe(&self, value: ValueId) -> String {
        let instruction = &self.module[value];
        (instruction.origin.as_ref())
            .map_or_else(|| instruction.op.name().to_owned(), ToString::to_string)
    }
}
