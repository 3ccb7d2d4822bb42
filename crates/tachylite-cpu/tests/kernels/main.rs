//! Every kernel family against the reference evaluator, on each instruction set of this processor.

mod attention;
mod convolution;
mod elementwise;
mod harness;
mod matmul;
mod movement;
mod no_data;
mod prologue;
mod reduction;
mod target;
