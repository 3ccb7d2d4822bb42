//! While loops and scans whose values keep their shapes.
//!
//! A body is written on the same tracer as everything else, over placeholders for its parameters, and
//! then [outlined](outline) into a module.

use std::sync::Arc;

use tachylite_ir::{DType, Dim, Op, Result, Shape, ensure};

use crate::outline::{may_fail, outline};
use crate::{Dependence, Tracer, Value};

/// A scan of a fixed length is unrolled if it takes no more instructions than this.
const UNROLLED_INSTRUCTIONS: usize = 2048;

/// Several steps of a scan share a trip, and with it the cost of starting one: as many as fit in these
/// two bounds.
const TRIP_INSTRUCTIONS: usize = 1024;
const TRIP_STEPS: usize = 16;

/// What a step of a scan gives, or the whole scan.
pub struct Iteration<'a> {
    /// What the next step takes.
    pub state: Vec<Value<'a>>,
    /// What is stacked along a new first axis.
    pub results: Vec<Value<'a>>,
}

impl<'a> Value<'a> {
    /// The same elements, but not known while tracing.
    pub fn opaque(self) -> Self {
        let copy = self.apply(Op::Reshape(Shape(self.shape())));
        if self.tracer.check().is_ok() {
            self.tracer.dependences.borrow_mut()[copy.id.index()] = Dependence::Data;
            self.tracer.opaque.borrow_mut().insert(copy.id);
        }
        copy
    }

    /// As [`Value::opaque`], and the next stage will take any size along these axes.
    pub fn mark_dynamic(self, axes: Vec<usize>) -> Self {
        let copy = self.opaque();
        self.tracer.dynamic_axes.borrow_mut().insert(copy.id, axes);
        copy
    }

    /// This tensor with one row replaced, for the next stage. If an earlier stage made it, only that row is
    /// written, so nothing else may read the tensor or the result in this one.
    pub fn carried_with_row(self, position: Self, row: Self) -> Self {
        if !self.is_parameter() {
            return self.scatter(position, row, None);
        }
        self.with_row_in_place(position, row)
    }

    /// Writes one row of a value that a loop carries, which nothing else in the trip may read. Copying the
    /// other rows on each trip would take quadratic time.
    pub fn with_row_in_place(self, position: Self, row: Self) -> Self {
        let row = row.broadcast_to(&self.dims(1..)).unsqueeze(0);
        (self.tracer).add(Op::ScatterInPlace, &[self, position.flatten(), row])
    }

    /// The values of `then` if this condition holds, and else those of `otherwise`.
    pub fn select_each(self, then: &[Self], otherwise: &[Self]) -> Vec<Self> {
        let pairs = then.iter().zip(otherwise);
        Vec::from_iter(pairs.map(|(then, &otherwise)| then.only_if(self, otherwise)))
    }

    /// The sizes that the next stage may rely on, if it may rely on the rank.
    pub fn guarded_sizes(self) -> Option<Vec<Option<Dim>>> {
        if self.tracer.env.borrow().module().is_unranked(self.id) {
            return None;
        }
        let dynamic = self
            .tracer
            .dynamic_axes
            .borrow()
            .get(&self.id)
            .cloned()
            .unwrap_or_default();
        let sizes = self.shape().into_iter().enumerate();
        let guarded = sizes.map(|(axis, size)| (!dynamic.contains(&axis)).then_some(size));
        Some(guarded.collect())
    }
}

fn placeholders<'a>(values: &[Value<'a>]) -> Vec<Value<'a>> {
    values.iter().map(|value| value.opaque()).collect()
}

impl<'a> Tracer<'a> {
    fn instruction_count(&self) -> usize {
        self.env.borrow().module().len()
    }

