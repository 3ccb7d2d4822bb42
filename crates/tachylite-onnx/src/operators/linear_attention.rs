//! Linear attention with the gated delta rule, token by token and in its chunkwise parallel form
//! (Yang et al., "Gated Delta Networks").
//!
//! Each head has a matrix S, and each token does this. A rule that is not gated has g = 0, and one
//! that is not a delta rule has u = v.
//!
//! ```text
//! S ← exp(g) S        u = β (v − Sᵀ k)        S ← S + k uᵀ        y = Sᵀ q
//! ```
//!
//! Within a chunk of tokens the updates u solve a triangular system, so that all the work is matmuls,
//! and only the state goes from one chunk to the next.

use tachylite_frontend::{Iteration, Value};
use tachylite_ir::{DType, Dim, Reduction, Result};

use super::state_window::StateWindow;
use crate::import::Node;

/// The most tokens in a chunk. Longer chunks take fewer steps in turn, but more arithmetic.
const CHUNK_TOKENS: usize = 32;

/// The chunks of a short sequence are shorter, by multiples of this, which suits vector loads.
const CHUNK_ALIGNMENT: usize = 8;

/// The chunks that are worked on together, in one trip of the loop.
const BLOCK_CHUNKS: usize = 8;

/// A log decay that forgets everything. It stands for lower ones, so that a chunk's sum stays finite.
const LOWEST_DECAY: f64 = -1000.0;

/// The axis of the tokens in [`Tokens`].
const TOKEN_AXIS: usize = 3;

/// Each tensor is `[readers, batch, heads, tokens, features]`. Only the query has several readers, which
/// are the heads that share a state.
#[derive(Clone, Copy)]
struct Tokens<'a> {
    query: Value<'a>,
    key: Value<'a>,
    value: Value<'a>,
    /// g, for a whole head or for each feature of its key.
    decay: Option<Value<'a>>,
    /// β.
    rate: Option<Value<'a>>,
    /// The factor of the results.
    scale: f64,
}

