//! `GroupQueryAttention`, whose KV cache may have room to spare and hold sequences of several lengths.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Norm, Result, ensure};

use super::attention::{refuse_flags, refuse_inputs};
use crate::import::Node;
use crate::operators::attention::{angles_at, scores, within_table};

/// The positions of the inputs.
const KV_CACHE: [usize; 2] = [3, 4];
const LAST_POSITIONS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const ANGLES: [usize; 2] = [7, 8];
const POSITION_IDS: usize = 9;
const BIAS: usize = 10;
const SINK: usize = 11;
const NORM_WEIGHTS: [usize; 2] = [14, 15];

/// Where the new positions of each sequence lie in the KV cache.
struct CacheUpdate<'a> {
    new: Dim,
    /// The positions that the cache has, in use or not.
    cached: Dim,
    /// No sequence is longer.
    total: Dim,
    /// Whether the new positions are the first. Those beyond a sequence's length are padding.
    is_prefill: bool,
    /// The length of each sequence as `[batch, 1, 1, 1]`, unless it is known to be the total.
    lengths: Option<Value<'a>>,
}

impl<'a> CacheUpdate<'a> {
    fn new(node: Node<'a>, query: Value<'a>) -> Result<Self> {
        let (tracer, [batch, _, new, _]) = (node.tracer, query.sizes()?);
        let total = node.input(TOTAL_LENGTH).to_dim()?;
        let cached = node
            .optional(KV_CACHE[0])
            .map_or(Dim::ZERO, |past| past.dim(2));
        let most = &cached + &new;
        ensure!(
            !tracer.less(&total, &new) && !tracer.less(&most, &total),
            InvalidInput,
            "the total length {} is outside the range {}",
            tracer.at_hints(&total),
            tracer.shape_at_hints(&[new, most])
        );
        let is_prefill = tracer.equal(&total, &new);
        let last = node
            .input(LAST_POSITIONS)
            .reshape(std::slice::from_ref(&batch));
        let is_full = batch == 1
            && (last.as_uniform_dim()?).is_some_and(|last| tracer.equal(last + 1, &total));
        let lengths = (!is_full).then(|| {
            let least = if is_prefill { Dim::ZERO } else { &new - 1 };
            last.between("entry of seqlens_k", least, &total - 1)
                .along(0, 4)
                + 1
        });
        Ok(Self {
            new,
            cached,
            total,
            is_prefill,
            lengths,
        })
    }

    /// The first new position of each sequence, if that depends on data.
    fn starts(&self) -> Option<Value<'a>> {
        self.lengths
            .filter(|_| !self.is_prefill)
            .map(|lengths| lengths - &self.new)
    }

    /// The KV cache with the new keys or values at `places`.
    fn store(&self, past: Option<Value<'a>>, update: Value<'a>, places: Value<'a>) -> Value<'a> {
        let tracer = update.tracer;
        let is_appended =
            self.starts().is_none() && tracer.equal(&self.cached + &self.new, &self.total);
        let Some(mut cache) = past.filter(|_| !is_appended) else {
            return update.appended_to_kv_cache(past);
        };
        // Spare rows may hold anything, and a mask does not hide NaN.
        if let Some(starts) = self.starts() {
            cache = cache.only_if(cache.positions(2).less(starts), 0);
        }
        if tracer.less(&self.cached, &self.total) {
            cache = cache.resized(2, &self.total);
        }
        cache.write_along(2, places, update)
    }

    /// The row of the tables of angles for each new position, as `[batch, positions]`.
    fn rotary_positions(&self, node: Node<'a>, places: Value<'a>) -> Result<Value<'a>> {
        let (places, rows) = (places.squeeze(1), node.input(ANGLES[0]).dim(0));
        let positions = match node.optional(POSITION_IDS) {
            // The operator's schema has a prompt count on from the first id.
            Some(ids) if self.is_prefill => ids.flatten().at(0, 0) + places,
            Some(ids) => ids.reshape(&[ids.dim(0), self.new.clone()]),
            None if self.starts().is_some() => places,
            None => {
                within_table(node.input(ANGLES[0]), &self.total)?;
                return Ok(places);
            }
        };
        Ok(positions.position_in("position", &rows))
    }
}

