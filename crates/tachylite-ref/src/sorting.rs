//! Argmax, top-k and non-maximum suppression. Their results are never empty here.

use tachylite_ir::{ArgReduce, DType, Result, TensorMut};
use tachylite_target::partial_sort;

use crate::cancellation;
use crate::compute_type::{ComputeType, widened, zeros};
use crate::view::View;

/// Fills `order` with the positions of a row, sorted. NaN is above every other number.
fn sort_positions<N: ComputeType>(
    row: &[N],
    largest_first: bool,
    order: &mut [usize],
) -> Result<()> {
    (order.iter_mut().zip(0..)).for_each(|(slot, position)| *slot = position);
    let compare = |&left: &usize, &right: &usize| {
        let (x, y) = (row[left], row[right]);
        let rising = (x.partial_cmp(&y)).unwrap_or_else(|| x.is_nan().cmp(&y.is_nan()));
        let by_value = if largest_first {
            rising.reverse()
        } else {
            rising
        };
        by_value.then(left.cmp(&right))
    };
    partial_sort(order, row.len(), compare, &|| {
        cancellation::check().is_err()
    });
    cancellation::check()
}

pub(crate) fn top_k<N: ComputeType>(input: &View, largest: bool, shape: &[usize]) -> Result<View> {
    let (values, mut order) = (widened::<N>(input)?, zeros(input.size_from_end(1))?);
    let mut result = TensorMut::zeroed(DType::I64, shape)?;
    let chosen = result.as_mut_slice()?.chunks_mut(shape[shape.len() - 1]);
    for (row, chosen) in values.chunks(order.len()).zip(chosen) {
        sort_positions(row, largest, &mut order)?;
        (chosen.iter_mut().zip(&order)).for_each(|(slot, &position)| *slot = position as i64);
    }
    Ok(result.into())
}

pub(crate) fn arg_reduce<N: ComputeType>(
    input: &View,
    wanted: ArgReduce,
    shape: &[usize],
) -> Result<View> {
    let (values, mut result) = (widened::<N>(input)?, TensorMut::zeroed(DType::I64, shape)?);
    let rows = values.chunks(input.size_from_end(1).max(1));
    for (row, position) in rows.zip(result.as_mut_slice::<i64>()?) {
        let beats =
            |x: N, y: N| !y.is_nan() && (x.is_nan() || if wanted.largest { x > y } else { x < y });
        let choose = |best: usize, next: usize| match wanted.last {
            true if !beats(row[best], row[next]) => next,
            false if beats(row[next], row[best]) => next,
            _ => best,
        };
        *position = (1..row.len()).fold(0, choose) as i64;
    }
    Ok(result.into())
}

/// The intersection over union of two boxes; 0 if they share no area.
fn intersection_over_union(left: &[f64; 4], right: &[f64; 4]) -> f64 {
    let (mut shared, mut left_area, mut right_area) = (1.0, 1.0, 1.0);
    for axis in 0..2 {
        let ends = |corners: &[f64; 4]| {
            let (one, other) = (corners[axis], corners[axis + 2]);
            (one.min(other), one.max(other))
        };
        let ((left_low, left_high), (right_low, right_high)) = (ends(left), ends(right));
        shared *= (left_high.min(right_high) - left_low.max(right_low)).max(0.0);
        left_area *= left_high - left_low;
        right_area *= right_high - right_low;
    }
    match shared > 0.0 {
        true => shared / (left_area + right_area - shared),
        false => 0.0,
    }
}

pub(crate) fn non_max_suppression(inputs: &[&View]) -> Result<View> {
    let (boxes, scores) = (widened::<f64>(inputs[0])?, widened::<f64>(inputs[1])?);
    let (classes, count) = (inputs[1].size_from_end(2), inputs[1].size_from_end(1));
    let limit = widened::<i128>(inputs[2])?[0];
    let max_overlap = widened::<f64>(inputs[3])?[0] as f32;
    let threshold = widened::<f64>(inputs[4])?[0];
    let (mut result, mut order) = (
        TensorMut::zeroed(DType::I64, &inputs[1].shape[..])?,
        zeros(count)?,
    );
    let rows = result.as_mut_slice::<i64>()?.chunks_mut(count);
    for (row, (scores, chosen)) in scores.chunks(count).zip(rows).enumerate() {
        let boxes = &boxes.as_chunks().0[row / classes * count..];
        sort_positions(scores, true, &mut order)?;
        let mut length = 0;
        let candidates = (order.iter()).filter(|&&candidate| scores[candidate] > threshold);
        for (step, &candidate) in candidates.enumerate() {
            cancellation::check_at(step)?;
            // Rounded as the threshold was, so that an overlap of exactly the threshold passes.
            let suppresses = |&other: &i64| {
                intersection_over_union(&boxes[candidate], &boxes[other as usize]) as f32
                    > max_overlap
            };
            if (length as i128) < limit && !chosen[..length].iter().any(suppresses) {
                chosen[length] = candidate as i64;
                length += 1;
            }
        }
        chosen[length..].fill(-1);
    }
    Ok(result.into())
}
