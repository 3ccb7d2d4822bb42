//! A placed module as phases of steps over numbered slots.
//!
//! The steps of one phase do not depend on each other, so those on different targets run at the
//! same time. A slot is emptied by the last step that reads it, which frees a value as early as can be.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tachylite_ir::{Module, Op, Origin, Result, Sizes, ValueId, error};
use tachylite_target::{Data, Destination};

use super::control::Control;
use super::host::HostCall;
use super::region::CompiledRegion;
use super::{Context, RuntimeTensor, run_concurrently, try_map};
use crate::open_target::OpenTarget;

pub(crate) struct Block {
    /// What each slot holds at the start: a literal, or nothing. The parameters' slots come first.
    initial: Vec<Option<RuntimeTensor>>,
    phases: Vec<Vec<Step>>,
    outputs: Vec<Read>,
}

struct Step {
    action: Action,
    target_ids: BTreeSet<usize>,
    inputs: Vec<Read>,
    results: Range<usize>,
    /// For each result, how it is used.
    uses: Vec<Use>,
}

enum Action {
    Region(CompiledRegion),
    Control(Control),
    Host(HostCall),
}

#[derive(Clone, Copy)]
struct Read {
    slot: usize,
    is_last: bool,
}

#[derive(Clone, Copy, Default)]
struct Use {
    /// Whether a later step may read it in the memory where it is made.
    is_read_in_place: bool,
    /// The first of the block's outputs that it is.
    output: Option<usize>,
}

impl Use {
    fn destination(self, outputs: &[Destination]) -> Destination {
        match (
            self.output.and_then(|output| outputs.get(output)),
            self.is_read_in_place,
        ) {
            (Some(Destination::Host) | None, true) => Destination::Resident,
            (Some(wanted), _) => wanted.clone(),
            (None, false) => Destination::Host,
        }
    }
}

impl Action {
    fn is_barrier(&self) -> bool {
        matches!(self, Self::Control(control) if control.defines().is_some())
    }

    /// Whether the input at `position` might be read in the memory where `producer` leaves it.
    fn reads_in_place(&self, position: usize, producer: &Self) -> bool {
        match (self, producer) {
            (Self::Region(reader), Self::Region(producer)) => {
                reader.target.shares_memory(&producer.target)
            }
            (Self::Region(reader), _) => reader.target.is_device(),
            (Self::Control(Control::If { .. }), _) => position >= 1,
            (Self::Control(Control::Loop { .. }), _) => position >= 2,
            (Self::Control(Control::Select { .. }), _) => true,
            (Self::Control(Control::Compress { .. }) | Self::Host(_), _) => false,
        }
    }

    /// Compiles an operator, and replaces its nested modules by their lowered forms.
    fn compile(
        op: &mut Op,
        origin: Option<&Origin>,
        targets: &[OpenTarget],
        hints: &Sizes,
    ) -> Result<Self> {
        if let Op::Host(host) = op {
            return Ok(Self::Host(HostCall::new(host, origin, targets)));
        }
        if let Op::RunOnTarget { target_id, body } = op {
            let region = CompiledRegion::compile(&targets[*target_id], body, hints)?;
            *body = Arc::new(region.lowered().clone());
            return Ok(Self::Region(region));
        }
        let mut blocks = Vec::new();
        for nested in op.modules_mut() {
            let (block, lowered) = Block::compile(nested, targets, hints)?;
            blocks.push(block);
            *nested = Arc::new(lowered);
        }
        Control::new(op, blocks).map(Self::Control)
    }
}

