//! Steps that add one operator, with whatever it needs.

use std::sync::Arc;

use tachylite_ir::ScalarOp::*;
use tachylite_ir::{
    Conv, ConvLayout, DType, Dim, Module, Norm, Op, Padding, Reduction, Scalar, Shape, Slice,
    TensorType, ValueId, Window,
};

use crate::builder::{Builder, Step, least};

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
fn reshape(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    let axis = builder.axis_of(x)?;
    let mut shape = builder.shape(x).0;
    match builder.random.u32(0..5) {
        0 | 1 if axis > 0 => shape[axis - 1] = shape.remove(axis) * &shape[axis - 1],
        2 if axis > 0 => shape.swap(axis - 1, axis),
        _ if shape.len() < 5 => {
            let factors = [1, 2, 3, 4]
                .map(Dim::from)
                .into_iter()
                .chain([builder.size()]);
            let splits = factors.filter_map(|inner| Some([shape[axis].div_exact(&inner)?, inner]));
            let split = builder.choose(&splits.collect::<Vec<_>>());
            shape.splice(axis..=axis, split);
        }
        _ => shape.retain(|size| *size != 1),
    }
    builder.reshape(x, shape)
}

fn transpose(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.rank() > 1)?;
    let mut permutation: Vec<_> = (0..builder.rank(x)).collect();
    builder.random.shuffle(&mut permutation);
    builder.transpose(x, &permutation)
}

fn broadcast(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.rank() < 5)?;
    let mut shape = builder.shape(x).0;
    let axis = builder.random.usize(..=shape.len());
    shape.insert(axis, Dim::ONE);
    let widened = builder.reshape(x, shape.clone())?;
    let size = builder.size();
    builder.broadcast(widened, &Shape(shape).with(axis, size))
}

fn slice(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    let axis = builder.axis_of(x)?;
    let size = builder.shape(x)[axis].clone();
    let skipped = builder.random.i64(0..=least(&size).min(3));
    let stride = builder.choose(&[1, 1, 1, 2, 3]);
    let length = match least(&size) > skipped && builder.chance(0.3) {
        true => Dim::ONE,
        false => (&size - skipped).div_ceil(stride),
    };
    let (start, step) = match builder.chance(0.25) {
        true => (size - 1 - skipped, -stride),
        false => (skipped.into(), stride),
    };
    let slice = Slice {
        axis,
        start,
        length,
        step,
    };
    builder.add(Op::Slice(slice), &[x])
}

fn unary(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    let op = builder.choose(match builder.dtype(x) {
        DType::Bool => &[Not],
        dtype if dtype.is_integer() => &[Neg, Abs, Sign, Not],
        _ => &[
            Neg, Abs, Sign, Floor, Ceil, Round, Exp, Sin, Cos, Atan, Tanh, Erf, Sigmoid, Gelu,
            GeluTanh,
        ],
    });
    builder.add(op, &[x])
}

fn binary(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    let y = builder.partner(builder.dtype(x), x)?;
    let op = builder.choose(match builder.dtype(x) {
        DType::Bool => &[And, Or, Xor, Equal],
        dtype if dtype.is_integer() => &[Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Less],
        _ => &[Add, Add, Add, Sub, Mul, Mul, Min, Max],
    });
    builder.either_way(op, x, y)
}

/// Includes the neutral operands that simplification looks for, on either side.
fn with_number(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.dtype != DType::Bool)?;
    let number = builder.choose(&[0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 0.3]);
    let number = builder.number(number, x)?;
    let op = builder.choose(&[Add, Sub, Mul, Min, Max]);
    let operands = builder.choose(&[[x, number], [number, x]]);
    builder.add(op, &operands)
}

