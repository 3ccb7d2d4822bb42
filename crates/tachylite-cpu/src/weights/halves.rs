//! Packing weights that 16-bit floats hold without loss: as [`Compressed`] panels, or for a `bf16`
//! microkernel.

use std::ops::Range;

use half::f16;
use tachylite_ir::{Constant, Contents, DType, Op, Result, ScalarOp};

use super::matrix::WeightMatrix;
use crate::base::matrix::{Extent, MatrixPtr};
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

/// The constant without its lazy casts to a 16-bit float. Packing in that type rounds just as they
/// do, and so spares a copy of the weights.
pub fn unrounded(constant: &Constant) -> Result<Constant> {
    let Contents::Lazy { op, inputs } = constant.contents() else {
        return Ok(constant.clone());
    };
    let source = inputs.first().map(Constant::dtype);
    match (op, source) {
        (Op::Elementwise(ScalarOp::Cast(DType::F16 | DType::BF16)), Some(DType::F32)) => {
            Ok(inputs[0].clone())
        }
        (Op::Elementwise(ScalarOp::Cast(DType::F32)), Some(DType::F16 | DType::BF16)) => {
            unrounded(&inputs[0])
        }
        _ if op.is_view() || constant.side_by_side().len() > 1 => {
            let inputs = inputs.iter().map(unrounded).collect::<Result<_>>()?;
            // Parts that now differ in type cannot be joined.
            Ok(Constant::lazy(op.clone(), inputs).unwrap_or_else(|_| constant.clone()))
        }
        _ => Ok(constant.clone()),
    }
}

/// Writes the panel of some columns as rows of words, each with two `bf16` along the depth.
pub fn write_pairs(source: &WeightMatrix<'_>, columns: Range<usize>, panel: &mut [f32]) {
    /// The rows that are read at a time, which stay in L1.
    const ROWS: usize = 64;

    let width = 2 * panel.len() / source.depth();
    let mut floats = vec![0.0; ROWS * width];
    for (rows, words) in pieces(0..source.depth(), ROWS).zip(panel.chunks_mut(ROWS / 2 * width)) {
        let extent = Extent::new(rows.len(), width);
        source.read(rows, columns.clone(), &mut floats[..extent.len()]);
        let [floats, words] =
            [&mut floats[..], words].map(|rows| MatrixPtr::dense(rows.as_mut_ptr(), width));
        // SAFETY: the floats have the extent, and the words half its rows.
        unsafe { (source.microkernels).pair_rows(DType::F32, floats.cast(), words, extent) };
    }
}

/// Writes the panel of some columns.
pub fn write_half_panel(
    source: &WeightMatrix<'_>,
    form: Compressed,
    columns: Range<usize>,
    panel: &mut [f32],
) {
    if form.code == Code::BFloat {
        return write_pairs(source, columns, panel);
    }
    let lanes = source.microkernels.lanes();
    let width = columns.len().next_multiple_of(lanes);
    let mut floats = vec![0.0; form.block * width];
    let blocks = panel.chunks_mut(form.words_before(form.block) * width);
    for (steps, block) in pieces(0..source.depth(), form.block).zip(blocks) {
        source.read(steps, columns.clone(), &mut floats);
        for (words, rows) in block.chunks_mut(width).zip(floats.chunks(2 * width)) {
            write_halves(rows, lanes, words);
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

fn write_halves(rows: &[f32], lanes: usize, words: &mut [f32]) {
    use half::slice::HalfFloatSliceExt;

    let (first, second) = rows.split_at(words.len());
    let steps = first
        .chunks(lanes)
        .zip(second.chunks(lanes))
        .flat_map(<[_; 2]>::from);
    for (halves, step) in bytemuck::cast_slice_mut::<f32, f16>(words)
        .chunks_mut(lanes)
        .zip(steps)
    {
        halves.convert_from_f32_slice(step);
    }
}
