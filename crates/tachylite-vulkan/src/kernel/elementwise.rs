//! Elementwise kernels, in vectors of up to 16 bytes. Other kernels whose elements are independent
//! use the same shader, through [`link_points`].

use std::iter::once;

use itertools::Itertools;
use tachylite_ir::{Dim, Layout, Mode, Result};

use super::{DEFAULT_THREADS, KernelContext, floor_power_of_two};
use crate::link::{Emitter, Epilogue, Id, Index, Linked, Point, template, width_dividing};

/// The most rows that a workgroup of a transposing kernel takes, and the fewest columns.
const TRANSPOSE_ROWS: usize = 32;
const TRANSPOSE_COLUMNS: usize = 16;

/// What a thread of a large kernel should load from each input, in units of 16 bytes. With less,
/// workgroups end faster than a device can start them.
const VECTORS_IN_FLIGHT: usize = 4;
const MAX_UNROLL: usize = 8;

fn emitter(context: KernelContext) -> Emitter {
    context.emitter(template!("elementwise"))
}

/// A pass that does something for each number below `count`.
pub(super) fn for_each(
    context: KernelContext,
    name: &str,
    count: &Dim,
    body: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>),
) -> Result<Vec<Linked>> {
    let emitter = emitter(context);
    emitter.hook("hook_compute", |_, [item]| {
        body(&emitter, item);
        Vec::new()
    });
    finish(emitter, name.to_owned(), count, 1)
}

/// Links a kernel whose `anchor` gives one vector of the result at a time. Its points are over
/// `shape`, a regrouping of the kernel's, and never straddle a multiple of any of `boundaries`.
pub(super) fn link_points(
    context: KernelContext,
    shape: &[Dim],
    boundaries: &[&Dim],
    anchor: impl for<'e> FnOnce(&'e Emitter<'e>, Point<'e>) -> Vec<Id>,
) -> Result<Vec<Linked>> {
    let sizes = boundaries.iter().copied().chain(shape.last());
    let widest = if shape.is_empty() {
        1
    } else {
        context.preferred_vector_width()
    };
    let width = sizes.fold(widest, |width, size| width_dividing(size, width));
    let emitter = emitter(context);
    emitter.hook("hook_compute", |_, [item]| {
        let first = item * width;
        let values = anchor(&emitter, Point::new(first.delinearize(shape), width));
        let epilogue = Epilogue::flat(context.fused);
        emitter.write(&epilogue, &Point::new([first], width), &values);
        Vec::new()
    });
    no_tail(&emitter);
    finish_vectorized(context, emitter, width)
}

/// Finishes `elementwise.comp` with `unroll` items for each thread.
fn finish(emitter: Emitter, algorithm: String, items: &Dim, unroll: usize) -> Result<Vec<Linked>> {
    no_tail(&emitter);
    emitter.specialize("UNROLL", unroll);
    emitter.size_hook("hook_items", items);
    let workgroups = items.div_ceil(unroll * DEFAULT_THREADS);
    let pass = emitter.finish(algorithm, DEFAULT_THREADS, workgroups)?;
    Ok(vec![pass])
}

fn no_tail(emitter: &Emitter) {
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
fn finish_vectorized(
    context: KernelContext,
    emitter: Emitter,
    width: usize,
) -> Result<Vec<Linked>> {
    let count = context.fused.shape.count();
    let items = count.div_floor(width);
    let unroll = choose_unroll(context, &items, width)?;
    emitter.specialize("UNROLL", unroll);
    emitter.size_hook("hook_items", &items);
    let algorithm = match unroll {
        1 => format!("width {width}"),
        _ => format!("width {width}, unroll {unroll}"),
    };
    let workgroups = count.div_ceil(width * unroll * DEFAULT_THREADS);
    let pass = emitter.finish(algorithm, DEFAULT_THREADS, workgroups)?;
    Ok(vec![pass])
}

/// Links a kernel without an anchor.
pub(super) fn link(context: KernelContext) -> Result<Vec<Linked>> {
    let loads = context.fused.epilogue.loads().map(|(_, layout)| layout);
    let mut layouts = loads.chain(context.fused.stores.iter().map(|store| &store.layout));
    if let Some(shape) = layouts.find_map(|layout| transposed_axes(context, layout)) {
        return tiled_transpose(context, &shape);
    }
    let (count, epilogue) = (context.fused.shape.count(), Epilogue::flat(context.fused));
    let width = context.preferred_vector_width();
    // A small kernel is over sooner with more threads, and with less code to fetch.
    let is_large = context.estimate(&count) >= context.saturating_threads() * 2;
    if count.is_multiple_of(width) || !is_large || !epilogue.stores_vectors(width) {
        return link_points(context, &[count], &[], |_, _| Vec::new());
    }

    let whole = count.div_floor(width) * width;
    let emitter = emitter(context);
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
/// and both sides are long enough to fill a tile.
fn transposed_axes(context: KernelContext, layout: &Layout) -> Option<[Dim; 3]> {
    let modes = layout.flattened();
    let along = modes.iter().position(|mode| mode.stride == 1)?;
    let count = |modes: &[Mode]| modes.iter().map(|mode| &mode.size).product::<Dim>();
    let shape = [&modes[..along], &modes[along..=along], &modes[along + 1..]].map(count);
    let is_long = |size: &Dim| context.estimate(size) >= TRANSPOSE_ROWS / 2;
    (!layout.is_broadcast() && shape[1..].iter().all(is_long)).then_some(shape)
}

/// Gives each workgroup a tile of rows and columns, so that it uses whole cache lines along both.
fn tiled_transpose(
    context: KernelContext,
    [outer, rows, columns]: &[Dim; 3],
) -> Result<Vec<Linked>> {
    let width = width_dividing(columns, context.preferred_vector_width());
    let threads_n = (TRANSPOSE_COLUMNS / width).max(4);
    let threads_m = DEFAULT_THREADS / threads_n;
    let grid = [
        outer.clone(),
        rows.div_ceil(threads_m),
        columns.div_ceil(threads_n * width),
        threads_m.into(),
        threads_n.into(),
    ];
    let workgroups: Dim = grid[..3].iter().product();

    let emitter = emitter(context);
    emitter.hook("hook_compute", |_, [item]| {
        let at = item.delinearize(&grid);
        let row = at[1] * threads_m + at[3];
        let column = (at[2] * threads_n + at[4]) * width;
        let mut point = Point::new([(at[0] * rows + row) * columns + column], width);
        point.require_covered(row, rows, threads_m);
        point.require_covered(column, columns, threads_n * width);
        emitter.write(&Epilogue::flat(context.fused), &point, &[]);
        Vec::new()
    });
    let algorithm = format!("width {width}, tiled transpose");
    let items = workgroups * DEFAULT_THREADS;
    let unroll = choose_unroll(context, &items, width)?;
    finish(emitter, algorithm, &items, unroll)
}
