//! Comparisons of a column's position with one number for each row, as causal masks, padding masks
//! and one-hot rows have. The answer changes only where the two meet, so a row is three runs of
//! bytes, and no position is ever computed.

use tachylite_ir::{DType, Node, NodeId, ScalarOp};

use super::bound::BoundExpr;
use crate::base::matrix::{Block, MatrixPtr};
use crate::base::view::{Grouping, Place, View};
use crate::kernels::binder::Buffer;
use crate::kernels::worker::Worker;

/// Shorter rows are quicker to compare element by element.
const MIN_COLUMNS: usize = 64;

/// The left side less the right, as a sum of terms that each have a sign.
#[derive(Default)]
pub(super) struct Threshold {
    /// Views whose offsets are the values.
    positions: Vec<(i128, View)>,
    /// Views of `i64` that stay at one element along a row.
    numbers: Vec<(i128, View)>,
    constant: i128,
    /// What the sum gains from one column to the next, which is 1 or -1.
    slope: i128,
    /// The answers before the column where the sum is 0, there, and after it.
    answers: [u8; 3],
}

struct Matcher<'a> {
    bound: &'a BoundExpr<'a>,
    grouping: &'a Grouping,
    inputs: &'a [Buffer],
}

impl Matcher<'_> {
    fn view(&self, node: NodeId) -> Option<View> {
        let view = self.bound.reads[node.index()].as_ref()?.view(self.grouping);
        view.columns.stride().map(|_| view)
    }

    /// The view of an index, or of a load from the constant that an iota was folded to.
    fn positions(&self, node: NodeId) -> Option<View> {
        let view = self.view(node)?;
        let is_iota = |input: &Buffer| input.is_iota && input.place == view.place;
        (view.place == Place::Nowhere || self.inputs.iter().any(is_iota)).then_some(view)
    }

    fn add_side(&self, threshold: &mut Threshold, sign: i128, node: NodeId) -> Option<()> {
        match (&self.bound.expr[node], self.bound.operands(node)) {
            _ if let Some(view) = self.positions(node) => threshold.positions.push((sign, view)),
            // Positions are too small for their difference to wrap.
            (Node::Apply(ScalarOp::Sub, _), &[left, right]) => {
                let terms = [
                    (sign, self.positions(left)?),
                    (-sign, self.positions(right)?),
                ];
                threshold.positions.extend(terms);
            }
            (Node::Constant(value), _) => threshold.constant += sign * value.to_i128(),
            _ => {
                let view = (self.view(node)).filter(|view| view.columns.inner_stride() == 0)?;
                threshold.numbers.push((sign, view));
            }
        }
        Some(())
    }
}

impl Threshold {
    /// The comparison that a node is, if it has this form.
    pub fn find(
        bound: &BoundExpr<'_>,
        grouping: &Grouping,
        inputs: &[Buffer],
        node: NodeId,
    ) -> Option<Self> {
        let (Node::Apply(op, _), &[left, right]) = (&bound.expr[node], bound.operands(node)) else {
            return None;
        };
        let answers = match op {
            _ if bound.expr.dtype(left) != DType::I64 => return None,
            ScalarOp::Less => [1, 0, 0],
            ScalarOp::LessEqual => [1, 1, 0],
            ScalarOp::Equal => [0, 1, 0],
            _ => return None,
        };
        let mut found = Self {
            answers,
            ..Self::default()
        };
        let matcher = Matcher {
            bound,
            grouping,
            inputs,
        };
        matcher.add_side(&mut found, 1, left)?;
        matcher.add_side(&mut found, -1, right)?;
        for (sign, view) in &found.positions {
            found.slope += sign * view.columns.inner_stride() as i128;
        }
        if found.slope < 0 {
            found.answers.reverse();
        }
        let is_long = found.positions.first()?.1.columns.len() >= MIN_COLUMNS;
        (is_long && found.slope.abs() == 1).then_some(found)
    }

    /// # Safety
    /// The block must lie within the matrix, and `output` must hold it.
    pub unsafe fn run(&self, worker: &Worker<'_>, block: &Block, output: MatrixPtr<u8>) {
        let (column, len) = (block.columns.start, block.columns.len());
        for (index, row) in block.rows.clone().enumerate() {
            let mut sum = self.constant;
            for (sign, view) in &self.positions {
                let offset = view.offset + view.rows.offset(row) + view.columns.offset(column);
                sum += sign * offset as i128;
            }
            for (sign, view) in &self.numbers {
                let number = view.address(worker.base(view.place), row, column);
                // SAFETY: binding checked that the view lies within its buffer.
                sum += sign * i128::from(unsafe { *number.cast::<i64>() });
            }
            let meeting = -sum * self.slope;
            let [start, end] = [meeting, meeting + 1].map(|at| at.clamp(0, len as i128) as usize);
            // SAFETY: the row is within the block.
            let row = unsafe { std::slice::from_raw_parts_mut(output.at(index, 0), len) };
            row[..start].fill(self.answers[0]);
            row[start..end].fill(self.answers[1]);
            row[end..].fill(self.answers[2]);
        }
    }
}
