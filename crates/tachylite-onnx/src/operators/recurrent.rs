//! `RNN`, `GRU` and `LSTM`.
//!
//! The matmul of the input with its weights is taken for all steps at once. The steps themselves are one
//! instruction, or a scan if the activations are not those of its cell.

use tachylite_frontend::Value;
use tachylite_ir::{Cell, DType, Dim, Direction, Op, Recurrent, RecurrentInputs, Result, Scalar};

use super::activation::Activation;
use super::quantization::QuantizedValue;
use crate::import::Node;

/// The positions of the inputs.
const INPUT_WEIGHTS: usize = 1;
const STATE_WEIGHTS: usize = 2;
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const INITIAL_STATES: usize = 5;
const PEEPHOLES: usize = 7;
const INPUT_SCALES: usize = 8;
const STATE_SCALES: usize = 10;

pub fn rnn(node: Node) -> Result<Vec<Value>> {
    let first = node.texts("activations").and_then(|names| names.first());
    match first.is_some_and(|name| name.eq_ignore_ascii_case("Relu")) {
        true => recurrent(node, Cell::Relu, false),
        false => recurrent(node, Cell::Tanh, false),
    }
}

pub fn gru(node: Node) -> Result<Vec<Value>> {
    match node.flag("linear_before_reset", false) {
        true => recurrent(node, Cell::GruResetAfter, false),
        false => recurrent(node, Cell::Gru, false),
    }
}

/// A quantised one has integer weights, which are transposed, and quantises its inputs as they come.
pub fn lstm(node: Node, is_quantized: bool) -> Result<Vec<Value>> {
    match node.flag("input_forget", false) {
        true => recurrent(node, Cell::CoupledLstm, is_quantized),
        false => recurrent(node, Cell::Lstm, is_quantized),
    }
}

/// The activations of each direction, unless they are the cell's own. Each takes the next of the settings
/// that it needs.
fn other_activations(node: Node, layer: &Recurrent) -> Result<Option<Vec<Vec<Activation>>>> {
    let own: &[&str] = match layer.cell {
        Cell::Tanh => &["Tanh"],
        Cell::Relu => &["Relu"],
        Cell::Gru | Cell::GruResetAfter => &["Sigmoid", "Tanh"],
        Cell::Lstm | Cell::CoupledLstm => &["Sigmoid", "Tanh", "Tanh"],
    };
    let Some(names) = node.texts("activations").filter(|names| !names.is_empty()) else {
        return Ok(None);
    };
    let usual = own.repeat(layer.directions());
    require!(
        names.len() >= usual.len(),
        "takes {} activations, not {}",
        usual.len(),
        names.len()
    );
    let mut settings = ["activation_alpha", "activation_beta"]
        .map(|name| node.floats(name).unwrap_or_default().iter());
    let mut next = |position: usize, _: &str| settings[position].next().map(|&value| value.into());
    let activations = (names.iter())
        .map(|name| Ok(Activation::named(name)?.with(&mut next)))
        .collect::<Result<Vec<_>>>()?;
    let is_usual = (names.iter().zip(usual)).all(|(name, usual)| name.eq_ignore_ascii_case(usual));
    Ok((!is_usual).then(|| activations.chunks(own.len()).map(Vec::from).collect()))
}

/// What `x`, `[steps, batch, features]`, and the biases add to one direction's gates at every step.
fn drive<'a>(node: Node<'a>, layer: &Recurrent, x: Value<'a>, direction: usize) -> Value<'a> {
    let own = |position| node.input(position).at(0, direction);
    let drive = match layer.is_quantized {
        true => QuantizedValue::dynamic(x).matmul(QuantizedValue {
            codes: own(INPUT_WEIGHTS),
            scale: own(INPUT_SCALES),
            zero: Some(own(INPUT_SCALES + 1)),
        }),
        false => x.matmul(own(INPUT_WEIGHTS).transposed()),
    };
    match node.optional(BIAS).map(|_| own(BIAS).chunks(0)) {
        None => drive,
        Some([of_input, _]) if layer.has_bias => drive + of_input,
        Some([of_input, of_state]) => drive + (of_input + of_state),
    }
}

