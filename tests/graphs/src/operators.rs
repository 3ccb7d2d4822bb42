//! Steps that add one operator, with whatever it needs.

use std::sync::Arc;

use tachylite_ir::ScalarOp::*;
use tachylite_ir::{
    Conv, ConvLayout, DType, Dim, Module, Norm, Op, Padding, Reduction, Scalar, Shape, Slice,
    TensorType, ValueId, Window,
};

use crate::draft::{Draft, Step, least};

/// A step that is listed twice is taken twice as often.
#[rustfmt::skip]
pub const ALL: &[Step] = &[
    reshape, reshape, transpose, transpose, broadcast, slice, slice,
    unary, unary, binary, binary, binary, with_number, quotient, select, cast, count,
    concat, concat, pad, gather, scatter,
    reduce, reduce, pool, scan, top_k, rows,
    matmul, matmul, conv, conv, control,
];

/// Merges two axes, splits one, adds one of size 1, or swaps two sizes.
fn reshape(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    let axis = draft.axis_of(x)?;
    let mut shape = draft.shape(x).0;
    match draft.random.u32(0..5) {
        0 | 1 if axis > 0 => shape[axis - 1] = shape.remove(axis) * &shape[axis - 1],
        2 if axis > 0 => shape.swap(axis - 1, axis),
        _ if shape.len() < 5 => {
            let factors = [1, 2, 3, 4]
                .map(Dim::from)
                .into_iter()
                .chain([draft.size()]);
            let splits = factors.filter_map(|inner| Some([shape[axis].div_exact(&inner)?, inner]));
            let split = draft.choose(&splits.collect::<Vec<_>>());
            shape.splice(axis..=axis, split);
        }
        _ => shape.retain(|size| *size != 1),
    }
    draft.reshape(x, shape)
}

fn transpose(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.rank() > 1)?;
    let mut permutation: Vec<_> = (0..draft.rank(x)).collect();
    draft.random.shuffle(&mut permutation);
    draft.transpose(x, &permutation)
}

fn broadcast(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.rank() < 5)?;
    let mut shape = draft.shape(x).0;
    let axis = draft.random.usize(..=shape.len());
    shape.insert(axis, Dim::ONE);
    let widened = draft.reshape(x, shape.clone())?;
    let size = draft.size();
    draft.broadcast(widened, &Shape(shape).with(axis, size))
}

fn slice(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    let axis = draft.axis_of(x)?;
    let size = draft.shape(x)[axis].clone();
    let skipped = draft.random.i64(0..=least(&size).min(3));
    let stride = draft.choose(&[1, 1, 1, 2, 3]);
    let length = match least(&size) > skipped && draft.chance(0.3) {
        true => Dim::ONE,
        false => (&size - skipped).div_ceil(stride),
    };
    let (start, step) = match draft.chance(0.25) {
        true => (size - 1 - skipped, -stride),
        false => (skipped.into(), stride),
    };
    let slice = Slice {
        axis,
        start,
        length,
        step,
    };
    draft.add(Op::Slice(slice), &[x])
}

fn unary(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    let op = draft.choose(match draft.dtype(x) {
        DType::Bool => &[Not],
        dtype if dtype.is_integer() => &[Neg, Abs, Sign, Not],
        _ => &[
            Neg, Abs, Sign, Floor, Ceil, Round, Exp, Sin, Cos, Atan, Tanh, Erf, Sigmoid, Gelu,
            GeluTanh,
        ],
    });
    draft.add(op, &[x])
}

fn binary(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    let y = draft.partner(draft.dtype(x), x)?;
    let op = draft.choose(match draft.dtype(x) {
        DType::Bool => &[And, Or, Xor, Equal],
        dtype if dtype.is_integer() => &[Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Less],
        _ => &[Add, Add, Add, Sub, Mul, Mul, Min, Max],
    });
    draft.either_way(op, x, y)
}

/// Includes the neutral operands that simplification looks for, on either side.
fn with_number(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.dtype != DType::Bool)?;
    let number = draft.choose(&[0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 0.3]);
    let number = draft.number(number, x)?;
    let op = draft.choose(&[Add, Sub, Mul, Min, Max]);
    let operands = draft.choose(&[[x, number], [number, x]]);
    draft.add(op, &operands)
}

