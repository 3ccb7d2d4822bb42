//! The block allocator of a paged KV cache. A lease is counted by reference, so sequences share blocks.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

/// The positions in a block. Attention's tiles of keys are no larger, and a fork copies one block.
pub(super) const BLOCK_SIZE: usize = 64;

/// Leases the numbers from 0 on, lowest first. The pools grow to cover those that a step uses.
#[derive(Default)]
pub(super) struct Allocator(Arc<Mutex<Numbers>>);

#[derive(Default)]
struct Numbers {
    returned: BTreeSet<usize>,
    first_unused: usize,
}

/// A block, or a row of recurrent states, which is free again once this is dropped.
pub(super) struct Lease {
    pub number: usize,
    numbers: Arc<Mutex<Numbers>>,
}

impl Allocator {
    pub fn lease(&self) -> Arc<Lease> {
        let mut numbers = self.0.lock();
        let number = numbers.returned.pop_first().unwrap_or(numbers.first_unused);
        numbers.first_unused = numbers.first_unused.max(number + 1);
        Arc::new(Lease {
            number,
            numbers: self.0.clone(),
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.numbers.lock().returned.insert(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_free_once_its_last_holder_has_gone() {
        let allocator = Allocator::default();
        let (first, second) = (allocator.lease(), allocator.lease());
        let shared = first.clone();
        drop(first);
        let third = allocator.lease();
        assert_eq!([shared.number, second.number, third.number], [0, 1, 2]);
        drop((third, shared));
        assert_eq!(allocator.lease().number, 0);
    }
}
