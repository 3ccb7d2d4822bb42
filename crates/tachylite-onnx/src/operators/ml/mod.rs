//! The operators of the `ai.onnx.ml` domain, which scikit-learn and boosting libraries export.

pub mod features;
pub mod support_vectors;
pub mod trees;

use tachylite_ir::{Constant, DType, Op, Reduction, Result, Tensor, bail, error};

use crate::import::{Item, Node};
use crate::program::Attribute;
use crate::vocabulary::Value;

/// The first of the named attributes that has elements, as a tensor of any type.
fn listed(node: Node, names: &[&str]) -> Option<Constant> {
    let constants = names.iter().filter_map(|name| {
        Some(match node.attribute(name)? {
            Attribute::Int(value) => Tensor::scalar(*value).into(),
            Attribute::Float(value) => Tensor::scalar(*value).into(),
            Attribute::Text(value) => Tensor::from_strings([], [value]).ok()?.into(),
            Attribute::Ints(values) => Tensor::vector(&values[..]).into(),
            Attribute::Floats(values) => Tensor::vector(&values[..]).into(),
            Attribute::Texts(values) => Tensor::from_strings([values.len()], &values[..])
                .ok()?
                .into(),
            Attribute::Tensor(constant) => constant.clone(),
            Attribute::Graph(_) | Attribute::Other => return None,
        })
    });
    constants
        .into_iter()
        .find(|constant: &Constant| constant.count() > 0)
}

/// The same as a value, with strings as their codes, and its element type.
fn table<'a>(node: Node<'a>, names: &[&str]) -> Result<(Value<'a>, DType)> {
    let constant = listed(node, names)
        .ok_or_else(|| error!(InvalidModel, "the attribute {} is missing", names[0]))?;
    let dtype = constant.dtype();
    Ok((node.seeing_codes().tensor(&node.literal(constant)), dtype))
}

/// The input as `[samples, features]`.
fn samples(node: Node) -> Result<Value> {
    let x = node.input(0);
    let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
    x.sizes::<2>()?;
    Ok(if x.dtype() == DType::F64 {
        x
    } else {
        x.cast(DType::F32)
    })
}

fn transformed<'a>(node: Node<'a>, scores: Value<'a>) -> Result<Value<'a>> {
    const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];
    let name = match node.attribute("post_transform") {
        Some(Attribute::Int(code)) => TRANSFORMS.get(*code as usize).unwrap_or(&"unknown"),
        _ => node.choice("post_transform", &TRANSFORMS)?,
    };
    Ok(match name {
        "NONE" => scores,
        "SOFTMAX" => scores.apply(Op::Softmax),
        "LOGISTIC" => scores.sigmoid(),
        "SOFTMAX_ZERO" => scores
            .replace_if(scores.equal(0), f64::NEG_INFINITY)
            .apply(Op::Softmax),
        _ => bail!(Unsupported, "the transform {name} is not supported"),
    })
}

/// The label of the best of each row of scores, and the transformed scores.
fn classified<'a>(node: Node<'a>, scores: Value<'a>) -> Result<Vec<Item>> {
    labelled(node, scores, scores)
}

/// The label of the class that has the most votes in each row, and the transformed scores.
fn labelled<'a>(node: Node<'a>, votes: Value<'a>, scores: Value<'a>) -> Result<Vec<Item>> {
    let (labels, dtype) = table(
        node,
        &[
            "classlabels_int64s",
            "classlabels_ints",
            "classlabels_strings",
        ],
    )?;
    let best = labels.gather(0, votes.position_of(Reduction::Max, 1, false).squeeze(1));
    Ok(vec![
        Item::of_type(dtype, best),
        transformed(node, scores)?.cast(DType::F32).into(),
    ])
}

fn linear_scores<'a>(node: Node<'a>) -> Result<Value<'a>> {
    let x = samples(node)?.cast(DType::F32);
    let (weights, _) = table(node, &["coefficients"])?;
    let scores = x.matmul(
        weights
            .split_into(0, weights.count().div_floor(x.dim(1)))
            .transposed(),
    );
    Ok(table(node, &["intercepts"]).map_or(scores, |(intercepts, _)| scores + intercepts))
}

pub fn linear_regressor(node: Node) -> Result<Value> {
    transformed(node, linear_scores(node)?)
}

pub fn linear_classifier(node: Node) -> Result<Vec<Item>> {
    let scores = linear_scores(node)?;
    classified(
        node,
        if scores.dim(1) == 1 {
            node.tape.concat(&[-scores, scores], 1)
        } else {
            scores
        },
    )
}
