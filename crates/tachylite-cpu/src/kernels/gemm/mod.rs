//! GEMM and GEMV: matmul, and convolution as an indirect GEMM.

mod blocking;
mod contraction;
mod driver;
mod gemv;
mod input;
mod k_blocks;
mod rhs;
mod shared_limbs;

pub use self::blocking::{MAX_ROWS, MAX_SUMS};
pub use self::contraction::bind;
pub use self::driver::{ActiveDriver, Driver};
pub use self::gemv::max_compressed_rows;
pub use self::input::{PendingInput, in_words, input_words};
pub use self::rhs::{PackedRhs, Rhs};
