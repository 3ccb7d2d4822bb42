//! Run-time dispatch: the table of one instruction set's microkernels, and the choice of table.

use std::ops::Range;

use tachylite_ir::{DType, Norm, Reduction, Result, ensure, error};

use super::args::{Indirection, PostOps, TileArgs};
use super::channelwise::Channelwise;
use super::columnwise::LineOp;
use super::compressed::Compressed;
use super::elementwise::{Dequantizer, Quantizer, VectorOp};
use super::flash_attention::{self, KeyTile};
use super::flash_decoding::Segment;
use super::gather::{self, WeightedTaps};
use super::gemm::GemmRegistry;
use super::int4_gemv::Limbs;
use super::online_softmax::OnlineSoftmax;
use super::pairwise::{self, PairwiseArgs};
use super::recurrent::{CodeProducts, Gates, Levels};
use super::requantize::RequantizeStep;
use super::rowwise::Softmax;
use super::saturation::{SaturatedBlock, SaturatingWeights};
use super::winograd::{Planes, WinogradTile};
use super::{
    bytes, channelwise, columnwise, compressed, copy, depthwise, elementwise, flash_decoding, gemm,
    gemv, int4_gemv, online_softmax, recurrent, requantize, rowwise, saturation, winograd,
};
use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::simd::autovectorizer::Autovectorizer;
use crate::simd::isa::Isa;
use crate::simd::portable::Portable;
use crate::simd::{self, MAX_LANES, Simd};

/// The best instruction set that is the `wanted` one, if any is, and has vectors of at most `width`
/// lanes; and its microkernels.
pub fn choose(wanted: Option<Isa>, width: Option<usize>) -> Result<(Isa, Box<dyn Microkernels>)> {
    let width = width.unwrap_or(MAX_LANES);
    ensure!(
        width.is_power_of_two() && width <= MAX_LANES,
        InvalidInput,
        "the vector width is {width}, but must be 1, 2, 4, 8 or 16"
    );
    let choices = wanted.map_or_else(Isa::detected, |isa| vec![isa]);
    for &isa in &choices {
        let microkernels = table_for(isa, width)
            .ok_or_else(|| error!(Unsupported, "this processor does not have {isa}"))?;
        if microkernels.lanes() <= width {
            return Ok((isa, microkernels));
        }
    }
    Err(error!(
        InvalidInput,
        "{} has vectors wider than {width}", choices[0]
    ))
}

/// The microkernels of an instruction set, if this processor has it. Only the portable ones come in
/// several widths.
fn table_for(isa: Isa, width: usize) -> Option<Box<dyn Microkernels>> {
    Some(match (isa, width) {
        #[cfg(target_arch = "x86_64")]
        (Isa::Avx512, _) => Table::boxed(simd::avx512::Avx512::detect()?),
        #[cfg(target_arch = "x86_64")]
        (Isa::Avx2, _) => Table::boxed(simd::avx2::Avx2::detect()?),
        #[cfg(target_arch = "aarch64")]
        (Isa::Neon, _) => Table::boxed(simd::neon::Neon::detect()?),
        (Isa::Portable, 1) => Table::boxed(Portable::<1>),
        (Isa::Portable, 2) => Table::boxed(Portable::<2>),
        (Isa::Portable, _) => Table::boxed(Portable::<4>),
        _ => return None,
    })
}

struct Table<S> {
    simd: S,
    gemms: GemmRegistry,
}

impl<S: Simd> Table<S> {
    fn boxed(simd: S) -> Box<dyn Microkernels> {
        let gemms = gemm::detect(simd);
        Box::new(Self { simd, gemms })
    }
}

