//! Zeroed, aligned memory for weights, activations and scratch.

use memmap2::MmapMut;
use tachylite_ir::{Result, error};

/// The alignment of every buffer: a cache line, so that no vector straddles two.
pub const ALIGNMENT: usize = 64;

/// The size of a transparent huge page on x86-64, and on Arm with 4 KiB pages.
const HUGE_PAGE: usize = 2 << 20;

/// Memory that is reached through raw pointers. Its pages are mapped when first touched.
pub struct Memory {
    start: *mut u8,
    len: usize,
    _mapping: Option<MmapMut>,
}

// SAFETY: the mapping is owned, and those who use the pointer answer for their own accesses.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives out nothing but the pointer.
unsafe impl Sync for Memory {}

impl Memory {
    /// No memory.
    pub fn empty() -> Self {
        Self {
            start: std::ptr::without_provenance_mut(ALIGNMENT),
            len: 0,
            _mapping: None,
        }
    }

    /// `len` bytes of zeros.
    ///
    /// Large blocks ask for huge pages. They take a 512th of the faults to fill, and a weight
    /// streamed from memory no longer misses the TLB, or stops the prefetcher, every 4 KiB.
    pub fn zeroed(len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::empty());
        }
        // A huge page must be aligned and lie wholly inside the mapping.
        let alignment = if len >= HUGE_PAGE / 2 { HUGE_PAGE } else { 1 };
        let mut mapping = MmapMut::map_anon(len.saturating_add(2 * (alignment - 1)))
            .map_err(|cause| error!(OutOfMemory, "cannot allocate {len} bytes: {cause}"))?;
        #[cfg(target_os = "linux")]
        if alignment == HUGE_PAGE
            && let Err(cause) = mapping.advise(memmap2::Advice::HugePage)
        {
            tracing::debug!("no huge pages: {cause}");
        }
        let start = mapping
            .as_mut_ptr()
            .map_addr(|address| address.next_multiple_of(alignment));
        Ok(Self {
            start,
            len,
            _mapping: Some(mapping),
        })
    }

    /// Makes this at least `len` bytes long. Its contents may be lost.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            // Doubling keeps a size that creeps up, like a cache of keys, from mapping anew on
            // every run. Pages that are never touched cost nothing.
            let len = len.max(2 * self.len);
            *self = Self::empty();
            *self = Self::zeroed(len)?;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }
}
