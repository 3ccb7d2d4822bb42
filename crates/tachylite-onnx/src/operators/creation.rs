//! Operators that make a tensor out of sizes and attributes.

use tachylite_frontend::{Operand, Value, normalize_axis};
use tachylite_ir::{Constant, DType, Dim, Result, Scalar, Tensor, bail};

use crate::import::{Item, Node};

pub fn constant(node: Node) -> Result<Item> {
    let value = (node.constant("value"))
        .or_else(|| node.constant("sparse_value"))
        .or_else(|| Some(Scalar::from(node.optional_int("value_int")?).into()))
        .or_else(|| Some(Scalar::from(node.optional_float("value_float")? as f32).into()))
        .or_else(|| Some(Tensor::vector(node.ints("value_ints")?).into()))
        .or_else(|| Some(Tensor::vector(node.floats("value_floats")?).into()))
        .or_else(|| {
            Tensor::from_strings([], [node.optional_text("value_string")?])
                .ok()
                .map(Constant::from)
        })
        .or_else(|| {
            let texts = node.texts("value_strings")?;
            Tensor::from_strings([texts.len()], texts)
                .ok()
                .map(Constant::from)
        });
    match value {
        Some(value) => Ok(node.literal(value)),
        None => bail!(InvalidModel, "has no value"),
    }
}

pub fn constant_of_shape(node: Node) -> Result<Item> {
    let shape = node.input(0).to_dims()?;
    let value = node
        .constant("value")
        .unwrap_or_else(|| Scalar::from(0.0_f32).into());
    let dtype = value.dtype();
    let codes = node.seeing_codes().tensor(&node.literal(value));
    Ok(Item::of_type(
        dtype,
        codes.reshape(&[]).broadcast_to(&shape),
    ))
}

pub fn eye_like(node: Node) -> Result<Value> {
    let x = node.input(0);
    x.sizes::<2>()?;
    Ok((x.positions(1) - x.positions(0))
        .equal(node.int("k", 0))
        .cast(node.dtype("dtype", x.dtype())?))
}

pub fn trilu(node: Node) -> Result<Value> {
    let (x, is_upper) = (node.input(0), node.flag("upper", true));
    match node.optional(1) {
        Some(diagonal) => x.triangle(is_upper, diagonal.reshape(&[])),
        None => x.triangle(is_upper, 0),
    }
}

pub fn one_hot(node: Node) -> Result<Value> {
    let [indices, depth, values] = node.inputs();
    let depth = if depth.dtype().is_float() {
        depth.to_int()?.into()
    } else {
        depth.to_dim()?
    };
    let axis = normalize_axis(node.int("axis", -1), indices.rank() + 1)?;
    let indices = if node.opset < 11 {
        indices.cast(DType::I64)
    } else {
        indices.wrap_negative(&depth)
    };
    let [off, on] = values.flatten().chunks(0).map(|value| value.reshape(&[]));
    Ok(on.only_if(indices.one_hot(axis, &depth), off))
}

/// The length of a range, which is negative if its step leads away from its limit.
fn range_length<'a>(start: Value<'a>, limit: Value<'a>, delta: Value<'a>) -> Result<Dim> {
    if !start.dtype().is_float() {
        let (start_size, limit, delta) = (start.to_dim()?, limit.to_dim()?, delta.to_int()?);
        require!(delta != 0, "the step is 0");
        return Ok(start.tracer.steps_between(&start_size, &limit, delta));
    }
    // Positions are often counted in floats, up to a size. One plan should serve every size.
    if let Some(length) = ((limit - start) / delta).ceil().truncated_sizes(DType::I64) {
        return length.to_dim();
    }
    let [start, limit, delta] = [start, limit, delta].map(Value::to_scalar);
    let (span, delta) = (limit?.to_f64() - start?.to_f64(), delta?.to_f64());
    require!(delta != 0.0, "the step is 0");
    require!(
        (span / delta).is_finite(),
        "cannot cover {span} in steps of {delta}"
    );
    Ok(Dim::from((span / delta).ceil() as i64))
}

pub fn range(node: Node) -> Result<Value> {
    let [start, limit] = node.inputs();
    // Only onnxruntime's own version of the operator may leave the step out.
    let delta = node.optional(2).unwrap_or_else(|| 1.like(start));
    let (dtype, length) = (start.dtype(), range_length(start, limit, delta)?);
    let [start, delta] = [start, delta].map(|input| input.reshape(&[]));
    require!(
        limit.dtype() == dtype && dtype != DType::Bool,
        "cannot count from {start} to {limit}"
    );
    let length = if node.tracer.less(&length, 0) {
        Dim::ZERO
    } else {
        length
    };
    let counter = node.tracer.iota(dtype.accumulator(), length);
    Ok((counter * delta.upcast() + start.upcast()).cast(dtype))
}
