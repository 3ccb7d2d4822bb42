//! Finding the matrices that a [`Compressed`] form holds without loss, and writing them in it.

use half::f16;
use tachylite_ir::{Constant, Contents, DType, Result};
use tachylite_passes::Factors;

use super::format::Request;
use super::source::{Source, beneath_views, side_by_side};
use crate::base::partition::pieces;
use crate::microkernels::{Code, Compressed, Microkernels};

/// A matrix with fewer elements than this stays in the caches anyway.
const MIN_ELEMENTS: usize = 1 << 14;

/// The lengths of block that are tried. Longer ones have fewer rows of scales.
const BLOCKS: [usize; 5] = [128, 64, 32, 16, 8];

/// A matrix on its way to a compact form.
pub struct Compression<'a> {
    pub form: Compressed,
    /// The floats, or the codes before `centre` is taken from them.
    pub values: Source<'a>,
    centre: f32,
    /// The zero points and the scales, if the values are codes.
    parameters: Option<[Source<'a>; 2]>,
}

/// The 16-bit float that holds every element. Many models are trained in `bf16` and saved in `f32`.
fn float_code(constant: &Constant) -> Option<Code> {
    let of_part = |part| {
        let base = beneath_views(part).0;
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
    let mut codes = side_by_side(constant).iter().map(of_part);
    let first = codes.next()??;
    codes.all(|code| code == Some(first)).then_some(first)
}

/// The least and the greatest element of every `step`th row.
fn range_of(source: &Source<'_>, step: usize) -> (f32, f32) {
    const WIDTH: usize = 64;
    let (depth, mut range) = (source.depth(), (i32::MAX, i32::MIN));
    let height = if step == 1 { depth } else { 1 };
    let mut values = vec![0.0; height * WIDTH];
    for columns in pieces(0..source.columns(), WIDTH) {
        for top in (0..depth).step_by(step.max(height)) {
            let values = &mut values[..height * columns.len()];
            source.read(top..top + height, columns.clone(), values);
            // Bits in this order compare as the floats do, and integers compare in vectors.
            let keys = values.iter().map(|value| flip(value.to_bits() as i32));
            range = keys.fold(range, |(low, high), key| (low.min(key), high.max(key)));
        }
    }
    (
        f32::from_bits(flip(range.0) as u32),
        f32::from_bits(flip(range.1) as u32),
    )
}

fn flip(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

impl<'a> Compression<'a> {
    /// The compact form of a matmul's weights, if they have one.
    pub fn find(request: &Request, microkernels: &'a dyn Microkernels) -> Result<Option<Self>> {
        let Request {
            constant, shape, ..
        } = request;
        let mut blocks = BLOCKS
            .into_iter()
            .filter(|&block| shape[0].is_multiple_of(block));
        let Some(block) = blocks.next().filter(|_| constant.count() >= MIN_ELEMENTS) else {
            return Ok(None);
        };
        if let Some(factors) = Factors::of(constant)
            && let Some(codes) = Self::of_codes(&factors, shape, microkernels)?
        {
            return Ok(Some(codes));
        }
        let halves = |code| {
            Ok(Self {
                form: Compressed {
                    code,
                    block,
                    has_offsets: false,
                },
                values: Source::matrix(constant, shape, microkernels)?,
                centre: 0.0,
                parameters: None,
            })
        };
        float_code(constant).map(halves).transpose()
    }

    fn of_codes(
        factors: &Factors,
        shape: &[usize],
        microkernels: &'a dyn Microkernels,
    ) -> Result<Option<Self>> {
        let source = |constant: &Constant| Source::matrix(constant, shape, microkernels);
        let (zero, scale) = (source(&factors.zero)?, source(&factors.scale)?);
        let fits = |&block: &usize| {
            shape[0].is_multiple_of(block) && zero.repeats(block) && scale.repeats(block)
        };
        let Some(block) = BLOCKS.into_iter().find(fits) else {
            return Ok(None);
        };
        let (values, zeros) = (source(&factors.codes)?, range_of(&zero, block));
        let (low, high) = range_of(&values, 1);
        let (code, half) = match high - low {
            ..16.0 => (Code::Nibble, 8.0),
            ..256.0 => (Code::Byte, 128.0),
            _ => return Ok(None),
        };
        // One zero point for all needs no offsets, if the codes fit around it.
        let is_centre = zeros.0 == zeros.1
            && zeros.0.fract() == 0.0
            && (high - half + 1.0..=low + half).contains(&zeros.0);
        Ok(Some(Self {
            form: Compressed {
                code,
                block,
                has_offsets: !is_centre,
            },
            values,
            centre: if is_centre { zeros.0 } else { low + half },
            parameters: Some([zero, scale]),
        }))
    }

    /// Writes the panel of some columns over zeros.
    pub fn write(&self, columns: std::ops::Range<usize>, panel: &mut [f32]) {
        let Self { form, values, .. } = self;
        let (lanes, per_word) = (values.microkernels.lanes(), form.code.per_word());
        let width = columns.len().next_multiple_of(lanes);
        let mut plain = vec![0.0; form.block * width];
        let blocks = panel.chunks_mut(form.block_row(form.block) * width);
        for (steps, block) in pieces(0..values.depth(), form.block).zip(blocks) {
            let (headers, words) = block.split_at_mut(form.headers() * width);
            if let Some([zero, scale]) = &self.parameters {
                let (first, (scales, offsets)) =
                    (steps.start..steps.start + 1, headers.split_at_mut(width));
                scale.read(first.clone(), columns.clone(), scales);
                if form.has_offsets {
                    zero.read(first, columns.clone(), offsets);
                    offsets
                        .iter_mut()
                        .for_each(|offset| *offset = self.centre - *offset);
                }
            }
            values.read(steps, columns.clone(), &mut plain);
            let words = bytemuck::cast_slice_mut::<f32, u32>(words).chunks_mut(width);
            for (words, rows) in words.zip(plain.chunks(per_word * width)) {
                match form.code {
                    Code::Half => write_halves(rows, lanes, words),
                    Code::BFloat => interleave(rows, words, |value| value.to_bits() >> 16),
                    Code::Byte => interleave(rows, words, |value| low_bits(value - self.centre)),
                    Code::Nibble => {
                        interleave(rows, words, |value| low_bits(value - self.centre + 8.0))
                    }
                }
            }
        }
    }
}

/// A word whose low 16 bits are those of a small integer. Unlike a cast, this is vectorised.
pub fn low_bits(integer: f32) -> u32 {
    (integer + (3 << 22) as f32).to_bits()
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
