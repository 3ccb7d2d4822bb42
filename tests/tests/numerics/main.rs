//! Exact results for every element type, through the passes and on every target.

mod element_types;
mod ieee754;
