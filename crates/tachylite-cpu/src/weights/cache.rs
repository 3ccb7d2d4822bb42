//! The cache of packed weights, through which the plans of a session share them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::Result;

use super::format::{Format, Request};
use super::pack::{Packing, most_words, pack};
use super::row_major::RowMajor;
use crate::base::memory::{ALIGNMENT, Memory, Side};
use crate::base::thread_pool::ThreadPool;
use crate::microkernels::{Compressed, Microkernels};

/// Fewer elements than this are packed sooner than another thread wakes.
const MIN_SHARED: usize = 1 << 14;

enum Storage {
    RowMajor(RowMajor),
    /// Part of the memory that holds everything packed for one plan.
    Packed {
        memory: Arc<Memory>,
        bytes: Range<usize>,
        packing: Packing,
    },
}

/// A constant in some [`Format`]. Clones share it.
#[derive(Clone)]
pub struct Weight(Arc<Storage>);

impl Weight {
    /// Its first byte, which must not be written through.
    pub fn start(&self) -> *mut u8 {
        self.0.start()
    }

    pub fn compression(&self) -> Option<Compressed> {
        match self.packing() {
            Packing::Compressed(form) => Some(*form),
            _ => None,
        }
    }

    pub fn packing(&self) -> &Packing {
        match &*self.0 {
            Storage::Packed { packing, .. } => packing,
            _ => &Packing::Whole,
        }
    }
}

impl Storage {
    fn start(&self) -> *mut u8 {
        match self {
            Self::RowMajor(elements) => elements.start(),
            Self::Packed { memory, bytes, .. } => memory.start().wrapping_add(bytes.start),
        }
    }

    /// The same bytes, moved against a guard page.
    fn guarded(self, side: Side) -> Result<Self> {
        let len = match &self {
            Self::RowMajor(elements) => elements.bytes().len(),
            Self::Packed { bytes, .. } => bytes.len(),
        };
        // SAFETY: the storage has that many bytes.
        let memory = Arc::new(unsafe { Memory::guarded_copy(self.start(), len, side) }?);
        let packing = match self {
            Self::RowMajor(_) => Packing::Whole,
            Self::Packed { packing, .. } => packing,
        };
        Ok(Self::Packed {
            memory,
            bytes: 0..len,
            packing,
        })
    }
}

/// The weights that some plan still uses.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<Request, Weak<Storage>>>);

impl Cache {
    /// The weight for each request. Those that no plan has yet are made in parallel.
    pub fn get(
        &self,
        requests: &[Request],
        microkernels: &dyn Microkernels,
        pool: &ThreadPool,
        guard_pages: Option<Side>,
    ) -> Result<Vec<Weight>> {
        let mut weights: Vec<_> = {
            let mut cache = self.0.lock();
            cache.retain(|_, weight| weight.strong_count() > 0);
            requests
                .iter()
                .map(|request| cache.get(request)?.upgrade())
                .collect()
        };
        let mut missing: Vec<_> = requests
            .iter()
            .zip(&mut weights)
            .filter(|(_, known)| known.is_none())
            .collect();
        // A source is resident until it has been packed. With the largest first, that is while
        // little else is.
        missing.sort_by_key(|(request, _)| Reverse(request.constant.count()));

        // One block for all of them wastes no part of a huge page between weights. What compressed
        // forms leave of it is never touched.
        let bytes = |words: usize| {
            words
                .saturating_mul(size_of::<f32>())
                .next_multiple_of(ALIGNMENT)
        };
        let most = missing
            .iter()
            .map(|(request, _)| bytes(most_words(request, microkernels)));
        let most = most.fold(0, usize::saturating_add);
        let (memory, end) = (Arc::new(Memory::zeroed(most)?), AtomicUsize::new(0));
        let make = |request: &Request| match request.format {
            Format::Plain => tachylite_ref::materialize(&request.constant)
                .map(|tensor| Storage::RowMajor(RowMajor::Evaluated(tensor))),
            Format::Table => RowMajor::new(&request.constant).map(Storage::RowMajor),
            _ => {
                let mut taken = 0..0;
                let packing = pack(request, microkernels, |words| {
                    let offset = end.fetch_add(bytes(words), Ordering::Relaxed);
                    taken = offset..offset + words * size_of::<f32>();
                    assert!(offset + bytes(words) <= most);
                    // SAFETY: these zeros were just set aside for this request alone.
                    unsafe {
                        std::slice::from_raw_parts_mut(memory.start().add(offset).cast(), words)
                    }
                })?;

                Ok(Storage::Packed {
                    memory: memory.clone(),
                    bytes: taken,
                    packing,
                })
            }
        };
        let is_little = (missing.iter().map(|(request, _)| request.constant.count()))
            .fold(0, usize::saturating_add)
            < MIN_SHARED;
        let fill = |(request, weight): (&Request, &mut Option<_>)| {
            *weight = Some(Arc::new(match guard_pages {
                Some(side) => make(request)?.guarded(side)?,
                None => make(request)?,
            }));
            // What is still read from the file comes back as it is needed.
            request.constant.release_pages();
            Result::Ok(())
        };
        match is_little {
            true => missing.into_iter().try_for_each(fill)?,
            false => pool.install(|| missing.into_iter().par_bridge().try_for_each(fill))?,
        }
        let weights: Vec<_> = weights.into_iter().flatten().collect();
        self.0.lock().extend(
            requests
                .iter()
                .cloned()
                .zip(weights.iter().map(Arc::downgrade)),
        );
        Ok(weights.into_iter().map(Weight).collect())
    }
}
