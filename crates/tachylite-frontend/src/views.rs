//! Rearranging, slicing, joining and padding.

use std::collections::BTreeSet;
use std::ops::Range;

use tachylite_ir::{Dim, Op, Padding, Result, Scalar, Shape, Slice, error};

use crate::{Tracer, Value};

/// An axis that may count from the end, as a position among `rank` axes.
pub fn normalize_axis(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis + rank as i64 } else { axis };
    require!(
        (0..rank as i64).contains(&position),
        "the axis {axis} is out of range for {rank} axes"
    );
    Ok(position as usize)
}

impl<'a> Tracer<'a> {
    pub fn concat(&'a self, parts: &[Value<'a>], axis: usize) -> Value<'a> {
        let Some((&first, others)) = parts.split_first() else {
            return self.fail(error!(InvalidModel, "there is nothing to join"));
        };
        for &other in others {
            let pairs = first.shape().into_iter().zip(other.shape()).enumerate();
            for (_, (left, right)) in pairs.filter(|(position, _)| *position != axis) {
                self.require_equal(&left, &right, || {
                    format!("cannot join {first} and {other} along axis {axis}")
                });
            }
        }
        match others {
            [] => first,
            _ => self.add(Op::Concat { axis }, parts),
        }
    }

    /// Joins values along a new axis.
    pub fn stack(&'a self, parts: &[Value<'a>], axis: usize) -> Value<'a> {
        let parts: Vec<_> = parts.iter().map(|part| part.unsqueeze(axis)).collect();
        self.concat(&parts, axis)
    }
}

impl<'a> Value<'a> {
    /// An axis of this tensor, which may be counted from the end.
    pub fn axis(self, axis: i64) -> Result<usize> {
        normalize_axis(axis, self.rank())
            .map_err(|_| error!(InvalidModel, "{self} has no axis {axis}"))
    }

    /// Distinct axes of this tensor, in the order given.
    pub fn axes(self, axes: &[i64]) -> Result<Vec<usize>> {
        let mut positions = Vec::new();
        for &axis in axes {
            let position = self.axis(axis)?;
            require!(
                !positions.contains(&position),
                "the axis {axis} is repeated"
            );
            positions.push(position);
        }
        Ok(positions)
    }

    /// A set of axes of this tensor, in which any may be named twice, as onnxruntime allows.
    pub fn axis_set(self, axes: &[i64]) -> Result<Vec<usize>> {
        let positions = axes.iter().map(|&axis| self.axis(axis));
        Ok(Vec::from_iter(positions.collect::<Result<BTreeSet<_>>>()?))
    }

    fn has_shape(self, shape: &[Dim]) -> bool {
        let resolved = shape.iter().map(|dim| self.tracer.resolve(dim));
        self.shape().into_iter().eq(resolved)
    }

    pub fn reshape(self, shape: &[Dim]) -> Self {
        if self.has_shape(shape) {
            return self;
        }
        self.tracer
            .require_equal(&self.count(), &shape.iter().product(), || {
                format!(
                    "cannot reshape {self} to {}",
                    self.tracer.shape_at_hints(shape)
                )
            });
        self.apply(Op::Reshape(Shape(shape.to_vec())))
    }

    /// Reshapes some neighbouring axes and leaves the rest.
    pub fn reshape_axes(self, axes: Range<usize>, sizes: &[Dim]) -> Self {
        self.reshape(&[&self.dims(..axes.start), sizes, &self.dims(axes.end..)].concat())
    }

    /// Makes one axis of some neighbouring ones.
    pub fn merge(self, axes: Range<usize>) -> Self {
        self.reshape_axes(axes.clone(), &[self.dims(axes).iter().product()])
    }

    /// Makes several axes of one.
    pub fn split_axis(self, axis: usize, sizes: &[Dim]) -> Self {
        self.reshape_axes(axis..axis + 1, sizes)
    }

    pub fn flatten(self) -> Self {
        self.merge(0..self.rank())
    }

