//! Tests of the crate's internal interfaces. The shared suite tests the kernels.

mod gemm_interface;
mod guard_pages;
mod layers;
