//! Scatter: a copy of the data, unless it is in place, and then the updates in order. Threads share
//! out the columns, so two updates of one row never race.

use std::slice;

use tachylite_ir::{DType, Reduction, Result, bail, element_count};

use super::binder::Binder;
use super::elementwise::{ELEMENT_COST, write_box};
use super::launch::Launch;
use super::worker::Worker;
use crate::base::partition::Split;
use crate::base::view::{Grouping, Place, View};
use crate::elements::{Element, Number, with_stored};

/// Threads that write less than this of each row would fight over its cache lines.
const MIN_COLUMNS: usize = 64;

struct Scatter {
    combine: Option<Reduction>,
    /// One row, evenly spaced.
    indices: View,
    /// In their compute type, with adjacent columns.
    updates: View,
    output: View,
    columns: Split,
}

/// Copies a state to its result, if the run was not given the same memory for both.
struct CopyState {
    state: Place,
    result: Place,
    bytes: usize,
}

impl Launch for CopyState {
    fn chunks(&self) -> usize {
        1
    }

    unsafe fn run(&self, worker: &Worker<'_>, _chunk: usize) {
        let (state, result) = (worker.base(self.state), worker.base(self.result));
        if state != result {
            // SAFETY: both buffers have that many bytes, and buffers are the same or disjoint.
            unsafe { result.copy_from_nonoverlapping(state, self.bytes) };
        }
    }
}

pub fn bind(binder: &mut Binder<'_>, combine: Option<Reduction>) -> Result<()> {
    let (data, shape) = (&binder.fused.operands[0].expr, binder.shape.clone());
    write_box(binder, data, &vec![0; shape.len()], &shape)?;
    bind_updates(binder, combine)
}

pub fn bind_in_place(binder: &mut Binder<'_>) -> Result<()> {
    let load = binder.fused.operands[0].expr.as_load();
    let Some((input, layout)) = load.filter(|(_, layout)| layout.is_contiguous()) else {
        bail!(Internal, "the state of a scatter in place is not a buffer");
    };
    let (state, result) = (binder.load(input, layout)?, binder.store(0)?);
    binder.push(CopyState {
        state: state.place,
        result: result.place,
        bytes: state.dtype.bytes_for(element_count(&binder.shape)),
    });
    bind_updates(binder, None)
}

fn bind_updates(binder: &mut Binder<'_>, combine: Option<Reduction>) -> Result<()> {
    let by_row = Grouping::split(1, binder.shape.len());
    let indices = binder
        .operand(1, |access| access.axes[0].stride().is_some())?
        .view(&Grouping::split(0, 1));
    let updates = binder.native_operand(2, |access| access.view(&by_row).columns.is_dense())?;
    let output = binder.store(0)?.view(&by_row);
    let columns = output.columns.len();
    let chunks = binder.chunks_for([indices.columns.len(), columns, ELEMENT_COST]);
    binder.push(Scatter {
        combine,
        indices,
        updates: updates.view(&by_row),
        output,
        columns: Split::into_parts(columns, MIN_COLUMNS, chunks),
    });
    Ok(())
}

/// Applies `merge` to each row that is updated, and its update.
///
/// # Safety
/// `T` must be the result's type, and the chunk this thread's.
#[inline(always)]
unsafe fn update<T: Element>(
    scatter: &Scatter,
    worker: &Worker<'_>,
    chunk: usize,
    merge: impl Fn(&mut [T], &[T::Wide]),
) {
    let Scatter {
        output,
        updates,
        indices,
        ..
    } = scatter;
    let (rows, columns) = (output.rows.len() as u64, scatter.columns.part(chunk));
    let first = |view: &View| view.offset + columns.start as isize;
    let (old, new) = (
        worker.element::<T>(output.place, first(output)),
        worker.element::<T::Wide>(updates.place, first(updates)),
    );
    // In locals, these need not be read again after each write.
    let (old_stride, new_stride) = (output.rows.inner_stride(), updates.rows.inner_stride());
    let (base, is_narrow) = (worker.base(indices.place), indices.dtype == DType::I32);
    let (mut at, index_stride) = (indices.offset, indices.columns.inner_stride());
    for run in updates.rows.runs(0..indices.columns.len()) {
        // A call with constants compiles to a loop with no choices in it.
        let mut apply = |is_narrow: bool, len: usize| {
            for step in 0..run.len as isize {
                // SAFETY: the row is checked, the columns are in range, and both views have them
                // adjacent.
                unsafe {
                    let mut row = match is_narrow {
                        true => i64::from(*base.cast::<i32>().offset(at)),
                        false => *base.cast::<i64>().offset(at),
                    };
                    at += index_stride;
                    if row as u64 >= rows {
                        std::hint::cold_path();
                        row = row.wrapping_add(rows as i64);
                        if row as u64 >= rows {
                            continue;
                        }
                    }
                    merge(
                        slice::from_raw_parts_mut(old.offset(row as isize * old_stride), len),
                        slice::from_raw_parts(new.offset(run.offset + step * new_stride), len),
                    );
                }
            }
        };
        match (is_narrow, columns.len()) {
            (false, 1) => apply(false, 1),
            (_, len) => apply(is_narrow, len),
        }
    }
}

/// # Safety
/// As for [`update`].
#[inline(always)]
unsafe fn combine<T: Element>(
    scatter: &Scatter,
    worker: &Worker<'_>,
    chunk: usize,
    reduction: Reduction,
) {
    let merge = |old: &mut [T], new: &[T::Wide]| {
        for (old, &new) in old.iter_mut().zip(new) {
            *old = T::narrow(old.widen().combine(reduction, new));
        }
    };
    // SAFETY: the contract is the same.
    unsafe { update(scatter, worker, chunk, merge) }
}

/// # Safety
/// As for [`update`].
#[inline(never)]
unsafe fn apply<T: Element>(scatter: &Scatter, worker: &Worker<'_>, chunk: usize) {
    // SAFETY: the contract is the same.
    unsafe {
        match scatter.combine {
            None => update(scatter, worker, chunk, |old, new| T::narrow_all(new, old)),
            Some(reduction) => combine::<T>(scatter, worker, chunk, reduction),
        }
    }
}

impl Launch for Scatter {
    fn chunks(&self) -> usize {
        self.columns.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        use Reduction::{Max, Sum};
        // SAFETY: the type is the result's.
        unsafe {
            // The commonest reductions get loops without a choice in them, which vectorise.
            match (self.output.dtype, self.combine) {
                (DType::F32, Some(Sum)) => combine::<f32>(self, worker, chunk, Sum),
                (DType::F32, Some(Max)) => update::<f32>(self, worker, chunk, |old, new| {
                    for (old, &new) in old.iter_mut().zip(new) {
                        let is_kept = (*old >= new) | old.is_nan();
                        *old = std::hint::select_unpredictable(is_kept, *old, new);
                    }
                }),
                (dtype, _) => with_stored!(dtype, apply(self, worker, chunk)),
            }
        }
    }
}
