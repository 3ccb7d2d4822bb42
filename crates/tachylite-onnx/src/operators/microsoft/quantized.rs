//! Operators on quantised tensors.

use tachylite_frontend::{Operand, Value, integer_matmul};
use tachylite_ir::{DType, Dim, Norm, Reduction, Result, ScalarOp, Tensor, bail, ensure};

use super::fused::{embed_and_normalize, plus};
use crate::import::{Item, Node};
use crate::operators::activation::Activation;
use crate::operators::linear::{oriented, scaled};
use crate::operators::pooling;
use crate::operators::quantization::{QuantizedValue, requantize, to_codes, zero_point};

fn code_bits(node: Node) -> Result<usize> {
    let bits = node.positive("bits", Some(4))?;
    ensure!(
        [2, 4, 8].contains(&bits),
        Unsupported,
        "codes of {bits} bits are not supported"
    );
    Ok(bits)
}

/// The zero point of unsigned codes that have none: the middle of their range.
fn middle(codes: Value, bits: usize) -> Value {
    (1 << (bits - 1)).like(codes)
}

pub fn matmul_n_bits(node: Node) -> Result<Value> {
    let [x, packed, scales] = node.inputs();
    ensure!(
        !node.flag("weight_prepacked", false),
        Unsupported,
        "weights packed for a device are not supported"
    );
    let layout = [node.optional(3), node.optional(4)];
    Ok(plus(
        times_n_bits(node, x, "N", [packed, scales], layout)?,
        node.optional(5),
    ))
}

/// `x` times a matrix of packed codes, which has as many columns as the attribute `width` says.
fn times_n_bits<'a>(
    node: Node<'a>,
    x: Value<'a>,
    width: &str,
    [packed, scales]: [Value<'a>; 2],
    [zero, block_of]: [Option<Value<'a>>; 2],
) -> Result<Value<'a>> {
    let depth = node.positive("K", None)?;
    let columns = node.positive(width, None)?;
    let bits = code_bits(node)?;
    let block = node.positive("block_size", None)?;
    let blocks = Dim::from(depth).div_ceil(block);
    let rows = |x| Value::flatten(x).split_into(0, columns);
    let padded = [columns.into(), &blocks * block];
    let codes = (rows(packed).unpacked(bits).reshape(&padded)).slice(1, 0, depth);
    let zero = zero.map(|zero| match zero.dtype() {
        DType::U8 => rows(zero).unpacked(bits).slice(1, 0, &blocks),
        _ => rows(zero),
    });
    let weights = QuantizedValue {
        codes,
        scale: rows(scales),
        zero: zero.or(Some(middle(codes, bits))),
    };
    let block_of = block_of.map(|given| {
        given
            .slice(0, 0, depth)
            .position_in("entry of g_idx", &blocks)
    });
    let weights = match block_of {
        Some(block_of) => (weights.map_parameters(|parameter| parameter.gather(1, block_of)))
            .dequantize_blocks(1, 1, x.dtype()),
        None => weights.dequantize_blocks(1, block as i64, x.dtype()),
    };
    Ok(x.matmul(weights.transposed().folded()))
}

/// Projections of one input, after an optional residual and RMS norm. Each has three inputs: its codes,
/// scales and bias. The sum with the residual comes after them.
fn projections<'a>(node: Node<'a>, widths: &[&str], epsilon: f64) -> Result<Vec<Value<'a>>> {
    let sum = plus(node.input(0), node.optional(1));
    let normalized = || sum.normalize(Norm::Rms, node.float("epsilon", epsilon));
    let x = node.optional(2).map_or(sum, |scale| normalized() * scale);
    let project = |(first, width): (usize, &&str)| {
        let weights = [node.input(first), node.input(first + 1)];
        let y = times_n_bits(node, x, width, weights, [None; 2])?;
        Ok(plus(y, node.optional(first + 2)))
    };
    ((3..).step_by(3).zip(widths).map(project).chain([Ok(sum)])).collect()
}

pub fn query_key_value(node: Node) -> Result<Vec<Value>> {
    projections(node, &["Nq", "Nkv", "Nkv"], 1e-6)
}

