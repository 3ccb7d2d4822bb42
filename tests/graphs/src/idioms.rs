//! Steps that spell out what the passes look for, and sometimes a near miss of it.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use tachylite_ir::Reduction::{Max, Mean, Sum};
use tachylite_ir::ScalarOp::{self, Add, Div, Equal, Erf, Exp, Less, Mul, Neg, Pow, Rsqrt};
use tachylite_ir::ScalarOp::{Select, Sigmoid, Sqrt, Sub, Tanh};
use tachylite_ir::{ConvLayout, DType, Dim, Norm, Op, Scalar, Shape, Tensor, ValueId};

use crate::accuracy::Accuracy;
use crate::builder::{Builder, Step, least};
use crate::operators::{convolve, pad_from};

#[rustfmt::skip]
pub const ALL: &[Step] = &[
    gelu, normalization, normalization, softmax, attention, attention, attention, dense, dense,
    conv_block, conv_block, branches, group_norm, rotary, regular_gather, first_token,
];

/// The constant of a formula, or now and then one that must keep it from being recognised.
fn nearly(builder: &mut Builder, constant: f64) -> f64 {
    constant * if builder.chance(0.1) { 1.1 } else { 1.0 }
}

fn gelu(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, accuracy| ty.dtype.is_float() && accuracy.size < 30.0)?;
    let step = if builder.chance(0.5) {
        let (op, constant) = builder.choose(&[(Div, SQRT_2), (Mul, FRAC_1_SQRT_2)]);
        let constant = nearly(builder, constant);
        let scaled = builder.with_number(op, x, constant)?;
        builder.add(Erf, &[scaled])?
    } else {
        let cube = builder.with_number(Pow, x, 3.0)?;
        let coefficient = nearly(builder, 0.044715);
        let cubic = builder.with_number(Mul, cube, coefficient)?;
        let sum = builder.either_way(Add, x, cubic)?;
        let scaled = builder.with_number(Mul, sum, FRAC_2_PI.sqrt())?;
        builder.add(Tanh, &[scaled])?
    };
    let mut factors = [
        x,
        builder.with_number(Add, step, 1.0)?,
        builder.number(0.5, x)?,
    ];
    builder.random.shuffle(&mut factors);
    let partial = builder.add(Mul, &factors[..2])?;
    let result = builder.either_way(Mul, partial, factors[2])?;
    let accuracy = builder.accuracy(x);
    Some(builder.vouch(
        result,
        accuracy.through(2.0 * accuracy.size, 1.5, builder.dtype(x)),
    ))
}

/// An axis for rows, most often the last, and one that is nearly always the same.
fn row_axes(builder: &mut Builder, x: ValueId) -> Option<[usize; 2]> {
    let (any, other, last) = (
        builder.axis_of(x)?,
        builder.axis_of(x)?,
        builder.rank(x) - 1,
    );
    let axis = builder.choose(&[any, last]);
    Some([axis, if builder.chance(0.15) { other } else { axis }])
}

fn normalization(builder: &mut Builder) -> Option<ValueId> {
    const EPSILON: f64 = 0.25;
    let x = builder.floats(1..=4)?;
    let [axis, mean_axis] = row_axes(builder, x)?;
    let mut rows = x;
    if builder.chance(0.7) {
        let mean = builder.per_row(Mean, x, mean_axis)?;
        rows = builder.spread(Sub, x, mean)?;
    }
    let squares = match builder.chance(0.5) {
        true => builder.with_number(Pow, rows, 2.0)?,
        false => builder.add(Mul, &[rows, rows])?,
    };
    let variance = builder.per_row(Mean, squares, axis)?;
    let padded = builder.with_number(Add, variance, EPSILON)?;
    let (op, scale) = match builder.random.u32(0..4) {
        0 => (Div, builder.add(Sqrt, &[padded])?),
        1 => (Mul, builder.add(Rsqrt, &[padded])?),
        2 => (Mul, builder.with_number(Pow, padded, -0.5)?),
        _ => {
            let (one, root) = (builder.number(1.0, padded)?, builder.add(Sqrt, &[padded])?);
            (Mul, builder.add(Div, &[one, root])?)
        }
    };
    let result = builder.spread(op, rows, scale)?;
    builder.vouch(
        result,
        builder.accuracy(rows).normalized(EPSILON, builder.dtype(x)),
    );
    affine(builder, result, axis)
}