    pub fn unsqueeze(self, axis: usize) -> Self {
        self.reshape_axes(axis..axis, &[Dim::ONE])
    }

    pub fn squeeze(self, axis: usize) -> Self {
        self.reshape_axes(axis..axis + 1, &[])
    }

    /// Adds axes of size 1 around this tensor's, so that its first is `axis` of `rank`.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        let mut shape = vec![Dim::ONE; axis];
        shape.extend(self.shape());
        shape.resize(rank.max(shape.len()), Dim::ONE);
        self.reshape(&shape)
    }

    pub fn transpose(self, permutation: &[usize]) -> Self {
        match permutation.iter().copied().eq(0..self.rank()) {
            true => self,
            false => self.apply(Op::Transpose(permutation.to_vec())),
        }
    }

    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.transpose(&order)
    }

    /// Swaps the last two axes.
    pub fn transposed(self) -> Self {
        self.move_axis(self.last_axis(), self.rank().saturating_sub(2))
    }

    /// Applies something that works along the last axis to another axis.
    pub fn on_axis(self, axis: usize, along_last: impl FnOnce(Self) -> Self) -> Self {
        let last = self.last_axis();
        along_last(self.move_axis(axis, last)).move_axis(last, axis)
    }

    /// Broadcasts to exactly this shape, adding leading axes as needed.
    pub fn broadcast_to(self, shape: &[Dim]) -> Self {
        let tracer = self.tracer;
        let aligned = self.along(shape.len().saturating_sub(self.rank()), shape.len());
        for (from, to) in aligned.shape().iter().zip(shape) {
            if *from != 1 && !tracer.equal(from, to) && !tracer.equal(from, 1) {
                let message = format!(
                    "cannot broadcast {self} to {}",
                    tracer.shape_at_hints(shape)
                );
                return tracer.fail(tracer.shape_error(&[from, to], message));
            }
        }
        match aligned.has_shape(shape) {
            true => aligned,
            false => aligned.apply(Op::Broadcast(Shape(shape.to_vec()))),
        }
    }

    /// The positions `start + i * step` of an axis, for `i` below `length`.
    pub fn strided(self, axis: usize, start: Dim, length: Dim, step: i64) -> Self {
        if start == 0 && step == 1 && self.tracer.resolve(&length) == self.dim(axis) {
            return self;
        }
        // An empty slice may start past the end, which only a length of the constant 0 allows.
        let is_empty = !self.tracer.less(0, &length) && self.tracer.equal(&length, 0);
        self.apply(Op::Slice(Slice {
            axis,
            start,
            length: if is_empty { Dim::ZERO } else { length },
            step,
        }))
    }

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

    /// Each element of an axis `count` times in a row.
    pub fn repeat_interleave(self, axis: usize, count: impl Into<Dim>) -> Self {
        let shape = [
            self.dims(..axis + 1),
            vec![count.into()],
            self.dims(axis + 1..),
        ]
        .concat();
        self.unsqueeze(axis + 1)
            .broadcast_to(&shape)
            .merge(axis..axis + 2)
    }

    /// An axis split in two, the first of the given size.
    pub fn split_into(self, axis: usize, parts: impl Into<Dim>) -> Self {
        let parts = parts.into();
        self.split_axis(axis, &[parts.clone(), self.dim(axis).div_floor(parts)])
    }

    /// An axis cut or filled with zeros at its end.
    pub fn resized(self, axis: usize, length: impl Into<Dim>) -> Self {
        self.pad_axis(axis, Dim::ZERO, length.into() - self.dim(axis), 0.0)
    }

    pub fn reverse(self, axis: usize) -> Self {
        self.strided(axis, self.dim(axis) - 1, self.dim(axis), -1)
    }

    /// Adds a constant at the ends of each axis, or cuts off where the amount is negative.
    pub fn pad(self, padding: &[Padding], value: Scalar) -> Self {
        let tracer = self.tracer;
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
}
