//! Every family of kernels against the reference evaluator, on the machine's best Vulkan device.

mod attention;
mod check;
mod convolutions;
mod elementwise;
mod memory;
mod movement;
mod no_data;
mod ordering;
mod products;
mod reductions;
mod runs;
