//! The elementwise part of a recurrent layer's step: its gates, which stay in registers from their sums to
//! the new states, and the conversions around a quantised product.

use std::f32::consts::LOG2_E;

use tachylite_ir::Cell;

use crate::base::matrix::MatrixPtr;
use crate::simd::math::{gated, tanh};
use crate::simd::pair::{Four, Pair};
use crate::simd::{Simd, Vector};

/// Some units of one row. Each matrix has a row for each gate.
pub struct Gates {
    pub cell: Cell,
    /// Whether only [`Cell::Gru`]'s reset gate is applied, to give what its candidate's weights meet.
    pub only_resets: bool,
    /// The greatest magnitude of a gate.
    pub limit: Option<f32>,
    pub units: usize,
    pub drive: MatrixPtr,
    /// Those of the state and the weights.
    pub products: MatrixPtr,
    /// For the first three gates.
    pub peepholes: Option<MatrixPtr>,
    /// The hidden state.
    pub before: *const f32,
    pub after: *mut f32,
    /// The cell state, which only an LSTM has.
    pub memory: *mut f32,
}

/// Four vectors of units, whose activations hide each other's latency. Beside those, masks cost too little
/// to be worth a second copy of the code without them.
struct Units<'a, S> {
    simd: S,
    gates: &'a Gates,
    first: usize,
    lanes: [usize; 4],
}

/// # Safety
/// The unsafe methods need rows that the cell has, and the contract of [`apply_gates`].
impl<S: Simd> Units<'_, S> {
    #[inline(always)]
    unsafe fn load(&self, row: *const f32) -> Four<S::Vector> {
        let mut vectors = [self.simd.splat(0.0); 4];
        for (index, vector) in vectors.iter_mut().enumerate() {
            let source = row.wrapping_add(self.first + index * S::LANES);
            // SAFETY: the row has these lanes.
            *vector = unsafe { self.simd.load_first(source, self.lanes[index]) };
        }
        Pair(Pair(vectors[0], vectors[1]), Pair(vectors[2], vectors[3]))
    }

    #[inline(always)]
    unsafe fn store(&self, row: *mut f32, Pair(low, high): Four<S::Vector>) {
        for (index, vector) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
            let destination = row.wrapping_add(self.first + index * S::LANES);
            // SAFETY: the row has these lanes.
            unsafe { (self.simd).store_first(destination, self.lanes[index], vector) };
        }
    }

    /// A gate before its activation, with its product scaled.
    #[inline(always)]
    unsafe fn clipped(
        &self,
        gate: usize,
        scale: Four<S::Vector>,
        memory: Four<S::Vector>,
    ) -> Four<S::Vector> {
        let gates = self.gates;
        // SAFETY: the matrices have the gate.
        unsafe {
            let product = self.load(gates.products.at(gate, 0));
            let mut sum = product.mul_add(scale, self.load(gates.drive.at(gate, 0)));
            if let Some(factors) = gates.peepholes.filter(|_| gate < 3) {
                sum = self.load(factors.at(gate, 0)).mul_add(memory, sum);
            }
            match gates.limit {
                Some(limit) => sum
                    .clamp_min(sum.splat_like(-limit))
                    .clamp_max(sum.splat_like(limit)),
                None => sum,
            }
        }
    }

    /// The new hidden state.
    #[inline(always)]
    unsafe fn hidden(&self) -> Four<S::Vector> {
        let (gates, cell, one) = (
            self.gates,
            self.gates.cell,
            Four::repeat(self.simd.splat(1.0)),
        );
        // SAFETY: each cell reads only its own gates and states.
        unsafe {
            let old = self.load(if cell.is_lstm() {
                gates.memory
            } else {
                gates.before
            });
            if gates.only_resets {
                return sigmoid(self.clipped(1, one, old)) * old;
            }
            // A GRU's update and reset gates, or an LSTM's input and forget gates.
            let first = match cell.gates() {
                1 => one,
                _ => sigmoid(self.clipped(0, one, old)),
            };
            let second = match cell {
                Cell::GruResetAfter | Cell::Lstm => {
                    sigmoid(self.clipped(cell.gates() - 2, one, old))
                }
                _ => one - first,
            };
            let scale = if cell == Cell::GruResetAfter {
                second
            } else {
                one
            };
            let candidate = self.clipped(cell.gates() - 1, scale, old);
            if cell == Cell::Relu {
                return candidate.clamp_min(one.splat_like(0.0));
            }
            let candidate = tanh(candidate);
            match cell {
                Cell::Tanh | Cell::Relu => candidate,
                Cell::Gru | Cell::GruResetAfter => (one - first).mul_add(candidate, first * old),
                Cell::Lstm | Cell::CoupledLstm => {
                    let memory = second.mul_add(old, first * candidate);
                    self.store(gates.memory, memory);
                    sigmoid(self.clipped(1, one, memory)) * tanh(memory)
                }
            }
        }
    }
}

