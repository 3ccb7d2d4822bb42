//! Steps that spell out what the passes look for, and sometimes a near miss of it.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use tachylite_ir::Reduction::{Max, Mean, Sum};
use tachylite_ir::ScalarOp::{self, Add, Div, Equal, Erf, Exp, Less, Mul, Neg, Pow, Rsqrt};
use tachylite_ir::ScalarOp::{Select, Sigmoid, Sqrt, Sub, Tanh};
use tachylite_ir::{ConvLayout, DType, Dim, Norm, Op, Scalar, Shape, Tensor, ValueId};

use crate::accuracy::Accuracy;
use crate::draft::{Draft, Step, least};
use crate::operators::{convolve, pad_from};

#[rustfmt::skip]
pub const ALL: &[Step] = &[
    gelu, normalization, normalization, softmax, attention, attention, attention, dense, dense,
    conv_block, conv_block, branches, group_norm, rotary, regular_gather, first_token,
];

/// The constant of a formula, or now and then one that must keep it from being recognised.
fn nearly(draft: &mut Draft, constant: f64) -> f64 {
    constant * if draft.chance(0.1) { 1.1 } else { 1.0 }
}

fn gelu(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, accuracy| ty.dtype.is_float() && accuracy.size < 30.0)?;
    let step = if draft.chance(0.5) {
        let (op, constant) = draft.choose(&[(Div, SQRT_2), (Mul, FRAC_1_SQRT_2)]);
        let constant = nearly(draft, constant);
        let scaled = draft.with_number(op, x, constant)?;
        draft.add(Erf, &[scaled])?
    } else {
        let cube = draft.with_number(Pow, x, 3.0)?;
        let coefficient = nearly(draft, 0.044715);
        let cubic = draft.with_number(Mul, cube, coefficient)?;
        let sum = draft.either_way(Add, x, cubic)?;
        let scaled = draft.with_number(Mul, sum, FRAC_2_PI.sqrt())?;
        draft.add(Tanh, &[scaled])?
    };
    let mut factors = [x, draft.with_number(Add, step, 1.0)?, draft.number(0.5, x)?];
    draft.random.shuffle(&mut factors);
    let partial = draft.add(Mul, &factors[..2])?;
    let result = draft.either_way(Mul, partial, factors[2])?;
    let accuracy = draft.accuracy(x);
    Some(draft.vouch(
        result,
        accuracy.through(2.0 * accuracy.size, 1.5, draft.dtype(x)),
    ))
}

/// An axis for rows, most often the last, and one that is nearly always the same.
fn row_axes(draft: &mut Draft, x: ValueId) -> Option<[usize; 2]> {
    let (any, other, last) = (draft.axis_of(x)?, draft.axis_of(x)?, draft.rank(x) - 1);
    let axis = draft.choose(&[any, last]);
    Some([axis, if draft.chance(0.15) { other } else { axis }])
}

fn normalization(draft: &mut Draft) -> Option<ValueId> {
    const EPSILON: f64 = 0.25;
    let x = draft.floats(1..=4)?;
    let [axis, mean_axis] = row_axes(draft, x)?;
    let mut rows = x;
    if draft.chance(0.7) {
        let mean = draft.per_row(Mean, x, mean_axis)?;
        rows = draft.spread(Sub, x, mean)?;
    }
    let squares = match draft.chance(0.5) {
        true => draft.with_number(Pow, rows, 2.0)?,
        false => draft.add(Mul, &[rows, rows])?,
    };
    let variance = draft.per_row(Mean, squares, axis)?;
    let padded = draft.with_number(Add, variance, EPSILON)?;
    let (op, scale) = match draft.random.u32(0..4) {
        0 => (Div, draft.add(Sqrt, &[padded])?),
        1 => (Mul, draft.add(Rsqrt, &[padded])?),
        2 => (Mul, draft.with_number(Pow, padded, -0.5)?),
        _ => {
            let (one, root) = (draft.number(1.0, padded)?, draft.add(Sqrt, &[padded])?);
            (Mul, draft.add(Div, &[one, root])?)
        }
    };
    let result = draft.spread(op, rows, scale)?;
    draft.vouch(
        result,
        draft.accuracy(rows).normalized(EPSILON, draft.dtype(x)),
    );
    affine(draft, result, axis)
}

