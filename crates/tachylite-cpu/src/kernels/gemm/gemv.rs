//! GEMV: a block of very few rows, taken one row at a time where that saves packing or
//! decompressing the RHS.

use tachylite_ir::{DType, Reduction};

use super::rhs::{PackedRhs, Rhs};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Code, Compressed, Indirection, Microkernels, PostOps};

fn takes_limbs(form: Compressed, microkernels: &dyn Microkernels) -> bool {
    form.code == Code::Nibble && microkernels.has_int4_gemv()
}

/// Up to this many rows, decoding compressed weights anew for each is quicker than decompressing
/// them.
pub fn max_compressed_rows(form: Compressed, microkernels: &dyn Microkernels) -> usize {
    match takes_limbs(form, microkernels) {
        true => 8,
        false => 2,
    }
}

/// Computes a block if a GEMV suits it. Returns whether it did.
///
/// # Safety
/// As for [`ActiveDriver::multiply`](super::driver::ActiveDriver::multiply). There must be a single
/// tap of `k > 0` floats, and `limbs` must have room for the limbs of one row.
pub unsafe fn try_multiply(
    worker: &Worker<'_>,
    (taps, k): (Indirection, usize),
    rhs: &Rhs<'_>,
    extent: Extent,
    post_ops: &PostOps,
    limbs: Slot<f32>,
) -> bool {
    let (microkernels, size) = (worker.microkernels, Extent::new(k, extent.columns));
    // SAFETY: the indirection buffer has an address for each row of the extent.
    let input = |row: usize| unsafe { *taps.table.at(0, row) }.wrapping_add(taps.offset);
    match *rhs {
        Rhs::Unpacked { view, corner } if extent.rows == 1 && view.dtype == DType::F32 => {
            let block = Block::new(0..k, 0..extent.columns).shifted(corner.0, corner.1);
            let base = worker.base(view.place);
            // SAFETY: the row has `k` elements, and the block is within the view.
            unsafe {
                match (
                    view.matrix(base, &block),
                    view.transposed_matrix(base, &block),
                ) {
                    (Some(matrix), _) => microkernels.gemv(input(0), matrix.cast(), size, post_ops),
                    (_, Some(transpose)) => {
                        microkernels.gemv_transposed(input(0), transpose.cast(), size, post_ops)
                    }
                    _ => return false,
                }
            }
        }
        Rhs::Packed(PackedRhs {
            compression: Some(form),
            start,
            ..
        }) => {
            // Offsets meet the sum of a block apart from the codes, which would make NaN of an
            // infinity.
            let is_finite = |row: usize| {
                let (row, mut sum) = (MatrixPtr::dense(input(row).cast_mut(), k), 0.0_f32);
                // SAFETY: the row has `k` elements, and is only read.
                unsafe {
                    microkernels.reduce_rows(Reduction::Sum, row, &mut sum, Extent::new(1, k))
                };
                sum.is_finite()
            };
            if extent.rows > max_compressed_rows(form, microkernels)
                || (form.has_offsets && !(0..extent.rows).all(is_finite))
            {
                return false;
            }
            let (takes_limbs, limbs) = (takes_limbs(form, microkernels), worker.scratch(limbs));
            for row in 0..extent.rows {
                let post_ops = post_ops.from(row, 0);
                // SAFETY: the row and the panels are the block's, and there is room for the limbs.
                unsafe {
                    match takes_limbs && microkernels.write_limbs(form, input(row), k, limbs) {
                        true => microkernels.gemv_int4(form, limbs, start, size, &post_ops),
                        false => {
                            microkernels.gemv_compressed(form, input(row), start, size, &post_ops)
                        }
                    }
                }
            }
        }
        _ => return false,
    }
    true
}
