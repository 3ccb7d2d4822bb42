//! Guard pages, for tests: a run in which every buffer lies alone against an unreadable page, so
//! that a kernel that leaves a buffer by one element crashes.

use std::collections::HashMap;

use parking_lot::Mutex;
use tachylite_ir::Result;

use super::memory::{Address, Memory, Side};

/// The guarded stand-ins for the memory of one run. Weights get theirs when they are packed.
pub struct GuardedRun {
    side: Side,
    /// The copy of each input and output, by the address of the original. An output that is written
    /// in the place of an input shares its copy.
    arguments: HashMap<usize, Memory>,
    temporaries: Vec<Memory>,
    /// By the address and the size that a slot has in ordinary scratch memory.
    scratch: Mutex<HashMap<(usize, usize), Memory>>,
}

impl GuardedRun {
    /// Copies the inputs and outputs, and allocates the temporaries. Sizes are in bytes.
    ///
    /// # Safety
    /// Each argument must be readable for its size.
    pub unsafe fn new(
        side: Side,
        arguments: &[(Address, usize)],
        temporaries: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let mut copies = HashMap::<_, Memory>::new();
        for &(Address(start), len) in arguments {
            if copies
                .get(&start.addr())
                .is_none_or(|copy| copy.len() < len)
            {
                // SAFETY: the caller vouches for the argument.
                copies.insert(start.addr(), unsafe {
                    Memory::guarded_copy(start, len, side)
                }?);
            }
        }
        Ok(Self {
            side,
            arguments: copies,
            temporaries: temporaries
                .map(|len| Memory::guarded(len, side))
                .collect::<Result<_>>()?,
            scratch: Mutex::default(),
        })
    }

    pub fn side(&self) -> Side {
        self.side
    }

    /// The copy of an input or an output.
    pub fn argument(&self, original: Address) -> Address {
        Address(self.arguments[&original.0.addr()].start())
    }

    pub fn temporary(&self, index: usize) -> *mut u8 {
        self.temporaries[index].start()
    }

    /// What replaces `len` bytes of one thread's scratch memory.
    pub fn scratch(&self, original: *mut u8, len: usize) -> *mut u8 {
        let allocate = || Memory::guarded(len, self.side).expect("a test's scratch memory fits");
        let mut slots = self.scratch.lock();
        slots
            .entry((original.addr(), len))
            .or_insert_with(allocate)
            .start()
    }

    /// Copies results back to their originals.
    ///
    /// # Safety
    /// Each output must be one of the arguments, and writable.
    pub unsafe fn write_back(&self, outputs: &[(Address, usize)]) {
        for &(original, len) in outputs {
            // SAFETY: the copy is at least as long as the original, for which the caller vouches.
            unsafe {
                original
                    .0
                    .copy_from_nonoverlapping(self.argument(original).0, len)
            };
        }
    }
}