impl<'a> Tokens<'a> {
    fn of(node: Node<'a>) -> Result<Self> {
        let ([query, key, value], tracer) = (node.inputs(), node.tracer);
        let rule = node.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
        let query_heads = node.positive("q_num_heads", None)?;
        let heads = match node.int("v_num_heads", 0) {
            0 => node.positive("kv_num_heads", None)?,
            _ => node.positive("v_num_heads", None)?,
        };
        let [batch, length, query_width] = query.sizes()?;
        let features = tracer.pin(&query_width) as usize / query_heads;
        let readers = query_heads.div_ceil(heads);

        // `x` has `own` heads of one of the `sizes`, each repeated to make up `wanted` heads.
        let arranged = |name: &str, x: Value<'a>, own: usize, wanted: usize, sizes: &[usize]| {
            let [own_batch, own_length, width] = x.require_float()?.sizes()?;
            let message = || format!("the {name} {x} and the query {query} do not fit together");
            tracer.require_equal(&own_batch, &batch, message);
            tracer.require_equal(&own_length, &length, message);
            let width = tracer.pin(&width) as usize;
            let fits = |&size: &usize| size > 0 && size.checked_mul(own) == Some(width);
            require!(
                wanted.is_multiple_of(own) && sizes.iter().any(fits),
                "the {name} {x} does not fit {query_heads} heads of the query {query} and {heads} of the state"
            );
            let x = x.split_into(2, own).repeat_interleave(2, wanted / own);
            Ok(x.split_into(2, heads).transpose(&[3, 0, 2, 1, 4]))
        };
        let share = |x: Value, parts: usize| tracer.pin(&x.dim(2)) as usize / parts.max(1);
        let optional = |is_used: bool, position, name| {
            require!(
                !is_used || node.item(position).is_some(),
                "the update rule {rule:?} needs the input {name}"
            );
            Ok(node.optional(position).filter(|_| is_used))
        };
        let decay = optional(rule.starts_with("gated"), 4, "decay")?;
        let rate = optional(rule.ends_with("delta"), 5, "beta")?;
        Ok(Self {
            query: arranged("query", query, query_heads, readers * heads, &[features])?,
            key: arranged("key", key, share(key, features), heads, &[features])?,
            value: arranged("value", value, heads, heads, &[share(value, heads)])?,
            decay: (decay.map(|x| arranged("decay", x, heads, heads, &[1, features])))
                .transpose()?,
            rate: (rate.map(|x| arranged("beta", x, share(x, 1), heads, &[1]))).transpose()?,
            scale: match node.float("scale", 0.0) {
                0.0 => (features as f64).sqrt().recip(),
                scale => scale,
            },
        })
    }

    /// The tokens at `places`, whose axes replace that of the tokens, in `f32`.
    fn at(self, places: Value<'a>) -> Self {
        let take = |x: Value<'a>| x.gather(TOKEN_AXIS, places).cast(DType::F32);
        Self {
            query: take(self.query),
            key: take(self.key),
            value: take(self.value),
            decay: self.decay.map(take),
            rate: self.rate.map(take),
            ..self
        }
    }

    /// The next state and the result, for one token. All three uses of the state read the old one, in
    /// its own type, so that the new one is written once and nothing waits for it.
    fn step(self, state: Value<'a>) -> (Value<'a>, Value<'a>) {
        let kept = self.decay.map(Value::exp);
        let product = |x: Value<'a>| x.cast(state.dtype()).matmul(state).cast(DType::F32);
        let read = |x: Value<'a>| match kept {
            Some(kept) if kept.dim(4) == 1 => product(x) * kept,
            _ => product(times(x, kept)),
        };
        let score = (self.query * self.key).reduce_keepdims(Reduction::Sum, &[4]);
        let update = (self.rate).map_or(self.value, |rate| (self.value - read(self.key)) * rate);
        let next = times(state.cast(DType::F32), kept.map(Value::transposed))
            + self.key.transposed() * update;
        (
            next.cast(state.dtype()).squeeze(0),
            read(self.query) + score * update,
        )
    }

    /// The last state and the results, for tokens that are split into `[chunks, tokens]`.
    fn chunks(self, count: usize, mut state: Value<'a>) -> (Value<'a>, Value<'a>) {
        let chunk = Chunk::new(self);
        let (rows, columns) = (chunk.rows, chunk.rows.transposed());
        let since_start = chunk.decay_over(columns.less_equal(rows));
        let until_end = chunk.decay_over(columns.greater(rows));
        let kept = since_start.map(|x| x.slice(4, rows.dim(0) - 1, 1).transposed());
        let (query, key) = (times(self.query, since_start), times(self.key, until_end));

        // The updates are `values − erasers · S`, for the state S at the start of the chunk.
        let (values, erasers) = match self.rate {
            None => (self.value, None),
            Some(rate) => {
                let solver = chunk.inverse(chunk.scores(self.key) * rate) * rate.transposed();
                let erasers = solver.matmul(times(self.key, since_start));
                (solver.matmul(self.value), Some(erasers))
            }
        };
        let (mut recalled, mut updates) = (Vec::new(), Vec::new());
        for number in 0..count {
            let own = |x: Value<'a>| x.at(TOKEN_AXIS, number);
            let update = erasers.map_or(own(values), |x| own(values) - own(x).matmul(state));
            recalled.push(own(query).matmul(state));
            updates.push(update);
            state = (own(key).transposed().matmul(update) + times(state, kept.map(own))).squeeze(0);
        }
        let [recalled, updates] = [recalled, updates].map(|x| state.tracer.stack(&x, TOKEN_AXIS));
        let results = chunk.scores(self.query).matmul(updates) + recalled;
        (state, results.merge(TOKEN_AXIS..TOKEN_AXIS + 2))
    }

    /// The last state and the results as [`Tokens::joined`] has them, for the first `length` tokens.
    fn prefill(self, length: &Dim, state: Value<'a>) -> Result<(Value<'a>, Value<'a>)> {
        let tracer = state.tracer;
        let count = (length.as_constant())
            .map_or(BLOCK_CHUNKS, |all| (all as usize).div_ceil(CHUNK_TOKENS))
            .min(BLOCK_CHUNKS);
        let size = length.div_ceil(count * CHUNK_ALIGNMENT);
        let size = size.minimum(CHUNK_TOKENS / CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT;
        let (span, trips) = (&size * count, length.div_ceil(count * CHUNK_TOKENS));
        let block = |trip: Value<'a>, state| {
            let places = (tracer.iota(DType::I64, &span) + trip * &span).split_into(0, count);
            // A gather repeats the last token. With no key and no decay it leaves the state alone.
            let (mut tokens, is_token) = (self.at(places), places.less(length).unsqueeze(2));
            tokens.key = tokens.key.only_if(is_token, 0);
            tokens.decay = (tokens.decay).map(|x| x.max(LOWEST_DECAY).only_if(is_token, 0));
            let (state, results) = tokens.chunks(count, state);
            (state, self.joined(results))
        };
        let (state, results) = if trips == 1 {
            block(tracer.number(DType::I64, 0.0), state)
        } else {
            let (limit, always) = (
                tracer.size(DType::I64, &trips),
                tracer.number(DType::Bool, 1.0),
            );
            let width = self.query.dim(0) * state.dim(1) * state.dim(3);
            let all = tracer.zeros(DType::F32, &[trips, span.clone(), state.dim(0), width]);
            let last = tracer.while_loop(limit, always, &[state, all], |trip, carried| {
                let (state, results) = block(trip, carried[0]);
                Ok((
                    always,
                    vec![state, carried[1].with_row_in_place(trip, results)],
                ))
            })?;
            (last[0], last[1].merge(0..2))
        };
        Ok((state, results.slice(0, 0, length)))
    }

    /// The node's results, as `[tokens, batch, heads * readers * features]`.
    fn joined(self, results: Value<'a>) -> Value<'a> {
        (results * self.scale)
            .transpose(&[3, 1, 2, 0, 4])
            .merge(2..5)
    }
}

fn times<'a>(x: Value<'a>, factor: Option<Value<'a>>) -> Value<'a> {
    factor.map_or(x, |factor| x * factor)
}

