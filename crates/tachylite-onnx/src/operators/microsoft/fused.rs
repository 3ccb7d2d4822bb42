//! Several ordinary operators in one. They are taken apart, for the passes to fuse as they see fit.

use tachylite_ir::{DType, Norm, Reduction, Result};

use crate::import::Node;
use crate::operators::activation::Activation;
use crate::operators::normalization::{moments, normalize_from};
use crate::operators::{convolution, linear};
use crate::vocabulary::Value;

fn plus<'a>(x: Value<'a>, term: Option<Value<'a>>) -> Value<'a> {
    term.map_or(x, |term| x + term)
}

fn epsilon(node: Node) -> f64 {
    node.float("epsilon", 1e-12)
}

pub fn skip_normalization(node: Node, norm: Norm) -> Vec<Value> {
    let [x, skip, scale] = node.inputs();
    let (shift, bias) = match norm {
        Norm::Layer => (node.optional(3), node.optional(4)),
        Norm::Rms => (None, node.optional(3)),
    };
    let (sum, last) = (plus(x, bias) + skip, x.last_axis());
    let y = plus(
        normalize_from(sum, last, norm, epsilon(node)) * scale,
        shift,
    );
    let (mean, variance) = moments(sum.cast(DType::F32), &[last]);
    let spread = if norm == Norm::Rms {
        variance + mean.square()
    } else {
        variance
    };
    vec![y, mean, 1.0 / (spread + epsilon(node)).sqrt(), sum]
}

pub fn embed_normalization(node: Node) -> Result<Vec<Value>> {
    let (tokens, tape) = (node.input(0), node.tape);
    let [batch, _] = tokens.sizes()?;
    let positions = node.optional(8).unwrap_or_else(|| tokens.positions(1));
    let segments = node
        .optional(1)
        .map(|segments| node.input(4).gather(0, segments));
    let sum = plus(
        node.input(2).gather(0, tokens) + node.input(3).gather(0, positions),
        segments,
    );
    let y = normalize_from(sum, 2, Norm::Layer, epsilon(node)) * node.input(5) + node.input(6);
    let lengths = node
        .optional(7)
        .map(|mask| mask.equal(1).cast(DType::I32).reduce(Reduction::Sum, &[1]));
    Ok(vec![
        y,
        lengths.unwrap_or_else(|| tape.zeros(DType::I32, &[batch])),
        sum,
    ])
}

pub fn matmul(node: Node) -> Value {
    let [a, b] = [(0, "transBatchA", "transA"), (1, "transBatchB", "transB")].map(
        |(position, batch, matrix)| {
            let x = node.input(position);
            let x = if node.flag(batch, false) {
                x.move_axis(0, x.rank().saturating_sub(2))
            } else {
                x
            };
            linear::oriented(node, x, matrix)
        },
    );
    linear::scaled(node, a.matmul(b), "alpha")
}

fn activated<'a>(
    node: Node<'a>,
    x: Value<'a>,
    given: impl FnMut(usize, &str) -> Option<f64>,
) -> Result<Value<'a>> {
    match node.optional_text("activation") {
        None | Some("") => Ok(x),
        Some(name) => Ok(Activation::named(name)?.with(given).apply(x)),
    }
}

pub fn gemm(node: Node) -> Result<Value> {
    activated(node, linear::gemm(node)?, |_, name| {
        node.optional_float(&format!("activation_{name}"))
    })
}

pub fn conv(node: Node) -> Result<Value> {
    let settings = node.floats("activation_params").unwrap_or_default();
    let sum = plus(convolution::conv(node)?, node.optional(3));
    activated(node, sum, |position, _| {
        settings.get(position).map(|&value| value.into())
    })
}
