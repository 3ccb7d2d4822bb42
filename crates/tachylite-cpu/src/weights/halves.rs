//! Packing weights that 16-bit floats hold without loss as [`Compressed`] panels.

use std::ops::Range;

use half::f16;
use tachylite_ir::{Constant, Contents, DType};

use super::matrix::WeightMatrix;
use crate::base::partition::pieces;
use crate::microkernels::{Code, Compressed};

/// The 16-bit float that holds every element. Many models are trained in `bf16` and saved in `f32`.
pub fn half_code(constant: &Constant) -> Option<Code> {
    let of_part = |part: &Constant| {
        let base = part.beneath_views().0;
        match (base.dtype(), base.contents()) {
            (DType::F16, _) => Some(Code::Half),
            (DType::BF16, _) => Some(Code::BFloat),
            (DType::F32, Contents::Stored(bytes)) => {
                let is_short = |words: &[[u8; 4]]| {
                    words
                        .iter()
                        .fold(0, |low, word| low | u32::from_le_bytes(*word) << 16)
                        == 0
                };
                bytes
                    .as_chunks()
                    .0
                    .chunks(1024)
                    .all(is_short)
                    .then_some(Code::BFloat)
            }
            _ => None,
        }
    };
    let mut codes = constant.side_by_side().iter().map(of_part);
    let first = codes.next()??;
    codes.all(|code| code == Some(first)).then_some(first)
}

/// Writes the panel of some columns over zeros.
pub fn write_half_panel(
    source: &WeightMatrix<'_>,
    form: Compressed,
    columns: Range<usize>,
    panel: &mut [f32],
) {
    let lanes = source.microkernels.lanes();
    let width = columns.len().next_multiple_of(lanes);
    let mut floats = vec![0.0; form.block * width];
    let blocks = bytemuck::cast_slice_mut(panel).chunks_mut(form.words_before(form.block) * width);
    for (steps, block) in pieces(0..source.depth(), form.block).zip(blocks) {
        source.read(steps, columns.clone(), &mut floats);
        for (words, rows) in block.chunks_mut(width).zip(floats.chunks(2 * width)) {
            match form.code {
                Code::Half => write_halves(rows, lanes, words),
                _ => interleave(rows, words, |value| value.to_bits() >> 16),
            }
        }
    }
}

/// Merges some rows, each as long as `words`, into fields of equal width over zeros.
pub fn interleave(rows: &[f32], words: &mut [u32], field: impl Fn(f32) -> u32) {
    let bits = 32 / (rows.len() / words.len());
    for (part, row) in rows.chunks(words.len()).enumerate() {
        for (word, &value) in words.iter_mut().zip(row) {
            *word |= (field(value) & (u32::MAX >> (32 - bits))) << (part * bits);
        }
    }
}

fn write_halves(rows: &[f32], lanes: usize, words: &mut [u32]) {
    use half::slice::HalfFloatSliceExt;

    let (first, second) = rows.split_at(words.len());
    let steps = first
        .chunks(lanes)
        .zip(second.chunks(lanes))
        .flat_map(<[_; 2]>::from);
    for (halves, step) in bytemuck::cast_slice_mut::<u32, f16>(words)
        .chunks_mut(lanes)
        .zip(steps)
    {
        halves.convert_from_f32_slice(step);
    }
}
