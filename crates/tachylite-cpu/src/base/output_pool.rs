//! A pool of output buffers. A large tensor that the caller drops comes back to serve a later run,
//! which spares it the zeroing and the page faults of a new allocation.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tachylite_ir::{DType, Result, Tensor, TensorMut, element_count, error, zeroed_vec};

use super::memory::ALIGNMENT;

/// The allocator recycles blocks of fewer bytes than this well enough.
const LARGE: usize = 32 << 10;

/// Blocks that no tensor uses, oldest first.
#[derive(Default)]
pub struct OutputPool {
    spare: Mutex<Spare>,
}

#[derive(Default)]
struct Spare {
    blocks: VecDeque<Vec<u8>>,
    bytes: usize,
    /// The most bytes to keep: twice the results of the latest run.
    limit: usize,
}

/// An aligned part of a block, which returns to its pool when dropped.
pub struct Loan {
    block: Vec<u8>,
    start: usize,
    len: usize,
    pool: Weak<OutputPool>,
}

/// A result that is being written. Every element must be, since it may hold an older result.
pub enum Output {
    Small(TensorMut),
    Large(Loan),
}

impl OutputPool {
    /// Memory for each of one run's results.
    pub fn outputs<'a>(
        self: &Arc<Self>,
        types: impl IntoIterator<Item = &'a (DType, Vec<usize>)>,
    ) -> Result<Vec<Output>> {
        let mut lent = 0_usize;
        let output = |(dtype, shape): &(DType, Vec<usize>)| {
            let len = dtype.bytes_for(element_count(shape));
            if len < LARGE || *dtype == DType::Bool {
                return TensorMut::zeroed(*dtype, &shape[..]).map(Output::Small);
            }
            lent = lent.saturating_add(len);
            self.lend(len).map(Output::Large)
        };
        let outputs = types.into_iter().map(output).collect();
        if lent > 0 {
            self.spare.lock().limit = lent.saturating_mul(2);
        }
        outputs
    }

    /// Keeps at most so many bytes, until a run has larger results.
    pub fn shrink_to(&self, bytes: usize) {
        let mut spare = self.spare.lock();
        spare.limit = spare.limit.min(bytes);
        spare.trim();
    }

    fn lend(self: &Arc<Self>, len: usize) -> Result<Loan> {
        let least = len.saturating_add(ALIGNMENT);
        let known = self.spare.lock().take(least);
        // Room to spare lets a result that creeps up in size, like a KV cache, reuse its block.
        let block = known.or_else(|| zeroed_vec(least.saturating_add(len / 8)));
        let block =
            block.ok_or_else(|| error!(OutOfMemory, "cannot allocate a result of {len} bytes"))?;
        Ok(Loan {
            start: block.as_ptr().addr().wrapping_neg() % ALIGNMENT,
            block,
            len,
            pool: Arc::downgrade(self),
        })
    }
}

impl Spare {
    fn take(&mut self, least: usize) -> Option<Vec<u8>> {
        let fits = |block: &Vec<u8>| block.len() >= least && block.len() / 2 < least;
        let block = self.blocks.remove(self.blocks.iter().rposition(fits)?)?;
        self.bytes -= block.len();
        Some(block)
    }

    fn give(&mut self, block: Vec<u8>) {
        self.bytes += block.len();
        self.blocks.push_back(block);
        self.trim();
    }

    fn trim(&mut self) {
        while self.bytes > self.limit
            && let Some(oldest) = self.blocks.pop_front()
        {
            self.bytes -= oldest.len();
        }
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.block[self.start..][..self.len]
    }
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.start..][..self.len]
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.spare.lock().give(std::mem::take(&mut self.block));
        }
    }
}

impl Output {
    pub fn start(&mut self) -> *mut u8 {
        match self {
            Self::Small(tensor) => tensor.as_bytes_mut().as_mut_ptr(),
            Self::Large(loan) => loan.as_mut().as_mut_ptr(),
        }
    }

    /// The finished tensor, given the type that it was made for.
    pub fn freeze(self, (dtype, shape): &(DType, Vec<usize>)) -> Result<Tensor> {
        match self {
            Self::Small(tensor) => Ok(tensor.freeze()),
            Self::Large(loan) => Tensor::from_sole_owner(*dtype, shape.clone(), loan),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_only_once_its_tensor_is_dropped_and_few_are_kept() {
        let (pool, types) = (Arc::new(OutputPool::default()), [(DType::F32, vec![LARGE])]);
        let tensor = || {
            pool.outputs(&types)
                .unwrap()
                .remove(0)
                .freeze(&types[0])
                .unwrap()
        };
        let mut held: Vec<_> = (0..10).map(|_| tensor()).collect();
        let address = held.pop().unwrap().as_bytes().as_ptr();
        assert!(
            held.iter()
                .all(|other| other.as_bytes().as_ptr() != address)
        );
        assert_eq!(tensor().as_bytes().as_ptr(), address);
        drop(held);
        assert_eq!(pool.spare.lock().blocks.len(), 1);
    }
}
