//! onnxruntime's C API over the facade: an independent implementation, with the same ABI.
//!
//! A client calls `OrtGetApiBase`, and gets a table of functions. Each is written as a safe Rust
//! function, in the file of its family, and `abi` makes the entry that C calls.

mod abi;
mod adapter;
mod allocator;
mod binding;
mod containers;
mod custom;
mod devices;
mod element;
mod environment;
mod logging;
mod memory_info;
mod metadata;
mod options;
mod pairs;
mod profile;
mod providers;
mod run;
mod run_options;
mod session;
mod status;
mod strings;
mod table;
mod tensor;
mod type_info;
mod value;
#[cfg(windows)]
mod windows;

/// A list that is usually short, and then costs a run no allocation.
type Few<T> = smallvec::SmallVec<[T; 4]>;

pub use custom::load_operators;
pub use table::{FAMILIES, MISSING, OrtGetApiBase, WITHOUT_EFFECT};
