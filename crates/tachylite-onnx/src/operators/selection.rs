//! Operators that choose elements by their values. Where that decides a size, it is computed with
//! everything else, and the graph breaks at that one number.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Op, Reduction, Result};

use crate::import::Node;

/// The positions at which a vector of truth values holds, and the values that `compute` gives
/// along with it.
fn selected<'a, const COUNT: usize>(
    node: Node<'a>,
    compute: impl FnOnce() -> (Value<'a>, [Value<'a>; COUNT]),
) -> Result<(Value<'a>, [Value<'a>; COUNT])> {
    let (count, values) = node.data_dependent_size(|| {
        let (flags, others) = compute();
        let (count, positions) = flags.nonzero_padded();
        (count, [&others[..], &[positions]].concat())
    })?;
    Ok((
        values[COUNT].slice(0, 0, count),
        std::array::from_fn(|position| values[position]),
    ))
}

pub fn non_zero(node: Node) -> Result<Value> {
    let x = node.input(0);
    let (positions, []) = selected(node, || (!x.flatten().equal(0), []))?;
    Ok(match x.rank() {
        0 => node
            .tracer
            .zeros(DType::I64, &[Dim::ZERO, positions.count()]),
        _ => node.tracer.stack(&positions.unravel(&x.shape()), 0),
    })
}

pub fn compress(node: Node) -> Result<Value> {
    let [x, condition] = node.inputs();
    let (x, axis) = match node.optional_int("axis") {
        Some(axis) => (x, x.axis(axis)?),
        None => (x.flatten(), 0),
    };
    let (positions, []) = selected(node, || (condition.flatten(), []))?;
    Ok(match node.tracer.less(x.dim(axis), condition.count()) {
        true => x.gather(
            axis,
            positions.position_in("selected position", &x.dim(axis)),
        ),
        false => x.gather(axis, positions),
    })
}

pub fn top_k(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let axis = x.axis(node.int("axis", -1))?;
    let count = node
        .optional_int("k")
        .map_or_else(|| node.input(1).to_dim(), |count| Ok(count.into()))?;
    if node.tracer.less(x.dim(axis), &count) || node.tracer.less(&count, 0) {
        let message = format!(
            "cannot choose {} along axis {axis} of {x}",
            node.tracer.at_hints(&count)
        );
        return Err(node.tracer.shape_error(&[&count, &x.dim(axis)], message));
    }
    let positions = x.top_k_indices(axis, &count, node.flag("largest", true));
    Ok(vec![x.take_along_axis(axis, positions), positions])
}

pub fn arg(node: Node, extreme: Reduction) -> Result<Value> {
    let x = node.input(0);
    let axis = x.axis(node.int("axis", 0))?;
    let positions = x.checked_arg_reduce(extreme, axis, node.flag("select_last_index", false))?;
    Ok(if node.flag("keepdims", true) {
        positions
    } else {
        positions.squeeze(axis)
    })
}

pub fn non_max_suppression(node: Node) -> Result<Value> {
    let [boxes, scores] = node.inputs().map(|input| input.cast(DType::F32));
    let [_, classes, count] = scores.sizes()?;
    let setting =
        |position, dtype, default| match node.optional(position).filter(|given| given.count() != 0)
        {
            Some(given) => given.reshape(&[]).cast(dtype),
            None => node.tracer.number(dtype, default),
        };
    node.tracer
        .require_equal(&boxes.dim(0), &scores.dim(0), || {
            format!("the batches of {boxes} and {scores} differ")
        });
    node.tracer.require_equal(&boxes.dim(1), &count, || {
        format!("there are not as many of {boxes} as of {scores}")
    });
    node.tracer.require_equal(&boxes.dim(2), &4.into(), || {
        format!("each of the boxes {boxes} should have 4 numbers")
    });
    let (places, [chosen]) = selected(node, || {
        let mut corners = boxes;
        if node.flag("center_point_box", false) {
            let [center, size] = boxes.chunks(2);
            corners = node
                .tracer
                .concat(&[center - size * 0.5, center + size * 0.5], 2);
        }
        let (limit, overlap) = (setting(2, DType::I64, 0.0), setting(3, DType::F32, 0.0));
        let inputs = [
            corners,
            scores,
            limit,
            overlap,
            setting(4, DType::F32, f64::NEG_INFINITY),
        ];
        let chosen = node.tracer.add(Op::NonMaxSuppression, &inputs).flatten();
        (chosen.greater_equal(0), [chosen])
    })?;
    let rows = places / count;
    Ok(node.tracer.stack(
        &[rows / &classes, rows % &classes, chosen.gather(0, places)],
        1,
    ))
}

pub fn unique(node: Node) -> Result<Vec<Value>> {
    distinct(node, node.flag("sorted", true))
}

/// The `Unique` of `com.microsoft`, which lacks the output of first positions.
pub fn unique_in_order(node: Node) -> Result<Vec<Value>> {
    let mut outputs = distinct(node, false)?;
    outputs.remove(1);
    Ok(outputs)
}

fn distinct(node: Node, is_sorted: bool) -> Result<Vec<Value>> {
    let x = node.input(0);
    let axis = node.optional_int("axis").map(|axis| x.axis(axis));
    let axis = axis.transpose()?;
    let kernel = tachylite_host::unique(axis.is_some(), is_sorted);
    let items = axis.map_or(x, |axis| x.move_axis(axis, 0));
    let mut results = node.call_unranked(kernel, &[items], &[DType::I64; 3])?;
    let distinct = match axis {
        Some(axis) => x.gather(axis, results[0]),
        None => x.flatten().gather(0, results[0]),
    };
    results.insert(0, distinct);
    Ok(results)
}
