//! Packing quantised weights as [`Compressed`] panels of 4-bit or 8-bit codes.

use std::ops::Range;

use half::f16;
use tachylite_ir::{Blockwise, DType, Quantized, Result};
use tachylite_ref::materialize;
use tachylite_target::{CodeReader, ParameterReader};

use crate::microkernels::{Code, Compressed, Header};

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
    /// The form with the largest headers, for the first length of block within which no scale or
    /// zero point changes, if there is one. This reads none of the parts.
    pub fn largest_form(
        quantized: &Quantized,
        mut lengths: impl Iterator<Item = usize>,
    ) -> Option<Compressed> {
        Some(Compressed {
            code: if quantized.bits() <= 4 {
                Code::Nibble
            } else {
                Code::Byte
            },
            block: lengths.find(|&length| quantized.is_constant_within(0, length))?,
            scales: Header::F32,
            offsets: Header::F32,
        })
    }

    /// Takes the [largest form](Self::largest_form), with no more headers than the parts need.
    pub fn new(
        quantized: &Quantized,
        lengths: impl Iterator<Item = usize>,
    ) -> Result<Option<Self>> {
        let (scales, zero_points) = (quantized.scales(), quantized.zero_points());
        let [depth, columns] = [0, 1].map(|axis| quantized.codes().shape()[axis]);
        let Some(Compressed { code, block, .. }) = Self::largest_form(quantized, lengths) else {
            return Ok(None);
        };
        let reader =
            |values: &Blockwise| ParameterReader::new(values, [depth, columns], block, materialize);
        let (scales, zero_points) = (reader(scales)?, reader(zero_points)?);

        let (bits, half) = match code {
            Code::Nibble => (4, 8.0),
            _ => (8, 128.0),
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
                scales: match quantized.scales().values.beneath_views().0.dtype() {
                    DType::F16 => Header::F16,
                    _ => Header::F32,
                },
                offsets: match quantized.zero_points().values.beneath_views().0.dtype() {
                    _ if is_centre => Header::Absent,
                    // The difference of two bytes is an `f16`.
                    DType::I8 | DType::U8 => Header::F16,
                    _ => Header::F32,
                },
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
        let (width, per_word) = (panel.len() / form.words_before(depth), form.code.per_word());
        // Columns are read whole, as they usually lie. The padding spreads them over a cache's sets.
        let (height, stride) = (depth / per_word, depth / per_word + 16);
        let mut codes = vec![0; columns.len() * stride];
        for (column, words) in columns.clone().zip(codes.chunks_mut(stride)) {
            self.codes.read(column, 0..depth, &mut words[..height]);
        }
        if form.code == Code::Nibble {
            codes.iter_mut().for_each(|word| *word = zip_halves(*word));
        }

        let halves = bytemuck::cast_slice_mut::<f32, [u8; 2]>(panel);
        let blocks = halves.chunks_mut(form.block_halves() * width);
        for (index, block) in blocks.take(depth / form.block).enumerate() {
            let (headers, rows) = block.split_at_mut(form.header_halves() * width);
            let (scales, offsets) = headers.split_at_mut(form.scales as usize * width);
            let scale = |column| self.scales.get(column, index);
            let offset = |column| self.centre - self.zero_points.get(column, index);
            write_header(form.scales, columns.clone().map(scale), scales);
            write_header(form.offsets, columns.clone().map(offset), offsets);
            let rows = rows.as_flattened_mut().as_chunks_mut().0.chunks_mut(width);
            for (row, words) in (index * form.block / per_word..).zip(rows) {
                for (word, column) in words.iter_mut().zip(codes.chunks_exact(stride)) {
                    *word = column[row].to_ne_bytes();
                }
            }
        }
    }
}

/// Alternates the low four nibbles of a word with the high four.
fn zip_halves(word: u32) -> u32 {
    let swap = |word: u32, distance: u32, mask: u32| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    swap(swap(word, 8, 0x0000_ff00), 4, 0x00f0_00f0)
}

fn write_header(header: Header, values: impl Iterator<Item = f32>, row: &mut [[u8; 2]]) {
    match header {
        Header::Absent => {}
        Header::F16 => (row.iter_mut().zip(values))
            .for_each(|(half, value)| *half = f16::from_f32(value).to_ne_bytes()),
        Header::F32 => (row
            .as_flattened_mut()
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(values))
        .for_each(|(word, value)| *word = value.to_ne_bytes()),
    }
}
