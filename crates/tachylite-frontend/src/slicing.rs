//! Slices: exact ones, and Python's, whose bounds are clamped.

use tachylite_ir::{Dim, Op, Result, Slice};

use crate::{Tracer, Value};

/// No axis is this long, so a bound beyond it needs no guard. Exporters write `i64::MAX` for "to
/// the end".
const BEYOND_ANY_AXIS: u64 = 1 << 48;

/// A quotient of dims may multiply a size by its divisor, which a longer step could make overflow.
const LONGEST_SYMBOLIC_STEP: u64 = 1 << 14;

impl<'a> Tracer<'a> {
    /// How many steps from `start` stay short of `end`; not positive if they lead away from it.
    pub fn steps_between(&'a self, start: &Dim, end: &Dim, step: i64) -> Dim {
        let distance = match step.unsigned_abs() < LONGEST_SYMBOLIC_STEP {
            true => start - end,
            false => self.pin(&(start - end)).into(),
        };
        -distance.div_floor(step)
    }

    /// A bound of a slice as a position from `lowest` to `highest`.
    fn clamp_bound(&'a self, bound: &Dim, size: &Dim, lowest: Dim, highest: Dim) -> Dim {
        let far = (bound.as_constant()).filter(|bound| bound.unsigned_abs() >= BEYOND_ANY_AXIS);
        if let Some(far) = far {
            return if far < 0 { lowest } else { highest };
        }
        let position = if self.less(bound, 0) {
            bound + size
        } else {
            bound.clone()
        };
        if self.less(&highest, &position) {
            highest
        } else if self.less(&position, &lowest) {
            lowest
        } else {
            position
        }
    }
}

impl Value<'_> {
    /// The positions `start + i * step` of an axis, for `i` below `length`.
    pub fn strided(self, axis: usize, start: Dim, length: Dim, step: i64) -> Self {
        if start == 0 && step == 1 && self.tracer.resolve(&length) == self.dim(axis) {
            return self;
        }
        // An empty slice may start past the end, which only a length of the constant 0 allows.
        let is_empty = !self.tracer.less_or(0, &length, true) && self.tracer.equal(&length, 0);
        self.apply(Op::Slice(Slice {
            axis,
            start,
            length: if is_empty { Dim::ZERO } else { length },
            step,
        }))
    }

    /// Consecutive positions of an axis, all of which must exist.
    pub fn slice(self, axis: usize, start: impl Into<Dim>, length: impl Into<Dim>) -> Self {
        self.strided(axis, start.into(), length.into(), 1)
    }

    /// One position of an axis, which the result lacks.
    pub fn at(self, axis: usize, position: impl Into<Dim>) -> Self {
        self.slice(axis, position, 1).squeeze(axis)
    }

    /// An axis cut into `COUNT` equal parts.
    pub fn chunks<const COUNT: usize>(self, axis: usize) -> [Self; COUNT] {
        let length = self.dim(axis).div_floor(COUNT);
        self.tracer
            .require_equal(&(&length * COUNT), &self.dim(axis), || {
                format!("axis {axis} of {self} is not a multiple of {COUNT}")
            });
        std::array::from_fn(|part| self.slice(axis, &length * part, &length))
    }

    /// An axis from its end to its start.
    pub fn reverse(self, axis: usize) -> Self {
        self.strided(axis, self.dim(axis) - 1, self.dim(axis), -1)
    }

    /// Python's `start:end:step` along an axis. A negative bound counts from the end.
    pub fn slice_clamped(self, axis: usize, start: &Dim, end: &Dim, step: i64) -> Result<Self> {
        require!(step != 0, "the step is 0");
        let (tracer, size) = (self.tracer, self.dim(axis));
        let highest = if step > 0 { size.clone() } else { &size - 1 };
        let start = tracer.clamp_bound(start, &size, Dim::ZERO, highest.clone());
        let end = tracer.clamp_bound(end, &size, Dim::from(step.signum().min(0)), highest);
        let length = tracer.steps_between(&start, &end, step);
        Ok(match tracer.less(0, &length) && tracer.less(0, &size) {
            true if length == 1 => self.slice(axis, start, 1),
            true => self.strided(axis, start, length, step),
            false => self.slice(axis, 0, 0),
        })
    }

    /// Consecutive pieces of an axis, which must add up to all of it.
    pub fn split(self, axis: usize, lengths: &[Dim]) -> Vec<Self> {
        (self.tracer).require_equal(&lengths.iter().sum(), &self.dim(axis), || {
            let lengths = self.tracer.shape_at_hints(lengths);
            format!("the lengths {lengths} do not add up to axis {axis} of {self}")
        });
        let mut start = Dim::ZERO;
        let piece = |length: &Dim| {
            let end = &start + length;
            self.slice(axis, std::mem::replace(&mut start, end), length)
        };
        lengths.iter().map(piece).collect()
    }
}
