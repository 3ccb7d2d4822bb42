//! `RNN`, `GRU` and `LSTM`.
//!
//! The matmul of the input with its weights is taken for all steps at once, which leaves one
//! small matmul in each step.

use tachylite_frontend::{Iteration, Value};
use tachylite_ir::{DType, Dim, Result};

use super::activation::Activation;
use super::quantization::QuantizedValue;
use crate::import::Node;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cell {
    Plain,
    Gated,
    LongShortTerm,
    /// The same with integer weights, which are transposed, and inputs quantised as they come.
    QuantizedLongShortTerm,
}

/// The positions of the inputs.
const INPUT_WEIGHTS: usize = 1;
const STATE_WEIGHTS: usize = 2;
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const INITIAL_STATES: usize = 5;
const PEEPHOLES: usize = 7;
const WEIGHT_SCALES: usize = 8;

impl Cell {
    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &["Tanh"],
            Self::Gated => &["Sigmoid", "Tanh"],
            _ => &["Sigmoid", "Tanh", "Tanh"],
        }
    }

    fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gated => 3,
            _ => 4,
        }
    }

    fn states(self) -> usize {
        if self.gates() == 4 { 2 } else { 1 }
    }
}

/// The activations of every direction. Each takes the next of the settings that it needs.
fn activations(node: Node, cell: Cell, directions: usize) -> Result<Vec<Activation>> {
    let defaults = cell.default_activations().repeat(directions);
    let given = node.texts("activations").filter(|names| !names.is_empty());
    let names = given.map_or(defaults.clone(), |names| {
        names.iter().map(String::as_str).collect()
    });
    require!(
        names.len() >= defaults.len(),
        "takes {} activations, not {}",
        defaults.len(),
        names.len()
    );
    let mut settings = ["activation_alpha", "activation_beta"]
        .map(|name| node.floats(name).unwrap_or_default().iter());
    let mut next = |position: usize, _: &str| settings[position].next().map(|&value| value.into());
    names
        .into_iter()
        .map(|name| Ok(Activation::named(name)?.with(&mut next)))
        .collect()
}

/// One direction of a layer.
struct Pass<'a, 'b> {
    node: Node<'a>,
    cell: Cell,
    direction: usize,
    activations: &'b [Activation],
}

impl<'a> Pass<'a, '_> {
    fn own(&self, position: usize) -> Option<Value<'a>> {
        self.node
            .optional(position)
            .map(|input| input.at(0, self.direction))
    }

    /// The matmul with the weights of some of the gates.
    fn project(&self, x: Value<'a>, position: usize, gates: std::ops::Range<usize>) -> Value<'a> {
        let own = |position| self.node.input(position).at(0, self.direction);
        if self.cell == Cell::QuantizedLongShortTerm {
            let scales = WEIGHT_SCALES + 2 * (position - INPUT_WEIGHTS);
            let weights = QuantizedValue {
                codes: own(position),
                scale: own(scales),
                zero: Some(own(scales + 1)),
            };
            return QuantizedValue::dynamic(x).matmul(weights);
        }
        let size = own(position).dim(0).div_floor(self.cell.gates());
        x.matmul(
            own(position)
                .slice(0, &size * gates.start, size * gates.len())
                .transposed(),
        )
    }

    fn activate(&self, position: usize, x: Value<'a>) -> Value<'a> {
        let clip = self.node.optional_float("clip").filter(|_| position < 2);
        self.activations[position].apply(clip.map_or(x, |limit| x.clamp(-limit, limit)))
    }

    fn linear_before_reset(&self) -> bool {
        self.cell == Cell::Gated && self.node.flag("linear_before_reset", false)
    }

    /// What the input and the biases add to the gates at every step.
    fn drive(&self, x: Value<'a>) -> Value<'a> {
        let drive = self.project(x, INPUT_WEIGHTS, 0..self.cell.gates());
        match self.own(BIAS).map(|bias| bias.chunks(0)) {
            None => drive,
            Some([of_input, _]) if self.linear_before_reset() => drive + of_input,
            Some([of_input, of_state]) => drive + (of_input + of_state),
        }
    }

    fn step(&self, drive: Value<'a>, state: &[Value<'a>]) -> Vec<Value<'a>> {
        let (hidden, gates) = (state[0], self.cell.gates());
        let feedback = |x, gates| self.project(x, STATE_WEIGHTS, gates);
        match self.cell {
            Cell::Plain => vec![self.activate(0, drive + feedback(hidden, 0..1))],
            Cell::Gated => {
                let [update, reset, candidate] = drive.chunks(1);
                let [update, candidate] = if self.linear_before_reset() {
                    let projected = feedback(hidden, 0..3);
                    let projected = self
                        .own(BIAS)
                        .map_or(projected, |bias| projected + bias.chunks::<2>(0)[1]);
                    let [to_update, to_reset, to_candidate] = projected.chunks(1);
                    [
                        update + to_update,
                        candidate + self.activate(0, reset + to_reset) * to_candidate,
                    ]
                } else {
                    let [to_update, to_reset] = feedback(hidden, 0..2).chunks(1);
                    let reset = self.activate(0, reset + to_reset);
                    [
                        update + to_update,
                        candidate + feedback(reset * hidden, 2..3),
                    ]
                };
                let update = self.activate(0, update);
                vec![(1.0 - update) * self.activate(1, candidate) + update * hidden]
            }
            _ => {
                let [input, output, forget, candidate] =
                    (drive + feedback(hidden, 0..gates)).chunks(1);
                let peepholes = self.own(PEEPHOLES).map(|weights| weights.chunks::<3>(0));
                let gate = |sum: Value<'a>, position: usize, memory: Value<'a>| {
                    self.activate(
                        0,
                        peepholes.map_or(sum, |weights| sum + weights[position] * memory),
                    )
                };
                let input = gate(input, 0, state[1]);
                let forget = if self.node.flag("input_forget", false) {
                    1.0 - input
                } else {
                    gate(forget, 2, state[1])
                };
                let memory = forget * state[1] + input * self.activate(1, candidate);
                vec![gate(output, 1, memory) * self.activate(2, memory), memory]
            }
        }
    }

    /// Runs over `x`, `[steps, batch, features]`.
    fn run(
        &self,
        x: Value<'a>,
        initial: Vec<Value<'a>>,
        is_reversed: bool,
    ) -> Result<Iteration<'a>> {
        let (drive, steps) = (self.drive(x), x.dim(0));
        let lengths = self.node.optional(LENGTHS).map(|lengths| {
            lengths
                .lengths("sequence length", &x.dim(1), &steps)
                .unsqueeze(1)
        });
        let mut end = x.tracer.scan(&steps, initial, |number, before| {
            let time = if is_reversed {
                -number + (&steps - 1)
            } else {
                number
            };
            let mut state = self.step(drive.gather(0, time), &before);
            let mut result = state[0];
            if let Some(is_live) = lengths.map(|lengths| time.less(lengths)) {
                result = result.only_if(is_live, 0);
                for (after, before) in state.iter_mut().zip(before) {
                    *after = after.only_if(is_live, before);
                }
            }
            Ok(Iteration {
                state,
                results: Vec::from_iter(self.node.wants(0).then_some(result)),
            })
        })?;
        for result in end.results.iter_mut().filter(|_| is_reversed) {
            *result = result.reverse(0);
        }
        if let Some(lengths) =
            lengths.or_else(|| (steps == 0).then(|| x.tracer.size(DType::I64, &steps)))
        {
            for state in &mut end.state {
                *state = state.only_if(lengths.greater(0), 0);
            }
        }
        Ok(end)
    }
}