/// A scale and a shift along an axis, each there most of the time.
fn affine(draft: &mut Draft, mut x: ValueId, axis: usize) -> Option<ValueId> {
    for op in [Mul, Add] {
        if draft.chance(0.7) {
            let weights = draft.along(axis, x)?;
            x = draft.either_way(op, x, weights)?;
        }
    }
    Some(x)
}

fn softmax(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, accuracy| {
        ty.dtype.is_float() && least(&ty.shape.count()) > 0 && accuracy.size < 4.5
    })?;
    let [axis, max_axis] = row_axes(draft, x)?;
    let largest = draft.per_row(Max, x, max_axis)?;
    let shifted = draft.spread(Sub, x, largest)?;
    let weights = draft.add(Exp, &[shifted])?;
    let total = draft.per_row(Sum, weights, axis)?;
    let result = draft.spread(Div, weights, total)?;
    Some(draft.vouch(result, draft.accuracy(shifted).softmax(draft.dtype(x))))
}

/// `x * weights`, and most often a bias.
fn project(draft: &mut Draft, x: ValueId, width: usize) -> Option<ValueId> {
    let shape = Shape::new([draft.shape(x).last()?.clone(), width.into()]);
    let weights = draft.weights(draft.dtype(x), &shape)?;
    let product = draft.matmul(x, weights)?;
    if draft.chance(0.2) {
        return Some(product);
    }
    let bias = draft.along(draft.rank(x) - 1, product)?;
    draft.either_way(Add, product, bias)
}

fn activate(draft: &mut Draft, x: ValueId) -> Option<ValueId> {
    match draft.random.u32(0..4) {
        0 => Some(x),
        1 => draft.add(Tanh, &[x]),
        2 => draft.with_number(ScalarOp::Max, x, 0.0),
        _ => {
            let gate = draft.add(Sigmoid, &[x])?;
            draft.either_way(Mul, x, gate)
        }
    }
}

/// Several layers on one input.
fn dense(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(2..=4)?;
    let mut last = None;
    for _ in 0..draft.random.u32(1..4) {
        let width = draft.constant_size();
        let projected = project(draft, x, width)?;
        let scaled = draft.with_number(Mul, projected, 0.125)?;
        last = match draft.chance(0.5) {
            true => activate(draft, scaled),
            false => draft.reshape(projected, [draft.shape(projected).count()]),
        };
    }
    last
}

/// Hides or biases scores in one of the ways that exporters do, or not at all.
fn mask(draft: &mut Draft, scores: ValueId) -> Option<ValueId> {
    let (dtype, accuracy) = (draft.dtype(scores), draft.accuracy(scores));
    let lowest = match dtype {
        DType::F16 => -8.0,
        _ => draft.choose(&[f32::MIN.into(), -1e9, -8.0]),
    };
    let (masked, added) = match draft.random.u32(0..4) {
        0 => return Some(scores),
        1 => {
            let bias = draft.partner(dtype, scores)?;
            (draft.either_way(Add, scores, bias)?, draft.accuracy(bias))
        }
        _ => {
            let (is_seen, lowest) = (
                draft.partner(DType::Bool, scores)?,
                draft.number(lowest, scores)?,
            );
            let masked = draft.add(Select, &[is_seen, scores, lowest])?;
            (masked, Accuracy::exact(8.0, 1.0))
        }
    };
    // A hidden score has no weight, so for the softmax it is as good as any small one.
    draft.vouch_privately(masked, accuracy.plus(added));
    Some(masked)
}

