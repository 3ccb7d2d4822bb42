//! Operators that read or write elements at places that are data.

use tachylite_ir::{DType, Dim, Op};

use super::Combine;

operators! {
    /// `(data, indices)`: replaces an axis of the data by the axes of the indices. A negative index
    /// counts from the end, and one still out of range fails the run.
    fn gather(axis: usize) => |[data, indices]| data.take(data.axis(axis)?, indices);

    /// `(data, indices)`, of one rank: for each index, the element at the index's own coordinates, but
    /// with its value along `axis`. This is PyTorch's `gather`. Indices count and fail as for
    /// [`Self::gather`].
    fn gather_elements(axis: usize)
        => |[data, indices]| data.gather_elements(data.axis(axis)?, indices)?;

    /// `(data, indices [points.., K])`: what lies at each tuple of `K` coordinates, as
    /// `[points.., other axes of the data..]`. The first `batch_axes` axes are shared by both inputs, and
    /// the coordinates are those of the axes after them. Indices count and fail as for [`Self::gather`].
    fn gather_nd(batch_axes: usize) => |[data, indices]| data.gather_nd(indices, batch_axes)?;

    /// `(data, indices, updates)`: the data with updates where [`Self::gather`] would read. The updates
    /// broadcast to the shape that it would give, and indices count and fail as they do there.
    fn scatter(axis: usize, combine: Combine) => |[data, indices, updates]| {
        data.put(data.axis(axis)?, indices, updates.require_dtype_of(data)?, combine)
    };

    /// As [`Self::scatter`], where [`Self::gather_elements`] would read.
    fn scatter_elements(axis: usize, combine: Combine) => |[data, indices, updates]| {
        data.scatter_elements(data.axis(axis)?, indices, updates.require_dtype_of(data)?, combine)?
    };

    /// As [`Self::scatter`], where [`Self::gather_nd`] would read with no batch axes.
    fn scatter_nd(combine: Combine) => |[data, indices, updates]| {
        data.scatter_nd(indices, updates.require_dtype_of(data)?, combine)?
    };

    /// Adds a last axis of `depth` elements, which are 1 at each index and else 0. Indices count and fail
    /// as for [`Self::gather`].
    fn one_hot(depth: usize, dtype: DType) => |[indices]| {
        let depth = Dim::from(depth);
        let classes = indices.indices_into(&depth).wrap_negative(&depth);
        classes.one_hot(indices.rank(), &depth).cast(dtype)
    };

    /// `(data [N, rest..], keep bool[N])`: the rows that are kept, whose number depends on the data.
    fn compress() => |node| {
        let length = node.data_dependent_size();
        node.primitive(Op::Compress { length })
    };

    /// `(boxes f32[B, N, 4], scores f32[B, C, N], limit i64[], overlap threshold f32[], score
    /// threshold f32[])`: the image, class and number of each box that is kept, as `i64[?, 3]`.
    ///
    /// A box is two opposite corners. For each image and class, those that score above the
    /// threshold are tried best first, until `limit` are kept. One is passed over if its
    /// intersection over union with a kept box is above the threshold.
    fn non_max_suppression() => |node| {
        let length = node.data_dependent_size();
        node.trace(|tracer, inputs| {
            // The primitive pads its result with −1s, whose rows are dropped.
            let chosen = tracer.add(Op::NonMaxSuppression, inputs);
            let columns = [chosen.positions(0), chosen.positions(1), chosen]
                .map(|column| column.broadcast_to(&chosen.shape()).flatten());
            let (rows, is_used) = (tracer.stack(&columns, 1), columns[2].greater_equal(0));
            Ok(tracer.add(Op::Compress { length }, &[rows, is_used]))
        })
    };
}
