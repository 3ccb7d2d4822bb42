//! The kinds of attention.

use tachylite_ir::{DType, Dim, Norm, Result, bail, ensure};

use crate::import::Node;
use crate::operators::attention::{Scores, after, join_heads, rotate, rotate_heads, split_heads};
use crate::operators::gather::write_along;
use crate::operators::normalization::normalize_from;
use crate::operators::quantization::Quantized;
use crate::operators::shape::pieces;
use crate::vocabulary::Value;

fn refuse_flags(node: Node, names: &[&str]) -> Result<()> {
    match names.iter().find(|name| node.flag(name, false)) {
        Some(name) => bail!(Unsupported, "{name} is not supported"),
        None => Ok(()),
    }
}

fn refuse_inputs(node: Node, inputs: &[(usize, &str)]) -> Result<()> {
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
fn hide_keys<'a>(
    node: Node<'a>,
    scores: &mut Scores<'a>,
    mask: Option<Value<'a>>,
    [query, key]: [Value<'a>; 2],
) -> Result<()> {
    if let Some(mask) = mask {
        let (places, batch) = (scores.key_positions(), query.dim(0));
        let bound = |start: &Dim| mask.slice(0, start, &batch).cast(DType::I64).along(0, 4);
        let is_seen = match mask.rank() {
            1 if node.tape.equal(mask.count(), &batch * 2) => {
                places.less(bound(&Dim::ZERO)) & places.greater_equal(bound(&batch))
            }
            1 => places.less(bound(&Dim::ZERO)),
            2 => mask.unsqueeze(1).unsqueeze(1).greater(0),
            3 => mask.unsqueeze(1).greater(0),
            _ => bail!(Unsupported, "the mask {mask} is not supported"),
        };
        scores.mask(is_seen, node.float("mask_filter_value", -10000.0));
    }
    if node.flag("unidirectional", false) && query.dim(2) != 1 {
        scores.mask(
            scores.lags(key.dim(2) - query.dim(2)).greater_equal(0),
            f64::NEG_INFINITY,
        );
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
        Some(&[query, key, value]) => pieces(projected, 2, &[query, key, value].map(Dim::from)),
        _ => projected.chunks::<3>(2).to_vec(),
    };
    let [query, key, value] = [0, 1, 2].map(|part| split_heads(parts[part], heads));
    // One concatenation onto the past, as a state needs in order to grow in place.
    let new = || node.tape.stack(&[key, value], 0);
    let longer = (node.optional(past)).map(|past| node.tape.concat(&[past, new()], 3));
    let present = longer.or_else(|| node.wants(1).then(new));
    let (key, value) = longer.map_or((key, value), |both| (both.at(0, 0), both.at(0, 1)));
    let mut scores = Scores::new(node, query, key)?;
    hide_keys(node, &mut scores, node.optional(mask), [query, key])?;
    bias.into_iter().for_each(|bias| scores.add(bias));
    Ok([join_heads(scores.attend(value))]
        .into_iter()
        .chain(present)
        .collect())
}

pub fn attention(node: Node) -> Result<Vec<Value>> {
    let product = node.input(0).matmul(node.input(1));
    self_attention(
        node,
        node.optional(2).map_or(product, |bias| product + bias),
        3,
        4,
        node.optional(5),
    )
}

pub fn quantized_attention(node: Node) -> Result<Vec<Value>> {
    let product = Quantized::at(node, [0, 3, 6]).matmul(Quantized::at(node, [1, 4, 7]));
    self_attention(
        node,
        product.cast(node.dtype_of(2)) + node.input(2),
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
        (x, Some(bias)) => split_heads(x + bias.slice(0, parts[0].dim(2) * part, x.dim(2)), heads),
        (x, None) => split_heads(x, heads),
    });
    let (key, value) = (after(node.optional(6), key), after(node.optional(7), value));
    let mut scores = Scores::new(node, query, key)?;
    hide_keys(node, &mut scores, node.optional(4), [query, key])?;
    node.optional(5)
        .into_iter()
        .for_each(|bias| scores.add(bias));
    let logits = node
        .wants(3)
        .then(|| scores.stages()[2].cast(query.dtype()));
    Ok([join_heads(scores.attend(value)), key, value]
        .into_iter()
        .chain(logits)
        .collect())
}

