//! Determinants and inverses, by Gaussian elimination with partial pivoting on a copy of each
//! matrix. For an inverse the identity lies beside it, and the rows above a pivot are cleared too.

use std::ops::{Div, Neg, Sub};
use std::slice;

use tachylite_ir::{DType, Result};

use super::binder::Binder;
use super::launch::Launch;
use super::worker::{Frame, Slot, Worker};
use crate::base::axis::Axis;
use crate::base::partition::Split;
use crate::base::view::Access;
use crate::elements::Number;

trait Float: Number + From<f32> + Neg<Output = Self> + Sub<Output = Self> + Div<Output = Self> {}

impl Float for f32 {}
impl Float for f64 {}

struct Elimination {
    /// Both are contiguous.
    matrices: Access,
    output: Access,
    size: usize,
    inverts: bool,
    items: Split,
    copy: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, inverts: bool) -> Result<()> {
    let matrices = binder.native_operand(0, |access| Axis::join(&access.axes).is_dense())?;
    let rank = matrices.axes.len();
    let (items, size) = (
        matrices.join(0..rank - 2).len(),
        matrices.axes[rank - 1].len(),
    );
    let launch = Elimination {
        output: binder.store(0)?,
        size,
        inverts,
        items: Split::into_parts(items, 1, binder.chunks_for([items, size, size, size + 64])),
        copy: binder.values(matrices.dtype, size * size * (1 + usize::from(inverts))),
        matrices,
    };
    binder.push(launch);
    Ok(())
}

/// Gives the determinant of the first `size` columns. If there are more, those become the identity.
fn eliminate<T: Float>(matrix: &mut [T], size: usize, width: usize, frame: &Frame<'_>) -> T {
    let (zero, one) = (T::from(0.0), T::from(1.0));
    let mut product = one;
    for step in (0..size).take_while(|_| !frame.is_cancelled()) {
        let (above, rest) = matrix.split_at_mut(step * width);
        let (top, below) = rest.split_at_mut(width);
        let magnitude = |row: &[T]| {
            if row[step] < zero {
                -row[step]
            } else {
                row[step]
            }
        };
        let (mut best, mut largest) = (None, magnitude(top));
        for row in below.chunks_exact_mut(width) {
            if magnitude(row) > largest {
                largest = magnitude(row);
                best = Some(row);
            }
        }
        if let Some(best) = best {
            top.swap_with_slice(best);
            product = -product;
        }
        let mut pivot = top[step];
        product = product.times(pivot);
        // Columns that are done with fill up the first vector.
        let first = (step + 1) & !3;
        let above = if width > size {
            top[first..]
                .iter_mut()
                .for_each(|element| *element = *element / pivot);
            pivot = one;
            above
        } else {
            pivot = if pivot == zero { one } else { pivot };
            &mut []
        };
        for rows in [above, below] {
            for row in rows.chunks_exact_mut(width) {
                let factor = row[step] / pivot;
                for (element, &other) in row[first..].iter_mut().zip(&top[first..]) {
                    *element = *element - factor.times(other);
                }
            }
        }
    }
    product
}

impl Elimination {
    /// # Safety
    /// As for [`Launch::run`], and `T` must be the matrices' type.
    unsafe fn run_as<T: Float>(&self, worker: &Worker<'_>, chunk: usize) {
        let (size, width) = (self.size, self.size * (1 + usize::from(self.inverts)));
        let [matrices, output] = [&self.matrices, &self.output]
            .map(|access| worker.element::<T>(access.place, access.offset));
        for item in self.items.part(chunk) {
            let start = |row: usize| (item * size + row) * size;
            // SAFETY: the item is this chunk's, and the slot holds its rows at that width.
            unsafe {
                let copy =
                    slice::from_raw_parts_mut(worker.scratch(self.copy).cast::<T>(), size * width);
                copy.fill(T::from(0.0));
                for row in 0..size {
                    (copy[row * width..].as_mut_ptr())
                        .copy_from_nonoverlapping(matrices.add(start(row)), size);
                    if self.inverts {
                        copy[row * width + size + row] = T::from(1.0);
                    }
                }
                let determinant = eliminate(copy, size, width, worker.frame);
                if !self.inverts {
                    *output.add(item) = determinant;
                    continue;
                }
                for row in 0..size {
                    (output.add(start(row)))
                        .copy_from_nonoverlapping(copy[row * width + size..].as_ptr(), size);
                }
            }
        }
    }
}

impl Launch for Elimination {
    fn chunks(&self) -> usize {
        self.items.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        // SAFETY: the operator takes only these two types.
        unsafe {
            match self.matrices.dtype {
                DType::F32 => self.run_as::<f32>(worker, chunk),
                _ => self.run_as::<f64>(worker, chunk),
            }
        }
    }
}
