//! The check that each region holds only its own target's kernels.

use tachylite_ir::{Instruction, Module, Op, Result, bail, ensure};

use crate::Fallback;
use crate::site::Site;

pub(super) fn check(module: &Module, sites: &[Site], fallbacks: &[Fallback]) -> Result<()> {
    if let Some(strayed) = fallbacks
        .iter()
        .find(|fallback| fallback.was_placed_by_hand)
    {
        bail!(
            Unsupported,
            "a region was not lowered for {}: {strayed}",
            strayed.wanted
        );
    }
    check_outer(module, sites)
}

/// Outside its regions, a placed module only moves values around.
fn check_outer(module: &Module, sites: &[Site]) -> Result<()> {
    for (value, instruction) in module.iter() {
        match &instruction.op {
            Op::RunOnTarget { target_id, body } => check_region(body, &sites[*target_id])?,
            Op::Parameter { .. }
            | Op::Literal(_)
            | Op::GetTupleElem { .. }
            | Op::Compress { .. } => {}
            op => {
                ensure!(
                    !op.modules().is_empty(),
                    Internal,
                    "{value} = {} of {:?} is in no region",
                    op.name(),
                    module.name()
                );
                (op.modules().iter()).try_for_each(|nested| check_outer(nested, sites))?;
            }
        }
    }
    Ok(())
}

fn check_region(body: &Module, site: &Site) -> Result<()> {
    for (value, instruction) in body.iter() {
        check_kernel(instruction, site).map_err(|error| {
            let (op, region, target) = (instruction.op.name(), body.name(), site.backend.name());
            error.context(format_args!(
                "{value} = {op} of {region} is not lowered for {target}"
            ))
        })?;
    }
    Ok(())
}

fn check_kernel(instruction: &Instruction, site: &Site) -> Result<()> {
    match &instruction.op {
        Op::Parameter { .. } | Op::Literal(_) | Op::GetTupleElem { .. } => Ok(()),
        Op::Fused(fused) => {
            let operands: Vec<_> = fused.operands.iter().map(|operand| operand.ty()).collect();
            let operands: Vec<_> = operands.iter().collect();
            (fused.anchor.iter()).try_for_each(|anchor| site.backend.supports(anchor, &operands))
        }
        op if site.interprets && op.modules().is_empty() => Ok(()),
        _ => bail!(Internal, "it is not a kernel"),
    }
}
