//! A module as placement sees it: flat, and with a part for each instruction to play.

use std::collections::HashSet;

use tachylite_ir::{Constant, Module, Op, Result, ValueId};

use super::Pins;

/// The longest chain of instructions that is copied for each reader.
const LONGEST_FLOATING_CHAIN: usize = 16;

/// What placement does with an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// Nothing needs it.
    Dead,
    /// It stays outside all regions: a parameter, control flow, or a member of a tuple.
    Outer,
    /// It costs nothing, so each region that uses it gets a copy. A broadcast thus crosses between
    /// targets as its small input, and a weight never crosses at all.
    Floating,
    /// It is given a target.
    Work,
}

/// Where the user has asked for an instruction to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wish {
    Anywhere,
    /// It is inside a `run_on_target`, the innermost of which names this target.
    Region(usize),
    Pin(usize),
}

impl Wish {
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
    wishes: Vec<Wish>,
    parts: Vec<Part>,
    /// For each value, the live instructions that read it, directly or through floating ones.
    readers: Vec<Vec<ValueId>>,
}

impl Graph {
    pub fn new(module: &Module, home: Option<usize>, pins: &Pins) -> Result<Self> {
        let mut graph = Self {
            module: Module::new(module.name()),
            outputs: HashSet::new(),
            wishes: Vec::new(),
            parts: Vec::new(),
            readers: Vec::new(),
        };
        let outputs = graph.inline(module, None, home, pins)?;
        graph.module.set_outputs(&outputs)?;
        graph.outputs.extend(outputs);
        graph.parts = graph.cast_parts();
        let mut readers = vec![Vec::new(); graph.module.len()];
        for (value, _) in graph.module.iter() {
            if matches!(graph.part(value), Part::Work | Part::Outer) {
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
        home: Option<usize>,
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
                    let wish = pin.map(Wish::Pin).or(home.map(Wish::Region));
                    self.wishes.push(wish.unwrap_or(Wish::Anywhere));
                    vec![self.module.add_from(origin, op.clone(), &inputs)?]
                }
            });
        }
        Ok(copies_of(module.outputs(), &copies))
    }

    fn cast_parts(&self) -> Vec<Part> {
        let module = &self.module;
        let is_outer = |op: &Op| {
            !op.modules().is_empty()
                || matches!(
                    op,
                    Op::Parameter { .. } | Op::GetTupleElem { .. } | Op::Compress { .. }
                )
        };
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

        let mut parts = Vec::with_capacity(module.len());
        // Whether a value is a source that is not a parameter, or a floating view of one.
        let mut is_free: Vec<bool> = Vec::with_capacity(module.len());
        let mut chain_lengths: Vec<usize> = Vec::with_capacity(module.len());
        for (value, instruction) in module.iter() {
            let op = &instruction.op;
            let behind =
                (instruction.inputs.first()).map_or(0, |input| chain_lengths[input.index()]);
            let may_float = !is_needed_outside[value.index()] && behind < LONGEST_FLOATING_CHAIN;
            let free = op.is_leaf() || (op.is_view() && is_free[instruction.inputs[0].index()]);
            // A slice stays with what it slices, so that less crosses.
            let follows_readers =
                op.is_view() && !matches!(op, Op::Slice(_)) && self.wish(value) == Wish::Anywhere;
            let part = match op {
                _ if !is_live[value.index()] => Part::Dead,
                _ if is_outer(op) => Part::Outer,
                Op::Literal(_) => Part::Floating,
                _ if may_float && (free || follows_readers) => Part::Floating,
                _ => Part::Work,
            };
            parts.push(part);
            chain_lengths.push(if part == Part::Floating {
                behind + 1
            } else {
                0
            });
            is_free.push(free && part == Part::Floating);
        }
        parts
    }

    pub fn part(&self, value: ValueId) -> Part {
        self.parts[value.index()]
    }

    pub fn wish(&self, value: ValueId) -> Wish {
        self.wishes[value.index()]
    }

    pub fn readers(&self, value: ValueId) -> &[ValueId] {
        &self.readers[value.index()]
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.outputs.contains(&value)
    }

    /// The instructions that are given a target, in order.
    pub fn work(&self) -> impl Iterator<Item = ValueId> {
        let values = self.module.iter().map(|(value, _)| value);
        values.filter(|&value| self.part(value) == Part::Work)
    }

    /// Everything that an instruction reads: its inputs, and what its floating inputs read.
    fn reach(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        let behind = |value: &ValueId| {
            let input = self.module[*value].inputs.first().copied();
            input.filter(|_| self.part(*value) == Part::Floating)
        };
        let inputs = self.module[value].inputs.iter();
        inputs.flat_map(move |&input| std::iter::successors(Some(input), behind))
    }

    /// The values that an instruction reads and that are made in one place.
    pub fn operands(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.reach(value)
            .filter(|&read| self.part(read) != Part::Floating)
    }

    /// The floating instructions that go wherever this one does.
    pub fn retinue(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.reach(value)
            .filter(|&read| self.part(read) == Part::Floating)
    }

    pub fn weights(&self, value: ValueId) -> impl Iterator<Item = &Constant> {
        self.retinue(value)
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
