//! Reshaping, transposing, broadcasting and joining.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;

use tachylite_ir::{Dim, Op, Result, Shape, error};

use crate::{Tracer, Value};

/// An axis that may count from the end, as a position among `rank` axes.
pub fn normalize_axis(axis: impl TryInto<i64> + Display + Copy, rank: usize) -> Result<usize> {
    let signed = axis.try_into().unwrap_or(i64::MAX);
    let position = if signed < 0 {
        signed + rank as i64
    } else {
        signed
    };
    require!(
        (0..rank as i64).contains(&position),
        "the axis {axis} is out of range for {rank} axes"
    );
    Ok(position as usize)
}

impl<'a> Tracer<'a> {
    /// Joins values along an axis.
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
    pub fn axis(self, axis: impl TryInto<i64> + Display + Copy) -> Result<usize> {
        normalize_axis(axis, self.rank())
            .map_err(|_| error!(InvalidModel, "{self} has no axis {axis}"))
    }

    /// Distinct axes of this tensor, in the order given.
    pub fn axes(self, axes: &[impl TryInto<i64> + Display + Copy]) -> Result<Vec<usize>> {
        self.require_limited_rank()?;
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

    /// A set of axes of this tensor, in which any may be named twice.
    pub fn axis_set(self, axes: &[i64]) -> Result<Vec<usize>> {
        let positions = axes.iter().map(|&axis| self.axis(axis));
        Ok(Vec::from_iter(positions.collect::<Result<BTreeSet<_>>>()?))
    }

    fn has_shape(self, shape: &[Dim]) -> bool {
        let resolved = shape.iter().map(|dim| self.tracer.resolve(dim));
        self.shape().into_iter().eq(resolved)
    }

    /// The same elements, in row-major order, under another shape.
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

    /// As [`Value::reshape`], but one size may be left out, and takes whatever the others leave.
    pub fn reshape_inferring(self, shape: &[Option<Dim>]) -> Result<Self> {
        let unknown = shape.iter().filter(|size| size.is_none()).count();
        require!(unknown <= 1, "only one axis may be unknown");
        let known = self.tracer.resolve(&shape.iter().flatten().product());
        let rest = self.count().div_floor(&known);
        if unknown == 1 && (known == 0 || !self.tracer.equal(self.count(), &rest * &known)) {
            let part = self.tracer.at_hints(&known);
            let message = format!("{self} does not divide into parts of {part}");
            return Err(self.tracer.shape_error(&[&self.count(), &known], message));
        }
        let sizes = shape
            .iter()
            .map(|size| size.as_ref().unwrap_or(&rest).clone());
        Ok(self.reshape(&Vec::from_iter(sizes)))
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

    /// All the elements as a vector.
    pub fn flatten(self) -> Self {
        self.merge(0..self.rank())
    }

    /// Adds an axis of size 1.
    pub fn unsqueeze(self, axis: usize) -> Self {
        self.reshape_axes(axis..axis, &[Dim::ONE])
    }

    /// Removes an axis of size 1.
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

    /// Reorders axes: axis `i` of the result is axis `permutation[i]` of this tensor.
    pub fn transpose(self, permutation: &[usize]) -> Self {
        match permutation.iter().copied().eq(0..self.rank()) {
            true => self,
            false => self.apply(Op::Transpose(permutation.to_vec())),
        }
    }

    /// Moves one axis, and keeps the order of the others.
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

    /// An axis of channels as `[groups, channels of a group]`.
    pub fn in_groups(self, axis: usize, groups: usize) -> Self {
        self.tracer.require_multiple(&self.dim(axis), groups, || {
            format!("{groups} groups do not divide axis {axis} of {self}")
        });
        self.split_into(axis, groups)
    }

    /// The whole tensor repeated so many times along each axis.
    pub fn tile(mut self, repeats: &[Dim]) -> Result<Self> {
        self.require_limited_rank()?;
        require!(
            repeats.len() == self.rank(),
            "{} repeats do not fit {self}",
            repeats.len()
        );
        for (axis, count) in repeats.iter().enumerate().filter(|(_, count)| **count != 1) {
            let shape = [self.dims(..axis), vec![count.clone()], self.dims(axis..)].concat();
            self = self
                .unsqueeze(axis)
                .broadcast_to(&shape)
                .merge(axis..axis + 2);
        }
        Ok(self)
    }

    /// This vector, with one element for each channel, spread over `x [batch, channels, ..]`.
    pub fn per_channel(self, x: Self) -> Self {
        let aligned = self.cast(x.dtype()).along(x.last_axis().min(1), x.rank());
        aligned.broadcast_to(&x.shape())
    }
}