/// The operators with a pole or an edge, on operands of at least 1.
fn quotient(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(0..=5)?;
    let y = draft.partner(draft.dtype(x), x)?;
    let magnitude = draft.add(Abs, &[y])?;
    let large = draft.with_number(Add, magnitude, 1.0)?;
    let result = match draft.choose(&[Div, Sqrt, Rsqrt, Log, Pow]) {
        Div => draft.add(Div, &[x, large])?,
        Pow => {
            let exponent = draft.choose(&[2.0, 1.0, 0.5, -0.5, -1.0, 1.5]);
            draft.with_number(Pow, large, exponent)?
        }
        op => draft.add(op, &[large])?,
    };
    let either = draft.accuracy(x).either(draft.accuracy(large));
    let bound = either.times(either);
    Some(draft.vouch(result, bound.through(bound.size, 1.0, draft.dtype(x))))
}

fn select(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    let (dtype, other) = (draft.dtype(x), draft.partner(draft.dtype(x), x)?);
    let is_comparable = [x, other].map(|side| draft.accuracy(side).is_exact()) == [true; 2];
    let mut condition = match is_comparable && dtype != DType::Bool {
        true => {
            let comparison = draft.choose(&[Less, LessEqual, Equal]);
            draft.add(comparison, &[x, other])?
        }
        false => draft.partner(DType::Bool, x)?,
    };
    if draft.chance(0.3) {
        condition = draft.add(Not, &[condition])?;
    }
    let otherwise = draft.partner(dtype, x)?;
    draft.add(Select, &[condition, x, otherwise])
}

/// A cast, and often the one back, which may not be dropped if the first lost something.
fn cast(draft: &mut Draft) -> Option<ValueId> {
    use DType::*;
    let x = draft.any()?;
    let dtype = draft.choose(&[F32, F32, F32, F16, F16, BF16, F64, I32, I64, I8, U8, Bool]);
    let cast = draft.add(Cast(dtype), &[x])?;
    match draft.chance(0.5) {
        true => draft.add(Cast(draft.dtype(x)), &[cast]),
        false => Some(cast),
    }
}

/// Adds positions along an axis, or its size.
fn count(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.dtype != DType::Bool)?;
    let (axis, shape, dtype) = (draft.axis_of(x)?, draft.shape(x), draft.dtype(x));
    let (ones, length) = (Shape(vec![Dim::ONE; shape.len()]), shape[axis].clone());
    let (numbers, own) = if draft.chance(0.7) {
        let own = ones.with(axis, &length);
        (draft.add(Op::Iota { dtype, length }, &[])?, own)
    } else {
        let size = draft.add(Op::DimValue(length), &[])?;
        (draft.add(Cast(dtype), &[size])?, ones)
    };
    let numbers = draft.reshape(numbers, own.0)?;
    draft.spread(Add, x, numbers)
}

fn concat(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    let (axis, shape, dtype) = (draft.axis_of(x)?, draft.shape(x), draft.dtype(x));
    let mut parts = vec![x];
    for _ in 0..draft.choose(&[0, 1, 1, 1, 2, 3, 9]) {
        let part = if draft.chance(0.6) {
            draft.partner(dtype, x)?
        } else {
            let size = if draft.chance(0.1) {
                Dim::ZERO
            } else {
                draft.size()
            };
            draft.fresh(dtype, shape.with(axis, size))?
        };
        let is_computed = dtype != DType::Bool && draft.chance(0.5);
        parts.push(if is_computed {
            draft.add(Abs, &[part])?
        } else {
            part
        });
    }
    draft.random.shuffle(&mut parts);
    draft.add(Op::Concat { axis }, &parts)
}

fn ends(draft: &mut Draft, widest: usize) -> Padding {
    Padding {
        before: draft.random.usize(..=widest).into(),
        after: draft.random.usize(..=widest).into(),
    }
}

