//! Attention and rotary embeddings. Heads are `[batch, heads, positions, features]`.

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{Attention, DType, Dim, Op, Result, Scalar, bail, ensure};

use super::control::without_waiting;
use crate::import::Node;

/// From `[batch, positions, heads * features]`.
pub fn split_heads(x: Value, heads: usize) -> Value {
    x.split_into(2, heads).move_axis(2, 1)
}

pub fn join_heads(x: Value) -> Value {
    x.move_axis(1, 2).merge(2..4)
}

pub fn after<'a>(past: Option<Value<'a>>, new: Value<'a>) -> Value<'a> {
    past.map_or(new, |past| new.tracer.concat(&[past, new], 2))
}

/// Everything that goes into the weights of an attention.
pub struct Scores<'a> {
    query: Value<'a>,
    /// There may be fewer heads here, each shared by neighbouring heads of the query.
    key: Value<'a>,
    scale: f64,
    cap: f64,
    /// What is added to the scores.
    bias: Option<Value<'a>>,
    /// For each head, a score that draws weight but has no value.
    pub sink: Option<Value<'a>>,
}

impl<'a> Scores<'a> {
    pub fn new(node: Node<'a>, query: Value<'a>, key: Value<'a>) -> Result<Self> {
        let [batch, heads, _, features] = query.sizes()?;
        let [key_batch, key_heads, _, key_features] = key.sizes()?;
        let misfit = || format!("the query {query} and the key {key} do not fit together");
        node.tracer.require_equal(&batch, &key_batch, misfit);
        node.tracer.require_equal(&features, &key_features, misfit);
        node.tracer
            .require_equal(&(heads.div_floor(&key_heads) * key_heads), &heads, misfit);
        let scale = node.optional_float("scale").filter(|&scale| scale != 0.0);
        let scale = scale.unwrap_or_else(|| (node.tracer.pin(&features) as f64).sqrt().recip());
        Ok(Self {
            query,
            key,
            scale,
            cap: node.float("softcap", 0.0),
            bias: None,
            sink: None,
        })
    }

    pub fn add(&mut self, term: Value<'a>) {
        let term = term.cast(self.query.dtype());
        self.bias = Some(self.bias.map_or(term, |bias| bias + term));
    }

    /// Adds `penalty` wherever a key is not to be seen.
    pub fn mask(&mut self, is_seen: Value<'a>, penalty: f64) {
        self.add(
            self.query
                .tracer
                .number(self.query.dtype(), 0.0)
                .only_if(is_seen, penalty),
        );
    }