    /// Whether any operator from this position on meets a condition.
    fn any_from(&self, start: usize, condition: fn(&Op) -> bool) -> bool {
        let env = self.env.borrow();
        let mut added = env
            .module()
            .iter()
            .rev()
            .take(self.instruction_count() - start);
        added.any(|(_, instruction)| condition(&instruction.op))
    }

    /// Whether sizes alone show that a loop makes a first trip.
    fn is_entered(&'a self, limit: Value<'a>, condition: Value<'a>) -> Result<bool> {
        let is_known = |value: Value| value.dependence() <= Dependence::Sizes;
        Ok(is_known(limit)
            && is_known(condition)
            && condition.to_int()? != 0
            && self.less(0, limit.to_dim()?))
    }

    fn check_invariant(&'a self, before: &[Value<'a>], after: &[Value<'a>]) -> Result<()> {
        self.check()?;
        require!(
            before.len() == after.len(),
            "the body carries {} values, not {}",
            after.len(),
            before.len()
        );
        for (before, after) in before.iter().zip(after) {
            let mut sizes = before.shape().into_iter().zip(after.shape());
            ensure!(
                (before.dtype(), before.rank()) == (after.dtype(), after.rank())
                    && sizes.all(|(before, after)| self.equal(before, after)),
                Unsupported,
                "a trip turns {before} into {after}"
            );
        }
        Ok(())
    }

    /// The carried values after `body` has run at most `limit` times. It maps the trip number and
    /// those values to whether to go on and their successors.
    pub fn while_loop(
        &'a self,
        limit: Value<'a>,
        condition: Value<'a>,
        initial: &[Value<'a>],
        body: impl FnOnce(Value<'a>, Vec<Value<'a>>) -> Result<(Value<'a>, Vec<Value<'a>>)>,
    ) -> Result<Vec<Value<'a>>> {
        let start = self.instruction_count();
        let (trip, carried) = (limit.opaque(), placeholders(initial));
        self.check()?;
        let (proceed, next) = body(trip, carried.clone())?;
        self.check_invariant(&carried, &next)?;
        let may_not_run = self.any_from(start, may_fail) && !self.is_entered(limit, condition)?;

        let ids = |first: Value, rest: &[Value]| {
            Vec::from_iter(
                [first.id]
                    .into_iter()
                    .chain(rest.iter().map(|value| value.id)),
            )
        };
        let (body, captured) = outline(
            self.env.borrow().module(),
            &ids(trip, &carried),
            &ids(proceed, &next),
            |id| self.value(id).dependence() <= Dependence::Sizes,
            may_not_run,
        )?;
        let captured = captured.into_iter().map(|id| self.value(id)).collect();
        let inputs = [vec![limit, condition], initial.to_vec(), captured].concat();
        let last = self.add(
            Op::Loop {
                body: Arc::new(body),
            },
            &inputs,
        );
        Ok((0..initial.len())
            .map(|index| last.apply(Op::GetTupleElem { index }))
            .collect())
    }

    /// Takes `length` steps, each a function of its number and the state. If steps are pure a few
    /// more may be taken, whose results are dropped. If a step may fail, those repeat one that counts.
    pub fn scan(
        &'a self,
        length: &Dim,
        initial: Vec<Value<'a>>,
        step: impl Fn(Value<'a>, Vec<Value<'a>>) -> Result<Iteration<'a>>,
    ) -> Result<Iteration<'a>> {
        let start = self.instruction_count();
        let (number, state) = (
            self.number(DType::I64, 0.0).opaque(),
            placeholders(&initial),
        );
        self.check()?;
        let sample = step(number, state)?;
        self.check_invariant(&initial, &sample.state)?;
        let cost = self.instruction_count() - start;
        let may_fail = self.any_from(start, may_fail);
        let is_impure = self.any_from(start, |op| !op.is_pure());

