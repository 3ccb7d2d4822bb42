//! The memory of a paged KV cache: one pool for each of the model's states, on the target that writes it.

use std::sync::{Arc, Weak};

use tachylite_ir::{
    Argument, DType, Dim, Module, Op, Result, ScalarOp, Sizes, Symbol, Tensor, TensorMut,
    TensorType, ValueId, ensure, error,
};
use tachylite_target::{Data, Destination};

use super::blocks::BLOCK_SIZE;
use super::prediction::PREDICTIONS;
use super::step::TABLES;
use crate::engine::CompiledPlan;
use crate::execute::{Block, Context, Counters, RuntimeTensor};
use crate::open_target::OpenTarget;
use crate::state::{Pair, first_rows};

/// The rows of the pools.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Capacity {
    /// In a pool of keys or values, in blocks.
    pub blocks: usize,
    /// In a pool of recurrent states.
    pub states: usize,
}

impl Capacity {
    /// Every size of a plan is at least 2.
    fn covering(self, needed: Self) -> Self {
        Self {
            blocks: self.blocks.max(needed.blocks).max(2),
            states: self.states.max(needed.states).max(2),
        }
    }

    /// Growing copies the pools, and needs a new binding. Each token reads the whole of its sequence's
    /// cache, so one more copy in thousands of tokens is not worth more memory than this.
    fn with_spare(self, before: Self) -> Self {
        let grown = |size: usize, before, least, most: usize| match size > before {
            true => size + size.clamp(least, most.max(size / 8)),
            false => size,
        };
        Self {
            blocks: grown(self.blocks, before.blocks, 4, 32),
            states: grown(self.states, before.states, 1, 4),
        }
    }
}

struct Pool {
    data: Data,
    target_id: usize,
    /// Whether it has keys or values.
    has_blocks: bool,
}

impl Pool {
    fn rows(&self, capacity: Capacity) -> usize {
        match self.has_blocks {
            true => capacity.blocks * BLOCK_SIZE,
            false => capacity.states,
        }
    }

    /// Moves the pool to its target if it is elsewhere, and adds rows of zeros up to the capacity.
    fn grow(&mut self, capacity: Capacity, target: &OpenTarget, counters: &Counters) -> Result<()> {
        let shape = [&[self.rows(capacity)], &self.data.shape()[1..]].concat();
        self.data = match target.allocator() {
            Some(allocator) => {
                let pool = RuntimeTensor::borrowed(self.data.clone());
                Data::Device(pool.extended(&shape, 0, allocator, counters)?)
            }
            None if shape == self.data.shape() => return Ok(()),
            None => {
                let (old, mut new) = (
                    self.data.contents()?,
                    TensorMut::zeroed(self.data.dtype(), shape)?,
                );
                new.as_bytes_mut()[..old.as_bytes().len()].copy_from_slice(old.as_bytes());
                Data::Host(new.freeze())
            }
        };
        Ok(())
    }

    /// Cuts the pool back to a capacity, and gives up the rest of its memory if it can.
    fn shrink(&mut self, capacity: Capacity, target: &OpenTarget) -> Result<()> {
        if self.rows(capacity) == self.data.shape()[0] {
            return Ok(());
        }
        self.data = first_rows(&self.data, self.rows(capacity))?;
        if let (Data::Device(old), Some(allocator)) = (&self.data, target.allocator())
            && let Ok(new) = allocator.allocate(old.dtype(), old.shape())
        {
            allocator.copy(old, &new)?;
            self.data = Data::Device(new);
        }
        Ok(())
    }
}

/// The pools of a session, in the order of the model's pairs. There are none before the first step.
#[derive(Default)]
pub(super) struct Pools {
    pools: Vec<Pool>,
    pub capacity: Capacity,
    /// The plan that they have last been made ready for.
    ready_for: Weak<CompiledPlan>,
    /// The plan that copies blocks, for the targets that the pools are on.
    copier: Option<Block>,
}

