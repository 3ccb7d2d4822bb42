//! Loads and stores of a block, between any view of memory and rows of its compute type.

use std::mem::MaybeUninit;
use std::slice;

use tachylite_ir::DType;

use super::compute_type::{ComputeType, Element, Integer};
use super::pairs;
use super::scalar_loop::ScalarLoop;
use super::with_stored;
use crate::base::axis::Axis;
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::base::view::View;
use crate::microkernels::Microkernels;
use crate::simd::autovectorizer::Autovectorizer;
use crate::simd::{MAX_LANES, SQUARE};

/// A part of a block in which both rows and columns are evenly spaced.
#[derive(Clone, Copy)]
struct Patch<'a> {
    microkernels: &'a dyn Microkernels,
    dtype: DType,
    /// Its first element in memory, and the distance between rows there.
    memory: AnyMatrixPtr,
    column_stride: isize,
    /// The same elements in their compute type.
    values: AnyMatrixPtr,
    extent: Extent,
}

#[inline(always)]
fn for_patches(
    microkernels: &dyn Microkernels,
    view: &View,
    base: *mut u8,
    block: &Block,
    values: AnyMatrixPtr,
    visit: impl Fn(&Patch<'_>),
) {
    let size = view.dtype.bytes_for(1) as isize;
    let value_size = ComputeType::of(view.dtype).size();
    let transposed = transposed_runs(view);
    for rows in view.rows.runs(block.rows.clone()) {
        let patch = |column: usize, len: usize| {
            let offset = view.offset + rows.offset + view.columns.offset(column);
            Patch {
                microkernels,
                dtype: view.dtype,
                memory: MatrixPtr {
                    start: base.wrapping_offset(offset * size).cast(),
                    stride: view.rows.inner_stride(),
                },
                column_stride: view.columns.inner_stride(),
                values: values.skip(rows.skipped, column - block.columns.start, value_size),
                extent: Extent::new(rows.len, len),
            }
        };
        let (mut column, run_len) = (block.columns.start, view.columns.run_len());
        while column < block.columns.end {
            let rest = block.columns.end - column;
            let len = view.columns.first_run(column, rest);
            let whole_runs = match &transposed {
                Some(runs) if len == run_len => runs.first_run(column / run_len, rest / run_len),
                _ => 1,
            };
            match whole_runs {
                1 => visit(&patch(column, len)),
                _ => patch(column, len).for_rows_as_matrices(whole_runs, &visit),
            }
            column += whole_runs * len;
        }
    }
}

/// The axis of a row's runs, if neighbours in memory are in neighbouring runs and not in
/// neighbouring rows. So it is for a line of pixels with their channels last, of an NCHW picture.
fn transposed_runs(view: &View) -> Option<Axis> {
    if view.columns.inner_stride() <= 1 || view.rows.inner_stride() == 1 {
        return None;
    }
    let (runs, _) = view.columns.split_inner()?;
    (runs.inner_stride() == 1).then_some(runs)
}

impl Patch<'_> {
    /// Takes each row, and so many runs from it on, as a matrix whose columns are adjacent elements.
    fn for_rows_as_matrices(&self, runs: usize, visit: &dyn Fn(&Patch<'_>)) {
        let (size, value_size) = (self.dtype.bytes_for(1), ComputeType::of(self.dtype).size());
        for row in 0..self.extent.rows {
            let columns = self.extent.columns;
            visit(&Patch {
                memory: MatrixPtr::dense(self.memory.skip(row, 0, size).start, 1),
                values: MatrixPtr::dense(self.values.skip(row, 0, value_size).start, columns),
                extent: Extent::new(runs, columns),
                ..*self
            });
        }
    }

    /// The memory of a patch whose columns are adjacent elements, with those as the rows.
    fn transposed_memory(&self) -> AnyMatrixPtr {
        MatrixPtr {
            start: self.memory.start,
            stride: self.column_stride,
        }
    }

    /// Whether it is worth converting a transposed patch in one pass and transposing it in another.
    fn suits_squares(&self) -> bool {
        ComputeType::of(self.dtype).size() == size_of::<f32>()
            && self.extent.rows >= MAX_LANES
            && self.extent.columns >= SQUARE
    }

    /// Cuts a patch whose columns are adjacent elements into squares that fit L1. Each comes as the
    /// patch of its transpose, whose values are in a buffer, and the place of its own values.
    fn for_squares(&self, visit: &dyn Fn(&Patch<'_>, MatrixPtr)) {
        const SIDE: usize = 64;
        #[repr(align(64))]
        struct Square(MaybeUninit<[f32; SIDE * SIDE]>);

        let (mut square, size) = (Square(MaybeUninit::uninit()), self.dtype.bytes_for(1));
        for columns in pieces(0..self.extent.columns, SIDE) {
            for rows in pieces(0..self.extent.rows, SIDE) {
                // The last square overlaps the one before, if it would not fill a vector.
                let top = rows.start.min(rows.end - MAX_LANES);
                let transposed = Patch {
                    memory: self.transposed_memory().skip(columns.start, top, size),
                    column_stride: 1,
                    values: MatrixPtr::dense(square.0.as_mut_ptr().cast(), SIDE),
                    extent: Extent::new(columns.len(), rows.end - top),
                    ..*self
                };
                visit(&transposed, self.values.cast().from(top, columns.start));
            }
        }
    }

    fn flattened(&self) -> Extent {
        self.extent
            .flattened([self.memory.stride, self.values.stride])
    }

    fn scalar_loop(&self, from: AnyMatrixPtr, to: AnyMatrixPtr) -> ScalarLoop {
        ScalarLoop {
            autovectorizer: self.microkernels.autovectorizer(),
            operands: [from; 3],
            output: to,
            extent: self.flattened(),
        }
    }

    /// # Safety
    /// As for [`load`].
    unsafe fn load(&self) {
        let (microkernels, from, to) = (self.microkernels, self.memory, self.values);
        let (rows, extent) = (|| self.scalar_loop(from, to), self.flattened());
        // A weight may lie anywhere in its file.
        let is_aligned = from.start.addr() & (self.dtype.bytes_for(1) - 1) == 0;
        // SAFETY: each arm reads the element type and writes its compute type, within the patch.
        unsafe {
            match (self.dtype, from.stride, self.column_stride) {
                (DType::F32 | DType::I32, _, 1) => {
                    microkernels.copy(from.cast(), to.cast(), extent)
                }
                (DType::F64 | DType::I64 | DType::U64, _, 1) => rows().copy(size_of::<u64>()),
                (DType::I8 | DType::U8, _, 1) => {
                    microkernels.load_bytes(self.dtype, None, from.cast(), to.cast(), extent);
                }
                (DType::Bool, _, 1) => rows().unary(|x: u8| u8::from(x != 0)),
                (DType::I16, _, 1) if is_aligned => rows().unary(i16::widen),
                (DType::U16, _, 1) if is_aligned => rows().unary(u16::widen),
                (DType::U32, _, 1) if is_aligned => rows().unary(u32::widen),
                (DType::F16 | DType::BF16, _, 1) if is_aligned && extent.columns >= MAX_LANES => {
                    microkernels.widen(self.dtype, from.cast(), to.cast(), extent);
                }
                (DType::F32 | DType::I32, 1, 2..) => {
                    let extent = Extent::new(self.extent.columns, self.extent.rows);
                    microkernels.transpose(self.transposed_memory().cast(), to.cast(), extent);
                }
                (_, 1, 2..) if self.suits_squares() => self.for_squares(&|square, values| {
                    square.load();
                    microkernels.transpose(square.values.cast(), values, square.extent);
                }),
                _ => with_stored!(self.dtype, load_strided(self)),
            }
        }
    }

    /// # Safety
    /// As for [`store`].
    unsafe fn store(&self) {
        let (microkernels, from, to) = (self.microkernels, self.values, self.memory);
        let (rows, extent) = (|| self.scalar_loop(from, to), self.flattened());
        // SAFETY: each arm reads the compute type and writes the element type, within the patch.
        unsafe {
            match (self.dtype, to.stride, self.column_stride) {
                (DType::F32 | DType::I32, _, 1) => {
                    microkernels.copy(from.cast(), to.cast(), extent)
                }
                (DType::I8 | DType::U8, _, 1) => {
                    microkernels.store_bytes(None, from.cast(), to.cast(), extent);
                }
                (DType::I16 | DType::U16, _, 1) => rows().unary(i16::narrow),
                (DType::U32, _, 1) => rows().unary(u32::narrow),
                (dtype @ (DType::F16 | DType::BF16), _, 1) => {
                    microkernels.narrow(dtype, from.cast(), to.cast(), extent)
                }
                (_, _, 1) => rows().copy(self.dtype.bytes_for(1)),
                (DType::F32 | DType::I32, 1, _) => {
                    microkernels.transpose(
                        from.cast(),
                        self.transposed_memory().cast(),
                        self.extent,
                    );
                }
                (_, 1, _) if self.suits_squares() => self.for_squares(&|square, values| {
                    let extent = Extent::new(square.extent.columns, square.extent.rows);
                    microkernels.transpose(values, square.values.cast(), extent);
                    square.store();
                }),
                _ => with_stored!(self.dtype, store_strided(self)),
            }
        }
    }
}

/// Reads a block of the buffer at `base` into rows of its compute type.
///
/// # Safety
/// The block must lie within the view, the view within the buffer, and `values` must hold the
/// block.
pub unsafe fn load(
    microkernels: &dyn Microkernels,
    view: &View,
    base: *mut u8,
    block: &Block,
    values: AnyMatrixPtr,
) {
    // SAFETY: the contract is the same.
    if unsafe { pairs::try_load(microkernels, view, base, block, values) } {
        return;
    }
    // SAFETY: a patch lies within the block.
    let load = |patch: &Patch<'_>| unsafe { patch.load() };
    for_patches(microkernels, view, base, block, values, load);
}

/// Writes rows of the compute type to a block of the buffer at `base`.
///
/// # Safety
/// As for [`load`], and no other thread may use those elements.
pub unsafe fn store(
    microkernels: &dyn Microkernels,
    view: &View,
    base: *mut u8,
    block: &Block,
    values: AnyMatrixPtr,
) {
    // SAFETY: a patch lies within the block.
    let store = |patch: &Patch<'_>| unsafe { patch.store() };
    for_patches(microkernels, view, base, block, values, store);
}

/// Writes the offsets of a block's elements, wrapped into the range of `L`.
///
/// # Safety
/// `values` must hold the block.
pub unsafe fn offsets<L: Integer>(
    microkernels: &dyn Microkernels,
    view: &View,
    block: &Block,
    values: MatrixPtr<L>,
) {
    let step = view.columns.inner_stride() as i64;
    for (row, index) in block.rows.clone().enumerate() {
        let start = view.offset + view.rows.offset(index);
        for run in view.columns.runs(block.columns.clone()) {
            // SAFETY: the run is within the block.
            let values = unsafe { slice::from_raw_parts_mut(values.at(row, run.skipped), run.len) };
            let mut offset = L::truncate((start + run.offset) as i64);
            microkernels.autovectorizer().run(
                values,
                #[inline(always)]
                move |values| {
                    for value in values {
                        *value = offset;
                        offset = L::truncate(offset.into().wrapping_add(step));
                    }
                },
            );
        }
    }
}

/// Widens evenly spaced elements, which need not be aligned.
///
/// # Safety
/// There must be an element for each value.
#[inline]
pub unsafe fn load_run<T: Element>(first: *const T, stride: isize, values: &mut [T::Wide]) {
    // SAFETY: each read is of one of the caller's elements.
    unsafe {
        match stride {
            0 => values.fill(first.read_unaligned().widen()),
            1 if first.is_aligned() => {
                T::widen_all(slice::from_raw_parts(first, values.len()), values)
            }
            _ => {
                for (step, value) in (0..).zip(values) {
                    *value = first.offset(step * stride).read_unaligned().widen();
                }
            }
        }
    }
}

/// Generic over the compute type alone, so that element types share its loops.
fn repeat<T: Copy>(autovectorizer: Autovectorizer, value: T, row: &mut [T]) {
    autovectorizer.run(
        row,
        #[inline(always)]
        move |row| row.iter_mut().for_each(|slot| *slot = value),
    );
}

/// # Safety
/// As for [`load`].
unsafe fn load_strided<T: Element>(patch: &Patch<'_>) {
    let (values, autovectorizer) = (patch.values.cast(), patch.microkernels.autovectorizer());
    for row in 0..patch.extent.rows {
        let first = patch.memory.cast::<T>().at(row, 0);
        // SAFETY: the row is within the patch.
        unsafe {
            let values = slice::from_raw_parts_mut(values.at(row, 0), patch.extent.columns);
            if patch.column_stride == 0 {
                repeat(autovectorizer, first.read_unaligned().widen(), values);
                continue;
            }
            let mut element = first;
            for value in values {
                *value = element.read_unaligned().widen();
                element = element.wrapping_offset(patch.column_stride);
            }
        }
    }
}

/// # Safety
/// As for [`store`].
unsafe fn store_strided<T: Element>(patch: &Patch<'_>) {
    for row in 0..patch.extent.rows {
        let mut element = patch.memory.cast::<T>().at(row, 0);
        // SAFETY: the row is within the patch.
        unsafe {
            let values = patch.values.cast::<T::Wide>().at(row, 0);
            for &value in slice::from_raw_parts(values, patch.extent.columns) {
                *element = T::narrow(value);
                element = element.wrapping_offset(patch.column_stride);
            }
        }
    }
}
