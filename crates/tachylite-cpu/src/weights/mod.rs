//! Weight packing: constants in the layouts that kernels read, made once and shared between plans.

mod cache;
mod direct;
mod format;
mod halves;
mod matrix;
mod narrowing_cost;
mod pack;
mod panels;
mod quantized;
mod row_major;
mod winograd_cost;

pub use self::cache::{Cache, Weight};
pub use self::format::{Format, Request, is_exact_in_floats};
pub use self::narrowing_cost::gains_from;
pub use self::pack::{Packing, low_bits};
pub use self::panels::Panels;
pub use self::winograd_cost::{MAX_TILES, tiles_per_chunk};
