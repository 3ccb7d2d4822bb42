//! Partial evaluation for one unpadded sequence: its mask is all ones, and its positions count on from
//! the past length.

use std::collections::BTreeMap;

use tachylite_ir::ScalarOp::Add;
use tachylite_ir::{Module, Result, ValueId, bail, ensure};

use super::{DecoderInput, Lengths};
use crate::rewrite::{Rewriter, rebuild};

/// The module with formulas for its mask and its positions, whose parameters are left unused. Every
/// length in it is then in terms of the two that are returned.
pub(super) fn substitute(module: &Module, inputs: &[DecoderInput]) -> Result<(Module, Lengths)> {
    let parameters = || module.parameters().iter().copied().zip(inputs);
    let length = |(parameter, input): (ValueId, &DecoderInput)| {
        let shape = &module.ty(parameter).shape;
        match input {
            DecoderInput::Cache { axis, .. } => shape.get(*axis).cloned(),
            _ => shape.last().cloned(),
        }
    };
    let first = |is_wanted: fn(&DecoderInput) -> bool| {
        (parameters().find(|(_, input)| is_wanted(input))).and_then(length)
    };
    let (Some(past), Some(new)) = (
        first(|input| matches!(input, DecoderInput::Cache { .. })),
        first(|input| *input == DecoderInput::Tokens),
    ) else {
        bail!(Unsupported, "no state grows with the tokens");
    };
    let lengths = Lengths { past, new };

    // The model may never have compared these lengths, so each may have a symbol of its own.
    let own_symbols = lengths.total().symbols();
    let mut replacements = BTreeMap::new();
    for (parameter, input) in parameters() {
        let expected = match input {
            DecoderInput::Mask => lengths.total(),
            DecoderInput::Positions => lengths.new.clone(),
            DecoderInput::Cache { .. } => lengths.past.clone(),
            _ => continue,
        };
        let Some(given) = length((parameter, input)).filter(|given| *given != expected) else {
            continue;
        };
        let symbol = (given.as_symbol()).filter(|symbol| !own_symbols.contains(symbol));
        ensure!(
            symbol.is_some_and(|symbol| {
                *replacements.entry(symbol).or_insert(expected.clone()) == expected
            }),
            Unsupported,
            "an input has {given} positions, where {expected} were expected"
        );
    }
    let module =
        module.map_dims(&|dim| dim.substitute(&|symbol| replacements.get(&symbol).cloned()));

    let nested = |_, nested: &Module| Ok(nested.clone());
    let substituted = rebuild(&module, nested, |rewriter, value, op, operands| {
        let copy = rewriter.emit(op, &operands)?;
        let position = module.parameters().binary_search(&value).ok();
        match position.and_then(|position| inputs.get(position)) {
            Some(DecoderInput::Mask) => rewriter.splat_like(1.0, copy),
            Some(DecoderInput::Positions) => {
                let ty = rewriter.ty(copy).clone();
                let positions = new_positions(rewriter, &lengths)?;
                let positions = rewriter.cast(positions, ty.dtype)?;
                match ty.rank() {
                    0 => rewriter.reshape(positions, &[]),
                    rank => rewriter.along(positions, rank - 1, &ty.shape),
                }
            }
            Some(DecoderInput::PastLength) => {
                let past = rewriter.dim_like(&lengths.past, copy)?;
                rewriter.cast(past, rewriter.ty(copy).dtype)
            }
            _ => Ok(copy),
        }
    })?;
    Ok((substituted, lengths))
}

/// The positions of the new tokens, as an `i64` vector.
pub(super) fn new_positions(rewriter: &mut Rewriter<'_>, lengths: &Lengths) -> Result<ValueId> {
    let counts = rewriter.iota(&lengths.new)?;
    let past = rewriter.dim_like(&lengths.past, counts)?;
    rewriter.emit(Add, &[past, counts])
}
