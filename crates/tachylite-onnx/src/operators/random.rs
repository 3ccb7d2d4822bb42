//! Random operators.
//!
//! Each number is a hash of the seed, the trip of every enclosing loop and its own position. So
//! any target can draw them, in any order. A node without a seed combines its number with the
//! seed of the run.

use std::f64::consts::TAU;

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Dim, Reduction, Result};

use crate::import::Node;
use crate::model::{Attribute, NodeDefinition};

/// The bits of a draw: few enough that the middle of each step is an `f32`.
const PRECISION: i64 = 23;

/// So few samples of a `Multinomial` are compared with every class, in one kernel.
const FEW_SAMPLES: usize = 8;

/// Whether a node may draw random numbers, and has no seed of its own.
pub fn lacks_seed(definition: &NodeDefinition) -> bool {
    let draws = match &*definition.origin.operator {
        "Bernoulli" | "Multinomial" => true,
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" => true,
        "Dropout" => matches!(definition.inputs.get(2), Some(Some(_))),
        "BiasDropout" => matches!(definition.inputs.get(4), Some(Some(_))),
        _ => false,
    };
    draws && definition.attributes.iter().all(|(name, _)| name != "seed")
}

/// The finaliser of MurmurHash3: each bit of the input flips each of the result half the time.
fn mix(x: Value) -> Value {
    let x = (x ^ (x >> 16)) * 0x85eb_ca6b;
    let x = (x ^ (x >> 13)) * 0xc2b2_ae35;
    x ^ (x >> 16)
}

/// `f32`s strictly between 0 and 1. Streams are independent of each other.
fn fractions<'a>(node: Node<'a>, shape: &[Dim], stream: i64) -> Value<'a> {
    let counter = node.tracer.iota(DType::U32, shape.iter().product::<Dim>());
    let seed = match node.attribute("seed") {
        Some(Attribute::Int(seed)) => seed.like(counter),
        Some(_) => i64::from((node.float("seed", 0.0) as f32).to_bits()).like(counter),
        None => mix(node.seed_of_run()) ^ !(node.number() as i64),
    };
    let start = mix(mix(seed + 0x9e37_79b9) + stream);
    let key = node
        .trips()
        .into_iter()
        .fold(start, |key, trip| mix(key + trip.cast(DType::U32)));
    let whole = mix(mix(counter + key) ^ key) >> (32 - PRECISION);
    ((whole.cast(DType::F32) + 0.5) * 0.5_f64.powi(PRECISION as i32)).reshape(shape)
}

/// The shape and type of the result, from attributes or from the input.
fn result_type(node: Node) -> Result<(Vec<Dim>, DType)> {
    Ok(match node.optional(0) {
        Some(like) => (like.shape(), node.dtype("dtype", like.dtype())?),
        None => {
            let shape = node
                .required("shape", Node::ints)?
                .iter()
                .map(|&size| size.into());
            (shape.collect(), node.dtype("dtype", DType::F32)?)
        }
    })
}

pub fn uniform(node: Node) -> Result<Value> {
    let ((shape, dtype), low) = (result_type(node)?, node.float("low", 0.0));
    Ok((fractions(node, &shape, 0) * (node.float("high", 1.0) - low) + low).cast(dtype))
}

/// By the Box–Muller transform.
pub fn normal(node: Node) -> Result<Value> {
    let (shape, dtype) = result_type(node)?;
    let radius = (-2.0 * fractions(node, &shape, 0).log()).max(0.0).sqrt();
    let standard = radius * (TAU * fractions(node, &shape, 1)).cos();
    Ok((standard * node.float("scale", 1.0) + node.float("mean", 0.0)).cast(dtype))
}

pub fn bernoulli(node: Node) -> Result<Value> {
    let (shape, dtype) = result_type(node)?;
    Ok(fractions(node, &shape, 0)
        .less(node.input(0).cast(DType::F32))
        .cast(dtype))
}

pub fn multinomial(node: Node) -> Result<Value> {
    let logits = node.input(0).cast(DType::F32);
    let [batch, classes] = logits.sizes()?;
    let (bounds, samples) = (
        logits.softmax().cumulative(1, Reduction::Sum),
        node.positive("sample_size", Some(1))?,
    );
    let draws = fractions(node, &[batch, samples.into()], 0) * bounds.slice(1, classes - 1, 1);
    let passed = match samples <= FEW_SAMPLES {
        true => (bounds
            .unsqueeze(1)
            .less(draws.unsqueeze(2))
            .cast(DType::I32))
        .sum(2),
        false => search_sorted(bounds, draws),
    };
    Ok(passed.cast(node.dtype("dtype", DType::I32)?))
}

/// Binary search: how many of a row's ascending `bounds` are below each of its values, none of which is
/// above the last.
fn search_sorted<'a>(bounds: Value<'a>, values: Value<'a>) -> Value<'a> {
    let (tracer, size) = (bounds.tracer, bounds.dim(1));
    let steps = (0..i64::BITS - 1).map(|bit| 1_i64 << bit);
    let steps = Vec::from_iter(steps.take_while(|&step| tracer.less(step, &size)));
    let none = tracer.zeros(DType::I64, &values.shape());
    steps.into_iter().rev().fold(none, |count, step| {
        let bound = bounds.take_along_axis(1, (count + (step - 1)).min(&size - 1));
        count.replace_if(bound.less(values), count + step)
    })
}

pub fn dropout(node: Node) -> Result<Vec<Value>> {
    Ok(dropped(node, node.input(0), 1)?.to_vec())
}

/// `x` after dropout, and the mask. The ratio is the input at `first`, and the next says whether to train.
pub fn dropped<'a>(node: Node<'a>, x: Value<'a>, first: usize) -> Result<[Value<'a>; 2]> {
    if node.optional(first + 1).map_or(Ok(0), Value::to_int)? == 0 {
        let mask_type = if node.opset < 10 {
            x.dtype()
        } else {
            DType::Bool
        };
        return Ok([
            x,
            node.tracer.number(mask_type, 1.0).broadcast_to(&x.shape()),
        ]);
    }
    let draws = fractions(node, &x.shape(), 0);
    let ratio = node
        .optional(first)
        .map_or_else(|| 0.5.like(draws), |ratio| ratio.cast(DType::F32));
    let kept = draws.greater_equal(ratio);
    Ok([
        (x * (1.0 / (1.0 - ratio)).cast(x.dtype())).only_if(kept, 0),
        kept,
    ])
}
