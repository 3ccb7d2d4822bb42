//! The binder, through which a kernel gets its buffers and scratch memory and adds its launches.
//!
//! Every layout is checked against its buffer here. That check is what the raw accesses of a run
//! rest on.

use std::sync::Arc;

use tachylite_ir::{DType, Fused, Layout, Node, Result, Sizes, element_count, ensure};
use tachylite_target::Lifetime;

use super::algorithm::Algorithm;
use super::launch::Launch;
use super::worker::Slot;
use crate::base::view::{Access, Place};
use crate::elements::ComputeType;
use crate::microkernels::{Compressed, Microkernels};
use crate::weights::Format;

/// A buffer that a kernel reads or writes.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub place: Place,
    pub dtype: DType,
    pub len: usize,
    /// Whether it is a constant of the `i64`s 0, 1, 2 and so on.
    pub is_iota: bool,
}

/// The launches of one kernel, or of several in a row.
#[derive(Default)]
pub struct Launches {
    pub list: Vec<Arc<dyn Launch>>,
    /// The number of the arena's buffers that come before these.
    pub first_buffer: usize,
    /// Buffers in the arena.
    pub lifetimes: Vec<Lifetime>,
    /// The scratch memory that a worker needs, in bytes.
    pub scratch: usize,
    /// All the work, in multiply-adds.
    pub cost: usize,
    /// For one kernel, what a profile calls it.
    pub algorithm: Option<Algorithm>,
}

impl Launches {
    /// The number of the arena's next buffer.
    pub fn buffers(&self) -> usize {
        self.first_buffer + self.lifetimes.len()
    }

    /// Adds launches whose buffers come straight after these.
    pub fn append(&mut self, other: &Self) {
        self.list.extend_from_slice(&other.list);
        self.lifetimes.extend_from_slice(&other.lifetimes);
        self.scratch = self.scratch.max(other.scratch);
        self.cost = self.cost.saturating_add(other.cost);
    }

    /// The most threads that a run has work for.
    pub fn workers(&self) -> usize {
        // Some tens of microseconds of arithmetic, which is what it takes to wake a thread.
        const MIN_SHARE: usize = 1 << 21;

        let chunks = self.list.iter().map(|launch| launch.chunks()).max();
        chunks.unwrap_or(0).min(self.cost / MIN_SHARE).max(1)
    }
}

/// One kernel on its way to becoming launches.
pub struct Binder<'a> {
    pub fused: &'a Fused,
    /// The sizes of the anchor's result.
    pub shape: Vec<usize>,
    pub sizes: &'a Sizes,
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
    /// The second operand, if it was given a format of its own when the plan was compiled.
    pub weight: Option<(Place, Format)>,
    /// How that operand is compressed, if it is.
    pub compression: Option<Compressed>,
    /// The elements of all the plan's weights. A few stay in one core's cache from run to run.
    pub all_weights: usize,
    pub microkernels: &'a dyn Microkernels,
    pub threads: usize,
    /// The kernel's position in the schedule.
    pub step: usize,
    pub launches: &'a mut Launches,
    /// The scratch memory taken by the launch being built, in bytes.
    pub taken: usize,
}

impl<'a> Binder<'a> {
    /// Where a load of one of the kernel's inputs reads.
    pub fn load(&self, input: usize, layout: &Layout) -> Result<Access> {
        self.access(self.inputs[input], layout)
    }

    /// Where one of the kernel's stores writes.
    pub fn store(&self, position: usize) -> Result<Access> {
        self.access(self.outputs[position], &self.fused.stores[position].layout)
    }

    /// The offsets that an index node takes its values from.
    pub fn index(&self, layout: &Layout) -> Result<Access> {
        Ok(Access::new(
            Place::Nowhere,
            DType::I64,
            &layout.evaluate(self.sizes)?,
        ))
    }

