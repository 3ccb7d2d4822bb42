//! The inner loops, written once and compiled for each instruction set.
//!
//! Everything else in the crate reaches them through `dyn Microkernels` and is compiled only once. A
//! call does enough work that the indirection does not show.

/// Runs `$body` for each vector of a row. The ragged last vector gets its own copy of the body, so
/// that the main loop has no masks.
macro_rules! for_vectors {
    ($simd:ty, $len:expr, |$column:ident, $lanes:ident| $body:block) => {{
        let mut $column = 0;
        while $column + <$simd>::LANES <= $len {
            let $lanes = <$simd>::LANES;
            $body
            $column += $lanes;
        }
        if $column < $len {
            let $lanes = $len - $column;
            $body
        }
    }};
}

mod accumulate;
mod compressed;
mod copy;
mod depthwise;
mod elementwise;
mod flash_decoding;
mod gemv;
mod int4_gemv;
mod integer;
mod requantize;
mod rowwise;
mod saturation;
mod tile;
mod winograd;

use std::ops::Range;

use tachylite_ir::{Norm, Reduction};

pub use self::compressed::{Code, Compressed};
pub use self::depthwise::{RUN, RUN_WINDOWS, run_span};
pub use self::elementwise::{AffineClamp, Bounds, Dequantizer, Quantizer, VectorOp};
pub use self::flash_decoding::Segment;
pub use self::int4_gemv::limbs_len;
pub use self::integer::IntegerOp;
pub use self::requantize::Requantize;
pub use self::rowwise::Softmax;
pub use self::saturation::{SaturatedBlock, SaturatingWeights};
pub use self::tile::{Channelwise, Element, Indirection, PostOps, Prefetch, TILE_ROWS, TileArgs};
pub use self::winograd::{MAX_SIDE, Planes, WinogradTile};
use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::simd::Simd;

macro_rules! microkernels {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)? = $function:path;)*) => {
        /// The inner loops of one instruction set.
        pub trait Microkernels: Send + Sync {
            /// The number of `f32` in a vector.
            fn lanes(&self) -> usize;

            /// The number of columns in a full register tile.
            fn panel_width(&self) -> usize;

            /// Whether tiles can multiply [`Element::Quads`].
            fn multiplies_quads(&self) -> bool;

            /// Whether those saturate at their weights' [`SaturatingWeights`].
            fn clips_quads(&self) -> bool;

            /// Whether there are the instructions for [`int4_gemv`].
            fn has_int4_gemv(&self) -> bool;

            $(
                #[doc = concat!("Calls [`", stringify!($function), "`].")]
                ///
                /// # Safety
                /// As for that function.
                unsafe fn $name(&self, $($parameter: $type),*) $(-> $result)?;
            )*
        }

        impl<S: Simd> Microkernels for S {
            fn lanes(&self) -> usize {
                S::LANES
            }

            fn panel_width(&self) -> usize {
                S::LANES * S::TILE_VECTORS
            }

            fn multiplies_quads(&self) -> bool {
                self.has_quads() || S::HAS_CLIPPED_QUADS
            }

            fn has_int4_gemv(&self) -> bool {
                S::HAS_BYTE_PAIRS
            }

            fn clips_quads(&self) -> bool {
                !self.has_quads()
            }

            $(
                unsafe fn $name(&self, $($parameter: $type),*) $(-> $result)? {
                    let simd = *self;
                    simd.vectorize(
                        #[inline(always)]
                        move || {
                            // SAFETY: the contract is the same.
                            unsafe { $function(simd, $($parameter),*) }
                        },
                    )
                }
            )*
        }
    };
}

microkernels! {
    fn multiply(element: Element, panel: &TileArgs) = tile::multiply;
    fn undo_saturation(hazards: &SaturatingWeights, block: SaturatedBlock) = saturation::undo_saturation;
    fn widen(form: Compressed, panel: MatrixPtr, steps: Range<usize>, output: MatrixPtr) = compressed::widen;
    fn gemv_compressed(form: Compressed, row: *const f32, panels: *const f32, size: Extent, finish: &PostOps)
        = compressed::gemv_compressed;
    fn write_limbs(form: Compressed, row: *const f32, depth: usize, digits: *mut f32) -> bool
        = int4_gemv::write_limbs;
    fn gemv_int4(form: Compressed, row: *const f32, panels: *const f32, size: Extent, finish: &PostOps)
        = int4_gemv::gemv_int4;
    fn channelwise(kind: Channelwise, panel: &TileArgs) = tile::channelwise;
    fn transform_filters(factors: &[[f32; 3]], line: usize, taps: Planes, extent: Extent, output: Planes)
        = winograd::transform_filters;
    fn transform_input(tiling: WinogradTile, taps: Indirection, extent: Extent, planes: Planes) -> u32
        = winograd::transform_input;
    fn energy(row: *const f32, len: usize) -> f32 = winograd::energy;
    fn transform_output(tiling: WinogradTile, planes: Planes, extent: Extent, lines: &[PostOps])
        = winograd::transform_output;
    fn depthwise(window: (usize, usize), panel: &TileArgs) = depthwise::depthwise;
    fn gemv(row: *const f32, matrix: MatrixPtr, extent: Extent, finish: &PostOps)
        = gemv::gemv;
    fn gemv_transposed(row: *const f32, transpose: MatrixPtr, extent: Extent, finish: &PostOps)
        = gemv::gemv_transposed;
    fn map(function: VectorOp, operands: [MatrixPtr; 3], output: MatrixPtr, extent: Extent) -> bool
        = elementwise::map;
    fn words(function: IntegerOp, operands: [AnyMatrixPtr; 2], output: AnyMatrixPtr, extent: Extent)
        = integer::words;
    fn requantize(steps: &Requantize<AnyMatrixPtr>, sums: MatrixPtr, extent: Extent)
        = requantize::requantize;
    fn softmax(options: Softmax, mask: Option<MatrixPtr>, input: MatrixPtr, output: MatrixPtr, extent: Extent)
        = rowwise::softmax;
    fn attend(segment: &Segment) = flash_decoding::attend;
    fn normalize(norm: Norm, epsilon: f32, input: MatrixPtr, output: MatrixPtr, extent: Extent)
        = rowwise::normalize;
    fn fold(reduction: Reduction, input: MatrixPtr, results: *mut f32, extent: Extent) = rowwise::fold;
    fn gemv_f64(row: *const f64, matrix: MatrixPtr<f64>, sums: *mut f64, extent: Extent)
        = gemv::gemv_f64;
    fn copy(source: MatrixPtr, destination: MatrixPtr, extent: Extent) = copy::copy;
    fn transpose(source: MatrixPtr, destination: MatrixPtr, extent: Extent) = copy::transpose;
}
