//! Naive matmul, convolution and pooling, a row at a time, for the types that have no microkernel:
//! `f64` and wide integers.

use std::slice;

use tachylite_ir::{DType, Reduction, Result, Scalar, ScalarOp, bail};

use super::algorithm::Algorithm;
use super::binder::Binder;
use super::contraction::{Contraction, Weights};
use super::elementwise::ELEMENT_COST;
use super::expr::Epilogue;
use super::launch::Launch;
use super::worker::{Slot, Worker};
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Grouping, View};
use crate::base::window::Windowed;
use crate::elements::{self, ComputeType};

enum Operation {
    Contraction(Box<Contraction>, View),
    Pool(Windowed, Reduction),
}

struct Naive {
    operation: Operation,
    /// The type of the result.
    dtype: DType,
    /// The rows of every item of the batch.
    rows: Split,
    columns: usize,
    epilogue: Epilogue,
    buffer: Slot<()>,
    /// Room for a row of integer sums.
    sums: Slot<i64>,
}

pub fn contraction(binder: &mut Binder<'_>, contraction: Contraction) -> Result<()> {
    let Weights::Unpacked(weights) = &contraction.weights else {
        bail!(Internal, "naive loops cannot read packed weights");
    };
    let (weights, columns) = (weights.clone(), contraction.columns);
    let terms = contraction.input.window.taps() * contraction.depth;
    let grouping = Grouping::by_last_axis(binder.shape.len());
    bind(
        binder,
        Operation::Contraction(Box::new(contraction), weights),
        &grouping,
        columns,
        terms,
    )
}

/// The columns of the grouping are the channels.
pub fn pool(
    binder: &mut Binder<'_>,
    input: Windowed,
    grouping: &Grouping,
    reduction: Reduction,
) -> Result<()> {
    let (columns, terms) = (
        grouping
            .columns
            .iter()
            .map(|&axis| binder.shape[axis])
            .product(),
        input.window.taps(),
    );
    bind(
        binder,
        Operation::Pool(input, reduction),
        grouping,
        columns,
        terms,
    )
}

fn bind(
    binder: &mut Binder<'_>,
    operation: Operation,
    grouping: &Grouping,
    columns: usize,
    terms: usize,
) -> Result<()> {
    binder.set_algorithm(Algorithm::Naive);
    let count: usize = binder.shape.iter().product();
    let chunks = binder.chunks_for([count, terms, ELEMENT_COST]);
    let epilogue = &binder.fused.epilogue;
    let anchor = epilogue
        .iter()
        .find(|(_, node, _)| matches!(node, tachylite_ir::Node::Anchor));
    let dtype = anchor.map_or(binder.fused.operands[0].dtype(), |(.., dtype)| dtype);
    let launch = Naive {
        operation,
        dtype,
        rows: Split::into_parts(count / columns, 1, chunks),
        columns,
        epilogue: Epilogue::new(binder, grouping)?,
        buffer: binder.values(dtype, columns),
        sums: binder.scratch(columns),
    };
    binder.push(launch);
    Ok(())
}

/// Calls `multiply` with the input and the weights of each tap of one row of one item of the batch.
fn for_taps<T>(
    worker: &Worker<'_>,
    (contraction, weights): (&Contraction, &View),
    (item, row): (usize, usize),
    multiply: impl Fn(*const T, MatrixPtr<T>, Extent),
) {
    let Contraction {
        input,
        depth,
        columns,
        ..
    } = contraction;
    let taps = input.window.taps();
    let corner = contraction.locate(item, &Block::new(0..0, 0..0), taps * depth);
    for tap in 0..taps {
        let Some(offset) = input.window.offset(row, tap) else {
            continue;
        };
        let values = worker.element::<T>(
            input.place,
            input.offset + contraction.batch.offset(item) + offset,
        );
        let top = corner.rows.start + tap * depth;
        let factors = MatrixPtr {
            start: weights
                .address(worker.base(weights.place), top, corner.columns.start)
                .cast(),
            stride: weights.rows.inner_stride(),
        };
        multiply(values, factors, Extent::new(*depth, *columns));
    }
}

/// Adds a row times a matrix to some sums.
///
/// # Safety
/// `row` must have `extent.rows` elements, the matrix the extent, and `sums` its columns.
unsafe fn multiply_integers(
    row: *const i64,
    matrix: MatrixPtr<i64>,
    sums: *mut i64,
    extent: Extent,
) {
    for step in 0..extent.rows {
        // SAFETY: the step and the columns are within the extent.
        unsafe {
            let (value, factors) = (
                *row.add(step),
                slice::from_raw_parts(matrix.at(step, 0), extent.columns),
            );
            for (sum, factor) in slice::from_raw_parts_mut(sums, extent.columns)
                .iter_mut()
                .zip(factors)
            {
                *sum = value.wrapping_mul(*factor).wrapping_add(*sum);
            }
        }
    }
}

impl Naive {
    /// # Safety
    /// The row must be this thread's to compute.
    unsafe fn run_row(&self, worker: &Worker<'_>, row: usize) {
        let mut block = Block::new(row..row + 1, 0..self.columns);
        let extent = block.extent();
        // SAFETY: the output holds one row of values, and so does the input at each tap of a pool.
        unsafe {
            let apply = |op, output, values| {
                elements::apply(
                    worker.microkernels,
                    op,
                    [output, values, values],
                    output,
                    extent,
                )
            };
            let output: AnyMatrixPtr;
            match &self.operation {
                Operation::Contraction(contraction, weights) => {
                    let height = contraction.input.window.rows();
                    let at = (row / height, row % height);
                    block = contraction.locate(
                        at.0,
                        &Block::new(at.1..at.1 + 1, block.columns),
                        height,
                    );
                    output = self.epilogue.output(worker, &block, self.buffer);
                    elements::fill(Scalar::from_i64(self.dtype, 0), output, extent);
                    let operands = (&**contraction, weights);
                    if ComputeType::of(self.dtype) == ComputeType::F64 {
                        for_taps(worker, operands, at, |row, matrix, extent| {
                            worker
                                .microkernels
                                .gemv_f64(row, matrix, output.start.cast(), extent)
                        });
                    } else {
                        let sums = MatrixPtr::dense(worker.scratch(self.sums), self.columns);
                        sums.start.write_bytes(0, self.columns);
                        for_taps(worker, operands, at, |row, matrix, extent| {
                            multiply_integers(row, matrix, sums.start, extent)
                        });
                        let cast = (ScalarOp::Cast(self.dtype), DType::I64);
                        elements::apply(
                            worker.microkernels,
                            cast,
                            [sums.cast(); 3],
                            output,
                            extent,
                        );
                    }
                }
                Operation::Pool(input, reduction) => {
                    output = self.epilogue.output(worker, &block, self.buffer);
                    elements::fill(reduction.identity(self.dtype), output, extent);
                    for offset in
                        (0..input.window.taps()).filter_map(|tap| input.window.offset(row, tap))
                    {
                        let bytes =
                            (input.offset + offset) * ComputeType::of(self.dtype).size() as isize;
                        let values = worker.element::<u8>(input.place, bytes);
                        apply(
                            (reduction.combiner(), self.dtype),
                            output,
                            MatrixPtr::dense(values, 0).cast(),
                        );
                    }
                }
            }
            self.epilogue.complete(worker, &block, output);
        }
    }
}

impl Launch for Naive {
    fn chunks(&self) -> usize {
        self.rows.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        for row in self.rows.part(chunk) {
            // SAFETY: the row is this chunk's.
            unsafe { self.run_row(worker, row) };
        }
    }
}