    fn access(&self, buffer: Buffer, layout: &Layout) -> Result<Access> {
        let layout = layout.evaluate(self.sizes)?;
        ensure!(
            layout.axes.iter().flatten().all(|mode| mode.size >= 0)
                && layout
                    .reach()
                    .is_none_or(|reach| *reach.start() >= 0 && *reach.end() < buffer.len as i64),
            InvalidInput,
            "at these sizes an access leaves a buffer of {} elements",
            buffer.len
        );
        Ok(Access::new(buffer.place, buffer.dtype, &layout))
    }

    /// The type of the anchor's result.
    pub fn anchor_dtype(&self) -> DType {
        let mut nodes = self.fused.epilogue.iter();
        let anchor = nodes.find(|(_, node, _)| matches!(node, Node::Anchor));
        anchor.map_or(self.fused.operands[0].dtype(), |(.., dtype)| dtype)
    }

    pub fn operand_shape(&self, position: usize) -> Result<Vec<usize>> {
        self.fused.operands[position].shape.evaluate(self.sizes)
    }

    /// A buffer in the arena that lasts through this kernel's launches.
    pub fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Access {
        let place = Place::Arena(self.launches.buffers());
        self.launches.lifetimes.push(Lifetime {
            bytes: dtype.bytes_for(element_count(shape)),
            first_step: self.step,
            last_step: self.step,
        });
        Access::contiguous(place, dtype, shape)
    }

    /// Gives back the memory of one of this kernel's temporaries, which is redirected to scratch
    /// memory.
    pub fn release(&mut self, temporary: Place) {
        if let Place::Arena(index) = temporary {
            self.launches.lifetimes[index - self.launches.first_buffer].bytes = 0;
        }
    }

    /// Takes scratch memory for the launch being built.
    pub fn scratch<T>(&mut self, len: usize) -> Slot<T> {
        let slot = Slot::new(self.taken, len);
        self.taken = slot.end();
        slot
    }

    /// Takes scratch memory for `len` elements of `dtype`, in their compute type.
    pub fn values(&mut self, dtype: DType, len: usize) -> Slot<()> {
        let bytes = len.saturating_mul(ComputeType::of(dtype).size());
        self.scratch::<u8>(bytes).untyped()
    }

    /// Adds to the plan's cost some work, given as the factors of its cost in multiply-adds.
    pub fn account(&mut self, factors: impl IntoIterator<Item = usize>) -> usize {
        let cost = factors.into_iter().fold(1, usize::saturating_mul);
        self.launches.cost = self.launches.cost.saturating_add(cost);
        cost
    }

    /// Accounts for some work, and says how many chunks to cut it into.
    pub fn chunks_for(&mut self, factors: impl IntoIterator<Item = usize>) -> usize {
        // A few microseconds of arithmetic. Handing a smaller chunk to another core, with the cache
        // lines that go with it, costs as much as running it.
        const MIN_COST: usize = 1 << 17;
        // Enough for the others to even out a thread that is late or slow.
        const PER_THREAD: usize = 8;
        // Some tens of milliseconds. A run is cancelled between chunks.
        const MAX_COST: usize = 1 << 30;
        const MAX_CHUNKS: usize = 1 << 24;

        let cost = self.account(factors);
        let fewest = cost.div_ceil(MAX_COST).clamp(1, MAX_CHUNKS);
        match cost / MIN_COST {
            _ if self.threads == 1 => fewest,
            _ if fewest > PER_THREAD * self.threads => fewest.next_multiple_of(self.threads),
            few if few < self.threads => few.max(1),
            many => (many / self.threads).min(PER_THREAD) * self.threads,
        }
    }

    pub fn set_algorithm(&mut self, algorithm: Algorithm) {
        self.launches.algorithm = Some(algorithm);
    }

    /// Ends the launch being built.
    pub fn push(&mut self, launch: impl Launch + 'static) {
        self.launches.scratch = self.launches.scratch.max(std::mem::take(&mut self.taken));
        self.launches.list.push(Arc::new(launch));
    }
}
