//! Matmuls and convolutions: a tiled GEMM, or a GEMV if there are few rows.

mod blocks;
mod cost;
mod gemv;
mod operands;
mod packing;
mod tiled;
mod tiling;

use tachylite_ir::{Conv, DType, Result};

use super::Job;
use crate::link::Linked;
pub(crate) use blocks::CodeBits;
use operands::Contraction;
pub(super) use tiled::specialize_fragment;
pub(super) use tiling::VECTOR_BYTES;

pub(super) fn matmul(job: Job, accumulator: DType) -> Result<Vec<Linked>> {
    link(job, Contraction::matmul(job, accumulator)?, accumulator)
}

pub(super) fn conv(job: Job, conv: &Conv) -> Result<Vec<Linked>> {
    link(job, Contraction::conv(job, conv)?, conv.accumulator)
}

fn link(job: Job, contraction: Contraction, accumulator: DType) -> Result<Vec<Linked>> {
    match job.sums_words(accumulator) && !gemv::suits(job, &contraction) {
        true => Ok(vec![tiled::link(job, &contraction, accumulator)?]),
        false => gemv::link(job, &contraction, accumulator),
    }
}