/// A gate needs only a small absolute error, which takes half the work of a small relative one.
#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> V {
    gated(x.splat_like(1.0), x * x.splat_like(-LOG2_E))
}

/// Writes the new states.
///
/// # Safety
/// Every row that the cell uses must have the units.
#[inline(always)]
pub(super) unsafe fn apply_gates<S: Simd>(simd: S, gates: &Gates) {
    for first in (0..gates.units).step_by(4 * S::LANES) {
        let lanes = [0, 1, 2, 3].map(|index| {
            (gates.units - first)
                .saturating_sub(index * S::LANES)
                .min(S::LANES)
        });
        let units = Units {
            simd,
            gates,
            first,
            lanes,
        };
        // SAFETY: the lanes are within the units.
        unsafe { units.store(gates.after, units.hidden()) };
    }
}

/// How a hidden state is quantised.
#[derive(Clone, Copy)]
pub struct Levels {
    pub scale: f32,
    pub zero: f32,
}

/// Writes the codes of some values, less their zero point.
///
/// # Safety
/// There must be `len` values, and room for as many codes.
#[inline(always)]
pub(super) unsafe fn centered_codes<S: Simd>(
    simd: S,
    levels: Levels,
    values: *const f32,
    codes: *mut f32,
    len: usize,
) {
    let (lowest, highest) = (simd.splat(-levels.zero), simd.splat(255.0 - levels.zero));
    // SAFETY: the lanes are within the length.
    unsafe {
        for_vectors!(S, len, |first, lanes| {
            let steps =
                (simd.load_first(values.add(first), lanes) / simd.splat(levels.scale)).round();
            simd.store_first(
                codes.add(first),
                lanes,
                steps.clamp_min(lowest).clamp_max(highest),
            );
        });
    }
}

/// One row's products of codes for some units, and what turns them into real numbers.
pub struct CodeProducts {
    pub sums: *mut f32,
    pub units: usize,
    /// Whether the sums are `i32`s.
    pub are_integers: bool,
    /// If the state's codes were multiplied with their zero point: an `i32` for each unit, and the factor
    /// with which that cancels it.
    pub compensation: Option<(*const f32, f32)>,
    /// The state's scale, and the sum of its centred codes.
    pub scale: f32,
    pub total: f32,
    /// Those of the weights.
    pub scales: *const f32,
    pub zero_points: *const f32,
}

/// Dequantises the products where they lie.
///
/// # Safety
/// Every row must have the units.
#[inline(always)]
pub(super) unsafe fn dequantize_products<S: Simd>(simd: S, products: &CodeProducts) {
    // SAFETY: the lanes are within the units.
    unsafe {
        for_vectors!(S, products.units, |first, lanes| {
            let mut sum = simd.load_first(products.sums.add(first), lanes);
            if products.are_integers {
                sum = sum.integer_to_float();
            }
            if let Some((compensation, factor)) = products.compensation {
                let compensation = simd.load_first(compensation.add(first), lanes);
                sum = (compensation.integer_to_float()).mul_add(simd.splat(factor), sum);
            }
            let zero_points = simd.load_first(products.zero_points.add(first), lanes);
            let scales = simd.load_first(products.scales.add(first), lanes);
            let sum = zero_points.mul_add(simd.splat(-products.total), sum);
            simd.store_first(
                products.sums.add(first),
                lanes,
                sum * (scales * simd.splat(products.scale)),
            );
        });
    }
}