fn recurrent(node: Node, cell: Cell, is_quantized: bool) -> Result<Vec<Value>> {
    let direction = match node.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => Direction::Forward,
        "reverse" => Direction::Reverse,
        _ => Direction::Bidirectional,
    };
    let clip = node.optional_float("clip");
    let layer = Recurrent {
        cell,
        direction,
        clip: clip.map(|limit| Scalar::from_f64(DType::F32, limit)),
        gives_sequence: node.wants(0),
        has_bias: cell == Cell::GruResetAfter && node.optional(BIAS).is_some(),
        has_peepholes: node.optional(PEEPHOLES).is_some(),
        has_lengths: node.optional(LENGTHS).is_some(),
        is_quantized,
    };
    let (tracer, batch_first) = (node.tracer, node.flag("layout", false));
    let swapped = |x| match batch_first {
        true => Value::move_axis(x, 0, 1),
        false => x,
    };
    let (x, given) = (swapped(node.input(0)), node.input(STATE_WEIGHTS));
    let weights = if is_quantized {
        given.transposed()
    } else {
        given
    };
    let ([steps, batch, _], [_, _, units]) = (x.sizes()?, weights.sizes()?);
    if let Some(stated) = node.optional_int("hidden_size") {
        tracer.require_equal(&units, &stated.into(), || {
            format!("hidden_size is {stated}, but the weights are {given}")
        });
    }
    let activations = other_activations(node, &layer)?;

    let (directions, gates) = (Dim::from(layer.directions()), &units * cell.gates());
    let used = |input| Value::slice(input, 0, 0, &directions);
    used(weights).require_shape(
        "weights",
        &[directions.clone(), gates.clone(), units.clone()],
    );
    // A scan sees that its weights are constants only if they are literals.
    let vectors = |input, len: &Dim| {
        let rows = used(input);
        let rows = rows.reshape(&[directions.clone(), rows.dims(1..).iter().product()]);
        rows.broadcast_to(&[directions.clone(), len.clone()])
            .folded()
    };
    let initial = |state: usize| {
        let given = (node.optional(INITIAL_STATES + state)).map(|given| used(swapped(given)));
        let given = given.unwrap_or_else(|| tracer.number(x.dtype(), 0.0));
        given.broadcast_to(&[directions.clone(), batch.clone(), units.clone()])
    };
    let drive = |direction| {
        drive(node, &layer, x, direction).broadcast_to(&[
            steps.clone(),
            batch.clone(),
            gates.clone(),
        ])
    };
    let lengths =
        (node.optional(LENGTHS)).map(|all| all.lengths("sequence length", &batch, &steps));
    let inputs = RecurrentInputs {
        hidden: initial(0),
        weights: used(weights).merge(0..2).folded(),
        drives: (0..layer.directions()).map(drive).collect(),
        memory: cell.is_lstm().then(|| initial(1)),
        bias: (layer.has_bias).then(|| vectors(node.input(BIAS).chunks::<2>(1)[1], &gates)),
        peepholes: (node.optional(PEEPHOLES)).map(|all| vectors(all, &(&units * 3))),
        lengths,
        quantization: is_quantized
            .then(|| [0, 1].map(|offset| vectors(node.input(STATE_SCALES + offset), &gates))),
    };
    let stack = match activations {
        None => tracer.add(Op::Recurrent(layer.clone()), &inputs.into_vec()),
        Some(activations) => {
            tracer.scan_recurrent(&layer, &inputs, &|direction, position, x| {
                activations[direction][position].apply(x)
            })?
        }
    };

    let count = &steps * usize::from(layer.gives_sequence);
    let mut outputs = vec![match layer.gives_sequence {
        true if batch_first => stack.slice(0, 0, &count).move_axis(2, 0),
        true => stack.slice(0, 0, &count),
        false => x,
    }];
    // A row that takes no step ends in zeros.
    let lengths = lengths.map(|lengths| lengths.unsqueeze(1));
    let lengths = lengths.or_else(|| (steps == 0).then(|| tracer.size(DType::I64, &steps)));
    for state in 0..cell.states() {
        let last = stack.at(0, &count + state);
        outputs.push(swapped(
            lengths.map_or(last, |lengths| last.only_if(lengths.greater(0), 0)),
        ));
    }
    Ok(outputs)
}
