//! A plain loop over a block, which the compiler vectorises as it can.

use std::slice;

use super::compute_type::Element;
use crate::base::matrix::{AnyMatrixPtr, Extent};
use crate::base::partition::pieces;

/// The operands and the output of one operator. Whoever makes one promises that each matrix in use
/// holds the extent, and its methods must be called with the matrices' true compute types.
#[derive(Clone, Copy)]
pub(super) struct ScalarLoop {
    pub operands: [AnyMatrixPtr; 3],
    pub output: AnyMatrixPtr,
    pub extent: Extent,
}

impl ScalarLoop {
    /// # Safety
    /// `R` must be the output's compute type.
    #[inline(always)]
    unsafe fn each<R>(self, value: impl Fn(usize, usize) -> R) {
        for row in 0..self.extent.rows {
            for column in 0..self.extent.columns {
                // SAFETY: the element is within the extent.
                unsafe { *self.output.cast::<R>().at(row, column) = value(row, column) };
            }
        }
    }

    /// # Safety
    /// `T` must be the operand's compute type, and the element within the extent.
    #[inline(always)]
    unsafe fn get<T: Copy>(self, operand: usize, row: usize, column: usize) -> T {
        // SAFETY: the caller vouches for the type and the element.
        unsafe { *self.operands[operand].cast::<T>().at(row, column) }
    }

    /// # Safety
    /// `T` and `R` must be the compute types of the operand and of the output.
    pub unsafe fn unary<T: Copy, R>(self, function: impl Fn(T) -> R) {
        // SAFETY: the caller vouches for the types.
        unsafe { self.each(move |row, column| function(self.get(0, row, column))) }
    }

    /// # Safety
    /// `T` and `R` must be the compute types of the operands and of the output.
    pub unsafe fn binary<T: Copy, R>(self, function: impl Fn(T, T) -> R) {
        // SAFETY: the caller vouches for the types.
        unsafe {
            self.each(move |row, column| {
                function(self.get(0, row, column), self.get(1, row, column))
            })
        }
    }

    /// Rounds `f32` to the precision of a 16-bit float, many at a time.
    ///
    /// # Safety
    /// The operand and the output must be `f32`.
    pub unsafe fn round_to<T: Element<Wide = f32> + Default>(self) {
        let mut narrow = [T::default(); 256];
        for row in 0..self.extent.rows {
            for piece in pieces(0..self.extent.columns, narrow.len()) {
                let [from, to] = [self.operands[0], self.output]
                    .map(|matrix| matrix.cast::<f32>().at(row, piece.start));
                let narrow = &mut narrow[..piece.len()];
                // SAFETY: the piece is within the extent, and is read before it is written.
                unsafe {
                    T::narrow_all(slice::from_raw_parts(from, piece.len()), narrow);
                    T::widen_all(narrow, slice::from_raw_parts_mut(to, piece.len()));
                }
            }
        }
    }

    /// # Safety
    /// The condition must be a truth value, and the rest as wide as `T`.
    pub unsafe fn select<T: Copy>(self) {
        // SAFETY: the caller vouches for the types.
        unsafe {
            self.each(|row, column| {
                let operand = if self.get::<f32>(0, row, column) == 0.0 {
                    2
                } else {
                    1
                };
                self.get::<T>(operand, row, column)
            });
        }
    }
}
