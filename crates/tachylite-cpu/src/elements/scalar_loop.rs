//! A scalar function over a block, as a plain loop that the compiler vectorises.

use std::mem::MaybeUninit;
use std::slice;

use crate::base::matrix::{AnyMatrixPtr, Extent};
use crate::base::partition::pieces;
use crate::simd::autovectorizer::Autovectorizer;

/// The operands and the output of one operator. Whoever makes one promises that each matrix in use
/// holds the extent, and its methods must be called with the matrices' true types. The output may
/// be an operand, but may not overlap one in any other way.
#[derive(Clone, Copy)]
pub(super) struct ScalarLoop {
    pub autovectorizer: Autovectorizer,
    pub operands: [AnyMatrixPtr; 3],
    pub output: AnyMatrixPtr,
    pub extent: Extent,
}

/// Computes some adjacent results from adjacent operands, none of which overlaps them.
type Run<'a> = &'a dyn Fn(&[*mut (); 3], *mut (), usize);

impl ScalarLoop {
    /// Cuts the block into runs. `sizes` are those of an element of each operand and of the output.
    ///
    /// # Safety
    /// The sizes must be the matrices' own.
    #[inline(never)]
    unsafe fn for_runs(&self, sizes: &[usize; 4], run: Run<'_>) {
        const BUFFERED: usize = 512;

        let ([x, y, z], [x_size, y_size, z_size, _]) = (self.operands, *sizes);
        let operands = |row, column| {
            let at = |matrix: AnyMatrixPtr, size| matrix.skip(row, column, size).start;
            [at(x, x_size), at(y, y_size), at(z, z_size)]
        };
        let output = |row, column| self.output.skip(row, column, sizes[3]).start;
        if (self.operands.iter()).all(|operand| operand.start != self.output.start) {
            for row in 0..self.extent.rows {
                run(&operands(row, 0), output(row, 0), self.extent.columns);
            }
            return;
        }
        let mut buffer = MaybeUninit::<[u64; BUFFERED]>::uninit();
        let buffer = buffer.as_mut_ptr().cast();
        for row in 0..self.extent.rows {
            for piece in pieces(0..self.extent.columns, BUFFERED) {
                run(&operands(row, piece.start), buffer, piece.len());
                let output = output(row, piece.start).cast::<u8>();
                // SAFETY: the piece is within the extent, and has just been written to the buffer.
                unsafe { output.copy_from_nonoverlapping(buffer.cast(), piece.len() * sizes[3]) };
            }
        }
    }

    /// # Safety
    /// `X`, `Y`, `Z` and `R` must be the types of the operands and of the output. An operand that
    /// is not in use has the type `()`.
    #[inline(always)]
    pub unsafe fn ternary<X: Copy, Y: Copy, Z: Copy, R>(
        &self,
        function: impl Fn(X, Y, Z) -> R + Copy,
    ) {
        let autovectorizer = self.autovectorizer;
        let run = move |&[x, y, z]: &[*mut (); 3], output: *mut (), len| {
            // SAFETY: a run is within the extent, and its output overlaps nothing.
            let output = unsafe { slice::from_raw_parts_mut(output.cast::<R>(), len) };
            autovectorizer.run(
                output,
                #[inline(always)]
                move |output| {
                    for (column, result) in output.iter_mut().enumerate() {
                        // SAFETY: the operands are as long as the output.
                        *result = unsafe {
                            function(
                                *x.cast::<X>().add(column),
                                *y.cast::<Y>().add(column),
                                *z.cast::<Z>().add(column),
                            )
                        };
                    }
                },
            );
        };
        let sizes = [
            size_of::<X>(),
            size_of::<Y>(),
            size_of::<Z>(),
            size_of::<R>(),
        ];
        // SAFETY: the caller vouches for the types.
        unsafe { self.for_runs(&sizes, &run) }
    }

    /// # Safety
    /// `T` and `R` must be the types of the operand and of the output.
    #[inline(always)]
    pub unsafe fn unary<T: Copy, R>(&self, function: impl Fn(T) -> R + Copy) {
        // SAFETY: the caller vouches for the types.
        unsafe {
            self.ternary(
                #[inline(always)]
                move |x, (), ()| function(x),
            )
        }
    }

    /// # Safety
    /// `T` and `R` must be the types of the operands and of the output.
    #[inline(always)]
    pub unsafe fn binary<T: Copy, R>(&self, function: impl Fn(T, T) -> R + Copy) {
        // SAFETY: the caller vouches for the types.
        unsafe {
            self.ternary(
                #[inline(always)]
                move |x, y, ()| function(x, y),
            )
        }
    }

    /// For the functions of one or two operands that no vector can compute. They share one loop.
    ///
    /// # Safety
    /// `T` must be the type of the first two operands, and of the output.
    pub unsafe fn call<T: Copy>(&self, function: &dyn Fn(T, T) -> T) {
        let [x, y, output] =
            [self.operands[0], self.operands[1], self.output].map(AnyMatrixPtr::cast::<T>);
        for row in 0..self.extent.rows {
            for column in 0..self.extent.columns {
                // SAFETY: the element is within the extent.
                unsafe {
                    *output.at(row, column) = function(*x.at(row, column), *y.at(row, column))
                };
            }
        }
    }

    /// Copies the first operand, whose elements have `size` bytes and need not be aligned.
    ///
    /// # Safety
    /// The elements of the output must be as large.
    pub unsafe fn copy(&self, size: usize) {
        for row in 0..self.extent.rows {
            let [from, to] = [self.operands[0], self.output]
                .map(|rows| rows.skip(row, 0, size).start.cast::<u8>());
            // SAFETY: the row is within the extent.
            unsafe { to.copy_from(from, self.extent.columns * size) };
        }
    }

    /// Whether any element of the first two operands passes a test.
    ///
    /// # Safety
    /// `T` must be their type.
    pub unsafe fn any<T: Copy>(&self, test: impl Fn(T) -> bool + Copy) -> bool {
        self.operands[..2].iter().any(|operand| {
            (0..self.extent.rows).any(|row| {
                // SAFETY: the row is within the extent.
                let row = unsafe {
                    slice::from_raw_parts(operand.cast::<T>().at(row, 0), self.extent.columns)
                };
                self.autovectorizer.any(row, test)
            })
        })
    }
}
