//! Determinants, by Gaussian elimination with partial pivoting on a copy of each matrix.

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

struct Determinants {
    /// Both are contiguous.
    matrices: Access,
    output: Access,
    size: usize,
    items: Split,
    copy: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    let matrices = binder.native_operand(0, |access| Axis::join(&access.axes).is_dense())?;
    let (items, size) = (
        binder.shape.iter().product(),
        matrices.axes[binder.shape.len()].len(),
    );
    let launch = Determinants {
        output: binder.store(0)?,
        size,
        items: Split::into_parts(items, 1, binder.chunks_for([items, size, size, size + 64])),
        copy: binder.values(matrices.dtype, size * size),
        matrices,
    };
    binder.push(launch);
    Ok(())
}

fn eliminate<T: Float>(matrix: &mut [T], size: usize, frame: &Frame<'_>) -> T {
    let (zero, mut product) = (T::from(0.0), T::from(1.0));
    for step in (0..size).take_while(|_| !frame.is_cancelled()) {
        let (top, below) = matrix[step * size..].split_at_mut(size);
        let magnitude = |row: &[T]| {
            if row[step] < zero {
                -row[step]
            } else {
                row[step]
            }
        };
        let (mut best, mut largest) = (None, magnitude(top));
        for row in below.chunks_exact_mut(size) {
            if magnitude(row) > largest {
                largest = magnitude(row);
                best = Some(row);
            }
        }
        if let Some(best) = best {
            top[step..].swap_with_slice(&mut best[step..]);
            product = -product;
        }
        product = product.times(top[step]);
        let pivot = if top[step] == zero {
            T::from(1.0)
        } else {
            top[step]
        };
        // Columns that are done with fill the first vector up.
        let first = (step + 1) & !3;
        for row in below.chunks_exact_mut(size) {
            let factor = row[step] / pivot;
            for (element, &above) in row[first..].iter_mut().zip(&top[first..]) {
                *element = *element - factor.times(above);
            }
        }
    }
    product
}

impl Determinants {
    /// # Safety
    /// As for [`Launch::run`], and `T` must be the matrices' type.
    unsafe fn run_as<T: Float>(&self, worker: &Worker<'_>, chunk: usize) {
        let (len, copy) = (self.size * self.size, worker.scratch(self.copy).cast::<T>());
        let [matrices, output] = [&self.matrices, &self.output]
            .map(|access| worker.element::<T>(access.place, access.offset));
        for item in self.items.part(chunk) {
            // SAFETY: the item is this chunk's, and the slot holds a matrix.
            unsafe {
                copy.copy_from_nonoverlapping(matrices.add(item * len), len);
                let matrix = slice::from_raw_parts_mut(copy, len);
                *output.add(item) = eliminate(matrix, self.size, worker.frame);
            }
        }
    }
}

impl Launch for Determinants {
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
