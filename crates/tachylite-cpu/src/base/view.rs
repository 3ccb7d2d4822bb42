//! Strided views of tensors at actual sizes, by axes or as matrices.

use tachylite_ir::{DType, Layout};

use super::axis::{Axis, Mode};
use super::matrix::{AnyMatrixPtr, Block, MatrixPtr};

/// An element type and actual sizes.
pub type Shaped = (DType, Vec<usize>);

/// A buffer of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Input(usize),
    Output(usize),
    /// A weight, by its position among the plan's.
    Weight(usize),
    /// A temporary, or an operand that a kernel stages for itself.
    Arena(usize),
    /// No buffer: the offsets themselves are the values.
    Nowhere,
}

/// Where each coordinate of a tensor lies.
#[derive(Clone, Debug)]
pub struct Access {
    pub place: Place,
    pub dtype: DType,
    pub offset: isize,
    pub axes: Vec<Axis>,
}

/// Which axes of a tensor make the rows of a matrix, and which the columns.
#[derive(Clone, Debug)]
pub struct Grouping {
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
}

/// A tensor seen as a matrix.
#[derive(Clone, Debug)]
pub struct View {
    pub place: Place,
    pub dtype: DType,
    pub offset: isize,
    pub rows: Axis,
    pub columns: Axis,
}

impl Grouping {
    /// The axes before `first_column` are the rows.
    pub fn split(first_column: usize, rank: usize) -> Self {
        Self {
            rows: (0..first_column).collect(),
            columns: (first_column..rank).collect(),
        }
    }

    /// The last axis is the columns.
    pub fn by_last_axis(rank: usize) -> Self {
        Self::split(rank.saturating_sub(1), rank)
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
        }
    }

    /// The last axis but one is the columns, so each matrix of a batch is transposed.
    pub fn transposed_matrices(rank: usize) -> Self {
        Self {
            rows: (0..rank - 2).chain([rank - 1]).collect(),
            columns: vec![rank - 2],
        }
    }
}

impl Access {
    pub fn new(place: Place, dtype: DType, layout: &Layout<i64>) -> Self {
        let axes = layout.axes.iter().map(|modes| {
            Axis::new(modes.iter().map(|mode| Mode {
                size: mode.size as usize,
                stride: mode.stride as isize,
            }))
        });
        Self {
            place,
            dtype,
            offset: layout.offset as isize,
            axes: axes.collect(),
        }
    }

    /// A whole buffer in row-major order.
    pub fn contiguous(place: Place, dtype: DType, shape: &[usize]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
        let axes = (0..shape.len()).map(|axis| Axis::linear(shape[axis], stride(axis)));
        Self {
            place,
            dtype,
            offset: 0,
            axes: axes.collect(),
        }
    }

    /// The given axes as one.
    pub fn join(&self, axes: impl IntoIterator<Item = usize>) -> Axis {
        Axis::join(axes.into_iter().map(|axis| &self.axes[axis]))
    }

    pub fn view(&self, grouping: &Grouping) -> View {
        View {
            place: self.place,
            dtype: self.dtype,
            offset: self.offset,
            rows: self.join(grouping.rows.iter().copied()),
            columns: self.join(grouping.columns.iter().copied()),
        }
    }
}

impl View {
    /// Whether rows are evenly spaced and each is adjacent elements, so that any block is a
    /// [`MatrixPtr`].
    pub fn is_row_major(&self) -> bool {
        self.columns.is_dense() && self.rows.stride().is_some()
    }

    /// Whether neighbours in memory are in the same column.
    pub fn is_transposed(&self) -> bool {
        self.rows.inner_stride() == 1 && self.columns.inner_stride().abs() > 1
    }

    /// The address of an element, in the buffer that starts at `base`.
    pub fn address(&self, base: *mut u8, row: usize, column: usize) -> *mut () {
        let offset = self.offset + self.rows.offset(row) + self.columns.offset(column);
        base.wrapping_offset(offset * self.dtype.bytes_for(1) as isize)
            .cast()
    }

    /// The transpose of the block where it lies, if its columns are evenly spaced and each is
    /// adjacent elements.
    pub fn transposed_matrix(&self, base: *mut u8, block: &Block) -> Option<AnyMatrixPtr> {
        let is_row_major = self.rows.inner_stride() == 1
            && self.rows.is_run(&block.rows)
            && self.columns.is_run(&block.columns);
        is_row_major.then(|| MatrixPtr {
            start: self.address(base, block.rows.start, block.columns.start),
            stride: self.columns.inner_stride(),
        })
    }

    /// The block where it lies, if its rows are evenly spaced and each is adjacent elements.
    pub fn matrix(&self, base: *mut u8, block: &Block) -> Option<AnyMatrixPtr> {
        let adjacent = self.columns.inner_stride() == 1 || block.columns.len() == 1;
        (adjacent && self.rows.is_run(&block.rows) && self.columns.is_run(&block.columns)).then(
            || MatrixPtr {
                start: self.address(base, block.rows.start, block.columns.start),
                stride: self.rows.inner_stride(),
            },
        )
    }
}