pub fn gated_projection(node: Node) -> Result<Vec<Value>> {
    let parts = projections(node, &["N", "N"], 1e-5)?;
    node.choice("activation", &["silu"])?;
    Ok(vec![parts[0].swish(1.0) * parts[1], parts[2]])
}

pub fn embed_normalization(node: Node) -> Result<Vec<Value>> {
    embed_and_normalize(node, None, |position| {
        QuantizedValue::at(node, [position, position + 6, position + 11]).dequantize_blocks(
            0,
            1,
            DType::F32,
        )
    })
}

/// The numbers that bitsandbytes' 4-bit codes stand for: small floats, whose top bit is the sign,
/// and quantiles of the normal distribution.
const FP4_MAGNITUDES: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

pub fn matmul_bnb4(node: Node) -> Result<Value> {
    let [x, packed, scales] = node.inputs();
    let shape = [node.positive("N", None)?, node.positive("K", None)?].map(Dim::from);
    let numbers = match node.required("quant_type", Node::optional_int)? {
        0 => [12.0, -12.0]
            .map(|largest| FP4_MAGNITUDES.map(|size| size / largest))
            .concat(),
        1 => NF4.to_vec(),
        other => bail!(InvalidModel, "quant_type is {other}, not 0 or 1"),
    };
    // The high half of a byte comes first, and blocks run on from one row into the next.
    let codes = packed.flatten().unsqueeze(1).unpacked(4).reverse(1);
    let numbers = node.tracer.constant(Tensor::vector(numbers));
    let [numbers, scales] = [
        numbers.gather(0, codes.cast(DType::I32)),
        (scales.cast(DType::F32)).repeat_interleave(0, node.positive("block_size", None)?),
    ]
    .map(|all| all.flatten().slice(0, 0, &shape[0] * &shape[1]));
    let weights = (numbers * scales).reshape(&shape).cast(x.dtype());
    Ok(match node.flag("transB", true) {
        true => x.matmul(weights.transposed().folded()),
        false => x.matmul(weights.folded()),
    })
}

pub fn max_pool_channels_last(node: Node) -> Result<Value> {
    let x = node.input(0);
    let y = pooling::largest(node, x.move_axis(x.last_axis(), 1))?;
    Ok(y.move_axis(1, x.last_axis()))
}

pub fn gather_block_quantized<'a>(node: Node<'a>) -> Result<Value<'a>> {
    let [codes, indices, scale] = node.seeing_codes().inputs();
    let gathered = codes.axis(node.int("gather_axis", 0))?;
    let indices = indices.indices_into(&codes.dim(gathered));
    let blocked = codes.axis(node.int("quantize_axis", 1))?;
    let last = codes.last_axis();
    let block = match node.int("block_size", 128) {
        0 if node.dtype_of(0).is_storage() => node.tracer.pin(&codes.dim(blocked)) as usize,
        _ => node.positive("block_size", Some(128))?,
    };
    let bits = if node.dtype_of(0) == DType::U8 {
        Some(code_bits(node)?)
    } else {
        None
    };
    ensure!(
        bits.is_none() || gathered != last,
        Unsupported,
        "cannot gather along the packed axis"
    );

    let unpacked = |codes: Value<'a>| codes.decoded(node.dtype_of(0)).unpacked(bits.unwrap_or(8));
    let zero = match (node.seeing_codes().optional(3), bits) {
        (Some(zero), Some(bits)) => {
            Some(zero.unpacked(bits).slice(last, 0, scale.dim(last)).folded())
        }
        (None, Some(bits)) => Some(middle(codes, bits)),
        (zero, None) => zero,
    };
    let table = QuantizedValue {
        codes: unpacked(codes),
        scale,
        zero,
    };
    if let Some(table) = table.to_constant(blocked, block as i64, scale.dtype()) {
        return Ok(table.gather(gathered, indices));
    }

    // The table is an input, or its codes are floats. Still only the rows that are taken are expanded.
    let size = table.codes.dim(blocked);
    let of_rows = |parameter: Value<'a>| {
        if gathered == blocked {
            return parameter.gather(gathered, indices.wrap_negative(&size) / block as i64);
        }
        let axis = if blocked < gathered {
            blocked
        } else {
            blocked + indices.rank() - 1
        };
        parameter
            .gather(gathered, indices)
            .repeat_interleave(axis, block)
            .slice(axis, 0, &size)
    };
    let codes = unpacked(codes.gather(gathered, indices));
    let rows = QuantizedValue { codes, ..table }.map_parameters(of_rows);
    Ok(rows.real().cast(scale.dtype()))
}

