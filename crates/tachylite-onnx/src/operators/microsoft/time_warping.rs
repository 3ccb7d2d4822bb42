//! Dynamic time warping, with which Whisper aligns tokens to frames of audio.
//!
//! The cheapest totals are found as a wavefront: a step takes one anti-diagonal of the matrix, as a vector
//! over the rows. A second scan walks back from the last cell.

use tachylite_frontend::{Iteration, Value};
use tachylite_ir::{DType, Dim, Result};

use crate::import::Node;

/// The bits of a move: whether a cell is reached from the row before, and from the column before.
const DOWN: i64 = 1;
const RIGHT: i64 = 2;

/// The move into each cell, as `[row + column, row]`.
fn moves<'a>(costs: Value<'a>, diagonals: &Dim) -> Result<Value<'a>> {
    let (tracer, [rows, columns]) = (costs.tracer, costs.sizes()?);
    let row = tracer.iota(DType::I64, &rows);
    let unreachable = (tracer.number(costs.dtype(), f64::INFINITY)).broadcast_to(&row.shape());
    // The state is each cell's total to the left, and that diagonally before it.
    let initial = vec![unreachable, unreachable.replace_if(row.equal(0), 0)];
    let end = tracer.scan(diagonals, initial, |diagonal, state| {
        let (left, corner, column) = (state[0], state[1], diagonal - row);
        let above = left.pad_axis(0, Dim::ONE, (-1).into(), f64::INFINITY);
        // On a tie the move is to the right, as in Whisper, even if that is not among the cheapest.
        let is_diagonal = corner.less(above) & corner.less(left);
        let is_down = above.less(corner) & above.less(left);
        let before = corner.only_if(is_diagonal, above.only_if(is_down, left));
        let total = before + costs.gather_points(&[row, column.clamp(0, &columns - 1)]);
        let right = tracer.number(DType::I32, RIGHT as f64);
        Ok(Iteration {
            state: vec![
                total.only_if(column.is_within(&columns), unreachable),
                above,
            ],
            results: vec![(right.replace_if(is_down, DOWN)).replace_if(is_diagonal, DOWN | RIGHT)],
        })
    })?;
    Ok(end.results[0])
}

pub fn cheapest_path(node: Node) -> Result<Value> {
    let (x, tracer) = (node.input(0), node.tracer);
    let costs = if x.rank() == 3 { x.squeeze(0) } else { x };
    let [rows, columns] = costs.sizes()?;
    require!(costs.count() != 0, "the costs {x} are empty");
    let longest = &rows + &columns - 1;
    let backwards = || {
        let moves = moves(costs, &longest)?;
        let last = [&rows, &columns].map(|size| tracer.size(DType::I64, &(size - 1)));
        let end = tracer.scan(&longest, last.to_vec(), |_, cell| {
            let [row, column] = [cell[0].max(0), cell[1].max(0)];
            let step = moves.gather_points(&[row + column, row]).cast(DType::I64);
            Ok(Iteration {
                state: vec![cell[0] - (step & DOWN), cell[1] - step / RIGHT],
                results: cell,
            })
        })?;
        Ok(tracer.stack(&end.results, 0))
    };
    let (length, cells) = node.data_dependent_size(|| {
        let cells = backwards().unwrap_or_else(|error| tracer.fail(error));
        let is_inside = cells.at(0, 0).min(cells.at(0, 1)).greater_equal(0);
        (is_inside.cast(DType::I64).sum(0), vec![cells])
    })?;
    Ok(cells[0].slice(1, 0, length).reverse(1).cast(DType::I32))
}
