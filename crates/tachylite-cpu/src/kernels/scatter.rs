//! Scatter: a copy of the data, unless it is in place, and then the updates in order. Threads share
//! out the columns, so two updates of one row never race.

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
    /// One row of `i64`.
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
    let indices = binder.operand(1, |_| true)?.view(&Grouping::split(0, 1));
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

/// Reads element `position` of a row of `i32` or `i64`, and counts a negative one from `end`.
///
/// # Safety
/// The view, of the buffer at `base`, must have that element.
#[inline(always)]
pub unsafe fn index_at(base: *mut u8, indices: &View, position: usize, end: usize) -> i64 {
    let offset = indices.offset + indices.columns.offset(position);
    // SAFETY: the caller vouches for the element, which is read as its own type.
    let index = unsafe {
        match indices.dtype {
            DType::I32 => i64::from(*base.cast::<i32>().offset(offset)),
            _ => *base.cast::<i64>().offset(offset),
        }
    };
    if index < 0 { index + end as i64 } else { index }
}

/// # Safety
/// `T` must be the result's type, and the chunk this thread's.
unsafe fn update<T: Element>(scatter: &Scatter, worker: &Worker<'_>, chunk: usize) {
    let (output, updates) = (&scatter.output, &scatter.updates);
    let (rows, columns) = (output.rows.len(), scatter.columns.part(chunk));
    let first = |view: &View| view.offset + columns.start as isize;
    let (old, new) = (
        worker.element::<T>(output.place, first(output)),
        worker.element::<T::Wide>(updates.place, first(updates)),
    );
    let indices = worker.base(scatter.indices.place);
    for position in 0..scatter.indices.columns.len() {
        // SAFETY: the row is checked, the columns are in range, and both views have them adjacent.
        unsafe {
            let index = index_at(indices, &scatter.indices, position, rows);
            let Some(row) = usize::try_from(index).ok().filter(|&row| row < rows) else {
                continue;
            };
            let new = std::slice::from_raw_parts(
                new.offset(updates.rows.offset(position)),
                columns.len(),
            );
            let old =
                std::slice::from_raw_parts_mut(old.offset(output.rows.offset(row)), columns.len());
            match (scatter.combine, old, new) {
                (None, [old], &[new]) => *old = T::narrow(new),
                (None, old, _) => T::narrow_all(new, old),
                (Some(reduction), old, _) => {
                    for (old, &new) in old.iter_mut().zip(new) {
                        *old = T::narrow(old.widen().combine(reduction, new));
                    }
                }
            }
        }
    }
}

impl Launch for Scatter {
    fn chunks(&self) -> usize {
        self.columns.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        // SAFETY: the type is the result's.
        unsafe { with_stored!(self.output.dtype, update(self, worker, chunk)) }
    }
}
