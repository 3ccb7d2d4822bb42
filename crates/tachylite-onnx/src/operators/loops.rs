//! Running the body of a `Loop` or `Scan`.
//!
//! A loop becomes one instruction if its values keep their shapes and its body has no graph break. Any
//! other is imported trip by trip, over as many stages as it takes.

use tachylite_frontend::{Dependence, Iteration, Value};
use tachylite_ir::{DType, Dim, Result, ensure};

use crate::import::{Item, Node};
use crate::model::{Extent, Port};

/// A loop with a fixed limit of this many trips or fewer is unrolled.
const SHORT_LOOP: i64 = 8;

/// The most trips that are unrolled in one stage.
const TRIPS_PER_STAGE: usize = 64;

/// What a trip gives, or a whole loop.
pub struct Trip<'a> {
    pub proceed: Value<'a>,
    pub carried: Vec<Item>,
    pub scanned: Vec<Value<'a>>,
}

/// What `Loop` and `Scan` have in common.
pub struct Loop<'a, 'b> {
    pub node: Node<'a>,
    pub limit: Option<Value<'a>>,
    /// What the file says of each scanned output of the body.
    pub declared: &'a [Option<Port>],
    /// Maps the trip number and the carried values.
    pub body: &'b dyn Fn(Value<'a>, Vec<Item>) -> Result<Trip<'a>>,
}

pub fn items(values: Vec<Value>) -> Vec<Item> {
    values.into_iter().map(Item::from).collect()
}

impl<'a> Loop<'a, '_> {
    pub fn run(&self, proceed: Value<'a>, carried: Vec<Item>) -> Result<Trip<'a>> {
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
            if let Some(end) = self.node.speculate(|| self.as_instruction(&start))? {
                return Ok(end);
            }
        }
        self.trip_by_trip(&start)
    }

    fn as_instruction(&self, start: &Trip<'a>) -> Result<Trip<'a>> {
        let (node, tracer, proceed) = (self.node, self.node.tracer, start.proceed);
        let initial = node.tensors(&start.carried);
        let limit = self
            .limit
            .unwrap_or_else(|| tracer.size(DType::I64, &i64::MAX.into()));
        if self.declared.is_empty() {
            let last = tracer.while_loop(limit, proceed, &initial, |number, carried| {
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
        let length = if proceed.to_int()? == 0 || tracer.less(&length, 0) {
            Dim::ZERO
        } else {
            length
        };
        let Iteration { state, results } = tracer.scan(&length, initial, |number, carried| {
            let trip = (self.body)(number, items(carried))?;
            ensure!(
                trip.proceed.to_int()? != 0,
                Unsupported,
                "the loop ends early"
            );
            Ok(Iteration {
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
        let (node, tracer) = (self.node, self.node.tracer);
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
                number: tracer.number(DType::I64, 0.0),
                proceed: start.proceed,
                carried: start.carried.clone(),
                scanned: Vec::new(),
            },
        };
        for trips in 0.. {
            // A body with a graph break would otherwise hand new constants to a new plan at every trip.
            let should_pause = saved.is_some()
                && trips == 1
                && progress.has_changing_constants(node, &start.carried);
            let next = match should_pause || trips == TRIPS_PER_STAGE {
                true => Err(tracer.graph_break()),
                false => self.advance(&mut progress),
            };
            match next {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) if tracer.has_graph_break() => {
                    tracer.recover();
                    return Err(node.graph_break_with(progress.into_state(node, &start.carried)));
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
                .tracer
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
    let (now, initial) = (node.tracer.value(*now), node.tracer.value(*initial).shape());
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
            .map(|position| self.number.tracer.concat(&column(position), 0))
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
                .map_or(now.clone(), |(value, axes)| value.mark_dynamic(axes).into())
        });
        let scanned = self
            .joined()
            .into_iter()
            .map(|column| column.mark_dynamic(vec![0]).into());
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
    node.tracer
        .zeros(dtype, &Vec::from_iter([Dim::ZERO].into_iter().chain(sizes)))
}