fn biased<'a>(node: Node<'a>, y: Value<'a>, position: usize) -> Value<'a> {
    node.optional(position)
        .map_or(y, |bias| y + bias.cast(y.dtype()))
}

pub fn dynamic_matmul(node: Node) -> Value {
    biased(
        node,
        QuantizedValue::dynamic(node.input(0)).matmul(QuantizedValue::from(node, 1)),
        4,
    )
}

pub fn matmul_to_float(node: Node) -> Value {
    let y = QuantizedValue::at(node, [0, 2, 4]).matmul(QuantizedValue::at(node, [1, 3, 5]));
    biased(node, y, 6).cast(node.dtype_of(2))
}

pub fn gemm(node: Node) -> Result<Item> {
    let (a, b) = (QuantizedValue::from(node, 0), QuantizedValue::from(node, 3));
    let sums = integer_matmul(
        [
            oriented(node, a.codes, "transA"),
            oriented(node, b.codes, "transB"),
        ],
        [a.zero, b.zero],
    );
    let y = biased(node, sums, 6).cast(DType::F32) * scaled(node, a.scale * b.scale, "alpha");
    match node.item(7) {
        Some(_) => requantize(node, y, 7, node.dtype_of(0)),
        None => Ok(y.into()),
    }
}

pub fn binary(node: Node, op: ScalarOp) -> Result<Item> {
    let y = QuantizedValue::from(node, 0)
        .real()
        .binary(op, QuantizedValue::from(node, 3).real());
    requantize(node, y, 6, node.dtype_of(0))
}

/// Applies a function of the numbers of the first input.
fn unary<'a>(
    node: Node<'a>,
    function: impl FnOnce(Value<'a>) -> Result<Value<'a>>,
) -> Result<Item> {
    requantize(
        node,
        function(QuantizedValue::from(node, 0).real())?,
        3,
        node.dtype_of(0),
    )
}

pub fn activation(node: Node, name: &str) -> Result<Item> {
    unary(node, |x| {
        Ok(Activation::named(name)?
            .with(|_, setting| node.optional_float(setting))
            .apply(x))
    })
}

pub fn softmax(node: Node) -> Result<Item> {
    let x = QuantizedValue::from(node, 0).real();
    let axis = x.axis(node.int("axis", -1))?;
    let rows = if node.int("opset", 13) < 13 {
        x.merge(axis..x.rank())
    } else {
        x
    };
    let shares = rows.on_axis(axis, Value::softmax).reshape(&x.shape());
    // onnxruntime rounds the number of steps from 0 to 1 down.
    let steps = shares * (1.0 / node.input(3).reshape(&[])).floor();
    to_codes(node, steps, zero_point(node, 4), node.dtype_of(0))
}

pub fn average_pool(node: Node, is_global: bool) -> Result<Item> {
    unary(node, |x| {
        let channels = if node.flag("channels_last", false) {
            x.last_axis()
        } else {
            1
        };
        let x = x.move_axis(channels, 1);
        let y = match is_global {
            true => x.reduce_keepdims(Reduction::Mean, &Vec::from_iter(2..x.rank())),
            false => pooling::average(node, x)?,
        };
        Ok(y.move_axis(1, channels))
    })
}

pub fn concat(node: Node) -> Result<Item> {
    let firsts = (2..).step_by(3).take(node.items(2).len() / 3);
    let parts: Vec<_> = firsts
        .map(|first| QuantizedValue::from(node, first).real())
        .collect();
    let axis = node
        .input(2)
        .axis(node.required("axis", Node::optional_int)?)?;
    requantize(node, node.tracer.concat(&parts, axis), 0, node.dtype_of(2))
}

pub fn select(node: Node) -> Result<Item> {
    let y = QuantizedValue::from(node, 1)
        .real()
        .only_if(node.input(0), QuantizedValue::from(node, 4).real());
    requantize(node, y, 7, node.dtype_of(1))
}
