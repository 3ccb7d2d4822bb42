//! Softmax, norms, scans and top-k: prologue, operator and epilogue over a few whole rows at a
//! time.

use std::cmp::Ordering;
use std::slice;

use tachylite_ir::{DType, Norm, Reduction, Result};
use tachylite_target::partial_sort;

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::worker::{Frame, Slot, Worker};
use crate::base::matrix::{AnyMatrixPtr, Block, Extent};
use crate::base::partition::{Split, pieces};
use crate::base::view::Grouping;
use crate::elements::{Element, Number, with_stored};
use crate::microkernels::Softmax;

#[derive(Clone, Copy)]
pub enum RowOp {
    Softmax,
    /// With its epsilon.
    Normalize(Norm, f32),
    Scan(Reduction),
    TopK {
        largest: bool,
    },
}

struct Rows {
    function: RowOp,
    /// The operand's type.
    dtype: DType,
    prologue: Interpreter,
    epilogue: Epilogue,
    rows: Split,
    /// The length of a row of the operand, and of the result.
    columns: (usize, usize),
    /// The rows taken at a time, and room for their operands and their results.
    group: usize,
    buffers: (Slot<()>, Slot<()>),
    /// Room for the positions of a row, if they are to be ranked.
    order: Slot<usize>,
}

pub fn bind(binder: &mut Binder<'_>, function: RowOp) -> Result<()> {
    let (grouping, operand) = (
        Grouping::by_last_axis(binder.shape.len()),
        &binder.fused.operands[0],
    );
    let last = grouping.rows.len();
    let rows: usize = binder.shape[..last].iter().product();
    let columns = (binder.operand_shape(0)?[last], binder.shape[last]);
    let bound = BoundExpr::new(binder, &operand.expr)?;
    // A transposed operand is read a whole cache line of rows at a time.
    let is_transposed = bound
        .accesses()
        .any(|access| access.view(&grouping).is_transposed());
    let group = (2 * BLOCK)
        .div_ceil(columns.0)
        .max(if is_transposed { rows.min(16) } else { 1 });
    let buffer = binder.values(operand.dtype(), group * columns.0);
    let (results, order) = match function {
        RowOp::TopK { .. } => (
            binder.values(DType::I64, group * columns.1),
            binder.scratch(columns.0),
        ),
        // The other operators can work in place.
        _ => (buffer, binder.scratch(0)),
    };
    let launch = Rows {
        function,
        dtype: operand.dtype(),
        prologue: Interpreter::prologue(binder, &bound, &grouping),
        epilogue: Epilogue::new(binder, &grouping)?,
        rows: Split::into_parts(
            rows,
            1,
            binder.chunks_for([rows, columns.0, 2 * ELEMENT_COST]),
        ),
        columns,
        group,
        buffers: (buffer, results),
        order,
    };
    binder.push(launch);
    Ok(())
}

/// Orders positions of `values`, best first.
fn ranking<N: Number>(values: &[N], largest: bool) -> impl Fn(&usize, &usize) -> Ordering + Copy {
    move |&left, &right| {
        let rising = values[left].rank(values[right]);
        (if largest { rising.reverse() } else { rising }).then(left.cmp(&right))
    }
}

/// Moves the `count` best of some positions of `values` to the front, best first.
pub fn choose_best<N: Number>(
    values: &[N],
    largest: bool,
    positions: &mut [usize],
    count: usize,
    frame: &Frame<'_>,
) {
    let compare = ranking(values, largest);
    partial_sort(positions, count, compare, &|| frame.is_cancelled());
}

