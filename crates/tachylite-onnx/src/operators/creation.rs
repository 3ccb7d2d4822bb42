//! Operators that make a tensor out of sizes and attributes.

use tachylite_ir::{Constant, DType, Dim, Result, Scalar, Tensor, bail};

use crate::import::Node;
use crate::vocabulary::Value;

pub fn constant(node: Node) -> Result<Value> {
    let value = (node.constant("value"))
        .or_else(|| node.constant("sparse_value"))
        .or_else(|| Some(Scalar::from(node.optional_int("value_int")?).into()))
        .or_else(|| Some(Scalar::from(node.optional_float("value_float")? as f32).into()))
        .or_else(|| Some(Tensor::vector(node.ints("value_ints")?).into()))
        .or_else(|| Some(Tensor::vector(node.floats("value_floats")?).into()));
    let is_text = |name| node.attribute(name).is_some();
    match value {
        Some(value) => Ok(node.tape.constant(value)),
        None if is_text("value_string") || is_text("value_strings") => {
            bail!(Unsupported, "the element type string is not supported")
        }
        None => bail!(InvalidModel, "has no value"),
    }
}

pub fn constant_of_shape(node: Node) -> Result<Value> {
    let shape = node.input(0).to_dims()?;
    let zero = || Constant::from(Scalar::from(0.0_f32));
    let value = node
        .tape
        .constant(node.constant("value").unwrap_or_else(zero));
    Ok(value.reshape(&[]).broadcast_to(&shape))
}

pub fn range(node: Node) -> Result<Value> {
    let [start, limit, delta] = node.inputs().map(|input| input.reshape(&[]));
    let dtype = start.dtype();
    let length = if dtype.is_float() {
        let [start, limit, delta] = node.inputs().map(Value::to_scalar);
        let (span, delta) = (limit?.to_f64() - start?.to_f64(), delta?.to_f64());
        require!(delta != 0.0, "the step is 0");
        Dim::from((span / delta).ceil() as i64)
    } else {
        let delta = node.input(2).to_int()?;
        require!(delta != 0, "the step is 0");
        -(node.input(0).to_dim()? - node.input(1).to_dim()?).div_floor(delta)
    };
    require!(
        limit.dtype() == dtype && dtype != DType::Bool,
        "cannot count from {start} to {limit}"
    );
    let length = if node.tape.less(&length, 0) {
        Dim::ZERO
    } else {
        length
    };
    let counter = node.tape.iota(dtype.accumulator(), length);
    Ok((counter * delta.widened() + start.widened()).cast(dtype))
}
