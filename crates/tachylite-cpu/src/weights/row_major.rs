//! A constant's elements in memory, in row-major order.

use tachylite_ir::{Constant, Contents, Result, Tensor};

/// The elements of a constant, at any alignment.
pub enum RowMajor {
    /// Usually in a mapped file.
    Stored(Constant),
    Evaluated(Tensor),
}

impl RowMajor {
    /// Evaluates a lazy constant, and leaves a stored one where it lies.
    pub fn new(constant: &Constant) -> Result<Self> {
        match constant.contents() {
            Contents::Stored(_) => Ok(Self::Stored(constant.clone())),
            _ => tachylite_ref::materialize(constant).map(Self::Evaluated),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Stored(constant) => match constant.contents() {
                Contents::Stored(bytes) => bytes,
                _ => unreachable!("lazy constants are evaluated to tensors"),
            },
            Self::Evaluated(tensor) => tensor.as_bytes(),
        }
    }

    /// The first byte, which must not be written through.
    pub fn start(&self) -> *mut u8 {
        self.bytes().as_ptr().cast_mut()
    }
}
