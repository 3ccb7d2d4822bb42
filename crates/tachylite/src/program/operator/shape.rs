//! Operators that move elements to fixed places, or read sizes.

use std::ops::Range;

use tachylite_frontend::{PadMode, normalize_axis, require};
use tachylite_ir::{DType, Dim, Op, Result, Scalar, error};

use super::node::exactly;
use crate::Extent;

operators! {
    /// The same elements under another shape. One axis may be [`Extent::Unknown`], and takes
    /// whatever size is left.
    fn reshape(shape: &[Extent]) => |[x]| x.reshape_inferring(&shape)?;

    /// Adds an axis of size 1, which is `axis` of the result.
    fn unsqueeze(axis: usize) => |[x]| x.unsqueeze(normalize_axis(axis, x.rank() + 1)?);

    /// Removes an axis of size 1.
    fn squeeze(axis: usize) => |[x]| {
        require!(x.dim(x.axis(axis)?) == 1, "axis {axis} of {x} is not of size 1");
        x.squeeze(axis)
    };

    /// Reorders axes: axis `i` of the result is axis `permutation[i]` of the input.
    fn transpose(permutation: &[usize]) => |node| node.primitive(Op::Transpose(permutation));

    /// Adds leading axes and repeats those of size 1, to reach a shape.
    fn broadcast(shape: &[Extent]) => |[x]| x.broadcast_to(&known(shape)?);

    /// The whole input repeated so many times along each axis.
    fn tile(repeats: &[usize])
        => |[x]| x.tile(&Vec::from_iter(repeats.into_iter().map(Dim::from)))?;

    /// A range of positions along one axis, all of which must exist.
    fn slice(axis: usize, range: Range<usize>)
        => |[x]| x.slice(x.axis(axis)?, range.start, Dim::from(range.end) - range.start);

    /// An axis from its end to its start.
    fn reverse(axis: usize) => |[x]| x.reverse(x.axis(axis)?);

    /// Joins one or more inputs along an axis.
    fn concat(axis: usize) => |node| node.primitive(Op::Concat { axis });

    /// Joins one or more inputs of one shape along a new axis, which is `axis` of the result.
    fn stack(axis: usize) => |node| node.trace(|tracer, inputs| {
        let rank = inputs.first().map_or(0, |first| first.rank());
        Ok(tracer.stack(inputs, normalize_axis(axis, rank + 1)?))
    });

    /// Adds positions before and after each axis, filled with a value.
    fn pad(padding: &[(usize, usize)], value: f64)
        => |[x]| x.pad(&padding, Scalar::from_f64(x.dtype(), value));

    /// Adds positions before and after each axis, filled with the nearest element.
    fn pad_edge(padding: &[(usize, usize)]) => |[x]| x.pad_from_self(&padding, PadMode::Edge)?;

    /// Adds positions before and after each axis, which mirror it about its first and last element.
    fn pad_reflect(padding: &[(usize, usize)])
        => |[x]| x.pad_from_self(&padding, PadMode::Reflect)?;

    /// Adds positions before and after each axis, filled from its other end.
    fn pad_wrap(padding: &[(usize, usize)]) => |[x]| x.pad_from_self(&padding, PadMode::Wrap)?;

    /// Zeroes what lies above a diagonal of the last two axes. The main diagonal is 0, and those above
    /// it are positive.
    fn lower_triangle(diagonal: i64) => |[x]| x.triangle(false, diagonal)?;

    /// Zeroes what lies below a diagonal of the last two axes.
    fn upper_triangle(diagonal: i64) => |[x]| x.triangle(true, diagonal)?;

    /// The vector 0, 1, 2, ... of a fixed or named length. It takes no input.
    fn iota(dtype: DType, length: Extent) => |node| node.trace(|tracer, inputs| {
        let [] = exactly(inputs)?;
        Ok(tracer.iota(dtype, &known([length])?[0]))
    });

    /// The size of an axis, as an `i64` with no axes.
    fn axis_size(axis: usize) => |[x]| x.tracer.size(DType::I64, &x.dim(x.axis(axis)?));
}

fn known(shape: impl IntoIterator<Item = Option<Dim>>) -> Result<Vec<Dim>> {
    let shape: Option<_> = shape.into_iter().collect();
    shape.ok_or_else(|| error!(InvalidModel, "takes a shape with no unknown axis"))
}
