//! Operators that read a shape, or change one without computing anything.

use tachylite_frontend::{Tracer, Value, normalize_axis};
use tachylite_ir::{DType, Dim, Result, error};

use crate::import::Node;

/// No axis is this long, so a bound beyond it needs no guard. Exporters write `i64::MAX` for "to
/// the end".
const BEYOND_ANY_AXIS: u64 = 1 << 48;

/// A quotient of dims may multiply a size by its divisor, which a longer step could make overflow.
const LONGEST_SYMBOLIC_STEP: u64 = 1 << 14;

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
    let mut shape = shape.ok_or_else(|| error!(InvalidModel, "the shape is missing"))?;
    let mut inferred = Vec::new();
    for (axis, size) in shape.iter_mut().enumerate() {
        if tracer.less(0, &*size) {
            continue;
        }
        if tracer.equal(&*size, -1) {
            inferred.push(axis);
            *size = Dim::ONE;
        } else if !node.flag("allowzero", false) && tracer.equal(&*size, 0) {
            *size = x.dim(axis);
        }
    }
    require!(inferred.len() <= 1, "more than one size is -1");
    if let Some(&axis) = inferred.first() {
        // Where an axis is empty, as in a batch of no detections, the others still say the size.
        let filled = |sizes: &[Dim]| {
            sizes
                .iter()
                .map(|size| tracer.resolve(size))
                .filter(|size| *size != 0)
                .product::<Dim>()
        };
        shape[axis] = match tracer.resolve(&shape.iter().product()) {
            others if others == 0 => filled(&x.shape()).div_floor(filled(&shape)),
            others => x.count().div_floor(others),
        };
    }
    Ok(x.reshape(&shape))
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
    let (mut x, repeats) = (node.input(0), node.input(1).to_dims()?);
    require!(
        repeats.len() == x.rank(),
        "{} repeats do not fit {x}",
        repeats.len()
    );
    for (axis, count) in repeats
        .into_iter()
        .enumerate()
        .filter(|(_, count)| *count != 1)
    {
        let shape = [x.dims(..axis), vec![count], x.dims(axis..)].concat();
        x = x.unsqueeze(axis).broadcast_to(&shape).merge(axis..axis + 2);
    }
    Ok(x)
}

pub fn concat(node: Node) -> Result<Value> {
    let axis = node.required("axis", Node::optional_int)?;
    let mut parts = node.all_inputs();
    // As in onnxruntime, an empty tensor of any shape stands for nothing beside one that is not
    // empty. As in PyTorch, an empty vector does so beside any tensor.
    let is_empty = |part: &Value| part.shape().contains(&Dim::ZERO);
    if !parts.iter().all(is_empty) {
        parts.retain(|part| !is_empty(part));
    } else if parts.iter().any(|part| part.rank() > 1) {
        parts.retain(|part| part.shape() != [Dim::ZERO]);
    }
    Ok(node.tracer.concat(&parts, parts[0].axis(axis)?))
}

/// Consecutive pieces of an axis, which must add up to all of it.
pub fn pieces<'a>(x: Value<'a>, axis: usize, lengths: &[Dim]) -> Vec<Value<'a>> {
    x.tracer
        .require_equal(&lengths.iter().sum(), &x.dim(axis), || {
            format!(
                "the lengths {} do not add up to axis {axis} of {x}",
                x.tracer.shape_at_hints(lengths)
            )
        });
    let mut start = Dim::ZERO;
    let piece = |length: &Dim| {
        let end = &start + length;
        x.slice(axis, std::mem::replace(&mut start, end), length)
    };
    lengths.iter().map(piece).collect()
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
    Ok(pieces(x, axis, &lengths))
}

/// A bound of a slice as a position from `lowest` to `highest`.
fn clamp_bound<'a>(
    tracer: &'a Tracer<'a>,
    bound: &Dim,
    size: &Dim,
    lowest: Dim,
    highest: Dim,
) -> Dim {
    if let Some(far) = (bound.as_constant()).filter(|bound| bound.unsigned_abs() >= BEYOND_ANY_AXIS)
    {
        return if far < 0 { lowest } else { highest };
    }
    let position = if tracer.less(bound, 0) {
        bound + size
    } else {
        bound.clone()
    };
    if tracer.less(&highest, &position) {
        highest
    } else if tracer.less(&position, &lowest) {
        lowest
    } else {
        position
    }
}

/// How many steps from `start` stay short of `end`; not positive if they lead away from it.
pub fn steps_between<'a>(tracer: &'a Tracer<'a>, start: &Dim, end: &Dim, step: i64) -> Dim {
    let distance = match step.unsigned_abs() < LONGEST_SYMBOLIC_STEP {
        true => start - end,
        false => tracer.pin(&(start - end)).into(),
    };
    -distance.div_floor(step)
}

pub fn slice(node: Node) -> Result<Value> {
    let (mut x, tracer) = (node.input(0), node.tracer);
    let starts = node.dims_from("starts", 1)?.unwrap_or_default();
    let ends = node.dims_from("ends", 2)?.unwrap_or_default();
    let axes = node.ints_from("axes", 3)?;
    let axes = x.axes(&axes.unwrap_or_else(|| (0..starts.len() as i64).collect()))?;
    let steps = node
        .ints_from("steps", 4)?
        .unwrap_or_else(|| vec![1; starts.len()]);
    require!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "the starts, ends, axes and steps differ in number"
    );
    for (((axis, start), end), step) in axes.into_iter().zip(&starts).zip(&ends).zip(steps) {
        require!(step != 0, "the step is 0");
        let size = x.dim(axis);
        let highest = if step > 0 { size.clone() } else { &size - 1 };
        let start = clamp_bound(tracer, start, &size, Dim::ZERO, highest.clone());
        let end = clamp_bound(tracer, end, &size, Dim::from(step.signum().min(0)), highest);
        let length = steps_between(tracer, &start, &end, step);
        x = match tracer.less(0, &length) && tracer.less(0, &size) {
            true if length == 1 => x.slice(axis, start, 1),
            true => x.strided(axis, start, length, step),
            false => x.slice(axis, 0, 0),
        };
    }
    Ok(x)
}
