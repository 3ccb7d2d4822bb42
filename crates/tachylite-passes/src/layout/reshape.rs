//! Sinking transposes through reshapes, and through the norms that follow them.
//!
//! A reshape splits axes into sub-axes and merges those again. Sorting the sub-axes into the order
//! that they have in memory shows which transposes the reshape really needs.

use tachylite_ir::ScalarOp::{Add, Mul, Rsqrt, Sub};
use tachylite_ir::{Dim, Norm, Op, Reduction, Result, ValueId, inverse_permutation, permuted};

use super::permutation_of;
use crate::rewrite::{Rewriter, Rewritten, need};

/// From this length on, a strided row is slower than a few more passes in the order of memory.
const LONG_ROW: i64 = 256;

/// Up to this length, an axis holds too few vectors to be a good inner loop.
const SHORT_AXIS: i64 = 64;

/// A factor of one axis before the reshape and of one after it.
struct SubAxis {
    size: Dim,
    /// The axis that it belongs to after the reshape.
    axis: usize,
    /// Its position among the sub-axes in the order of memory.
    position: usize,
    /// Whether it comes from a broadcast, and so has no place in memory.
    is_broadcast: bool,
}

/// `reshape(transpose(x))` or `reshape(broadcast(transpose(x)))`, taken apart.
struct SubAxes {
    /// The input of the reshape, and the permutation in it.
    input: ValueId,
    permutation: Vec<usize>,
    /// In the order that the reshape gives them.
    parts: Vec<SubAxis>,
}

impl SubAxes {
    /// The sub-axes that `input` has under another shape, if neither shape cuts the other unevenly.
    fn find(rewriter: &Rewriter<'_>, input: ValueId, shape: &[Dim]) -> Option<Self> {
        let transposed = match rewriter.op(input) {
            Op::Broadcast(_) => rewriter.input(input),
            _ => input,
        };
        let permutation = permutation_of(rewriter, transposed)?;
        let sizes = |shape: &[Dim]| -> Vec<(usize, Dim)> {
            let axes = shape.iter().cloned().enumerate().rev();
            axes.filter(|(_, size)| *size != 1).collect()
        };
        let (mut before, mut after) = (sizes(&rewriter.ty(input).shape), sizes(shape));
        let mut sub_axes = Vec::new();
        while let (Some((source, old)), Some((axis, new))) = (before.pop(), after.pop()) {
            let size = match old.div_exact(&new) {
                Some(_) => new.clone(),
                None => old.clone(),
            };
            for (axes, axis, whole) in [(&mut before, source, old), (&mut after, axis, new)] {
                let rest = whole.div_exact(&size).filter(|rest| *rest != 0)?;
                axes.extend((rest != 1).then_some((axis, rest)));
            }
            sub_axes.push(SubAxis {
                size,
                axis,
                position: permutation[source],
                is_broadcast: rewriter.ty(transposed).shape[source] == 1,
            });
        }
        let mut order: Vec<_> = (0..sub_axes.len()).collect();
        order.sort_by_key(|&sub_axis| sub_axes[sub_axis].position);
        for (position, sub_axis) in order.into_iter().enumerate() {
            sub_axes[sub_axis].position = position;
        }
        Some(Self {
            input,
            permutation,
            parts: sub_axes,
        })
    }

    /// The value with one axis for each sub-axis, in the order of memory.
    fn in_memory(&self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let untransposed =
            rewriter.transpose(self.input, &inverse_permutation(&self.permutation))?;
        let mut shape = vec![Dim::ONE; self.parts.len()];
        for sub_axis in &self.parts {
            shape[sub_axis.position] = sub_axis.size.clone();
        }
        rewriter.reshape(untransposed, &shape)
    }

    fn of_axis(&self, axis: usize) -> impl Iterator<Item = &SubAxis> {
        self.parts
            .iter()
            .filter(move |sub_axis| sub_axis.axis == axis)
    }

    /// The axes after the reshape, sorted by their innermost sub-axes. An axis with no place in
    /// memory stays behind its neighbour.
    fn order(&self, rank: usize) -> Vec<usize> {
        let mut keys: Vec<Option<usize>> = Vec::new();
        for axis in 0..rank {
            let stored = self.of_axis(axis).filter(|sub_axis| !sub_axis.is_broadcast);
            let innermost = stored.map(|sub_axis| sub_axis.position).max();
            keys.push(innermost.or(keys.last().copied().flatten()));
        }
        let mut order: Vec<_> = (0..rank).collect();
        order.sort_by_key(|&axis| keys[axis]);
        order
    }

    /// The positions of the sub-axes of these axes.
    fn positions(&self, axes: &[usize]) -> Vec<usize> {
        let sub_axes = axes.iter().flat_map(|&axis| self.of_axis(axis));
        sub_axes.map(|sub_axis| sub_axis.position).collect()
    }

