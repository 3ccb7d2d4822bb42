//! Decoding over a paged KV cache, as in vLLM. A sequence is a table of blocks in the session's pools.
//!
//! The lengths and the tables are data, so one binding serves every token until a pool or a table grows.
//! A step writes only rows that no sequence reads yet, so a step that fails has changed nothing.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tachylite_ir::{ErrorKind, Result, Sizes, Stage, Tensor, permuted};
use tachylite_passes::{DecoderInput, is_causal};
use tachylite_target::{Data, Destination};

use super::blocks::{Allocator, BLOCK_SIZE, Lease};
use super::interface::{Interface, Step, StepArgument};
use super::pools::{Capacity, Pools};
use super::prediction::{PREDICTIONS, Prediction};
use super::step::{PagedStep, StepSizes, with_batch};
use crate::State;
use crate::engine::CompiledPlan;
use crate::execute::{Context, RuntimeTensor};

/// A table has a power of two of entries, and at least this many. Each width needs its own binding.
const NARROWEST_TABLE: usize = 16;

/// What the decoders of a session have in common.
#[derive(Default)]
pub(crate) struct Paging {
    /// It lasts as long as any of them does.
    store: Mutex<Weak<Store>>,
    /// Why the model cannot be paged, once that has shown.
    refusal: OnceLock<String>,
    /// Likewise, why its sequences cannot share a step.
    batch_refusal: OnceLock<String>,
    /// Whether each stage that has met a long prompt is causal.
    causal_stages: Mutex<Vec<(Weak<Stage>, bool)>>,
}

impl Paging {
    pub(super) fn is_causal(&self, stage: &Arc<Stage>, roles: &[DecoderInput]) -> bool {
        let (mut known, key) = (self.causal_stages.lock(), Arc::downgrade(stage));
        known.retain(|(stage, _)| stage.strong_count() > 0);
        match known.iter().find(|(stage, _)| stage.ptr_eq(&key)) {
            Some(&(_, verdict)) => verdict,
            None => known.push_mut((key, is_causal(&stage.module, roles))).1,
        }
    }

    pub(super) fn refusal(&self) -> Option<String> {
        self.refusal.get().or(self.batch_refusal.get()).cloned()
    }

    pub(super) fn allows_paging(&self) -> bool {
        self.refusal.get().is_none()
    }

    pub(super) fn allows_batches(&self) -> bool {
        self.batch_refusal.get().is_none()
    }

    /// Turns an `Unsupported` error into `None`, and records it as the reason for a slower path.
    fn or_refuse<T>(&self, outcome: Result<T>, is_batch: bool) -> Result<Option<T>> {
        let cause = match outcome {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => cause,
            outcome => return outcome.map(Some),
        };
        let (refusal, what) = match is_batch {
            true => (&self.batch_refusal, "sequences run one at a time"),
            false => (&self.refusal, "the KV cache is not paged"),
        };
        let reason = refusal.get_or_init(|| format!("{what}: {cause}"));
        tracing::warn!("{reason}");
        Ok(None)
    }
}

struct Store {
    blocks: Allocator,
    state_rows: Allocator,
    /// The row of recurrent states that stays zero, from which every sequence starts.
    zeros: Arc<Lease>,
    /// The shape in the model of each pair's tensor, at some length. The first step tells them.
    shapes: OnceLock<Vec<Vec<usize>>>,
    /// Locked for a whole step.
    pools: Mutex<Pools>,
}

#[derive(Clone)]
pub(super) struct PagedSequence {
    store: Arc<Store>,
    table: Vec<Arc<Lease>>,
    /// The row of its recurrent states. A step reads one row and writes another.
    pub state_row: Arc<Lease>,
}

impl PagedSequence {
    pub fn new(paging: &Paging) -> Self {
        let mut shared = paging.store.lock();
        let store = shared.upgrade().unwrap_or_else(|| {
            let state_rows = Allocator::default();
            Arc::new(Store {
                blocks: Allocator::default(),
                zeros: state_rows.lease(),
                state_rows,
                shapes: OnceLock::new(),
                pools: Mutex::default(),
            })
        });
        *shared = Arc::downgrade(&store);
        Self {
            table: Vec::new(),
            state_row: store.zeros.clone(),
            store,
        }
    }

