//! A region compiled for its target, and the cache of its bindings to actual sizes.

use std::collections::{BTreeSet, HashSet};
use std::iter::repeat;
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{
    Argument, Dim, Error, ErrorKind, Module, Op, Result, SMALLEST_SYMBOLIC_SIZE, Sizes, Slice,
    Symbol, ValueId, ensure, error,
};
use tachylite_target::{Bound, Cancellation, Data, Destination, Executable};

use super::runtime_tensor::prefix_of;
use super::{Context, RuntimeTensor, try_map};
use crate::log::timed;
use crate::open_target::OpenTarget;
use crate::{KernelProfile, background};

/// A binding is cheap to make again, and may hold working memory.
const BINDINGS_KEPT: usize = 16;

/// A state that runs out of capacity gets twice what it needs, within these bounds. Each token reads all
/// of a KV cache, so one more copy in thousands of tokens is not worth more memory.
fn spare_rows(shape: &[usize]) -> usize {
    shape[0].clamp(128, 2048)
}

/// `==` would call `memcmp`. With AVX-512, that takes 150 ns on the dangling address of an empty list.
fn are_equal<T: PartialEq>(left: &[T], right: &[T]) -> bool {
    left.iter().eq(right)
}

pub(super) struct CompiledRegion {
    pub target: OpenTarget,
    body: Arc<Module>,
    executable: Arc<dyn Executable>,
    /// The symbols that the body mentions.
    symbols: Vec<Symbol>,
    /// The dims that must not be negative.
    lengths: BTreeSet<Dim>,
    /// Each slice with the size of its axis. A source guards neither these nor the lengths where
    /// they are nested in control flow or depend on data.
    slices: HashSet<(Slice, Dim)>,
    /// The position of each output that is written in place, and of its state among the inputs.
    in_place: Vec<(usize, usize)>,
    /// The most recently used is last.
    bindings: Mutex<Vec<Arc<Binding>>>,
}

struct Binding {
    /// The sizes of [`CompiledRegion::symbols`].
    sizes: Vec<i64>,
    input_shapes: Vec<Vec<usize>>,
    output_shapes: Vec<Vec<usize>>,
    bound: Box<dyn Bound>,
}

impl CompiledRegion {
    pub fn compile(target: &OpenTarget, body: &Arc<Module>, hints: &Sizes) -> Result<Self> {
        let (mut lengths, mut slices) = (BTreeSet::new(), HashSet::new());
        for (value, instruction) in body.iter() {
            lengths.extend(body.ty(value).shape.iter().cloned());
            if let Op::Slice(slice) = &instruction.op {
                let size = &body.ty(instruction.inputs[0]).shape[slice.axis];
                slices.insert((slice.clone(), size.clone()));
            }
        }
        let state_of = |(output, &value): (usize, &ValueId)| {
            let state = body[value]
                .inputs
                .first()
                .filter(|_| body[value].op.is_in_place())?;
            Some((output, body.parameters().binary_search(state).ok()?))
        };
        let outputs = body.outputs().iter().enumerate();
        let executable = timed(
            || target.compile(body, hints),
            |_| format!("lowered {:?} for {}", body.name(), target.name()),
        )?;
        Ok(Self {
            // A target with no buffers copies the state.
            in_place: outputs
                .filter(|_| target.allocator().is_some())
                .filter_map(state_of)
                .collect(),
            executable: executable.into(),
            target: target.clone(),
            body: body.clone(),
            symbols: Vec::from_iter(body.symbols()),
            lengths,
            slices,
            bindings: Mutex::default(),
        })
    }

    /// The body as the target lowered it.
    pub fn lowered(&self) -> &Module {
        self.executable.module()
    }

    pub fn prepare(&self, sizes: &Sizes) -> Result<()> {
        self.binding(sizes, None).map(drop)
    }

    /// Runs the body. An output goes to its destination only if the target can put it there.
    pub fn run(
        &self,
        mut inputs: Vec<RuntimeTensor>,
        sizes: &Sizes,
        mut destinations: Vec<Destination>,
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        let binding = self.binding(sizes, context.background_wait())?;
        let fits = |(input, shape): (&RuntimeTensor, &Vec<usize>)| are_equal(input.shape(), shape);
        ensure!(
            inputs.iter().zip(&binding.input_shapes).all(fits),
            Internal,
            "the inputs of {} do not have the shapes {:?}",
            self.body.name(),
            binding.input_shapes
        );
        let outputs = self.body.output_types().zip(&binding.output_shapes);
        for (destination, (ty, shape)) in destinations.iter_mut().zip(outputs) {
            if let Destination::Into(buffer) = destination
                && !(self.target.owns(buffer)
                    && (buffer.dtype(), buffer.shape()) == (ty.dtype, shape))
            {
                *destination = Destination::Host;
            }
        }
        if let Some(allocator) = self.target.allocator() {
            for &(output, input) in &self.in_place {
                let (state, shape) = (&inputs[input], &binding.output_shapes[output]);
                let longer =
                    state.extended(shape, spare_rows(shape), allocator, context.counters)?;
                inputs[input] =
                    RuntimeTensor::new(Data::Device(prefix_of(&longer, state.shape())?));
                destinations[output] = Destination::Into(longer);
            }
        }
        let inputs = try_map(inputs, |input| {
            input.into_input(&self.target, context.counters)
        })?;
        if let Some(profile) = &context.profile {
            // The lock keeps other regions from disturbing the times.
            let mut profile = profile.lock();
            let times = binding.bound.profile(&inputs)?.into_iter();
            profile.extend(times.map(|time| KernelProfile::new(time, self.target.name())));
        }
        let wrap = |result: Data| {
            if self.target.is_device() && matches!(result, Data::Host(_)) {
                context.counters.count_copy(&result);
            }
            RuntimeTensor::new(result)
        };
        context.check_cancellation()?;
        let results = (binding.bound).run(&inputs, &destinations, context.cancellation);
        let results = results.map_err(|error| self.explain_out_of_memory(error, sizes))?;
        Ok(results.into_iter().map(wrap).collect())
    }