    pub fn key_positions(&self) -> Value<'a> {
        self.key.positions(2).transposed()
    }

    /// How far each key lies behind each query, the first of which is at `start`.
    pub fn lags(&self, start: impl Operand<'a>) -> Value<'a> {
        self.query.positions(2) + start - self.key_positions()
    }

    fn for_each_head(&self, shared: Value<'a>) -> Value<'a> {
        shared.repeat_interleave(1, self.query.dim(1).div_floor(shared.dim(1)))
    }

    /// The scores as they are multiplied, capped, biased, and turned into weights.
    pub fn stages(&self) -> [Value<'a>; 4] {
        let product = self
            .query
            .upcast()
            .matmul(self.for_each_head(self.key).upcast().transposed())
            * self.scale;
        let capped = if self.cap > 0.0 {
            (product / self.cap).tanh() * self.cap
        } else {
            product
        };
        let biased = self.bias.map_or(capped, |bias| capped + bias.upcast());
        let weights = match self.sink {
            None => biased.apply(Op::Softmax),
            Some(sink) => {
                let sink = sink
                    .cast(biased.dtype())
                    .along(1, 4)
                    .broadcast_to(&biased.keepdims_shape(&[3]));
                biased
                    .tracer
                    .concat(&[biased, sink], 3)
                    .apply(Op::Softmax)
                    .slice(3, 0, biased.dim(3))
            }
        };
        [
            product,
            capped,
            biased,
            weights.replace_if(weights.is_nan(), 0),
        ]
    }

    pub fn weigh(&self, weights: Value<'a>, value: Value<'a>) -> Value<'a> {
        weights
            .matmul(self.for_each_head(value).cast(weights.dtype()))
            .cast(self.query.dtype())
    }

    /// The weighted sums of the values. A query that sees no key gives 0.
    pub fn attend(&self, value: Value<'a>) -> Value<'a> {
        let (query, key, tracer) = (self.query, self.key, self.query.tracer);
        for axis in 0..3 {
            tracer.require_equal(&key.dim(axis), &value.dim(axis), || {
                format!("the key {key} and the value {value} do not fit together")
            });
        }
        if self.cap > 0.0 || self.sink.is_some() || query.dtype() == DType::F64 {
            return self.weigh(self.stages()[3], value);
        }
        let mut operands = [query, key.cast(query.dtype()), value.cast(query.dtype())].to_vec();
        let scores = [query.dims(..3), vec![key.dim(2)]].concat();
        let mut mask = self.bias.map(|bias| bias.broadcast_to(&scores));
        if query.dim(2) == 1 {
            // The heads that share a key become its rows, so that it is read once.
            let as_rows = |x: Value<'a>| x.squeeze(2).split_into(1, key.dim(1));
            (operands[0], mask) = (as_rows(query), mask.map(as_rows));
        } else {
            (operands[1], operands[2]) = (
                self.for_each_head(operands[1]),
                self.for_each_head(operands[2]),
            );
        }
        operands.extend(mask);
        let attention = Attention {
            scale: Scalar::from(self.scale as f32),
            zero_nan_rows: mask.is_some(),
        };
        tracer
            .add(Op::Attention(attention), &operands)
            .reshape(&[query.dims(..3), vec![value.dim(3)]].concat())
    }
}

pub fn attention(node: Node) -> Result<Vec<Value>> {
    let [mut query, mut key, mut value] = node.inputs();
    let is_packed = query.rank() == 3;
    if is_packed {
        let shared = node.positive("kv_num_heads", None)?;
        query = split_heads(query, node.positive("q_num_heads", None)?);
        (key, value) = (split_heads(key, shared), split_heads(value, shared));
    }
    let past = node.optional(4);
    let (key, value) = (after(past, key), after(node.optional(5), value));
    let lengths = node.optional(6).map(|lengths| {
        lengths
            .lengths("entry of nonpad_kv_seqlen", &query.dim(0), &key.dim(2))
            .along(0, 4)
    });
    let mut scores = Scores::new(node, query, key)?;

    if let Some(mask) = node.optional(3) {
        let (last, is_flags) = (mask.last_axis(), mask.dtype() == DType::Bool);
        let missing = if mask.rank() == 0 {
            Dim::ZERO
        } else {
            key.dim(2) - mask.dim(last)
        };
        if node.tracer.less(&missing, 0) && !node.tracer.equal(mask.dim(last), 1) {
            let message = format!("the mask {mask} is longer than the key {key}");
            return Err(node.tracer.shape_error(&[&missing], message));
        }
        let missing = if node.tracer.equal(&missing, 0) {
            Dim::ZERO
        } else {
            missing
        };
        let filled = |filler| {
            if missing == 0 {
                mask
            } else {
                mask.pad_axis(last, Dim::ZERO, missing.clone(), filler)
            }
        };
        match is_flags {
            true => scores.mask(filled(0.0), f64::NEG_INFINITY),
            false => scores.add(filled(f64::NEG_INFINITY)),
        }
    }
    let lags = match (past, lengths) {
        (None, Some(lengths)) => scores.lags(lengths - query.dim(2)),
        _ => scores.lags(past.map_or(Dim::ZERO, |past| past.dim(2))),
    };
    let window = |name| Some(node.int(name, -1)).filter(|&size| size >= 0);
    let ahead = if node.flag("is_causal", false) {
        Some(0)
    } else {
        window("right_window_size")
    };
    let limits = [
        ahead.map(|size| lags.greater_equal(-size)),
        window("left_window_size").map(|size| lags.less_equal(size)),
        lengths.map(|lengths| scores.key_positions().less(lengths)),
    ];
    if let Some(is_seen) = limits.into_iter().flatten().reduce(|all, next| all & next) {
        scores.mask(is_seen, f64::NEG_INFINITY);
    }

    let y = scores.attend(value);
    let mut outputs = vec![if is_packed { join_heads(y) } else { y }, key, value];
    if node.wants(3) {
        let stage = node.int("qk_matmul_output_mode", 0);
        require!((0..4).contains(&stage), "qk_matmul_output_mode is {stage}");
        outputs.push(scores.stages()[stage as usize].cast(query.dtype()));
    }
    Ok(outputs)
}

pub fn flex_attention(node: Node) -> Result<Value> {
    let [query, key, value] = node.inputs();
    let scores = Scores::new(node, query, key)?;
    let modified = |name, x: Value<'_>| match node.optional_graph(name) {
        None => Ok(node.tracer.value(x.id)),
        Some(graph) => match &node
            .run(graph, vec![x.into()])
            .map_err(|error| without_waiting(node, error))?[..]
        {
            [result] => Ok(node.tensor(result)),
            _ => bail!(InvalidModel, "{name} should have one output"),
        },
    };
    let precision = node.dtype("softmax_precision", query.dtype().accumulator())?;
    let weights = modified("score_mod", scores.stages()[0].cast(precision))?.apply(Op::Softmax);
    Ok(scores.weigh(modified("prob_mod", weights)?, value))
}

