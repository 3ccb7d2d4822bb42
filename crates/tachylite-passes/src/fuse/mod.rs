//! Fusion: from operators to kernels.
//!
//! Views never run. They become the layouts through which kernels load and store. Everything else
//! is fused in two steps:
//!
//! 1. [`groups`] gathers each anchor with the elementwise work that follows it, its epilogue. What
//!    is left over forms groups without an anchor.
//! 2. [`kernels`] turns each group into a kernel, except that a group without an anchor whose
//!    result is read just once is *inlined* into its reader, usually as a prologue.

mod groups;
mod kernels;
mod values;

use tachylite_ir::{Module, Result};

use crate::users::Users;
use crate::{Limits, remove_dead_code};

/// Turns a module without dead code into parameters, literals, fused kernels and their members.
/// Every output is written by a store of its own.
pub fn fuse(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let users = Users::new(module);
    let groups = groups::gather(module, &users, limits)?;
    let mut fuser = kernels::Fuser::new(module, &users, limits)?;
    for group in &groups {
        fuser.add(group)?;
    }
    remove_dead_code(&fuser.finish()?)
}
