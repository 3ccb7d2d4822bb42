//! Calls, branches and loops.
//!
//! A branch is always settled while importing, if need be by a graph break at its condition.

use tachylite_frontend::{Iteration, Value};
use tachylite_ir::{DType, Error, Result, bail};

use super::loops::{Accumulator, Loop, Trip, items};
use crate::import::{Item, Node};
use crate::model::{BodyId, Port};

pub fn identity(node: Node) -> Result<Item> {
    node.required_item(0)
}

pub fn call(node: Node) -> Result<Vec<Item>> {
    node.run(node.required("body", Node::optional_graph)?, node.items(0))
}

pub fn branch(node: Node) -> Result<Vec<Item>> {
    let name = if node.input(0).to_int()? != 0 {
        "then_branch"
    } else {
        "else_branch"
    };
    node.run(node.required(name, Node::optional_graph)?, Vec::new())
}

/// The body, and what the file says of its outputs after the first `carried`.
fn body_of<'a>(node: Node<'a>, carried: usize) -> Result<(BodyId, &'a [Option<Port>])> {
    let id = node.required("body", Node::optional_graph)?;
    let outputs = &node.body(id).declared_outputs;
    match outputs.get(carried..) {
        Some(scanned) => Ok((id, scanned)),
        None => bail!(
            InvalidModel,
            "the body has {} outputs, but needs {carried}",
            outputs.len()
        ),
    }
}

pub fn while_loop(node: Node) -> Result<Vec<Item>> {
    let initial = node.items(2);
    let body = node.body(body_of(node, 1 + initial.len())?.0);
    let carried = initial.iter().enumerate();
    let mut accumulators = Vec::from_iter(
        carried.filter_map(|(position, initial)| Accumulator::find(node, body, position, initial)),
    );
    if let Some(outputs) = run_loop(node, &accumulators, |looped, start| {
        looped.as_instruction(start)
    })? {
        return Ok(outputs);
    }
    // A tensor's new parts may differ in shape here, so it is carried whole.
    accumulators.retain(|accumulator| accumulator.axis.is_none());
    let outputs = run_loop(node, &accumulators, |looped, start| {
        looped.trip_by_trip(start).map(Some)
    })?;
    Ok(outputs.unwrap_or_default())
}

/// The outputs of a `Loop`, if `run` gets to its end.
fn run_loop<'a>(
    node: Node<'a>,
    accumulators: &[Accumulator],
    run: impl FnOnce(&Loop<'a, '_>, &Trip<'a>) -> Result<Option<Trip<'a>>>,
) -> Result<Option<Vec<Item>>> {
    let mut initial = node.items(2);
    let count = initial.len();
    let (id, declared) = body_of(node, 1 + count)?;
    let take_accumulators = |carried: &mut Vec<Item>| {
        let all = accumulators.iter().enumerate();
        Vec::from_iter(all.map(|(taken, own)| own.new_parts(carried.remove(own.position - taken))))
    };
    let always = node.tracer.number(DType::Bool, 1.0);
    let body = |number, mut carried: Vec<Item>| {
        for accumulator in accumulators {
            carried.insert(accumulator.position, accumulator.empty(node));
        }
        let inputs = [items(vec![number, always]), carried].concat();
        let mut outputs = node.run_trip(id, number, inputs)?;
        let scanned = node.tensors(&outputs.split_off(1 + count));
        let proceed = node.tensor(&outputs.remove(0));
        Ok(Trip {
            proceed,
            appended: take_accumulators(&mut outputs),
            carried: outputs,
            scanned,
        })
    };
    let looped = Loop {
        node,
        limit: node.optional(0).map(|limit| limit.reshape(&[])),
        declared,
        accumulators: accumulators.len(),
        body: &body,
    };
    take_accumulators(&mut initial);
    let start = Trip::start(node.optional(1).unwrap_or(always), initial);
    let Some(mut end) = run(&looped, &start)? else {
        return Ok(None);
    };
    for (accumulator, parts) in accumulators.iter().zip(end.appended) {
        (end.carried).insert(accumulator.position, accumulator.last(node, parts)?);
    }
    Ok(Some([end.carried, items(end.scanned)].concat()))
}

/// A setting that `Scan` has for each of its scanned inputs or outputs.
fn setting(node: Node, name: &str, position: usize) -> i64 {
    node.ints(name)
        .and_then(|values| values.get(position).copied())
        .unwrap_or(0)
}

fn directed<'a>(node: Node<'a>, name: &str, position: usize, value: Value<'a>) -> Value<'a> {
    if setting(node, name, position) == 0 {
        value
    } else {
        value.reverse(0)
    }
}

