//! Products without tiles, as folds along the depth: those of so few rows that reading the right
//! operand is all the work, and those of 64-bit types.

use tachylite_ir::{DType, Dim, Reduction, Result, ScalarOp};

use super::Contraction;
use super::blocks::BLOCK;
use crate::kernel::Job;
use crate::kernel::reduce::{Fold, Step, most_lanes};
use crate::link::{Emitter, Form, Id, Index, Linked, Point, lanes_dividing};

/// Each row decodes the weights for itself. Beyond this many, tiles are quicker.
const MAX_QUANTIZED_ROWS: usize = 4;
/// The quantised columns that share their loads of the left operand, if there are enough of them.
const QUANTIZED_LANES: usize = 4;

/// Whether a product of 32-bit sums is quicker this way than in tiles.
pub(super) fn suits(job: Job, product: &Contraction) -> bool {
    let rows = job.estimate(&product.rows);
    let is_packed = job.lanes.is_some() && product.right_weight(job).is_some();
    match product.blocks {
        Some(_) => rows <= MAX_QUANTIZED_ROWS,
        None => {
            rows == 1 && job.factor_types()[0].is_float() && !is_packed && !product.is_convolution()
        }
    }
}

pub(super) fn link(job: Job, product: &Contraction, accumulator: DType) -> Result<Vec<Linked>> {
    // The columns of an item, and the depth of a step.
    let (lanes, width) = match (&product.blocks, product.right_along_depth) {
        (Some(_), _) => {
            let blocks = job.estimate(&(&product.columns * &product.depth)) / BLOCK;
            let most = (blocks / job.saturating_threads()).clamp(1, QUANTIZED_LANES);
            (lanes_dividing(&product.columns, most), BLOCK)
        }
        (None, true) => (1, lanes_dividing(&product.depth, job.widest_lanes())),
        (None, false) => (
            lanes_dividing(&product.columns, most_lanes(job, accumulator)),
            1,
        ),
    };
    let fold = Fold {
        reduction: Reduction::Sum,
        accumulator,
        lanes,
        steps: product.depth.div_floor(width),
        terms: product.depth.clone(),
        adjacent_steps: product.right_along_depth && product.blocks.is_none(),
        step: match product.blocks {
            Some(_) => Step::Block,
            None => Step::of(lanes * width),
        },
    };
    let shape: [&Dim; 3] = [&product.batches, &product.rows, &product.columns];
    let terms = Terms {
        product,
        dtypes: job.factor_types(),
        accumulator,
        lanes,
        width,
    };
    let mut passes = fold.link(
        job,
        &product.weights,
        |emitter, first, step| terms.at(emitter, &first.split(shape), step * width),
        |emitter, first, values| {
            let runs = product.results(Point::new(first.split(shape), lanes), lanes);
            emitter.write_runs(&product.epilogue, &runs, values);
        },
    )?;
    let algorithm = &mut passes[0].grid.algorithm;
    *algorithm = format!("depth {}, {algorithm}{}", product.depth, product.codes());
    Ok(passes)
}

/// What one step adds to each of `lanes` columns: the products over `width` of the depth.
struct Terms<'a> {
    product: &'a Contraction,
    dtypes: [DType; 2],
    accumulator: DType,
    lanes: usize,
    width: usize,
}

impl Terms<'_> {
    fn at<'e>(&self, emitter: &'e Emitter<'e>, result: &[Index<'e>], depth: Index<'e>) -> Vec<Id> {
        let Self {
            product,
            lanes,
            width,
            ..
        } = *self;
        let (batch, row, column) = (result[0], result[1], result[2]);
        let apply = |op, left, right| emitter.accumulate(op, self.accumulator, &[left, right]);
        let widened = |side: usize, values: Vec<Id>| {
            let cast = |value| emitter.cast(value, self.dtypes[side], self.accumulator);
            Vec::from_iter(values.into_iter().map(cast))
        };
        let left = Point::new([batch, row, depth], width);
        let left = widened(0, product.left(emitter, left, width, Form::Registers));
        let dot = |right: &[Id]| {
            let first = apply(ScalarOp::Mul, left[0], right[0]);
            (1..width).fold(first, |sum, at| {
                apply(
                    ScalarOp::Add,
                    sum,
                    apply(ScalarOp::Mul, left[at], right[at]),
                )
            })
        };
        let along_depth = |column| Point::new([batch, column, depth], width);
        if let Some(blocks) = &product.blocks {
            let term = |lane| {
                let (centred, scale) = blocks.read_unscaled(emitter, &along_depth(column + lane));
                apply(ScalarOp::Mul, dot(&centred), scale)
            };
            return (0..lanes).map(term).collect();
        }
        let right = match product.right_along_depth {
            true => along_depth(column),
            false => Point::new([batch, depth, column], lanes),
        };
        let right = widened(
            1,
            product.right(emitter, right, [width, lanes], Form::Registers),
        );
        right.chunks(width).map(dot).collect()
    }
}
