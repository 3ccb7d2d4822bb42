//! Tests of the crate's own joints. The kernels are tested by the suite that all targets share.

mod gemm_interface;
mod guard_pages;
mod layers;
