//! A lowered module as kernels over buffers.

use std::sync::Arc;

use tachylite_ir::{Constant, Fused, Module, Op, Result, Sizes, TensorType, bail, ensure};

use crate::{Lifetime, MemoryPlan};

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
    /// What its stores write, in order. These never overlap its inputs.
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
    /// The step that writes it.
    pub first_step: usize,
    /// The last step that reads it.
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
    /// The types of the results, each of which exactly one store writes.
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
        let output_positions = output_positions(module)?;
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
                Op::Fused(fused) => {
                    let step = match order {
                        Order::Sequential => schedule.kernels.len(),
                        Order::Levels => inputs().map(|input| input.1).max().unwrap_or(0),
                    };
                    let stores = fused.stores.iter().zip(&output_positions[value.index()]);
                    let outputs: Vec<_> = stores
                        .map(|(store, position)| match position {
                            Some(position) => Buffer::Output(*position),
                            None => schedule.add_temporary(&store.ty, step),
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
        for input in &kernel.inputs {
            if let Buffer::Temporary(index) = input {
                let last_step = &mut self.temporaries[*index].last_step;
                *last_step = kernel.step.max(*last_step);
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

    /// The lifetime of each temporary at the given sizes. A target may append its own scratch
    /// memory before making a [`MemoryPlan`].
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

    /// Places the temporaries in one arena.
    pub fn plan_memory(&self, sizes: &Sizes, alignment: usize) -> Result<MemoryPlan> {
        MemoryPlan::new(&self.lifetimes(sizes)?, alignment)
    }
}

/// For each member of each value, the position among the module's outputs that it fills.
fn output_positions(module: &Module) -> Result<Vec<Vec<Option<usize>>>> {
    let mut positions: Vec<_> = (module.iter())
        .map(|(_, instruction)| vec![None; instruction.ty.tensors().len()])
        .collect();
    for (position, &output) in module.outputs().iter().enumerate() {
        let (kernel, member) = match module[output].op {
            Op::GetTupleElem { index } => (module[output].inputs[0], index),
            _ => (output, 0),
        };
        let taken = positions[kernel.index()][member].replace(position);
        ensure!(
            taken.is_none() && matches!(module[kernel].op, Op::Fused(_)),
            Internal,
            "no kernel writes output {position}"
        );
    }
    Ok(positions)
}
