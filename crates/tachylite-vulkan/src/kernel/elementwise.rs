//! Kernels whose every element is independent: elementwise, gather, concat and pad.

use std::iter::once;

use itertools::Itertools;
use tachylite_ir::{DType, Dim, Layout, Mode, Padding, Result, Scalar, ScalarOp};

use super::{DEFAULT_THREADS, KernelContext, floor_power_of_two, groups, regroup};
use crate::link::{Emitter, Epilogue, Id, Index, Linked, Point, Template, width_dividing};

/// The most rows that a workgroup of a transposing kernel takes, and the fewest columns.
const PATCH_ROWS: usize = 32;
const PATCH_COLUMNS: usize = 16;

/// What a thread of a large kernel should load from each input, in units of 16 bytes. With less,
/// workgroups end faster than a device can start them.
const VECTORS_IN_FLIGHT: usize = 4;
const MAX_UNROLL: usize = 8;

/// Links `elementwise.comp`. The anchor is evaluated at points over `shape`, a regrouping of the kernel's;
/// the lanes of a point never straddle a multiple of any of `grains`.
pub(super) fn link(
    context: KernelContext,
    shape: &[Dim],
    grains: &[&Dim],
    anchor: impl for<'e> FnOnce(&'e Emitter<'e>, Point<'e>) -> Vec<Id>,
) -> Result<Linked> {
    let sizes = grains.iter().copied().chain(shape.last());
    let widest = if shape.is_empty() {
        1
    } else {
        context.preferred_vector_width()
    };
    let width = sizes.fold(widest, |width, size| width_dividing(size, width));
    let emitter = context.emitter(Template::elementwise());
    emitter.hook("hook_compute", |_, [item]| {
        let first = item * width;
        let values = anchor(&emitter, Point::new(first.split(shape), width));
        let epilogue = Epilogue::flat(context.fused);
        emitter.write(&epilogue, &Point::new([first], width), &values);
        Vec::new()
    });
    no_leftovers(&emitter);
    finish_vectorized(context, emitter, width)
}

/// Finishes `elementwise.comp` with `unroll` items for each thread.
pub(super) fn finish(
    emitter: Emitter,
    algorithm: String,
    items: &Dim,
    unroll: usize,
) -> Result<Linked> {
    no_leftovers(&emitter);
    emitter.specialize("UNROLL", unroll);
    emitter.size_hook("hook_items", items);
    let workgroups = items.div_ceil(unroll * DEFAULT_THREADS);
    emitter.finish(algorithm, DEFAULT_THREADS, workgroups)
}

fn no_leftovers(emitter: &Emitter) {
    emitter.size_hook("hook_tail_length", &Dim::ZERO);
    emitter.hook("hook_compute_tail", |_, [_]| Vec::new());
}

fn choose_unroll(context: KernelContext, items: &Dim, width: usize) -> Result<usize> {
    let waves = context.estimate(items) / context.saturating_threads();
    let wanted = VECTORS_IN_FLIGHT * context.max_vector_width() / width;
    let likely = floor_power_of_two(wanted.min(waves / 4).min(MAX_UNROLL));
    let others = [1, 2, 4, 8].into_iter().filter(|&unroll| unroll <= waves);
    context.choose(once(likely).chain(others).unique())
}

/// Finishes `elementwise.comp` for items of so many of the kernel's elements.
fn finish_vectorized(context: KernelContext, emitter: Emitter, width: usize) -> Result<Linked> {
    let count = context.fused.shape.count();
    let items = count.div_floor(width);
    let unroll = choose_unroll(context, &items, width)?;
    emitter.specialize("UNROLL", unroll);
    emitter.size_hook("hook_items", &items);
    let algorithm = match unroll {
        1 => format!("{width} lanes"),
        _ => format!("{width} lanes, {unroll} times"),
    };
    let workgroups = count.div_ceil(width * unroll * DEFAULT_THREADS);
    emitter.finish(algorithm, DEFAULT_THREADS, workgroups)
}

