//! Looking rows up in a quantised table, which need never be dequantised whole.

use tachylite_ir::{Constant, Contents, Dim, Op, Result, Shape, ValueId};

use crate::Factors;
use crate::fold::SMALL;
use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(super) const RULES: &[Rule] = &[gather_codes];

/// Bounds the walk through a recipe whose steps are shared many times.
const MAX_STEPS: usize = 8;

/// Gathers codes and scales, and dequantises only those.
fn gather_codes(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::Gather { axis: 0 }, [table, indices])) = rewriter.parts(value));
    need!(let Op::Literal(table) = rewriter.op(table).clone());
    need!(table.count() > SMALL && Factors::of(&table).is_some());
    let indices = rewriter.reshape(indices, &[rewriter.shape(indices).count()])?;
    let rows = rows_of(rewriter, &table, indices, MAX_STEPS)?;
    rewriter.reshape(rows, &rewriter.shape(value)).map(Some)
}

/// Some rows of a constant. The steps of its recipe that keep rows apart are done on those alone.
fn rows_of(
    rewriter: &mut Rewriter<'_>,
    constant: &Constant,
    indices: ValueId,
    steps: usize,
) -> Result<ValueId> {
    let count: Dim = rewriter.shape(indices).count();
    let shape: Shape = constant.ty().shape.with(0, count);
    if let Contents::Lazy { op, inputs } = constant.contents()
        && constant.dtype().is_float()
        && steps > 0
    {
        let keeps_rows = |input: &Constant| input.shape().first() == constant.shape().first();
        match (op, &inputs[..]) {
            (Op::Elementwise(_), _) => {
                let mut operands = Vec::new();
                for input in inputs {
                    operands.push(rows_of(rewriter, input, indices, steps - 1)?);
                }
                return rewriter.emit(op.clone(), &operands);
            }
            (Op::Reshape(_), [input]) if keeps_rows(input) => {
                let rows = rows_of(rewriter, input, indices, steps - 1)?;
                return rewriter.reshape(rows, &shape);
            }
            (Op::Broadcast(_), [input]) => {
                let rows = match keeps_rows(input) {
                    true => rows_of(rewriter, input, indices, 0)?,
                    false => rewriter.literal(input)?,
                };
                return rewriter.broadcast(rows, &shape);
            }
            _ => {}
        }
    }
    let table = rewriter.literal(constant)?;
    rewriter.append(Op::Gather { axis: 0 }, &[table, indices])
}
