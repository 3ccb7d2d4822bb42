//! The inner loops, written once and compiled for each instruction set.
//!
//! Everything else in the crate reaches them through `dyn Routines` and is compiled only once. A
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

pub use self::compressed::{Code, Compact};
pub use self::depthwise::{RUN, RUN_WINDOWS, run_span};
pub use self::elementwise::{Bounds, Dequantizer, Function, Quantizer, Ramp};
pub use self::flash_decoding::Segment;
pub use self::int4_gemv::digits_len;
pub use self::integer::Words;
pub use self::requantize::Requantize;
pub use self::rowwise::Softmax;
pub use self::saturation::{Clipped, Hazards};
pub use self::tile::{Channelwise, Element, Finish, Panel, TILE_ROWS, Taps, Upcoming};
pub use self::winograd::{MAX_SIDE, Planes, Tiling};
use crate::base::matrix::{AnyStrip, Extent, Strip};
use crate::simd::Simd;

macro_rules! routines {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)? = $function:path;)*) => {
        /// The inner loops of one instruction set.
        pub trait Routines: Send + Sync {
            /// The number of `f32` in a vector.
            fn lanes(&self) -> usize;

            /// The number of columns in a full register tile.
            fn panel_width(&self) -> usize;

            /// Whether tiles can multiply [`Element::Quads`].
            fn multiplies_quads(&self) -> bool;

            /// Whether those saturate at their weights' [`Hazards`].
            fn clips_quads(&self) -> bool;

            /// Whether there are the instructions for [`int4_gemv`].
            fn multiplies_digits(&self) -> bool;

            $(
                #[doc = concat!("Calls [`", stringify!($function), "`].")]
                ///
                /// # Safety
                /// As for that function.
                unsafe fn $name(&self, $($parameter: $type),*) $(-> $result)?;
            )*
        }

        impl<S: Simd> Routines for S {
            fn lanes(&self) -> usize {
                S::LANES
            }

            fn panel_width(&self) -> usize {
                S::LANES * S::TILE_VECTORS
            }

            fn multiplies_quads(&self) -> bool {
                self.has_quads() || S::HAS_CLIPPED_QUADS
            }

            fn multiplies_digits(&self) -> bool {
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

routines! {
    fn multiply(element: Element, panel: &Panel) = tile::multiply;
    fn undo_saturation(hazards: &Hazards, block: Clipped) = saturation::undo_saturation;
    fn widen(form: Compact, panel: Strip, steps: Range<usize>, output: Strip) = compressed::widen;
    fn times_compact(form: Compact, row: *const f32, panels: *const f32, size: Extent, finish: &Finish)
        = compressed::times_compact;
    fn write_digits(form: Compact, row: *const f32, depth: usize, digits: *mut f32) -> bool
        = int4_gemv::write_digits;
    fn times_digits(form: Compact, row: *const f32, panels: *const f32, size: Extent, finish: &Finish)
        = int4_gemv::times_digits;
    fn channelwise(kind: Channelwise, panel: &Panel) = tile::channelwise;
    fn transform_filters(factors: &[[f32; 3]], line: usize, taps: Planes, extent: Extent, output: Planes)
        = winograd::transform_filters;
    fn transform_input(tiling: Tiling, taps: Taps, extent: Extent, planes: Planes) -> u32
        = winograd::transform_input;
    fn energy(row: *const f32, len: usize) -> f32 = winograd::energy;
    fn transform_output(tiling: Tiling, planes: Planes, extent: Extent, lines: &[Finish])
        = winograd::transform_output;
    fn depthwise(window: (usize, usize), panel: &Panel) = depthwise::depthwise;
    fn times_matrix(row: *const f32, matrix: Strip, extent: Extent, finish: &Finish)
        = gemv::times_matrix;
    fn times_transpose(row: *const f32, transpose: Strip, extent: Extent, finish: &Finish)
        = gemv::times_transpose;
    fn map(function: Function, operands: [Strip; 3], output: Strip, extent: Extent) -> bool
        = elementwise::map;
    fn words(function: Words, operands: [AnyStrip; 2], output: AnyStrip, extent: Extent)
        = integer::words;
    fn requantize(steps: &Requantize<AnyStrip>, sums: Strip, extent: Extent)
        = requantize::requantize;
    fn softmax(options: Softmax, mask: Option<Strip>, input: Strip, output: Strip, extent: Extent)
        = rowwise::softmax;
    fn attend(segment: &Segment) = flash_decoding::attend;
    fn normalize(norm: Norm, epsilon: f32, input: Strip, output: Strip, extent: Extent)
        = rowwise::normalize;
    fn fold(reduction: Reduction, input: Strip, results: *mut f32, extent: Extent) = rowwise::fold;
    fn multiply_doubles(row: *const f64, matrix: Strip<f64>, sums: *mut f64, extent: Extent)
        = gemv::multiply_doubles;
    fn copy(source: Strip, destination: Strip, extent: Extent) = copy::copy;
    fn transpose(source: Strip, destination: Strip, extent: Extent) = copy::transpose;
}
