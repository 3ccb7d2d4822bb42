//! `Attention` and `MultiHeadAttention`. `past` and `present` are the KV cache.

use tachylite_frontend::{Scores, Value};
use tachylite_ir::{Dim, Result, bail};

use crate::import::Node;
use crate::operators::attention::scores;
use crate::operators::quantization::QuantizedValue;

pub fn refuse_flags(node: Node, names: &[&str]) -> Result<()> {
    match names.iter().find(|name| node.flag(name, false)) {
        Some(name) => bail!(Unsupported, "{name} is not supported"),
        None => Ok(()),
    }
}

pub fn refuse_inputs(node: Node, inputs: &[(usize, &str)]) -> Result<()> {
    match inputs
        .iter()
        .find(|(position, _)| node.item(*position).is_some())
    {
        Some((_, name)) => bail!(Unsupported, "the input {name} is not supported"),
        None => Ok(()),
    }
}

/// Applies a mask of keys, which has flags or for each of the batch an end and maybe a start, and
/// the attribute `unidirectional`.
fn mask_keys<'a>(
    node: Node<'a>,
    scores: &mut Scores<'a>,
    mask: Option<Value<'a>>,
    [query, key]: [Value<'a>; 2],
) -> Result<()> {
    if let Some(mask) = mask {
        let (places, batch) = (scores.key_positions(), query.dim(0));
        let bound = |bounds: Value<'a>| {
            bounds
                .lengths("bound of the mask", &batch, &key.dim(2))
                .along(0, 4)
        };
        let is_seen = match mask.rank() {
            1 if node.tracer.equal(mask.count(), &batch * 2) => {
                let [ends, starts] = mask.chunks(0).map(bound);
                places.less(ends) & places.greater_equal(starts)
            }
            // After the ends come running totals of the lengths, which say nothing new.
            1 if node.tracer.equal(mask.count(), &batch * 3 + 2) => {
                places.less(bound(mask.slice(0, 0, &batch)))
            }
            1 => places.less(bound(mask)),
            2 => mask.unsqueeze(1).unsqueeze(1).greater(0),
            3 => mask.unsqueeze(1).greater(0),
            _ => bail!(Unsupported, "the mask {mask} is not supported"),
        };
        scores.mask(is_seen, node.float("mask_filter_value", -10000.0));
    }
    if node.flag("unidirectional", false) {
        scores.mask_causally(None);
    }
    Ok(())
}

/// Attention over `projected`, which holds the query, the key and the value side by side.
fn self_attention<'a>(
    node: Node<'a>,
    projected: Value<'a>,
    mask: usize,
    past: usize,
    bias: Option<Value<'a>>,
) -> Result<Vec<Value<'a>>> {
    refuse_flags(node, &["do_rotary", "past_present_share_buffer"])?;
    let heads = node.positive("num_heads", None)?;
    let parts = match node.ints("qkv_hidden_sizes") {
        Some(&[query, key, value]) => projected.split(2, &[query, key, value].map(Dim::from)),
        None | Some([]) => projected.chunks::<3>(2).to_vec(),
        Some(sizes) => bail!(
            InvalidModel,
            "qkv_hidden_sizes should have 3 entries, but is {sizes:?}"
        ),
    };
    let [query, key, value] = [0, 1, 2].map(|part| parts[part].split_heads(heads));
    // The KV cache has keys and values in one tensor. It can grow in place only by one concatenation.
    let new = || node.tracer.stack(&[key, value], 0);
    let longer = (node.optional(past)).map(|past| node.tracer.concat(&[past, new()], 3));
    let present = longer.or_else(|| node.wants(1).then(new));
    let (key, value) = longer.map_or((key, value), |both| (both.at(0, 0), both.at(0, 1)));
    let mut scores = scores(node, query, key)?;
    mask_keys(node, &mut scores, node.optional(mask), [query, key])?;
    bias.into_iter().for_each(|bias| scores.add_bias(bias));
    Ok([scores.attend(value).join_heads()]
        .into_iter()
        .chain(present)
        .collect())
}

pub fn attention(node: Node) -> Result<Vec<Value>> {
    let projected = node.input(0).matmul(node.input(1));
    self_attention(
        node,
        node.optional(2).map_or(projected, |bias| projected + bias),
        3,
        4,
        node.optional(5),
    )
}

pub fn quantized_attention(node: Node) -> Result<Vec<Value>> {
    let projected = QuantizedValue::at(node, [0, 3, 6]).matmul(QuantizedValue::at(node, [1, 4, 7]));
    self_attention(
        node,
        projected.cast(node.dtype_of(2)) + node.input(2),
        5,
        8,
        None,
    )
}

pub fn multi_head_attention(node: Node) -> Result<Vec<Value>> {
    refuse_inputs(
        node,
        &[(8, "past_sequence_length"), (9, "cache_indirection")],
    )?;
    let (heads, first) = (node.positive("num_heads", None)?, node.input(0));
    let unpacked = |packed, part: usize| Value::at(packed, 3, part).merge(2..4);
    let parts = match (node.optional(1), node.optional(2)) {
        (Some(key), Some(value)) => [first, key, value],
        (Some(packed), None) => [first, unpacked(packed, 0), unpacked(packed, 1)],
        (None, _) => [0, 1, 2].map(|part| unpacked(first, part)),
    };
    let [query, key, value] = [0, 1, 2].map(|part| match (parts[part], node.optional(3)) {
        // Keys and values that come as heads were projected, bias and all, by an earlier run.
        (x, _) if x.rank() == 4 => x,
        (x, Some(bias)) => (x + bias.slice(0, parts[0].dim(2) * part, x.dim(2))).split_heads(heads),
        (x, None) => x.split_heads(heads),
    });
    let (key, value) = (
        key.appended_to_kv_cache(node.optional(6)),
        value.appended_to_kv_cache(node.optional(7)),
    );
    let mut scores = scores(node, query, key)?;
    mask_keys(node, &mut scores, node.optional(4), [query, key])?;
    node.optional(5)
        .into_iter()
        .for_each(|bias| scores.add_bias(bias));
    let logits = node
        .wants(3)
        .then(|| scores.intermediates()[2].cast(query.dtype()));
    Ok([scores.attend(value).join_heads(), key, value]
        .into_iter()
        .chain(logits)
        .collect())
}
