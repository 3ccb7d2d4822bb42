//! Recurrent layers as scans: the decomposition of [`Op::Recurrent`].
//!
//! It is a loop, which no region can hold. So the session applies it before it optimises and places a
//! module, where the passes decompose the other composites afterwards.

use std::ops::Range;
use std::sync::Arc;

use tachylite_ir::{
    Cell, Instruction, Module, Op, Origin, Recurrent, RecurrentInputs, Result, Scalar, TensorType,
    ValueId,
};

use crate::{Iteration, Tracer, Value, integer_matmul, trace_into};

/// Applies an activation, given its direction and its position among that direction's: the gates' comes
/// first, then the candidate's, and then that of an LSTM's output.
pub type Activations<'a, 'b> = &'b dyn Fn(usize, usize, Value<'a>) -> Value<'a>;

/// Says whether an instruction, whose inputs have these types, is to be decomposed.
pub type Unwanted<'a> = &'a dyn Fn(&Instruction, &[&TensorType]) -> bool;

/// One direction of a layer.
struct Pass<'a, 'b> {
    layer: &'b Recurrent,
    inputs: &'b RecurrentInputs<Value<'a>>,
    activations: Activations<'a, 'b>,
    direction: usize,
}

impl<'a> Pass<'a, '_> {
    fn own(&self, input: Value<'a>) -> Value<'a> {
        input.at(0, self.direction)
    }

    /// The matmul with the weights of some of the gates.
    fn feedback(&self, x: Value<'a>, gates: Range<usize>) -> Value<'a> {
        let (units, first) = (
            x.dim(1),
            self.direction * self.layer.cell.gates() + gates.start,
        );
        let weights = (self.inputs.weights).slice(0, &units * first, units * gates.len());
        let Some(parameters) = self.inputs.quantization else {
            return x.matmul(weights.transposed());
        };
        let [scales, zero_points] = parameters.map(|parameter| self.own(parameter));
        let [codes, scale, zero] = x.quantize_dynamically();
        let zeros = [Some(zero), (!zero_points.is_zero()).then_some(zero_points)];
        integer_matmul([codes, weights.transposed()], zeros).cast(x.dtype()) * (scale * scales)
    }

    fn activate(&self, position: usize, x: Value<'a>) -> Value<'a> {
        let clip = (self.layer.clip.map(Scalar::to_f64)).filter(|_| position < 2);
        let clipped = clip.map_or(x, |limit| x.clamp(-limit, limit));
        (self.activations)(self.direction, position, clipped)
    }

    fn step(&self, drive: Value<'a>, state: &[Value<'a>]) -> Vec<Value<'a>> {
        let (hidden, cell) = (state[0], self.layer.cell);
        match cell {
            Cell::Tanh | Cell::Relu => vec![self.activate(0, drive + self.feedback(hidden, 0..1))],
            Cell::Gru | Cell::GruResetAfter => {
                let [update, reset, candidate] = drive.chunks(1);
                let [update, candidate] = if cell == Cell::GruResetAfter {
                    let (products, bias) = (self.feedback(hidden, 0..3), self.inputs.bias);
                    let [to_update, to_reset, to_candidate] =
                        (bias.map_or(products, |bias| products + self.own(bias))).chunks(1);
                    [
                        update + to_update,
                        candidate + self.activate(0, reset + to_reset) * to_candidate,
                    ]
                } else {
                    let [to_update, to_reset] = self.feedback(hidden, 0..2).chunks(1);
                    let reset = self.activate(0, reset + to_reset);
                    [
                        update + to_update,
                        candidate + self.feedback(reset * hidden, 2..3),
                    ]
                };
                let update = self.activate(0, update);
                vec![(1.0 - update) * self.activate(1, candidate) + update * hidden]
            }
            Cell::Lstm | Cell::CoupledLstm => {
                let [input, output, forget, candidate] =
                    (drive + self.feedback(hidden, 0..4)).chunks(1);
                let peepholes = (self.inputs.peepholes).map(|all| self.own(all).chunks::<3>(0));
                let gate = |sum: Value<'a>, position: usize, memory: Value<'a>| {
                    self.activate(
                        0,
                        peepholes.map_or(sum, |weights| sum + weights[position] * memory),
                    )
                };
                let input = gate(input, 0, state[1]);
                let forget = match cell {
                    Cell::CoupledLstm => 1.0 - input,
                    _ => gate(forget, 2, state[1]),
                };
                let memory = forget * state[1] + input * self.activate(1, candidate);
                vec![gate(output, 1, memory) * self.activate(2, memory), memory]
            }
        }
    }

    /// The sequence if the layer gives it, and then the last states.
    fn run(&self, is_reversed: bool) -> Result<Vec<Value<'a>>> {
        let drive = self.inputs.drives[self.direction];
        let (steps, lengths) = (drive.dim(0), self.inputs.lengths);
        let lengths = lengths.map(|lengths| lengths.unsqueeze(1));
        let initial = [self.inputs.hidden].into_iter().chain(self.inputs.memory);
        let initial = initial.map(|state| self.own(state)).collect();
        let end = drive.tracer.scan(&steps, initial, |number, before| {
            let time = match is_reversed {
                true => -number + (&steps - 1),
                false => number,
            };
            let mut state = self.step(drive.gather(0, time), &before);
            let mut result = state[0];
            if let Some(is_live) = lengths.map(|lengths| time.less(lengths)) {
                result = result.only_if(is_live, 0);
                state = is_live.select_each(&state, &before);
            }
            let results = Vec::from_iter(self.layer.gives_sequence.then_some(result));
            Ok(Iteration { state, results })
        })?;
        let in_order = |all: Value<'a>| if is_reversed { all.reverse(0) } else { all };
        Ok(end
            .results
            .into_iter()
            .map(in_order)
            .chain(end.state)
            .collect())
    }
}