/// The states and the scanned inputs, which follow `skipped` others.
fn scan_inputs<'a>(node: Node<'a>, skipped: usize) -> Result<(Vec<Item>, Vec<Value<'a>>)> {
    let (mut states, count) = (node.items(skipped), node.positive("num_scan_inputs", None)?);
    require!(
        count <= states.len(),
        "has fewer than {count} inputs to scan"
    );
    let scanned = node.tensors(&states.split_off(states.len() - count));
    Ok((states, scanned))
}

fn scan_trip<'a>(
    node: Node<'a>,
    inputs: &[Value<'a>],
    number: Value<'a>,
    carried: Vec<Item>,
) -> Result<Trip<'a>> {
    let count = carried.len();
    let elements = items(inputs.iter().map(|input| input.gather(0, number)).collect());
    let mut carried = node.run_trip(
        body_of(node, count)?.0,
        number,
        [carried, elements].concat(),
    )?;
    let scanned = node.tensors(&carried.split_off(count));
    Ok(Trip {
        proceed: node.tracer.number(DType::Bool, 1.0),
        carried,
        scanned,
        appended: Vec::new(),
    })
}

pub fn scan(node: Node) -> Result<Vec<Item>> {
    if node.opset < 9 {
        return batched_scan(node).map(items);
    }
    let (states, mut inputs) = scan_inputs(node, 0)?;
    for (position, input) in inputs.iter_mut().enumerate() {
        let axis = input.axis(setting(node, "scan_input_axes", position))?;
        *input = directed(
            node,
            "scan_input_directions",
            position,
            input.move_axis(axis, 0),
        );
    }
    let length = inputs[0].dim(0);
    for input in &inputs {
        node.tracer.require_equal(&input.dim(0), &length, || {
            "the scanned inputs differ in length".into()
        });
    }
    let looped = Loop {
        node,
        limit: Some(node.tracer.size(DType::I64, &length)),
        declared: body_of(node, states.len())?.1,
        accumulators: 0,
        body: &|number, carried| scan_trip(node, &inputs, number, carried),
    };
    let start = Trip::start(node.tracer.number(DType::Bool, 1.0), states);
    let mut end =
        (looped.as_instruction(&start)?).map_or_else(|| looped.trip_by_trip(&start), Ok)?;
    for (position, output) in end.scanned.into_iter().enumerate() {
        let axis = output.axis(setting(node, "scan_output_axes", position))?;
        let output = directed(node, "scan_output_directions", position, output);
        end.carried.push(output.move_axis(0, axis).into());
    }
    Ok(end.carried)
}

/// The first version, in which everything has a batch axis in front.
fn batched_scan(node: Node) -> Result<Vec<Value>> {
    let ((states, inputs), tracer) = (scan_inputs(node, 1)?, node.tracer);
    let states = node.tensors(&states);
    let lengths = (node.optional(0))
        .map(|lengths| lengths.lengths("sequence length", &inputs[0].dim(0), &inputs[0].dim(1)));
    let batches = tracer.scan(&inputs[0].dim(0), Vec::new(), |batch, _| {
        let [states, inputs] = [&states, &inputs]
            .map(|values| Vec::from_iter(values.iter().map(|value| value.gather(0, batch))));
        let length = lengths.map(|lengths| lengths.gather(0, batch));
        let end = scan_sequence(node, states, inputs, length)?;
        Ok(Iteration {
            state: Vec::new(),
            results: [end.state, end.results].concat(),
        })
    });
    batches
        .map(|batches| batches.results)
        .map_err(|error| without_graph_break(node, error))
}

/// Scans one member of a batch. Past its `length` the states stay, and the results are zeros.
fn scan_sequence<'a>(
    node: Node<'a>,
    states: Vec<Value<'a>>,
    mut inputs: Vec<Value<'a>>,
    length: Option<Value<'a>>,
) -> Result<Iteration<'a>> {
    let (tracer, steps) = (node.tracer, inputs[0].dim(0));
    let length = length.unwrap_or_else(|| tracer.size(DType::I64, &steps));
    for (position, input) in inputs.iter_mut().enumerate() {
        if setting(node, "directions", position) != 0 {
            *input = input.gather(0, length - 1 - tracer.iota(DType::I64, &steps));
        }
    }
    tracer.scan(&steps, states.clone(), |number, before| {
        // The body must not fail on padding, so it is given the first step again.
        let is_live = number.less(length);
        let given = items(is_live.select_each(&before, &states));
        let trip = scan_trip(node, &inputs, number.only_if(is_live, 0), given)?;
        Ok(Iteration {
            state: is_live.select_each(&node.tensors(&trip.carried), &before),
            results: Vec::from_iter(trip.scanned.iter().map(|row| row.only_if(is_live, 0))),
        })
    })
}

/// For an operator that cannot go on with its subgraph in a later stage.
pub fn without_graph_break(node: Node, error: Error) -> Error {
    node.tracer.recover();
    error
}