/// A scale and a shift along an axis, each there most of the time.
fn affine(builder: &mut Builder, mut x: ValueId, axis: usize) -> Option<ValueId> {
    for op in [Mul, Add] {
        if builder.chance(0.7) {
            let weights = builder.along(axis, x)?;
            x = builder.either_way(op, x, weights)?;
        }
    }
    Some(x)
}

fn softmax(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, accuracy| {
        ty.dtype.is_float() && least(&ty.shape.count()) > 0 && accuracy.size < 4.5
    })?;
    let [axis, max_axis] = row_axes(builder, x)?;
    let largest = builder.per_row(Max, x, max_axis)?;
    let shifted = builder.spread(Sub, x, largest)?;
    let weights = builder.add(Exp, &[shifted])?;
    let total = builder.per_row(Sum, weights, axis)?;
    let result = builder.spread(Div, weights, total)?;
    Some(builder.vouch(result, builder.accuracy(shifted).softmax(builder.dtype(x))))
}

/// `x * weights`, and most often a bias.
fn project(builder: &mut Builder, x: ValueId, width: usize) -> Option<ValueId> {
    let shape = Shape::new([builder.shape(x).last()?.clone(), width.into()]);
    let weights = builder.weights(builder.dtype(x), &shape)?;
    let matmul = builder.matmul(x, weights)?;
    if builder.chance(0.2) {
        return Some(matmul);
    }
    let bias = builder.along(builder.rank(x) - 1, matmul)?;
    builder.either_way(Add, matmul, bias)
}

fn activate(builder: &mut Builder, x: ValueId) -> Option<ValueId> {
    match builder.random.u32(0..4) {
        0 => Some(x),
        1 => builder.add(Tanh, &[x]),
        2 => builder.with_number(ScalarOp::Max, x, 0.0),
        _ => {
            let gate = builder.add(Sigmoid, &[x])?;
            builder.either_way(Mul, x, gate)
        }
    }
}

/// Several layers on one input.
fn dense(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(2..=4)?;
    let mut last = None;
    for _ in 0..builder.random.u32(1..4) {
        let width = builder.constant_size();
        let projected = project(builder, x, width)?;
        let scaled = builder.with_number(Mul, projected, 0.125)?;
        last = match builder.chance(0.5) {
            true => activate(builder, scaled),
            false => builder.reshape(projected, [builder.shape(projected).count()]),
        };
    }
    last
}

/// Hides or biases scores in one of the ways that exporters do, or not at all.
fn mask(builder: &mut Builder, scores: ValueId) -> Option<ValueId> {
    let (dtype, accuracy) = (builder.dtype(scores), builder.accuracy(scores));
    let lowest = match dtype {
        DType::F16 => -8.0,
        _ => builder.choose(&[f32::MIN.into(), -1e9, -8.0]),
    };
    let (masked, added) = match builder.random.u32(0..4) {
        0 => return Some(scores),
        1 => {
            let bias = builder.partner(dtype, scores)?;
            (
                builder.either_way(Add, scores, bias)?,
                builder.accuracy(bias),
            )
        }
        _ => {
            let (is_seen, lowest) = (
                builder.partner(DType::Bool, scores)?,
                builder.number(lowest, scores)?,
            );
            let masked = builder.add(Select, &[is_seen, scores, lowest])?;
            (masked, Accuracy::exact(8.0, 1.0))
        }
    };
    // A hidden score has no weight, so for the softmax it is as good as any small one.
    builder.vouch_privately(masked, accuracy.plus(added));
    Some(masked)
}

