//! Every family of kernels on every target, against the reference evaluator.
//!
//! A test is named `FAMILY::WHAT::on_TARGET`, so a filter can pick any of the three. To add one, write a
//! function and name it in its file's `on_every_target!`.

mod attention;
mod convolution;
mod convolution_groups;
mod convolution_prologues;
mod data_movement;
mod elementwise;
mod execution;
mod gather_matmul;
mod matmul;
#[cfg(feature = "cpu")]
mod matrix_instructions;
mod non_finite;
mod normalization;
mod paged_attention;
mod projection;
mod quantized;
mod quantized_constants;
mod recurrent;
mod reduction;
mod row_lengths;
mod scan_and_sort;

const FLOATS: [&str; 4] = ["f32", "f16", "bf16", "f64"];
const INTEGERS: [&str; 8] = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"];

/// The attributes of a 3×3 convolution that keeps the size.
const SAME: &str = "size=[3, 3] padding=[1:1, 1:1]";
/// The same for 3×3×3.
const SAME_3D: &str = "size=[3, 3, 3] padding=[1:1, 1:1, 1:1]";

fn numbers() -> impl Iterator<Item = &'static str> {
    FLOATS.into_iter().chain(INTEGERS)
}
