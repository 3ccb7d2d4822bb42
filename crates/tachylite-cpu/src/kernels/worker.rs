//! The memory of one run, as a worker sees it.

use std::marker::PhantomData;
use std::sync::OnceLock;

use tachylite_ir::Error;
use tachylite_target::Cancellation;

use crate::base::guard_pages::GuardedRun;
use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::memory::{ALIGNMENT, Address, Side};
use crate::base::view::{Place, View};
use crate::elements::ComputeType;
use crate::microkernels::Microkernels;
use crate::weights::{Packing, Weight};

/// Room for some `T` in every worker's scratch memory. It keeps nothing from chunk to chunk.
pub struct Slot<T> {
    /// In bytes from the start of scratch memory.
    offset: usize,
    bytes: usize,
    element: PhantomData<fn() -> T>,
}

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slot<T> {}

impl<T> Slot<T> {
    pub fn new(offset: usize, len: usize) -> Self {
        Self {
            offset,
            bytes: len.saturating_mul(size_of::<T>()),
            element: PhantomData,
        }
    }

    /// The offset at which the next slot may start.
    pub fn end(self) -> usize {
        let bytes = self.bytes.checked_next_multiple_of(ALIGNMENT);
        self.offset.saturating_add(bytes.unwrap_or(usize::MAX))
    }

    /// The same room, for elements whose type is known only at run time.
    pub fn untyped(self) -> Slot<()> {
        Slot {
            offset: self.offset,
            bytes: self.bytes,
            element: PhantomData,
        }
    }
}

/// Where each buffer of a run starts, and where it reports a fault.
pub struct Frame<'a> {
    pub inputs: &'a [Address],
    pub outputs: &'a [Address],
    pub weights: &'a [Weight],
    pub arena: Address,
    /// The offset in bytes of each buffer in the arena.
    pub offsets: &'a [usize],
    /// The first error that a worker met, such as a check that failed.
    pub fault: OnceLock<Error>,
    pub cancellation: Option<&'a Cancellation>,
    /// What replaces the arena and the scratch memory in a run with guard pages.
    pub guarded: Option<GuardedRun>,
}

impl Frame<'_> {
    pub fn guard_pages(&self) -> Option<Side> {
        self.guarded.as_ref().map(GuardedRun::side)
    }

    /// Whether the run has been cancelled. A chunk may then leave its results unwritten.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_some_and(Cancellation::is_cancelled)
    }
}

/// One thread's part in a run.
pub struct Worker<'a> {
    pub frame: &'a Frame<'a>,
    pub microkernels: &'a dyn Microkernels,
    /// Memory that no other worker uses, as large as any launch has asked for.
    pub scratch: *mut u8,
    /// Buffers of the arena that lie elsewhere for this worker.
    pub redirects: [Option<(Place, Address)>; 2],
}

impl Worker<'_> {
    pub fn base(&self, place: Place) -> *mut u8 {
        let frame = self.frame;
        match place {
            _ if let Some(found) = self.redirects.iter().flatten().find(|each| each.0 == place) => {
                found.1.0
            }
            Place::Input(index) => frame.inputs[index].0,
            Place::Output(index) => frame.outputs[index].0,
            Place::Weight(index) => frame.weights[index].start(),
            Place::Arena(index) if let Some(guarded) = &frame.guarded => guarded.temporary(index),
            Place::Arena(index) => frame.arena.0.wrapping_add(frame.offsets[index]),
            Place::Nowhere => std::ptr::null_mut(),
        }
    }

    pub fn packing(&self, place: Place) -> &Packing {
        match place {
            Place::Weight(index) => self.frame.weights[index].packing(),
            _ => &Packing::Whole,
        }
    }

    /// The address of an element of a buffer of `T`.
    pub fn element<T>(&self, place: Place, offset: isize) -> *mut T {
        self.base(place).cast::<T>().wrapping_offset(offset)
    }

    pub fn scratch<T>(&self, slot: Slot<T>) -> *mut T {
        let start = self.scratch.wrapping_add(slot.offset);
        match &self.frame.guarded {
            Some(guarded) => guarded.scratch(start, slot.bytes).cast(),
            None => start.cast(),
        }
    }

    /// A block of a view, if it can be computed on where it lies.
    pub fn in_place(&self, view: &View, block: &Block) -> Option<AnyMatrixPtr> {
        ComputeType::is_native(view.dtype).then(|| view.matrix(self.base(view.place), block))?
    }
}