impl Block {
    /// Compiles each region of a placed module. Also gives the module with its regions lowered.
    pub fn compile(
        placed: &Module,
        targets: &[OpenTarget],
        hints: &Sizes,
    ) -> Result<(Self, Module)> {
        let mut lowered = Module::new(placed.name());
        let mut initial = vec![None; placed.parameters().len()];
        let mut steps = Vec::new();
        // For each value, its slot, or the slot of the first member of its tuple.
        let mut slots: Vec<usize> = Vec::with_capacity(placed.len());
        let read = |value: &ValueId, slots: &[usize]| Read {
            slot: slots[value.index()],
            is_last: false,
        };
        for (_, instruction) in placed.iter() {
            let mut op = instruction.op.clone();
            let next = initial.len();
            slots.push(match &op {
                Op::Parameter { .. } => lowered.parameters().len(),
                Op::GetTupleElem { index } => slots[instruction.inputs[0].index()] + index,
                Op::Literal(constant) => {
                    let tensor = tachylite_ref::materialize(constant)?;
                    initial.push(Some(RuntimeTensor::new(Data::Host(tensor))));
                    next
                }
                _ => {
                    let count = instruction.ty.tensors().len();
                    initial.resize(next + count, None);
                    steps.push(Step {
                        target_ids: target_ids(&op),
                        action: Action::compile(
                            &mut op,
                            instruction.origin.as_ref(),
                            targets,
                            hints,
                        )?,
                        inputs: instruction
                            .inputs
                            .iter()
                            .map(|input| read(input, &slots))
                            .collect(),
                        results: next..next + count,
                        uses: vec![Use::default(); count],
                    });
                    next
                }
            });
            lowered.add_from(instruction.origin.clone(), op, &instruction.inputs)?;
        }
        lowered.set_outputs(placed.outputs())?;
        let outputs = placed.outputs().iter().map(|output| read(output, &slots));
        Ok((Self::schedule(initial, steps, outputs.collect()), lowered))
    }

    fn schedule(
        initial: Vec<Option<RuntimeTensor>>,
        mut steps: Vec<Step>,
        mut outputs: Vec<Read>,
    ) -> Self {
        let mut producers = vec![None; initial.len()];
        let mut uses = vec![Use::default(); initial.len()];
        let mut phase_numbers: Vec<usize> = Vec::new();
        let mut earliest = 0;
        for (number, step) in steps.iter().enumerate() {
            let mut phase = earliest;
            for (position, input) in step.inputs.iter().enumerate() {
                if let Some(producer) = producers[input.slot] {
                    let (made_in, producer): (usize, &Step) =
                        (phase_numbers[producer], &steps[producer]);
                    phase = phase.max(made_in + 1);
                    uses[input.slot].is_read_in_place |=
                        step.action.reads_in_place(position, &producer.action);
                }
            }
            if step.action.is_barrier() {
                earliest = phase + 1;
            }
            phase_numbers.push(phase);
            producers[step.results.clone()].fill(Some(number));
        }
        for (position, output) in outputs.iter().enumerate() {
            uses[output.slot].output.get_or_insert(position);
        }
        for step in &mut steps {
            step.uses.copy_from_slice(&uses[step.results.clone()]);
        }

        let mut phases: Vec<Vec<Step>> = Vec::new();
        for (step, phase) in steps.into_iter().zip(phase_numbers) {
            phases.resize_with(phases.len().max(phase + 1), Vec::new);
            phases[phase].push(step);
        }
        // A step that uses no target is not worth a thread, so it joins another's stream.
        for phase in &mut phases {
            let shared = phase.iter().map(|step| step.target_ids.clone()).max();
            for step in phase.iter_mut().filter(|step| step.target_ids.is_empty()) {
                step.target_ids = shared.clone().unwrap_or_default();
            }
        }
        let mut is_read_later = vec![false; initial.len()];
        let inputs = phases
            .iter_mut()
            .flatten()
            .flat_map(|step| &mut step.inputs);
        for read in inputs.chain(&mut outputs).rev() {
            read.is_last = !std::mem::replace(&mut is_read_later[read.slot], true);
        }
        Self {
            initial,
            phases,
            outputs,
        }
    }

    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Binds the regions that are sure to run at these sizes.
    pub fn bind(&self, sizes: &Sizes) -> Result<()> {
        let actions = self.phases.iter().flatten().map(|step| &step.action);
        for action in actions.take_while(|action| !action.is_barrier()) {
            if let Action::Region(region) = action {
                region.prepare(sizes)?;
            }
        }
        Ok(())
    }

