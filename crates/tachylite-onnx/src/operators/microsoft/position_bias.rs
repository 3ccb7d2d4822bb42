//! T5's learned bias of attention scores, by buckets of distance, and the gate that Turing puts on it.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Result, Tensor, ensure};

use super::packed::padded;
use crate::import::Node;

/// Bounds the table of each distance's bucket.
const MAX_DISTANCE: usize = 1 << 20;

pub fn relative_position_bias(node: Node) -> Result<Value> {
    let (tracer, [table, queries, keys]) = (node.tracer, node.inputs());
    let [buckets, heads] = table.sizes()?;
    let is_bidirectional = node.flag("is_bidirectional", false);
    let one_way = tracer.pin(&buckets) as usize / if is_bidirectional { 2 } else { 1 };
    let (exact, farthest) = (one_way / 2, node.positive("max_distance", None)?);
    require!(
        (1..farthest).contains(&exact),
        "the table {table} does not suit a max_distance of {farthest}"
    );
    ensure!(
        farthest <= MAX_DISTANCE,
        Unsupported,
        "max_distance is limited to {MAX_DISTANCE}"
    );
    // Worked out here, since the error of a GPU's logarithm would move the edges of the buckets.
    let log_ratio = |distance: usize| (distance as f32 / exact as f32).ln();
    let bucket = |distance: usize| {
        let share = log_ratio(distance) / log_ratio(farthest);
        let far = exact + (share * (one_way - exact) as f32) as usize;
        if distance < exact {
            distance
        } else {
            far.min(one_way - 1)
        }
    };
    let by_distance = tracer.constant(Tensor::vector(Vec::from_iter(
        (0..=farthest).map(|distance| bucket(distance) as i32),
    )));

    let length = queries.to_dim()?;
    tracer.require_equal(&length, &keys.to_dim()?, || {
        "query_length and key_length differ".into()
    });
    let positions = tracer.iota(DType::I32, length);
    let behind = positions.unsqueeze(1) - positions;
    let bucket_at = |distances| by_distance.gather(0, Value::clamp(distances, 0, farthest as i64));
    let chosen = match is_bidirectional {
        true => bucket_at(behind.abs()) + behind.less(0).cast(DType::I32) * one_way as i64,
        false => bucket_at(behind),
    };
    // The elements are in column-major order.
    Ok(table
        .reshape(&[heads, buckets])
        .gather(1, chosen)
        .unsqueeze(0))
}

pub fn gated(node: Node) -> Result<Value> {
    let [query, query_bias, by_position, weights, bias, factor] = node.inputs();
    let query = (node.optional(6)).map_or(query, |offsets| padded(query, offsets)) + query_bias;
    let logits = query
        .split_heads(node.positive("num_heads", None)?)
        .matmul(weights)
        + bias;
    let [update, reset] = logits.in_groups(3, 2).sum(4).sigmoid().chunks(3);
    Ok((update * (reset * factor - 1.0) + 2.0) * by_position)
}
