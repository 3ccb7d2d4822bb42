//! The three steps of a plan: compile, bind and run.

pub mod bind;
mod compile;
mod in_place;
mod run;
pub mod runtime;
