//! Mixed precision for a target that computes in `f32` whatever the type, as a CPU does.
//!
//! There 16-bit activations only add conversions. So just the operands of the contractions that gain
//! are narrowed, and everything between those stays `f32`. Any other matmul keeps its weights in
//! 16 bits, since fetching them is all the work when it has few rows.

use tachylite_ir::ScalarOp::Add;
use tachylite_ir::{DType, HalfPrecision, Module, Op, Result, Scalar, ValueId};

use super::half::{MASK, is_quantized, keep_finite};
use super::layer::{is_outer_product, plain_weights};
use super::{Gains, Scope};
use crate::fold::SMALL;
use crate::lazy::LazyOps;
use crate::rewrite::{broadcast_constant, either_order, rebuild};
use crate::users::Users;

/// Gives operands of type `half` to the `f32` contractions that gain by it.
pub fn narrow_operands(
    module: &Module,
    half: DType,
    scope: Scope<'_>,
    gains: Gains<'_>,
) -> Result<Module> {
    let is_f32 = |value| {
        module
            .checked_type(value)
            .is_ok_and(|ty| ty.dtype == DType::F32)
    };
    let is_candidate = |value: ValueId| {
        module[value].op.half_precision() == HalfPrecision::Always
            && is_f32(value)
            && scope.includes(&module[value])
            && !is_outer_product(module, value)
            && !is_quantized(module, value)
    };

    // An operand is narrowed before it is moved about, so that the kernel that computes it does that.
    let mut is_only_read_narrow = vec![true; module.len()];
    for output in module.outputs() {
        is_only_read_narrow[output.index()] = false;
    }
    let mut are_narrowed = vec![false; module.len()];
    for (value, instruction) in module.iter().rev() {
        let op = &instruction.op;
        let moves = op.is_view() || matches!(op, Op::Concat { .. } | Op::Pad { .. });
        are_narrowed[value.index()] = match moves {
            true => is_f32(value) && is_only_read_narrow[value.index()],
            false => is_candidate(value) && gains(module, value),
        };
        for (position, input) in instruction.inputs.iter().enumerate() {
            is_only_read_narrow[input.index()] &=
                are_narrowed[value.index()] && !is_mask(op, position);
        }
    }

    let users = Users::new(module);
    let nested = |_, nested: &Module| narrow_operands(nested, half, scope, gains);
    rebuild(module, nested, |rewriter, value, mut op, mut inputs| {
        let (originals, takes_half) = (&module[value].inputs, are_narrowed[value.index()]);
        let dtype = if takes_half { half } else { DType::F32 };
        let keeps_type = match op {
            // A part of a tensor is no reason to narrow all of it.
            Op::Slice(_) => !is_only_read_narrow[originals[0].index()],
            _ => op.is_view() && !takes_half,
        };
        let residual = shared_residual(module, &users, value, &are_narrowed);
        for (position, input) in inputs.iter_mut().enumerate() {
            if is_f32(originals[position]) && !keeps_type {
                if residual == Some(originals[position]) {
                    *input = rewriter.cast(*input, half)?;
                }
                if is_mask(&op, position) {
                    *input = keep_finite(rewriter, *input, dtype)?;
                }
                *input = rewriter.cast(*input, dtype)?;
            }
        }
        match &mut op {
            Op::Pad { value, .. } if takes_half => *value = Scalar::from_f64(half, value.to_f64()),
            Op::MatMul { .. } | Op::GatherMatMul if !takes_half && is_candidate(value) => {
                if let Some(weights) = plain_weights(module, originals[1])
                    && weights.count() > SMALL
                    && (weights.shape().len() == 2 || op == Op::GatherMatMul)
                {
                    inputs[1] = rewriter.literal(&weights.cast(half)?.cast(DType::F32)?)?;
                }
            }
            _ => {}
        }
        rewriter.emit(op, &inputs)
    })
}

/// The residual that a value adds to a narrowed convolution's result, if another such convolution
/// reads it too. Sharing that one's operand spares storing a picture in both types.
fn shared_residual(
    module: &Module,
    users: &Users,
    sum: ValueId,
    are_narrowed: &[bool],
) -> Option<ValueId> {
    let summands = |value: ValueId| {
        let inputs = module[value].inputs[..].try_into().ok();
        (inputs
            .filter(|_| module[value].op == Add.into())
            .into_iter())
        .flat_map(either_order)
    };
    let is_layer =
        |value: ValueId| matches!(module[value].op, Op::Conv(_)) && are_narrowed[value.index()];
    let is_biased_layer = |value| {
        summands(value)
            .any(|(layer, bias)| is_layer(layer) && broadcast_constant(module, bias).is_some())
    };
    let (_, residual) = summands(sum).find(|&(result, residual)| {
        (is_layer(result) || is_biased_layer(result))
            && users.of(residual).iter().any(|&user| is_layer(user))
    })?;
    Some(residual)
}

fn is_mask(op: &Op, position: usize) -> bool {
    matches!(op, Op::Attention(_)) && position == MASK
}
