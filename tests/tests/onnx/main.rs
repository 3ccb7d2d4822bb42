//! The ONNX importer, on models that the tests write or that the repository holds.

mod cases;
mod custom;
mod host_kernels;
mod import;
mod invalid_models;
mod loops;
mod maps;
mod non_finite;
mod operators;
mod quantized_weights;
mod trees;