/// Turns pairs of the first features of each head by angles given as `[batch, positions, pairs]`.
pub fn rotate<'a>(x: Value<'a>, [cosine, sine]: [Value<'a>; 2], is_interleaved: bool) -> Value<'a> {
    let (tracer, pairs) = (x.tracer, cosine.dim(2));
    let width = &pairs * 2;
    let member = if is_interleaved { 4 } else { 3 };
    let turned = x
        .slice(3, 0, &width)
        .upcast()
        .split_into(3, if is_interleaved { pairs } else { 2.into() });
    let [cosine, sine] =
        [cosine, sine].map(|part| part.cast(turned.dtype()).unsqueeze(1).unsqueeze(member));
    // Each member reads its partner through a reversed view, so that this is one sweep.
    let signs = (tracer.iota(turned.dtype(), 2) * 2.0 - 1.0).along(member, 5);
    let turned = (turned * cosine + turned.reverse(member) * (sine * signs))
        .merge(3..5)
        .cast(x.dtype());
    match tracer.equal(&width, x.dim(3)) {
        true => turned,
        false => tracer.concat(&[turned, x.slice(3, &width, x.dim(3) - &width)], 3),
    }
}

/// Fails unless a table has a row for each position of a sequence of this length.
pub fn within_table(table: Value, length: &Dim) -> Result<()> {
    let shown = |size: Dim| table.tracer.at_hints(&(size - 1));
    ensure!(
        !table.tracer.less(table.dim(0), length),
        InvalidInput,
        "the position {} is outside the range [0, {}]",
        shown(length.clone()),
        shown(table.dim(0))
    );
    Ok(())
}

/// The rows of the tables of cosines and sines.
pub fn angles_at<'a>([cosine, sine]: [Value<'a>; 2], positions: Value<'a>) -> [Value<'a>; 2] {
    cosine
        .tracer
        .require_equal(&cosine.dim(0), &sine.dim(0), || {
            format!("the cosines {cosine} and the sines {sine} differ in number")
        });
    [cosine, sine].map(|table| table.gather(0, positions))
}

/// Applies [`rotate`] to heads that may be packed.
pub fn rotate_heads<'a>(
    node: Node<'a>,
    heads: impl FnOnce() -> Result<usize>,
    angles: [Value<'a>; 2],
) -> Result<Value<'a>> {
    let (x, is_interleaved) = (node.input(0), node.flag("interleaved", false));
    node.tracer
        .require_equal(&angles[0].dim(1), &x.dim(x.axis(-2)?), || {
            format!(
                "there are not as many positions in {x} as in the angles {}",
                angles[0]
            )
        });
    let angles = angles.map(|part| match node.int("rotary_embedding_dim", 0) {
        0 => part,
        width => part.slice(2, 0, width / 2),
    });
    Ok(match x.rank() {
        3 => join_heads(rotate(split_heads(x, heads()?), angles, is_interleaved)),
        _ => rotate(x, angles, is_interleaved),
    })
}

pub fn rotary_embedding(node: Node) -> Result<Value> {
    let tables = [node.input(1), node.input(2)];
    let angles = node.optional(3).map_or(tables, |positions| {
        angles_at(tables, positions.position_in("position", &tables[0].dim(0)))
    });
    rotate_heads(node, || node.positive("num_heads", None), angles)
}