fn attention(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(3..=3)?;
    let x = draft.add(Tanh, &[x])?;
    let [batch, length, _] = <[Dim; 3]>::try_from(draft.shape(x).0).ok()?;
    let (heads, depth) = (draft.choose(&[1, 2, 4]), draft.choose(&[2, 3, 8, 16, 32]));
    let shared_heads = draft.choose(&[heads, heads, 1, heads.min(2)]);
    let split = |draft: &mut Draft, count: usize, scale: Option<f64>| {
        let mut projected = project(draft, x, count * depth)?;
        if let Some(scale) = scale {
            projected = draft.with_number(Mul, projected, scale)?;
        }
        let shape = [
            batch.clone(),
            length.clone(),
            count.into(),
            1.into(),
            depth.into(),
        ];
        let by_head = draft.reshape(projected, shape)?;
        let moved = draft.transpose(by_head, &[0, 2, 3, 1, 4])?;
        let repeated = draft.broadcast(moved, &draft.shape(moved).with(2, heads / count))?;
        draft.reshape(
            repeated,
            [batch.clone(), heads.into(), length.clone(), depth.into()],
        )
    };
    let scale = 0.02 / (depth as f64).sqrt();
    let is_scaled_early = draft.chance(0.4);
    let mut query = split(draft, heads, is_scaled_early.then_some(scale))?;
    let mut key = split(draft, shared_heads, None)?;
    let mut values = split(draft, shared_heads, None)?;

    // Some exporters multiply stacks of matrices, and part the heads again only for the mask.
    let scores_shape = vec![batch.clone(), heads.into(), length.clone(), length.clone()];
    let is_stacked = draft.chance(0.3);
    if is_stacked {
        for operand in [&mut query, &mut key, &mut values] {
            *operand = draft.reshape(*operand, [&batch * heads, length.clone(), depth.into()])?;
        }
    }
    let key = draft.transpose(
        key,
        if is_stacked {
            &[0, 2, 1]
        } else {
            &[0, 1, 3, 2]
        },
    )?;
    let mut scores = draft.matmul(query, key)?;
    if !is_scaled_early {
        let (op, number) = draft.choose(&[(Mul, scale), (Div, scale.recip())]);
        scores = draft.with_number(op, scores, number)?;
    }
    let dtype = draft.dtype(x);
    let products = draft
        .accuracy(query)
        .times(draft.accuracy(key))
        .summed(depth as f64);
    let factor = if is_scaled_early { 1.0 } else { scale };
    draft.vouch(
        scores,
        products.through(products.size * factor, factor, dtype),
    );
    let stacked_shape = draft.shape(scores).0;
    for _ in 0..draft.random.u32(1..3) {
        let accuracy = draft.accuracy(scores);
        scores = draft.reshape(scores, scores_shape.clone())?;
        draft.vouch_privately(scores, accuracy);
        scores = mask(draft, scores)?;
    }
    let accuracy = draft.accuracy(scores);
    scores = draft.reshape(scores, stacked_shape)?;
    draft.vouch_privately(scores, accuracy);
    let mut weights = draft.add(Op::Softmax, &[scores])?;
    if draft.chance(0.3) {
        let is_number = draft.add(Equal, &[weights, weights])?;
        let zero = draft.number(0.0, weights)?;
        let guarded = draft.add(Select, &[is_number, weights, zero])?;
        weights = draft.vouch(guarded, draft.accuracy(weights));
    }
    let mixed = draft.matmul(weights, values)?;
    let by_head = [batch.clone(), heads.into(), length.clone(), depth.into()];
    let by_head = draft.reshape(mixed, by_head)?;
    let by_position = draft.transpose(by_head, &[0, 2, 1, 3])?;
    draft.reshape(by_position, [batch, length, (heads * depth).into()])
}

/// Padding, a convolution, a bias, a batch norm and an activation, each there most of the time.
fn convolve_and_activate(draft: &mut Draft, mut x: ValueId) -> Option<ValueId> {
    if draft.chance(0.3) {
        let first = draft.choose(&[1, 2, 2]);
        x = pad_from(draft, x, first)?;
    }
    let mut y = convolve(draft, x, ConvLayout::ChannelsFirst)?;
    y = draft.with_number(Mul, y, 0.125)?;
    for _ in 0..2 {
        let axis = if draft.chance(0.9) { 1 } else { 2 };
        y = affine(draft, y, axis)?;
    }
    activate(draft, y)
}

fn conv_block(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(4..=4)?;
    let x = draft.add(Tanh, &[x])?;
    convolve_and_activate(draft, x)
}

/// Layers whose results are joined along the channels, as detectors and U-nets have.
fn branches(draft: &mut Draft) -> Option<ValueId> {
    let x = conv_block(draft)?;
    let mut parts = vec![draft.add(Tanh, &[x])?];
    for _ in 0..draft.random.u32(1..4) {
        let source = draft.choose(&parts);
        let (width, moved) = (
            draft.constant_size(),
            draft.transpose(source, &[0, 2, 3, 1])?,
        );
        let projected = project(draft, moved, width)?;
        let bounded = draft.add(Tanh, &[projected])?;
        parts.push(draft.transpose(bounded, &[0, 3, 1, 2])?);
        if draft.chance(0.3) {
            parts = vec![draft.add(Op::Concat { axis: 1 }, &parts)?];
        }
    }
    let joined = draft.add(Op::Concat { axis: 1 }, &parts)?;
    convolve_and_activate(draft, joined)
}

