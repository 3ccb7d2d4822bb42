//! Mapped files, whose pages need not stay resident once a target has its own copy of them.
//!
//! A slice of [`Bytes`] does not say what it is a slice of, so mappings are found by address.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytes::Bytes;
use memmap2::Mmap;

/// A file in memory.
trait Mapping: Send + Sync + 'static {
    /// Its contents.
    fn bytes(&self) -> &[u8];

    /// Lets go of the pages under a range of its bytes. They are read again if they are needed.
    fn release(&self, range: Range<usize>);
}

impl Mapping for Mmap {
    fn bytes(&self) -> &[u8] {
        self
    }

    fn release(&self, _range: Range<usize>) {
        // A failure only leaves the pages resident.
        #[cfg(unix)]
        // SAFETY: the mapping is shared and never written, so its pages come back unchanged.
        let _ = unsafe {
            self.unchecked_advise_range(
                memmap2::UncheckedAdvice::DontNeed,
                _range.start,
                _range.len(),
            )
        };
    }
}

/// The contents of a file.
///
/// # Safety
///
/// The file must not be written or cut short while they are alive.
pub(super) unsafe fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: the mapping is read-only, and the caller keeps the file as it is.
    unsafe { Mmap::map(file) }.map(share_mapping)
}

static MAPPINGS: Mutex<Vec<Weak<dyn Mapping>>> = Mutex::new(Vec::new());

struct Owner(Arc<dyn Mapping>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// The contents of a mapping, such that [`release_pages`] reaches it.
fn share_mapping(mapping: impl Mapping) -> Bytes {
    let mapping: Arc<dyn Mapping> = Arc::new(mapping);
    let mut mappings = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
    mappings.retain(|known| known.strong_count() > 0);
    mappings.push(Arc::downgrade(&mapping));
    Bytes::from_owner(Owner(mapping))
}

/// Releases the pages under `bytes`, if they are part of a mapping.
pub fn release_pages(bytes: &[u8]) {
    let locate = |mapping: &Weak<dyn Mapping>| {
        let mapping = mapping.upgrade()?;
        let start = bytes
            .as_ptr()
            .addr()
            .checked_sub(mapping.bytes().as_ptr().addr())?;
        (start + bytes.len() <= mapping.bytes().len()).then_some((mapping, start))
    };
    let found = MAPPINGS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .iter()
        .find_map(locate);
    if let Some((mapping, start)) = found {
        mapping.release(start..start + bytes.len());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;
    use crate::{Constant, DType, Op, Tensor};

    struct Recorder(Vec<u8>, Sender<Range<usize>>);

    impl Mapping for Recorder {
        fn bytes(&self) -> &[u8] {
            &self.0
        }

        fn release(&self, range: Range<usize>) {
            self.1.send(range).unwrap();
        }
    }

    #[test]
    fn a_lazy_constant_releases_just_its_mapped_parts() {
        let (sender, released) = channel();
        let bytes = share_mapping(Recorder(vec![0; 100], sender));
        let mapped = Constant::from_shared(DType::U8, vec![30], bytes.slice(10..40)).unwrap();
        let owned = Constant::from(Tensor::vector([0_u8; 5]));
        let both = Constant::lazy(Op::Concat { axis: 0 }, vec![owned, mapped]).unwrap();
        both.release_pages();
        assert_eq!(Vec::from_iter(released.try_iter()), vec![10..40; 1]);
    }
}
