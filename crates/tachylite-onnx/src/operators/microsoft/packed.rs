//! Packed sequences: a batch's tokens end to end as `[tokens, ..]`, without its padding.
//!
//! `token_offset` is `[batch, positions]`, and starts with each token's place in the flattened batch.
//! Attention pads its operands again, and masks the padding.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Reduction, Result};

use super::attention::{Extras, attend_to_inputs, self_attention};
use crate::import::Node;

/// The places of the first `count` tokens.
fn places<'a>(offsets: Value<'a>, count: Dim) -> Value<'a> {
    (offsets.flatten().slice(0, 0, count)).position_in("token offset", &offsets.count())
}

/// Tokens as `[batch, positions, ..]`, with zeros for padding.
pub fn padded<'a>(tokens: Value<'a>, offsets: Value<'a>) -> Value<'a> {
    let shape = [vec![offsets.count()], tokens.dims(1..)].concat();
    let zeros = tokens.tracer.zeros(tokens.dtype(), &shape);
    let rows = zeros.scatter(places(offsets, tokens.dim(0)), tokens, None);
    rows.split_axis(0, &offsets.shape())
}

fn packed<'a>(x: Value<'a>, offsets: Value<'a>, count: Dim) -> Value<'a> {
    x.merge(0..2).gather(0, places(offsets, count))
}

pub fn remove_padding(node: Node) -> Result<Vec<Value>> {
    let [x, lengths] = node.inputs();
    let [batch, length, _] = x.sizes()?;
    let lengths = lengths.lengths("sequence length", &batch, &length);
    let (count, _) = node.data_dependent_size(|| (lengths.sum(0), Vec::new()))?;
    // The sort is stable, so tokens and then padding stay in order.
    let is_token = (x.positions(1).less(lengths.along(0, 3))).flatten();
    let offsets = (is_token.top_k_indices(0, &is_token.count(), true)).reshape(&x.dims(..2));
    let bounds = (lengths.cumulative(0, Reduction::Sum)).pad_axis(0, Dim::ONE, Dim::ZERO, 0.0);
    let longest = lengths.reduce_keepdims(Reduction::Max, &[0]);
    let facts = [offsets, bounds, longest].map(|numbers| numbers.cast(DType::I32));
    Ok([&[packed(x, offsets, count)], &facts[..]].concat())
}

pub fn restore_padding(node: Node) -> Value {
    let [tokens, offsets] = node.inputs();
    padded(tokens, offsets)
}

/// The mask and the bias, from `token_offset` at `first` and the two inputs after it.
fn extras(node: Node, first: usize) -> Result<Extras> {
    let ([batch, _], bounds) = (node.input(first).sizes()?, node.input(first + 1));
    bounds.require_shape("cumulative_sequence_length", &[&batch + 1]);
    Ok(Extras {
        mask: Some(bounds.slice(0, 1, &batch) - bounds.slice(0, 0, &batch)),
        bias: node.optional(first + 2),
        ..Extras::default()
    })
}

pub fn attention(node: Node) -> Result<Value> {
    let [x, weights, bias, offsets] = node.inputs();
    let projected = padded(x.matmul(weights) + bias, offsets);
    let y = self_attention(node, projected, None, &extras(node, 3)?)?[0];
    Ok(packed(y, offsets, x.dim(0)))
}

pub fn multi_head_attention(node: Node) -> Result<Value> {
    let offsets = node.input(4);
    let given = |position| node.optional(position).map(|x| padded(x, offsets));
    let inputs = (padded(node.input(0), offsets), [1, 2].map(given));
    let y = attend_to_inputs(node, inputs, node.optional(3), [None; 2], &extras(node, 4)?)?[0];
    Ok(packed(y, offsets, node.input(0).dim(0)))
}