        let fixed = self
            .resolve(length)
            .as_constant()
            .map(|length| length as usize);
        if let Some(length) =
            fixed.filter(|length| (1..=(UNROLLED_INSTRUCTIONS / cost).max(1)).contains(length))
        {
            return self.unroll(length, initial, |offset, state| {
                step(self.size(DType::I64, &offset.into()), state)
            });
        }
        let steps = match is_impure {
            true => 1,
            false => (TRIP_INSTRUCTIONS / cost).clamp(1, TRIP_STEPS),
        };
        let trips = length.div_ceil(steps);
        let buffers = sample.results.iter().map(|result| {
            self.zeros(
                result.dtype(),
                &[vec![trips.clone(), steps.into()], result.shape()].concat(),
            )
        });
        let mut state = [initial.clone(), buffers.collect()].concat();
        if trips != 0 {
            let always = self.number(DType::Bool, 1.0);
            state = self.while_loop(
                self.size(DType::I64, &trips),
                always,
                &state,
                |trip, mut state| {
                    let buffers = state.split_off(initial.len());
                    let first = trip * steps as i64;
                    let mut iteration = self.unroll(steps, state.clone(), |offset, before| {
                        let number = first + offset as i64;
                        if offset == 0 || length.is_multiple_of(steps) {
                            return step(number, before);
                        }
                        let counts = number.less(length);
                        let iteration = match may_fail {
                            true => step(
                                number.only_if(counts, first),
                                counts.select_each(&before, &state),
                            )?,
                            false => step(number, before.clone())?,
                        };
                        let state = counts.select_each(&iteration.state, &before);
                        Ok(Iteration { state, ..iteration })
                    })?;
                    for (buffer, results) in buffers.into_iter().zip(iteration.results) {
                        iteration
                            .state
                            .push(buffer.with_row_in_place(trip, results));
                    }
                    Ok((always, iteration.state))
                },
            )?;
        }
        let buffers = state.split_off(initial.len()).into_iter();
        let results = buffers
            .map(|buffer| buffer.merge(0..2).slice(0, 0, length))
            .collect();
        Ok(Iteration { state, results })
    }

    /// Takes at most `capacity` steps, for as long as the first value of the state is true. The results
    /// have that many rows, and those of the steps that were not taken are zeros.
    pub fn scan_while(
        &'a self,
        capacity: &Dim,
        initial: Vec<Value<'a>>,
        step: impl Fn(Vec<Value<'a>>) -> Result<Iteration<'a>>,
    ) -> Result<Iteration<'a>> {
        let sample = step(placeholders(&initial))?;
        self.check_invariant(&initial, &sample.state)?;
        let buffers = sample.results.iter().map(|result| {
            self.zeros(
                result.dtype(),
                &[vec![capacity.clone()], result.shape()].concat(),
            )
        });
        let (limit, state) = (
            self.size(DType::I64, capacity),
            [initial.clone(), buffers.collect()].concat(),
        );
        let mut state = self.while_loop(limit, state[0], &state, |trip, mut state| {
            let buffers = state.split_off(initial.len());
            let Iteration { mut state, results } = step(state)?;
            for (buffer, result) in buffers.into_iter().zip(results) {
                state.push(buffer.with_row_in_place(trip, result));
            }
            Ok((state[0], state))
        })?;
        let results = state.split_off(initial.len());
        Ok(Iteration { state, results })
    }

    fn unroll(
        &'a self,
        count: usize,
        mut state: Vec<Value<'a>>,
        step: impl Fn(usize, Vec<Value<'a>>) -> Result<Iteration<'a>>,
    ) -> Result<Iteration<'a>> {
        let mut columns: Vec<Vec<_>> = Vec::new();
        for number in 0..count {
            let iteration = step(number, state)?;
            state = iteration.state;
            columns.resize(iteration.results.len(), Vec::new());
            for (column, result) in columns.iter_mut().zip(iteration.results) {
                column.push(result);
            }
        }
        let results = columns.iter().map(|column| self.stack(column, 0)).collect();
        Ok(Iteration { state, results })
    }
}
