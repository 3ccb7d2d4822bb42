//! Scaled dot-product attention and rotary embeddings, on `[batch, heads, positions, features]`.
//!
//! Masks of every kind become one additive bias. The result is the IR's `attention`, except that `f64`
//! is written out as two matmuls and a softmax.

use tachylite_ir::{Attention, DType, Dim, Op, Result, Scalar};

use crate::{Operand, Value};

/// Everything that goes into the weights of an attention.
pub struct Scores<'a> {
    query: Value<'a>,
    /// There may be fewer heads here, each shared by neighbouring heads of the query.
    key: Value<'a>,
    scale: f64,
    /// What is added to the scores.
    bias: Option<Value<'a>>,
    /// If positive, each score x becomes `softcap * tanh(x / softcap)` before the bias is added.
    pub softcap: f64,
    /// For each head, a score that draws weight but has no value.
    pub sink: Option<Value<'a>>,
}

impl<'a> Scores<'a> {
    /// The scores of every query for every key. The default scale is 1 / √features.
    pub fn new(query: Value<'a>, key: Value<'a>, scale: Option<f64>) -> Result<Self> {
        let (tracer, [batch, heads, _, features]) = (query.tracer, query.sizes()?);
        let [key_batch, key_heads, _, key_features] = key.sizes()?;
        let message = || format!("the query {query} and the key {key} do not fit together");
        tracer.require_equal(&batch, &key_batch, message);
        tracer.require_equal(&features, &key_features, message);
        tracer.require_multiple(&heads, key_heads, message);
        let scale = scale.unwrap_or_else(|| (tracer.pin(&features) as f64).sqrt().recip());
        Ok(Self {
            query,
            key,
            scale,
            bias: None,
            softcap: 0.0,
            sink: None,
        })
    }

    /// Adds a term, which must broadcast to `[batch, heads, queries, keys]`.
    pub fn add_bias(&mut self, term: Value<'a>) {
        let term = term.cast(self.query.dtype());
        self.bias = Some(self.bias.map_or(term, |bias| bias + term));
    }

    /// Adds `penalty` wherever a key is not to be seen.
    pub fn mask(&mut self, is_seen: Value<'a>, penalty: f64) {
        let zero = self.query.tracer.number(self.query.dtype(), 0.0);
        self.add_bias(zero.only_if(is_seen, penalty));
    }

    /// Hides the keys that come after each query, and those that lie `window` or more before it. The
    /// last query is at the last key, as it is when the earlier keys come from a KV cache.
    pub fn mask_causally(&mut self, window: Option<i64>) {
        if window.is_none() && self.query.tracer.equal(self.query.dim(2), 1) {
            return;
        }
        let distances = self.distances(self.key.dim(2) - self.query.dim(2));
        let is_earlier = distances.greater_equal(0);
        let is_seen = window.map_or(is_earlier, |window| is_earlier & distances.less(window));
        self.mask(is_seen, f64::NEG_INFINITY);
    }

