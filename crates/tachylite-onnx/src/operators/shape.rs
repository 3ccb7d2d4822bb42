//! Operators that read a shape, or change one without computing anything.

use tachylite_frontend::{Value, normalize_axis};
use tachylite_ir::{DType, Dim, Result, error};

use crate::import::Node;

pub fn shape(node: Node) -> Value {
    let x = node.seeing_codes().input(0);
    let rank = x.rank() as i64;
    let bound = |name, default| match node.int(name, default) {
        position @ ..0 => (position + rank).max(0) as usize,
        position => position as usize,
    };
    let sizes = x.dims(bound("start", 0)..bound("end", rank));
    node.tracer.vector(DType::I64, &sizes)
}

pub fn size(node: Node) -> Value {
    node.tracer
        .size(DType::I64, &node.seeing_codes().input(0).count())
}

pub fn reshape(node: Node) -> Result<Value> {
    let (x, tracer) = (node.input(0), node.tracer);
    let shape = node.dims_from("shape", 1)?;
    let shape = shape.ok_or_else(|| error!(InvalidModel, "the shape is missing"))?;
    let keeps_zeros = node.flag("allowzero", false);
    let mut shape = Vec::from_iter(
        shape
            .into_iter()
            .enumerate()
            .map(|(axis, size)| match size {
                _ if tracer.less(0, &size) => Some(size),
                _ if tracer.equal(&size, -1) => None,
                _ if !keeps_zeros && tracer.equal(&size, 0) => Some(x.dim(axis)),
                _ => Some(size),
            }),
    );
    // Where an axis is empty, as in a batch of no detections, the others still say the size.
    let known = Vec::from_iter(shape.iter().flatten().map(|size| tracer.resolve(size)));
    if known.len() + 1 == shape.len() && known.contains(&Dim::ZERO) {
        let filled = |sizes: Vec<Dim>| sizes.into_iter().filter(|size| *size != 0).product::<Dim>();
        let rest = filled(x.shape()).div_floor(filled(known));
        for size in &mut shape {
            size.get_or_insert_with(|| rest.clone());
        }
    }
    x.reshape_inferring(&shape)
}

pub fn flatten(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axis = match node.int("axis", 1) {
        axis if axis == x.rank() as i64 => x.rank(),
        axis => x.axis(axis)?,
    };
    Ok(x.reshape(&[
        x.dims(..axis).iter().product(),
        x.dims(axis..).iter().product(),
    ]))
}

pub fn squeeze(node: Node) -> Result<Value> {
    let x = node.input(0);
    let is_one = |axis: &usize| node.tracer.equal(x.dim(*axis), 1);
    let axes = match node.ints_from("axes", 1)? {
        Some(axes) if !axes.is_empty() => x.axis_set(&axes)?,
        _ => (0..x.rank()).filter(is_one).collect(),
    };
    require!(
        axes.iter().all(is_one),
        "the axes {axes:?} of {x} are not all of size 1"
    );
    let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
    Ok(x.reshape(&kept.map(|axis| x.dim(axis)).collect::<Vec<_>>()))
}

pub fn unsqueeze(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axes = node.ints_from("axes", 1)?;
    let axes = axes.ok_or_else(|| error!(InvalidModel, "the axes are missing"))?;
    let mut shape = vec![None; x.rank() + axes.len()];
    for axis in axes {
        let position = normalize_axis(axis, shape.len())?;
        require!(
            shape[position].replace(Dim::ONE).is_none(),
            "the axis {axis} is repeated"
        );
    }
    let mut sizes = x.shape().into_iter();
    let shape = shape
        .into_iter()
        .filter_map(|size| size.or_else(|| sizes.next()));
    Ok(x.reshape(&shape.collect::<Vec<_>>()))
}

pub fn transpose(node: Node) -> Result<Value> {
    let x = node.input(0);
    Ok(x.transpose(&match node.ints("perm") {
        Some(permutation) => x.axes(permutation)?,
        None => (0..x.rank()).rev().collect(),
    }))
}

pub fn expand(node: Node) -> Result<Value> {
    let (x, shape) = (node.input(0), node.input(1).to_dims()?);
    Ok(x.broadcast_to(&node.tracer.broadcast_shapes(&x.shape(), &shape)))
}

pub fn tile(node: Node) -> Result<Value> {
    node.input(0).tile(&node.input(1).to_dims()?)
}

pub fn concat(node: Node) -> Result<Value> {
    let axis = node.required("axis", Node::optional_int)?;
    concatenated(node.all_inputs(), axis)
}

/// As in onnxruntime, an empty tensor of any shape stands for nothing beside one that is not empty. As in
/// PyTorch, an empty vector does so beside any tensor.
pub fn concatenated(mut parts: Vec<Value>, axis: i64) -> Result<Value> {
    let is_empty = |part: &Value| part.shape().contains(&Dim::ZERO);
    if !parts.iter().all(is_empty) {
        parts.retain(|part| !is_empty(part));
    } else if parts.iter().any(|part| part.rank() > 1) {
        parts.retain(|part| part.shape() != [Dim::ZERO]);
    }
    Ok(parts[0].tracer.concat(&parts, parts[0].axis(axis)?))
}

pub fn split(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let axis = x.axis(node.int("axis", 0))?;
    let count = node.output_count();
    let stated = node.int("num_outputs", count as i64);
    require!(
        stated == count as i64,
        "num_outputs is {stated}, but there are {count} outputs"
    );
    let lengths = node
        .dims_from("split", 1)?
        .filter(|lengths| !lengths.is_empty());
    let lengths = lengths.unwrap_or_else(|| {
        let size = x.dim(axis);
        let chunk = size.div_ceil(count);
        let end = |piece: usize| match node.tracer.less(&size, &chunk * piece) || piece == count {
            true => size.clone(),
            false => &chunk * piece,
        };
        (0..count)
            .map(|piece| end(piece + 1) - end(piece))
            .collect()
    });
    Ok(x.split(axis, &lengths))
}

pub fn slice(node: Node) -> Result<Value> {
    let mut x = node.input(0);
    let starts = node.dims_from("starts", 1)?.unwrap_or_default();
    let ends = node.dims_from("ends", 2)?.unwrap_or_default();
    let axes = node.ints_from("axes", 3)?;
    let axes = x.axes(&axes.unwrap_or_else(|| Vec::from_iter(0..starts.len() as i64)))?;
    let steps = node
        .ints_from("steps", 4)?
        .unwrap_or_else(|| vec![1; starts.len()]);
    require!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "the starts, ends, axes and steps differ in number"
    );
    for (((axis, start), end), step) in axes.into_iter().zip(&starts).zip(&ends).zip(steps) {
        x = x.slice_clamped(axis, start, end, step)?;
    }
    Ok(x)
}
