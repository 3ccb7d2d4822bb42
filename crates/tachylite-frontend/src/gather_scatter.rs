//! Gathers and scatters at a user's indices: along an axis, by element, and by tuples of coordinates.
//!
//! Indices are `i32`s or `i64`s. A negative one counts from the end, and one that is still out of range
//! fails the run. A scatter's updates broadcast to the shape that the matching gather gives.

use tachylite_ir::{DType, Op, Reduction, Result};

use crate::Value;

impl Value<'_> {
    /// NumPy's `take`: replaces an axis by the axes of the indices.
    pub fn take(self, axis: usize, indices: Self) -> Self {
        self.gather(axis, indices.indices_into(&self.dim(axis)))
    }

    /// Updates the slices that [`Value::take`] would read.
    pub fn put(
        self,
        axis: usize,
        indices: Self,
        updates: Self,
        combine: Option<Reduction>,
    ) -> Self {
        let shape = [self.dims(..axis), indices.shape(), self.dims(axis + 1..)].concat();
        let updates = updates
            .broadcast_to(&shape)
            .merge(axis..axis + indices.rank());
        let indices = indices.indices_into(&self.dim(axis)).flatten();
        let rows = self.move_axis(axis, 0);
        (rows.scatter(indices, updates.move_axis(axis, 0), combine)).move_axis(0, axis)
    }

    /// PyTorch's `gather`: for each index, the element at the index's own coordinates, but with its
    /// value along `axis`.
    pub fn gather_elements(self, axis: usize, indices: Self) -> Result<Self> {
        let (indices, rows) = (self.element_indices(axis, indices)?, self.dims(..axis));
        let has_own_rows = axis == self.last_axis()
            && self.dtype() != DType::String
            && rows.iter().any(|size| *size != 1)
            && (rows.iter().zip(indices.shape()))
                .all(|(size, given)| self.tracer.equal(size, given));
        Ok(match has_own_rows {
            true => self.tracer.add(Op::GatherElements, &[self, indices]),
            false => self.take_along_axis(axis, self.coordinate(axis, indices)),
        })
    }

    /// Updates the elements that [`Value::gather_elements`] would read.
    pub fn scatter_elements(
        self,
        axis: usize,
        indices: Self,
        updates: Self,
        combine: Option<Reduction>,
    ) -> Result<Self> {
        let indices = self.coordinate(axis, self.element_indices(axis, indices)?);
        Ok(self.scatter_points(
            &indices.coordinates_along(axis),
            &indices.shape(),
            updates,
            combine,
        ))
    }

    /// Checked indices into an axis, as `i64`s for [`Value::ravel_index`]. A negative one on the first
    /// axis gives a negative position, which counts from the end as it should.
    fn coordinate(self, axis: usize, indices: Self) -> Self {
        match axis {
            0 => indices.cast(DType::I64),
            _ => indices.wrap_negative(&self.dim(axis)),
        }
    }

    /// The checked indices. They lose the last axes along which they are only repeated, as `expand_as`
    /// leaves them, so that whole rows move at once.
    fn element_indices(self, axis: usize, indices: Self) -> Result<Self> {
        let (tracer, size) = (self.tracer, self.require_limited_rank()?.dim(axis));
        require!(
            self.rank() == indices.rank(),
            "the ranks of {self} and {indices} differ"
        );
        for other in (0..self.rank()).filter(|&other| other != axis) {
            let message =
                || format!("the indices {indices} are longer than {self} on axis {other}");
            tracer.require_at_most(&indices.dim(other), &self.dim(other), message)?;
        }
        let source = indices.broadcast_source();
        let is_repeated = |&axis: &usize| {
            source.dim(axis) == 1 && tracer.equal(indices.dim(axis), self.dim(axis))
        };
        let repeated = (axis + 1..self.rank()).rev().take_while(is_repeated);
        let rank = self.rank() - repeated.count();
        let rows = source.reshape(&source.dims(..rank)).indices_into(&size);
        Ok(rows.broadcast_to(&indices.dims(..rank)))
    }

    /// The slices that tuples of coordinates name. The tuples lie along the last axis, and their first
    /// `batch` axes are this tensor's.
    pub fn gather_nd(self, tuples: Self, batch: usize) -> Result<Self> {
        let coordinates = self.tuple_coordinates(tuples, batch)?;
        let offsets = self
            .ravel_index(&coordinates)
            .broadcast_to(&tuples.dims(..tuples.last_axis()));
        Ok(self.merge(0..coordinates.len()).gather(0, offsets))
    }

    /// Updates the slices that [`Value::gather_nd`] would read, with no batch axes.
    pub fn scatter_nd(
        self,
        tuples: Self,
        updates: Self,
        combine: Option<Reduction>,
    ) -> Result<Self> {
        let coordinates = self.tuple_coordinates(tuples, 0)?;
        Ok(self.scatter_points(
            &coordinates,
            &tuples.dims(..tuples.last_axis()),
            updates,
            combine,
        ))
    }

    fn tuple_coordinates(self, tuples: Self, batch: usize) -> Result<Vec<Self>> {
        self.require_limited_rank()?;
        let (tracer, last) = (self.tracer, tuples.require_limited_rank()?.axis(-1)?);
        let length = tracer.pin(&tuples.dim(last)) as usize;
        require!(
            batch <= last && batch + length <= self.rank(),
            "the indices {tuples} do not fit {self}"
        );
        for axis in 0..batch {
            let message = || format!("the batch axes of the indices {tuples} and of {self} differ");
            tracer.require_equal(&tuples.dim(axis), &self.dim(axis), message);
        }
        let batches = (0..batch).map(|axis| tuples.positions(axis).squeeze(last));
        let given = (0..length).map(|entry| {
            let size = self.dim(batch + entry);
            self.coordinate(batch + entry, tuples.at(last, entry).indices_into(&size))
        });
        Ok(batches.chain(given).collect())
    }
}
