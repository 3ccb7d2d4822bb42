//! Calls, branches and loops.
//!
//! A branch is always settled while importing, if need be by waiting for its condition. A loop
//! becomes one instruction if its values keep their shapes and its body never waits. Any other is
//! imported trip by trip, over as many stages as it takes.

use tachylite_ir::{DType, Dim, Error, Result, bail, ensure};

use crate::import::{Item, Node};
use crate::program::{BodyId, Extent, Port};
use crate::vocabulary::{Dependence, Turn, Value};

/// A loop with a fixed limit of this many trips or fewer is written out.
const SHORT_LOOP: i64 = 8;

/// The most trips that are written out in one stage.
const TRIPS_PER_STAGE: usize = 64;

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

/// What a trip gives, or a whole loop.
struct Trip<'a> {
    proceed: Value<'a>,
    carried: Vec<Item>,
    scanned: Vec<Value<'a>>,
}

/// What `Loop` and `Scan` have in common.
struct Iteration<'a, 'b> {
    node: Node<'a>,
    limit: Option<Value<'a>>,
    /// What the file says of each scanned output of the body.
    declared: &'a [Option<Port>],
    /// Maps the trip number and the carried values.
    body: &'b dyn Fn(Value<'a>, Vec<Item>) -> Result<Trip<'a>>,
}

fn items(values: Vec<Value>) -> Vec<Item> {
    values.into_iter().map(Item::from).collect()
}

impl<'a> Iteration<'a, '_> {
    fn run(&self, proceed: Value<'a>, carried: Vec<Item>) -> Result<Trip<'a>> {
        let start = Trip {
            proceed,
            carried,
            scanned: Vec::new(),
        };
        let fixed = self
            .limit
            .filter(|limit| limit.dependence() == Dependence::Constants);
        let is_short = fixed
            .map(Value::to_int)
            .transpose()?
            .is_some_and(|limit| (1..=SHORT_LOOP).contains(&limit));
        if self.node.saved().is_none() && !is_short {
            if let Some(limit) = self.limit.filter(|_| !self.declared.is_empty()) {
                limit.to_dim()?;
            }
            if let Some(end) = self.node.attempt(|| self.as_instruction(&start))? {
                return Ok(end);
            }
        }
        self.trip_by_trip(&start)
    }

    fn as_instruction(&self, start: &Trip<'a>) -> Result<Trip<'a>> {
        let (node, tape, proceed) = (self.node, self.node.tape, start.proceed);
        let initial = node.tensors(&start.carried);
        let limit = self
            .limit
            .unwrap_or_else(|| tape.size(DType::I64, &i64::MAX.into()));
        if self.declared.is_empty() {
            let last = tape.repeat(limit, proceed, &initial, |number, carried| {
                let trip = (self.body)(number, items(carried))?;
                Ok((trip.proceed, node.tensors(&trip.carried)))
            })?;
            return Ok(Trip {
                proceed,
                carried: items(last),
                scanned: Vec::new(),
            });
        }
        let length = limit.to_dim()?;
        let length = if proceed.to_int()? == 0 || tape.less(&length, 0) {
            Dim::ZERO
        } else {
            length
        };
        let Turn { state, results } = tape.scan(&length, initial, |number, carried| {
            let trip = (self.body)(number, items(carried))?;
            ensure!(
                trip.proceed.to_int()? != 0,
                Unsupported,
                "the loop ends early"
            );
            Ok(Turn {
                state: node.tensors(&trip.carried),
                results: trip.scanned,
            })
        })?;
        Ok(Trip {
            proceed,
            carried: items(state),
            scanned: results,
        })
    }

    fn trip_by_trip(&self, start: &Trip<'a>) -> Result<Trip<'a>> {
        let (node, tape) = (self.node, self.node.tape);
        let saved = node.saved();
        let mut progress = match saved.as_deref() {
            Some(
                [
                    number,
                    proceed,
                    Item::Sequence(carried),
                    Item::Sequence(scanned),
                ],
            ) => Progress {
                number: node.tensor(number),
                proceed: node.tensor(proceed),
                carried: carried.to_vec(),
                scanned: vec![node.tensors(scanned)],
            },
            _ => Progress {
                number: tape.number(DType::I64, 0.0),
                proceed: start.proceed,
                carried: start.carried.clone(),
                scanned: Vec::new(),
            },
        };
        for trips in 0.. {
            // A body that waits would otherwise hand new constants to a new plan at every trip.
            let should_pause = saved.is_some()
                && trips == 1
                && progress.has_changing_constants(node, &start.carried);
            let next = match should_pause || trips == TRIPS_PER_STAGE {
                true => Err(tape.wait()),
                false => self.advance(&mut progress),
            };
            match next {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) if tape.is_waiting() => {
                    tape.recover();
                    return Err(node.wait_with(progress.into_state(node, &start.carried)));
                }
                Err(error) => return Err(error),
            }
        }
        let mut scanned = progress.joined();
        if scanned.is_empty() {
            scanned = self
                .declared
                .iter()
                .map(|port| nothing_scanned(node, port.as_ref()))
                .collect();
        }
        Ok(Trip {
            proceed: progress.proceed,
            carried: progress.carried,
            scanned,
        })
    }

    /// Makes one more trip, unless the loop is over.
    fn advance(&self, progress: &mut Progress<'a>) -> Result<bool> {
        let is_spent = match self.limit {
            Some(limit) => !self
                .node
                .tape
                .less(progress.number.to_dim()?, limit.to_dim()?),
            None => false,
        };
        if is_spent || progress.proceed.to_int()? == 0 {
            return Ok(false);
        }
        let Trip {
            proceed,
            carried,
            scanned,
        } = (self.body)(progress.number, progress.carried.clone())?;
        (progress.number, progress.proceed, progress.carried) =
            (progress.number + 1, proceed, carried);
        progress
            .scanned
            .push(scanned.iter().map(|value| value.unsqueeze(0)).collect());
        Ok(true)
    }
}

/// A loop between two trips.
struct Progress<'a> {
    number: Value<'a>,
    proceed: Value<'a>,
    carried: Vec<Item>,
    /// For each run of trips, its part of every scanned output.
    scanned: Vec<Vec<Value<'a>>>,
}

