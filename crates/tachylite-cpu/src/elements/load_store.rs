//! Loads and stores of a block, between any view of memory and rows of its compute type.

use std::mem::MaybeUninit;
use std::slice;

use tachylite_ir::DType;

use super::compute_type::Element;
use super::with_stored;
use crate::base::axis::Run;
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::base::view::View;
use crate::microkernels::{IntegerOp, Microkernels};
use crate::simd::MAX_LANES;

/// A part of a block in which both rows and columns are evenly spaced.
struct Patch {
    /// Its first element in memory.
    memory: *mut (),
    row_stride: isize,
    column_stride: isize,
    /// Its first row and column within the block.
    corner: (usize, usize),
    extent: Extent,
}

fn for_patches(view: &View, base: *mut u8, block: &Block, mut visit: impl FnMut(Patch)) {
    let size = view.dtype.bytes_for(1) as isize;
    for rows in view.rows.runs(block.rows.clone()) {
        for Run {
            skipped,
            offset,
            len,
        } in view.columns.runs(block.columns.clone())
        {
            visit(Patch {
                memory: base
                    .wrapping_offset((view.offset + rows.offset + offset) * size)
                    .cast(),
                row_stride: view.rows.inner_stride(),
                column_stride: view.columns.inner_stride(),
                corner: (rows.skipped, skipped),
                extent: Extent::new(rows.len, len),
            });
        }
    }
}

impl Patch {
    fn rows<T>(&self) -> MatrixPtr<T> {
        MatrixPtr {
            start: self.memory.cast(),
            stride: self.row_stride,
        }
    }

    fn columns<T>(&self) -> MatrixPtr<T> {
        MatrixPtr {
            start: self.memory.cast(),
            stride: self.column_stride,
        }
    }

    /// # Safety
    /// Both matrices must hold the patch, in the types that the function has there.
    unsafe fn convert(
        &self,
        microkernels: &dyn Microkernels,
        function: IntegerOp,
        from: AnyMatrixPtr,
        to: AnyMatrixPtr,
    ) {
        let extent = self.extent.flattened([from.stride, to.stride]);
        // SAFETY: the contract is the same.
        unsafe { microkernels.integer_op(function, [from; 2], to, extent) }
    }

    /// # Safety
    /// Both matrices must hold the patch.
    unsafe fn copy(&self, microkernels: &dyn Microkernels, from: MatrixPtr, to: MatrixPtr) {
        // SAFETY: the contract is the same.
        unsafe { microkernels.copy(from, to, self.extent.flattened([from.stride, to.stride])) }
    }

    /// Loads 16-bit floats whose columns are adjacent elements, through a buffer in L1.
    ///
    /// # Safety
    /// The columns must be aligned and fill a vector, and `to` must hold the patch.
    unsafe fn widen_and_transpose(
        &self,
        microkernels: &dyn Microkernels,
        dtype: DType,
        to: MatrixPtr,
    ) {
        const SIDE: usize = 64;
        #[repr(align(64))]
        struct Square(MaybeUninit<[f32; SIDE * SIDE]>);

        let mut square = Square(MaybeUninit::uninit());
        let square = MatrixPtr::dense(square.0.as_mut_ptr().cast(), SIDE);
        for columns in pieces(0..self.extent.columns, SIDE) {
            for rows in pieces(0..self.extent.rows, SIDE) {
                let top = rows.start.min(rows.end - MAX_LANES);
                let extent = Extent::new(columns.len(), rows.end - top);
                // SAFETY: the piece lies within the patch, and fits the square.
                unsafe {
                    let from = self.columns().from(columns.start, top);
                    microkernels.widen(dtype, from, square, extent);
                    microkernels.transpose(square, to.from(top, columns.start), extent);
                }
            }
        }
    }

