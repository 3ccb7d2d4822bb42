//! GEMM: matmul, and convolution as an indirect GEMM.

mod driver;
mod input;
mod launch;

pub use self::driver::{Depth, PanelFormat, Rhs, multiply, rows_at};
pub use self::input::{Pending, input_words};
pub use self::launch::bind;
