//! Each pass on small modules, and all of them on random ones.

mod check;
mod composites;
mod fusion;
mod gather_matmul;
mod host_kernels;
mod layout;
mod limits;
mod paging;
mod precision;
mod projection;
mod quantization;
mod quantized_constants;
mod random;
mod recognition;
mod simplification;
mod structure;
mod vmap;