    /// Adds the largest result of a kernel, and its node, to an out-of-memory error. A target allocates
    /// many tensors at once, so it cannot name one itself.
    fn explain_out_of_memory(&self, error: Error, sizes: &Sizes) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let instructions = self.lowered().iter().map(|(_, instruction)| instruction);
        let largest = instructions
            .filter(|instruction| matches!(instruction.op, Op::Fused(_)))
            .flat_map(|kernel| kernel.ty.tensors().iter().zip(repeat(&kernel.origin)))
            .max_by_key(|(ty, _)| ty.bytes(sizes).ok());
        match largest.map(|(ty, origin)| (ty.dtype, ty.shape.evaluate(sizes), origin)) {
            Some((dtype, Ok(shape), Some(origin))) => error!(
                OutOfMemory,
                "{error}; the largest result is {dtype}{shape:?}, of {origin}"
            ),
            _ => error,
        }
    }

    fn binding(
        &self,
        sizes: &Sizes,
        background_wait: Option<&Cancellation>,
    ) -> Result<Arc<Binding>> {
        let own_sizes = try_map(&self.symbols, |symbol| symbol.evaluate(sizes))?;
        {
            let mut bindings = self.bindings.lock();
            if let Some(position) = bindings
                .iter()
                .rposition(|binding| are_equal(&binding.sizes, &own_sizes))
            {
                tracing::trace!("binding cache hit: {:?} at {own_sizes:?}", self.body.name());
                bindings[position..].rotate_left(1);
                return Ok(bindings[bindings.len() - 1].clone());
            }
        }
        let binding = timed(
            || self.bind(own_sizes, sizes, background_wait),
            |binding| {
                format!(
                    "bound {:?} to the sizes {:?}",
                    self.body.name(),
                    binding.sizes
                )
            },
        );
        let binding = binding.map_err(|error| self.explain_out_of_memory(error, sizes))?;
        let mut bindings = self.bindings.lock();
        if bindings.len() == BINDINGS_KEPT {
            bindings.remove(0);
        }
        Ok(bindings.push_mut(Arc::new(binding)).clone())
    }

    fn bind(
        &self,
        own_sizes: Vec<i64>,
        sizes: &Sizes,
        background_wait: Option<&Cancellation>,
    ) -> Result<Binding> {
        self.check_sizes(sizes)?;
        // Only a size that depends on data can be too small for the executable.
        let exact = (own_sizes.iter().any(|&size| size < SMALLEST_SYMBOLIC_SIZE)).then(|| {
            let actual = |dim: &Dim| dim.evaluate(sizes).map_or_else(|_| dim.clone(), Dim::from);
            (self.target.clone(), self.body.map_dims(&actual))
        });
        let (is_exact, executable) = (exact.is_some(), self.executable.clone());
        let bind = move |sizes: &Sizes| match exact {
            Some((target, exact)) => target.compile(&exact, sizes)?.bind(sizes),
            None => executable.bind(sizes),
        };
        let bound = match background_wait {
            Some(cancellation) if is_exact || self.executable.bind_will_compile(sizes)? => {
                let sizes = sizes.clone();
                background::run(cancellation, move || bind(&sizes))?
            }
            _ => bind(sizes)?,
        };
        let shapes = |values: &[_]| -> Result<_> {
            let shape = |&value| self.body.ty(value).shape.evaluate(sizes);
            values.iter().map(shape).collect()
        };
        Ok(Binding {
            sizes: own_sizes,
            input_shapes: shapes(self.body.parameters())?,
            output_shapes: shapes(self.body.outputs())?,
            bound,
        })
    }

    fn check_sizes(&self, sizes: &Sizes) -> Result<()> {
        for length in &self.lengths {
            let length = length.evaluate(sizes)?;
            ensure!(
                length >= 0,
                InvalidInput,
                "the input is too small: an axis would have {length} positions"
            );
        }
        for (slice, size) in &self.slices {
            let (start, length) = (slice.start.evaluate(sizes)?, slice.length.evaluate(sizes)?);
            let last = start.saturating_add((length - 1).saturating_mul(slice.step));
            let size = size.evaluate(sizes)?;
            ensure!(
                length == 0
                    || [start, last]
                        .iter()
                        .all(|position| (0..size).contains(position)),
                InvalidInput,
                "cannot slice positions {start} to {last} from an axis of {size}"
            );
        }
        Ok(())
    }
}