/// Pads the axes from `first` on.
pub fn pad_from(draft: &mut Draft, x: ValueId, first: usize) -> Option<ValueId> {
    let padding = (0..draft.rank(x)).map(|axis| match axis >= first && draft.chance(0.6) {
        true => ends(draft, 2),
        false => Padding::NONE,
    });
    let padding = padding.collect();
    let value = Scalar::from_f64(draft.dtype(x), draft.choose(&[0.0, 0.0, 1.0]));
    draft.add(Op::Pad { padding, value }, &[x])
}

fn pad(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.any()?;
    pad_from(draft, x, 0)
}

/// The indices may be negative or out of range.
fn gather(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.rank() < 5)?;
    let axis = draft.axis_of(x)?;
    let shape = (0..draft.choose(&[0, 1, 1, 2])).map(|_| draft.size());
    let (shape, dtype) = (shape.collect(), draft.choose(&[DType::I32, DType::I64]));
    let indices = draft.fresh(dtype, shape)?;
    draft.add(Op::Gather { axis }, &[x, indices])
}

fn scatter(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(1..=4)?;
    let rows = draft.size();
    let indices = draft.fresh(DType::I64, Shape::new([&rows]))?;
    let updates = draft.fresh(draft.dtype(x), draft.shape(x).with(0, rows))?;
    let combine = draft.choose(&[None, Some(Reduction::Sum), Some(Reduction::Max)]);
    draft.add(Op::Scatter { combine }, &[x, indices, updates])
}

fn reduce(draft: &mut Draft) -> Option<ValueId> {
    use Reduction::{Max, Mean, Min, Sum};
    let x = draft.pick(|ty, _| ty.dtype != DType::Bool && ty.rank() > 0)?;
    let (reduction, shape) = (draft.choose(&[Sum, Mean, Min, Max]), draft.shape(x));
    let mut axes: Vec<_> = (0..shape.len()).collect();
    axes.retain(|&axis| draft.chance(0.4) && (reduction == Sum || least(&shape[axis]) > 0));
    let kept = (axes.iter()).fold(shape, |kept, &axis| kept.with(axis, 1));
    let reduced = draft.add(Op::Reduce { reduction, axes }, &[x])?;
    if draft.chance(0.5) {
        return Some(reduced);
    }
    let kept = draft.reshape(reduced, kept.0)?;
    draft.spread(Sub, x, kept)
}

/// A window that fits an axis of this size, and whose every place has a tap inside it.
fn window(draft: &mut Draft, size: &Dim, dilation: usize) -> Window {
    let taps = draft.choose(&[1, 2, 3, 3, 3, 5]);
    let mut window = Window {
        size: taps,
        stride: draft.choose(&[1, 1, 1, 2, 3]),
        dilation,
        padding: ends(draft, taps / 2),
    };
    while least(&window.output_size(size)) < 1 {
        window.size -= 1;
        window.padding = ends(draft, window.size / 2);
    }
    window
}

fn pool(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(1..=5)?;
    let shape = draft.shape(x);
    let windows = shape.iter().map(|size| match draft.chance(0.5) {
        true => window(draft, size, 1),
        false => Window::UNIT,
    });
    let windows = windows.collect();
    let reduction = draft.choose(&[Reduction::Sum, Reduction::Max]);
    draft.add(Op::WindowReduce { reduction, windows }, &[x])
}

fn scan(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, _| ty.dtype != DType::Bool && ty.rank() > 0)?;
    let reduction = draft.choose(&[Reduction::Sum, Reduction::Min, Reduction::Max]);
    draft.add(Op::Scan { reduction }, &[x])
}

fn top_k(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.pick(|ty, accuracy| ty.dtype != DType::Bool && accuracy.is_exact())?;
    let size = draft.shape(x).last()?.clone();
    let count = draft.choose(&[least(&size).min(1).into(), least(&size).min(3).into(), size]);
    let largest = draft.chance(0.5);
    draft.add(Op::TopK { count, largest }, &[x])
}

fn rows(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(1..=5)?;
    let epsilon = 0.25_f32.into();
    let [layer, rms] = [Norm::Layer, Norm::Rms].map(|norm| Op::Normalize { norm, epsilon });
    let op = draft.choose(&[Op::Softmax, layer, rms]);
    draft.add(op, &[x])
}