fn attention(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(3..=3)?;
    let x = builder.add(Tanh, &[x])?;
    let [batch, length, _] = <[Dim; 3]>::try_from(builder.shape(x).0).ok()?;
    let (heads, depth) = (
        builder.choose(&[1, 2, 4]),
        builder.choose(&[2, 3, 8, 16, 32]),
    );
    let shared_heads = builder.choose(&[heads, heads, 1, heads.min(2)]);
    let split = |builder: &mut Builder, count: usize, scale: Option<f64>| {
        let mut projected = project(builder, x, count * depth)?;
        if let Some(scale) = scale {
            projected = builder.with_number(Mul, projected, scale)?;
        }
        let shape = [
            batch.clone(),
            length.clone(),
            count.into(),
            1.into(),
            depth.into(),
        ];
        let by_head = builder.reshape(projected, shape)?;
        let moved = builder.transpose(by_head, &[0, 2, 3, 1, 4])?;
        let repeated = builder.broadcast(moved, &builder.shape(moved).with(2, heads / count))?;
        builder.reshape(
            repeated,
            [batch.clone(), heads.into(), length.clone(), depth.into()],
        )
    };
    let scale = 0.02 / (depth as f64).sqrt();
    let is_scaled_early = builder.chance(0.4);
    let mut query = split(builder, heads, is_scaled_early.then_some(scale))?;
    let mut key = split(builder, shared_heads, None)?;
    let mut values = split(builder, shared_heads, None)?;

    // Some exporters multiply stacks of matrices, and part the heads again only for the mask.
    let scores_shape = vec![batch.clone(), heads.into(), length.clone(), length.clone()];
    let is_stacked = builder.chance(0.3);
    if is_stacked {
        for operand in [&mut query, &mut key, &mut values] {
            *operand = builder.reshape(*operand, [&batch * heads, length.clone(), depth.into()])?;
        }
    }
    let key = builder.transpose(
        key,
        if is_stacked {
            &[0, 2, 1]
        } else {
            &[0, 1, 3, 2]
        },
    )?;
    let mut scores = builder.matmul(query, key)?;
    if !is_scaled_early {
        let (op, number) = builder.choose(&[(Mul, scale), (Div, scale.recip())]);
        scores = builder.with_number(op, scores, number)?;
    }
    let dtype = builder.dtype(x);
    let products = builder
        .accuracy(query)
        .times(builder.accuracy(key))
        .summed(depth as f64);
    let factor = if is_scaled_early { 1.0 } else { scale };
    builder.vouch(
        scores,
        products.through(products.size * factor, factor, dtype),
    );
    let stacked_shape = builder.shape(scores).0;
    for _ in 0..builder.random.u32(1..3) {
        let accuracy = builder.accuracy(scores);
        scores = builder.reshape(scores, scores_shape.clone())?;
        builder.vouch_privately(scores, accuracy);
        scores = mask(builder, scores)?;
    }
    let accuracy = builder.accuracy(scores);
    scores = builder.reshape(scores, stacked_shape)?;
    builder.vouch_privately(scores, accuracy);
    let mut weights = builder.add(Op::Softmax, &[scores])?;
    if builder.chance(0.3) {
        let is_number = builder.add(Equal, &[weights, weights])?;
        let zero = builder.number(0.0, weights)?;
        let guarded = builder.add(Select, &[is_number, weights, zero])?;
        weights = builder.vouch(guarded, builder.accuracy(weights));
    }
    let mixed = builder.matmul(weights, values)?;
    let by_head = [batch.clone(), heads.into(), length.clone(), depth.into()];
    let by_head = builder.reshape(mixed, by_head)?;
    let by_position = builder.transpose(by_head, &[0, 2, 1, 3])?;
    builder.reshape(by_position, [batch, length, (heads * depth).into()])
}

/// Padding, a convolution, a bias, a batch norm and an activation, each there most of the time.
fn convolve_and_activate(builder: &mut Builder, mut x: ValueId) -> Option<ValueId> {
    if builder.chance(0.3) {
        let first = builder.choose(&[1, 2, 2]);
        x = pad_from(builder, x, first)?;
    }
    let mut y = convolve(builder, x, ConvLayout::ChannelsFirst)?;
    y = builder.with_number(Mul, y, 0.125)?;
    for _ in 0..2 {
        let axis = if builder.chance(0.9) { 1 } else { 2 };
        y = affine(builder, y, axis)?;
    }
    activate(builder, y)
}

fn conv_block(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(4..=4)?;
    let x = builder.add(Tanh, &[x])?;
    convolve_and_activate(builder, x)
}

/// Layers whose results are joined along the channels, as detectors and U-nets have.
fn branches(builder: &mut Builder) -> Option<ValueId> {
    let x = conv_block(builder)?;
    let mut parts = vec![builder.add(Tanh, &[x])?];
    for _ in 0..builder.random.u32(1..4) {
        let source = builder.choose(&parts);
        let (width, moved) = (
            builder.constant_size(),
            builder.transpose(source, &[0, 2, 3, 1])?,
        );
        let projected = project(builder, moved, width)?;
        let bounded = builder.add(Tanh, &[projected])?;
        parts.push(builder.transpose(bounded, &[0, 3, 1, 2])?);
        if builder.chance(0.3) {
            parts = vec![builder.add(Op::Concat { axis: 1 }, &parts)?];
        }
    }
    let joined = builder.add(Op::Concat { axis: 1 }, &parts)?;
    convolve_and_activate(builder, joined)
}

