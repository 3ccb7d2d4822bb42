//! A caching allocator for device tensors, which callers may make and drop with every run.
//!
//! Asking the driver takes about as long as a run, so tensors are suballocated from large blocks.
//! But one block is many times what a small model needs, whose few inputs and outputs recur in much
//! the same sizes. So the first few tensors get buffers of their own size, which later ones reuse.

use std::ops::RangeInclusive;
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;
use tachylite_ir::Result;

use crate::driver::{BLOCK_BYTES, Buffer, Device};

const MAX_REUSED: usize = 8;

/// A tensor reuses a buffer up to so many times its size, and replaces one that is as much smaller.
const SIMILAR: u64 = 4;

/// The buffers that are reused. One is free when no tensor shares it.
#[derive(Default)]
pub(crate) struct TensorPool(Mutex<Vec<Arc<Buffer>>>);

impl TensorPool {
    /// A buffer of at least so many bytes, with unspecified contents.
    pub fn allocate(&self, device: &Arc<Device>, bytes: u64) -> Result<Arc<Buffer>> {
        let transient = || Buffer::transient(device, bytes, "a tensor").map(Arc::new);
        if bytes > BLOCK_BYTES {
            return transient();
        }
        let mut reused = self.0.lock();
        let free_within = |sizes: RangeInclusive<u64>| {
            let is_free = |buffer: &Arc<Buffer>| Arc::strong_count(buffer) == 1;
            (reused.iter())
                .positions(move |buffer| is_free(buffer) && sizes.contains(&buffer.bytes()))
                .min_by_key(|&position| reused[position].bytes().abs_diff(bytes))
        };
        if let Some(position) = free_within(bytes..=bytes * SIMILAR) {
            return Ok(reused[position].clone());
        }
        match free_within(bytes / SIMILAR..=bytes) {
            Some(outgrown) => drop(reused.swap_remove(outgrown)),
            None if reused.len() == MAX_REUSED => return transient(),
            None => {}
        }
        // The next tensor may be a little longer.
        let limit = device.adapter.hardware.allocation_bytes.max(bytes);
        let buffer = Buffer::new(device, (bytes + bytes / 8).min(limit), "a tensor")?;
        Ok(reused.push_mut(Arc::new(buffer)).clone())
    }
}