pub fn recurrent(node: Node, cell: Cell) -> Result<Vec<Value>> {
    let (tracer, batch_first) = (node.tracer, node.flag("layout", false));
    let swapped = |x| {
        if batch_first {
            Value::move_axis(x, 0, 1)
        } else {
            x
        }
    };
    let x = swapped(node.input(0));
    let ([_, batch, _], [_, rows, columns]) = (x.sizes()?, node.input(STATE_WEIGHTS).sizes()?);
    let width: Dim = if cell == Cell::QuantizedLongShortTerm {
        rows
    } else {
        columns
    };
    if let Some(stated) = node.optional_int("hidden_size") {
        tracer.require_equal(&width, &stated.into(), || {
            format!(
                "hidden_size is {stated}, but the weights are {}",
                node.input(STATE_WEIGHTS)
            )
        });
    }
    let reversals: &[bool] =
        match node.choice("direction", &["forward", "reverse", "bidirectional"])? {
            "forward" => &[false],
            "reverse" => &[true],
            _ => &[false, true],
        };
    let activations = activations(node, cell, reversals.len())?;

    let mut ends = Vec::new();
    for (direction, activations) in activations
        .chunks(cell.default_activations().len())
        .take(reversals.len())
        .enumerate()
    {
        let initial = (0..cell.states()).map(|state| {
            let given = node
                .optional(INITIAL_STATES + state)
                .map(|given| swapped(given).at(0, direction));
            given
                .unwrap_or_else(|| tracer.number(x.dtype(), 0.0))
                .broadcast_to(&[batch.clone(), width.clone()])
        });
        let pass = Pass {
            node,
            cell,
            direction,
            activations,
        };
        ends.push(pass.run(x, initial.collect(), reversals[direction])?);
    }
    let sequences: Vec<_> = ends.iter().flat_map(|end| end.results.clone()).collect();
    let sequence = if node.wants(0) {
        tracer.stack(&sequences, 1)
    } else {
        x
    };
    let mut outputs = vec![if batch_first && node.wants(0) {
        sequence.move_axis(2, 0)
    } else {
        sequence
    }];
    for state in 0..cell.states() {
        outputs.push(swapped(
            tracer.stack(&Vec::from_iter(ends.iter().map(|end| end.state[state])), 0),
        ));
    }
    Ok(outputs)
}
