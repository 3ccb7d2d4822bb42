//! A lowered module with its weights packed, and how it is bound to sizes.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Constant, Dim, Module, Op, Result, Sizes, Symbol, TensorType};
use tachylite_target::{self as target, Bound, Executable, Kernel, MemoryPlan, Order, Schedule};

use crate::base::memory::ALIGNMENT;
use crate::base::view::Place;
use crate::kernels;
use crate::kernels::binder::{Binder, Buffer, Launches};
use crate::plan::in_place::overwrite_spent_inputs;
use crate::plan::run::{Plan, Shaped};
use crate::target::Engine;
use crate::weights::{Format, Request, Weight};

/// A module compiled for any sizes.
pub struct Compiled {
    module: Module,
    kernels: Arc<Kernels>,
    /// The elements of all the weights.
    all_weights: usize,
    /// For each kernel.
    memos: Mutex<Vec<Memo>>,
}

/// A kernel as it was last bound. A language model is bound anew for every token, though most of
/// its kernels never see the size that changes.
struct Memo {
    /// The symbols that the kernel and its buffers depend on.
    symbols: Vec<Symbol>,
    /// Their values, and the phases for those.
    bound: Option<(Vec<i64>, Launches)>,
}

impl Memo {
    fn new(kernel: &Kernel, schedule: &Schedule) -> Self {
        let symbols = RefCell::new(BTreeSet::new());
        let note = |dim: &Dim| {
            symbols.borrow_mut().extend(dim.symbols());
            dim.clone()
        };
        let _ = kernel.fused.map_dims(&note);
        for buffer in kernel.inputs.iter().chain(&kernel.outputs) {
            let _ = schedule.ty(buffer).map_dims(&note);
        }
        Self {
            symbols: Vec::from_iter(symbols.into_inner()),
            bound: None,
        }
    }

    /// The kernel's phases, which `bind` makes unless the last ones still serve.
    fn phases(
        &mut self,
        sizes: &Sizes,
        first_buffer: usize,
        bind: impl FnOnce(&mut Launches) -> Result<()>,
    ) -> Result<&Launches> {
        let values = || {
            self.symbols
                .iter()
                .filter_map(|symbol| sizes.0.get(symbol.0 as usize).copied())
        };
        let serves = |(known, phases): &(Vec<i64>, Launches)| {
            values().eq(known.iter().copied())
                && (phases.lifetimes.is_empty() || phases.first_buffer == first_buffer)
        };
        let bound = match self.bound.take().filter(serves) {
            Some(bound) => bound,
            None => {
                let mut phases = Launches {
                    first_buffer,
                    ..Launches::default()
                };
                bind(&mut phases)?;
                (values().collect(), phases)
            }
        };
        Ok(&self.bound.insert(bound).1)
    }
}

/// What every binding of a module shares.
pub struct Kernels {
    pub engine: Arc<Engine>,
    pub schedule: Schedule,
    pub weights: Vec<Weight>,
    pub uses: Vec<WeightUses>,
}

/// The weights of one kernel, as positions among the module's.
pub struct WeightUses {
    /// For each input that is a constant and is read in row-major order.
    inputs: Vec<Option<usize>>,
    /// For the second operand, if it is packed.
    pub packed: Option<(usize, Format)>,
}

/// The distinct weights of a module, in the order that kernels first need them.
#[derive(Default)]
struct Requests {
    list: Vec<Request>,
    positions: HashMap<Request, usize>,
}

impl Requests {
    fn add(&mut self, constant: &Constant, shape: &[usize], format: Format) -> usize {
        let request = Request {
            constant: constant.clone(),
            shape: shape.to_vec(),
            format,
        };
        *self.positions.entry(request).or_insert_with_key(|request| {
            self.list.push(request.clone());
            self.list.len() - 1
        })
    }

    fn add_packed(
        &mut self,
        kernel: &Kernel,
        hints: &Sizes,
        engine: &Engine,
    ) -> Option<(usize, Format)> {
        let operand = kernel.fused.operands.get(1)?;
        let ((input, layout), shape) = (operand.expr.as_load()?, operand.shape.as_constant()?);
        let target::Buffer::Constant(constant) = &kernel.inputs[input] else {
            return None;
        };
        if !layout.is_contiguous() || constant.count() != shape.iter().product() {
            return None;
        }
        let format = Format::choose(&kernel.fused, &shape, hints, &*engine.microkernels)?;
        Some((self.add(constant, &shape, format), format))
    }

