//! The weights that are on a device, shared among a target's plans.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use itertools::Itertools;
use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::Result;

use crate::driver::Buffer;
use crate::gpu::Gpu;
use crate::kernel::Weight;

/// A weight that is being packed takes twice its size of the host's memory. Loading in waves keeps that
/// to a part of the model, however many threads there are.
const WAVES: u64 = 4;
const MIN_WAVE_BYTES: u64 = 128 << 20;

/// Each weight lives as long as some plan uses it.
#[derive(Default)]
pub(crate) struct Weights(Mutex<HashMap<Weight, Weak<Placed>>>);

/// Weights that are loaded together share buffers of just the size that they need.
pub(crate) struct Placed {
    slab: Arc<Buffer>,
    offset: u64,
    bytes: u64,
}

impl Drop for Placed {
    fn drop(&mut self) {
        (self.slab.device().weight_bytes).fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Placed {
    fn new(slab: Arc<Buffer>, offset: u64, bytes: u64) -> Self {
        (slab.device().weight_bytes).fetch_add(bytes, Ordering::Relaxed);
        Self {
            slab,
            offset,
            bytes,
        }
    }

    pub fn address(&self) -> u64 {
        self.slab.address() + self.offset
    }
}

impl Weights {
    /// The given weights on the device. Those not yet there are evaluated and copied in parallel.
    pub fn load(
        &self,
        gpu: &Gpu,
        wanted: HashSet<&Weight>,
    ) -> Result<HashMap<Weight, Arc<Placed>>> {
        let (mut loaded, mut missing) = (HashMap::new(), Vec::new());
        {
            let mut known = self.0.lock();
            known.retain(|_, weak| weak.strong_count() > 0);
            for weight in wanted {
                match known.get(weight).and_then(Weak::upgrade) {
                    Some(placed) => _ = loaded.insert(weight.clone(), placed),
                    None => missing.push((weight, weight.bytes()? as u64)),
                }
            }
        }
        // The largest start first, so that none of them is left to finish alone.
        missing.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let places = place(gpu, missing.iter().map(|&(_, bytes)| bytes))?;
        let total: u64 = missing.iter().map(|&(_, bytes)| bytes).sum();
        let (wave_bytes, mut end) = ((total / WAVES).max(MIN_WAVE_BYTES), 0);
        let waves = missing.iter().zip(&places).chunk_by(|((_, bytes), _)| {
            end += bytes;
            (end - bytes) / wave_bytes
        });
        for (_, wave) in &waves {
            let wave = Vec::from_iter(wave).into_iter().par_bridge();
            wave.try_for_each(|((weight, _), placed)| {
                weight.evaluate(|bytes| gpu.transfers.upload(bytes, &placed.slab, placed.offset))
            })?;
        }

        let mut known = self.0.lock();
        for ((weight, _), placed) in missing.into_iter().zip(places.into_iter().map(Arc::new)) {
            known.insert(weight.clone(), Arc::downgrade(&placed));
            loaded.insert(weight.clone(), placed);
        }
        Ok(loaded)
    }
}

/// Room for weights of the given sizes, in as few allocations as will hold them in that order.
fn place(gpu: &Gpu, sizes: impl Iterator<Item = u64>) -> Result<Vec<Placed>> {
    let (mut slabs, mut places) = (Vec::<u64>::new(), Vec::new());
    for size in sizes {
        let bytes = size.next_multiple_of(Buffer::ALIGNMENT);
        let is_full = |&held: &u64| held.saturating_add(bytes) > gpu.hardware.allocation_bytes;
        if slabs.last().is_none_or(is_full) {
            slabs.push(0);
        }
        let last = slabs.len() - 1;
        places.push((last, slabs[last], size));
        slabs[last] += bytes;
    }
    let allocate = |bytes| Buffer::new(&gpu.device, bytes, "weights").map(Arc::new);
    let slabs = slabs
        .into_iter()
        .map(allocate)
        .collect::<Result<Vec<_>>>()?;
    let placed =
        |(slab, offset, bytes): (usize, _, _)| Placed::new(slabs[slab].clone(), offset, bytes);
    Ok(places.into_iter().map(placed).collect())
}
