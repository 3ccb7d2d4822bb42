//! Reading and writing at computed positions. All of it is index arithmetic over a gather or
//! scatter along one axis.

use tachylite_ir::{DType, Dim, Op};

use super::Value;

impl<'a> Value<'a> {
    /// Replaces an axis by the axes of the indices. Negative ones count from the end.
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.tape.add(Op::Gather { axis }, &[self, indices])
    }

    /// Each element's position along an axis, shaped to broadcast against this tensor.
    pub fn positions(self, axis: usize) -> Self {
        (self.tape.iota(DType::I64, self.dim(axis))).along(axis, self.rank())
    }

    /// These indices as `i64`s, with the negative ones counted from the end of an axis.
    pub fn wrapped(self, size: &Dim) -> Self {
        let indices = self.cast(DType::I64);
        indices.replace_if(indices.less(0), indices + size)
    }

    /// The row-major position of each point, given its coordinate along this tensor's first axes.
    pub fn offsets(self, coordinates: &[Self]) -> Self {
        let mut coordinates = coordinates.iter().copied().enumerate();
        let Some((_, outermost)) = coordinates.next() else {
            return self.tape.number(DType::I64, 0.0);
        };
        coordinates.fold(outermost, |outer, (axis, inner)| {
            outer * self.dim(axis) + inner
        })
    }

    /// Replaces the first axes by the shape that their coordinates broadcast to.
    pub fn gather_points(self, coordinates: &[Self]) -> Self {
        (self.merge(0..coordinates.len())).gather(0, self.offsets(coordinates))
    }

    /// For each element of `indices`, its own coordinates, but with its value along `axis`.
    pub fn coordinates_along(self, axis: usize, indices: Self) -> Vec<Self> {
        let coordinate = |other| match other == axis {
            true => indices,
            false => indices.positions(other),
        };
        (0..self.rank()).map(coordinate).collect()
    }

    /// NumPy's `take_along_axis`, for `i64` indices that are in range.
    pub fn take_along(self, axis: usize, indices: Self) -> Self {
        self.gather_points(&self.coordinates_along(axis, indices))
    }
}