    fn add_kernel(&mut self, kernel: &Kernel, hints: &Sizes, engine: &Engine) -> WeightUses {
        let (fused, packed) = (&kernel.fused, self.add_packed(kernel, hints, engine));
        let mut formats = vec![None; kernel.inputs.len()];
        for (position, expr) in fused.exprs().enumerate() {
            let is_table =
                position == 0 && matches!(fused.anchor, Some(Op::Gather { .. })) && expr.len() == 1;
            for (input, _) in expr.loads().filter(|_| position != 1 || packed.is_none()) {
                formats[input] = Some(if is_table {
                    Format::Table
                } else {
                    Format::Plain
                });
            }
        }
        let add = |(buffer, format): (&target::Buffer, Option<Format>)| match buffer {
            target::Buffer::Constant(constant) => {
                Some(self.add(constant, constant.shape(), format?))
            }
            _ => None,
        };
        WeightUses {
            inputs: kernel.inputs.iter().zip(formats).map(add).collect(),
            packed,
        }
    }
}

impl Compiled {
    pub fn new(engine: Arc<Engine>, module: Module, hints: &Sizes) -> Result<Self> {
        let mut schedule = Schedule::new(&module, Order::Sequential)?;
        overwrite_spent_inputs(&mut schedule);
        let mut requests = Requests::default();
        let uses = schedule
            .kernels
            .iter()
            .map(|kernel| requests.add_kernel(kernel, hints, &engine))
            .collect();
        let weights = engine
            .weights
            .get(&requests.list, &*engine.microkernels, &engine.pool)?;
        let memos = schedule
            .kernels
            .iter()
            .map(|kernel| Memo::new(kernel, &schedule));
        Ok(Self {
            module,
            all_weights: (requests.list.iter().map(|request| request.constant.count()))
                .fold(0, usize::saturating_add),
            memos: Mutex::new(memos.collect()),
            kernels: Arc::new(Kernels {
                engine,
                schedule,
                weights,
                uses,
            }),
        })
    }
}

impl Executable for Compiled {
    fn module(&self) -> &Module {
        &self.module
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        let Kernels {
            engine,
            schedule,
            uses,
            ..
        } = &*self.kernels;
        let shaped = |types: &[TensorType]| {
            let shaped = |ty: &TensorType| {
                // Measuring a type checks that its size can be addressed.
                ty.bytes(sizes)?;
                Ok((ty.dtype, ty.shape.evaluate(sizes)?))
            };
            types.iter().map(shaped).collect::<Result<Vec<Shaped>>>()
        };
        let (inputs, outputs) = (shaped(&schedule.inputs)?, shaped(&schedule.outputs)?);
        let mut phases = Launches {
            lifetimes: schedule.lifetimes(sizes)?,
            ..Launches::default()
        };
        let mut phase_ends = Vec::with_capacity(schedule.kernels.len());
        for ((kernel, uses), memo) in schedule
            .kernels
            .iter()
            .zip(uses)
            .zip(&mut *self.memos.lock())
        {
            let resolve = |buffer: &target::Buffer, weight: Option<usize>| {
                let dtype = schedule.ty(buffer).dtype;
                let (place, len) = match buffer {
                    &target::Buffer::Input(index) => {
                        (Place::Input(index), inputs[index].1.iter().product())
                    }
                    &target::Buffer::Output(index) => {
                        (Place::Output(index), outputs[index].1.iter().product())
                    }
                    &target::Buffer::Temporary(index) => (
                        Place::Arena(index),
                        phases.lifetimes[index].bytes / dtype.bytes_for(1),
                    ),
                    target::Buffer::Constant(constant) => weight
                        .map_or((Place::Nowhere, 0), |index| {
                            (Place::Weight(index), constant.count())
                        }),
                };
                Buffer { place, dtype, len }
            };
            let bind = |phases: &mut Launches| {
                kernels::bind(&mut Binder {
                    fused: &kernel.fused,
                    shape: kernel.fused.shape.evaluate(sizes)?,
                    sizes,
                    inputs: kernel
                        .inputs
                        .iter()
                        .zip(&uses.inputs)
                        .map(|(buffer, &weight)| resolve(buffer, weight))
                        .collect(),
                    outputs: kernel
                        .outputs
                        .iter()
                        .map(|buffer| resolve(buffer, None))
                        .collect(),
                    weight: uses
                        .packed
                        .map(|(index, format)| (Place::Weight(index), format)),
                    all_weights: self.all_weights,
                    microkernels: &*engine.microkernels,
                    threads: engine.pool.size(),
                    step: kernel.step,
                    phases,
                    taken: 0,
                })
            };
            let bound = memo.phases(sizes, phases.buffers(), bind);
            phases.append(bound.map_err(|error| error.context(&kernel.origin))?);
            phase_ends.push(phases.list.len());
        }
        let threads = engine.pool.size();
        kernels::form_chains(&schedule.kernels, &phase_ends, &mut phases, sizes, threads)?;
        Ok(Box::new(Plan {
            kernels: self.kernels.clone(),
            sizes: sizes.clone(),
            inputs,
            outputs,
            memory: MemoryPlan::new(&phases.lifetimes, ALIGNMENT)?,
            scratch: phases.scratch,
            workers: phases.workers().min(threads),
            chunks: phases.list.iter().map(|phase| phase.chunks()).collect(),
            phases: phases.list,
            phase_ends,
        }))
    }
}