pub fn group_query_attention(node: Node) -> Result<Vec<Value>> {
    refuse_flags(
        node,
        &["sliding_window_cache", "kv_cache_bit_width", "qk_output"],
    )?;
    refuse_inputs(
        node,
        &[(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")],
    )?;
    let tape = node.tape;
    let heads = node.positive("num_heads", None)?;
    let shared = node.positive("kv_num_heads", None)?;
    let [mut query, mut key, value] = match node.optional(1).filter(|key| key.rank() == 3) {
        Some(key) => [
            split_heads(node.input(0), heads),
            split_heads(key, shared),
            split_heads(node.input(2), shared),
        ],
        None => {
            let all = split_heads(
                node.input(0),
                heads.saturating_add(shared.saturating_mul(2)),
            );
            let parts = pieces(all, 1, &[heads, shared, shared].map(Dim::from));
            [parts[0], parts[1], parts[2]]
        }
    };
    let [batch, _, new, _] = query.sizes()?;
    let total = node.input(6).to_dim()?;
    let cached = node.optional(3).map_or(Dim::ZERO, |past| past.dim(2));

    // Where the new positions start: at the end of the cache, unless that has room to spare or the
    // sequences of a batch may differ in length.
    let is_prompt = tape.equal(&total, &new);
    let is_appended = (is_prompt || batch == 1) && tape.equal(&cached + &new, &total);
    let lengths = node.input(5).flatten().cast(DType::I64).along(0, 4) + 1;
    let start = if is_prompt || is_appended {
        tape.size(DType::I64, &(&total - &new))
    } else {
        lengths - &new
    };
    let places = (query.positions(2) + start).squeeze(3);

    for (x, position, name) in [
        (&mut query, 14, "q_norm_epsilon"),
        (&mut key, 15, "k_norm_epsilon"),
    ] {
        if let Some(weights) = node.optional(position) {
            let epsilon = node.float(name, node.float("qk_norm_epsilon", 1e-6));
            *x = normalize_from(*x, 3, Norm::Rms, epsilon) * weights;
        }
        if node.flag("do_rotary", false) {
            let positions = node.optional(9).unwrap_or_else(|| places.squeeze(1));
            let angles = [7, 8].map(|table| node.input(table).gather(0, positions));
            *x = rotate(*x, angles, node.flag("rotary_interleaved", false));
        }
    }
    let [key, value] =
        [(3, key), (4, value)].map(|(position, update)| match node.optional(position) {
            Some(cache) if !is_appended => {
                let capacity = if tape.less(&cached, &total) {
                    &total
                } else {
                    &cached
                };
                write_along(cache.resized(2, capacity), 2, places, update)
            }
            past => after(past, update),
        });

    let mut scores = Scores::new(node, query, key.slice(2, 0, &total))?;
    let (lags, is_causal) = (scores.lags(start), node.flag("causal", true));
    if is_causal && !(is_appended && new == 1) {
        scores.mask(lags.greater_equal(0), f64::NEG_INFINITY);
    }
    if (is_prompt && batch != 1) || !is_causal {
        scores.mask(scores.key_positions().less(lengths), f64::NEG_INFINITY);
    }
    if let window @ 0.. = node.int("local_window_size", -1) {
        scores.mask(lags.less(window), f64::NEG_INFINITY);
    }
    node.optional(10)
        .into_iter()
        .for_each(|bias| scores.add(bias.slice(3, 0, &total)));
    let is_smooth = node.int("smooth_softmax", 0) == 1;
    scores.sink = node
        .optional(11)
        .or_else(|| is_smooth.then(|| tape.number(DType::F32, 0.0)));
    Ok(vec![
        join_heads(scores.attend(value.slice(2, 0, &total))),
        key,
        value,
    ])
}

pub fn rotary_embedding(node: Node) -> Result<Value> {
    refuse_flags(node, &["is_packed_batching"])?;
    let [x, given, cosine, sine] = node.inputs();
    let steps = node.tape.iota(DType::I64, x.dim(x.axis(-2)?)).unsqueeze(0);
    let positions = if given.rank() < 2 {
        given.reshape(&[]) + steps
    } else {
        given
    };
    let heads = || match node.int("num_heads", 0) {
        0 => Ok(node.tape.pin(&x.dim(2).div_floor(cosine.dim(1) * 2)) as usize),
        _ => node.positive("num_heads", None),
    };
    ensure!(
        node.float("scale", 1.0) == 1.0,
        Unsupported,
        "a scale is not supported"
    );
    rotate_heads(
        node,
        heads,
        [cosine, sine].map(|table| table.gather(0, positions)),
    )
}
