//! Rotary position embeddings (RoPE), with one position for each token or with three (M-RoPE).

use tachylite_frontend::Value;
use tachylite_ir::{DType, Result, bail};

use crate::import::Node;
use crate::operators::attention::{angles_at, rotate_heads};

pub fn embedding(node: Node) -> Result<Value> {
    let [x, given, cosine, sine] = node.inputs();
    let steps = node
        .tracer
        .iota(DType::I64, x.dim(x.axis(-2)?))
        .unsqueeze(0);
    let positions = if given.rank() < 2 {
        given.reshape(&[]) + steps
    } else {
        given
    };
    let heads = || match node.int("num_heads", 0) {
        0 => Ok(node.tracer.pin(&x.dim(2).div_floor(cosine.dim(1) * 2)) as usize),
        _ => node.positive("num_heads", None),
    };
    let positions = positions.position_in("position", &cosine.dim(0));
    rotate_heads(node, heads, angles_at([cosine, sine], positions))
}

/// Each pair of features turns by one of a token's positions: its time, its row or its column.
pub fn multimodal_embedding(node: Node) -> Result<Value> {
    let ([x, positions, cosine, sine], tracer) = (node.inputs(), node.tracer);
    let sections = node.required("mrope_section", Node::ints)?;
    let &[
        time @ 0..=0xffff_ffff,
        rows @ 0..=0xffff_ffff,
        columns @ 0..=0xffff_ffff,
    ] = sections
    else {
        bail!(InvalidModel, "mrope_section is {sections:?}, not 3 sizes");
    };
    let pairs = match node.int("rotary_embedding_dim", 0) {
        0 => cosine.dim(1),
        width => (width / 2).into(),
    };
    tracer.require_equal(&pairs, &(time + rows + columns).into(), || {
        let pairs = tracer.at_hints(&pairs);
        format!("mrope_section is {sections:?}, which does not add up to {pairs} pairs")
    });
    let shape = [3.into(), x.dim(0), x.dim(x.axis(-2)?)];
    positions.require_shape("position_ids", &shape);

    let pair = tracer.iota(DType::I32, cosine.dim(1));
    let every_third = |first: i64, count: i64| (pair % 3).equal(first) & (pair / 3).less(count);
    let (is_row, is_column) = match node.int("mrope_layout", 0) {
        0 => (pair.greater_equal(time), pair.greater_equal(time + rows)),
        1 => (every_third(1, rows), every_third(2, columns)),
        layout => bail!(InvalidModel, "mrope_layout is {layout}, not 0 or 1"),
    };
    let positions = positions.position_in("position", &cosine.dim(0));
    let angles = angles_at([cosine, sine], positions).map(|all| {
        let [time, row, column] = [0, 1, 2].map(|stream| all.at(0, stream).upcast());
        column.only_if(is_column, row.only_if(is_row, time)) * node.float("scale", 1.0)
    });
    rotate_heads(node, || node.positive("num_heads", None), angles)
}
