//! `OrtAllocator`: a table of functions, which is either the caller's or ours, over `malloc`.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};

use ort_sys::{ORT_API_VERSION, OrtAllocator, OrtMemoryInfo};

use crate::abi::{Argument, Give, Returned};
use crate::memory_info::MemoryInfo;
use crate::pairs::Pairs;
use crate::session::Session;
use crate::status::{Result, status};

/// What the widest vector loads prefer.
const ALIGNMENT: usize = 64;

/// Any allocator. An older client's table is shorter than `OrtAllocator`, so fields are read one by one.
#[derive(Clone, Copy)]
pub struct Allocator(NonNull<OrtAllocator>);

// SAFETY: the header lets any thread call an allocator.
unsafe impl Send for Allocator {}
// SAFETY: as above.
unsafe impl Sync for Allocator {}

impl Argument<*const OrtAllocator> for Allocator {
    type Bits = *const OrtAllocator;

    unsafe fn read(table: *const OrtAllocator) -> Result<Self> {
        let table = NonNull::new(table.cast_mut());
        (table.map(Self)).ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "the allocator is null"))
    }
}

impl Argument<*mut OrtAllocator> for Allocator {
    type Bits = *mut OrtAllocator;

    unsafe fn read(table: *mut OrtAllocator) -> Result<Self> {
        // SAFETY: the caller's contract.
        unsafe { <Self as Argument<*const _>>::read(table) }
    }
}

impl Give<*mut OrtAllocator> for Allocator {
    fn give(self) -> *mut OrtAllocator {
        self.0.as_ptr()
    }
}

impl Allocator {
    pub fn host() -> Self {
        static DEFAULT: Malloc = Malloc::new(MemoryInfo::host());
        Self(NonNull::from(&DEFAULT).cast())
    }

    /// Null for no bytes.
    pub fn allocate(self, bytes: usize) -> Result<*mut c_void> {
        if bytes == 0 {
            return Ok(ptr::null_mut());
        }
        let table = self.0.as_ptr();
        // SAFETY: an allocator must outlive its use, and every version has this field.
        let memory = unsafe { (*table).Alloc.map(|allocate| allocate(table, bytes)) };
        (memory.filter(|memory| !memory.is_null()))
            .ok_or_else(|| status!(ORT_FAIL, "the allocator could not give {bytes} bytes"))
    }

    /// # Safety
    ///
    /// The memory must be null, or this allocator's and no longer in use.
    pub unsafe fn free(self, memory: *mut c_void) {
        let table = self.0.as_ptr();
        // SAFETY: as in `allocate`.
        unsafe {
            if let Some(free) = (*table).Free.filter(|_| !memory.is_null()) {
                free(table, memory);
            }
        }
    }

    pub fn info<'a>(self) -> Result<&'a MemoryInfo> {
        let table = self.0.as_ptr();
        // SAFETY: as in `allocate`. An allocator keeps its description alive.
        unsafe {
            Argument::<*const OrtMemoryInfo>::read(
                (*table).Info.map_or(ptr::null(), |info| info(table)),
            )
        }
    }

    /// An array that the caller frees with this allocator.
    pub fn array<C: Returned>(self, items: Vec<impl Give<C>>) -> Result<*mut C> {
        let start = self.allocate(items.len() * size_of::<C>())?;
        for (position, item) in items.into_iter().enumerate() {
            // SAFETY: there is room for every item, and `Bits` has the layout of `C`.
            unsafe { start.cast::<C::Bits>().add(position).write(item.give()) }
        }
        Ok(start.cast())
    }

    /// Text that the caller frees with this allocator.
    pub fn text(self, text: &str) -> Result<*mut c_char> {
        Ok(self.array::<u8>(text.bytes().chain([0]).collect())?.cast())
    }

    /// An array of texts. The caller frees each, and the array, with this allocator.
    pub fn texts(
        self,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<*mut *mut c_char> {
        let mut copies = Vec::new();
        let copy = |text: &str| self.text(text);
        let copied = (texts.into_iter())
            .try_for_each(|text| copy(text.as_ref()).map(|text| copies.push(text)));
        copied
            .and_then(|()| self.array(copies.clone()))
            .inspect_err(|_| {
                // SAFETY: no one else has seen the copies.
                copies
                    .iter()
                    .for_each(|copy| unsafe { self.free(copy.cast()) });
            })
    }
}

/// Our allocator. Whatever it is asked to describe, its memory is the host's.
#[repr(C)]
struct Malloc {
    table: OrtAllocator,
    info: MemoryInfo,
}

impl Malloc {
    const fn new(info: MemoryInfo) -> Self {
        let table = OrtAllocator {
            version: ORT_API_VERSION,
            Alloc: Some(Self::allocate),
            Free: Some(Self::free),
            Info: Some(Self::info),
            Reserve: Some(Self::reserve),
            GetStats: None,
            AllocOnStream: None,
            Shrink: None,
        };
        Self { table, info }
    }

    extern "system" fn allocate(table: *mut OrtAllocator, bytes: usize) -> *mut c_void {
        Self::reserve(table, bytes)
    }

    extern "system" fn reserve(_: *const OrtAllocator, bytes: usize) -> *mut c_void {
        #[cfg(unix)]
        {
            let mut memory = ptr::null_mut();
            // SAFETY: the alignment is a power of two. A failure leaves the pointer null.
            unsafe { libc::posix_memalign(&mut memory, ALIGNMENT, bytes) };
            memory
        }
        #[cfg(windows)]
        // SAFETY: the alignment is a power of two.
        unsafe {
            libc::aligned_malloc(bytes, ALIGNMENT)
        }
    }

    unsafe extern "system" fn free(_: *mut OrtAllocator, memory: *mut c_void) {
        #[cfg(windows)]
        use libc::aligned_free as free;
        #[cfg(unix)]
        use libc::free;
        // SAFETY: the memory came from `reserve`.
        unsafe { free(memory) }
    }

    unsafe extern "system" fn info(table: *const OrtAllocator) -> *const OrtMemoryInfo {
        // SAFETY: this function is only in tables that start a `Malloc`.
        unsafe { (&raw const (*table.cast::<Self>()).info).cast() }
    }
}

pub fn create(_: &Session, info: &MemoryInfo) -> Result<Allocator> {
    let allocator = Box::leak(Box::new(Malloc::new(info.clone())));
    Ok(Allocator(NonNull::from(allocator).cast()))
}

pub fn release(allocator: Option<Allocator>) -> Result {
    if let Some(Allocator(table)) = allocator.filter(|allocator| allocator.0 != Allocator::host().0)
    {
        // SAFETY: only what `create` gave may be released.
        drop(unsafe { Box::from_raw(table.cast::<Malloc>().as_ptr()) });
    }
    Ok(())
}

pub fn free(allocator: Allocator, memory: *mut c_void) -> Result {
    // SAFETY: the caller's contract.
    unsafe { allocator.free(memory) };
    Ok(())
}

/// The header lets an allocator that keeps no statistics answer with none.
pub fn statistics(_: Allocator) -> Result<Box<Pairs>> {
    Ok(Box::default())
}
