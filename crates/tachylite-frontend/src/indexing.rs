//! Gathers and scatters at positions that are known to be in range. All of it is index arithmetic
//! over the IR's two primitives, which work along one axis.

use tachylite_ir::{DType, Dim, Op, Reduction, Result};

use crate::{Operand, Value};

impl<'a> Value<'a> {
    /// Replaces an axis by the axes of the indices. Negative ones count from the end.
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.tracer.add(Op::Gather { axis }, &[self, indices])
    }

    /// The sum or the maximum of weighted gathers, one for each tap along the first axis of the
    /// indices and the weights. An element with no weight counts as 0, even if it is not finite.
    pub fn gather_reduce(
        self,
        reduction: Reduction,
        axis: usize,
        indices: Self,
        weights: Self,
    ) -> Self {
        if self.dim(axis) == 0 {
            return self.gather(axis, indices.at(0, 0)).cast(weights.dtype());
        }
        (self.tracer).add(
            Op::GatherReduce { reduction, axis },
            &[self, indices, weights],
        )
    }

    /// Each element's position along an axis, shaped to broadcast against this tensor.
    pub fn positions(self, axis: usize) -> Self {
        (self.tracer.iota(DType::I64, self.dim(axis))).along(axis, self.rank())
    }

    /// These indices as `i64`s, with the negative ones counted from the end of an axis.
    pub fn wrap_negative(self, size: &Dim) -> Self {
        let indices = self.cast(DType::I64);
        indices.replace_if(indices.less(0), indices + size)
    }

    /// The row-major position of each point, given its coordinate along this tensor's first axes.
    pub fn ravel_index(self, coordinates: &[Self]) -> Self {
        let mut coordinates = coordinates.iter().copied().enumerate();
        let Some((_, outermost)) = coordinates.next() else {
            return self.tracer.number(DType::I64, 0.0);
        };
        coordinates.fold(outermost, |outer, (axis, inner)| {
            outer * self.dim(axis) + inner
        })
    }

    /// Replaces the first axes by the shape that their coordinates broadcast to.
    pub fn gather_points(self, coordinates: &[Self]) -> Self {
        (self.merge(0..coordinates.len())).gather(0, self.ravel_index(coordinates))
    }

    /// For each of these indices, its own coordinates, but with its value along `axis`.
    pub(crate) fn coordinates_along(self, axis: usize) -> Vec<Self> {
        let coordinate = |other| {
            if other == axis {
                self
            } else {
                self.positions(other)
            }
        };
        (0..self.rank()).map(coordinate).collect()
    }

    /// NumPy's `take_along_axis`, for `i64` indices that are in range. Any axes that they lack at
    /// the end are taken whole.
    pub fn take_along_axis(self, axis: usize, indices: Self) -> Self {
        self.gather_points(&indices.coordinates_along(axis))
    }

    /// Updates the rows that `indices` name, in order. Those beyond the last are skipped. A mean
    /// counts the row itself, and for integers is rounded down.
    pub fn scatter(self, indices: Self, updates: Self, combine: Option<Reduction>) -> Self {
        if combine == Some(Reduction::Mean) {
            return self.scatter_mean(indices, updates);
        }
        if self.dtype() == DType::Bool && combine.is_some() {
            let (data, updates) = (self.cast(DType::I32), updates.cast(DType::I32));
            return data.scatter(indices, updates, combine).cast(DType::Bool);
        }
        let updates = updates.broadcast_to(&[indices.shape(), self.dims(1..)].concat());
        let inputs = [self, indices.flatten(), updates.merge(0..indices.rank())];
        self.tracer.add(Op::Scatter { combine }, &inputs)
    }

    fn scatter_mean(self, indices: Self, updates: Self) -> Self {
        let is_float = self.dtype().is_float();
        let wide = if is_float {
            self.accumulator()
        } else {
            DType::I64
        };
        let add = |rows: Self, updates| rows.scatter(indices, updates, Some(Reduction::Sum));
        let sums = add(self.cast(wide), updates.cast(wide));
        let one = self.tracer.number(wide, 1.0);
        let counts = add(one.broadcast_to(&[self.dim(0)]), one).along(0, self.rank());
        let sums = if is_float {
            sums
        } else {
            sums - sums.modulo(counts)
        };
        (sums / counts).cast(self.dtype())
    }

    /// Updates points of the given shape, whose coordinates along the first axes broadcast to it.
    pub(crate) fn scatter_points(
        self,
        coordinates: &[Self],
        points: &[Dim],
        updates: Self,
        combine: Option<Reduction>,
    ) -> Self {
        let rows = self.merge(0..coordinates.len());
        let offsets = self.ravel_index(coordinates).broadcast_to(points);
        rows.scatter(offsets, updates, combine)
            .reshape(&self.shape())
    }

    /// Writes `update` at `places` along an axis, which broadcast to the axes up to it. This is how a
    /// KV cache with room to spare takes new rows. Places that are not on the axis are skipped.
    pub fn write_along(self, axis: usize, places: Self, update: Self) -> Self {
        let rank = axis + 1;
        let positions = |axis| (self.tracer.iota(DType::I64, self.dim(axis))).along(axis, rank);
        let offsets = self.ravel_index(&Vec::from_iter((0..axis).map(positions).chain([places])));
        let rows = self.merge(0..rank);
        let offsets = offsets.only_if(places.is_within(&self.dim(axis)), rows.dim(0));
        rows.scatter(offsets, update, None).reshape(&self.shape())
    }

    /// The upper or lower triangle of each matrix, up to a diagonal, and zeros elsewhere. The main
    /// diagonal is 0, and those above it are positive.
    pub fn triangle(self, is_upper: bool, diagonal: impl Operand<'a>) -> Result<Self> {
        let diagonals = self.positions(self.axis(-1)?) - self.positions(self.axis(-2)?);
        let kept = match is_upper {
            true => diagonals.greater_equal(diagonal),
            false => diagonals.less_equal(diagonal),
        };
        Ok(self.only_if(kept, 0))
    }

    /// Along a new axis of size `depth`, whether each position is the one that these `i64`s name.
    pub fn one_hot(self, axis: usize, depth: &Dim) -> Self {
        let classes = (self.tracer.iota(DType::I64, depth)).along(axis, self.rank() + 1);
        self.unsqueeze(axis).equal(classes)
    }

    /// The positions of the `count` largest or smallest elements of an axis, best first.
    pub fn top_k_indices(self, axis: usize, count: &Dim, largest: bool) -> Self {
        let numbers = if self.dtype() == DType::Bool {
            self.cast(DType::I32)
        } else {
            self
        };
        numbers.on_axis(axis, |rows| {
            rows.apply(Op::TopK {
                count: count.clone(),
                largest,
            })
        })
    }

    /// These integers as `i64`s. The run fails unless each lies on an axis of the given size.
    pub fn position_in(self, subject: &str, size: &Dim) -> Self {
        self.between(subject, 0, size - 1)
    }

    /// A length for each member of a batch, as `i64`s. The run fails if one is not from 0 to `most`.
    pub fn lengths(self, subject: &str, batch: &Dim, most: &Dim) -> Self {
        self.tracer.require_equal(&self.count(), batch, || {
            format!(
                "the lengths {self} do not fit a batch of {}",
                self.tracer.at_hints(batch)
            )
        });
        self.flatten().between(subject, 0, most)
    }

    /// Whether each position lies on an axis of the given size.
    pub fn is_within(self, size: &Dim) -> Self {
        self.greater_equal(0) & self.less(size)
    }

    /// The coordinates in `shape` of these row-major positions.
    pub fn unravel(self, shape: &[Dim]) -> Vec<Self> {
        let coordinate =
            |axis: usize| self / shape[axis + 1..].iter().product::<Dim>() % &shape[axis];
        (0..shape.len()).map(coordinate).collect()
    }

    /// How many of this vector of truth values hold, and a vector that starts with their positions.
    pub fn nonzero_padded(self) -> (Self, Self) {
        let count = self.cast(DType::I32).reduce_all(Reduction::Sum);
        (count, self.apply(Op::NonZero))
    }
}
