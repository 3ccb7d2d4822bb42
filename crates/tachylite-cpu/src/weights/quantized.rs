//! Packing quantised weights as [`Compressed`] panels of 4-bit or 8-bit codes.

use std::ops::Range;

use tachylite_ir::{Blockwise, Quantized, Result};
use tachylite_ref::materialize;
use tachylite_target::{CodeReader, ParameterReader};

use crate::microkernels::{Code, Compressed};

/// A quantised `[K, N]` matrix on its way into panels.
pub struct QuantizedPanels {
    pub form: Compressed,
    depth: usize,
    codes: CodeReader,
    scales: ParameterReader,
    zero_points: ParameterReader,
    /// What is taken from each code, to bring it into a signed range.
    centre: f32,
}

impl QuantizedPanels {
    /// Takes the first length of block within which no scale or zero point changes, if any.
    pub fn new(
        quantized: &Quantized,
        mut lengths: impl Iterator<Item = usize>,
    ) -> Result<Option<Self>> {
        let (scales, zero_points) = (quantized.scales(), quantized.zero_points());
        let [depth, columns] = [0, 1].map(|axis| quantized.codes().shape()[axis]);
        let Some(block) = lengths.find(|&length| quantized.is_constant_within(0, length)) else {
            return Ok(None);
        };
        let reader =
            |values: &Blockwise| ParameterReader::new(values, [depth, columns], block, materialize);
        let (scales, zero_points) = (reader(scales)?, reader(zero_points)?);

        let (code, bits, half) = match quantized.bits() {
            ..=4 => (Code::Nibble, 4, 8.0),
            _ => (Code::Byte, 8, 128.0),
        };
        let count = (1 << quantized.bits()) as f32;
        let lowest = if quantized.is_signed() {
            -count / 2.0
        } else {
            0.0
        };
        // One zero point for all needs no offsets, if the codes fit around it.
        let first = zero_points.get(0, 0);
        let is_first_in =
            |column| (0..depth / block).all(|at| zero_points.get(column, at) == first);
        let is_centre = first.fract() == 0.0
            && (lowest + count - half..=lowest + half).contains(&first)
            && (quantized.zero_points().values.count() == 1 || (0..columns).all(is_first_in));
        let centre = if is_centre { first } else { lowest + half };
        let bias = if code == Code::Nibble { half } else { 0.0 };
        let offset = (bias - centre) as i32 as u8;
        Ok(Some(Self {
            form: Compressed {
                code,
                block,
                has_offsets: !is_centre,
            },
            depth,
            codes: CodeReader::new(quantized.codes(), bits, offset, materialize)?,
            scales,
            zero_points,
            centre,
        }))
    }

    /// Writes the panel of some columns over zeros.
    pub fn write(&self, columns: Range<usize>, panel: &mut [f32]) {
        let Self { form, depth, .. } = *self;
        let width = panel.len() / form.block_row(depth);
        let mut words = vec![0; depth / form.code.per_word()];
        for (position, column) in columns.enumerate() {
            self.codes.read(column, 0..depth, &mut words);
            let blocks = panel.chunks_mut(form.block_row(form.block) * width);
            let words = words.chunks(form.block / form.code.per_word());
            for (index, (block, words)) in blocks.zip(words).enumerate() {
                block[position] = self.scales.get(column, index);
                if form.has_offsets {
                    block[width + position] = self.centre - self.zero_points.get(column, index);
                }
                for (row, &word) in (form.headers()..).zip(words) {
                    block[row * width + position] = f32::from_bits(word);
                }
            }
        }
    }
}