/// Matrices with a row and a column for each token of a chunk.
///
/// Every decay is the exponential of a sum over just the tokens that it spans. As a quotient of running
/// products it would overflow, and as a difference of running sums it would lose its digits.
struct Chunk<'a> {
    key: Value<'a>,
    decay: Option<Value<'a>>,
    /// The column 0, 1, 2, ...
    rows: Value<'a>,
}

impl<'a> Chunk<'a> {
    fn new(Tokens { key, decay, .. }: Tokens<'a>) -> Self {
        let rows = key.tracer.iota(DType::I32, key.dim(4)).unsqueeze(1);
        Self { key, decay, rows }
    }

    /// For each row of a mask, the decay over the tokens that it selects.
    fn decay_over(&self, mask: Value<'a>) -> Option<Value<'a>> {
        let sums = (self.decay?.transposed()).matmul(mask.transposed().cast(DType::F32));
        Some(sums.exp().transposed())
    }

    /// The halves of the blocks of a divide and conquer, from the smallest: their size, and the
    /// entries whose row is in a block's second half and whose column is in its first.
    fn halves(&self) -> impl Iterator<Item = (i64, Value<'a>)> {
        let (rows, columns) = (self.rows, self.rows.transposed());
        let tokens = rows.dim(0).as_constant().unwrap_or(CHUNK_TOKENS as i64);
        let sizes = (0..).map(|level| 1 << level);
        (sizes.take_while(move |&size| size < tokens)).map(move |size| {
            (
                size,
                ((rows ^ columns) / size).equal(1) & columns.less(rows),
            )
        })
    }

    /// The product of each row of `x` with each key up to its own, as far as that has decayed by then.
    fn scores(&self, x: Value<'a>) -> Value<'a> {
        let (rows, columns) = (self.rows, self.rows.transposed());
        let (products, is_seen) = (x.matmul(self.key.transposed()), columns.less_equal(rows));
        match self.decay {
            None => products.only_if(is_seen, 0),
            Some(decay) if decay.dim(5) == 1 => {
                let is_later = rows.greater(columns).cast(DType::F32);
                let sums = decay.transposed().only_if(is_seen, 0).matmul(is_later);
                (products * sums.exp()).only_if(is_seen, 0)
            }
            // Each feature has its own decay, which must be applied before the product. It is cut in
            // two at the middle of the block that parts the tokens.
            Some(_) => {
                let own = products.only_if(columns.equal(rows), 0);
                self.halves().fold(own, |scores, (size, is_across)| {
                    let middle = rows / (size * 2) * (size * 2) + size;
                    let decay = self.decay_over(columns.less(middle) ^ is_seen);
                    let across = times(x, decay).matmul(times(self.key, decay).transposed());
                    across.only_if(is_across, scores)
                })
            }
        }
    }

    /// (I + A)⁻¹, for A the part of a matrix below its diagonal, by block inversion. The Neumann series
    /// would take as many matmuls, and its terms grow exponentially where keys repeat.
    fn inverse(&self, matrix: Value<'a>) -> Value<'a> {
        let identity = self.rows.equal(self.rows.transposed()).cast(DType::F32);
        self.halves().fold(identity, |inverse, (size, is_across)| {
            let across = match size {
                1 => matrix,
                _ => inverse.matmul(matrix).matmul(inverse),
            };
            (-across).only_if(is_across, inverse)
        })
    }
}

pub fn linear_attention(node: Node) -> Result<Vec<Value>> {
    let (tracer, tokens, window) = (node.tracer, Tokens::of(node)?, StateWindow::of(node)?);
    let [_, batch, heads, length, features] = tokens.key.sizes()?;
    let dtype = tokens.query.dtype();
    let past = window.past(node, 3, &[batch, heads, features, tokens.value.dim(4)]);
    let mut state = match length == 1 && past.dtype() == dtype {
        true => past,
        false => past.cast(DType::F32),
    };

    // Only a step gives the state after its token, so the tokens whose states are wanted are stepped.
    let stepped = match node.wants(2) || tracer.less(&length, 2) {
        true => length.clone(),
        false => window.filled_by(node, &length).into(),
    };
    let (chunked, mut results, mut states) = (&length - &stepped, Vec::new(), None);
    if tracer.less(0, &chunked) {
        let (last, early) = tokens.prefill(&chunked, state)?;
        state = last;
        results.push(early);
    }
    if stepped != 0 || results.is_empty() {
        let end = tracer.scan(&stepped, vec![state], |number, state| {
            let (state, result) = tokens.at((number + &chunked).unsqueeze(0)).step(state[0]);
            Ok(Iteration {
                state: vec![state],
                results: vec![tokens.joined(result).squeeze(0), state],
            })
        })?;
        (state, states) = (end.state[0], Some(end.results[1].cast(past.dtype())));
        results.push(end.results[0]);
    }
    let present = match states {
        Some(states) if window.0 > 0 => window.padded(states),
        _ => state.cast(past.dtype()),
    };
    let y = tracer.concat(&results, 0).move_axis(0, 1).cast(dtype);
    let mut outputs = vec![y, present];
    outputs.extend(states.map(|states| states.move_axis(0, 1)));
    Ok(outputs)
}