    fn values<T>(&self, values: AnyMatrixPtr) -> MatrixPtr<T> {
        values.cast().from(self.corner.0, self.corner.1)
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
    // SAFETY: a patch lies within the block.
    for_patches(view, base, block, |patch| unsafe {
        let (from, to) = (patch.rows::<f32>(), patch.values::<f32>(values));
        let convert = |function| patch.convert(microkernels, function, from.cast(), to.cast());
        let Extent { rows, columns } = patch.extent;
        let can_widen = |len: usize| len >= MAX_LANES && from.start.cast::<u16>().is_aligned();
        match (view.dtype, patch.row_stride, patch.column_stride) {
            (DType::F32 | DType::I32, _, 1) => patch.copy(microkernels, from, to),
            (DType::F16 | DType::BF16, _, 1) if can_widen(columns) => {
                microkernels.widen(view.dtype, from.cast(), to, patch.extent);
            }
            (DType::F16 | DType::BF16, 1, 2..) if can_widen(rows) => {
                patch.widen_and_transpose(microkernels, view.dtype, to);
            }
            (DType::I8, _, 1) => convert(IntegerOp::FromI8),
            (DType::U8, _, 1) => convert(IntegerOp::FromU8),
            (DType::F32 | DType::I32, 1, 2..) => {
                microkernels.transpose(patch.columns(), to, Extent::new(columns, rows));
            }
            _ => with_stored!(view.dtype, load_patch(&patch, values)),
        }
    });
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
    for_patches(view, base, block, |patch| unsafe {
        let (from, to) = (patch.values::<f32>(values), patch.rows());
        let convert = |function| patch.convert(microkernels, function, from.cast(), to.cast());
        match (view.dtype, patch.row_stride, patch.column_stride) {
            (DType::F32 | DType::I32, _, 1) => patch.copy(microkernels, from, to),
            (DType::I8 | DType::U8, _, 1) => convert(IntegerOp::ToByte),
            (DType::I16 | DType::U16, _, 1) => convert(IntegerOp::ToI16),
            (DType::F32 | DType::I32, 1, _) => {
                microkernels.transpose(from, patch.columns(), patch.extent)
            }
            _ => with_stored!(view.dtype, store_patch(&patch, values)),
        }
    });
}

/// Writes the offsets of a block's elements as `i64`.
///
/// # Safety
/// `values` must hold the block.
pub unsafe fn offsets(view: &View, block: &Block, values: MatrixPtr<i64>) {
    for (row, index) in block.rows.clone().enumerate() {
        let start = view.offset + view.rows.offset(index);
        for run in view.columns.runs(block.columns.clone()) {
            for step in 0..run.len {
                let offset = start + run.offset + step as isize * view.columns.inner_stride();
                // SAFETY: the element is within the block.
                unsafe { *values.at(row, run.skipped + step) = offset as i64 };
            }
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

/// # Safety
/// As for [`load`].
unsafe fn load_patch<T: Element>(patch: &Patch, values: AnyMatrixPtr) {
    for row in 0..patch.extent.rows {
        // SAFETY: the row is within the patch.
        unsafe {
            let values = slice::from_raw_parts_mut(
                patch.values::<T::Wide>(values).at(row, 0),
                patch.extent.columns,
            );
            load_run(patch.rows::<T>().at(row, 0), patch.column_stride, values);
        }
    }
}

/// # Safety
/// As for [`store`].
unsafe fn store_patch<T: Element>(patch: &Patch, values: AnyMatrixPtr) {
    for row in 0..patch.extent.rows {
        let first = patch.rows::<T>().at(row, 0);
        // SAFETY: the row is within the patch.
        unsafe {
            let values = slice::from_raw_parts(
                patch.values::<T::Wide>(values).at(row, 0),
                patch.extent.columns,
            );
            if patch.column_stride == 1 {
                T::narrow_all(values, slice::from_raw_parts_mut(first, values.len()));
                continue;
            }
            for (step, &value) in (0..).zip(values) {
                *first.offset(step * patch.column_stride) = T::narrow(value);
            }
        }
    }
}
