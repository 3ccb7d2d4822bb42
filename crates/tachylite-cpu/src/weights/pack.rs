//! Writing a constant in a packed [`Format`].

use std::ops::Range;

use rayon::prelude::*;
use tachylite_ir::{DType, Result};

use super::direct::DirectFilters;
use super::format::{Format, Request};
use super::halves::{half_code, interleave, unrounded, write_half_panel, write_pairs};
use super::matrix::WeightMatrix;
use super::panels::Panels;
use super::quantized::QuantizedPanels;
use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::microkernels::{
    Compressed, GemmConfig, GemmSpec, Header, Microkernels, Planes, SaturatingWeights, WinogradTile,
};

/// The fewest elements worth giving to another thread.
const MIN_JOB: usize = 1 << 16;

/// A matrix with fewer elements than this stays in the caches anyway, so it is not compressed.
const MIN_COMPRESSED: usize = 1 << 14;

/// The lengths of compressed block that are tried. Longer ones have fewer rows of scales.
const BLOCKS: [usize; 5] = [128, 64, 32, 16, 8];

/// What became of a weight's panels, given the values in them.
pub enum Packing {
    Whole,
    Compressed(Compressed),
    /// Whole, with products that can saturate.
    Saturating(SaturatingWeights),
    /// Whole, for Winograd's algorithm, which not every tile suits.
    Winograd(DirectFilters),
}

/// Whether a weight may be compressed, if its values allow it.
fn takes_compressed(request: &Request, microkernels: &dyn Microkernels) -> bool {
    let Format::Matrix(GemmConfig { spec, .. }) = request.format else {
        return false;
    };
    // A microkernel that reads row-major panels is given decompressed ones as they are.
    let is_as_wide = (spec.nr, spec.n_step) == (microkernels.tile_width(), microkernels.lanes());
    spec.rhs == DType::F32
        && request.constant.count() >= MIN_COMPRESSED
        && (is_as_wide || spec.needs_packing())
}

/// The lengths of block that divide a depth, longest first.
fn blocks_in(depth: usize) -> impl Iterator<Item = usize> + Clone {
    (BLOCKS.into_iter()).filter(move |&block| depth.is_multiple_of(block))
}

/// The most words that packing asks for. Counted as floats, a model in 4 bits would seem too large
/// for a machine that holds it easily.
pub(super) fn most_words(request: &Request, microkernels: &dyn Microkernels) -> usize {
    let Request {
        constant,
        shape,
        format,
    } = request;
    let form = (constant.as_quantized())
        .filter(|_| constant.shape() == shape && takes_compressed(request, microkernels))
        .and_then(|quantized| QuantizedPanels::largest_form(quantized, blocks_in(shape[0])));
    match form {
        Some(form) => Panels::compressed(form, shape[0], shape[1], microkernels).offset(1, 0),
        None => format.len(shape, microkernels),
    }
}

