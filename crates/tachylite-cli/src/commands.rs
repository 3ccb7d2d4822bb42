//! One module for each command: its `Arguments`, and `execute`.

pub mod compile;
pub mod decode;
pub mod devices;
pub mod generate;
pub mod inspect;
pub mod perf;
pub mod run;
pub mod test;
pub mod verify;
