//! GEMV as a reduction along K. It serves one row by an operand that is not packed, and any matmul of
//! 64-bit types.

use tachylite_ir::{DType, Dim, Reduction, Result, ScalarOp};

use super::GemmOperands;
use crate::kernel::KernelContext;
use crate::kernel::reduce::{ArithmeticReduce, Step, max_accumulator_width};
use crate::link::{Emitter, Form, Id, Index, Linked, Point, width_dividing};

/// Whether a reduction is quicker than a tiled GEMM.
pub(super) fn suits(context: KernelContext, gemm: &GemmOperands) -> bool {
    let is_packed = context.fragment_layout.is_some() && gemm.right_weight(context).is_some();
    context.estimate(&gemm.rows) == 1
        && gemm.quantized.is_none()
        && gemm.gate.is_none()
        && context.operand_types()[0].is_float()
        && !is_packed
        && !gemm.is_convolution()
}

pub(super) fn link(
    context: KernelContext,
    gemm: &GemmOperands,
    accumulator: DType,
) -> Result<Vec<Linked>> {
    // The columns of an item, and the depth of a step.
    let (width, step_width) = match gemm.right_along_depth {
        true => (1, width_dividing(&gemm.depth, context.max_vector_width())),
        false => (
            width_dividing(&gemm.columns, max_accumulator_width(context, accumulator)),
            1,
        ),
    };
    let reduce = ArithmeticReduce {
        reduction: Reduction::Sum,
        accumulator,
        width,
        steps: gemm.depth.div_floor(step_width),
        terms: gemm.depth.clone(),
        adjacent_steps: gemm.right_along_depth,
        step: Step::of(width * step_width),
    };
    let shape: [&Dim; 3] = [&gemm.batches, &gemm.rows, &gemm.columns];
    let terms = GemvStep {
        gemm,
        dtypes: context.operand_types(),
        accumulator,
        width,
        step_width,
    };
    let mut passes = reduce.link(
        context,
        &gemm.weights,
        |emitter, first, step| terms.at(emitter, &first.delinearize(shape), step * step_width),
        |emitter, first, values| {
            let runs = gemm.results(emitter, Point::new(first.delinearize(shape), width), width);
            emitter.write_runs(&gemm.epilogue, &runs, values);
        },
    )?;
    let algorithm = &mut passes[0].config.algorithm;
    *algorithm = format!("gemv, K {}, {algorithm}", gemm.depth);
    Ok(passes)
}

/// What one step adds to each of `width` columns: the products over `step_width` of the depth.
struct GemvStep<'a> {
    gemm: &'a GemmOperands,
    dtypes: [DType; 2],
    accumulator: DType,
    width: usize,
    step_width: usize,
}

impl GemvStep<'_> {
    fn at<'e>(&self, emitter: &'e Emitter<'e>, result: &[Index<'e>], depth: Index<'e>) -> Vec<Id> {
        let Self {
            gemm,
            width,
            step_width,
            ..
        } = *self;
        let (batch, row, column) = (result[0], result[1], result[2]);
        let apply = |op, left, right| emitter.accumulate(op, self.accumulator, &[left, right]);
        let widened = |side: usize, values: Vec<Id>| {
            let cast = |value| emitter.cast(value, self.dtypes[side], self.accumulator);
            Vec::from_iter(values.into_iter().map(cast))
        };
        let left = Point::new([batch, row, depth], step_width);
        let left = widened(0, gemm.left(emitter, left, step_width, Form::Registers));
        let dot = |right: &[Id]| {
            let first = apply(ScalarOp::Mul, left[0], right[0]);
            (1..step_width).fold(first, |sum, at| {
                apply(
                    ScalarOp::Add,
                    sum,
                    apply(ScalarOp::Mul, left[at], right[at]),
                )
            })
        };
        let matrix = Index::new(emitter, gemm.batch(emitter, batch)[0]);
        let right = match gemm.right_along_depth {
            true => Point::new([matrix, column, depth], step_width),
            false => Point::new([matrix, depth, column], width),
        };
        let right = widened(
            1,
            gemm.right(emitter, right, [step_width, width], Form::Registers),
        );
        right.chunks(step_width).map(dot).collect()
    }
}