    pub fn truncate(&mut self, length: usize) {
        self.table.truncate(length.div_ceil(BLOCK_SIZE));
        if length == 0 {
            self.state_row = self.store.zeros.clone();
        }
    }

    /// Leases the blocks for a length. The pools grow to hold them all in the next step, so a prompt
    /// that cannot fit is refused at once.
    pub fn reserve(&mut self, length: usize) {
        let missing = length.div_ceil(BLOCK_SIZE).saturating_sub(self.table.len());
        (self.table).extend(std::iter::repeat_with(|| self.store.blocks.lease()).take(missing));
    }

    /// The shape that a pair's tensor has in the model, unless the sequence is empty.
    fn shape(&self, interface: &Interface, number: usize, length: usize) -> Option<Vec<usize>> {
        let mut shape = self.store.shapes.get().filter(|_| length > 0)?[number].clone();
        if let Some(axis) = interface.pairing.pairs[number].axis {
            shape[axis] = length;
        }
        Some(shape)
    }

    pub fn arguments(&self, interface: &Interface, step: Step<'_>) -> Result<Vec<StepArgument>> {
        interface.arguments(step, |number| self.shape(interface, number, step.past))
    }

    /// The first `length` positions, copied into a state.
    pub fn to_state(&self, interface: &Interface, length: usize) -> Result<State> {
        let (pools, pairing) = (self.store.pools.lock(), &interface.pairing);
        let slot = |position: usize| {
            self.table[position / BLOCK_SIZE].number * BLOCK_SIZE + position % BLOCK_SIZE
        };
        let state = interface.session.state_of(pairing.clone());
        let mut tensors = Vec::new();
        for (number, pair) in pairing.pairs.iter().enumerate() {
            let Some(shape) = self.shape(interface, number, length) else {
                return Ok(state);
            };
            let rows = match pair.axis {
                Some(_) => (0..length).map(|position| slot(position) as i32).collect(),
                None => vec![self.state_row.number as i32],
            };
            let rows = pools.read_rows(number, rows, pair.stored_dtype)?;
            tensors.push(rows.reshape(permuted(&shape, &pair.order))?);
        }
        Ok(state.holding(tensors))
    }
}

