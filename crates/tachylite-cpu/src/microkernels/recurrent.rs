//! The elementwise part of a recurrent layer's step: its gates, which stay in registers from their sums to
//! the new states, and the conversions around a quantised product.

use tachylite_ir::Cell;

use crate::base::matrix::MatrixPtr;
use crate::simd::math::{sigmoid, tanh};
use crate::simd::{Simd, Vector};

/// Some units of one row. Each matrix has a row for each gate.
pub struct Gates {
    pub cell: Cell,
    /// Whether only [`Cell::Gru`]'s reset gate is applied, to give what its candidate's weights meet.
    pub only_resets: bool,
    /// The greatest magnitude of a gate.
    pub limit: f32,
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

/// The gates of the units in one vector.
struct Units<'a, S> {
    simd: S,
    gates: &'a Gates,
    first: usize,
    lanes: usize,
}

/// # Safety
/// The unsafe methods need a gate that the cell has, and the contract of [`apply_gates`].
impl<S: Simd> Units<'_, S> {
    #[inline(always)]
    unsafe fn load(&self, row: *const f32) -> S::Vector {
        // SAFETY: the row has these units.
        unsafe { self.simd.load_first(row.add(self.first), self.lanes) }
    }

    #[inline(always)]
    unsafe fn sum(&self, gate: usize) -> S::Vector {
        // SAFETY: both matrices have the gate.
        unsafe {
            self.load(self.gates.drive.at(gate, 0)) + self.load(self.gates.products.at(gate, 0))
        }
    }

    #[inline(always)]
    fn clipped(&self, sum: S::Vector) -> S::Vector {
        let limit = self.simd.splat(self.gates.limit);
        sum.clamp_min(limit.negate()).clamp_max(limit)
    }

    /// One of an LSTM's sigmoid gates, which may look at the cell state.
    #[inline(always)]
    unsafe fn looking(&self, gate: usize, memory: S::Vector) -> S::Vector {
        // SAFETY: the matrices have the gate.
        let sum = unsafe {
            match self.gates.peepholes {
                Some(factors) => (self.load(factors.at(gate, 0))).mul_add(memory, self.sum(gate)),
                None => self.sum(gate),
            }
        };
        sigmoid(self.clipped(sum))
    }

    /// The new hidden state.
    #[inline(always)]
    unsafe fn hidden(&self) -> S::Vector {
        let (simd, gates, one) = (self.simd, self.gates, self.simd.splat(1.0));
        // SAFETY: each cell reads only its own gates and states.
        unsafe {
            match gates.cell {
                Cell::Tanh => tanh(self.clipped(self.sum(0))),
                Cell::Relu => self.clipped(self.sum(0)).clamp_min(simd.splat(0.0)),
                Cell::Gru if gates.only_resets => {
                    sigmoid(self.clipped(self.sum(1))) * self.load(gates.before)
                }
                Cell::Gru | Cell::GruResetAfter => {
                    let reset = match gates.cell {
                        Cell::Gru => one,
                        _ => sigmoid(self.clipped(self.sum(1))),
                    };
                    let feedback = self.load(gates.products.at(2, 0));
                    let candidate = reset.mul_add(feedback, self.load(gates.drive.at(2, 0)));
                    let update = sigmoid(self.clipped(self.sum(0)));
                    let kept = update * self.load(gates.before);
                    (one - update).mul_add(tanh(self.clipped(candidate)), kept)
                }
                Cell::Lstm | Cell::CoupledLstm => {
                    let memory = self.load(gates.memory);
                    let input = self.looking(0, memory);
                    let forget = match gates.cell {
                        Cell::Lstm => self.looking(2, memory),
                        _ => one - input,
                    };
                    let memory = forget.mul_add(memory, input * tanh(self.clipped(self.sum(3))));
                    simd.store_first(gates.memory.add(self.first), self.lanes, memory);
                    self.looking(1, memory) * tanh(memory)
                }
            }
        }
    }
}

/// Writes the new states.
///
/// # Safety
/// Every row that the cell uses must have the units.
#[inline(always)]
pub(super) unsafe fn apply_gates<S: Simd>(simd: S, gates: &Gates) {
    // Beside the activations, masks cost too little to be worth a second copy of this loop.
    for first in (0..gates.units).step_by(S::LANES) {
        let lanes = S::LANES.min(gates.units - first);
        let units = Units {
            simd,
            gates,
            first,
            lanes,
        };
        // SAFETY: the lanes are within the units.
        unsafe { simd.store_first(gates.after.add(first), lanes, units.hidden()) };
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
