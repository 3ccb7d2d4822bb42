//! Recurrent layers, a step of a row at a time. Their results are never empty here.

use tachylite_ir::ScalarOp::Cast;
use tachylite_ir::{Cell, DType, Recurrent, Result, Scalar, element_count};

use crate::cancellation;
use crate::compute_type::{ComputeType, narrowed, widened, zeros};
use crate::contraction::dot;
use crate::elementwise::elementwise;
use crate::view::View;

/// One direction of a layer. A vector that the layer lacks is empty.
struct Pass<'a> {
    layer: &'a Recurrent,
    weights: &'a [f64],
    bias: &'a [f64],
    peepholes: &'a [f64],
}

impl Pass<'_> {
    /// Updates the states of one row. `seen` is its hidden state as the weights meet it.
    fn step(&self, drive: &[f64], seen: &[f64], hidden: &mut [f64], memory: &mut [f64]) {
        let units = hidden.len();
        let limit = self.layer.clip.map_or(f64::INFINITY, Scalar::to_f64);
        let clipped = |x: f64| x.larger(-limit).smaller(limit);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-clipped(x)).exp());
        let product = |gate: usize, unit: usize, state: &[f64]| {
            let row = gate * units + unit;
            dot(&self.weights[row * units..][..units], state) + self.bias.get(row).unwrap_or(&0.0)
        };
        let sum = |gate: usize, unit| drive[gate * units + unit] + product(gate, unit, seen);
        let reset = |unit| sigmoid(sum(1, unit));
        let kept = match self.layer.cell {
            Cell::Gru => Vec::from_iter((0..units).map(|unit| reset(unit) * seen[unit])),
            _ => Vec::new(),
        };
        for (unit, (hidden, memory)) in hidden.iter_mut().zip(memory).enumerate() {
            *hidden = match self.layer.cell {
                Cell::Tanh => clipped(sum(0, unit)).tanh(),
                Cell::Relu => clipped(sum(0, unit)).larger(0.0),
                cell @ (Cell::Gru | Cell::GruResetAfter) => {
                    let feedback = match cell {
                        Cell::Gru => product(2, unit, &kept),
                        _ => reset(unit) * product(2, unit, seen),
                    };
                    let candidate = clipped(drive[2 * units + unit] + feedback).tanh();
                    let update = sigmoid(sum(0, unit));
                    (1.0 - update) * candidate + update * *hidden
                }
                cell @ (Cell::Lstm | Cell::CoupledLstm) => {
                    let gate = |gate: usize, memory: f64| {
                        let peephole = self.peepholes.get(gate * units + unit);
                        sigmoid(sum(gate, unit) + peephole.map_or(0.0, |factor| factor * memory))
                    };
                    let input = gate(0, *memory);
                    let forget = match cell {
                        Cell::Lstm => gate(2, *memory),
                        _ => 1.0 - input,
                    };
                    *memory = forget * *memory + input * clipped(sum(3, unit)).tanh();
                    gate(1, *memory) * memory.tanh()
                }
            };
        }
    }
}

/// Rounds to 256 levels, over the range of the values and 0.
fn quantize(values: &mut [f64]) {
    let lowest = values.iter().copied().fold(0.0, f64::smaller);
    let highest = values.iter().copied().fold(0.0, f64::larger);
    if highest != lowest {
        let scale = (highest - lowest) / 255.0;
        let zero = (-lowest / scale).round_ties_even();
        for value in values {
            *value = (((*value / scale).round_ties_even() + zero).clamp(0.0, 255.0) - zero) * scale;
        }
    }
}

pub(crate) fn recurrent(inputs: &[&View], layer: &Recurrent, shape: &[usize]) -> Result<View> {
    let (dtype, steps) = (inputs[0].dtype, inputs[2].shape[0]);
    let (directions, batch, units) = (shape[1], shape[2], shape[3]);
    let inputs = inputs
        .iter()
        .map(|input| widened::<f64>(&elementwise(Cast(DType::F64), &[input], &input.shape)?));
    let mut inputs = layer.inputs(inputs.collect::<Result<Vec<_>>>()?)?;
    if let Some([scales, zero_points]) = &inputs.quantization {
        for (row, codes) in inputs.weights.chunks_mut(units).enumerate() {
            (codes.iter_mut()).for_each(|code| *code = (*code - zero_points[row]) * scales[row]);
        }
    }
    let mut memory = (inputs.memory).map_or_else(|| zeros(inputs.hidden.len()), Ok)?;
    let mut results = zeros::<f64>(element_count(shape))?;
    for (direction, &is_reversed) in layer.direction.reversals().iter().enumerate() {
        let own = |len: usize| direction * len / directions..(direction + 1) * len / directions;
        let [weights, bias, peepholes] = [
            Some(&inputs.weights),
            inputs.bias.as_ref(),
            inputs.peepholes.as_ref(),
        ]
        .map(|all| all.map_or(&[][..], |all| &all[own(all.len())]));
        let pass = Pass {
            layer,
            weights,
            bias,
            peepholes,
        };
        let states = own(memory.len());
        let (hidden, memory) = (&mut inputs.hidden[states.clone()], &mut memory[states]);
        for step in 0..steps {
            let time = if is_reversed { steps - 1 - step } else { step };
            let mut seen = hidden.to_vec();
            if layer.is_quantized {
                quantize(&mut seen);
            }
            let is_live = |&row: &usize| {
                inputs
                    .lengths
                    .as_ref()
                    .is_none_or(|all| (time as f64) < all[row])
            };
            for row in (0..batch).filter(is_live) {
                cancellation::check()?;
                let drive =
                    &inputs.drives[direction][(time * batch + row) * layer.cell.gates() * units..];
                let own = row * units..(row + 1) * units;
                let hidden = &mut hidden[own.clone()];
                pass.step(drive, &seen[own.clone()], hidden, &mut memory[own]);
                if layer.gives_sequence {
                    let start = ((time * directions + direction) * batch + row) * units;
                    results[start..][..units].copy_from_slice(hidden);
                }
            }
        }
    }
    let last = [inputs.hidden, memory][..layer.cell.states()].concat();
    let start = results.len() - last.len();
    results[start..].copy_from_slice(&last);
    narrowed(dtype, shape, &results)
}
