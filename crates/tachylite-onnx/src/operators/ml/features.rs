//! Preparing features and translating labels.

use tachylite_ir::{DType, Reduction, Result, Tensor};

use super::{listed, table};
use crate::import::{Item, Node};
use crate::vocabulary::Value;

pub fn extract(node: Node) -> Value {
    let [x, columns] = node.inputs();
    let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
    x.gather(x.last_axis(), columns.flatten())
}

pub fn vectorize(node: Node) -> Result<Value> {
    let inputs = node.all_inputs();
    let widths = node.required("inputdimensions", Node::ints)?;
    require!(
        widths.len() == inputs.len(),
        "inputdimensions should have one entry for each input, but is {widths:?}"
    );
    let columns = inputs.into_iter().zip(widths).map(|(x, &width)| {
        let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
        x.cast(DType::F32).merge(1..x.rank()).resized(1, width)
    });
    Ok(node.tape.concat(&Vec::from_iter(columns), 1))
}

pub fn binarize(node: Node) -> Value {
    let x = node.input(0);
    x.greater(node.float("threshold", 0.0)).cast(x.dtype())
}

pub fn scale(node: Node) -> Result<Value> {
    Ok((node.input(0).cast(DType::F32) - table(node, &["offset"])?.0) * table(node, &["scale"])?.0)
}

pub fn normalize(node: Node) -> Result<Value> {
    let x = node.input(0).cast(DType::F32);
    let last = [x.axis(-1)?];
    let norm = match node.choice("norm", &["MAX", "L1", "L2"])? {
        "MAX" => x.reduce_keeping(Reduction::Max, &last),
        "L1" => x.abs().reduce_keeping(Reduction::Sum, &last),
        _ => x.square().reduce_keeping(Reduction::Sum, &last).sqrt(),
    };
    Ok(x / norm.replace_if(norm.equal(0), 1))
}

/// Equality, under which NaN equals NaN.
fn same<'a>(left: Value<'a>, right: Value<'a>) -> Value<'a> {
    let right = right.cast(left.dtype());
    left.equal(right) | (left.is_nan() & right.is_nan())
}

pub fn impute(node: Node) -> Result<Value> {
    let x = node.input(0);
    let (fillers, _) = table(node, &["imputed_value_floats", "imputed_value_int64s"])?;
    let name = if x.dtype().is_float() {
        "replaced_value_float"
    } else {
        "replaced_value_int64"
    };
    let missing =
        table(node, &[name]).map_or(node.tape.number(x.dtype(), 0.0), |(missing, _)| missing);
    Ok(x.replace_if(same(x, missing), fillers.cast(x.dtype())))
}

pub fn one_hot(node: Node) -> Result<Value> {
    let x = node.seeing_codes().input(0);
    let (categories, _) = table(node, &["cats_int64s", "cats_strings"])?;
    Ok(x.cast(categories.dtype())
        .unsqueeze(x.rank())
        .equal(categories)
        .cast(DType::F32))
}

fn translate(node: Node, keys: &[&str], values: &[&str]) -> Result<Item> {
    let x = node.seeing_codes().input(0);
    let (keys, _) = table(node, keys)?;
    let (values, dtype) = table(node, values)?;
    let (name, usual) = match dtype {
        DType::String => ("default_string", Tensor::from_strings([], ["_Unused"])?),
        _ if dtype.is_float() => ("default_float", Tensor::scalar(-0.0_f32)),
        _ => ("default_int64", Tensor::scalar(-1_i64)),
    };
    let default = node.literal(listed(node, &["default_tensor", name]).unwrap_or(usual.into()));
    let choices = node.tape.concat(
        &[
            node.seeing_codes()
                .tensor(&default)
                .cast(values.dtype())
                .flatten(),
            values,
        ],
        0,
    );
    let found = (keys.positions(0) + 1).only_if(same(x.unsqueeze(x.rank()), keys), 0);
    Ok(Item::of_type(
        dtype,
        choices.gather(0, found.reduce(Reduction::Max, &[x.rank()])),
    ))
}

pub fn encode_labels(node: Node) -> Result<Item> {
    translate(
        node,
        &["keys_tensor", "keys_strings", "keys_int64s", "keys_floats"],
        &[
            "values_tensor",
            "values_strings",
            "values_int64s",
            "values_floats",
        ],
    )
}

pub fn map_categories(node: Node) -> Result<Item> {
    match node.dtype_of(0) {
        DType::String => translate(node, &["cats_strings"], &["cats_int64s"]),
        _ => translate(node, &["cats_int64s"], &["cats_strings"]),
    }
}
