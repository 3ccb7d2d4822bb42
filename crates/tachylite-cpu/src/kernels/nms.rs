//! Non-maximum suppression, one image and class to a chunk.

use std::slice;

use tachylite_ir::Result;

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::launch::Launch;
use super::top_k::{Candidate, choose_best};
use super::worker::{Slot, Worker};
use crate::base::axis::Axis;
use crate::base::partition::Split;
use crate::base::view::Access;

/// A candidate is tested against so many chosen boxes at once. Empty ones fill up the last run.
const RUN: usize = 16;

struct Nms {
    /// Contiguous boxes and scores, then the limit and the two thresholds.
    operands: Vec<Access>,
    output: Access,
    classes: usize,
    boxes: usize,
    rows: Split,
    order: Slot<Candidate>,
    /// The corners of the boxes that are chosen so far.
    kept: Slot<[f32; 4]>,
}

pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    let is_contiguous = |access: &Access| Axis::join(&access.axes).is_dense();
    let operands = (0..5).map(|position| binder.native_operand(position, is_contiguous));
    let operands = operands.collect::<Result<_>>()?;
    let (classes, boxes) = (binder.shape[1], binder.shape[2]);
    let rows = binder.shape[0] * classes;
    let launch = Nms {
        operands,
        output: binder.store(0)?,
        classes,
        boxes,
        rows: Split::into_parts(rows, 1, binder.chunks_for([rows, boxes, 8 * ELEMENT_COST])),
        order: binder.scratch(boxes),
        kept: binder.scratch(boxes.next_multiple_of(RUN)),
    };
    binder.push(launch);
    Ok(())
}

/// The intersection over union of two boxes, each given as two opposite corners.
#[inline(always)]
fn intersection_over_union(one: [f32; 4], other: [f32; 4]) -> f32 {
    let sides = |axis: usize| {
        let ends = |corners: [f32; 4]| {
            let (from, to) = (corners[axis], corners[axis + 2]);
            (f64::from(from.min(to)), f64::from(from.max(to)))
        };
        let ((low, high), (other_low, other_high)) = (ends(one), ends(other));
        let shared = high.min(other_high) - low.max(other_low);
        [shared.max(0.0), high - low, other_high - other_low]
    };
    let (heights, widths) = (sides(0), sides(1));
    let area = |at: usize| heights[at] * widths[at];
    let ratio = (area(0) / (area(1) + area(2) - area(0))) as f32;
    if area(0) > 0.0 { ratio } else { 0.0 }
}

/// The `len` elements of a contiguous tensor that come after `row` others as long.
///
/// # Safety
/// The tensor must have them, as `T`, and they must not be written while the slice lives.
unsafe fn row_of<'a, T>(worker: &Worker<'a>, access: &Access, row: usize, len: usize) -> &'a [T] {
    let first = worker.element::<T>(access.place, access.offset);
    // SAFETY: the caller vouches for the row.
    unsafe { slice::from_raw_parts(first.add(row * len), len) }
}

impl Launch for Nms {
    fn chunks(&self) -> usize {
        self.rows.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (operands, count) = (&self.operands, self.boxes);
        for row in self.rows.part(chunk) {
            // SAFETY: the operator's type fixes these types and sizes, and the row is this chunk's.
            let (boxes, scores, limit, [iou_threshold, score_threshold]) = unsafe {
                (
                    row_of::<f32>(worker, &operands[0], row / self.classes, 4 * count),
                    row_of::<f32>(worker, &operands[1], row, count),
                    row_of::<i64>(worker, &operands[2], 0, 1)[0],
                    [3, 4].map(|position| row_of::<f32>(worker, &operands[position], 0, 1)[0]),
                )
            };
            // SAFETY: as above, and the slots are that long.
            let (order, kept, chosen) = unsafe {
                let first = worker.element::<i64>(self.output.place, (row * count) as isize);
                (
                    slice::from_raw_parts_mut(worker.scratch(self.order), count),
                    slice::from_raw_parts_mut(
                        worker.scratch(self.kept),
                        count.next_multiple_of(RUN),
                    ),
                    slice::from_raw_parts_mut(first, count),
                )
            };
            // Every position is written and only the candidates are kept, which needs no branch.
            let mut candidates = 0;
            for (position, &score) in (0..).zip(scores) {
                chosen[candidates] = position;
                candidates += usize::from(score > score_threshold);
            }
            let order = &mut order[..candidates];
            for (candidate, &position) in order.iter_mut().zip(&*chosen) {
                *candidate = Candidate::new(scores[position as usize], position as usize, true);
            }

            let (boxes, limit) = (boxes.as_chunks().0, limit.clamp(0, count as i64) as usize);
            let (mut len, mut sorted) = (0, 0);
            for step in 0..candidates {
                // One row cannot be cut into chunks, and its time grows with the square of its
                // boxes.
                if len == limit || (step % 256 == 0 && worker.frame.is_cancelled()) {
                    break;
                }
                // The limit is often reached long before the last candidate.
                if step == sorted {
                    sorted = (2 * limit).max(4 * sorted).min(candidates);
                    choose_best(&mut order[step..], sorted - step, worker.frame);
                }
                let position = order[step].position();
                let corners = boxes[position];
                let suppresses = |run: &[[f32; 4]]| {
                    worker.microkernels.autovectorizer().any(
                        run,
                        #[inline(always)]
                        move |other| intersection_over_union(corners, other) > iou_threshold,
                    )
                };
                if !kept[..len.next_multiple_of(RUN)]
                    .chunks(4 * RUN)
                    .any(suppresses)
                {
                    if len % RUN == 0 {
                        kept[len..len + RUN].fill([0.0; 4]);
                    }
                    (chosen[len], kept[len]) = (position as i64, corners);
                    len += 1;
                }
            }
            chosen[len..].fill(-1);
        }
    }
}
