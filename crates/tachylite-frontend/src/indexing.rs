//! Reading and writing at computed positions. All of it is index arithmetic over a gather or
//! scatter along one axis.

use tachylite_ir::{DType, Dim, Op, Reduction, Window};

use crate::Value;

impl<'a> Value<'a> {
    /// Replaces an axis by the axes of the indices. Negative ones count from the end.
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.tracer.add(Op::Gather { axis }, &[self, indices])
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
    pub fn coordinates_along(self, axis: usize) -> Vec<Self> {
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

    /// Updates the rows that `indices` name, in order. Those beyond the last are skipped.
    pub fn scatter(self, indices: Self, updates: Self, combine: Option<Reduction>) -> Self {
        if self.dtype() == DType::Bool && combine.is_some() {
            let (data, updates) = (self.cast(DType::I32), updates.cast(DType::I32));
            return data.scatter(indices, updates, combine).cast(DType::Bool);
        }
        let updates = updates.broadcast_to(&[indices.shape(), self.dims(1..)].concat());
        let inputs = [self, indices.flatten(), updates.merge(0..indices.rank())];
        self.tracer.add(Op::Scatter { combine }, &inputs)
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
        let (flags, length) = (self.cast(DType::I32), self.count());
        let places = (flags.cumulative(0, Reduction::Sum) - 1).only_if(self, &length);
        let positions =
            self.tracer
                .zeros(DType::I64, &[length])
                .scatter(places, self.positions(0), None);
        (flags.reduce_all(Reduction::Sum), positions)
    }
}

impl<'a> crate::Tracer<'a> {
    /// The position that each tap reads, as `[windows, taps]`. It may lie in the padding.
    pub fn taps(&'a self, window: &Window, size: &Dim) -> Value<'a> {
        let starts = self.iota(DType::I64, window.output_size(size)) * window.stride as i64;
        starts.unsqueeze(1) + self.iota(DType::I64, window.size) * window.dilation as i64
            - &window.padding.before
    }
}
