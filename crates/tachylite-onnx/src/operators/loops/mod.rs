//! Running the body of a `Loop` or `Scan`.
//!
//! If its values keep their shapes and its body has no graph break, a loop becomes one instruction, which
//! writes each trip's results into a row of a buffer. Where nobody knows how many rows there will be, that
//! instruction runs in bursts, a stage each, with twice the room every time. Any other loop is imported
//! [trip by trip](staged), over as many stages as it takes.

mod append_only;
mod staged;

use std::cell::Cell;

use tachylite_frontend::{Dependence, Iteration, Value};
use tachylite_ir::{DType, Dim, Result, ensure, error};

pub use self::append_only::Accumulator;
use super::sequence::forms;
use crate::import::{Item, Node};
use crate::model::Port;

/// A loop with a fixed limit of this many trips or fewer is unrolled.
const SHORT_LOOP: i64 = 8;

/// The trips that the first burst has room for.
const FIRST_BURST: i64 = 16;

/// What a trip gives, or a whole loop.
pub struct Trip<'a> {
    pub proceed: Value<'a>,
    pub carried: Vec<Item>,
    pub scanned: Vec<Value<'a>>,
    /// The sequence of the new parts of each [`Accumulator`].
    pub appended: Vec<Item>,
}

/// What `Loop` and `Scan` have in common.
pub struct Loop<'a, 'b> {
    pub node: Node<'a>,
    pub limit: Option<Value<'a>>,
    /// What the file says of each scanned output of the body.
    pub declared: &'a [Option<Port>],
    /// How many values each trip only appends to.
    pub accumulators: usize,
    /// Maps the trip number and the carried values.
    pub body: &'b dyn Fn(Value<'a>, Vec<Item>) -> Result<Trip<'a>>,
}

pub fn items(values: Vec<Value>) -> Vec<Item> {
    values.into_iter().map(Item::from).collect()
}

impl<'a> Trip<'a> {
    pub fn start(proceed: Value<'a>, carried: Vec<Item>) -> Self {
        Self {
            proceed,
            carried,
            scanned: Vec::new(),
            appended: Vec::new(),
        }
    }
}

