//! The operators of the `ai.onnx.ml` domain, which scikit-learn and boosting libraries export.

pub mod features;
pub mod labels;
pub mod maps;
pub mod support_vectors;
pub mod trees;

use std::f64::consts::PI;

use tachylite_frontend::Value;
use tachylite_ir::{Constant, DType, Dim, Reduction, Result, Tensor, bail, ensure, error};

use crate::import::{Item, Node};
use crate::model::Attribute;

/// The first of the named attributes that has elements, as a tensor of any type.
fn listed(node: Node, names: &[&str]) -> Option<Constant> {
    let constants = names.iter().filter_map(|name| {
        Some(match node.attribute(name)? {
            Attribute::Int(value) => Tensor::scalar(*value).into(),
            Attribute::Float(value) => Tensor::scalar(*value).into(),
            Attribute::Text(value) => Tensor::from_strings([], [&value.lossy]).ok()?.into(),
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

/// The same as a value.
fn table<'a>(node: Node<'a>, names: &[&str]) -> Result<Value<'a>> {
    let constant = listed(node, names)
        .ok_or_else(|| error!(InvalidModel, "the attribute {} is missing", names[0]))?;
    Ok(node.tensor(&node.literal(constant)))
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

/// Fails unless the samples, along the last axis of `x`, have this many features.
fn expect_features(x: Value, count: &Dim) -> Result<()> {
    let given = x.dim(x.axis(-1)?);
    ensure!(
        x.tracer.equal(&given, count),
        InvalidInput,
        "takes {count} features, but the samples {x} have {}",
        x.tracer.at_hints(&given)
    );
    Ok(())
}

/// A table as a matrix of so many rows, each of which has a number for each feature of `x`.
fn rows_for<'a>(node: Node<'a>, name: &str, rows: &Dim, x: Value<'a>) -> Result<Value<'a>> {
    let matrix = table(node, &[name])?.split_into(0, rows);
    node.tracer.check()?;
    expect_features(x, &matrix.dim(1))?;
    Ok(matrix)
}

fn transform(node: Node) -> Result<&'static str> {
    const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];
    match node.attribute("post_transform") {
        Some(Attribute::Int(code)) => Ok(TRANSFORMS.get(*code as usize).unwrap_or(&"unknown")),
        _ => node.choice("post_transform", &TRANSFORMS),
    }
}

/// The scores in the order of what the transform makes of them: `SOFTMAX_ZERO` rules out a 0.
fn ranked<'a>(node: Node<'a>, scores: Value<'a>) -> Result<Value<'a>> {
    Ok(match transform(node)? {
        "SOFTMAX_ZERO" => scores.replace_if(scores.equal(0), f64::NEG_INFINITY),
        _ => scores,
    })
}

fn transformed<'a>(node: Node<'a>, scores: Value<'a>) -> Result<Value<'a>> {
    Ok(match transform(node)? {
        "NONE" => scores,
        "SOFTMAX" | "SOFTMAX_ZERO" => ranked(node, scores)?.softmax(),
        "LOGISTIC" => scores.sigmoid(),
        "PROBIT" => probit(scores),
        name => bail!(InvalidModel, "the transform is {name}"),
    })
}

/// The normal distribution's quantile, by Winitzki's closed form of the inverse error function. That
/// is off by up to 0.2%, but it is what both onnxruntime and ONNX's reference give.
fn probit(probability: Value) -> Value {
    const SHAPE: f64 = 0.147;
    let centred = probability * 2.0 - 1.0;
    let log = (-centred.square()).log1p();
    let (middle, excess) = (log * 0.5 + 2.0 / (PI * SHAPE), log / -SHAPE);
    let root = (middle.square() + excess).sqrt();
    // The two forms are equal, and each avoids cancellation on its own side.
    let square = (excess / (root + middle)).only_if(middle.greater(0), root - middle);
    let magnitude = (square * 2.0).sqrt();
    magnitude.replace_if(centred.less(0), -magnitude)
}

/// The labels of the classes.
fn labels(node: Node) -> Result<Value> {
    table(
        node,
        &[
            "classlabels_int64s",
            "classlabels_ints",
            "classlabels_strings",
        ],
    )
}

/// The label of the likeliest class for each row of scores, and the transformed scores.
fn classified<'a>(node: Node<'a>, scores: Value<'a>) -> Result<Vec<Item>> {
    labelled(node, ranked(node, scores)?, scores)
}

/// The label of the class that has the most votes in each row, and the transformed scores.
fn labelled<'a>(node: Node<'a>, votes: Value<'a>, scores: Value<'a>) -> Result<Vec<Item>> {
    let labels = labels(node)?;
    node.tracer
        .require_equal(&labels.count(), &votes.dim(1), || {
            format!(
                "there are {} labels for {} classes",
                labels.count(),
                votes.dim(1)
            )
        });
    let best = labels.gather(0, votes.arg_reduce(Reduction::Max, 1, false).squeeze(1));
    Ok(vec![
        best.into(),
        transformed(node, scores)?.cast(DType::F32).into(),
    ])
}

/// `[samples, count]`.
fn linear_scores<'a>(node: Node<'a>, count: Dim) -> Result<Value<'a>> {
    let x = samples(node)?.cast(DType::F32);
    let scores = x.matmul(rows_for(node, "coefficients", &count, x)?.transposed());
    Ok(table(node, &["intercepts"]).map_or(scores, |intercepts| scores + intercepts))
}

/// One score for each intercept, if there are any.
fn intercept_count(node: Node) -> Option<usize> {
    listed(node, &["intercepts"]).map(|intercepts| intercepts.count())
}

pub fn linear_regressor(node: Node) -> Result<Value> {
    let targets = node.positive("targets", Some(intercept_count(node).unwrap_or(1) as i64))?;
    transformed(node, linear_scores(node, targets.into())?)
}

pub fn linear_classifier(node: Node) -> Result<Vec<Item>> {
    let classes = labels(node)?.count();
    let weights = table(node, &["coefficients"])?.count();
    // Two classes may share one score.
    let count = match intercept_count(node) {
        Some(count) => count.into(),
        None if classes == 2 && node.tracer.equal(weights, samples(node)?.dim(1)) => Dim::ONE,
        None => classes.clone(),
    };
    let scores = linear_scores(node, count.clone())?;
    match classes == 2 && count == 1 {
        true => classified(node, node.tracer.concat(&[-scores, scores], 1)),
        false => classified(node, scores),
    }
}
