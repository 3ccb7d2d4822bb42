//! The operators of the `com.microsoft` domain, which onnxruntime's optimiser and quantiser emit.

pub mod attention;
mod expert_weights;
pub mod experts;
pub mod fused;
pub mod gated;
pub mod grouped_query;
pub mod quantized;
pub mod rotary;
