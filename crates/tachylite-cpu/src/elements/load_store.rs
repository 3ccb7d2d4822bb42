//! Moving a block between any view of memory and rows of lanes.

use std::slice;

use tachylite_ir::DType;

use super::compute_type::Stored;
use super::with_stored;
use crate::base::axis::Run;
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::view::View;
use crate::microkernels::{IntegerOp, Microkernels};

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
    /// Both strips must hold the patch, in the types that the function has there.
    unsafe fn convert(
        &self,
        microkernels: &dyn Microkernels,
        function: IntegerOp,
        from: AnyMatrixPtr,
        to: AnyMatrixPtr,
    ) {
        let extent = self.extent.flattened([from.stride, to.stride]);
        // SAFETY: the contract is the same.
        unsafe { microkernels.words(function, [from; 2], to, extent) }
    }

    /// # Safety
    /// Both strips must hold the patch.
    unsafe fn copy(&self, microkernels: &dyn Microkernels, from: MatrixPtr, to: MatrixPtr) {
        // SAFETY: the contract is the same.
        unsafe { microkernels.copy(from, to, self.extent.flattened([from.stride, to.stride])) }
    }

    fn lanes<T>(&self, lanes: AnyMatrixPtr) -> MatrixPtr<T> {
        lanes.cast().from(self.corner.0, self.corner.1)
    }
}

/// Reads a block of the buffer at `base` into lanes.
///
/// # Safety
/// The block must lie within the view, the view within the buffer, and `lanes` must hold the block.
pub unsafe fn load(
    microkernels: &dyn Microkernels,
    view: &View,
    base: *mut u8,
    block: &Block,
    lanes: AnyMatrixPtr,
) {
    // SAFETY: a patch lies within the block.
    for_patches(view, base, block, |patch| unsafe {
        let (from, to) = (patch.rows(), patch.lanes::<f32>(lanes));
        let convert = |function| patch.convert(microkernels, function, from.cast(), to.cast());
        let Extent { rows, columns } = patch.extent;
        match (view.dtype, patch.row_stride, patch.column_stride) {
            (DType::F32 | DType::I32, _, 1) => patch.copy(microkernels, from, to),
            (DType::I8, _, 1) => convert(IntegerOp::FromI8),
            (DType::U8, _, 1) => convert(IntegerOp::FromU8),
            (DType::F32 | DType::I32, 1, 2..) => {
                microkernels.transpose(patch.columns(), to, Extent::new(columns, rows));
            }
            _ => with_stored!(view.dtype, load_patch(&patch, lanes)),
        }
    });
}

/// Writes lanes to a block of the buffer at `base`.
///
/// # Safety
/// As for [`load`], and no other thread may use those elements.
pub unsafe fn store(
    microkernels: &dyn Microkernels,
    view: &View,
    base: *mut u8,
    block: &Block,
    lanes: AnyMatrixPtr,
) {
    // SAFETY: a patch lies within the block.
    for_patches(view, base, block, |patch| unsafe {
        let (from, to) = (patch.lanes::<f32>(lanes), patch.rows());
        let convert = |function| patch.convert(microkernels, function, from.cast(), to.cast());
        match (view.dtype, patch.row_stride, patch.column_stride) {
            (DType::F32 | DType::I32, _, 1) => patch.copy(microkernels, from, to),
            (DType::I8 | DType::U8, _, 1) => convert(IntegerOp::ToByte),
            (DType::I16 | DType::U16, _, 1) => convert(IntegerOp::ToI16),
            (DType::F32 | DType::I32, 1, _) => {
                microkernels.transpose(from, patch.columns(), patch.extent)
            }
            _ => with_stored!(view.dtype, store_patch(&patch, lanes)),
        }
    });
}

/// Writes the offsets of a block's elements to `i64` lanes.
///
/// # Safety
/// `lanes` must hold the block.
pub unsafe fn offsets(view: &View, block: &Block, lanes: MatrixPtr<i64>) {
    for (row, index) in block.rows.clone().enumerate() {
        let start = view.offset + view.rows.offset(index);
        for run in view.columns.runs(block.columns.clone()) {
            for step in 0..run.len {
                let offset = start + run.offset + step as isize * view.columns.inner_stride();
                // SAFETY: the element is within the block.
                unsafe { *lanes.at(row, run.skipped + step) = offset as i64 };
            }
        }
    }
}

/// Widens evenly spaced elements, which need not be aligned.
///
/// # Safety
/// There must be an element for each lane.
#[inline]
pub unsafe fn load_run<T: Stored>(first: *const T, stride: isize, lanes: &mut [T::Wide]) {
    // SAFETY: each read is of one of the caller's elements.
    unsafe {
        match stride {
            0 => lanes.fill(first.read_unaligned().widen()),
            1 if first.is_aligned() => {
                T::widen_all(slice::from_raw_parts(first, lanes.len()), lanes)
            }
            _ => {
                for (step, lane) in (0..).zip(lanes) {
                    *lane = first.offset(step * stride).read_unaligned().widen();
                }
            }
        }
    }
}

/// # Safety
/// As for [`load`].
unsafe fn load_patch<T: Stored>(patch: &Patch, lanes: AnyMatrixPtr) {
    for row in 0..patch.extent.rows {
        // SAFETY: the row is within the patch.
        unsafe {
            let lanes = slice::from_raw_parts_mut(
                patch.lanes::<T::Wide>(lanes).at(row, 0),
                patch.extent.columns,
            );
            load_run(patch.rows::<T>().at(row, 0), patch.column_stride, lanes);
        }
    }
}

/// # Safety
/// As for [`store`].
unsafe fn store_patch<T: Stored>(patch: &Patch, lanes: AnyMatrixPtr) {
    for row in 0..patch.extent.rows {
        let first = patch.rows::<T>().at(row, 0);
        // SAFETY: the row is within the patch.
        unsafe {
            let lanes = slice::from_raw_parts(
                patch.lanes::<T::Wide>(lanes).at(row, 0),
                patch.extent.columns,
            );
            if patch.column_stride == 1 {
                T::narrow_all(lanes, slice::from_raw_parts_mut(first, lanes.len()));
                continue;
            }
            for (step, &lane) in (0..).zip(lanes) {
                *first.offset(step * patch.column_stride) = T::narrow(lane);
            }
        }
    }
}
