//! The memory of one run, as a worker sees it.

use std::sync::OnceLock;

use tachylite_ir::Error;
use tachylite_target::Cancellation;

use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::view::{Place, View};
use crate::elements::ComputeType;
use crate::kernels::binder::Slot;
use crate::microkernels::Microkernels;
use crate::weights::{Packing, Weight};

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
}

impl Frame<'_> {
    /// Whether the run has been cancelled. A chunk may then leave its results unwritten.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_some_and(Cancellation::is_cancelled)
    }
}

/// The start of a buffer that the threads of a run share.
#[derive(Clone, Copy)]
pub struct Address(pub *mut u8);

// SAFETY: an address is only a number, and whoever reads or writes through it answers for that.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// One thread's part in a run.
pub struct Worker<'a> {
    pub frame: &'a Frame<'a>,
    pub microkernels: &'a dyn Microkernels,
    /// Memory that no other worker uses, as large as any phase has asked for.
    pub scratch: *mut u8,
    /// Buffers of the arena that lie elsewhere for this worker.
    pub stand_ins: [Option<(Place, Address)>; 2],
}

impl Worker<'_> {
    pub fn base(&self, place: Place) -> *mut u8 {
        let frame = self.frame;
        match place {
            _ if let Some(found) = self.stand_ins.iter().flatten().find(|each| each.0 == place) => {
                found.1.0
            }
            Place::Input(index) => frame.inputs[index].0,
            Place::Output(index) => frame.outputs[index].0,
            Place::Weight(index) => frame.weights[index].start(),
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
        self.scratch.wrapping_add(slot.offset()).cast()
    }

    /// A block of a view, if it can be used as lanes where it lies.
    pub fn in_place(&self, view: &View, block: &Block) -> Option<AnyMatrixPtr> {
        ComputeType::is_native(view.dtype).then(|| view.matrix(self.base(view.place), block))?
    }
}
