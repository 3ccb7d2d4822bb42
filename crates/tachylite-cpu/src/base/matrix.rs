//! Strided matrices as raw pointers, which is how every inner loop takes its operands.
//!
//! Threads write interleaved parts of one tensor, which slices cannot express. So these are
//! pointers: making and moving one is safe, and whoever reads through it states why it is valid.

use std::ops::Range;

use crate::base::partition::hull;

/// The number of rows and columns that a microkernel works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    pub columns: usize,
}

impl Extent {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { rows, columns }
    }

    pub fn len(self) -> usize {
        self.rows * self.columns
    }

    /// The same elements as one row, if no matrix with these strides has gaps between its rows.
    pub fn flattened(self, strides: impl IntoIterator<Item = isize>) -> Self {
        match strides
            .into_iter()
            .all(|stride| stride == self.columns as isize)
        {
            true => Self::new(1, self.len()),
            false => self,
        }
    }
}

/// A rectangle of a matrix.
#[derive(Clone, Debug)]
pub struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Block {
    pub fn new(rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { rows, columns }
    }

    pub fn extent(&self) -> Extent {
        Extent::new(self.rows.len(), self.columns.len())
    }

    /// The least rectangle that holds both.
    pub fn hull(&self, other: &Self) -> Self {
        Self::new(
            hull(self.rows.clone(), other.rows.clone()),
            hull(self.columns.clone(), other.columns.clone()),
        )
    }

    /// The same rectangle, further down and to the right.
    pub fn shifted(&self, down: usize, right: usize) -> Self {
        let Self { rows, columns } = self;
        Self::new(
            rows.start + down..rows.end + down,
            columns.start + right..columns.end + right,
        )
    }
}

/// Rows of adjacent elements, a fixed distance apart. A stride of zero repeats one row.
pub struct MatrixPtr<T = f32> {
    pub start: *mut T,
    /// The distance from one row to the next, in elements.
    pub stride: isize,
}

impl<T> Clone for MatrixPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for MatrixPtr<T> {}

impl<T> MatrixPtr<T> {
    /// Rows of `columns` elements with nothing between them.
    #[inline(always)]
    pub fn dense(start: *mut T, columns: usize) -> Self {
        Self {
            start,
            stride: columns as isize,
        }
    }

    /// The address of an element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_offset(self.offset(row, column))
    }

    /// It wraps like the address, so that no build checks for overflow in an inner loop.
    #[inline(always)]
    fn offset(self, row: usize, column: usize) -> isize {
        (row as isize)
            .wrapping_mul(self.stride)
            .wrapping_add(column as isize)
    }

    /// The matrix that starts at an element.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self {
            start: self.at(row, column),
            ..self
        }
    }

    /// The same address and stride in elements, for elements of another type.
    #[inline(always)]
    pub fn cast<U>(self) -> MatrixPtr<U> {
        MatrixPtr {
            start: self.start.cast(),
            stride: self.stride,
        }
    }
}

/// Rows of elements whose type is known only at run time. The stride is still in elements.
pub type AnyMatrixPtr = MatrixPtr<()>;

impl AnyMatrixPtr {
    /// The matrix that starts at an element, given the size of one in bytes.
    #[inline(always)]
    pub fn skip(self, row: usize, column: usize, size: usize) -> Self {
        let bytes = self.offset(row, column).wrapping_mul(size as isize);
        Self {
            start: self.start.wrapping_byte_offset(bytes),
            ..self
        }
    }
}
