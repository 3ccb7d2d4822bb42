//! `GroupQueryAttention`, whose KV cache may have room to spare and hold sequences of several lengths.
//!
//! A sliding cache has a fixed capacity, and evicts its oldest positions. It is treated as an ordinary
//! cache that starts at the first position that it still holds.
//!
//! A caller may keep the past and the present in one buffer. The present is then given without its spare
//! rows, so a token costs nothing for the room that it does not use.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Norm, Result, ensure};

use super::attention::{refuse_flags, refuse_inputs};
use crate::import::Node;
use crate::model::{NodeDefinition, Slot};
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

/// The position of the output that each of the `KV_CACHE` becomes.
const PRESENT: [usize; 2] = [1, 2];

/// The past and the present of each buffer that a node could update in place.
pub fn shared_buffers(node: &NodeDefinition) -> impl Iterator<Item = (Slot, Slot)> {
    let is_attention = &*node.origin.operator == "GroupQueryAttention" && node.custom.is_none();
    let slots = |(past, present): (usize, usize)| {
        Option::zip(*node.inputs.get(past)?, *node.outputs.get(present)?)
    };
    (KV_CACHE
        .into_iter()
        .zip(PRESENT)
        .filter(move |_| is_attention))
    .filter_map(slots)
}

/// Where the new positions of each sequence lie in the KV cache.
#[derive(Clone)]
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
    /// The update, and what it evicts if the cache slides.
    fn new(node: Node<'a>, query: Value<'a>) -> Result<(Self, Option<Eviction<'a>>)> {
        let (tracer, [batch, _, new, _]) = (node.tracer, query.sizes()?);
        let total = node.input(TOTAL_LENGTH);
        let total = (total.as_uniform_dim()?).map_or_else(|| total.to_dim(), Ok)?;
        let cached = node
            .optional(KV_CACHE[0])
            .map_or(Dim::ZERO, |past| past.dim(2));
        let window = sliding_window(node, &cached, &(&total - &new))?;
        let most = window.map_or(&cached + &new, |_| total.maximum(&new));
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
        let update = Self {
            new,
            cached,
            total,
            is_prefill,
            lengths,
        };
        let eviction = window.map(|window| update.eviction(node, window));
        Ok((update, eviction))
    }

    /// onnxruntime evicts at once all that a full cache holds beyond the next position's window.
    fn eviction(&self, node: Node<'a>, window: usize) -> Eviction<'a> {
        let stride = &self.cached + 1 - window;
        let evicted = |length: Value<'a>| (length - window as i64).max(0) / &stride * &stride;
        let total = node.tracer.size(DType::I64, &self.total).along(0, 4);
        let lengths = self.lengths.unwrap_or(total);
        let before = evicted(lengths - &self.new);
        Eviction {
            before,
            count: evicted(lengths) - before,
            lengths: lengths - before,
        }
    }

    /// The same update in the rows of a sliding cache, with room for the new positions after those.
    fn within(&self, eviction: Option<Eviction<'a>>) -> Self {
        match eviction.filter(|_| !self.is_prefill) {
            None => self.clone(),
            Some(eviction) => Self {
                total: &self.cached + &self.new,
                lengths: Some(eviction.lengths),
                ..self.clone()
            },
        }
    }

    /// The same update of only those rows of the cache that it reads or writes.
    fn without_spare_rows(&self) -> Self {
        let cached = match self.starts() {
            None => &self.total - &self.new,
            Some(_) => self.total.clone(),
        };
        Self {
            cached,
            ..self.clone()
        }
    }

    /// The first new position of each sequence, and all of them as `[batch, 1, positions]`.
    fn places(&self, query: Value<'a>) -> (Value<'a>, Value<'a>) {
        let last = || query.tracer.size(DType::I64, &(&self.total - &self.new));
        let start = self.starts().unwrap_or_else(last);
        (start, (query.positions(2) + start).squeeze(3))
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

/// What a sliding cache drops. Each is `[batch, 1, 1, 1]`, or the same for the whole batch.
#[derive(Clone, Copy)]
struct Eviction<'a> {
    /// The positions that earlier runs evicted.
    before: Value<'a>,
    /// The positions that this run evicts.
    count: Value<'a>,
    /// The length of each sequence, without the positions that earlier runs evicted.
    lengths: Value<'a>,
}

/// The window, if the cache is one that evicts. onnxruntime refuses a cache that is shorter than the
/// window. Here that grows, so that a sequence can start from an empty one.
fn sliding_window(node: Node, cached: &Dim, earlier: &Dim) -> Result<Option<usize>> {
    if !node.flag("sliding_window_cache", false) {
        return Ok(None);
    }
    let window = node.positive("local_window_size", None)?;
    let grows = (node.has_growing_caches() && node.tracer.equal(cached, earlier))
        || node.tracer.less(cached, window);
    Ok((!grows).then_some(window))
}

/// For each sequence, `length` positions of an axis from its own start. The last is repeated if need be.
fn slice_each<'a>(x: Value<'a>, axis: usize, starts: Value<'a>, length: &Dim) -> Value<'a> {
    let places = (x.tracer.iota(DType::I64, length).along(axis, 4) + starts).min(x.dim(axis) - 1);
    let coordinates = (0..axis).map(|outer| x.positions(outer)).chain([places]);
    let leading = |coordinate: Value<'a>| coordinate.merge(axis..4);
    x.gather_points(&Vec::from_iter(coordinates.map(leading)))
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
    refuse_flags(node, &["kv_cache_bit_width", "qk_output"])?;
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
    let (whole, eviction) = CacheUpdate::new(node, query)?;
    let cache = whole.within(eviction);
    let (total, (start, places)) = (&cache.total, cache.places(query));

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
        let positions = whole.rotary_positions(node, whole.places(query).1)?;
        let angles = angles_at(ANGLES.map(|table| node.input(table)), positions);
        let is_interleaved = node.flag("rotary_interleaved", false);
        [query, key] = [query, key].map(|x| x.rotary_embedding(angles, is_interleaved));
    }
    let [key, value] = [(0, key), (1, value)].map(|(part, update)| {
        let is_in_place = node.is_in_place(PRESENT[part]) && eviction.is_none();
        match node.optional(KV_CACHE[part]) {
            Some(past) if is_in_place && !tracer.less(&cache.cached, total) => {
                let used = cache.without_spare_rows();
                used.store(Some(past.slice(2, 0, &used.cached)), update, places)
            }
            past => cache.store(past, update, places),
        }
    });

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
        let seen = bias.slice(3, 0, &whole.total);
        scores.add_bias(eviction.map_or(seen, |gone| slice_each(seen, 3, gone.before, total)));
    }
    let is_smooth = node.int("smooth_softmax", 0) == 1;
    scores.sink =
        (node.optional(SINK)).or_else(|| is_smooth.then(|| tracer.number(DType::F32, 0.0)));
    let y = scores.attend(value.slice(2, 0, total)).join_heads();
    let [key, value] = [key, value]
        .map(|x| eviction.map_or(x, |gone| slice_each(x, 2, gone.count, &cache.cached)));
    Ok(vec![y, key, value])
}
