//! Turning one kernel, at actual sizes, into phases.
//!
//! Every layout is checked against its buffer here. That check is what the raw accesses of a run
//! rest on.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;

use tachylite_ir::{DType, Expr, Fused, Layout, Result, ScalarOp, Sizes, element_count, ensure};
use tachylite_target::Lifetime;

use crate::base::memory::ALIGNMENT;
use crate::base::view::{Access, Place};
use crate::elements::ComputeType;
use crate::kernels::expr::BoundExpr;
use crate::kernels::{self, Launch};
use crate::microkernels::Microkernels;
use crate::weights::Format;

/// A buffer that a kernel reads or writes.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub place: Place,
    pub dtype: DType,
    pub len: usize,
}

/// Room for some `T` in every worker's scratch memory. It keeps nothing from chunk to chunk.
pub struct Slot<T>(usize, PhantomData<fn() -> T>);

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slot<T> {}

impl<T> Slot<T> {
    /// The distance in bytes from the start of scratch memory.
    pub fn offset(self) -> usize {
        self.0
    }
}

/// What a kernel comes to, or several in a row.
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
}

impl Launches {
    /// The number of the arena's next buffer.
    pub fn buffers(&self) -> usize {
        self.first_buffer + self.lifetimes.len()
    }

    /// Adds phases whose buffers come straight after these.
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

        let chunks = self.list.iter().map(|phase| phase.chunks()).max();
        chunks.unwrap_or(0).min(self.cost / MIN_SHARE).max(1)
    }
}