impl Pools {
    /// Gives every pool at least the rows that are needed, on the target where the plan writes it.
    pub fn prepare(
        &mut self,
        plan: &Arc<CompiledPlan>,
        pairs: &[Pair],
        needed: Capacity,
        counters: &Counters,
    ) -> Result<()> {
        let exact = self.capacity.covering(needed);
        if exact == self.capacity && self.ready_for.as_ptr() == Arc::as_ptr(plan) {
            return Ok(());
        }
        self.ready_for = Weak::new();
        self.assign(plan, pairs)?;
        let ample = exact.with_spare(self.capacity);
        if ample == exact || self.grow(ample, &plan.targets, counters).is_err() {
            self.grow(exact, &plan.targets, counters).map_err(|error| {
                let positions = exact.blocks * BLOCK_SIZE;
                error.context(format_args!("a KV cache of {positions} positions in all"))
            })?;
        }
        self.ready_for = Arc::downgrade(plan);
        Ok(())
    }

    /// Notes the target on which the plan writes each pool, and makes any that is missing.
    fn assign(&mut self, plan: &CompiledPlan, pairs: &[Pair]) -> Result<()> {
        let types = plan.module.parameter_types().skip(TABLES);
        for (number, (pair, (_, ty))) in pairs.iter().zip(types).enumerate() {
            let target_id = (plan.target_id_of(PREDICTIONS + number))
                .ok_or_else(|| error!(Internal, "no target writes the pool of {}", pair.port))?;
            let shape = ty.shape.with(0, 0).evaluate(&Sizes::default())?;
            if self.pools.len() == number {
                self.pools.push(Pool {
                    data: Data::Host(TensorMut::zeroed(ty.dtype, &shape[..])?.freeze()),
                    target_id,
                    has_blocks: pair.axis.is_some(),
                });
            }
            let pool = &mut self.pools[number];
            ensure!(
                pool.data.dtype() == ty.dtype && pool.data.shape()[1..] == shape[1..],
                Unsupported,
                "the rows of {} differ in type from one step to another",
                pair.port
            );
            if std::mem::replace(&mut pool.target_id, target_id) != target_id {
                self.copier = None;
            }
        }
        Ok(())
    }

    /// Grows all the pools, or none.
    fn grow(
        &mut self,
        capacity: Capacity,
        targets: &[OpenTarget],
        counters: &Counters,
    ) -> Result<()> {
        let grow = |pool: &mut Pool| pool.grow(capacity, &targets[pool.target_id], counters);
        let outcome = self.pools.iter_mut().try_for_each(grow);
        if outcome.is_ok() {
            self.capacity = capacity;
        } else {
            for pool in &mut self.pools {
                pool.shrink(self.capacity, &targets[pool.target_id])?;
            }
        }
        outcome
    }

    /// Runs a plan that takes the pools after its `leading` inputs, and gives them as its last outputs.
    /// Returns the outputs before those, for which there are `destinations`.
    pub fn run(
        &mut self,
        block: &Block,
        [mut leading, trailing]: [Vec<RuntimeTensor>; 2],
        sizes: &Sizes,
        mut destinations: Vec<Destination>,
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        let count = destinations.len();
        destinations.resize(count + self.pools.len(), Destination::Resident);
        leading.extend((self.pools.iter()).map(|pool| RuntimeTensor::borrowed(pool.data.clone())));
        leading.extend(trailing);
        let mut outputs = block.run(leading, sizes, &destinations, context)?;
        for (pool, written) in self.pools.iter_mut().zip(outputs.drain(count..)) {
            pool.data = written.original();
        }
        Ok(outputs)
    }

