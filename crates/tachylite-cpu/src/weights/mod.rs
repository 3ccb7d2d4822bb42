//! Constants in the form that kernels read them, made once and shared between plans.

mod compressed;
mod direct;
mod format;
mod pack;
mod source;
mod winograd_cost;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::{Constant, Contents, Result, Tensor};

use self::direct::DirectFilters;
pub use self::format::{Format, Panels, is_exact_in_floats};
pub use self::winograd_cost::MAX_TILES;
use crate::base::memory::{ALIGNMENT, Memory};
use crate::base::thread_pool::ThreadPool;
use crate::microkernels::{Compressed, Microkernels, SaturatingWeights};

/// A constant, and the form in which a kernel wants it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub constant: Constant,
    /// The shape under which the kernel reads it.
    pub shape: Vec<usize>,
    pub format: Format,
}

/// What became of a weight's panels, given the values in them.
pub enum Packing {
    Whole,
    Compressed(Compressed),
    /// Whole, with products that can saturate.
    Saturating(SaturatingWeights),
    /// Whole, for Winograd's algorithm, which not every tile suits.
    Winograd(DirectFilters),
}

enum Storage {
    /// Bytes at any alignment, usually in a mapped file.
    Stored(Constant),
    Tensor(Tensor),
    /// Part of the memory that holds everything packed for one plan.
    Packed {
        memory: Arc<Memory>,
        offset: usize,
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

    pub fn packing(&self) -> &Packing {
        match &*self.0 {
            Storage::Packed { packing, .. } => packing,
            _ => &Packing::Whole,
        }
    }
}

impl Storage {
    /// A constant's elements in row-major order, at any alignment.
    fn unaligned(constant: &Constant) -> Result<Self> {
        match constant.contents() {
            Contents::Stored(_) => Ok(Self::Stored(constant.clone())),
            Contents::Lazy { .. } => tachylite_ref::materialize(constant).map(Self::Tensor),
        }
    }

    fn start(&self) -> *mut u8 {
        match self {
            Self::Stored(constant) => match constant.contents() {
                Contents::Stored(bytes) => bytes.as_ptr().cast_mut(),
                Contents::Lazy { .. } => unreachable!("recipes are evaluated to tensors"),
            },
            Self::Tensor(tensor) => tensor.as_bytes().as_ptr().cast_mut(),
            Self::Packed { memory, offset, .. } => memory.start().wrapping_add(*offset),
        }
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

        // One block for all of them wastes no part of a huge page between weights. What compact
        // forms leave of it is never touched.
        let bytes = |words: usize| {
            words
                .saturating_mul(size_of::<f32>())
                .next_multiple_of(ALIGNMENT)
        };
        let most = missing
            .iter()
            .map(|(request, _)| bytes(request.format.len(&request.shape, microkernels)));
        let most = most.fold(0, usize::saturating_add);
        let (memory, end) = (Arc::new(Memory::zeroed(most)?), AtomicUsize::new(0));
        let make = |request: &Request| match request.format {
            Format::Plain => tachylite_ref::materialize(&request.constant).map(Storage::Tensor),
            Format::Table => Storage::unaligned(&request.constant),
            _ => {
                let mut offset = 0;
                let packing = pack::pack(request, microkernels, |words| {
                    offset = end.fetch_add(bytes(words), Ordering::Relaxed);
                    assert!(offset + bytes(words) <= most);
                    // SAFETY: these zeros were just set aside for this request alone.
                    unsafe {
                        std::slice::from_raw_parts_mut(memory.start().add(offset).cast(), words)
                    }
                })?;

                Ok(Storage::Packed {
                    memory: memory.clone(),
                    offset,
                    packing,
                })
            }
        };
        pool.install(|| {
            missing
                .into_iter()
                .par_bridge()
                .try_for_each(|(request, weight)| {
                    *weight = Some(Arc::new(make(request)?));
                    // What is still read from the file comes back as it is needed.
                    request.constant.release_pages();
                    Result::Ok(())
                })
        })?;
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
