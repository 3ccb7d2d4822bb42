//! Requantisation: an accumulator machine that takes the integer sums of a quantised layer through
//! a list of steps, a few vectors at a time, without their leaving the registers.

use super::elementwise::{Dequantizer, Quantizer};
use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// The rows that take each step together, which is enough to hide the choosing of the next.
const ROWS: usize = 8;

/// The second operand of a step. A number is a position among the matrices of words.
#[derive(Clone, Copy)]
pub enum Source {
    Constant(f32),
    /// A matrix of one column.
    PerRow(usize),
    /// A matrix of one row.
    PerColumn(usize),
    PerElement(usize),
}

/// What happens next to the accumulator, which holds `i32` or `f32`.
pub enum RequantizeStep {
    IntegerAdd(Source),
    IntegerSub(Source),
    ToFloat,
    Add(Source),
    Sub(Source),
    Mul(Source),
    Div(Source),
    /// To an `i32`. The quantiser has no divisor.
    Quantize(Quantizer),
    /// The lowest byte becomes its entry in the table.
    LookUp(Box<[u8; 256]>),
    /// Adds the numbers that a matrix of `u8` codes stands for.
    AddCodes(usize, Dequantizer),
    StoreBytes(usize),
    StoreWords(usize),
}

/// # Safety
/// The sums and every matrix that a step names must cover the extent, as that step reads it.
#[inline(always)]
pub(super) unsafe fn requantize<S: Simd>(
    simd: S,
    steps: &[RequantizeStep],
    matrices: &[AnyMatrixPtr],
    sums: MatrixPtr,
    extent: Extent,
) {
    let mut top = 0;
    // SAFETY: every row, and every lane in use, is within the extent.
    unsafe {
        while top + 2 < extent.rows {
            // A short group repeats its last row, which gets the same results twice.
            let rows: [_; ROWS] = std::array::from_fn(|row| (top + row).min(extent.rows - 1));
            for_vectors!(S, extent.columns, |column, lanes| {
                run(simd, steps, matrices, sums, (rows, column), lanes);
            });
            top += ROWS;
        }
        for row in top..extent.rows {
            for_vectors!(S, extent.columns, |column, lanes| {
                run(simd, steps, matrices, sums, ([row], column), lanes);
            });
        }
    }
}

/// Takes one vector of each row through all the steps.
///
/// # Safety
/// As for [`requantize`], and the lanes must be within the extent.
#[inline(always)]
unsafe fn run<S: Simd, const ROWS: usize>(
    simd: S,
    steps: &[RequantizeStep],
    matrices: &[AnyMatrixPtr],
    sums: MatrixPtr,
    (rows, column): ([usize; ROWS], usize),
    lanes: usize,
) {
    let mut values = [simd.splat(0.0); ROWS];
    macro_rules! each {
        (|$value:pat_param, $row:pat_param| $next:expr) => {
            for index in 0..ROWS {
                let ($value, $row) = (values[index], rows[index]);
                values[index] = $next;
            }
        };
    }
    macro_rules! combine {
        ($source:expr, $function:path) => {
            match $source {
                Source::Constant(other) => each!(|value, _| $function(value, simd.splat(other))),
                Source::PerRow(matrix) => {
                    let matrix = matrices[matrix].cast::<f32>();
                    each!(|value, row| $function(value, simd.splat(*matrix.at(row, 0))));
                }
                Source::PerColumn(matrix) => {
                    let other =
                        simd.load_first(matrices[matrix].cast::<f32>().at(0, column), lanes);
                    each!(|value, _| $function(value, other));
                }
                Source::PerElement(matrix) => {
                    let matrix = matrices[matrix].cast::<f32>();
                    each!(|value, row| {
                        $function(value, simd.load_first(matrix.at(row, column), lanes))
                    });
                }
            }
        };
    }
    // SAFETY: the caller vouches for the elements.
    unsafe {
        each!(|_, row| simd.load_first(sums.at(row, column), lanes));
        for step in steps {
            match *step {
                RequantizeStep::IntegerAdd(source) => combine!(source, Vector::integer_add),
                RequantizeStep::IntegerSub(source) => combine!(source, Vector::integer_sub),
                RequantizeStep::ToFloat => each!(|value, _| value.integer_to_float()),
                RequantizeStep::Add(source) => combine!(source, std::ops::Add::add),
                RequantizeStep::Sub(source) => combine!(source, std::ops::Sub::sub),
                RequantizeStep::Mul(source) => combine!(source, std::ops::Mul::mul),
                RequantizeStep::Div(source) => combine!(source, std::ops::Div::div),
                RequantizeStep::Quantize(quantizer) => {
                    if quantizer.is_signed() {
                        each!(|value, _| quantizer.without_nan(value));
                    }
                    each!(|value, _| quantizer.code(value));
                }
                RequantizeStep::LookUp(ref table) => each!(|value, _| simd.look_up(table, value)),
                RequantizeStep::AddCodes(matrix, dequantizer) => {
                    let matrix = matrices[matrix].cast::<u8>();
                    each!(|value, row| {
                        let codes = simd.load_bytes(matrix.at(row, column), lanes);
                        value + dequantizer.apply(codes.integer_to_float())
                    });
                }
                RequantizeStep::StoreBytes(matrix) => {
                    let matrix = matrices[matrix].cast::<u8>();
                    for index in 0..ROWS {
                        simd.store_bytes(matrix.at(rows[index], column), lanes, values[index]);
                    }
                }
                RequantizeStep::StoreWords(matrix) => {
                    let matrix = matrices[matrix].cast::<f32>();
                    for index in 0..ROWS {
                        simd.store_first(matrix.at(rows[index], column), lanes, values[index]);
                    }
                }
            }
        }
    }
}
