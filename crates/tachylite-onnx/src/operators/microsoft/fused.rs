//! Several ordinary operators in one. They are taken apart, for the passes to fuse as they see fit.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Norm, Reduction, Result, ScalarOp};

use crate::import::Node;
use crate::operators::activation::Activation;
use crate::operators::attention::within_table;
use crate::operators::{convolution, linear, random};

/// A smaller factor would make too many `f16`s subnormal.
const SMALLEST_EARLY_SCALE: f64 = 1.0 / 32.0;

pub(super) fn plus<'a>(x: Value<'a>, term: Option<Value<'a>>) -> Value<'a> {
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

pub fn embed_normalization(node: Node) -> Result<Vec<Value>> {
    embed_and_normalize(node, node.optional(8), |position| node.input(position))
}

/// `weights` gives the three tables, the scale and the shift, from their positions among the inputs.
pub(super) fn embed_and_normalize<'a>(
    node: Node<'a>,
    positions: Option<Value<'a>>,
    weights: impl Fn(usize) -> Value<'a>,
) -> Result<Vec<Value<'a>>> {
    let (tokens, tracer) = (node.input(0), node.tracer);
    let [batch, length] = tokens.sizes()?;
    let embed = |subject, ids: Value<'a>, table: usize| {
        let table = weights(table);
        table
            .gather(0, ids.position_in(subject, &table.dim(0)))
            .upcast()
    };
    let positions = match positions {
        Some(positions) => embed("position", positions, 3),
        None => {
            within_table(weights(3), &length)?;
            weights(3).slice(0, 0, length).upcast()
        }
    };
    let segments = node
        .optional(1)
        .map(|segments| embed("segment", segments, 4));
    let sum = plus(embed("token", tokens, 2) + positions, segments);
    let dtype = weights(2).dtype();
    let y = sum
        .normalize_from(2, Norm::Layer, epsilon(node))
        .cast(dtype)
        * weights(5)
        + weights(6);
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

/// Applies an activation whose settings are attributes of their own.
fn after_matmul<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    activated(node, x, |_, name| {
        node.optional_float(&format!("activation_{name}"))
    })
}

pub fn gemm(node: Node) -> Result<Value> {
    after_matmul(node, linear::gemm(node)?)
}

pub fn matmul_activation(node: Node) -> Result<Value> {
    let y = matmul(node);
    match node.required("activation", Node::optional_text)? {
        "Softmax" => Ok(y.on_axis(y.axis(node.int("activation_axis", -1))?, Value::softmax)),
        _ => after_matmul(node, y),
    }
}

pub fn matmul_gelu(node: Node) -> Value {
    plus(linear::matmul(node), node.optional(2)).apply(ScalarOp::GeluTanh)
}

/// Adds the residual, and applies the activation.
pub(super) fn after_conv<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    let settings = node.floats("activation_params").unwrap_or_default();
    activated(node, plus(x, node.optional(3)), |position, _| {
        settings.get(position).map(|&value| value.into())
    })
}

pub fn conv(node: Node) -> Result<Value> {
    after_conv(node, convolution::conv(node)?)
}

pub fn conv_channels_last(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let y = convolution::convolve(node, x.move_axis(x.last_axis(), 1), weights)?;
    after_conv(node, y.move_axis(1, x.last_axis()))
}

/// The bias has fewer rows than the scores. Each serves some neighbouring rows, or they take turns.
pub fn bias_softmax(node: Node) -> Result<Value> {
    let [x, bias] = node.inputs();
    let row: Dim = x.dims(x.axis(node.int("axis", 1))?..).iter().product();
    let mut shape = [Some(bias.count().div_floor(&row)), None, Some(row)];
    let shared = match node.required("is_inner_broadcast", Node::optional_int)? {
        0 => 0,
        _ => 1,
    };
    shape.swap(1, shared);
    let rows = x.reshape_inferring(&shape)?;
    let sum = rows + bias.reshape(&rows.keepdims_shape(&[shared]));
    Ok(sum.softmax().reshape(&x.shape()))
}

pub fn bias_dropout(node: Node) -> Result<Vec<Value>> {
    let [x, bias] = node.inputs();
    let [y, kept] = random::dropped(node, x + bias, 3)?;
    Ok(vec![plus(y, node.optional(2)), kept])
}

pub fn swiglu(node: Node) -> Value {
    let x = node.input(0);
    let halves = node
        .optional(1)
        .map_or_else(|| x.chunks(x.last_axis()), |up| [x, up]);
    let [mut gate, mut up] = halves.map(Value::upcast);
    let limit = node.float("limit", 0.0);
    if limit > 0.0 {
        (gate, up) = (gate.min(limit), up.clamp(-limit, limit));
    }
    let mut gate = gate.swish(node.float("activation_alpha", 1.0));
    if node.flag("round_activation", false) {
        gate = gate.cast(x.dtype()).upcast();
    }
    (gate * (up + node.float("activation_beta", 0.0))).cast(x.dtype())
}