/// Moves the positions of the `count > 0` best values to the front of `order`, best first.
///
/// Few values of a long row beat the worst of the best so far, and those that do not are passed
/// over many at a time.
fn find_best<N: Number>(
    values: &[N],
    largest: bool,
    order: &mut [usize],
    count: usize,
    frame: &Frame<'_>,
) {
    const RUN: usize = 32;
    // Narrowing down cannot be cancelled, and gains little where so many are kept.
    const MAX_NARROWED: usize = 1 << 20;

    let (mut len, mut bar) = (0, None::<N>);
    for run in pieces(0..values.len(), RUN) {
        // No comparison with NaN holds, so that is always looked at.
        let loses = |value: N, bar: N| if largest { value <= bar } else { value >= bar };
        if bar.is_some_and(|bar| {
            (values[run.clone()].iter()).fold(true, |all, &value| all & loses(value, bar))
        }) {
            continue;
        }
        for position in run.filter(|&position| !bar.is_some_and(|bar| loses(values[position], bar)))
        {
            order[len] = position;
            len += 1;
        }
        if len >= 2 * count && count <= MAX_NARROWED {
            order[..len].select_nth_unstable_by(count - 1, ranking(values, largest));
            (len, bar) = (count, Some(values[order[count - 1]]));
        }
    }
    choose_best(values, largest, &mut order[..len], count, frame);
}

/// # Safety
/// The matrices must hold `rows` rows of the operand, in the compute type of `T`, and of the
/// result.
unsafe fn top_k<T: Element>(
    launch: &Rows,
    worker: &Worker<'_>,
    largest: bool,
    [input, output]: [AnyMatrixPtr; 2],
    rows: usize,
) {
    let (len, count) = launch.columns;
    for row in 0..rows {
        // SAFETY: the row is within the matrices, and the order was given room for it.
        let (values, chosen, order) = unsafe {
            (
                slice::from_raw_parts(input.cast::<T::Wide>().at(row, 0), len),
                slice::from_raw_parts_mut(output.cast::<i64>().at(row, 0), count),
                slice::from_raw_parts_mut(worker.scratch(launch.order), len),
            )
        };
        find_best(values, largest, order, count, worker.frame);
        (chosen.iter_mut().zip(order)).for_each(|(slot, position)| *slot = *position as i64);
    }
}

/// # Safety
/// The matrices, which may be the same, must hold the extent in the compute type of `T`.
unsafe fn scan<T: Element>(reduction: Reduction, matrices: [AnyMatrixPtr; 2], extent: Extent) {
    let [input, output] = matrices.map(AnyMatrixPtr::cast::<T::Wide>);
    macro_rules! each_row {
        ($reduction:expr) => {
            for row in 0..extent.rows {
                // SAFETY: every element is within the extent, which is not empty.
                unsafe {
                    let mut running = (*input.at(row, 0)).into_running();
                    *output.at(row, 0) = *input.at(row, 0);
                    for column in 1..extent.columns {
                        running =
                            running.combine($reduction, (*input.at(row, column)).into_running());
                        *output.at(row, column) = T::narrow(Number::from_running(running)).widen();
                    }
                }
            }
        };
    }
    // Sums, which are nearly all scans, get a loop without a choice in it.
    match reduction {
        Reduction::Sum => each_row!(Reduction::Sum),
        other => each_row!(other),
    }
}

impl Launch for Rows {
    fn chunks(&self) -> usize {
        self.rows.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let microkernels = worker.microkernels;
        for rows in pieces(self.rows.part(chunk), self.group) {
            let operand = Block::new(rows.clone(), 0..self.columns.0);
            let (result, extent) = (Block::new(rows, 0..self.columns.1), operand.extent());
            // SAFETY: the rows are this chunk's, and the buffers hold them. Softmax and norms of
            // doubles are decomposed, so their values are `f32`.
            unsafe {
                let input = self.prologue.evaluate(worker, &operand, self.buffers.0);
                let output = self.epilogue.output(worker, &result, self.buffers.1);
                let matrices = [input, output];
                match self.function {
                    RowOp::Softmax => {
                        microkernels.softmax(
                            Softmax::PLAIN,
                            None,
                            input.cast(),
                            output.cast(),
                            extent,
                        );
                    }
                    RowOp::Normalize(norm, epsilon) => {
                        microkernels.normalize(norm, epsilon, input.cast(), output.cast(), extent);
                    }
                    RowOp::Scan(reduction) => {
                        with_stored!(self.dtype, scan(reduction, matrices, extent));
                    }
                    RowOp::TopK { largest } => {
                        with_stored!(
                            self.dtype,
                            top_k(self, worker, largest, matrices, extent.rows)
                        );
                    }
                }
                self.epilogue.complete(worker, &result, output);
            }
        }
    }
}
