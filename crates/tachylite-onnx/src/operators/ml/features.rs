//! Preparing features and translating labels.

use std::collections::HashSet;

use tachylite_frontend::Value;
use tachylite_ir::{Allowed, Check, DType, Reduction, Result, Tensor, bail};

use super::{expect_features, listed, table};
use crate::import::{Item, Node};

pub fn extract(node: Node) -> Value {
    let [x, columns] = node.inputs();
    let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
    let last = x.last_axis();
    x.gather(last, columns.flatten().position_in("index", &x.dim(last)))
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
    Ok(node.tracer.concat(&Vec::from_iter(columns), 1))
}

pub fn binarize(node: Node) -> Value {
    let x = node.input(0);
    x.greater(node.float("threshold", 0.0)).cast(x.dtype())
}

/// A table that has one number for all the features of the input, or one for each.
fn per_feature<'a>(node: Node<'a>, names: &[&str]) -> Result<Value<'a>> {
    let (numbers, _) = table(node, names)?;
    if numbers.count() != 1 {
        expect_features(node.input(0), &numbers.count())?;
    }
    Ok(numbers)
}

pub fn scale(node: Node) -> Result<Value> {
    let x = node.input(0).cast(DType::F32);
    Ok((x - per_feature(node, &["offset"])?) * per_feature(node, &["scale"])?)
}

pub fn normalize(node: Node) -> Result<Value> {
    let x = node.input(0).cast(DType::F32);
    let last = [x.axis(-1)?];
    let norm = match node.choice("norm", &["MAX", "L1", "L2"])? {
        "MAX" => x.reduce_keepdims(Reduction::Max, &last),
        "L1" => x.abs().reduce_keepdims(Reduction::Sum, &last),
        _ => x.square().reduce_keepdims(Reduction::Sum, &last).sqrt(),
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
    let fillers = per_feature(node, &["imputed_value_floats", "imputed_value_int64s"])?;
    let name = if x.dtype().is_float() {
        "replaced_value_float"
    } else {
        "replaced_value_int64"
    };
    let missing =
        table(node, &[name]).map_or(node.tracer.number(x.dtype(), 0.0), |(missing, _)| missing);
    Ok(x.replace_if(same(x, missing), fillers.cast(x.dtype())))
}

pub fn one_hot(node: Node) -> Result<Value> {
    let (categories, dtype) = table(node, &["cats_int64s", "cats_strings"])?;
    require!(
        (dtype == DType::String) == (node.dtype_of(0) == DType::String),
        "the categories are of {dtype}, but the input is of {}",
        node.dtype_of(0)
    );
    let given = node.seeing_codes().input(0);
    let mut x = given.cast(categories.dtype());
    if given.dtype().is_float() {
        // A cast would make the category 0 of a missing value.
        x = x.only_if(given.equal(given), i64::MIN);
    }
    let is_hot = x.unsqueeze(x.rank()).equal(categories);
    if node.flag("zeros", true) {
        return Ok(is_hot.cast(DType::F32));
    }
    let complaint = format!("is not among the {} that are known", categories.count());
    let Some(&first) = node.ints("cats_int64s").and_then(<[_]>::first) else {
        let known: HashSet<_> = node
            .required("cats_strings", Node::texts)?
            .iter()
            .map(String::as_str)
            .collect();
        let given = node.contents_of(0)?;
        return match given
            .to_strings()?
            .into_iter()
            .find(|text| !known.contains(text))
        {
            Some(unknown) => bail!(InvalidInput, "the category {unknown:?} {complaint}"),
            None => Ok(is_hot.cast(DType::F32)),
        };
    };
    // Each known category stands in as the first, which is the one value that passes.
    let mut check = Check::new("category", Allowed::Range(first.into()..=first.into()));
    check.complaint = Some(complaint.into());
    let is_known = is_hot.reduce(Reduction::Max, &[x.rank()]);
    let has_passed = x.replace_if(is_known, first).checked(check).equal(first);
    Ok((is_hot & has_passed.unsqueeze(x.rank())).cast(DType::F32))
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
    let choices = node.tracer.concat(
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
