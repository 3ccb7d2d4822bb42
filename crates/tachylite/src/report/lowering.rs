//! The check that each region holds only its own target's kernels.

use tachylite_ir::{Instruction, Module, Op, Result, bail, ensure};

use crate::Fallback;
use crate::open_target::OpenTarget;

pub(super) fn check(module: &Module, targets: &[OpenTarget], fallbacks: &[Fallback]) -> Result<()> {
    if let Some(fallback) = fallbacks
        .iter()
        .find(|fallback| fallback.was_placed_by_hand)
    {
        bail!(
            Unsupported,
            "a region was not lowered for {}: {fallback}",
            fallback.wanted
        );
    }
    check_outer(module, targets)
}

/// Outside its regions, a placed module only moves values around and calls host kernels.
fn check_outer(module: &Module, targets: &[OpenTarget]) -> Result<()> {
    for (value, instruction) in module.iter() {
        match &instruction.op {
            Op::RunOnTarget { target_id, body } => check_region(body, &targets[*target_id])?,
            Op::Parameter { .. }
            | Op::Literal(_)
            | Op::GetTupleElem { .. }
            | Op::Compress { .. }
            | Op::Host(_) => {}
            op => {
                ensure!(
                    !op.modules().is_empty(),
                    Internal,
                    "{value} = {} of {:?} is in no region",
                    op.name(),
                    module.name()
                );
                (op.modules().iter()).try_for_each(|nested| check_outer(nested, targets))?;
            }
        }
    }
    Ok(())
}

fn check_region(body: &Module, target: &OpenTarget) -> Result<()> {
    for (value, instruction) in body.iter() {
        check_kernel(instruction, target).map_err(|error| {
            let (op, region, target) = (instruction.op.name(), body.name(), target.name());
            error.context(format_args!(
                "{value} = {op} of {region} is not lowered for {target}"
            ))
        })?;
    }
    Ok(())
}

fn check_kernel(instruction: &Instruction, target: &OpenTarget) -> Result<()> {
    match &instruction.op {
        Op::Parameter { .. } | Op::Literal(_) | Op::GetTupleElem { .. } => Ok(()),
        Op::Fused(fused) => {
            let operands: Vec<_> = fused.operands.iter().map(|operand| operand.ty()).collect();
            let operands: Vec<_> = operands.iter().collect();
            (fused.anchor.iter()).try_for_each(|anchor| target.supports(anchor, &operands))
        }
        op if target.is_interpreter() && op.modules().is_empty() => Ok(()),
        _ => bail!(Internal, "it is not a kernel"),
    }
}
