//! Attention and rotary embeddings. The `past` inputs and `present` outputs are the KV cache.

use tachylite_frontend::{Scores, Value};
use tachylite_ir::{DType, Dim, Result, bail, ensure};

use super::control::without_graph_break;
use crate::import::Node;

/// The scores with the node's scale, of which 0 stands for the default, and its soft cap.
pub fn scores<'a>(node: Node<'a>, query: Value<'a>, key: Value<'a>) -> Result<Scores<'a>> {
    let scale = node.optional_float("scale").filter(|&scale| scale != 0.0);
    let mut scores = Scores::new(query, key, scale)?;
    scores.softcap = node.float("softcap", 0.0);
    Ok(scores)
}

pub fn attention(node: Node) -> Result<Vec<Value>> {
    let [mut query, mut key, mut value] = node.inputs();
    let is_packed = query.rank() == 3;
    if is_packed {
        let shared = node.positive("kv_num_heads", None)?;
        query = query.split_heads(node.positive("q_num_heads", None)?);
        (key, value) = (key.split_heads(shared), value.split_heads(shared));
    }
    let past = node.optional(4);
    let (key, value) = (
        key.appended_to_kv_cache(past),
        value.appended_to_kv_cache(node.optional(5)),
    );
    let lengths = node.optional(6).map(|lengths| {
        lengths
            .lengths("entry of nonpad_kv_seqlen", &query.dim(0), &key.dim(2))
            .along(0, 4)
    });
    let mut scores = scores(node, query, key)?;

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
            false => scores.add_bias(filled(f64::NEG_INFINITY)),
        }
    }
    let distances = match (past, lengths) {
        (None, Some(lengths)) => scores.distances(lengths - query.dim(2)),
        _ => scores.distances(past.map_or(Dim::ZERO, |past| past.dim(2))),
    };
    let window = |name| Some(node.int(name, -1)).filter(|&size| size >= 0);
    let ahead = if node.flag("is_causal", false) {
        Some(0)
    } else {
        window("right_window_size")
    };
    let limits = [
        ahead.map(|size| distances.greater_equal(-size)),
        window("left_window_size").map(|size| distances.less_equal(size)),
        lengths.map(|lengths| scores.key_positions().less(lengths)),
    ];
    if let Some(is_seen) = limits.into_iter().flatten().reduce(|all, next| all & next) {
        scores.mask(is_seen, f64::NEG_INFINITY);
    }

    let y = scores.attend(value);
    let mut outputs = vec![if is_packed { y.join_heads() } else { y }, key, value];
    if node.wants(3) {
        let mode = node.int("qk_matmul_output_mode", 0);
        require!((0..4).contains(&mode), "qk_matmul_output_mode is {mode}");
        outputs.push(scores.intermediates()[mode as usize].cast(query.dtype()));
    }
    Ok(outputs)
}

pub fn flex_attention(node: Node) -> Result<Value> {
    let [query, key, value] = node.inputs();
    let scores = scores(node, query, key)?;
    let modified = |name, x: Value<'_>| match node.optional_graph(name) {
        None => Ok(node.tracer.value(x.id)),
        Some(graph) => match &node
            .run(graph, vec![x.into()])
            .map_err(|error| without_graph_break(node, error))?[..]
        {
            [result] => Ok(node.tensor(result)),
            _ => bail!(InvalidModel, "{name} should have one output"),
        },
    };
    let precision = node.dtype("softmax_precision", query.dtype().accumulator())?;
    let weights = modified("score_mod", scores.intermediates()[0].cast(precision))?.softmax();
    Ok(scores.weigh(modified("prob_mod", weights)?, value))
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

/// Applies a rotary embedding to heads that may be packed.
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
        3 => (x
            .split_heads(heads()?)
            .rotary_embedding(angles, is_interleaved))
        .join_heads(),
        _ => x.rotary_embedding(angles, is_interleaved),
    })
}

pub fn rotary_embedding(node: Node) -> Result<Value> {
    let tables = [node.input(1), node.input(2)];
    let angles = node.optional(3).map_or(tables, |positions| {
        angles_at(tables, positions.position_in("position", &tables[0].dim(0)))
    });
    rotate_heads(node, || node.positive("num_heads", None), angles)
}