/// One kernel on its way to becoming phases.
pub struct Binder<'a> {
    pub fused: &'a Fused,
    /// The sizes of the anchor's result.
    pub shape: Vec<usize>,
    pub sizes: &'a Sizes,
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
    /// The second operand, if it was given a format of its own when the plan was compiled.
    pub weight: Option<(Place, Format)>,
    /// The elements of all the plan's weights. A few stay in one core's cache from run to run.
    pub all_weights: usize,
    pub microkernels: &'a dyn Microkernels,
    pub threads: usize,
    /// The kernel's position in the schedule.
    pub step: usize,
    pub phases: &'a mut Launches,
    /// The scratch memory taken by the phase being built, in bytes.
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

    pub fn operand_shape(&self, position: usize) -> Result<Vec<usize>> {
        self.fused.operands[position].shape.evaluate(self.sizes)
    }

    /// An operand in memory: where it lies if that `suits` the anchor, and else in contiguous lanes
    /// that an extra phase writes. Call this before taking scratch memory.
    pub fn operand(&mut self, position: usize, suits: impl Fn(&Access) -> bool) -> Result<Access> {
        let operand = &self.fused.operands[position];
        if let Some((input, layout)) = operand.expr.as_load() {
            let access = self.load(input, layout)?;
            if suits(&access) {
                return Ok(access);
            }
        }
        self.stage(position, ComputeType::of(operand.dtype()).dtype())
    }

    /// An operand cast to a type, in a contiguous buffer that an extra phase writes.
    pub fn stage(&mut self, position: usize, dtype: DType) -> Result<Access> {
        self.operand_as(position, dtype, |_| false)
    }

    /// Like [`Self::operand`], for an anchor that reads only one type.
    pub fn operand_as(
        &mut self,
        position: usize,
        dtype: DType,
        suits: impl Fn(&Access) -> bool,
    ) -> Result<Access> {
        let order = Vec::from_iter(0..self.fused.operands[position].shape.len());
        self.operand_in_order(position, dtype, &order, suits)
    }

    /// Like [`Self::operand_as`], but a copy has its axes in the given order, outermost first.
    pub fn operand_in_order(
        &mut self,
        position: usize,
        dtype: DType,
        order: &[usize],
        suits: impl Fn(&Access) -> bool,
    ) -> Result<Access> {
        if let Some((input, layout)) = self.fused.operands[position].expr.as_load() {
            let access = self.load(input, layout)?;
            if access.dtype == dtype && suits(&access) {
                return Ok(access);
            }
        }
        let shape = self.operand_shape(position)?;
        let mut staged = self.temporary(
            dtype,
            &Vec::from_iter(order.iter().map(|&axis| shape[axis])),
        );
        for (&axis, stored) in order.iter().zip(staged.axes.clone()) {
            staged.axes[axis] = stored;
        }
        self.write_operand(position, staged.clone())?;
        Ok(staged)
    }

    /// An operand's expression, made fit to be stored as `dtype`.
    pub fn operand_expr(&self, position: usize, dtype: DType) -> Result<Cow<'a, Expr>> {
        let operand = &self.fused.operands[position];
        let mut expr = Cow::Borrowed(&operand.expr);
        // Within a kind of lane, the store does the conversion.
        if ComputeType::of(dtype) != ComputeType::of(operand.dtype()) {
            expr.to_mut()
                .apply(ScalarOp::Cast(dtype), &[operand.expr.last()])?;
        }
        Ok(expr)
    }

    /// Adds a phase that stores an operand, cast to the destination's type.
    pub fn write_operand(&mut self, position: usize, destination: Access) -> Result<()> {
        let expr = self.operand_expr(position, destination.dtype)?;
        self.write(&expr, &self.operand_shape(position)?, destination)
    }

    /// Adds a phase that stores an expression, evaluated over `shape`.
    pub fn write(&mut self, expr: &Expr, shape: &[usize], destination: Access) -> Result<()> {
        let mut formula = BoundExpr::new(self, expr)?;
        formula.stores.push((expr.last(), destination));
        kernels::elementwise(self, &formula, shape);
        Ok(())
    }

    /// Like [`Self::operand`], for an anchor that reads lanes in place.
    pub fn native_operand(
        &mut self,
        position: usize,
        suits: impl Fn(&Access) -> bool,
    ) -> Result<Access> {
        self.operand(position, |access| {
            ComputeType::is_native(access.dtype) && suits(access)
        })
    }

    /// A buffer in the arena that lasts through this kernel's phases.
    pub fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Access {
        let place = Place::Arena(self.phases.buffers());
        self.phases.lifetimes.push(Lifetime {
            bytes: dtype.bytes_for(element_count(shape)),
            first_step: self.step,
            last_step: self.step,
        });
        Access::contiguous(place, dtype, shape)
    }

    /// Gives back the memory of one of this kernel's temporaries, which a stand-in replaces.
    pub fn release(&mut self, temporary: Place) {
        if let Place::Arena(index) = temporary {
            self.phases.lifetimes[index - self.phases.first_buffer].bytes = 0;
        }
    }

    /// Takes scratch memory for the phase being built.
    pub fn scratch<T>(&mut self, len: usize) -> Slot<T> {
        let slot = Slot(self.taken, PhantomData);
        let bytes = len
            .saturating_mul(size_of::<T>())
            .checked_next_multiple_of(ALIGNMENT);
        self.taken = self.taken.saturating_add(bytes.unwrap_or(usize::MAX));
        slot
    }

    /// Takes scratch memory for lanes of any type.
    pub fn lanes(&mut self, len: usize) -> Slot<()> {
        Slot(self.scratch::<u64>(len).0, PhantomData)
    }

    /// Adds to the plan's cost some work, given as the factors of its cost in multiply-adds.
    pub fn account(&mut self, factors: impl IntoIterator<Item = usize>) -> usize {
        let cost = factors.into_iter().fold(1, usize::saturating_mul);
        self.phases.cost = self.phases.cost.saturating_add(cost);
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

    /// Ends the phase being built.
    pub fn push(&mut self, phase: impl Launch + 'static) {
        self.phases.scratch = self.phases.scratch.max(std::mem::take(&mut self.taken));
        self.phases.list.push(Arc::new(phase));
    }
}