impl<'a> Tracer<'a> {
    /// What [`Op::Recurrent`] would give if its cell had these activations, from a scan for each direction.
    pub fn scan_recurrent(
        &'a self,
        layer: &Recurrent,
        inputs: &RecurrentInputs<Value<'a>>,
        activations: Activations<'a, '_>,
    ) -> Result<Value<'a>> {
        let mut ends = Vec::new();
        for (direction, &is_reversed) in layer.direction.reversals().iter().enumerate() {
            let pass = Pass {
                layer,
                inputs,
                activations,
                direction,
            };
            ends.push(pass.run(is_reversed)?);
        }
        let part = |position: usize| {
            let directions = Vec::from_iter(ends.iter().map(|end| end[position]));
            match position == 0 && layer.gives_sequence {
                true => self.stack(&directions, 1),
                false => self.stack(&directions, 0).unsqueeze(0),
            }
        };
        Ok(self.concat(&Vec::from_iter((0..ends[0].len()).map(part)), 0))
    }
}

fn is_unwanted(module: &Module, instruction: &Instruction, unwanted: Unwanted<'_>) -> bool {
    let types = || Vec::from_iter(instruction.inputs.iter().map(|&input| module.ty(input)));
    matches!(instruction.op, Op::Recurrent(_)) && unwanted(instruction, &types())
}

/// Whether [`decompose_recurrent`] would change the module.
pub fn has_recurrent(module: &Module, unwanted: Unwanted<'_>) -> bool {
    module.iter().any(|(_, instruction)| {
        let mut nested = instruction.op.modules().into_iter();
        is_unwanted(module, instruction, unwanted)
            || nested.any(|nested| has_recurrent(nested, unwanted))
    })
}

/// The module with scans in place of the unwanted recurrent layers, in nested modules too.
pub fn decompose_recurrent(module: &Module, unwanted: Unwanted<'_>) -> Result<Module> {
    let (mut result, mut copies) = (Module::new(module.name()), Vec::new());
    let copies_of = |values: &[ValueId], copies: &[ValueId]| {
        Vec::from_iter(values.iter().map(|value| copies[value.index()]))
    };
    for (_, instruction) in module.iter() {
        let (mut op, origin) = (instruction.op.clone(), instruction.origin.clone());
        for nested in op.modules_mut() {
            *nested = Arc::new(decompose_recurrent(nested, unwanted)?);
        }
        let inputs = copies_of(&instruction.inputs, &copies);
        copies.push(match op {
            Op::Recurrent(layer) if is_unwanted(module, instruction, unwanted) => {
                let origin = origin.unwrap_or_else(|| Origin {
                    operator: instruction.op.name().into(),
                    name: "".into(),
                });
                trace_into(&mut result, &origin, &inputs, |tracer, inputs| {
                    let inputs = layer.inputs(inputs.iter().copied())?;
                    tracer.scan_recurrent(&layer, &inputs, &|_, position, x| {
                        x.with_upcast(|x| match (layer.cell, position) {
                            (Cell::Relu, _) => x.relu(),
                            (Cell::Tanh, _) | (_, 1..) => x.tanh(),
                            _ => x.sigmoid(),
                        })
                    })
                })?
            }
            op => result.add_from(origin, op, &inputs)?,
        });
    }
    result.set_outputs(&copies_of(module.outputs(), &copies))?;
    Ok(result)
}