/// A carried tensor, and the axes whose sizes are no longer the initial ones.
fn changed_axes<'a>(node: Node<'a>, now: &Item, initial: &Item) -> Option<(Value<'a>, Vec<usize>)> {
    let [Item::Tensor(now), Item::Tensor(initial)] = [now, initial] else {
        return None;
    };
    let (now, initial) = (node.tape.value(*now), node.tape.value(*initial).shape());
    Some((
        now,
        (0..now.rank())
            .filter(|&axis| initial.get(axis) != Some(&now.dim(axis)))
            .collect(),
    ))
}

impl<'a> Progress<'a> {
    fn joined(&self) -> Vec<Value<'a>> {
        let runs = self.scanned.iter().filter(|run| !run.is_empty());
        let column = |position: usize| Vec::from_iter(runs.clone().map(|run| run[position]));
        let count = runs.clone().next().map_or(0, Vec::len);
        (0..count)
            .map(|position| self.number.tape.concat(&column(position), 0))
            .collect()
    }

    fn has_changing_constants(&self, node: Node<'a>, initial: &[Item]) -> bool {
        let mut tensors = self
            .carried
            .iter()
            .zip(initial)
            .filter_map(|(now, initial)| changed_axes(node, now, initial));
        tensors.any(|(value, axes)| {
            value.dependence() == Dependence::Constants
                || axes
                    .iter()
                    .any(|&axis| value.dim(axis).as_constant().is_some())
        })
    }

    /// All that changes goes on as data of any size, so that later stages are alike and share plans.
    fn into_state(self, node: Node<'a>, initial: &[Item]) -> Vec<Item> {
        let carried = self.carried.iter().zip(initial).map(|(now, initial)| {
            changed_axes(node, now, initial)
                .map_or(now.clone(), |(value, axes)| value.loosened(axes).into())
        });
        let scanned = self
            .joined()
            .into_iter()
            .map(|column| column.loosened(vec![0]).into());
        vec![
            self.number.opaque().into(),
            self.proceed.into(),
            Item::Sequence(carried.collect()),
            Item::Sequence(scanned.collect()),
        ]
    }
}

