//! Padding with a constant, or with a tensor's own elements.

use tachylite_ir::{DType, Dim, Op, Padding, Result, Scalar, bail, error};

use crate::Value;

/// Which of a tensor's elements pad it, named as in `numpy.pad`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PadMode {
    /// The nearest.
    Edge,
    /// The mirror image, without the first or last element again.
    Reflect,
    /// Those at the other end.
    Wrap,
}

impl Value<'_> {
    /// Adds a constant at the ends of each axis, or cuts off where the amount is negative.
    pub fn pad(self, padding: &[Padding], value: Scalar) -> Self {
        let tracer = self.tracer;
        if padding.len() != self.rank() {
            let (count, dtype) = (padding.len(), value.dtype());
            return tracer.fail(error!(
                InvalidModel,
                "cannot pad {self} along {count} axes with {dtype}"
            ));
        }
        let kept = |amount: &Dim| match tracer.less(amount, 0) {
            true => Dim::ZERO,
            false => amount.clone(),
        };
        let added = padding.iter().map(|ends| Padding {
            before: kept(&ends.before),
            after: kept(&ends.after),
        });
        let added: Vec<_> = added.collect();
        let mut result = self;
        if added.iter().any(|ends| *ends != Padding::NONE) {
            let padding = added.clone();
            result = self.apply(Op::Pad { padding, value });
        }
        for (axis, (ends, added)) in padding.iter().zip(&added).enumerate() {
            let length = self.dim(axis) + &ends.before + &ends.after;
            result = result.slice(axis, &added.before - &ends.before, length);
        }
        result
    }

    /// As [`Value::pad`], for one axis.
    pub fn pad_axis(self, axis: usize, before: Dim, after: Dim, value: f64) -> Self {
        let mut padding = vec![Padding::NONE; self.rank().max(axis + 1)];
        padding[axis] = Padding { before, after };
        self.pad(&padding, Scalar::from_f64(self.dtype(), value))
    }

    /// An axis cut or filled with zeros at its end.
    pub fn resized(self, axis: usize, length: impl Into<Dim>) -> Self {
        self.pad_axis(axis, Dim::ZERO, length.into() - self.dim(axis), 0.0)
    }

    /// As [`Value::pad`], with elements of the tensor itself.
    pub fn pad_from_self(mut self, padding: &[Padding], mode: PadMode) -> Result<Self> {
        self.require_limited_rank()?;
        require!(
            padding.len() == self.rank(),
            "cannot pad {self} along {} axes",
            padding.len()
        );
        for (axis, ends) in padding.iter().enumerate() {
            if *ends != Padding::NONE {
                self = self.pad_axis_from_self(axis, ends, mode)?;
            }
        }
        Ok(self)
    }

    fn pad_axis_from_self(self, axis: usize, ends: &Padding, mode: PadMode) -> Result<Self> {
        const COMPLAINT: &str = "has nothing to pad with";
        let tracer = self.tracer;
        // What is cut off is gone before anything is mirrored or wrapped.
        let [first, last] =
            [&ends.before, &ends.after].map(|amount| match tracer.less(amount, 0) {
                true => amount.clone(),
                false => Dim::ZERO,
            });
        let (before, after) = (&ends.before - &first, &ends.after - &last);
        let x = self.pad_axis(axis, first, last, 0.0);
        let (size, last) = (x.dim(axis), x.dim(axis) - 1);
        let others: Dim = x.keepdims_shape(&[axis]).iter().product();
        if tracer.equal(&size, 0)
            && tracer.less(0, &before + &after)
            && tracer.less_or(0, others, true)
        {
            bail!(InvalidInput, "axis {axis} of {x} {COMPLAINT}");
        }
        let positions = tracer.iota(DType::I32, &size + &before + after) - before;
        let sources = match mode {
            PadMode::Edge => positions.clamp(0, last),
            PadMode::Wrap => positions.modulo(&size),
            PadMode::Reflect => -(positions.abs() % (&last * 2) - &last).abs() + &last,
        };
        Ok(x.gather(axis, sources.unless_axis_is_empty(&size, COMPLAINT)))
    }
}
