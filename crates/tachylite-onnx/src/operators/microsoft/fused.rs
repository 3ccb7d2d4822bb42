//! Several ordinary operators in one. They are taken apart, for the passes to fuse as they see fit.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Norm, Reduction, Result};

use crate::import::Node;
use crate::operators::activation::Activation;
use crate::operators::attention::within_table;
use crate::operators::{convolution, linear};

/// A smaller factor would make too many `f16`s subnormal.
const SMALLEST_EARLY_SCALE: f64 = 1.0 / 32.0;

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
    // Unless the sum is an output too, it need not fit the type.
    let term = |term| {
        if node.wants(3) {
            term
        } else {
            Value::upcast(term)
        }
    };
    let (sum, last) = (plus(term(x), bias.map(term)) + term(skip), x.last_axis());
    let normalized = sum
        .normalize_from(last, norm, epsilon(node))
        .cast(x.dtype());
    let y = plus(normalized * scale, shift);
    let (mean, variance) = sum.cast(DType::F32).moments(&[last]);
    let spread = if norm == Norm::Rms {
        variance + mean.square()
    } else {
        variance
    };
    vec![y, mean, 1.0 / (spread + epsilon(node)).sqrt(), sum]
}

pub fn embed_normalization<'a>(node: Node<'a>) -> Result<Vec<Value<'a>>> {
    let (tokens, tracer) = (node.input(0), node.tracer);
    let [batch, length] = tokens.sizes()?;
    let embed = |subject, ids: Value<'a>, table: usize| {
        let table = node.input(table);
        table
            .gather(0, ids.position_in(subject, &table.dim(0)))
            .upcast()
    };
    let positions = match node.optional(8) {
        Some(positions) => embed("position", positions, 3),
        None => {
            within_table(node.input(3), &length)?;
            node.input(3).slice(0, 0, length).upcast()
        }
    };
    let segments = node
        .optional(1)
        .map(|segments| embed("segment", segments, 4));
    let sum = plus(embed("token", tokens, 2) + positions, segments);
    let dtype = node.dtype_of(2);
    let y = sum
        .normalize_from(2, Norm::Layer, epsilon(node))
        .cast(dtype)
        * node.input(5)
        + node.input(6);
    let lengths = node
        .optional(7)
        .map(|mask| mask.equal(1).cast(DType::I32).reduce(Reduction::Sum, &[1]));
    Ok(vec![
        y,
        lengths.unwrap_or_else(|| tracer.zeros(DType::I32, &[batch])),
        sum.cast(dtype),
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
    // Attention scales its scores so. Scaling an operand keeps them in range without a wider
    // matmul, and a power of two adds no rounding.
    let alpha = node.float("alpha", 1.0);
    if a.dtype() == DType::F16 && (SMALLEST_EARLY_SCALE..1.0).contains(&alpha) {
        let early = alpha.log2().floor().exp2();
        return (a * early).matmul(b) * (alpha / early);
    }
    let [a, b] = linear::before_scaling(node, [a, b]);
    linear::scaled(node, a.matmul(b), "alpha").cast(node.dtype_of(0))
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