/// Packs a weight into zeros from `allocate`, which is asked once, for at most [`most_words`].
pub(super) fn pack<'a>(
    request: &Request,
    microkernels: &dyn Microkernels,
    allocate: impl FnOnce(usize) -> &'a mut [f32],
) -> Result<Packing> {
    let Request {
        constant,
        shape,
        format,
    } = request;
    let (count, panels) = format.matrices(shape, microkernels);
    let gemm = format.gemm(microkernels);
    if takes_compressed(request, microkernels) {
        let mut blocks = blocks_in(shape[0]);
        let compressed = |form| Panels::compressed(form, shape[0], shape[1], microkernels);
        if let Some(quantized) = constant
            .as_quantized()
            .filter(|_| constant.shape() == shape)
            && let Some(codes) = QuantizedPanels::new(quantized, blocks.clone())?
        {
            let panels = compressed(codes.form);
            let write = |columns, panel: &mut [f32]| codes.write(columns, panel);
            for_panels(shape[1], panels, allocate(panels.offset(1, 0)), write);
            return Ok(Packing::Compressed(codes.form));
        }
        if let Some(block) = blocks.next()
            && let Some(code) = half_code(constant)
        {
            let form = Compressed {
                code,
                block,
                scales: Header::Absent,
                offsets: Header::Absent,
            };
            let (source, panels) = (
                WeightMatrix::matmul(&unrounded(constant)?, shape, microkernels)?,
                compressed(form),
            );
            for_panels(
                source.columns(),
                panels,
                allocate(panels.offset(1, 0)),
                |columns, panel| write_half_panel(&source, form, columns, panel),
            );
            return Ok(Packing::Compressed(form));
        }
    }

    let constant = &match gemm.spec.rhs {
        DType::BF16 => unrounded(constant)?,
        _ => constant.clone(),
    };
    let (source, channels) = match format {
        Format::Matrix(_) => (
            WeightMatrix::matmul(constant, shape, microkernels)?,
            shape[0],
        ),
        _ => (
            WeightMatrix::filters(constant, shape, microkernels)?,
            shape[shape.len() - 1],
        ),
    };
    let packed = allocate(format.len(shape, microkernels));
    let compensation_len = usize::from(gemm.is_shifted) * count * panels.padded_columns;
    let (packed, compensation) = packed.split_at_mut(packed.len() - compensation_len);
    let mut write = |rows: &mut [f32]| match *format {
        Format::Channelwise => pack_channelwise(&source, channels, panels, rows),
        Format::Winograd(tile_size) => pack_winograd(&source, tile_size, channels, panels, rows),
        Format::WinogradOnTheFly(_) => {
            for_panels(source.columns(), panels, rows, |columns, panel| {
                pack_by_channel(&source, channels, columns, panel)
            })
        }
        _ if gemm.spec.rhs == DType::BF16 => {
            for_panels(source.columns(), panels, rows, |columns, panel| {
                write_pairs(&source, columns, panel)
            })
        }
        _ if gemm.is_float() => for_panels(source.columns(), panels, rows, |columns, panel| {
            source.read(0..panels.depth, columns, panel)
        }),
        _ => {
            for_panels(source.columns(), panels, rows, |columns, panel| {
                pack_integers(&source, gemm.spec, channels, columns, panel)
            });
            write_compensation(
                bytemuck::cast_slice(rows),
                panels,
                bytemuck::cast_slice_mut(compensation),
            );
        }
    };
    match format.is_gemm_operand() {
        true => panels.pack(microkernels.gemms().get(gemm), packed, write),
        false => write(packed),
    }
    Ok(match format {
        Format::Winograd(_) | Format::WinogradOnTheFly(_) => {
            Packing::Winograd(DirectFilters::new(request))
        }
        _ if gemm.spec.saturates => Packing::Saturating(saturating_weights(
            bytemuck::cast_slice(packed),
            panels,
            microkernels,
        )),
        _ => Packing::Whole,
    })
}

/// Calls `write` in parallel with each panel of `packed` and its part of `columns`, which
/// counts those of all the matrices.
fn for_panels(
    columns: usize,
    panels: Panels,
    packed: &mut [f32],
    write: impl Fn(Range<usize>, &mut [f32]) + Sync,
) {
    let width = panels.width;
    let (matrix_len, panel_len) = (panels.offset(1, 0), width * panels.depth);
    let columns = columns / (packed.len() / matrix_len);
    packed
        .par_chunks_mut(matrix_len)
        .enumerate()
        .for_each(|(matrix, packed)| {
            let jobs = packed
                .par_chunks_mut(panel_len)
                .with_min_len(MIN_JOB.div_ceil(panel_len));
            jobs.enumerate().for_each(|(index, panel)| {
                let first = matrix * columns + index * width;
                write(first..first + width.min(columns - index * width), panel);
            });
        });
}

fn pack_integers(
    source: &WeightMatrix<'_>,
    spec: &GemmSpec,
    channels: usize,
    columns: Range<usize>,
    panel: &mut [f32],
) {
    let (width, per_word) = (columns.len().next_multiple_of(spec.n_step), spec.per_word());
    let mut plain = vec![0.0; channels.next_multiple_of(per_word) * width];
    let taps = bytemuck::cast_slice_mut::<f32, u32>(panel).chunks_mut(plain.len() / per_word);
    for (tap, words) in taps.enumerate() {
        source.read(
            tap * channels..(tap + 1) * channels,
            columns.clone(),
            &mut plain[..channels * width],
        );
        for (words, rows) in words.chunks_mut(width).zip(plain.chunks(per_word * width)) {
            interleave(rows, words, low_bits);
        }
    }
}

/// A word whose low 16 bits are those of a small integer. Unlike a cast, this is vectorised.
pub fn low_bits(integer: f32) -> u32 {
    (integer + (3 << 22) as f32).to_bits()
}

