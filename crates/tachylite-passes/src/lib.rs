//! Tachylite's passes, each a function from a module to an equivalent module.
//!
//! [`optimize`] runs once on a whole program and knows no target. [`lower`] runs on each region
//! once it is placed, and turns it into fused kernels within the target's [`Limits`].
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

mod conv_scale;
mod dead_code;
mod decompose;
mod fold;
mod fuse;
mod half_precision;
mod layout;
mod limits;
mod recognize;
mod rewrite;
mod siblings;
mod simplify;
mod users;

use tachylite_ir::{Module, Result, verify};

pub use conv_scale::fold_conv_scales;
pub use dead_code::remove_dead_code;
pub use decompose::decompose;
pub use fold::fold_constants;
pub use fuse::fuse;
pub use half_precision::convert_to_f16;
pub use layout::move_channels_last;
pub use limits::{Limits, Unlimited};
pub use recognize::recognize_composites;
pub use rewrite::merge_common_subexpressions;
pub use siblings::merge_sibling_matmuls;
pub use simplify::simplify;

type Pass<'a> = (&'static str, &'a dyn Fn(&Module) -> Result<Module>);

/// Simplifies a program, nested modules included, and recognises its composite operators.
pub fn optimize(module: &Module) -> Result<Module> {
    run(
        module,
        &[
            ("simplify", &simplify),
            ("fold-conv-scales", &fold_conv_scales),
            ("recognize-composites", &recognize_composites),
        ],
    )
}

/// Turns a module without control operators into parameters, literals and fused kernels.
pub fn lower(module: &Module, limits: &dyn Limits) -> Result<Module> {
    run(
        module,
        &[
            ("decompose", &|module| decompose(module, limits)),
            ("merge-sibling-matmuls", &merge_sibling_matmuls),
            ("move-channels-last", &move_channels_last),
            ("fuse", &|module| fuse(module, limits)),
        ],
    )
}

fn run(module: &Module, passes: &[Pass<'_>]) -> Result<Module> {
    let mut module = remove_dead_code(module)?;
    for (name, pass) in passes {
        let _span = tracing::debug_span!("pass", name).entered();
        let in_pass = |error: tachylite_ir::Error| error.context(format_args!("pass {name}"));
        module = pass(&module).map_err(in_pass)?;
        if cfg!(debug_assertions) {
            verify(&module).map_err(in_pass)?;
        }
    }
    Ok(module)
}
