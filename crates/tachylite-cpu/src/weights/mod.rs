//! Constants in the form that kernels read them, made once and shared between plans.

mod format;
mod pack;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::{Constant, Contents, Result, Tensor};

pub use self::format::{Format, Panels};
use crate::memory::{ALIGNMENT, Memory};
use crate::routines::Routines;
use crate::team::Team;

/// A constant, and the form in which a kernel wants it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub constant: Constant,
    /// The shape under which the kernel reads it.
    pub shape: Vec<usize>,
    pub format: Format,
}

enum Storage {
    /// Bytes at any alignment, usually in a mapped file.
    Stored(Constant),
    Tensor(Tensor),
    /// Part of the memory that holds everything packed for one plan.
    Packed(Arc<Memory>, usize),
}

/// A constant in some [`Format`]. Clones share it.
#[derive(Clone)]
pub struct Weight(Arc<Storage>);

impl Weight {
    /// Its first byte, which must not be written through.
    pub fn start(&self) -> *mut u8 {
        self.0.start()
    }
}

impl Storage {
    /// A constant's elements in row-major order, at any alignment.
    fn unaligned(constant: &Constant) -> Result<Self> {
        match constant.contents() {
            Contents::Stored(_) => Ok(Self::Stored(constant.clone())),
            Contents::Recipe { .. } => tachylite_ref::materialize(constant).map(Self::Tensor),
        }
    }

    fn start(&self) -> *mut u8 {
        match self {
            Self::Stored(constant) => match constant.contents() {
                Contents::Stored(bytes) => bytes.as_ptr().cast_mut(),
                Contents::Recipe { .. } => unreachable!("recipes are evaluated to tensors"),
            },
            Self::Tensor(tensor) => tensor.as_bytes().as_ptr().cast_mut(),
            Self::Packed(memory, offset) => memory.start().wrapping_add(*offset),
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
        routines: &dyn Routines,
        team: &Team,
    ) -> Result<Vec<Weight>> {
        let known: Vec<_> = {
            let mut cache = self.0.lock();
            cache.retain(|_, weight| weight.strong_count() > 0);
            requests
                .iter()
                .map(|request| cache.get(request)?.upgrade())
                .collect()
        };
        // One block for all of them wastes no part of a huge page between weights.
        let mut end = 0_usize;
        let place = |(request, known): (&Request, &Option<_>)| {
            let len = known
                .as_ref()
                .map_or_else(|| request.format.len(&request.shape, routines), |_| 0);
            let start = end;
            end = end.saturating_add((len * size_of::<f32>()).next_multiple_of(ALIGNMENT));
            start
        };
        let offsets: Vec<_> = requests.iter().zip(&known).map(place).collect();
        let memory = Arc::new(Memory::zeroed(end)?);

        let make = |request: &Request, offset| match request.format {
            Format::Plain => tachylite_ref::materialize(&request.constant).map(Storage::Tensor),
            Format::Table => Storage::unaligned(&request.constant),
            _ => {
                let storage = Storage::Packed(memory.clone(), offset);
                let len = request.format.len(&request.shape, routines);
                // SAFETY: these zeros were set aside for this request alone.
                let packed = unsafe { std::slice::from_raw_parts_mut(storage.start().cast(), len) };
                pack::pack(request, routines, packed).map(|()| storage)
            }
        };
        let weights: Vec<_> = team.install(|| {
            let jobs = (requests, known, offsets).into_par_iter().with_max_len(1);
            jobs.map(|(request, known, offset)| {
                known.map_or_else(|| make(request, offset).map(Arc::new), Ok)
            })
            .collect::<Result<_>>()
        })?;
        self.0.lock().extend(
            requests
                .iter()
                .cloned()
                .zip(weights.iter().map(Arc::downgrade)),
        );
        Ok(weights.into_iter().map(Weight).collect())
    }
}
