//! Weight-only quantisation to 4 or 8 bits: round to nearest, with a scale for each short block.
//!
//! The result is a quantised constant whose codes and scales are lazy. Nothing is evaluated here,
//! and every plan arrives at the same constant, so they share one packed copy.

use tachylite_ir::ScalarOp::{Add, Div, Less, Min, Neg, Or, Select, ShiftLeft};
use tachylite_ir::{
    Blockwise, Constant, DType, Instruction, Module, Op, Quantized, Reduction, Result, ValueId,
};

use super::Scope;
use super::layer::{Layer, is_contraction, plain_weights};
use crate::fold::SMALL;
use crate::lazy::LazyOps;
use crate::rewrite::rebuild;

/// The lengths of block, of which the first that divides K is taken. At 32, the scales add
/// one bit to each weight.
const LENGTHS: [usize; 3] = [32, 16, 8];

/// Smaller tables, such as those of positions, save too little to be worth their error.
const LARGE_TABLE: usize = 1 << 21;

/// Quantises the weights of large matmuls to 4 or 8 bits, along K.
///
/// A matmul that no other follows, such as a language model's head, gets 8 bits in any case:
/// nothing after it averages its error out.
pub fn quantize_weights(module: &Module, bits: u32, scope: Scope<'_>) -> Result<Module> {
    let is_conv = |&(value, instruction): &(ValueId, &Instruction)| {
        matches!(instruction.op, Op::Conv(_)) && Layer::find(module, value).is_some()
    };
    // The other scopes are trials, one for each layer.
    if let (Scope::Except(_), count @ 1..) = (scope, module.iter().filter(is_conv).count()) {
        tracing::warn!("convolutions need int8 and a calibration; {count} are left as they are");
    }
    quantize_module(module, bits, scope, false)
}

/// `is_followed` says whether a contraction outside the module depends on its outputs.
fn quantize_module(
    module: &Module,
    bits: u32,
    scope: Scope<'_>,
    is_followed: bool,
) -> Result<Module> {
    let is_followed = followed_values(module, is_followed);
    let nested = |value: ValueId, nested: &Module| {
        quantize_module(nested, bits, scope, is_followed[value.index()])
    };
    rebuild(module, nested, |rewriter, value, op, mut inputs| {
        let bits = if is_followed[value.index()] { bits } else { 8 };
        let weights = match op {
            Op::MatMul { .. } => Layer::find(module, value).map(|layer| layer.weights),
            Op::GatherMatMul => plain_weights(module, module[value].inputs[1]),
            _ => None,
        };
        if let Some(weights) = weights
            && weights.count() > SMALL
            && scope.includes(&module[value])
            && let Some(weights) = quantize_columns(weights, bits)?
        {
            inputs[1] = rewriter.literal(&weights)?;
        }
        rewriter.emit(op, &inputs)
    })
}

/// Quantises large embedding tables to 8 bits, along their rows.
pub fn quantize_tables(module: &Module, scope: Scope<'_>) -> Result<Module> {
    let nested = |_, nested: &Module| quantize_tables(nested, scope);
    rebuild(module, nested, |rewriter, value, op, mut inputs| {
        if op == (Op::Gather { axis: 0 })
            && let Some(table) = plain_weights(module, module[value].inputs[0])
            && table.count() >= LARGE_TABLE
            && scope.includes(&module[value])
            && let Some(table) = quantize_rows(table, 8)?
        {
            inputs[0] = rewriter.literal(&table)?;
        }
        rewriter.emit(op, &inputs)
    })
}

/// For each value, whether a contraction depends on it. Any nested module is taken to have one.
fn followed_values(module: &Module, are_outputs_followed: bool) -> Vec<bool> {
    let mut is_followed = vec![false; module.len()];
    for output in module.outputs() {
        is_followed[output.index()] = are_outputs_followed;
    }
    for (value, instruction) in module.iter().rev() {
        let op = &instruction.op;
        if is_followed[value.index()] || is_contraction(op) || !op.modules().is_empty() {
            for input in &instruction.inputs {
                is_followed[input.index()] = true;
            }
        }
    }
    is_followed
}

/// A matrix, or a stack of them, quantised along its columns.
fn quantize_columns(matrices: &Constant, bits: u32) -> Result<Option<Constant>> {
    let batch = matrices.shape().len() - 2;
    let transpose = Op::Transpose((0..batch).chain([batch + 1, batch]).collect());
    let (columns, depth) = (matrices.then(transpose.clone())?, matrices.shape()[batch]);
    let rows = quantize_rows(&columns.reshape(&[columns.count() / depth, depth])?, bits)?;
    let restored = |rows: Constant| rows.reshape(columns.shape())?.then(transpose);
    rows.map(restored).transpose()
}

/// A matrix quantised along its rows, if they are whole blocks.
///
/// There is one more negative step than positive, so the scale takes the sign that puts the block's
/// largest magnitude on that side.
fn quantize_rows(matrix: &Constant, bits: u32) -> Result<Option<Constant>> {
    let &[rows, depth] = matrix.shape() else {
        return Ok(None);
    };
    let Some(length) = LENGTHS.into_iter().find(|&it| depth.is_multiple_of(it)) else {
        return Ok(None);
    };
    let middle = f64::from(1 << (bits - 1));
    let blocks = (matrix.cast(DType::F32)?).reshape(&[rows, depth / length, length])?;
    let highest = blocks.reduce_keep_dims(Reduction::Max, &[2])?;
    let lowest = blocks.reduce_keep_dims(Reduction::Min, &[2])?;
    let is_positive = lowest.then(Neg)?.with(Less, &highest)?;
    let extreme = Constant::lazy(Select.into(), vec![is_positive, highest, lowest])?;
    let scale = extreme.with_scalar(Div, -middle)?;

    // The cast rounds down. A block of zeros gives NaN here, and some code with a scale of 0.
    let steps = blocks.with(Div, &scale)?.with_scalar(Add, middle + 0.5)?;
    let codes = steps.with_scalar(Min, 2.0 * middle - 1.0)?;
    let mut codes = codes.cast(DType::U8)?.reshape(matrix.shape())?;
    if bits == 4 {
        let [low, high] = [0, 1].map(|first| codes.slice(1, first, depth / 2, 2));
        let bytes = low?.with(Or, &high?.with_scalar(ShiftLeft, 4.0)?)?;
        codes = Constant::packed(DType::U8, vec![rows, depth], bits, bytes)?;
    }
    let scales = Blockwise {
        values: scale.reshape(&[rows, depth / length])?,
        block: vec![1, length],
    };
    let zero_points = Blockwise::uniform((middle as u8).into(), matrix.shape());
    Constant::quantized(Quantized::new(matrix.dtype(), codes, scales, zero_points)?).map(Some)
}
