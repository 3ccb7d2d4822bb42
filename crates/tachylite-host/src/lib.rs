//! Tachylite's own [host kernels](tachylite_ir::HostKernel): the work that tensor primitives would do
//! badly or not at all.
//!
//! A kernel's tables are built once, when it is made, and shared by every plan and run. Nothing here
//! knows of ONNX or of any target.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

#[cfg(feature = "images")]
mod images;
mod keys;
mod lookup;
mod murmur;
mod ngrams;
mod numerals;
mod pattern;
pub mod ragged;
mod spare;
mod split;
mod text;
pub mod trees;
mod unique;

#[cfg(feature = "images")]
pub use images::{Channels, decode_image};
pub use keys::Keys;
pub use lookup::{Lookup, OneHot};
pub use murmur::murmur_hash;
pub use ngrams::{NgramCounter, NgramPool};
pub use numerals::{format_numbers, parse_numbers};
pub use pattern::{FullMatch, Pattern};
pub use split::{Tokenizer, Tokens, split_strings};
pub use text::{Case, Normalizer, join_strings};
pub use unique::unique;

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
