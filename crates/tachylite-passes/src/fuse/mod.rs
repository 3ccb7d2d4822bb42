//! Kernel fusion: prologue and epilogue fusion around an anchor, and loop fusion of what is left.
//!
//! Views never run. They become the layouts through which kernels load and store. Everything else
//! is fused in two steps:
//!
//! 1. [`groups`] puts each anchor in a fusion group with the elementwise work that follows it, its
//!    epilogue. What is left over forms groups without an anchor.
//! 2. [`kernels`] turns each group into a kernel, except that a group without an anchor whose
//!    result is read just once is *inlined* into its reader, usually as a prologue.
//!
//! Where [`in_place_concat`] finds that it pays, a concatenation has no kernel: the kernels that
//! compute its inputs store them side by side.

mod groups;
mod in_place_concat;
mod kernels;
mod rounding;
mod values;

use tachylite_ir::{Module, Result};

use self::in_place_concat::InPlaceConcats;
use crate::Limits;
use crate::users::Users;

/// How large a kernel may grow.
#[derive(Clone, Copy)]
struct KernelSize {
    /// The instructions in its group.
    members: usize,
    /// The nodes that are inlined into it.
    inlined_nodes: usize,
}

/// Turns a module without dead code into parameters, literals, fused kernels and their members.
/// Every output is written by a store of its own.
pub fn fuse(module: &Module, limits: &dyn Limits) -> Result<Module> {
    // These keep a kernel's live values in registers, and its shader quick to compile.
    let size = KernelSize {
        members: 48,
        inlined_nodes: 64,
    };
    make_kernels(module, limits, size, InPlaceConcats::plan)
}

/// As [`fuse`], but with a kernel for each operator that is not a view.
pub(crate) fn make_separate_kernels(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let size = KernelSize {
        members: 1,
        inlined_nodes: 0,
    };
    make_kernels(module, limits, size, InPlaceConcats::required)
}

fn make_kernels(
    module: &Module,
    limits: &dyn Limits,
    size: KernelSize,
    plan_concats: fn(&Module, &Users, &dyn Limits) -> InPlaceConcats,
) -> Result<Module> {
    let users = Users::new(module);
    let in_place = plan_concats(module, &users, limits);
    let groups = groups::form_groups(module, &users, limits, &in_place, size.members)?;
    let mut fuser = kernels::Fuser::new(module, &users, limits, &in_place, size.inlined_nodes)?;
    for group in &groups {
        fuser.add(group)?;
    }
    let mut kernels = fuser.finish()?;
    kernels.remove_dead_code();
    Ok(kernels)
}
