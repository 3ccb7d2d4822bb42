//! Tachylite's compiler passes, each a function from a module to an equivalent module.
//!
//! A [`Pipeline`] gives their order. [`optimize`] runs the target-independent passes once on a whole
//! model. [`lower`] runs on each region after placement, and turns it into fused kernels within the
//! target's [`Limits`].
//!
//! A pass names an operator only in a rewrite that is particular to it. Everything else asks for the
//! operator's [properties](tachylite_ir::op::Definition), so a new operator changes no pass.
//!
//! [`page_decoder`] and [`vmap`] are transformations: they change what a module takes and gives.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

mod blockwise;
mod conv_scale;
mod dead_code;
mod decompose;
mod fold;
mod fuse;
mod horizontal_fusion;
mod layout;
mod lazy;
mod limits;
mod paging;
mod pipeline;
mod precision;
mod projection;
mod qdq;
mod quantized;
mod recognize;
mod rewrite;
mod simplify;
mod slice_hoisting;
mod users;
mod vmap;

use tachylite_ir::{Module, Result};

pub use conv_scale::fold_conv_scales;
pub use dead_code::eliminate_dead_code;
pub use decompose::decompose;
pub use fold::fold_constants;
pub use fuse::fuse;
pub use horizontal_fusion::merge_sibling_matmuls;
pub use layout::{move_channels_last, sink_transposes};
pub use lazy::LazyOps;
pub use limits::{Limits, Unlimited};
pub use paging::{DecoderInput, PagedSizes, is_causal, page_decoder};
pub use pipeline::Pipeline;
pub use precision::{
    Gains, Ranges, Scope, contractions, convert_to_f32, convert_to_half, narrow_operands,
    observe_ranges, quantize_layers, quantize_tables, quantize_weights,
};
pub use projection::fuse_projections;
pub use qdq::lower_qdq;
pub use quantized::stack_as_matrix;
pub use recognize::recognize_composites;
pub use simplify::simplify;
pub use slice_hoisting::hoist_slices;
pub use vmap::vmap;

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");

/// Runs [`Pipeline::optimize`] with every pass.
pub fn optimize(module: &Module) -> Result<Module> {
    Pipeline::default().optimize(module)
}

/// Runs [`Pipeline::lower`] with every pass.
pub fn lower(module: &Module, limits: &dyn Limits) -> Result<Module> {
    Pipeline::default().lower(module, limits)
}