macro_rules! microkernels {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)? = $function:path;)*) => {
        /// The inner loops of one instruction set.
        pub trait Microkernels: Send + Sync {
            /// The number of `f32` in a vector.
            fn lanes(&self) -> usize;

            fn autovectorizer(&self) -> Autovectorizer;

            fn gemms(&self) -> &GemmRegistry;

            /// The columns of an `f32` register tile, and so of a full panel of [`Compressed`] weights.
            fn tile_width(&self) -> usize;

            /// The most rows that [`int4_gemv`] takes, which is none without its instructions.
            fn int4_gemv_rows(&self) -> usize;

            /// Asks for some rows of bytes to be brought near. They need not be valid.
            fn prefetch(&self, bytes: MatrixPtr<u8>, extent: Extent);

            $(
                #[doc = concat!("Calls [`", stringify!($function), "`].")]
                ///
                /// # Safety
                /// As for that function.
                unsafe fn $name(&self, $($parameter: $type),*) $(-> $result)?;
            )*
        }

        impl<S: Simd> Microkernels for Table<S> {
            fn lanes(&self) -> usize {
                S::LANES
            }

            fn autovectorizer(&self) -> Autovectorizer {
                self.simd.autovectorizer()
            }

            fn gemms(&self) -> &GemmRegistry {
                &self.gemms
            }

            fn tile_width(&self) -> usize {
                S::LANES * S::TILE_VECTORS
            }

            fn int4_gemv_rows(&self) -> usize {
                int4_gemv::max_rows(self.simd)
            }

            fn prefetch(&self, bytes: MatrixPtr<u8>, extent: Extent) {
                for row in 0..extent.rows {
                    self.simd.prefetch_words(bytes.at(row, 0).cast(), extent.columns.div_ceil(4));
                }
            }

            $(
                unsafe fn $name(&self, $($parameter: $type),*) $(-> $result)? {
                    let simd = self.simd;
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
    fn often_saturates(saturating: &SaturatingWeights, block: SaturatedBlock) -> bool = saturation::often_saturates;
    fn undo_saturation(saturating: &SaturatingWeights, block: SaturatedBlock) = saturation::undo_saturation;
    fn decompress(form: Compressed, panel: MatrixPtr, steps: Range<usize>, output: MatrixPtr) = compressed::decompress;
    fn gemv_compressed(form: Compressed, row: *const f32, panels: *const f32, size: Extent, post_ops: &PostOps)
        = compressed::gemv_compressed;
    fn write_limbs(limbs: Limbs, row: usize, values: *const f32) -> bool = int4_gemv::write_limbs;
    fn gemv_int4(limbs: Limbs, panels: *const f32, columns: usize, post_ops: &PostOps) = int4_gemv::gemv_int4;
    fn channelwise(kind: Channelwise, args: &TileArgs) = channelwise::channelwise;
    fn transform_filters(factors: &[[f32; 3]], line: usize, taps: Planes, extent: Extent, output: Planes)
        = winograd::transform_filters;
    fn transform_input(tile_size: WinogradTile, taps: Indirection, extent: Extent, planes: Planes) -> u32
        = winograd::transform_input;
    fn sum_of_squares(row: *const f32, len: usize) -> f32 = winograd::sum_of_squares;
    fn transform_output(tile_size: WinogradTile, planes: Planes, extent: Extent, lines: &[PostOps])
        = winograd::transform_output;
    fn depthwise(window: (usize, usize), reads_bytes: bool, args: &TileArgs) = depthwise::depthwise;
    fn gemv(row: *const f32, matrix: MatrixPtr, extent: Extent, post_ops: &PostOps)
        = gemv::gemv;
    fn gemv_panels(row: *const f32, panels: *const f32, extent: Extent, post_ops: &PostOps) = gemv::gemv_panels;
    fn gemv_transposed(row: *const f32, transpose: MatrixPtr, extent: Extent, post_ops: &PostOps)
        = gemv::gemv_transposed;
    fn map(function: VectorOp, operands: [MatrixPtr; 3], output: MatrixPtr, extent: Extent) -> bool
        = elementwise::map;
    fn load_bytes(dtype: DType, dequantizer: Option<Dequantizer>, source: MatrixPtr<u8>, destination: MatrixPtr, extent: Extent)
        = bytes::load_bytes;
    fn store_bytes(quantizer: Option<Quantizer>, source: MatrixPtr, destination: MatrixPtr<u8>, extent: Extent)
        = bytes::store_bytes;
    fn requantize(steps: &[RequantizeStep], matrices: &[AnyMatrixPtr], sums: MatrixPtr, extent: Extent)
        = requantize::requantize;
    fn softmax(options: Softmax, mask: Option<MatrixPtr>, input: MatrixPtr, output: MatrixPtr, extent: Extent)
        = rowwise::softmax;
    fn log_softmax(input: MatrixPtr, output: MatrixPtr, extent: Extent) = rowwise::log_softmax;
    fn columnwise(function: LineOp, input: MatrixPtr, output: MatrixPtr, extent: Extent) = columnwise::columnwise;
    fn attend_to_tile(tile: &KeyTile) = flash_attention::attend_to_tile;
    fn attend(segment: &Segment) = flash_decoding::attend;
    fn online_softmax(tile: &OnlineSoftmax) = online_softmax::online_softmax;
    fn apply_gates(gates: &Gates) = recurrent::apply_gates;
    fn centered_codes(levels: Levels, values: *const f32, codes: *mut f32, len: usize) = recurrent::centered_codes;
    fn dequantize_products(products: &CodeProducts) = recurrent::dequantize_products;
    fn normalize(norm: Norm, epsilon: f32, input: MatrixPtr, output: MatrixPtr, extent: Extent)
        = rowwise::normalize;
    fn reduce_rows(reduction: Reduction, input: MatrixPtr, results: *mut f32, extent: Extent) = rowwise::reduce_rows;
    fn pairwise(args: &PairwiseArgs<'_>) = pairwise::pairwise;
    fn gather_reduce(reduction: Reduction, taps: WeightedTaps, table: MatrixPtr, output: MatrixPtr, extent: Extent)
        = gather::gather_reduce;
    fn copy(source: MatrixPtr, destination: MatrixPtr, extent: Extent) = copy::copy;
    fn widen(dtype: DType, source: MatrixPtr<u16>, destination: MatrixPtr, extent: Extent) = copy::widen;
    fn narrow(dtype: DType, source: MatrixPtr, destination: MatrixPtr<u16>, extent: Extent) = copy::narrow;
    fn pair_rows(dtype: DType, source: AnyMatrixPtr, words: MatrixPtr, extent: Extent) = copy::pair_rows;
    fn transpose(source: MatrixPtr, destination: MatrixPtr, extent: Extent) = copy::transpose;
    fn transpose_bytes(source: MatrixPtr<u8>, destination: MatrixPtr<u8>, extent: Extent) = copy::transpose;
    fn transpose_halves(source: MatrixPtr<u16>, destination: MatrixPtr<u16>, extent: Extent) = copy::transpose;
}
