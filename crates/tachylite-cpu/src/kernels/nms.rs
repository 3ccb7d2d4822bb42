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

struct Nms {
    /// Contiguous boxes and scores, then the limit and the two thresholds.
    operands: Vec<Access>,
    output: Access,
    classes: usize,
    boxes: usize,
    rows: Split,
    order: Slot<Candidate>,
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
    };
    binder.push(launch);
    Ok(())
}

/// The intersection over union of two boxes, each given as two opposite corners.
fn intersection_over_union(one: &[f32; 4], other: &[f32; 4]) -> f32 {
    let sides = |axis: usize| {
        let [(low, high), (other_low, other_high)] = [one, other].map(|corners| {
            let (from, to) = (f64::from(corners[axis]), f64::from(corners[axis + 2]));
            (from.min(to), from.max(to))
        });
        let shared = high.min(other_high) - low.max(other_low);
        [shared.max(0.0), high - low, other_high - other_low]
    };
    let (heights, widths) = (sides(0), sides(1));
    let [shared, area, other_area] = std::array::from_fn(|at| heights[at] * widths[at]);
    match shared > 0.0 {
        true => (shared / (area + other_area - shared)) as f32,
        false => 0.0,
    }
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
            let (boxes, scores, limit, [iou_threshold, score_threshold], order, chosen) = unsafe {
                let first = worker.element::<i64>(self.output.place, (row * count) as isize);
                (
                    row_of::<f32>(worker, &operands[0], row / self.classes, 4 * count),
                    row_of::<f32>(worker, &operands[1], row, count),
                    row_of::<i64>(worker, &operands[2], 0, 1)[0],
                    [3, 4].map(|position| row_of::<f32>(worker, &operands[position], 0, 1)[0]),
                    slice::from_raw_parts_mut(worker.scratch(self.order), count),
                    slice::from_raw_parts_mut(first, count),
                )
            };
            let mut candidates = 0;
            for position in (0..count).filter(|&position| scores[position] > score_threshold) {
                order[candidates] = Candidate::new(scores[position], position, true);
                candidates += 1;
            }
            choose_best(&mut order[..candidates], candidates, worker.frame);

            let (boxes, mut len) = (boxes.as_chunks().0, 0);
            for (step, candidate) in order[..candidates]
                .iter()
                .map(|best| best.position())
                .enumerate()
            {
                // One row cannot be cut into chunks, and its time grows with the square of its
                // boxes.
                if len as i64 >= limit || (step % 256 == 0 && worker.frame.is_cancelled()) {
                    break;
                }
                let suppresses = |&other: &i64| {
                    intersection_over_union(&boxes[candidate], &boxes[other as usize])
                        > iou_threshold
                };
                if !chosen[..len].iter().any(suppresses) {
                    chosen[len] = candidate as i64;
                    len += 1;
                }
            }
            chosen[len..].fill(-1);
        }
    }
}