pub(super) fn elementwise(context: KernelContext) -> Result<Linked> {
    let loads = context.fused.epilogue.loads().map(|(_, layout)| layout);
    let mut layouts = loads.chain(context.fused.stores.iter().map(|store| &store.layout));
    if let Some(shape) = layouts.find_map(|layout| transposed_axes(context, layout)) {
        return in_patches(context, &shape);
    }
    let (count, epilogue) = (context.fused.shape.count(), Epilogue::flat(context.fused));
    let width = context.preferred_vector_width();
    // A small kernel is over sooner with more threads, and with less code to fetch.
    let is_large = context.estimate(&count) >= context.saturating_threads() * 2;
    if count.is_multiple_of(width) || !is_large || !epilogue.stores_vectors(width) {
        return link(context, &[count], &[], |_, _| Vec::new());
    }

    let whole = count.div_floor(width) * width;
    let emitter = context.emitter(Template::elementwise());
    let compute = |first, width| {
        emitter.write(&epilogue, &Point::new([first], width), &[]);
        Vec::new()
    };
    emitter.hook("hook_compute", |_, [item]| compute(item * width, width));
    emitter.size_hook("hook_tail_length", &(&count - &whole));
    emitter.hook("hook_compute_tail", |_, [at]| compute(at + &whole, 1));
    finish_vectorized(context, emitter, width)
}

/// The kernel's shape as `[outer, rows, columns]`, if a layout has its neighbours along those rows
/// and both sides are long enough to fill a patch.
fn transposed_axes(context: KernelContext, layout: &Layout) -> Option<[Dim; 3]> {
    let modes = layout.flattened();
    let along = modes.iter().position(|mode| mode.stride == 1)?;
    let count = |modes: &[Mode]| modes.iter().map(|mode| &mode.size).product::<Dim>();
    let shape = [&modes[..along], &modes[along..=along], &modes[along + 1..]].map(count);
    let is_long = |size: &Dim| context.estimate(size) >= PATCH_ROWS / 2;
    (!layout.is_broadcast() && shape[1..].iter().all(is_long)).then_some(shape)
}

/// Gives each workgroup a patch of rows and columns, so that it uses whole cache lines along both.
fn in_patches(context: KernelContext, [outer, rows, columns]: &[Dim; 3]) -> Result<Linked> {
    let width = width_dividing(columns, context.preferred_vector_width());
    let across = (PATCH_COLUMNS / width).max(4);
    let down = DEFAULT_THREADS / across;
    let grid = [
        outer.clone(),
        rows.div_ceil(down),
        columns.div_ceil(across * width),
        down.into(),
        across.into(),
    ];
    let workgroups: Dim = grid[..3].iter().product();

    let emitter = context.emitter(Template::elementwise());
    emitter.hook("hook_compute", |_, [item]| {
        let at = item.split(&grid);
        let (row, column) = (at[1] * down + at[3], (at[2] * across + at[4]) * width);
        let mut point = Point::new([(at[0] * rows + row) * columns + column], width);
        point.require_covered(row, rows, down);
        point.require_covered(column, columns, across * width);
        emitter.write(&Epilogue::flat(context.fused), &point, &[]);
        Vec::new()
    });
    let algorithm = format!("{width} lanes, in patches");
    let items = workgroups * DEFAULT_THREADS;
    finish(
        emitter,
        algorithm,
        &items,
        choose_unroll(context, &items, width)?,
    )
}

pub(super) fn bit_cast(context: KernelContext, dtype: DType) -> Result<Linked> {
    let input = &context.fused.operands[0];
    let flat = regroup(input, &groups(once(0..input.shape.len())));
    link(context, &[input.shape.count()], &[], |emitter, point| {
        let words = emitter.pack(input.dtype(), &emitter.read(&flat, &point));
        emitter.unpack(dtype, &words, point.width)
    })
}

