//! Constant folding.
//!
//! Small results are computed at once by the reference evaluator. Large ones become lazy constants,
//! which a target evaluates as it packs its weights, so that compiling a plan never copies a weight.

use tachylite_ir::{Constant, Contents, Folding, Module, Op, Result, Sizes, Type, ValueId};

use crate::lazy::LazyOps;
use crate::quantized::to_quantized;
use crate::rewrite::{Rewriter, Rewritten, Rule, broadcast_constant, need, rewrite};

/// The most elements that are computed at once: above any per-channel vector, below any weight
/// matrix worth sharing between plans.
pub(crate) const SMALL: usize = 16 * 1024;

/// A lazy constant is compared and printed as a tree, so a shared part counts once per use. This
/// bounds the repetition.
const MAX_LAZY_STEPS: usize = 64;

/// Weights are padded to a whole number of strides, which in three dimensions can make them several
/// times larger. Anything else that grows is cheaper to compute than to keep.
const MAX_PADDING_GROWTH: usize = 8;

/// About a tenth of a second of the reference evaluator.
const MAX_FLOPS: i64 = 1 << 29;

pub(crate) const RULES: &[Rule] = &[reshape_stored, fold, fold_host_result];

/// Replaces instructions that depend only on constants with literals.
pub fn fold_constants(module: &Module) -> Result<Module> {
    rewrite(module, &[RULES])
}

/// Reshaping stored bytes needs no copy, whatever their size.
fn reshape_stored(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::Reshape(shape) = rewriter.op(value));
    need!(let Op::Literal(constant) = rewriter.op(rewriter.input(value)));
    need!(let (Contents::Stored(_) | Contents::Packed { .. }) = constant.contents());
    need!(let Some(shape) = shape.as_constant());
    rewriter.literal(&constant.reshape(&shape)?).map(Some)
}

fn fold(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    let instruction = &rewriter[value];
    let op = &instruction.op;
    need!(op.folding() != Folding::Never);
    need!(let Type::Tensor(ty) = &instruction.ty);
    need!(let Some(shape) = ty.shape.as_constant());
    let count: usize = shape.iter().product();

    let mut inputs = Vec::new();
    let mut distinct_elements = 0_usize;
    for &input in &instruction.inputs {
        need!(let Some(constant) = broadcast_constant(rewriter, input));
        distinct_elements = distinct_elements.saturating_add(constant.count());
        inputs.push(match rewriter.op(input) {
            Op::Literal(_) => constant.clone(),
            _ if op.is_view() || rewriter.ty(input).shape.as_constant().is_none() => {
                return Ok(None);
            }
            broadcast => Constant::lazy(broadcast.clone(), vec![constant.clone()])?,
        });
    }
    need!(!has_symbols(op));

    let lazy = Constant::lazy(op.clone(), inputs)?;
    // Evaluated, a transposed matrix of quantised weights could no longer be multiplied as codes.
    let is_quantized = matches!(op, Op::Transpose(_)) && to_quantized(&lazy).is_some();
    let constant = if is_small(&lazy) && !is_quantized {
        tachylite_ref::materialize(&lazy)?.into()
    } else {
        let is_compact = match op {
            Op::Pad { .. } => count <= distinct_elements.saturating_mul(MAX_PADDING_GROWTH),
            _ => count <= distinct_elements,
        };
        need!(is_compact && is_quick(&lazy) && steps(&lazy) <= MAX_LAZY_STEPS);
        lazy
    };
    rewriter.literal(&constant).map(Some)
}

/// A result of a pure host kernel on small constants. Its failure is left for a run to meet, since the
/// call may be in a loop that makes no trips.
fn fold_host_result(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::GetTupleElem { index }, [call])) = rewriter.parts(value));
    need!(let op @ Op::Host(host) = rewriter.op(call));
    need!(op.is_pure() && !host.is_unranked);
    let mut counts = host.results.iter().map(|ty| ty.shape.count().as_constant());
    need!(counts.all(|count| count.is_some_and(|count| count <= SMALL as i64)));
    let mut inputs = Vec::new();
    for &input in &rewriter[call].inputs {
        need!(let Op::Literal(constant) = rewriter.op(input));
        need!(is_small(constant));
        inputs.push(tachylite_ref::materialize(constant)?);
    }
    need!(let Ok(mut results) = tachylite_ref::evaluate(op, &inputs, &Sizes::default()));
    rewriter
        .literal(&results.swap_remove(index).into())
        .map(Some)
}

/// Whether a lazy constant's last step takes about one sweep over its inputs, or is a small matmul.
fn is_quick(lazy: &Constant) -> bool {
    let Contents::Lazy { op, inputs } = lazy.contents() else {
        return true;
    };
    match op.folding() {
        Folding::Always => true,
        Folding::IfCheap => {
            let types: Vec<_> = inputs.iter().map(Constant::ty).collect();
            let flops = op.flops(&types, &lazy.count().into()).as_constant();
            flops.is_some_and(|flops| flops <= MAX_FLOPS)
        }
        Folding::IfSmall | Folding::Never => false,
    }
}

fn has_symbols(op: &Op) -> bool {
    let no_sizes = Sizes::default();
    op.map_dims(&|dim| dim.evaluate(&no_sizes).unwrap_or(0).into()) != *op
}

fn is_small(constant: &Constant) -> bool {
    constant.count() <= SMALL && constant.contents().parts().into_iter().all(is_small)
}

fn steps(constant: &Constant) -> usize {
    match constant.contents() {
        Contents::Stored(_) => 0,
        derived => 1 + derived.parts().into_iter().map(steps).sum::<usize>(),
    }
}
