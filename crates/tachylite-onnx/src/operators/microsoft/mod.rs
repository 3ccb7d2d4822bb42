//! The operators of the `com.microsoft` domain, which onnxruntime's optimiser and quantiser emit.

pub mod attention;
pub mod diffusion;
mod expert_weights;
pub mod experts;
pub mod fused;
pub mod gated;
pub mod generation;
pub mod grouped_query;
pub mod nchwc;
pub mod packed;
pub mod position_bias;
pub mod quantized;
pub mod rotary;
mod shared_buffer;
pub mod time_warping;
