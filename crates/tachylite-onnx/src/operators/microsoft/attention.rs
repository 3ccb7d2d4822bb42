//! `Attention` and `MultiHeadAttention`, and their `DecoderMasked` forms. `past` and `present` are the
//! KV cache.

use tachylite_frontend::{Scores, Value};
use tachylite_ir::{Dim, Result, bail};

use super::shared_buffer::SharedBuffer;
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

/// What an attention takes besides its projections.
#[derive(Default)]
pub(super) struct Extras<'a> {
    pub mask: Option<Value<'a>>,
    pub bias: Option<Value<'a>>,
    pub buffer: SharedBuffer<'a>,
}

impl<'a> Extras<'a> {
    fn scores(&self, node: Node<'a>, query: Value<'a>, key: Value<'a>) -> Result<Scores<'a>> {
        let mut scores = scores(node, query, key)?;
        mask_keys(node, &mut scores, self.mask, [query, key])?;
        self.bias.into_iter().for_each(|bias| scores.add_bias(bias));
        Ok(scores)
    }
}

/// The shared buffer of an operator that has an attribute to ask for one. The inputs from `first` on are
/// `past_sequence_length`, `beam_width` and `cache_indirection`.
fn buffer_if_shared(node: Node, past: usize, first: usize) -> Result<SharedBuffer> {
    if !node.flag("past_present_share_buffer", false) || node.item(past).is_none() {
        return Ok(SharedBuffer::default());
    }
    let [length, beam_width, indirection] = [0, 1, 2].map(|offset| node.optional(first + offset));
    require!(
        length.is_some(),
        "past_present_share_buffer needs the input past_sequence_length"
    );
    Ok(SharedBuffer {
        length,
        beam_width,
        indirection,
    })
}

/// The operators for decode have no causal mask.
fn require_one_position(node: Node) {
    let x = node.input(0);
    (node.tracer).require_equal(&x.dim(1), &Dim::ONE, || {
        format!("takes one position, not {x}")
    });
}

/// Attention over `projected`, which holds the query, the key and the value side by side.
pub(super) fn self_attention<'a>(
    node: Node<'a>,
    projected: Value<'a>,
    past: Option<Value<'a>>,
    extras: &Extras<'a>,
) -> Result<Vec<Value<'a>>> {
    refuse_flags(node, &["do_rotary"])?;
    let heads = node.positive("num_heads", None)?;
    let parts = match node.ints("qkv_hidden_sizes") {
        Some(&[query, key, value]) => projected.split(2, &[query, key, value].map(Dim::from)),
        None | Some([]) => projected.chunks::<3>(2).to_vec(),
        Some(sizes) => bail!(
            InvalidModel,
            "qkv_hidden_sizes should have 3 entries, but is {sizes:?}"
        ),
    };
    let [query, mut key, mut value] = [0, 1, 2].map(|part| parts[part].split_heads(heads));
    // The KV cache has keys and values in one tensor. It can grow in place only by one concatenation.
    let update = || (extras.buffer).update(past, node.tracer.stack(&[key, value], 0));
    let both = (past.is_some() || node.wants(1)).then(update).transpose()?;
    if let Some(both) = both.filter(|_| past.is_some()) {
        [key, value] = [0, 1].map(|part| both.seen.at(0, part));
    }
    let y = extras.scores(node, query, key)?.attend(value).join_heads();
    Ok([y]
        .into_iter()
        .chain(both.map(|both| both.present))
        .collect())
}

pub fn attention(node: Node) -> Result<Vec<Value>> {
    let projected = node.input(0).matmul(node.input(1));
    let projected = node.optional(2).map_or(projected, |bias| projected + bias);
    let extras = Extras {
        mask: node.optional(3),
        bias: node.optional(5),
        buffer: buffer_if_shared(node, 4, 6)?,
    };
    self_attention(node, projected, node.optional(4), &extras)
}

pub fn decoder_self_attention(node: Node) -> Result<Vec<Value>> {
    require_one_position(node);
    attention(node)
}

pub fn quantized_attention(node: Node) -> Result<Vec<Value>> {
    refuse_flags(node, &["past_present_share_buffer"])?;
    let projected = QuantizedValue::at(node, [0, 3, 6]).matmul(QuantizedValue::at(node, [1, 4, 7]));
    let projected = projected.cast(node.dtype_of(2)) + node.input(2);
    let extras = Extras {
        mask: node.optional(5),
        bias: None,
        buffer: SharedBuffer::default(),
    };
    self_attention(node, projected, node.optional(8), &extras)
}

/// Attention over a query, a key and a value. One that is left out is inside the one before it.
pub(super) fn attend_to_inputs<'a>(
    node: Node<'a>,
    (first, [second, third]): (Value<'a>, [Option<Value<'a>>; 2]),
    projection_bias: Option<Value<'a>>,
    [past_key, past_value]: [Option<Value<'a>>; 2],
    extras: &Extras<'a>,
) -> Result<Vec<Value<'a>>> {
    let heads = node.positive("num_heads", None)?;
    let unpacked = |packed, part: usize| Value::at(packed, 3, part).merge(2..4);
    let parts = match (second, third) {
        (Some(key), Some(value)) => [first, key, value],
        (Some(packed), None) => [first, unpacked(packed, 0), unpacked(packed, 1)],
        (None, _) if first.rank() == 3 => first.chunks(2),
        (None, _) => [0, 1, 2].map(|part| unpacked(first, part)),
    };
    let [query, key, value] = [0, 1, 2].map(|part| match (parts[part], projection_bias) {
        // Keys and values that come as heads were projected, bias and all, by an earlier run.
        (x, _) if x.rank() == 4 => x,
        (x, Some(bias)) => (x + bias.slice(0, parts[0].dim(2) * part, x.dim(2))).split_heads(heads),
        (x, None) => x.split_heads(heads),
    });
    let key = extras.buffer.update(past_key, key)?;
    let value = extras.buffer.update(past_value, value)?;
    let scores = extras.scores(node, query, key.seen)?;
    // onnxruntime gives a key that comes after the query the lowest finite score.
    let logits = || {
        scores.intermediates()[2]
            .max(f64::from(f32::MIN))
            .cast(query.dtype())
    };
    let y = scores.attend(value.seen).join_heads();
    let outputs = [y, key.present, value.present].into_iter();
    Ok(outputs.chain(node.wants(3).then(logits)).collect())
}

pub fn multi_head_attention(node: Node) -> Result<Vec<Value>> {
    let extras = Extras {
        mask: node.optional(4),
        bias: node.optional(5),
        buffer: SharedBuffer {
            length: node.optional(8),
            beam_width: None,
            indirection: node.optional(9),
        },
    };
    let [others, past] = [[1, 2], [6, 7]].map(|pair| pair.map(|position| node.optional(position)));
    attend_to_inputs(
        node,
        (node.input(0), others),
        node.optional(3),
        past,
        &extras,
    )
}

pub fn decoder_multi_head_attention(node: Node) -> Result<Vec<Value>> {
    require_one_position(node);
    let extras = Extras {
        mask: node.optional(3),
        bias: node.optional(4),
        buffer: buffer_if_shared(node, 5, 7)?,
    };
    let [others, past] = [[1, 2], [5, 6]].map(|pair| pair.map(|position| node.optional(position)));
    attend_to_inputs(
        node,
        (node.input(0), others),
        node.optional(10),
        past,
        &extras,
    )
}