/// The operators with a pole or an edge, on operands of at least 1.
fn quotient(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(0..=5)?;
    let y = builder.partner(builder.dtype(x), x)?;
    let magnitude = builder.add(Abs, &[y])?;
    let large = builder.with_number(Add, magnitude, 1.0)?;
    let result = match builder.choose(&[Div, Sqrt, Rsqrt, Log, Pow]) {
        Div => builder.add(Div, &[x, large])?,
        Pow => {
            let exponent = builder.choose(&[2.0, 1.0, 0.5, -0.5, -1.0, 1.5]);
            builder.with_number(Pow, large, exponent)?
        }
        op => builder.add(op, &[large])?,
    };
    let either = builder.accuracy(x).either(builder.accuracy(large));
    let bound = either.times(either);
    Some(builder.vouch(result, bound.through(bound.size, 1.0, builder.dtype(x))))
}

fn select(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    let (dtype, other) = (builder.dtype(x), builder.partner(builder.dtype(x), x)?);
    let is_comparable = [x, other].map(|side| builder.accuracy(side).is_exact()) == [true; 2];
    let mut condition = match is_comparable && dtype != DType::Bool {
        true => {
            let comparison = builder.choose(&[Less, LessEqual, Equal]);
            builder.add(comparison, &[x, other])?
        }
        false => builder.partner(DType::Bool, x)?,
    };
    if builder.chance(0.3) {
        condition = builder.add(Not, &[condition])?;
    }
    let otherwise = builder.partner(dtype, x)?;
    builder.add(Select, &[condition, x, otherwise])
}

/// A cast, and often the one back, which may not be dropped if the first lost something.
fn cast(builder: &mut Builder) -> Option<ValueId> {
    use DType::*;
    let x = builder.any()?;
    let dtype = builder.choose(&[F32, F32, F32, F16, F16, BF16, F64, I32, I64, I8, U8, Bool]);
    let cast = builder.add(Cast(dtype), &[x])?;
    match builder.chance(0.5) {
        true => builder.add(Cast(builder.dtype(x)), &[cast]),
        false => Some(cast),
    }
}

/// Adds positions along an axis, or its size.
fn count(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.dtype != DType::Bool)?;
    let (axis, shape, dtype) = (builder.axis_of(x)?, builder.shape(x), builder.dtype(x));
    let (ones, length) = (Shape(vec![Dim::ONE; shape.len()]), shape[axis].clone());
    let (numbers, own) = if builder.chance(0.7) {
        let own = ones.with(axis, &length);
        (builder.add(Op::Iota { dtype, length }, &[])?, own)
    } else {
        let size = builder.add(Op::DimValue(length), &[])?;
        (builder.add(Cast(dtype), &[size])?, ones)
    };
    let numbers = builder.reshape(numbers, own.0)?;
    builder.spread(Add, x, numbers)
}

fn concat(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    let (axis, shape, dtype) = (builder.axis_of(x)?, builder.shape(x), builder.dtype(x));
    let mut parts = vec![x];
    for _ in 0..builder.choose(&[0, 1, 1, 1, 2, 3, 9]) {
        let part = if builder.chance(0.6) {
            builder.partner(dtype, x)?
        } else {
            let size = if builder.chance(0.1) {
                Dim::ZERO
            } else {
                builder.size()
            };
            builder.fresh(dtype, shape.with(axis, size))?
        };
        let is_computed = dtype != DType::Bool && builder.chance(0.5);
        parts.push(if is_computed {
            builder.add(Abs, &[part])?
        } else {
            part
        });
    }
    builder.random.shuffle(&mut parts);
    builder.add(Op::Concat { axis }, &parts)
}

fn ends(builder: &mut Builder, widest: usize) -> Padding {
    Padding {
        before: builder.random.usize(..=widest).into(),
        after: builder.random.usize(..=widest).into(),
    }
}

