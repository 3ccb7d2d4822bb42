//! Reusing the memory of a kernel's last result.
//!
//! The allocator gives large blocks back to the system. Faulting their pages in again takes several times
//! as long as clearing them, and far longer than filling a sparse matrix.

use std::mem;
use std::sync::{Arc, Mutex, Weak};

use tachylite_ir::{DType, Result, Tensor, element_count, error, zeroed_vec};

/// Holds the memory of one matrix that has been dropped.
#[derive(Default)]
pub(crate) struct Spare(Arc<Mutex<Vec<f32>>>);

/// Floats that return to their [`Spare`].
struct Loan {
    floats: Vec<f32>,
    lender: Weak<Mutex<Vec<f32>>>,
}

impl Spare {
    /// A tensor of `f32` that starts as zeros, and that `fill` writes.
    pub fn tensor(
        &self,
        shape: &[usize],
        fill: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<Tensor> {
        let count = element_count(shape);
        let spare = self.0.lock().map(|mut spare| mem::take(&mut *spare));
        let mut floats = spare.unwrap_or_default();
        // Memory that is far too large is let go, so that one large batch is not paid for ever after.
        if (count..=count.saturating_mul(2)).contains(&floats.capacity()) {
            floats.clear();
            floats.resize(count, 0.0);
        } else {
            drop(floats);
            floats = zeroed_vec(count)
                .ok_or_else(|| error!(OutOfMemory, "too little memory for f32{shape:?}"))?;
        }
        fill(&mut floats)?;
        let lender = Arc::downgrade(&self.0);
        Tensor::from_sole_owner(DType::F32, shape.to_vec(), Loan { floats, lender })
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.floats)
    }
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.floats)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(lender) = self.lender.upgrade()
            && let Ok(mut spare) = lender.lock()
        {
            mem::swap(&mut *spare, &mut self.floats);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_cleared_and_used_again_once_its_tensor_is_dropped() {
        let spare = Spare::default();
        let ones = |floats: &mut [f32]| {
            assert!(floats.iter().all(|&float| float == 0.0));
            floats.fill(1.0);
            Ok(())
        };
        let start = |tensor: &Tensor| tensor.as_bytes().as_ptr();
        let [first, second] = [(); 2].map(|()| spare.tensor(&[4], ones).unwrap());
        let freed = start(&first);
        assert_ne!(start(&second), freed);
        drop(first);
        assert_eq!(start(&spare.tensor(&[3], ones).unwrap()), freed);
    }
}
