//! Dynamic quantisation of a hidden state, so that a step multiplies it by weights that stay codes.

use std::ops::Range;

use tachylite_ir::{DType, Reduction};

use super::chunk::element;
use super::{Layer, Weights};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::view::Access;
use crate::kernels::binder::Binder;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{CodeProducts, GemmConfig, Levels};
use crate::weights::low_bits;

pub struct Quantization {
    config: GemmConfig,
    /// Those of the weights, with a row for each direction.
    scales: Access,
    zero_points: Access,
    /// For each row, its codes less their zero point, their sum, and the words that the GEMM reads.
    centered: Slot<f32>,
    totals: Slot<f32>,
    words: Slot<f32>,
}

/// Some rows of a quantised state.
pub struct Codes<'a> {
    quantization: &'a Quantization,
    worker: &'a Worker<'a>,
    levels: Levels,
    count: usize,
    pub rows: MatrixPtr,
}

impl Quantization {
    /// For rows of at most this extent.
    pub fn new(
        binder: &mut Binder<'_>,
        config: GemmConfig,
        (scales, zero_points): (Access, Access),
        most: Extent,
    ) -> Self {
        Self {
            config,
            scales,
            zero_points,
            centered: binder.scratch(most.len()),
            totals: binder.scratch(most.rows),
            words: binder.scratch(most.rows * most.columns.div_ceil(config.spec.per_word())),
        }
    }

    /// Quantises some rows of a state, over the range of them all.
    ///
    /// # Safety
    /// The state must be dense and have the extent. The rows must be no more than this was made for.
    pub unsafe fn quantize<'a>(
        &'a self,
        worker: &'a Worker<'a>,
        state: MatrixPtr,
        extent: Extent,
        rows: &Range<usize>,
    ) -> Codes<'a> {
        let (microkernels, spec, units) = (worker.microkernels, self.config.spec, extent.columns);
        let [lowest, highest] = [Reduction::Min, Reduction::Max].map(|reduction| {
            let mut end = 0.0_f32;
            // SAFETY: the state has so many elements.
            unsafe {
                microkernels.reduce_rows(reduction, state, &mut end, Extent::new(1, extent.len()))
            };
            end
        });
        // Unlike `min` and `max`, these keep a NaN.
        let (lowest, highest) = (
            lowest.clamp(f32::NEG_INFINITY, 0.0),
            highest.clamp(0.0, f32::INFINITY),
        );
        let scale = if highest == lowest {
            1.0
        } else {
            (highest - lowest) / 255.0
        };
        let zero = (-lowest / scale).round_ties_even();
        let (levels, extent) = (Levels { scale, zero }, Extent::new(rows.len(), units));
        let centered = MatrixPtr::dense(worker.scratch(self.centered), units);
        let words = MatrixPtr::dense(worker.scratch(self.words), units.div_ceil(spec.per_word()));
        // SAFETY: the slots hold these rows. The weights that meet the padding of a last word are zeros.
        unsafe {
            microkernels.centered_codes(
                levels,
                state.at(rows.start, 0),
                centered.start,
                extent.len(),
            );
            microkernels.reduce_rows(
                Reduction::Sum,
                centered,
                worker.scratch(self.totals),
                extent,
            );
            for row in 0..extent.rows {
                let codes = std::slice::from_raw_parts(centered.at(row, 0), units);
                let words = std::slice::from_raw_parts_mut(words.at(row, 0), words.stride as usize);
                match spec.lhs {
                    DType::F32 => words.copy_from_slice(codes),
                    DType::U8 => narrow(codes, words, |code| low_bits(code + zero) as u8),
                    _ => narrow(codes, words, |code| low_bits(code) as u16),
                }
            }
        }
        Codes {
            quantization: self,
            worker,
            levels,
            count: extent.rows,
            rows: words,
        }
    }
}

fn narrow<T: bytemuck::Pod>(codes: &[f32], words: &mut [f32], convert: impl Fn(f32) -> T) {
    for (element, &code) in bytemuck::cast_slice_mut(words).iter_mut().zip(codes) {
        *element = convert(code);
    }
}

impl Codes<'_> {
    /// Turns the rows' products with some units of a direction's gate into real numbers.
    ///
    /// # Safety
    /// The units must be the layer's, and `products` must have them for each row.
    pub(super) unsafe fn dequantize(
        &self,
        layer: &Layer,
        (direction, gate): (usize, usize),
        units: &Range<usize>,
        products: MatrixPtr,
    ) {
        let Self {
            quantization,
            worker,
            levels,
            ..
        } = *self;
        let (config, gates) = (quantization.config, layer.attributes.cell.gates());
        let own = |access| {
            element(
                worker,
                access,
                &[direction, gate * layer.units + units.start],
            )
        };
        // Packing left what cancels a zero point of `SHIFT` behind the panels.
        let compensation = match layer.weights {
            Weights::Packed(place, panels) if config.is_shifted => {
                let column = (direction * gates + gate) * panels.padded_columns + units.start;
                let offset = panels.offset(layer.attributes.directions() * gates, 0) + column;
                let factor = levels.zero / f32::from(GemmConfig::SHIFT);
                Some((
                    worker.element::<f32>(place, offset as isize).cast_const(),
                    factor,
                ))
            }
            _ => None,
        };
        for row in 0..self.count {
            // SAFETY: the accesses and the compensation have the units, and each row has its total.
            unsafe {
                worker.microkernels.dequantize_products(&CodeProducts {
                    sums: products.at(row, 0),
                    units: units.len(),
                    are_integers: !config.is_float(),
                    compensation,
                    scale: levels.scale,
                    total: *worker.scratch(quantization.totals).add(row),
                    scales: own(&quantization.scales),
                    zero_points: own(&quantization.zero_points),
                });
            }
        }
    }
}
