//! The three steps of a plan: compile, bind and run.

pub mod compile;
mod in_place;
pub mod run;
