//! Microkernels: the inner loops, written once and compiled for each instruction set.
//!
//! Everything else in the crate reaches them through `dyn Microkernels`, and is compiled only once
//! unless it asks for an [`Autovectorizer`](crate::simd::autovectorizer::Autovectorizer). A call
//! does enough work that the dynamic dispatch does not show.

/// Runs `$body` for each vector of a row. The ragged last vector gets its own copy of the body, so
/// that the main loop has no masks.
macro_rules! for_vectors {
    ($simd:ty, $len:expr, |$column:ident, $lanes:ident| $body:block) => {{
        let mut $column = 0;
        while $column + <$simd>::LANES <= $len {
            let $lanes = <$simd>::LANES;
            $body
            $column += $lanes;
            // The compiler would widen the narrowest vectors, with several versions of each loop.
            if <$simd>::LANES < 4 {
                std::hint::black_box(());
            }
        }
        if $column < $len {
            let $lanes = $len - $column;
            $body
        }
    }};
}

mod args;
mod bytes;
mod channelwise;
mod columnwise;
mod compressed;
mod copy;
mod depthwise;
mod dispatch;
mod elementwise;
mod flash_attention;
mod flash_decoding;
mod gather;
pub mod gemm;
mod gemv;
mod int4_gemv;
mod online_softmax;
mod pairwise;
mod recurrent;
mod requantize;
mod rowwise;
mod saturation;
mod tile;
mod winograd;

pub use self::args::{Indirection, PostOps, Prefetch, TileArgs};
pub use self::channelwise::{CHANNELWISE_ROWS, Channelwise};
pub use self::columnwise::LineOp;
pub use self::compressed::{Code, Compressed, Header};
pub use self::depthwise::{RUN, RUN_WINDOWS, run_span};
pub use self::dispatch::{Microkernels, choose};
pub use self::elementwise::{AffineClamp, Bounds, Dequantizer, Quantizer, VectorOp};
pub use self::flash_attention::{KeyBias, KeyTile, Strided};
pub use self::flash_decoding::Segment;
pub use self::gather::{WeightedTaps, clamped};
pub use self::gemm::{GemmConfig, GemmMicrokernel, GemmSpec};
pub use self::int4_gemv::{Limbs, limbs_len};
pub use self::online_softmax::OnlineSoftmax;
pub use self::pairwise::{PANEL_BYTES, PairwiseArgs, Term};
pub use self::recurrent::{CodeProducts, Gates, Levels};
pub use self::requantize::{RequantizeStep, Source};
pub use self::rowwise::Softmax;
pub use self::saturation::{SaturatedBlock, SaturatingWeights};
pub use self::winograd::{MAX_SIDE, Planes, WinogradTile};