fn matmul(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(2..=4)?;
    let (shape, last) = (draft.shape(x), draft.rank(x) - 1);
    let mut swapped: Vec<_> = (0..=last).collect();
    swapped.swap(last - 1, last);
    let (dtype, size) = (draft.dtype(x), draft.size());
    let right = match draft.random.u32(0..5) {
        0 => {
            let partner = draft.partner(dtype, x)?;
            draft.transpose(partner, &swapped)?
        }
        1 => {
            let left = shape.with(last - 1, size).with(last, &shape[last - 1]);
            let left = draft.fresh(dtype, left)?;
            return draft.matmul(left, x);
        }
        2 => {
            let mut own = vec![Dim::ONE; last - 1];
            own.extend([shape[last].clone(), size.clone()]);
            let shared = draft.fresh(dtype, Shape(own))?;
            draft.broadcast(shared, &shape.with(last - 1, &shape[last]).with(last, size))?
        }
        _ => draft.fresh(dtype, Shape::new([&shape[last], &size]))?,
    };
    draft.matmul(x, right)
}

/// Convolves a value of rank 3 to 5, whose channels must be a constant.
pub fn convolve(draft: &mut Draft, x: ValueId, layout: ConvLayout) -> Option<ValueId> {
    let (shape, dtype) = (draft.shape(x), draft.dtype(x));
    let channel_axis = layout.channel_axis(shape.len());
    let channels = shape[channel_axis].as_constant()? as usize;
    let groups = draft.choose(&[1, 1, 1, 2, channels]);
    let outputs = match groups {
        1 => draft.constant_size(),
        _ => groups * draft.choose(&[1, 1, 2]),
    };
    let mut kernel = (shape.with(0, outputs)).with(channel_axis, channels / groups);
    let mut windows = Vec::new();
    for axis in layout.spatial_axes(shape.len()) {
        let dilation = draft.choose(&[1, 1, 1, 2]);
        let window = window(draft, &shape[axis], dilation);
        kernel = kernel.with(axis, window.size);
        windows.push(window);
    }
    let weights = match draft.chance(0.85) {
        true => draft.weights(dtype, &kernel)?,
        false => draft.parameter(dtype, kernel)?,
    };
    let conv = Conv {
        windows,
        groups,
        layout,
        accumulator: dtype.accumulator(),
    };
    draft.add(Op::Conv(conv), &[x, weights])
}

fn conv(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(3..=5)?;
    let layout = match draft.chance(0.8) {
        true => ConvLayout::ChannelsFirst,
        false => ConvLayout::ChannelsLast,
    };
    convolve(draft, x, layout)
}

/// An `if` or a `loop` whose modules each apply one function with a slope of at most 1.
fn control(draft: &mut Draft) -> Option<ValueId> {
    let x = draft.floats(0..=5)?;
    let ty = TensorType::new(draft.dtype(x), draft.shape(x).iter());
    let is_loop = draft.chance(0.5);
    let body = |name: &str, op| {
        let mut module = Module::new(name);
        let mut outputs = Vec::new();
        if is_loop {
            (module.parameter("trip", TensorType::new(DType::I64, Shape::default().iter())))
                .ok()?;
            let go_on = Op::Literal(Scalar::from(true).into());
            outputs.push(module.add(go_on, &[]).ok()?);
        }
        let input = module.parameter("x", ty.clone()).ok()?;
        outputs.push(module.add(Op::Elementwise(op), &[input]).ok()?);
        module.set_outputs(&outputs).ok()?;
        Some(Arc::new(module))
    };
    let condition = draft.fresh(DType::Bool, Shape::default())?;
    let tuple = if is_loop {
        let trips = draft.fresh(DType::I64, Shape::default())?;
        let body = body("body", Tanh)?;
        draft.add(Op::Loop { body }, &[trips, condition, x])?
    } else {
        let (then_branch, else_branch) = (body("then", Tanh)?, body("else", Neg)?);
        let branches = Op::If {
            then_branch,
            else_branch,
        };
        draft.add(branches, &[condition, x])?
    };
    let result = draft.add(Op::GetTupleElem { index: 0 }, &[tuple])?;
    let accuracy = draft.accuracy(x);
    Some(draft.vouch(result, accuracy.through(accuracy.size, 1.0, ty.dtype)))
}
