//! Whether a decoder is causal, so that a prompt gives the same result in chunks as in one pass.

use tachylite_ir::ScalarOp::{Add, Cast, Mul, Neg, Sub};
use tachylite_ir::{Dim, Module, Op, ValueId};

use super::band::find_band;
use super::{DecoderInput, inputs};

/// Whether nothing in an optimised decoder lets a token depend on those that follow it in the same step.
/// A model that cannot be shown to be causal is taken not to be. The module's guards are not considered.
///
/// Real exports fail this by quantising activations with one scale for all tokens, by scaling their
/// rotary frequencies with the total length, or by attending over a prefix in both directions.
pub fn is_causal(module: &Module, inputs: &[DecoderInput]) -> bool {
    let Ok((module, lengths)) = inputs::substitute(module, inputs) else {
        return false;
    };
    let new_symbols = lengths.new.symbols();
    let spans_tokens = |dim: &Dim| !dim.symbols().is_disjoint(&new_symbols);
    let size_from_end = |value: ValueId, back: usize| {
        let shape = &module.ty(value).shape;
        &shape[shape.len() - back]
    };
    // For each value, whether it is made from the step's length and from constants alone.
    let mut is_length = vec![false; module.len()];
    module.iter().all(|(value, instruction)| {
        let (op, inputs) = (&instruction.op, &instruction.inputs);
        let reads_length = inputs.iter().any(|input| is_length[input.index()]);
        let is_scalar = || module.ty(value).shape.count() == 1;
        is_length[value.index()] = match op {
            Op::DimValue(dim) => spans_tokens(dim),
            // The last of the positions.
            Op::Slice(slice) if spans_tokens(&slice.start) => is_scalar(),
            _ => reads_length && (op.is_view() || op.is_elementwise()) && is_scalar(),
        };
        match op {
            // Sums of lengths give positions. Anything else made of one is a choice for all tokens.
            Op::Elementwise(Add | Sub | Mul | Neg) => true,
            Op::Elementwise(Cast(dtype)) if dtype.is_integer() => true,
            Op::Elementwise(_) => !is_length[value.index()],
            Op::Reduce { axes, .. } => {
                let shape = &module.ty(inputs[0]).shape;
                !axes.iter().any(|&axis| spans_tokens(&shape[axis]))
            }
            Op::Softmax | Op::LogSoftmax | Op::Normalize { .. } => {
                !spans_tokens(size_from_end(value, 1))
            }
            Op::ArgReduce(_) => !spans_tokens(size_from_end(inputs[0], 1)),
            Op::Attention(_) => {
                let [queries, keys] = [0, 1].map(|input| size_from_end(inputs[input], 2));
                let band = || find_band(&module, *inputs.get(3)?, queries, keys);
                !spans_tokens(queries)
                    || !spans_tokens(keys)
                    || band().is_some_and(|band| band.causal)
            }
            _ => true,
        }
    })
}
