//! Zeroed, aligned memory for weights, activations and scratch.

use memmap2::MmapMut;
use tachylite_ir::{Result, ensure, error, fits_in_memory};

/// The alignment of every buffer: a cache line, so that no vector straddles two.
pub const ALIGNMENT: usize = 64;

/// The size of a transparent huge page on x86-64, and on Arm with 4 KiB pages.
const HUGE_PAGE: usize = 2 << 20;

/// The end of a buffer that touches a guard page.
///
/// Without the feature `guard-pages` there is no value of this type, so the compiler drops all the
/// code that takes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// An access before the first byte faults.
    #[cfg(feature = "guard-pages")]
    Start,
    /// An access after the last byte faults.
    #[cfg(feature = "guard-pages")]
    End,
}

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
        ensure!(
            fits_in_memory(len),
            OutOfMemory,
            "cannot allocate {len} bytes"
        );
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

    /// `len` bytes of zeros between two guard pages, touching the one at `side`.
    ///
    /// They are aligned to any power of two that divides `len`, and so for their elements. Kernels
    /// need no more than that.
    #[cfg(feature = "guard-pages")]
    pub fn guarded(len: usize, side: Side) -> Result<Self> {
        let refused = |cause: std::io::Error| {
            error!(OutOfMemory, "cannot allocate {len} guarded bytes: {cause}")
        };
        let page = region::page::size();
        let inner = len.div_ceil(page).saturating_mul(page);
        let mut mapping = MmapMut::map_anon(inner.saturating_add(2 * page)).map_err(refused)?;
        let first = mapping.as_mut_ptr().wrapping_add(page);
        for guard in [first.wrapping_sub(page), first.wrapping_add(inner)] {
            // SAFETY: the page lies in the new mapping, which is reached only through `start`.
            unsafe { region::protect(guard, page, region::Protection::NONE) }
                .map_err(|cause| refused(std::io::Error::other(cause)))?;
        }
        Ok(Self {
            start: match side {
                Side::Start => first,
                Side::End => first.wrapping_add(inner - len),
            },
            len,
            _mapping: Some(mapping),
        })
    }

    #[cfg(not(feature = "guard-pages"))]
    pub fn guarded(_len: usize, side: Side) -> Result<Self> {
        match side {}
    }

    /// A [guarded](Self::guarded) copy of some bytes.
    ///
    /// # Safety
    /// `source` must be readable for `len` bytes.
    pub unsafe fn guarded_copy(source: *const u8, len: usize, side: Side) -> Result<Self> {
        let copy = Self::guarded(len, side)?;
        // SAFETY: the caller vouches for the source, and the copy is new and as long.
        unsafe { copy.start.copy_from_nonoverlapping(source, len) };
        Ok(copy)
    }

    /// Makes this at least `len` bytes long. Its contents may be lost.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            // Doubling keeps a size that creeps up, like a KV cache, from mapping anew on every
            // run. Pages that are never touched cost nothing.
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

/// The start of a buffer that the threads of a run share.
#[derive(Clone, Copy)]
pub struct Address(pub *mut u8);

// SAFETY: an address is only a number, and whoever reads or writes through it answers for that.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}
