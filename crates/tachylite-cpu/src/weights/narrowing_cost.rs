//! Whether a contraction of `f32` is quicker with operands of a narrower type.
//!
//! Kernels compute everything else in `f32`, so narrow operands must be converted on their way to a
//! layer. A microkernel for their type has to save more than that takes.

use tachylite_ir::{Conv, DType, Op};

use super::winograd_cost::best_tile;
use crate::microkernels::Microkernels;

/// Narrowing an input takes as long as this many multiply-adds of the `f32` microkernel.
const ROUND: usize = 6;

/// Likewise for quantising an input, and for scaling an integer sum.
const QUANTIZE: usize = 16;
const RESCALE: usize = 24;

/// Fewer queries than this are quicker by flash decoding, or do not repay converting the keys.
const MIN_QUERIES: usize = 16;

/// `dtype` is a 16-bit float or `u8`. The shapes are those of two inputs and of the result.
pub fn gains_from(
    dtype: DType,
    op: &Op,
    [input, weights, result]: [&[usize]; 3],
    microkernels: &dyn Microkernels,
) -> bool {
    let (gemms, is_float) = (microkernels.gemms(), dtype.is_float());
    let (config, input_cost, result_cost) = match is_float {
        true => (gemms.choose([dtype; 2], DType::F32), ROUND, 0),
        false => (
            gemms.choose([dtype, DType::I8], DType::I32),
            QUANTIZE,
            RESCALE,
        ),
    };
    let Some(spec) = config.map(|it| it.spec).filter(|spec| spec.lhs == dtype) else {
        return false;
    };
    let count = |shape: &[usize]| {
        shape
            .iter()
            .map(|&size| size.max(1) as f64)
            .product::<f64>()
    };
    let repays = |terms: f64, inputs: f64| {
        let saved = terms * (1.0 - 100.0 / f64::from(spec.rate));
        saved > result_cost as f64 + input_cost as f64 * inputs / count(result)
    };
    let fills_words = |depth: usize| !is_float || depth.is_multiple_of(spec.per_word());
    match (op, input) {
        (Op::Conv(conv), _) => {
            let channels = weights[conv.layout.channel_axis(weights.len())];
            // Narrower groups are computed along the channels, in `f32`.
            let is_gemm = conv.groups == 1 || channels > microkernels.lanes();
            let tile = best_tile(
                conv,
                &channels_last(conv, result),
                channels,
                spec,
                microkernels,
            );
            is_gemm
                && fills_words(channels)
                && tile.is_none()
                && repays(count(&weights[1..]), count(input))
        }
        (Op::Attention(_), &[.., queries, depth]) => fills_words(depth) && queries >= MIN_QUERIES,
        (_, &[.., depth]) => {
            // Constant weights are narrowed only once.
            let has_batch = matches!(op, Op::MatMul { .. }) && weights.len() > 2;
            let computed = if has_batch { count(weights) } else { 0.0 };
            fills_words(depth) && repays(depth as f64, count(input) + computed)
        }
        _ => false,
    }
}

fn channels_last(conv: &Conv, shape: &[usize]) -> Vec<usize> {
    let mut shape = shape.to_vec();
    let axis = conv.layout.channel_axis(shape.len());
    shape[axis..].rotate_left(1);
    shape
}