/// The scanned output of a loop that made no trips.
fn nothing_scanned<'a>(node: Node<'a>, port: Option<&Port>) -> Value<'a> {
    let extents = port
        .and_then(|port| port.shape.as_deref())
        .unwrap_or_default();
    let sizes = extents.iter().map(|extent| match extent {
        Extent::Fixed(size) => Dim::from(*size),
        _ => Dim::ZERO,
    });
    let dtype = port.and_then(|port| port.dtype).unwrap_or(DType::F32);
    node.tape
        .zeros(dtype, &Vec::from_iter([Dim::ZERO].into_iter().chain(sizes)))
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

pub fn repeat(node: Node) -> Result<Vec<Item>> {
    let initial = node.items(2);
    let count = initial.len();
    let (id, declared) = body_of(node, 1 + count)?;
    let always = node.tape.number(DType::Bool, 1.0);
    let body = |number, carried| {
        let inputs = [items(vec![number, always]), carried].concat();
        let mut outputs = node.run_trip(id, number, inputs)?;
        let scanned = node.tensors(&outputs.split_off(1 + count));
        let proceed = node.tensor(&outputs.remove(0));
        Ok(Trip {
            proceed,
            carried: outputs,
            scanned,
        })
    };
    let limit = node.optional(0).map(|limit| limit.reshape(&[]));
    let iteration = Iteration {
        node,
        limit,
        declared,
        body: &body,
    };
    let end = iteration.run(node.optional(1).unwrap_or(always), initial)?;
    Ok([end.carried, items(end.scanned)].concat())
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
        proceed: node.tape.number(DType::Bool, 1.0),
        carried,
        scanned,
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
        node.tape.agree(&input.dim(0), &length, || {
            "the scanned inputs differ in length".into()
        });
    }
    let iteration = Iteration {
        node,
        limit: Some(node.tape.size(DType::I64, &length)),
        declared: body_of(node, states.len())?.1,
        body: &|number, carried| scan_trip(node, &inputs, number, carried),
    };
    let mut end = iteration.run(node.tape.number(DType::Bool, 1.0), states)?;
    for (position, output) in end.scanned.into_iter().enumerate() {
        let axis = output.axis(setting(node, "scan_output_axes", position))?;
        let output = directed(node, "scan_output_directions", position, output);
        end.carried.push(output.move_axis(0, axis).into());
    }
    Ok(end.carried)
}

/// The first version, in which everything has a batch axis in front.
fn batched_scan(node: Node) -> Result<Vec<Value>> {
    let ((states, inputs), tape) = (scan_inputs(node, 1)?, node.tape);
    let states = node.tensors(&states);
    let batches = tape.scan(&inputs[0].dim(0), Vec::new(), |batch, _| {
        let [states, inputs] = [&states, &inputs]
            .map(|values| Vec::from_iter(values.iter().map(|value| value.gather(0, batch))));
        let length = node.optional(0).map(|lengths| lengths.gather(0, batch));
        let end = scan_sequence(node, states, inputs, length)?;
        Ok(Turn {
            state: Vec::new(),
            results: [end.state, end.results].concat(),
        })
    });
    batches
        .map(|batches| batches.results)
        .map_err(|error| without_waiting(node, error))
}

/// Scans one member of a batch. Past its `length` the states stay, and the results are zeros.
fn scan_sequence<'a>(
    node: Node<'a>,
    states: Vec<Value<'a>>,
    mut inputs: Vec<Value<'a>>,
    length: Option<Value<'a>>,
) -> Result<Turn<'a>> {
    let (tape, steps) = (node.tape, inputs[0].dim(0));
    let length = length.unwrap_or_else(|| tape.size(DType::I64, &steps));
    for (position, input) in inputs.iter_mut().enumerate() {
        if setting(node, "directions", position) != 0 {
            *input = input.gather(0, length - 1 - tape.iota(DType::I64, &steps));
        }
    }
    tape.scan(&steps, states, |number, before| {
        let trip = scan_trip(node, &inputs, number, items(before.clone()))?;
        let is_live = number.less(length);
        let states = node.tensors(&trip.carried).into_iter().zip(before);
        Ok(Turn {
            state: Vec::from_iter(states.map(|(after, before)| after.only_if(is_live, before))),
            results: Vec::from_iter(trip.scanned.iter().map(|row| row.only_if(is_live, 0))),
        })
    })
}

/// For an operator that cannot go on with its subgraph in a later stage.
pub fn without_waiting(node: Node, error: Error) -> Error {
    node.tape.recover();
    error
}
