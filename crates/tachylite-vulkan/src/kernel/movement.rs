//! Data movement on the elementwise shader: bit casts, gather, concat and pad.

use tachylite_ir::{DType, Dim, Padding, Result, Scalar, ScalarOp};

use super::elementwise::link_points;
use super::{Anchor, KernelContext, flatten, groups, regroup};
use crate::link::{Emitter, Id, Index, Linked, Point};

pub(super) struct BitCast {
    pub dtype: DType,
}

impl Anchor for BitCast {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { dtype } = *self;
        let input = &context.fused.operands[0];
        let flat = flatten(input);
        link_points(context, &[input.shape.count()], &[], |emitter, point| {
            let words = emitter.pack(input.dtype(), &emitter.read(&flat, &point));
            emitter.unpack(dtype, &words, point.width)
        })
    }
}

/// A tensor as `[outer, middle, inner]` around an axis. If there is no inner part, vectors run
/// along the middle.
struct AxisSplit {
    outer: Dim,
    inner: Option<Dim>,
    axis: usize,
}

impl AxisSplit {
    fn new(shape: &[Dim], axis: usize) -> Self {
        Self {
            outer: shape[..axis].iter().product(),
            inner: Some(shape[axis + 1..].iter().product()).filter(|inner| *inner != 1),
            axis,
        }
    }

    fn shape(&self, middle: Dim) -> Vec<Dim> {
        let shape = [self.outer.clone(), middle].into_iter();
        shape.chain(self.inner.clone()).collect()
    }

    fn groups(&self, rank: usize) -> Vec<Vec<usize>> {
        let inner = self.inner.as_ref().map(|_| self.axis + 1..rank);
        groups(
            [0..self.axis, self.axis..self.axis + 1]
                .into_iter()
                .chain(inner),
        )
    }
}

pub(super) struct Gather {
    pub axis: usize,
}

impl Anchor for Gather {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { axis } = *self;
        let (data, indices) = (&context.fused.operands[0], &context.fused.operands[1]);
        let split = AxisSplit::new(&data.shape, axis);
        let data_expr = regroup(data, &split.groups(data.shape.len()));
        let indices_expr = flatten(indices);
        let size = &data.shape[axis];

        let shape = split.shape(indices.shape.count());
        let boundary = split.inner.clone().unwrap_or(Dim::ONE);
        link_points(context, &shape, &[&boundary], |emitter, mut point| {
            let index = emitter.read(&indices_expr, &Point::new([point.coordinates[1]], 1))[0];
            point.coordinates[1] = resolve_index(emitter, index, indices.dtype(), size);
            if size.as_constant().is_none_or(|size| size == 0) {
                point.require_below(point.coordinates[1], size);
            }
            emitter.read(&data_expr, &point)
        })
    }
}

/// An index that counts from the end of its axis if it is negative, and the axis's size in its type.
pub(super) fn wrap_negative(emitter: &Emitter, index: Id, dtype: DType, size: &Dim) -> [Id; 2] {
    let size = emitter.cast(emitter.size(size), DType::I32, dtype);
    let zero = emitter.constant(Scalar::from_i64(dtype, 0));
    let is_negative = emitter.apply(ScalarOp::Less, dtype, &[index, zero]);
    let from_end = emitter.apply(ScalarOp::Add, dtype, &[index, size]);
    [emitter.select(dtype, is_negative, from_end, index), size]
}

/// Counts a negative index from the end of an axis, and clamps it to the axis.
pub(super) fn resolve_index<'e>(
    emitter: &'e Emitter<'e>,
    index: Id,
    dtype: DType,
    size: &Dim,
) -> Index<'e> {
    let [index, size] = wrap_negative(emitter, index, dtype, size);
    clamp_index(emitter, index, dtype, size)
}

/// The nearest index that is at least 0 and below `size`, which is of the same type.
pub(super) fn clamp_index<'e>(
    emitter: &'e Emitter<'e>,
    index: Id,
    dtype: DType,
    size: Id,
) -> Index<'e> {
    let apply = |op, left, right| emitter.apply(op, dtype, &[left, right]);
    let number = |value| emitter.constant(Scalar::from_i64(dtype, value));
    let index = apply(ScalarOp::Min, index, apply(ScalarOp::Sub, size, number(1)));
    let index = apply(ScalarOp::Max, index, number(0));
    Index::new(emitter, emitter.cast(index, dtype, DType::I32))
}

pub(super) struct Concat {
    pub axis: usize,
}

impl Anchor for Concat {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { axis } = *self;
        let (shape, operands) = (&context.fused.shape, &context.fused.operands);
        let split = AxisSplit::new(shape, axis);
        let groups = split.groups(shape.len());
        let boundaries = match split.inner {
            Some(_) => Vec::new(),
            None => operands.iter().map(|part| &part.shape[axis]).collect(),
        };
        let shape = split.shape(shape[axis].clone());
        link_points(context, &shape, &boundaries, |emitter, point| {
            let mut position = point.coordinates[1];
            let mut values = Vec::new();
            for operand in operands {
                let size = &operand.shape[axis];
                let mut inside = point.clone();
                inside.coordinates[1] = position;
                inside.require_below(position, size);
                let mut components = emitter.read(&regroup(operand, &groups), &inside);
                for (component, &earlier) in components.iter_mut().zip(&values) {
                    let is_inside = position.is_below(size);
                    *component = emitter.select(operand.dtype(), is_inside, *component, earlier);
                }
                values = components;
                position = position - size;
            }
            values
        })
    }
}

pub(super) struct Pad<'a> {
    pub padding: &'a [Padding],
    pub value: Scalar,
}

impl Anchor for Pad<'_> {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { padding, value } = *self;
        let input = &context.fused.operands[0];
        let ends = padding.last().map(|ends| [&ends.before, &ends.after]);
        let boundaries = Vec::from_iter(ends.into_iter().flatten());
        let shape = &context.fused.shape;
        link_points(context, shape, &boundaries, |emitter, mut point| {
            for (axis, ends) in padding.iter().enumerate() {
                if *ends != Padding::NONE {
                    point.coordinates[axis] = point.coordinates[axis] - &ends.before;
                    point.require_below(point.coordinates[axis], &input.shape[axis]);
                }
            }
            emitter.read_or(&input.expr, &point, value)
        })
    }
}