    /// The axis after the reshape that runs along memory.
    fn innermost_axis(&self) -> Option<usize> {
        let stored = self.parts.iter().filter(|sub_axis| !sub_axis.is_broadcast);
        Some(stored.max_by_key(|sub_axis| sub_axis.position)?.axis)
    }
}

/// Moves a transpose from before a reshape to after it, where that leaves none before, or at least
/// leaves the axis that runs along memory last.
pub(super) fn sink_through_reshape(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::Reshape(shape) = rewriter.op(value).clone());
    need!(let Some(sub_axes) = SubAxes::find(rewriter, rewriter.input(value), &shape));
    let order = sub_axes.order(shape.len());
    let positions = sub_axes.positions(&order);
    let last_axis = sub_axes.parts.last().map(|sub_axis| sub_axis.axis);
    need!(!order.is_sorted() && (positions.is_sorted() || sub_axes.innermost_axis() != last_axis));
    let in_memory = sub_axes.in_memory(rewriter)?;
    let regrouped = rewriter.transpose(in_memory, &positions)?;
    let merged = rewriter.reshape(regrouped, &permuted(&shape, &order))?;
    rewriter
        .transpose(merged, &inverse_permutation(&order))
        .map(Some)
}

/// A group or instance norm of a channels-last value has rows that cut across memory. Its moments
/// are taken in the order of memory instead, and applied as a scale and a shift.
pub(super) fn normalize_in_memory_order(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Normalize { norm, epsilon } = rewriter.op(value));
    let (input, ty) = (rewriter.input(value), rewriter.ty(value).clone());
    let row_axis = ty.rank() - 1;
    need!(
        ty.shape[row_axis]
            .as_constant()
            .is_none_or(|length| length >= LONG_ROW)
    );
    let unshaped = match rewriter.op(input) {
        Op::Reshape(_) => rewriter.input(input),
        _ => input,
    };
    need!(let Some(sub_axes) = SubAxes::find(rewriter, unshaped, &ty.shape));
    let mut row = sub_axes.positions(&[row_axis]);
    let is_strided = !row.is_sorted() || row.first() != Some(&(sub_axes.parts.len() - row.len()));
    need!(is_strided);
    row.sort_unstable();

    let stored = sub_axes.in_memory(rewriter)?;
    let x = rewriter.cast(stored, ty.dtype.accumulator())?;
    let shape = rewriter.shape(x);
    let centre = match norm {
        Norm::Layer => Some(mean(rewriter, x, &row)?),
        Norm::Rms => None,
    };
    let mut centred = x;
    if let Some(centre) = centre {
        let centre = rewriter.broadcast(centre, &shape)?;
        centred = rewriter.emit(Sub, &[x, centre])?;
    }
    let squares = rewriter.emit(Mul, &[centred, centred])?;
    let variance = mean(rewriter, squares, &row)?;
    let padded = rewriter.with_scalar(Add, variance, epsilon.to_f64())?;
    let scale = rewriter.emit(Rsqrt, &[padded])?;
    let scale = rewriter.broadcast(scale, &shape)?;
    // Subtracting again is cheaper than storing the differences, so CSE must not merge the two.
    if let Some(centre) = centre {
        let centre = rewriter.broadcast(centre, &shape)?;
        centred = rewriter.append(Sub.into(), &[x, centre])?;
    }
    let scaled = rewriter.emit(Mul, &[centred, scale])?;
    let result = rewriter.cast(scaled, ty.dtype)?;
    let axes: Vec<_> = (0..ty.rank()).collect();
    let restored = rewriter.transpose(result, &sub_axes.positions(&axes))?;
    rewriter.reshape(restored, &ty.shape).map(Some)
}

/// The mean along some axes, in a shape that broadcasts to the value's.
///
/// So that the large steps work on whole vectors, the last axis is left for a second, small step.
/// If it is short, that step gives a copy of the mean for each position along it.
fn mean(rewriter: &mut Rewriter<'_>, value: ValueId, axes: &[usize]) -> Result<ValueId> {
    let last = rewriter.ty(value).rank() - 1;
    let (outer, inner) = axes.split_at(axes.partition_point(|&axis| axis < last));
    let partial = rewriter.reduce_keep_dims(Reduction::Mean, value, outer)?;
    let mut shape = rewriter.shape(partial);
    let size = shape[last].clone();
    if inner.is_empty() || size.as_constant().is_none_or(|size| size > SHORT_AXIS) {
        return rewriter.reduce_keep_dims(Reduction::Mean, partial, inner);
    }
    shape.0.insert(last, Dim::ONE);
    let spread = rewriter.reshape(partial, &shape)?;
    let copies = rewriter.broadcast(spread, &shape.with(last, size))?;
    let (reduction, axes) = (Reduction::Mean, vec![last + 1]);
    rewriter.emit(Op::Reduce { reduction, axes }, &[copies])
}