    /// Copies the first block of each pair over the second, in every pool of keys or values.
    pub fn copy_blocks(
        &mut self,
        pairs: &[[usize; 2]],
        targets: &[OpenTarget],
        counters: &Counters,
    ) -> Result<()> {
        if pairs.is_empty() {
            return Ok(());
        }
        let Capacity { blocks, states } = self.capacity;
        let sizes = [blocks * BLOCK_SIZE, states, pairs.len() * BLOCK_SIZE];
        let sizes = Sizes(sizes.map(|size| size as i64).to_vec());
        let copier = match self.copier.take() {
            Some(copier) => copier,
            None => Block::compile(&self.copier_module()?, targets, &sizes)?.0,
        };
        let slots = |side: usize| {
            let starts = pairs.iter().map(|pair| (pair[side] * BLOCK_SIZE) as i32);
            let slots = Vec::from_iter(starts.flat_map(|start| start..start + BLOCK_SIZE as i32));
            RuntimeTensor::new(Data::Host(Tensor::vector(slots)))
        };
        let inputs = [vec![slots(0), slots(1)], Vec::new()];
        let outcome = self.run(&copier, inputs, &sizes, Vec::new(), &Context::new(counters));
        self.copier = Some(copier);
        outcome.map(drop)
    }

    /// A placed module from the slots to read, those to write and the pools, to the pools.
    fn copier_module(&self) -> Result<Module> {
        let [slots, states, copied] = [0, 1, 2].map(|number| Dim::from(Symbol(number)));
        let mut placed = Module::new("copy_blocks");
        for name in ["from", "to"] {
            placed.parameter(name, TensorType::new(DType::I32, [&copied]))?;
        }
        let mut outputs = Vec::new();
        for (number, pool) in self.pools.iter().enumerate() {
            let (ty, rows) = (
                TensorType::of(&pool.data),
                if pool.has_blocks { &slots } else { &states },
            );
            let ty = TensorType::new(ty.dtype, ty.shape.with(0, rows).0);
            outputs.push(placed.parameter(format!("pool {number}"), ty)?);
        }
        let mut numbers =
            Vec::from_iter((0..outputs.len()).filter(|&number| self.pools[number].has_blocks));
        numbers.sort_by_key(|&number| self.pools[number].target_id);
        for group in numbers.chunk_by(|&a, &b| self.pools[a].target_id == self.pools[b].target_id) {
            let mut inputs = placed.parameters()[..2].to_vec();
            inputs.extend(group.iter().map(|&number| outputs[number]));
            let region = Op::RunOnTarget {
                target_id: self.pools[group[0]].target_id,
                body: Arc::new(copier_region(&placed, &inputs)?),
            };
            let results = placed.add(region, &inputs)?;
            for (index, &number) in group.iter().enumerate() {
                outputs[number] = placed.add(Op::GetTupleElem { index }, &[results])?;
            }
        }
        placed.set_outputs(&outputs)?;
        Ok(placed)
    }

    /// Some rows of a pool, on the host and in a given type.
    pub fn read_rows(&self, number: usize, rows: Vec<i32>, dtype: DType) -> Result<Tensor> {
        let sizes = Sizes::default();
        let inputs = [self.pools[number].data.contents()?, Tensor::vector(rows)];
        let rows = tachylite_ref::evaluate(&Op::Gather { axis: 0 }, &inputs, &sizes)?;
        Ok(tachylite_ref::evaluate(&ScalarOp::Cast(dtype).into(), &rows, &sizes)?.remove(0))
    }
}

fn copier_region(placed: &Module, inputs: &[ValueId]) -> Result<Module> {
    let mut body = Module::new("copy_blocks");
    for &input in inputs {
        body.add(placed[input].op.clone(), &[])?;
    }
    let parameters = body.parameters().to_vec();
    let (from, to) = (parameters[0], parameters[1]);
    let copy = |&pool: &ValueId| {
        let rows = body.add(Op::Gather { axis: 0 }, &[pool, from])?;
        body.add(Op::ScatterInPlace, &[pool, to, rows])
    };
    let outputs: Vec<_> = parameters[2..].iter().map(copy).collect::<Result<_>>()?;
    body.set_outputs(&outputs)?;
    Ok(body)
}