/// Runs one step for sequences that the same stage serves, each with as many new tokens. They have
/// [reserved](PagedSequence::reserve) their blocks. Gives `None` if the model has no such step.
pub(super) fn run<P: Prediction>(
    interface: &Interface,
    sequences: &mut [(&mut PagedSequence, Step<'_>)],
    context: &Context<'_>,
) -> Result<Option<Vec<P>>> {
    let (count, store) = (sequences.len(), sequences[0].0.store.clone());
    let Some((plan, mut sizes)) = find_plan(interface, &sequences[0], count > 1, context)? else {
        return Ok(None);
    };
    // Copy on write: a sequence gets its own copy of a shared block that it is about to fill.
    let mut copies = Vec::new();
    for (index, (sequence, step)) in sequences.iter().enumerate() {
        let entry = step.past / BLOCK_SIZE;
        if Arc::strong_count(&sequence.table[entry]) > 1 {
            copies.push((index, entry, store.blocks.lease()));
        }
    }
    let next_rows = Vec::from_iter((0..count).map(|_| store.state_rows.lease()));
    let blocks = (sequences.iter().flat_map(|(sequence, _)| &sequence.table))
        .chain(copies.iter().map(|(_, _, copy)| copy));
    let needed = Capacity {
        blocks: blocks.map(|block| block.number + 1).max().unwrap_or(0),
        states: next_rows
            .iter()
            .map(|row| row.number + 1)
            .max()
            .unwrap_or(0),
    };

    let mut pools = store.pools.lock();
    let prepared = pools.prepare(&plan, &interface.pairing.pairs, needed, context.counters);
    if (interface.session.paging().or_refuse(prepared, false)?).is_none() {
        return Ok(None);
    }
    let numbers = |(index, entry, copy): &(usize, usize, Arc<Lease>)| {
        [sequences[*index].0.table[*entry].number, copy.number]
    };
    let pairs = Vec::from_iter(copies.iter().map(numbers));
    pools.copy_blocks(&pairs, &plan.targets, context.counters)?;
    for (index, entry, copy) in copies {
        sequences[index].0.table[entry] = copy;
    }

    let [lengths, tables, state_rows] = tables(sequences, &next_rows)?;
    let step_sizes = StepSizes {
        sequences: count,
        table_width: tables.len() / count,
        blocks: pools.capacity.blocks,
        states: pools.capacity.states,
    };
    step_sizes.append_to(&mut sizes);
    let on_host = |tensor| RuntimeTensor::new(Data::Host(tensor));
    let inputs = [
        [lengths, tables, state_rows].map(on_host).to_vec(),
        interface.paged_inputs(&Vec::from_iter(sequences.iter().map(|&(_, step)| step)))?,
    ];
    let mut destinations = vec![Destination::Resident; PREDICTIONS];
    for &output in P::OUTPUTS {
        destinations[output] = Destination::Host;
    }
    let outputs = pools.run(&plan.block, inputs, &sizes, destinations, context)?;
    drop(pools);

    let wanted = (P::OUTPUTS.iter()).map(|&output| outputs[output].tensor(context.counters));
    let predictions = P::from_outputs(&wanted.collect::<Result<Vec<_>>>()?, count)?;
    for ((sequence, _), row) in sequences.iter_mut().zip(next_rows) {
        sequence.state_row = row;
    }
    Ok(Some(predictions))
}

fn find_plan(
    interface: &Interface,
    (sequence, step): &(&mut PagedSequence, Step<'_>),
    is_batch: bool,
    context: &Context<'_>,
) -> Result<Option<(Arc<CompiledPlan>, Sizes)>> {
    let (engine, paging) = (interface.session.engine(), interface.session.paging());
    let arguments = sequence.arguments(interface, *step)?;
    let form = PagedStep {
        roles: interface.roles.clone(),
        logits: interface.logits,
        is_batch,
    };
    let found = paging.or_refuse(engine.paged_plan(form, &arguments, context), is_batch)?;
    if found.is_some() && sequence.store.shapes.get().is_none() {
        let (stage, sizes) = engine.stage(&arguments)?;
        let shape = |output: usize| {
            stage
                .module
                .ty(stage.module.outputs()[output])
                .shape
                .evaluate(&sizes)
        };
        let shapes = interface
            .pairing
            .pairs
            .iter()
            .map(|pair| shape(pair.output));
        _ = sequence.store.shapes.set(shapes.collect::<Result<_>>()?);
    }
    Ok(found)
}

/// The lengths, the block tables and the state rows of a step.
fn tables(
    sequences: &[(&mut PagedSequence, Step<'_>)],
    next_rows: &[Arc<Lease>],
) -> Result<[Tensor; 3]> {
    let lengths = sequences
        .iter()
        .map(|(_, step)| step.past + step.tokens.len());
    let longest = lengths.clone().max().unwrap_or(0);
    let width = longest
        .div_ceil(BLOCK_SIZE)
        .next_power_of_two()
        .max(NARROWEST_TABLE);
    let entries = sequences.iter().flat_map(|(sequence, _)| {
        let numbers = sequence.table.iter().map(|block| block.number);
        numbers.chain(std::iter::repeat(0)).take(width)
    });
    let rows = (sequences.iter().zip(next_rows))
        .flat_map(|((sequence, _), next)| [sequence.state_row.number, next.number]);
    let tensor = |shape: &[usize], numbers: Vec<usize>| {
        let numbers = Vec::from_iter(numbers.into_iter().map(|number| number as i32));
        Tensor::new(with_batch(sequences.len(), shape), numbers)
    };
    Ok([
        tensor(&[1], lengths.collect())?,
        tensor(&[1, width], entries.collect())?,
        tensor(&[2], rows.collect())?,
    ])
}