    /// Each key's position, shaped to broadcast against the scores.
    pub fn key_positions(&self) -> Value<'a> {
        self.key.positions(2).transposed()
    }

    /// How far each key lies behind each query, the first of which is at `start`.
    pub fn distances(&self, start: impl Operand<'a>) -> Value<'a> {
        self.query.positions(2) + start - self.key_positions()
    }

    fn for_each_head(&self, shared: Value<'a>) -> Value<'a> {
        shared.repeat_interleave(1, self.query.dim(1).div_floor(shared.dim(1)))
    }

    /// The scores once they are scaled, capped, biased, and turned into weights.
    pub fn intermediates(&self) -> [Value<'a>; 4] {
        let query = self.query.upcast();
        let scaled = query.matmul(self.for_each_head(self.key).upcast().transposed()) * self.scale;
        let capped = match self.softcap > 0.0 {
            true => (scaled / self.softcap).tanh() * self.softcap,
            false => scaled,
        };
        let biased = self.bias.map_or(capped, |bias| capped + bias.upcast());
        let weights = match self.sink {
            None => biased.softmax(),
            Some(sink) => {
                let sink = sink.cast(biased.dtype()).along(1, 4);
                let sink = sink.broadcast_to(&biased.keepdims_shape(&[3]));
                let with_sink = biased.tracer.concat(&[biased, sink], 3);
                with_sink.softmax().slice(3, 0, biased.dim(3))
            }
        };
        [
            scaled,
            capped,
            biased,
            weights.replace_if(weights.is_nan(), 0),
        ]
    }

    /// The sums of the values under given weights.
    pub fn weigh(&self, weights: Value<'a>, value: Value<'a>) -> Value<'a> {
        let value = self.for_each_head(value).cast(weights.dtype());
        weights.matmul(value).cast(self.query.dtype())
    }

    /// The weighted sums of the values. A query that sees no key gives 0.
    pub fn attend(&self, value: Value<'a>) -> Value<'a> {
        let (query, key, tracer) = (self.query, self.key, self.query.tracer);
        let message = || format!("the key {key} and the value {value} do not fit together");
        tracer.require_equal(&key.rank().into(), &value.rank().into(), message);
        for axis in 0..3 {
            tracer.require_equal(&key.dim(axis), &value.dim(axis), message);
        }
        let mut operands = vec![query, key.cast(query.dtype()), value.cast(query.dtype())];
        let scores = [query.dims(..3), vec![key.dim(2)]].concat();
        if query.dtype() == DType::F64 {
            return self.weigh(self.intermediates()[3], value);
        }
        let rows = query.keepdims_shape(&[3]);
        let sinks =
            (self.sink).map(|sink| sink.cast(query.dtype()).along(1, 4).broadcast_to(&rows));
        let bias = (self.bias).or_else(|| sinks.map(|_| tracer.number(query.dtype(), 0.0)));
        let mask = bias.map(|bias| bias.broadcast_to(&scores));
        let mut extras = Vec::from_iter(mask.into_iter().chain(sinks));
        if query.dim(2) == 1 {
            // In decode, the heads that share a key become its rows, so that it is read once.
            for x in operands[..1].iter_mut().chain(&mut extras) {
                *x = x.squeeze(2).split_into(1, key.dim(1));
            }
        } else {
            operands[1] = self.for_each_head(operands[1]);
            operands[2] = self.for_each_head(operands[2]);
        }
        operands.extend(extras);
        let attention = Attention {
            scale: Scalar::from(self.scale as f32),
            softcap: (self.softcap > 0.0).then(|| Scalar::from(self.softcap as f32)),
            zero_nan_rows: mask.is_some() || self.softcap > 0.0,
        };
        let shape = [query.dims(..3), vec![value.dim(3)]].concat();
        (tracer.add(Op::Attention(attention), &operands)).reshape(&shape)
    }
}

impl Value<'_> {
    /// From `[batch, positions, heads * features]`.
    pub fn split_heads(self, heads: usize) -> Self {
        self.split_into(2, heads).move_axis(2, 1)
    }

    /// To `[batch, positions, heads * features]`.
    pub fn join_heads(self) -> Self {
        self.move_axis(1, 2).merge(2..4)
    }

    /// The KV cache, if there is one, with these new keys or values after it. A cache with no positions
    /// may have any other sizes, since a file need not declare them.
    pub fn appended_to_kv_cache(self, past: Option<Self>) -> Self {
        let past = past.filter(|past| past.rank() != 4 || past.dim(2) != 0);
        past.map_or(self, |past| self.tracer.concat(&[past, self], 2))
    }

    /// Rotary position embedding (RoPE): turns pairs of the first features of each head by angles given
    /// as `[batch, positions, pairs]`. A pair is two neighbours if `is_interleaved`, as in GPT-J, and
    /// else a feature from each half, as in GPT-NeoX.
    pub fn rotary_embedding(self, [cosine, sine]: [Self; 2], is_interleaved: bool) -> Self {
        let (tracer, pairs) = (self.tracer, cosine.dim(2));
        let width = &pairs * 2;
        // If the features come in whole groups of that width, those that do not turn are selected by
        // the same kernel. Otherwise they are copied.
        let groups = self.dim(3).div_exact(&width).filter(|groups| *groups != 0);
        let groups = groups.filter(|groups| groups.as_constant().is_some());
        let covered = groups.as_ref().map_or(width.clone(), |_| self.dim(3));
        let (member, sizes) = match is_interleaved {
            true => (5, [groups.unwrap_or(Dim::ONE), pairs, 2.into()]),
            false => (4, [groups.unwrap_or(Dim::ONE), 2.into(), pairs]),
        };
        let x = self.slice(3, 0, &covered).split_axis(3, &sizes);
        // Each member reads its partner through a reversed view, and widens it for itself, so that
        // this is one kernel.
        let (x, partner) = (x.upcast(), x.reverse(member).upcast());
        let [cosine, sine] = [cosine, sine].map(|part| {
            let part = part.cast(x.dtype()).unsqueeze(1).unsqueeze(3);
            part.unsqueeze(member)
        });
        let signs = (tracer.iota(x.dtype(), 2) * 2.0 - 1.0).along(member, 6);
        let mut rotated = x * cosine + partner * (sine * signs);
        if sizes[0] != 1 {
            rotated = rotated.only_if(x.positions(3).equal(0), x);
        }
        let rotated = rotated.merge(3..6).cast(self.dtype());
        match tracer.equal(&covered, self.dim(3)) {
            true => rotated,
            false => tracer.concat(&[rotated, self.slice(3, &width, self.dim(3) - &width)], 3),
        }
    }
}