fn group_norm(builder: &mut Builder) -> Option<ValueId> {
    let x = conv_block(builder)?;
    let shape = builder.shape(x);
    let groups = builder.choose(&[1.into(), 2.into(), shape[1].clone()]);
    let row = shape[1].div_exact(&groups)? * &shape[2] * &shape[3];
    let rows = builder.reshape(x, [shape[0].clone(), groups, row])?;
    let (norm, epsilon) = (Norm::Layer, 0.25_f32.into());
    let normalized = builder.add(Op::Normalize { norm, epsilon }, &[rows])?;
    let restored = builder.reshape(normalized, shape.0)?;
    affine(builder, restored, 1)
}

/// Swaps the two parts of an axis, negating one or not: a rotary embedding, or a roll.
fn rotary(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(1..=4)?;
    let [axis, _] = row_axes(builder, x)?;
    let size = builder.shape(x)[axis].clone();
    let cut = builder.choose(&[size.div_floor(2), size.div_floor(2), Dim::ONE]);
    let mut parts = [
        builder.narrow(x, axis, &cut, &size - &cut)?,
        builder.narrow(x, axis, 0, &cut)?,
    ];
    if builder.chance(0.7) {
        let negated = builder.random.usize(..2);
        parts[negated] = builder.add(Neg, &[parts[negated]])?;
    }
    if builder.chance(0.2) {
        parts.reverse();
    }
    let rotated = builder.add(Op::Concat { axis }, &parts)?;
    let sines = builder.partner(builder.dtype(x), x)?;
    let turned = builder.either_way(Mul, rotated, sines)?;
    builder.either_way(Add, x, turned)
}

/// Gathers at evenly spaced positions, stored or counted, which may or may not stay in range.
fn regular_gather(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.rank() < 5)?;
    let axis = builder.axis_of(x)?;
    let size = builder.shape(x)[axis].clone();
    let (start, step) = (
        builder.choose(&[0, 0, 0, 1, -1]),
        builder.choose(&[1, 1, 1, 2, -1]),
    );
    let indices = if let (Some(size), true) = (size.as_constant(), builder.chance(0.5)) {
        let repeats = builder.choose(&[1, 2, 3]);
        let positions = (0..size * repeats / i64::abs(step)).map(|at| start + at / repeats * step);
        let literal = Op::Literal(Tensor::vector(positions.collect::<Vec<_>>()).into());
        let literal = builder.add(literal, &[])?;
        builder.vouch_privately(literal, Accuracy::exact(100.0, 1.0));
        literal
    } else {
        let (dtype, other) = (DType::I64, builder.size());
        let length = builder.choose(&[size.clone(), size.div_floor(2), other]);
        let counted = builder.add(Op::Iota { dtype, length }, &[])?;
        let spaced = builder.with_number(Mul, counted, step as f64)?;
        let moved = builder.with_number(Add, spaced, start as f64)?;
        let zero = builder.number(0.0, moved)?;
        let is_negative = builder.add(Less, &[moved, zero])?;
        let turn = builder.add(Op::Literal(Scalar::from(least(&size)).into()), &[])?;
        builder.vouch_privately(turn, Accuracy::exact(least(&size) as f64, 1.0));
        let turn = builder.reshape(turn, [Dim::ONE])?;
        let wrapped = builder.spread(Add, moved, turn)?;
        builder.add(Select, &[is_negative, wrapped, moved])?
    };
    builder.add(Op::Gather { axis }, &[x, indices])
}

/// A layer of which a classifier reads one position.
fn first_token(builder: &mut Builder) -> Option<ValueId> {
    let layer = builder.choose(&[attention as Step, dense, normalization]);
    let x = layer(builder)?;
    let axis = builder.axis_of(x)?.min(1);
    let last = &builder.shape(x)[axis] - 1;
    let position = builder.choose(&[Dim::ZERO, last]);
    builder.narrow(x, axis, position, 1)
}
