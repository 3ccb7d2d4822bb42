//! Scheduling and buffer assignment: a lowered module as ordered kernels over numbered buffers.

use std::collections::HashMap;
use std::sync::Arc;

use tachylite_ir::{Constant, Fused, Module, Op, Result, Sizes, TensorType, ValueId, bail, ensure};

use crate::Lifetime;

/// Memory that a kernel reads or writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The argument at this position.
    Input(usize),
    /// A weight.
    Constant(Constant),
    /// The result at this position. Later kernels may read it.
    Output(usize),
    /// The entry of [`Schedule::temporaries`] at this position.
    Temporary(usize),
}

/// One launch.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// What it computes.
    pub fused: Arc<Fused>,
    /// What its loads read, by input number.
    pub inputs: Vec<Buffer>,
    /// What its stores write, in order. Several kernels may each write a part of one buffer, and
    /// read other parts of it, but no kernel writes an element that it reads.
    pub outputs: Vec<Buffer>,
    /// The step in which it runs. Kernels of one step are independent of each other.
    pub step: usize,
    /// The node of the model that it came from; may be empty.
    pub origin: String,
}

/// Memory that is needed only during a run.
#[derive(Clone, Debug)]
pub struct Temporary {
    /// What it holds.
    pub ty: TensorType,
    /// The first step that writes it.
    pub first_step: usize,
    /// The last step that reads or writes it.
    pub last_step: usize,
}

/// How kernels are gathered into steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// One kernel in each step, in the module's order.
    Sequential,
    /// Each kernel in the first step after those it depends on, for the fewest barriers.
    Levels,
}

/// The kernels of a module in the order they run, and the buffers between them.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// The types of the arguments.
    pub inputs: Vec<TensorType>,
    /// The types of the results, each element of which exactly one store writes, unless it is
    /// in the state of an [`Op::Append`] or an [`Op::ScatterInPlace`].
    pub outputs: Vec<TensorType>,
    /// The intermediate results.
    pub temporaries: Vec<Temporary>,
    /// The kernels, sorted by step.
    pub kernels: Vec<Kernel>,
}

impl Schedule {
    /// Schedules a module that has been lowered to fused kernels.
    pub fn new(module: &Module, order: Order) -> Result<Self> {
        let mut schedule = Self {
            inputs: module.parameter_types().map(|(_, ty)| ty.clone()).collect(),
            outputs: module.output_types().cloned().collect(),
            temporaries: Vec::new(),
            kernels: Vec::new(),
        };
        let assemblies = assemblies(module);
        let mut buffers = output_buffers(module, &assemblies)?;
        // For each value: its buffers, and the first step that may read them.
        let mut values: Vec<(Vec<Buffer>, usize)> = Vec::with_capacity(module.len());
        let mut inputs_seen = 0;
        for (value, instruction) in module.iter() {
            let inputs = || (instruction.inputs.iter()).map(|input| &values[input.index()]);
            let entry = match &instruction.op {
                Op::Parameter { .. } => {
                    inputs_seen += 1;
                    (vec![Buffer::Input(inputs_seen - 1)], 0)
                }
                Op::Literal(constant) => (vec![Buffer::Constant(constant.clone())], 0),
                Op::GetTupleElem { index } => {
                    let (members, ready) = &values[instruction.inputs[0].index()];
                    (vec![members[*index].clone()], *ready)
                }
                Op::Assemble => {
                    let ready = inputs().map(|part| part.1).max().unwrap_or(0);
                    let assembly = inputs().next_back().map(|part| part.0.clone());
                    let assembly = assembly.unwrap_or_default();
                    ensure!(
                        !is_parameter(module, instruction.inputs[0])
                            || matches!(assembly[..], [Buffer::Output(_)]),
                        Internal,
                        "{value} continues a state, but is not an output"
                    );
                    (assembly, ready)
                }
                Op::Fused(fused) => {
                    let step = match order {
                        Order::Sequential => schedule.kernels.len(),
                        Order::Levels => inputs().map(|input| input.1).max().unwrap_or(0),
                    };
                    let stores = fused.stores.iter().enumerate();
                    let outputs: Vec<_> = stores
                        .map(|(member, store)| {
                            let assembly = assemblies.get(&(value, member)).copied();
                            (buffers.entry(assembly.unwrap_or((value, member))))
                                .or_insert_with(|| schedule.add_temporary(&store.ty, step))
                                .clone()
                        })
                        .collect();
                    let origin = instruction.origin.as_ref();
                    schedule.add_kernel(Kernel {
                        fused: fused.clone(),
                        inputs: inputs().map(|input| input.0[0].clone()).collect(),
                        outputs: outputs.clone(),
                        step,
                        origin: origin.map(ToString::to_string).unwrap_or_default(),
                    });
                    (outputs, step + 1)
                }
                other => bail!(Internal, "{value} = {} was not lowered", other.name()),
            };
            values.push(entry);
        }
        schedule.kernels.sort_by_key(|kernel| kernel.step);
        Ok(schedule)
    }