/// Fills `compensation`, if it is not empty, with what undoes the shift of the input in each
/// column.
fn write_compensation(packed: &[[i8; 4]], panels: Panels, compensation: &mut [i32]) {
    let width = panels.width;
    for (matrix, compensation) in packed
        .chunks(panels.offset(1, 0))
        .zip(compensation.chunks_mut(panels.padded_columns))
    {
        for (panel, compensation) in matrix
            .chunks(width * panels.depth)
            .zip(compensation.chunks_mut(width))
        {
            for row in panel.chunks(compensation.len()) {
                for (sum, bytes) in compensation.iter_mut().zip(row) {
                    *sum = sum.wrapping_sub(
                        i32::from(GemmConfig::SHIFT) * bytes.map(i32::from).iter().sum::<i32>(),
                    );
                }
            }
        }
    }
}

/// The saturating weights of all the matrices, with their columns numbered one after another.
fn saturating_weights(
    packed: &[[i8; 4]],
    panels: Panels,
    microkernels: &dyn Microkernels,
) -> SaturatingWeights {
    let (mut saturating, mut left) = (SaturatingWeights::default(), 0);
    for matrix in packed.chunks(panels.offset(1, 0)) {
        for panel in matrix.chunks(panels.width * panels.depth) {
            let columns = left..left + panel.len() / panels.depth;
            left = columns.end;
            saturating.add(panel, columns, microkernels.lanes());
        }
    }
    saturating
}

fn pack_channelwise(source: &WeightMatrix<'_>, group: usize, panels: Panels, packed: &mut [f32]) {
    let (width, mut plain) = (panels.padded_columns, vec![0.0; packed.len()]);
    source.read(0..source.depth(), 0..source.columns(), &mut plain);
    for (row, packed) in packed.chunks_mut(width).enumerate() {
        let (first, distance) = (row / group * group, row % group);
        for (channel, weight) in packed.iter_mut().enumerate() {
            *weight = plain[(first + channel % group) * width + (channel ^ distance)];
        }
    }
}

/// Writes a panel of filters with the nine taps of each channel together.
fn pack_by_channel(
    source: &WeightMatrix<'_>,
    channels: usize,
    columns: Range<usize>,
    panel: &mut [f32],
) {
    let width = panel.len() / source.depth();
    let mut plain = vec![0.0; channels * width];
    for (tap, rows) in pieces(0..source.depth(), channels).enumerate() {
        source.read(rows, columns.clone(), &mut plain);
        let places = panel
            .chunks_mut(width)
            .skip(tap / 9 * 9 * channels + tap % 9);
        for (place, row) in places.step_by(9).zip(plain.chunks(width)) {
            place.copy_from_slice(row);
        }
    }
}

fn pack_winograd(
    source: &WeightMatrix<'_>,
    tile_size: WinogradTile,
    channels: usize,
    panels: Panels,
    packed: &mut [f32],
) {
    // A job transforms one panel's filters, and writes that panel of every position.
    let (width, columns) = (panels.width, source.columns());
    let mut jobs: Vec<Vec<&mut [f32]>> = (0..columns.div_ceil(width)).map(|_| Vec::new()).collect();
    for matrix in packed.chunks_mut(panels.offset(1, 0)) {
        for (job, panel) in jobs.iter_mut().zip(matrix.chunks_mut(width * panels.depth)) {
            job.push(panel);
        }
    }
    let factors = tile_size.weight_factors();
    jobs.into_par_iter()
        .enumerate()
        .for_each(|(index, mut positions)| {
            let mut plain = vec![0.0; 9 * positions[0].len()];
            source.read(
                0..source.depth(),
                index * width..columns.min((index + 1) * width),
                &mut plain,
            );
            let tap_len = positions[0].len() / panels.depth * channels;
            let mut line = vec![0.0; tile_size.side() * tap_len];
            for (outer_tap, filters) in plain.chunks_mut(9 * tap_len).enumerate() {
                for (index, panels) in positions.chunks_mut(tile_size.side()).enumerate() {
                    let [taps, output] = [&mut *filters, &mut line].map(|rows| Planes {
                        first: MatrixPtr::dense(rows.as_mut_ptr(), 0),
                        stride: tap_len,
                    });
                    let extent = Extent::new(1, tap_len);
                    // SAFETY: there are nine taps and room for a line, in rows of whole vectors.
                    unsafe {
                        source
                            .microkernels
                            .transform_filters(&factors, index, taps, extent, output)
                    };
                    for (panel, weights) in panels.iter_mut().zip(line.chunks(tap_len)) {
                        panel[outer_tap * tap_len..][..tap_len].copy_from_slice(weights);
                    }
                }
            }
        });
}