/// A tensor as the axes before some middle ones, those, and the axes after them. If nothing comes
/// after them, lanes run along the middle.
struct Around {
    outer: Dim,
    inner: Option<Dim>,
    axis: usize,
}

impl Around {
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

pub(super) fn gather(context: KernelContext, axis: usize) -> Result<Linked> {
    let (data, indices) = (&context.fused.operands[0], &context.fused.operands[1]);
    let around = Around::new(&data.shape, axis);
    let data_expr = regroup(data, &around.groups(data.shape.len()));
    let indices_expr = regroup(indices, &groups(once(0..indices.shape.len())));
    let size = &data.shape[axis];

    let shape = around.shape(indices.shape.count());
    let grain = around.inner.clone().unwrap_or(Dim::ONE);
    link(context, &shape, &[&grain], |emitter, mut point| {
        let index = emitter.read(&indices_expr, &Point::new([point.coordinates[1]], 1))[0];
        point.coordinates[1] = resolve_index(emitter, index, indices.dtype(), size);
        if size.as_constant().is_none_or(|size| size == 0) {
            point.require_below(point.coordinates[1], size);
        }
        emitter.read(&data_expr, &point)
    })
}

/// Counts a negative index from the end of an axis, and clamps it to the axis.
fn resolve_index<'e>(emitter: &'e Emitter<'e>, index: Id, dtype: DType, size: &Dim) -> Index<'e> {
    let apply = |op, left, right| emitter.apply(op, dtype, &[left, right]);
    let number = |value| emitter.constant(Scalar::from_i64(dtype, value));
    let size = emitter.cast(emitter.size(size), DType::I32, dtype);
    let is_negative = apply(ScalarOp::Less, index, number(0));
    let index = emitter.select(dtype, is_negative, apply(ScalarOp::Add, index, size), index);
    let index = apply(ScalarOp::Min, index, apply(ScalarOp::Sub, size, number(1)));
    let index = apply(ScalarOp::Max, index, number(0));
    Index::new(emitter, emitter.cast(index, dtype, DType::I32))
}

pub(super) fn concat(context: KernelContext, axis: usize) -> Result<Linked> {
    let (shape, operands) = (&context.fused.shape, &context.fused.operands);
    let around = Around::new(shape, axis);
    let groups = around.groups(shape.len());
    let grains = match around.inner {
        Some(_) => Vec::new(),
        None => operands.iter().map(|part| &part.shape[axis]).collect(),
    };
    link(
        context,
        &around.shape(shape[axis].clone()),
        &grains,
        |emitter, point| {
            let mut position = point.coordinates[1];
            let mut values = Vec::new();
            for operand in operands {
                let size = &operand.shape[axis];
                let mut inside = point.clone();
                inside.coordinates[1] = position;
                inside.require_below(position, size);
                let mut components = emitter.read(&regroup(operand, &groups), &inside);
                for (component, &earlier) in components.iter_mut().zip(&values) {
                    *component = emitter.select(
                        operand.dtype(),
                        position.is_below(size),
                        *component,
                        earlier,
                    );
                }
                values = components;
                position = position - size;
            }
            values
        },
    )
}

pub(super) fn pad(context: KernelContext, padding: &[Padding], value: Scalar) -> Result<Linked> {
    let input = &context.fused.operands[0];
    let ends = padding.last().map(|ends| [&ends.before, &ends.after]);
    let grains = Vec::from_iter(ends.into_iter().flatten());
    link(
        context,
        &context.fused.shape,
        &grains,
        |emitter, mut point| {
            for (axis, ends) in padding.iter().enumerate() {
                if *ends != Padding::NONE {
                    point.coordinates[axis] = point.coordinates[axis] - &ends.before;
                    point.require_below(point.coordinates[axis], &input.shape[axis]);
                }
            }
            emitter.read_or(&input.expr, &point, value)
        },
    )
}