    fn add_temporary(&mut self, ty: &TensorType, step: usize) -> Buffer {
        self.temporaries.push(Temporary {
            ty: ty.clone(),
            first_step: step,
            last_step: step,
        });
        Buffer::Temporary(self.temporaries.len() - 1)
    }

    fn add_kernel(&mut self, kernel: Kernel) {
        for buffer in kernel.inputs.iter().chain(&kernel.outputs) {
            if let Buffer::Temporary(index) = buffer {
                let temporary = &mut self.temporaries[*index];
                temporary.first_step = kernel.step.min(temporary.first_step);
                temporary.last_step = kernel.step.max(temporary.last_step);
            }
        }
        self.kernels.push(kernel);
    }

    /// The type of what a buffer holds.
    pub fn ty<'a>(&'a self, buffer: &'a Buffer) -> &'a TensorType {
        match buffer {
            Buffer::Input(index) => &self.inputs[*index],
            Buffer::Constant(constant) => constant.ty(),
            Buffer::Output(index) => &self.outputs[*index],
            Buffer::Temporary(index) => &self.temporaries[*index].ty,
        }
    }

    /// For each [`Op::ScatterInPlace`], the positions of the input and the output that share memory.
    pub fn scattered_states(&self) -> impl Iterator<Item = (usize, usize)> {
        let scatters = self.kernels.iter();
        let scatters = scatters.filter(|kernel| kernel.fused.anchor == Some(Op::ScatterInPlace));
        scatters.filter_map(|kernel| match (&kernel.inputs[0], &kernel.outputs[0]) {
            (&Buffer::Input(input), &Buffer::Output(output)) => Some((input, output)),
            _ => None,
        })
    }

    /// The lifetime of each temporary at the given sizes. A target may append its own scratch
    /// memory before making a [`MemoryPlan`](crate::MemoryPlan).
    pub fn lifetimes(&self, sizes: &Sizes) -> Result<Vec<Lifetime>> {
        let lifetime = |temporary: &Temporary| {
            Ok(Lifetime {
                bytes: temporary.ty.bytes(sizes)?,
                first_step: temporary.first_step,
                last_step: temporary.last_step,
            })
        };
        self.temporaries.iter().map(lifetime).collect()
    }
}

/// An instruction, and the position of a tensor among its results.
type Member = (ValueId, usize);

fn member(module: &Module, value: ValueId) -> Member {
    match module[value].op {
        Op::GetTupleElem { index } => (module[value].inputs[0], index),
        _ => (value, 0),
    }
}

/// A parameter among the parts of an assembly is a state, which is in place before the run.
fn is_parameter(module: &Module, value: ValueId) -> bool {
    matches!(module[value].op, Op::Parameter { .. })
}

/// For each tensor that is a part of an assembly, the outermost assembly, whose buffer it shares.
fn assemblies(module: &Module) -> HashMap<Member, Member> {
    let mut assemblies = HashMap::new();
    for (value, instruction) in module.iter().rev() {
        if instruction.op == Op::Assemble {
            let parts = instruction.inputs.iter().copied();
            let parts = parts.filter(|&part| !is_parameter(module, part));
            let parts = parts.map(|part| member(module, part));
            let aliases: Vec<_> = parts.chain([(value, 0)]).collect();
            let known = aliases.iter().find_map(|alias| assemblies.get(alias));
            let assembly = known.copied().unwrap_or((value, 0));
            assemblies.extend(aliases.into_iter().map(|alias| (alias, assembly)));
        }
    }
    assemblies
}

/// The buffer of each tensor that is an output of the module.
fn output_buffers(
    module: &Module,
    assemblies: &HashMap<Member, Member>,
) -> Result<HashMap<Member, Buffer>> {
    let mut buffers = HashMap::new();
    for (position, &output) in module.outputs().iter().enumerate() {
        let output = member(module, output);
        let is_written = matches!(module[output.0].op, Op::Fused(_) | Op::Assemble)
            && assemblies
                .get(&output)
                .is_none_or(|assembly| *assembly == output);
        let taken = buffers.insert(output, Buffer::Output(position));
        ensure!(
            is_written && taken.is_none(),
            Internal,
            "no kernel writes output {position}"
        );
    }
    Ok(buffers)
}