impl<'a> Loop<'a, '_> {
    fn limit(&self) -> Value<'a> {
        let endless = || self.node.tracer.size(DType::I64, &i64::MAX.into());
        self.limit.unwrap_or_else(endless)
    }

    /// The end of the loop, unless it has to go trip by trip.
    pub fn as_instruction(&self, start: &Trip<'a>) -> Result<Option<Trip<'a>>> {
        let node = self.node;
        let fixed = self
            .limit
            .filter(|limit| limit.dependence() == Dependence::Constants);
        let is_short = fixed
            .map(Value::to_int)
            .transpose()?
            .is_some_and(|limit| (1..=SHORT_LOOP).contains(&limit));
        match node.saved().as_deref() {
            Some([Item::Sequence(state), Item::Sequence(columns)]) => {
                return (self.after_burst(node.tensors(state), &node.tensors(columns))).map(Some);
            }
            None if !is_short => {}
            _ => return Ok(None),
        }
        if self.declared.is_empty() && self.accumulators == 0 {
            return node.speculate(|| self.without_columns(start));
        }
        let (limit, may_end_early) = (self.limit().to_dim()?, Cell::new(false));
        let end = node.speculate(|| self.counted(start, limit, &may_end_early))?;
        if end.is_some() || !may_end_early.get() {
            return Ok(end);
        }
        if node.speculate(|| self.require_short(start))?.is_some() {
            return Ok(None);
        }
        let first = node.speculate(|| {
            let number = node.tracer.number(DType::I64, 0.0);
            self.burst(self.burst_state(number, start), &[])
        })?;
        first.map_or(Ok(None), |saved| Err(node.graph_break_with(saved)))
    }

    fn without_columns(&self, start: &Trip<'a>) -> Result<Trip<'a>> {
        let (node, initial) = (self.node, self.node.tensors(&start.carried));
        let last = (node.tracer).while_loop(
            self.limit(),
            start.proceed,
            &initial,
            |number, carried| {
                let trip = (self.body)(number, items(carried))?;
                Ok((trip.proceed, node.tensors(&trip.carried)))
            },
        )?;
        Ok(self.end(start.proceed, last, Vec::new()))
    }

    /// A loop that runs to its limit. It says if it fails because a condition may be false.
    fn counted(
        &self,
        start: &Trip<'a>,
        limit: Dim,
        may_end_early: &Cell<bool>,
    ) -> Result<Trip<'a>> {
        let (node, tracer) = (self.node, self.node.tracer);
        let initial = node.tensors(&start.carried);
        let read = |proceed: Value| (proceed.to_int()).inspect_err(|_| may_end_early.set(true));
        let length = match read(start.proceed)? == 0 || tracer.less(&limit, 0) {
            true => Dim::ZERO,
            false => limit,
        };
        let Iteration { state, results } = tracer.scan(&length, initial, |number, carried| {
            let trip = (self.body)(number, items(carried))?;
            ensure!(read(trip.proceed)? != 0, Unsupported, "the loop ends early");
            Ok(Iteration {
                state: node.tensors(&trip.carried),
                results: self.rows(&trip)?,
            })
        })?;
        Ok(self.end(start.proceed, state, results))
    }

    /// Whether there is another trip, its number, and the carried values.
    fn burst_state(&self, number: Value<'a>, before: &Trip<'a>) -> Vec<Value<'a>> {
        let proceed = before.proceed.reshape(&[]).cast(DType::Bool) & number.less(self.limit());
        [vec![proceed, number], self.node.tensors(&before.carried)].concat()
    }

    /// Makes as many trips again as have filled the columns, or fewer if the loop ends. Gives what the next
    /// stage needs.
    fn burst(&self, state: Vec<Value<'a>>, columns: &[Value<'a>]) -> Result<Vec<Item>> {
        let tracer = self.node.tracer;
        let room = (columns.first()).map_or(FIRST_BURST.into(), |column| column.dim(0));
        let Iteration { state, results } = tracer.scan_while(&room, state, |state| {
            let trip = (self.body)(state[1], items(state[2..].to_vec()))?;
            Ok(Iteration {
                state: self.burst_state(state[1] + 1, &trip),
                results: self.rows(&trip)?,
            })
        })?;
        let longer = results.into_iter().enumerate().map(|(position, rows)| {
            let column = columns
                .get(position)
                .map_or(rows, |&old| tracer.concat(&[old, rows], 0));
            column.mark_dynamic(vec![0])
        });
        Ok(Vec::from(
            [state, longer.collect()].map(|values| Item::Sequence(items(values).into())),
        ))
    }

    fn after_burst(&self, mut state: Vec<Value<'a>>, columns: &[Value<'a>]) -> Result<Trip<'a>> {
        if state[0].to_int()? != 0 {
            return Err(self.node.graph_break_with(self.burst(state, columns)?));
        }
        let trips = state[1].to_dim()?;
        let filled = columns.iter().map(|column| column.slice(0, 0, &trips));
        Ok(self.end(state[0], state.split_off(2), filled.collect()))
    }

    /// What a trip adds to each column: its scanned values, and then its new parts of each accumulator.
    fn rows(&self, trip: &Trip<'a>) -> Result<Vec<Value<'a>>> {
        let appended = trip.appended.chunks(1).map(|members| {
            (forms::stacked(self.node, members))
                .ok_or_else(|| error!(Unsupported, "a trip's new members differ in shape"))
        });
        trip.scanned
            .iter()
            .copied()
            .map(Ok)
            .chain(appended)
            .collect()
    }

    fn end(
        &self,
        proceed: Value<'a>,
        carried: Vec<Value<'a>>,
        mut columns: Vec<Value<'a>>,
    ) -> Trip<'a> {
        let appended = columns.split_off(self.declared.len()).into_iter();
        Trip {
            proceed,
            carried: items(carried),
            scanned: columns,
            appended: Vec::from_iter(appended.map(|column| Item::Stacked(column.merge(0..2).id))),
        }
    }
}
