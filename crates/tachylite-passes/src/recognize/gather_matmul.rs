//! Recognising a mixture of experts that gathers a matrix for each token and multiplies by it.

use tachylite_ir::{Dim, Op, ValueId};

use crate::rewrite::{Rewriter, Rewritten, need};

/// Matrices that are gathered from a constant stack, for one use.
struct Gathered {
    stack: ValueId,
    indices: ValueId,
    is_transposed: bool,
}

impl Gathered {
    /// Looks through views that keep the matrices whole and in their order.
    fn find(rewriter: &Rewriter<'_>, value: ValueId) -> Option<Self> {
        if rewriter.is_shared(value) {
            return None;
        }
        let shape = &rewriter.ty(value).shape;
        let batch = shape.len().checked_sub(2)?;
        match (rewriter.op(value), &rewriter[value].inputs[..]) {
            (Op::Gather { axis: 0 }, &[stack, indices]) => {
                let Op::Literal(constant) = rewriter.op(stack) else {
                    return None;
                };
                let is_stack = constant.shape().len() == 3 && constant.count() > 0;
                (is_stack && constant.dtype().is_float()).then_some(Self {
                    stack,
                    indices,
                    is_transposed: false,
                })
            }
            (Op::Reshape(_), &[input]) if rewriter.ty(input).shape.ends_with(&shape[batch..]) => {
                Self::find(rewriter, input)
            }
            (Op::Transpose(order), &[input]) if (0..batch).all(|axis| order[axis] == axis) => {
                let mut found = Self::find(rewriter, input)?;
                found.is_transposed ^= order[batch] != batch;
                Some(found)
            }
            _ => None,
        }
    }
}

/// `matmul(rows, gather(stack, indices))`, or the same transposed, need not copy the matrices.
pub(super) fn gather_matmul(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::MatMul { .. }, [left, right])) = rewriter.parts(value));
    need!(rewriter.ty(left).rank() == rewriter.ty(right).rank());
    let on_right = Gathered::find(rewriter, right).map(|found| (found, false));
    let on_left = || Gathered::find(rewriter, left).map(|found| (found, true));
    need!(let Some((gathered, is_on_left)) = on_right.or_else(on_left));
    let rows = match is_on_left {
        true => rewriter.transpose_matrices(right)?,
        false => left,
    };
    let stack = match gathered.is_transposed != is_on_left {
        true => rewriter.transpose_matrices(gathered.stack)?,
        false => gathered.stack,
    };
    let shape = rewriter.shape(rows);
    let batch = shape.len() - 2;
    let indices = rewriter.reshape(gathered.indices, &[&shape[..batch], &[Dim::ONE]].concat())?;
    let indices = rewriter.broadcast(indices, &shape[..=batch])?;
    let product = rewriter.emit(Op::GatherMatMul, &[rows, stack, indices])?;
    match is_on_left {
        true => rewriter.transpose_matrices(product).map(Some),
        false => Ok(Some(product)),
    }
}
