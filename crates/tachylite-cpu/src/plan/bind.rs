//! Binding: each kernel's launches at actual sizes, and the memory plan.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Constant, DType, Dim, Module, Result, Sizes, Symbol, TensorType};
use tachylite_target::{self as target, Bound, Executable, Kernel, MemoryPlan, Schedule};

use super::compile::CompiledModule;
use super::run::Binding;
use super::runtime::Runtime;
use crate::base::memory::ALIGNMENT;
use crate::base::view::{Place, Shaped};
use crate::kernels::binder::{Binder, Buffer, Launches};
use crate::kernels::{self, depth_first};

/// A compiled module, ready to be bound.
pub struct CpuExecutable {
    module: Module,
    compiled: Arc<CompiledModule>,
    /// For each kernel.
    memos: Mutex<Vec<Memo>>,
}

/// A kernel as it was last bound. A language model is bound anew for every token, though most of
/// its kernels never see the size that changes.
struct Memo {
    /// The symbols that the kernel and its buffers depend on.
    symbols: Vec<Symbol>,
    /// Their values, and the launches for those.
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

    /// The kernel's launches, which `bind` makes unless the last ones still serve.
    fn launches(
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
        let serves = |(known, launches): &(Vec<i64>, Launches)| {
            values().eq(known.iter().copied())
                && (launches.lifetimes.is_empty() || launches.first_buffer == first_buffer)
        };
        let bound = match self.bound.take().filter(serves) {
            Some(bound) => bound,
            None => {
                let mut launches = Launches {
                    first_buffer,
                    ..Launches::default()
                };
                bind(&mut launches)?;
                (values().collect(), launches)
            }
        };
        Ok(&self.bound.insert(bound).1)
    }
}

impl CpuExecutable {
    pub fn new(runtime: Arc<Runtime>, module: Module, hints: &Sizes) -> Result<Self> {
        let compiled = Arc::new(CompiledModule::new(runtime, &module, hints)?);
        let schedule = &compiled.schedule;
        let memos = (schedule.kernels.iter()).map(|kernel| Memo::new(kernel, schedule));
        Ok(Self {
            module,
            memos: Mutex::new(memos.collect()),
            compiled,
        })
    }
}

fn is_iota(constant: &Constant) -> bool {
    // More than constant folding makes, and few enough to read whenever a kernel is bound.
    const LONGEST: usize = 1 << 15;

    let counts = |numbers: &[i64]| numbers.iter().copied().eq(0..numbers.len() as i64);
    constant.dtype() == DType::I64
        && constant.count() <= LONGEST
        && matches!(constant.stored(), Ok(Some(tensor)) if tensor.as_slice().is_ok_and(counts))
}

impl Executable for CpuExecutable {
    fn module(&self) -> &Module {
        &self.module
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        let CompiledModule {
            runtime,
            schedule,
            uses,
            weights,
            ..
        } = &*self.compiled;
        let shaped = |types: &[TensorType]| {
            let shaped = |ty: &TensorType| {
                // Measuring a type checks that its size can be addressed.
                ty.bytes(sizes)?;
                Ok((ty.dtype, ty.shape.evaluate(sizes)?))
            };
            types.iter().map(shaped).collect::<Result<Vec<Shaped>>>()
        };
        let (inputs, outputs) = (shaped(&schedule.inputs)?, shaped(&schedule.outputs)?);
        let mut launches = Launches {
            lifetimes: schedule.lifetimes(sizes)?,
            ..Launches::default()
        };
        let mut launch_ends = Vec::with_capacity(schedule.kernels.len());
        let mut algorithms = Vec::with_capacity(schedule.kernels.len());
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
                        launches.lifetimes[index].bytes / dtype.bytes_for(1),
                    ),
                    target::Buffer::Constant(constant) => weight
                        .map_or((Place::Nowhere, 0), |index| {
                            (Place::Weight(index), constant.count())
                        }),
                };
                let is_iota =
                    matches!(buffer, target::Buffer::Constant(constant) if is_iota(constant));
                Buffer {
                    place,
                    dtype,
                    len,
                    is_iota,
                }
            };
            let bind = |launches: &mut Launches| {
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
                    compression: uses
                        .packed
                        .and_then(|(index, _)| weights[index].compression()),
                    all_weights: self.compiled.all_weights,
                    microkernels: &*runtime.microkernels,
                    threads: runtime.pool.size(),
                    step: kernel.step,
                    launches,
                    taken: 0,
                })
            };
            let bound = memo.launches(sizes, launches.buffers(), bind);
            let bound = bound.map_err(|error| error.context(&kernel.origin))?;
            launches.append(bound);
            algorithms.push(bound.algorithm);
            launch_ends.push(launches.list.len());
        }
        let threads = runtime.pool.size();
        depth_first::form_chains(
            &schedule.kernels,
            &launch_ends,
            &mut launches,
            sizes,
            threads,
        )?;
        let mut next_streaming = Vec::with_capacity(launches.list.len());
        for (number, launch) in launches.list.iter().enumerate() {
            if launch.chunks() > 1 && launch.streams(0..1).is_some() {
                next_streaming.resize(number + 1, number);
            }
        }
        Ok(Box::new(Binding {
            next_streaming,
            compiled: self.compiled.clone(),
            sizes: sizes.clone(),
            inputs,
            outputs,
            memory: MemoryPlan::new(&launches.lifetimes, ALIGNMENT)?,
            scratch: launches.scratch,
            workers: launches.workers().min(threads),
            chunks: launches.list.iter().map(|launch| launch.chunks()).collect(),
            lifetimes: launches.lifetimes,
            launches: launches.list,
            launch_ends,
            algorithms,
        }))
    }
}