fn group_norm(draft: &mut Draft) -> Option<ValueId> {
    let x = conv_block(draft)?;
    let shape = draft.shape(x);
    let groups = draft.choose(&[1.into(), 2.into(), shape[1].clone()]);
    let row = shape[1].div_exact(&groups)? * &shape[2] * &shape[3];
    let rows = draft.reshape(x, [shape[0].clone(), groups, row])?;
    let (norm, epsilon) = (Norm::Layer, 0.25_f32.into());
    let normalized = draft.add(Op::Normalize { norm, epsilon }, &[rows])?;
    let restored = draft.reshape(normalized, shape.0)?;
    affine(draft, restored, 1)
}

/// Swaps the two parts of an axis, negating one or not: a rotary embedding, or a roll.
fn rotary(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(1..=4)?;
    let [axis, _] = row_axes(draft, x)?;
    let size = draft.shape(x)[axis].clone();
    let cut = draft.choose(&[size.div_floor(2), size.div_floor(2), Dim::ONE]);
    let mut parts = [
        draft.narrow(x, axis, &cut, &size - &cut)?,
        draft.narrow(x, axis, 0, &cut)?,
    ];
    if draft.chance(0.7) {
        let negated = draft.random.usize(..2);
        parts[negated] = draft.add(Neg, &[parts[negated]])?;
    }
    if draft.chance(0.2) {
        parts.reverse();
    }
    let rotated = draft.add(Op::Concat { axis }, &parts)?;
    let sines = draft.partner(draft.dtype(x), x)?;
    let turned = draft.either_way(Mul, rotated, sines)?;
    draft.either_way(Add, x, turned)
}

/// Gathers at evenly spaced positions, stored or counted, which may or may not stay in range.
fn regular_gather(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.rank() < 5)?;
    let axis = draft.axis_of(x)?;
    let size = draft.shape(x)[axis].clone();
    let (start, step) = (
        draft.choose(&[0, 0, 0, 1, -1]),
        draft.choose(&[1, 1, 1, 2, -1]),
    );
    let indices = if let (Some(size), true) = (size.as_constant(), draft.chance(0.5)) {
        let repeats = draft.choose(&[1, 2, 3]);
        let positions = (0..size * repeats / i64::abs(step)).map(|at| start + at / repeats * step);
        let literal = Op::Literal(Tensor::vector(positions.collect::<Vec<_>>()).into());
        let literal = draft.add(literal, &[])?;
        draft.vouch_privately(literal, Accuracy::exact(100.0, 1.0));
        literal
    } else {
        let (dtype, other) = (DType::I64, draft.size());
        let length = draft.choose(&[size.clone(), size.div_floor(2), other]);
        let counted = draft.add(Op::Iota { dtype, length }, &[])?;
        let spaced = draft.with_number(Mul, counted, step as f64)?;
        let moved = draft.with_number(Add, spaced, start as f64)?;
        let zero = draft.number(0.0, moved)?;
        let is_negative = draft.add(Less, &[moved, zero])?;
        let turn = draft.add(Op::Literal(Scalar::from(least(&size)).into()), &[])?;
        draft.vouch_privately(turn, Accuracy::exact(least(&size) as f64, 1.0));
        let turn = draft.reshape(turn, [Dim::ONE])?;
        let wrapped = draft.spread(Add, moved, turn)?;
        draft.add(Select, &[is_negative, wrapped, moved])?
    };
    draft.add(Op::Gather { axis }, &[x, indices])
}

/// A layer of which a classifier reads one position.
fn first_token(draft: &mut Draft) -> Option<ValueId> {
    let layer = draft.choose(&[attention as Step, dense, normalization]);
    let x = layer(draft)?;
    let axis = draft.axis_of(x)?.min(1);
    let last = &draft.shape(x)[axis] - 1;
    let position = draft.choose(&[Dim::ZERO, last]);
    draft.narrow(x, axis, position, 1)
}
