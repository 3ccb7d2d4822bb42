//! GEMV: a block of very few rows, for which the RHS is neither packed nor decompressed.

use tachylite_ir::{DType, Reduction};

use super::rhs::{PackedRhs, Rhs};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::kernels::binder::Binder;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Code, Compressed, Indirection, Limbs, Microkernels, PostOps, limbs_len};

/// Up to this many rows, decoding compressed weights to floats anew for each is quicker than
/// decompressing them.
const MAX_FLOAT_ROWS: usize = 2;

/// The most rows that a GEMV takes as limbs.
pub fn max_limb_rows(form: Compressed, microkernels: &dyn Microkernels) -> usize {
    match form.code {
        Code::Nibble => microkernels.int4_gemv_rows(),
        _ => 0,
    }
}

/// The most rows that a GEMV takes.
pub fn max_compressed_rows(form: Compressed, microkernels: &dyn Microkernels) -> usize {
    max_limb_rows(form, microkernels).max(MAX_FLOAT_ROWS)
}

/// The words of scratch memory for the limbs of an input of at most this size.
pub fn limbs_room(binder: &Binder<'_>, input: Extent) -> usize {
    binder.compression.map_or(0, |form| {
        input.rows.min(max_limb_rows(form, binder.microkernels)) * limbs_len(form, input.columns)
    })
}

/// Computes a block if a GEMV suits it. Returns whether it did.
///
/// # Safety
/// As for [`ActiveDriver::multiply`](super::driver::ActiveDriver::multiply). There must be a single
/// tap of `k > 0` floats, and `limbs` must have the [`limbs_room`] for the block.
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
            panels,
            ..
        }) => {
            let limbs = Limbs {
                start: worker.scratch(limbs),
                extent: Extent::new(extent.rows, k),
                form,
            };
            // SAFETY: the rows and the panels are the block's, and there is room for the limbs.
            unsafe {
                if extent.rows <= max_limb_rows(form, microkernels)
                    && (0..extent.rows).all(|row| microkernels.write_limbs(limbs, row, input(row)))
                {
                    microkernels.gemv_int4(limbs, start, extent.columns, post_ops);
                    return true;
                }
            }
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
            if extent.rows > MAX_FLOAT_ROWS
                || (form.has_offsets() && !(0..extent.rows).all(is_finite))
            {
                return false;
            }
            // A later row finds the panel in the cache.
            for columns in pieces(0..extent.columns, panels.width) {
                let panel = start.wrapping_add(panels.offset(0, columns.start));
                for row in 0..extent.rows {
                    let size = Extent::new(k, columns.len());
                    let post_ops = post_ops.from(row, columns.start);
                    // SAFETY: the row and the panel are the block's.
                    unsafe {
                        microkernels.gemv_compressed(form, input(row), panel, size, &post_ops)
                    };
                }
            }
        }
        _ => return false,
    }
    true
}
