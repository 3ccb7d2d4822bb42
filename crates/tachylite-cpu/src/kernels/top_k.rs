//! Top-k: a partial sort of each row's candidates, as integers that hold a rank and a position.

use std::hint::select_unpredictable;
use std::slice;

use tachylite_ir::{DType, Result};
use tachylite_target::partial_sort;

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::rowwise::{adjacent_lines, rows_at_a_time};
use super::worker::{Frame, Slot, Worker};
use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::partition::{Split, pieces};
use crate::base::view::Grouping;
use crate::elements::{Number, with_numbers};

/// An element of a row. The better one is the lesser, and of two equal values that is the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate(u128);

impl Candidate {
    pub fn new(value: impl Number, position: usize, largest: bool) -> Self {
        let rank = if largest { !value.rank() } else { value.rank() };
        Self(u128::from(rank) << u64::BITS | position as u128)
    }

    pub fn position(self) -> usize {
        self.0 as u64 as usize
    }
}

/// Moves the `count` best candidates to the front, best first.
pub fn choose_best(candidates: &mut [Candidate], count: usize, frame: &Frame<'_>) {
    // Up to so many comparisons, a selection sort without branches is quicker.
    const FEW: usize = 256;

    if count.saturating_mul(candidates.len()) > FEW {
        return partial_sort(candidates, count, Candidate::cmp, &|| frame.is_cancelled());
    }
    for place in 0..count {
        let mut best = candidates[place];
        for other in &mut candidates[place + 1..] {
            let is_better = *other < best;
            (best, *other) = (
                select_unpredictable(is_better, *other, best),
                select_unpredictable(is_better, best, *other),
            );
        }
        candidates[place] = best;
    }
}

struct TopK {
    largest: bool,
    /// The operand's type.
    dtype: DType,
    prologue: Interpreter,
    epilogue: Epilogue,
    rows: Split,
    /// The length of a row of the operand, and of the result.
    len: usize,
    count: usize,
    /// The rows taken at a time, and room for their operands and their results.
    group: usize,
    buffers: (Slot<()>, Slot<()>),
    candidates: Slot<Candidate>,
}

/// Candidates are narrowed down to `count` whenever there are twice as many, but that cannot be
/// cancelled, and gains little where more than this are kept.
const MAX_NARROWED: usize = 1 << 20;

/// The values that are passed over together.
const RUN: usize = 32;

pub fn bind(binder: &mut Binder<'_>, largest: bool) -> Result<()> {
    let (operand, last) = (&binder.fused.operands[0], binder.shape.len() - 1);
    let rows = binder.shape[..last].iter().product();
    let (len, count) = (binder.operand_shape(0)?[last], binder.shape[last]);
    let (bound, grouping) = (
        BoundExpr::new(binder, &operand.expr)?,
        Grouping::by_last_axis(last + 1),
    );
    let group = rows_at_a_time(len, adjacent_lines(&bound, &grouping));
    let launch = TopK {
        largest,
        dtype: operand.dtype(),
        prologue: Interpreter::prologue(binder, &bound, &grouping),
        epilogue: Epilogue::new(binder, &grouping)?,
        rows: Split::into_parts(rows, 1, binder.chunks_for([rows, len, 2 * ELEMENT_COST])),
        len,
        count,
        group,
        buffers: (
            binder.values(operand.dtype(), group * len),
            binder.values(DType::I64, group * count),
        ),
        candidates: binder.scratch(most_candidates(len, count)),
    };
    binder.push(launch);
    Ok(())
}

fn most_candidates(len: usize, count: usize) -> usize {
    match count {
        ..=MAX_NARROWED => len.min(2 * count + RUN),
        _ => len,
    }
}

/// Collects some candidates, among which are the `count > 0` best, and returns their number.
///
/// Few values of a long row beat the worst of the best so far, and those that do not are passed
/// over many at a time.
fn collect<N: Number>(
    values: &[N],
    largest: bool,
    count: usize,
    candidates: &mut [Candidate],
) -> usize {
    let (mut len, mut bar) = (0, None::<N>);
    for run in pieces(0..values.len(), RUN) {
        if len >= 2 * count && count <= MAX_NARROWED {
            candidates[..len].select_nth_unstable_by(count - 1, Candidate::cmp);
            (len, bar) = (count, Some(values[candidates[count - 1].position()]));
        }
        // No comparison with NaN holds, so that is always looked at.
        let loses = |value: N, bar: N| if largest { value <= bar } else { value >= bar };
        if bar.is_some_and(|bar| {
            (values[run.clone()].iter()).fold(true, |all, &value| all & loses(value, bar))
        }) {
            continue;
        }
        for position in run.filter(|&position| !bar.is_some_and(|bar| loses(values[position], bar)))
        {
            candidates[len] = Candidate::new(values[position], position, largest);
            len += 1;
        }
    }
    len
}

/// # Safety
/// The matrices must hold `rows` rows of the operand, as `N`, and of the result.
unsafe fn choose<N: Number>(
    launch: &TopK,
    worker: &Worker<'_>,
    [input, output]: [AnyMatrixPtr; 2],
    rows: usize,
) {
    let TopK { len, count, .. } = *launch;
    for row in 0..rows {
        // SAFETY: the row is within the matrices, and the candidates were given so much room.
        let (values, chosen, candidates) = unsafe {
            (
                slice::from_raw_parts(input.cast::<N>().at(row, 0), len),
                slice::from_raw_parts_mut(output.cast::<i64>().at(row, 0), count),
                slice::from_raw_parts_mut(
                    worker.scratch(launch.candidates),
                    most_candidates(len, count),
                ),
            )
        };
        let collected = collect(values, launch.largest, count, candidates);
        choose_best(&mut candidates[..collected], count, worker.frame);
        (chosen.iter_mut().zip(candidates)).for_each(|(slot, best)| *slot = best.position() as i64);
    }
}

impl Launch for TopK {
    fn chunks(&self) -> usize {
        self.rows.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        for rows in pieces(self.rows.part(chunk), self.group) {
            let operand = Block::new(rows.clone(), 0..self.len);
            let result = Block::new(rows.clone(), 0..self.count);
            // SAFETY: the rows are this chunk's, and the buffers hold them.
            unsafe {
                let input = self.prologue.evaluate(worker, &operand, self.buffers.0);
                let output = self.epilogue.output(worker, &result, self.buffers.1);
                with_numbers!(
                    self.dtype,
                    choose(self, worker, [input, output], rows.len())
                );
                self.epilogue.complete(worker, &result, output);
            }
        }
    }
}