/// Pads the axes from `first` on.
pub fn pad_from(builder: &mut Builder, x: ValueId, first: usize) -> Option<ValueId> {
    let padding = (0..builder.rank(x)).map(|axis| match axis >= first && builder.chance(0.6) {
        true => ends(builder, 2),
        false => Padding::NONE,
    });
    let padding = padding.collect();
    let value = Scalar::from_f64(builder.dtype(x), builder.choose(&[0.0, 0.0, 1.0]));
    builder.add(Op::Pad { padding, value }, &[x])
}

fn pad(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.any()?;
    pad_from(builder, x, 0)
}

/// The indices may be negative or out of range.
fn gather(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.rank() < 5)?;
    let axis = builder.axis_of(x)?;
    let shape = (0..builder.choose(&[0, 1, 1, 2])).map(|_| builder.size());
    let (shape, dtype) = (shape.collect(), builder.choose(&[DType::I32, DType::I64]));
    let indices = builder.fresh(dtype, shape)?;
    builder.add(Op::Gather { axis }, &[x, indices])
}

fn scatter(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(1..=4)?;
    let rows = builder.size();
    let indices = builder.fresh(DType::I64, Shape::new([&rows]))?;
    let updates = builder.fresh(builder.dtype(x), builder.shape(x).with(0, rows))?;
    let combine = builder.choose(&[None, Some(Reduction::Sum), Some(Reduction::Max)]);
    builder.add(Op::Scatter { combine }, &[x, indices, updates])
}

fn reduce(builder: &mut Builder) -> Option<ValueId> {
    use Reduction::{Max, Mean, Min, Sum};
    let x = builder.pick(|ty, _| ty.dtype != DType::Bool && ty.rank() > 0)?;
    let (reduction, shape) = (builder.choose(&[Sum, Mean, Min, Max]), builder.shape(x));
    let mut axes: Vec<_> = (0..shape.len()).collect();
    axes.retain(|&axis| builder.chance(0.4) && (reduction == Sum || least(&shape[axis]) > 0));
    let kept = (axes.iter()).fold(shape, |kept, &axis| kept.with(axis, 1));
    let reduced = builder.add(Op::Reduce { reduction, axes }, &[x])?;
    if builder.chance(0.5) {
        return Some(reduced);
    }
    let kept = builder.reshape(reduced, kept.0)?;
    builder.spread(Sub, x, kept)
}

/// A window that fits an axis of this size, and whose every place has a tap inside it.
fn window(builder: &mut Builder, size: &Dim, dilation: usize) -> Window {
    let taps = builder.choose(&[1, 2, 3, 3, 3, 5]);
    let mut window = Window {
        size: taps,
        stride: builder.choose(&[1, 1, 1, 2, 3]),
        dilation,
        padding: ends(builder, taps / 2),
    };
    while least(&window.output_size(size)) < 1 {
        window.size -= 1;
        window.padding = ends(builder, window.size / 2);
    }
    window
}

fn pool(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(1..=5)?;
    let shape = builder.shape(x);
    let windows = shape.iter().map(|size| match builder.chance(0.5) {
        true => window(builder, size, 1),
        false => Window::UNIT,
    });
    let windows = windows.collect();
    let reduction = builder.choose(&[Reduction::Sum, Reduction::Max]);
    builder.add(Op::WindowReduce { reduction, windows }, &[x])
}

fn scan(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, _| ty.dtype != DType::Bool && ty.rank() > 0)?;
    let reduction = builder.choose(&[Reduction::Sum, Reduction::Min, Reduction::Max]);
    builder.add(Op::Scan { reduction }, &[x])
}

fn top_k(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.pick(|ty, accuracy| ty.dtype != DType::Bool && accuracy.is_exact())?;
    let size = builder.shape(x).last()?.clone();
    let count = builder.choose(&[least(&size).min(1).into(), least(&size).min(3).into(), size]);
    let largest = builder.chance(0.5);
    builder.add(Op::TopK { count, largest }, &[x])
}