    /// Runs the module. The destinations are only preferences: a result may be anywhere.
    pub fn run(
        &self,
        inputs: Vec<RuntimeTensor>,
        sizes: &Sizes,
        destinations: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        context.check_cancellation()?;
        let mut sizes = Cow::Borrowed(sizes);
        let mut slots = self.initial.clone();
        for (slot, input) in slots.iter_mut().zip(inputs) {
            *slot = Some(input);
        }
        for phase in &self.phases {
            if (phase.iter().skip(1)).all(|step| step.target_ids == phase[0].target_ids) {
                for step in phase {
                    let inputs = fetch(&step.inputs, &mut slots)?;
                    let results = step.run(inputs, &sizes, destinations, context)?;
                    step.finish(results, &mut slots, &mut sizes);
                }
                continue;
            }
            let run_stream = |stream: Stream<'_>| -> Result<Vec<_>> {
                let run =
                    |(step, inputs): (&Step, _)| step.run(inputs, &sizes, destinations, context);
                stream.into_iter().map(run).collect()
            };
            let streams = streams(phase, &mut slots)?;
            let steps: Vec<_> = streams.iter().flatten().map(|(step, _)| *step).collect();
            let results = run_concurrently(streams, context, run_stream)?;
            for (step, results) in steps.into_iter().zip(results.into_iter().flatten()) {
                step.finish(results, &mut slots, &mut sizes);
            }
        }
        fetch(&self.outputs, &mut slots)
    }
}

/// Steps that one thread runs in turn, with their inputs.
type Stream<'a> = Vec<(&'a Step, Vec<RuntimeTensor>)>;

/// A stream for each set of targets that the steps of a phase use.
fn streams<'a>(phase: &'a [Step], slots: &mut [Option<RuntimeTensor>]) -> Result<Vec<Stream<'a>>> {
    let mut streams: BTreeMap<_, Stream<'a>> = BTreeMap::new();
    for step in phase {
        let job = (step, fetch(&step.inputs, slots)?);
        streams.entry(&step.target_ids).or_default().push(job);
    }
    Ok(streams.into_values().collect())
}

/// The ids of the targets that an operator of a placed module runs anything on.
fn target_ids(op: &Op) -> BTreeSet<usize> {
    if let Op::RunOnTarget { target_id, .. } = op {
        return [*target_id].into();
    }
    let nested = op.modules().into_iter().flat_map(|module| module.iter());
    nested
        .flat_map(|(_, instruction)| target_ids(&instruction.op))
        .collect()
}

fn fetch(reads: &[Read], slots: &mut [Option<RuntimeTensor>]) -> Result<Vec<RuntimeTensor>> {
    let fetch_one = |&Read { slot, is_last }: &Read| {
        let value = if is_last {
            slots[slot].take()
        } else {
            slots[slot].clone()
        };
        value.ok_or_else(|| error!(Internal, "slot {slot} is read while it is empty"))
    };
    try_map(reads, fetch_one)
}

impl Step {
    fn run(
        &self,
        inputs: Vec<RuntimeTensor>,
        sizes: &Sizes,
        outputs: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        let destinations: Vec<_> = self
            .uses
            .iter()
            .map(|usage| usage.destination(outputs))
            .collect();
        match &self.action {
            Action::Region(region) => region.run(inputs, sizes, destinations, context),
            Action::Control(control) => control.run(inputs, sizes, &destinations, context),
            Action::Host(call) => call.run(inputs, sizes, context),
        }
    }

    /// Stores the results in their slots, and any size that they define.
    fn finish(
        &self,
        results: Vec<RuntimeTensor>,
        slots: &mut [Option<RuntimeTensor>],
        sizes: &mut Cow<'_, Sizes>,
    ) {
        if let Action::Control(control) = &self.action
            && let Some(symbol) = control.defines()
        {
            let (Sizes(sizes), position) = (sizes.to_mut(), symbol.0 as usize);
            sizes.resize(sizes.len().max(position + 1), 0);
            sizes[position] = results[0].shape()[0] as i64;
        }
        for (slot, result) in slots[self.results.clone()].iter_mut().zip(results) {
            *slot = Some(result);
        }
    }
}
