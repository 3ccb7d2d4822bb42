//! Fusion: from operators to kernels.
//!
//! Views never run. They become the layouts through which kernels load and store. Everything else
//! is fused in two steps:
//!
//! 1. [`groups`] gathers each anchor with the elementwise work that follows it, its epilogue. What
//!    is left over forms groups without an anchor.
//! 2. [`kernels`] turns each group into a kernel, except that a group without an anchor whose
//!    result is read just once is *inlined* into its reader, usually as a prologue.
//!
//! Where [`in_place_concat`] finds that it pays, a concatenation has no kernel: the kernels that compute its
//! inputs store them side by side.

mod groups;
mod in_place_concat;
mod kernels;
mod rounding;
mod values;

use tachylite_ir::{Module, Result};

use self::in_place_concat::Joins;
use crate::users::Users;
use crate::{Limits, eliminate_dead_code};

/// How large a kernel may grow.
#[derive(Clone, Copy)]
struct Size {
    /// The instructions in its group.
    members: usize,
    /// The nodes that are inlined into it.
    inlined_nodes: usize,
}

/// Turns a module without dead code into parameters, literals, fused kernels and their members.
/// Every output is written by a store of its own.
pub fn fuse(module: &Module, limits: &dyn Limits) -> Result<Module> {
    // These keep a kernel's live values in registers, and its shader quick to compile.
    let size = Size {
        members: 48,
        inlined_nodes: 64,
    };
    make_kernels(module, limits, size, Joins::plan)
}

/// As [`fuse`], but with a kernel for each operator that is not a view.
pub(crate) fn make_separate_kernels(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let size = Size {
        members: 1,
        inlined_nodes: 0,
    };
    make_kernels(module, limits, size, Joins::required)
}

fn make_kernels(
    module: &Module,
    limits: &dyn Limits,
    size: Size,
    plan_joins: fn(&Module, &Users, &dyn Limits) -> Joins,
) -> Result<Module> {
    let users = Users::new(module);
    let joins = plan_joins(module, &users, limits);
    let groups = groups::gather(module, &users, limits, &joins, size.members)?;
    let mut fuser = kernels::Fuser::new(module, &users, limits, &joins, size.inlined_nodes)?;
    for group in &groups {
        fuser.add(group)?;
    }
    eliminate_dead_code(&fuser.finish()?)
}