fn projections(node: Node) -> Result<[Value; 3]> {
    let heads = node.positive("num_heads", None)?;
    let shared = node.positive("kv_num_heads", None)?;
    if let Some(key) = node.optional(1).filter(|key| key.rank() == 3) {
        let parts = [
            (node.input(0), heads),
            (key, shared),
            (node.input(2), shared),
        ];
        return Ok(parts.map(|(x, heads)| x.split_heads(heads)));
    }
    let all = heads.saturating_add(shared.saturating_mul(2));
    let parts = node
        .input(0)
        .split_heads(all)
        .split(1, &[heads, shared, shared].map(Dim::from));
    Ok([parts[0], parts[1], parts[2]])
}

fn refuse_unsupported(node: Node) -> Result<()> {
    refuse_flags(
        node,
        &["sliding_window_cache", "kv_cache_bit_width", "qk_output"],
    )?;
    for name in ["k_quant_type", "v_quant_type"] {
        let is_plain = node.optional_text(name).is_none_or(|kind| kind == "NONE");
        ensure!(is_plain, Unsupported, "{name} is not supported");
    }
    refuse_inputs(
        node,
        &[(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")],
    )
}

pub fn attention(node: Node) -> Result<Vec<Value>> {
    refuse_unsupported(node)?;
    let (tracer, [mut query, mut key, value]) = (node.tracer, projections(node)?);
    let cache = CacheUpdate::new(node, query)?;
    let total = &cache.total;
    let start = (cache.starts()).unwrap_or_else(|| tracer.size(DType::I64, &(total - &cache.new)));
    let places = (query.positions(2) + start).squeeze(3);

    for (x, position, name) in [
        (&mut query, NORM_WEIGHTS[0], "q_norm_epsilon"),
        (&mut key, NORM_WEIGHTS[1], "k_norm_epsilon"),
    ] {
        if let Some(weights) = node.optional(position) {
            let epsilon = node.float(name, node.float("qk_norm_epsilon", 1e-6));
            *x = (*x).normalize_from(3, Norm::Rms, epsilon) * weights;
        }
    }
    if node.flag("do_rotary", false) {
        let positions = cache.rotary_positions(node, places)?;
        let angles = angles_at(ANGLES.map(|table| node.input(table)), positions);
        let is_interleaved = node.flag("rotary_interleaved", false);
        [query, key] = [query, key].map(|x| x.rotary_embedding(angles, is_interleaved));
    }
    let [key, value] = [(KV_CACHE[0], key), (KV_CACHE[1], value)]
        .map(|(position, update)| cache.store(node.optional(position), update, places));

    let mut scores = scores(node, query, key.slice(2, 0, total))?;
    let (distances, is_causal) = (scores.distances(start), node.flag("causal", true));
    if is_causal && (cache.starts().is_some() || cache.new != 1) {
        scores.mask(distances.greater_equal(0), f64::NEG_INFINITY);
    }
    if let Some(lengths) = cache.lengths.filter(|_| cache.is_prefill || !is_causal) {
        scores.mask(scores.key_positions().less(lengths), f64::NEG_INFINITY);
    }
    if let window @ 0.. = node.int("local_window_size", -1) {
        scores.mask(distances.less(window), f64::NEG_INFINITY);
    }
    if let Some(bias) = node.optional(BIAS) {
        scores.add_bias(bias.slice(3, 0, total));
    }
    let is_smooth = node.int("smooth_softmax", 0) == 1;
    scores.sink =
        (node.optional(SINK)).or_else(|| is_smooth.then(|| tracer.number(DType::F32, 0.0)));
    let y = scores.attend(value.slice(2, 0, total)).join_heads();
    Ok(vec![y, key, value])
}