fn rows(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(1..=5)?;
    let epsilon = 0.25_f32.into();
    let [layer, rms] = [Norm::Layer, Norm::Rms].map(|norm| Op::Normalize { norm, epsilon });
    let op = builder.choose(&[Op::Softmax, layer, rms]);
    builder.add(op, &[x])
}

fn matmul(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(2..=4)?;
    let (shape, last) = (builder.shape(x), builder.rank(x) - 1);
    let mut swapped: Vec<_> = (0..=last).collect();
    swapped.swap(last - 1, last);
    let (dtype, size) = (builder.dtype(x), builder.size());
    let right = match builder.random.u32(0..5) {
        0 => {
            let partner = builder.partner(dtype, x)?;
            builder.transpose(partner, &swapped)?
        }
        1 => {
            let left = shape.with(last - 1, size).with(last, &shape[last - 1]);
            let left = builder.fresh(dtype, left)?;
            return builder.matmul(left, x);
        }
        2 => {
            let mut own = vec![Dim::ONE; last - 1];
            own.extend([shape[last].clone(), size.clone()]);
            let shared = builder.fresh(dtype, Shape(own))?;
            builder.broadcast(shared, &shape.with(last - 1, &shape[last]).with(last, size))?
        }
        _ => builder.fresh(dtype, Shape::new([&shape[last], &size]))?,
    };
    builder.matmul(x, right)
}

/// Convolves a value of rank 3 to 5, whose channels must be a constant.
pub fn convolve(builder: &mut Builder, x: ValueId, layout: ConvLayout) -> Option<ValueId> {
    let (shape, dtype) = (builder.shape(x), builder.dtype(x));
    let channel_axis = layout.channel_axis(shape.len());
    let channels = shape[channel_axis].as_constant()? as usize;
    let groups = builder.choose(&[1, 1, 1, 2, channels]);
    let outputs = match groups {
        1 => builder.constant_size(),
        _ => groups * builder.choose(&[1, 1, 2]),
    };
    let mut kernel = (shape.with(0, outputs)).with(channel_axis, channels / groups);
    let mut windows = Vec::new();
    for axis in layout.spatial_axes(shape.len()) {
        let dilation = builder.choose(&[1, 1, 1, 2]);
        let window = window(builder, &shape[axis], dilation);
        kernel = kernel.with(axis, window.size);
        windows.push(window);
    }
    let weights = match builder.chance(0.85) {
        true => builder.weights(dtype, &kernel)?,
        false => builder.parameter(dtype, kernel)?,
    };
    let conv = Conv {
        windows,
        groups,
        layout,
        accumulator: dtype.accumulator(),
    };
    builder.add(Op::Conv(conv), &[x, weights])
}

fn conv(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(3..=5)?;
    let layout = match builder.chance(0.8) {
        true => ConvLayout::ChannelsFirst,
        false => ConvLayout::ChannelsLast,
    };
    convolve(builder, x, layout)
}

/// An `if` or a `loop` whose modules each apply one function with a slope of at most 1.
fn control(builder: &mut Builder) -> Option<ValueId> {
    let x = builder.floats(0..=5)?;
    let ty = TensorType::new(builder.dtype(x), builder.shape(x).iter());
    let is_loop = builder.chance(0.5);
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
    let condition = builder.fresh(DType::Bool, Shape::default())?;
    let tuple = if is_loop {
        let trips = builder.fresh(DType::I64, Shape::default())?;
        let body = body("body", Tanh)?;
        builder.add(Op::Loop { body }, &[trips, condition, x])?
    } else {
        let (then_branch, else_branch) = (body("then", Tanh)?, body("else", Neg)?);
        let branches = Op::If {
            then_branch,
            else_branch,
        };
        builder.add(branches, &[condition, x])?
    };
    let result = builder.add(Op::GetTupleElem { index: 0 }, &[tuple])?;
    let accuracy = builder.accuracy(x);
    Some(builder.vouch(result, accuracy.through(accuracy.size, 1.0, ty.dtype)))
}
