//! Affine index analysis: rules for integers that are an affine function of their coordinates, such
//! as the ranges that exporters index with.
//!
//! Such a tensor is the offsets of some [`Layout`]. So its bounds are known, which eliminates bounds
//! checks and comparisons, and gathering with it is a view.

use tachylite_ir::ScalarOp::{Add, Less, LessEqual, Mul, Sub};
use tachylite_ir::{
    Allowed, Constant, DType, Dim, Layout, Mode, Module, Op, Reduction, Scalar, Slice, ValueId,
};

use crate::fold::SMALL;
use crate::rewrite::{Rewriter, Rewritten, Rule, broadcast_constant, need, splat_value};

pub(super) const RULES: &[Rule] = &[
    gather_one_position,
    gather_affine,
    scatter_everywhere,
    count_by_scan,
    fold_comparison,
    drop_check_of_affine,
    drop_check_of_constant,
];

/// How many instructions are looked through for one question.
const BUDGET: usize = 32;

/// Far from where dims saturate and integers wrap, even after one more multiplication.
const LARGEST_COEFFICIENT: u64 = 1 << 30;

/// Gathering at one known index is a slice, even if that index is negative or out of range.
fn gather_one_position(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::Gather { axis }, [data, indices])) = rewriter.parts(value));
    need!(let Op::Literal(indices) = rewriter.op(indices));
    need!(let Some(index) = indices.as_scalar().map(Scalar::to_i64));
    need!(let Some(size @ 1..) = rewriter.ty(data).shape[axis].as_constant());
    let position = if index < 0 { index + size } else { index };
    let slice = Slice::run(axis, position.clamp(0, size - 1), Dim::ONE);
    let sliced = rewriter.emit(Op::Slice(slice), &[data])?;
    rewriter.reshape(sliced, &rewriter.shape(value)).map(Some)
}

/// Gathering at evenly spaced positions, each perhaps repeated, is a slice and a broadcast.
fn gather_affine(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::Gather { axis }, [data, indices])) = rewriter.parts(value));
    need!(let Some(positions) = as_affine(rewriter, indices, &mut { BUDGET }));
    need!(let Some([lowest, highest]) = bounds(&positions));
    let shape = rewriter.shape(data);
    need!(lowest.is_never_negative() && (&shape[axis] - 1 - highest).is_never_negative());

    let modes = positions.flattened();
    let moving = modes.iter().filter(|mode| mode.stride != 0).cloned();
    let (length, step) = match &Layout::new(Dim::ZERO, [moving.collect()]).axes[0][..] {
        [] => (Dim::ONE, Some(1)),
        [mode] => (mode.size.clone(), mode.stride.as_constant()),
        _ => return Ok(None),
    };
    need!(let Some(step) = step);
    let start = positions.offset;
    let slice = Op::Slice(Slice {
        axis,
        start,
        length,
        step,
    });
    need!(rewriter.result_type(&slice, &[data]).is_ok());
    let with_modes = |size: fn(&Mode) -> Dim| {
        let sizes: Vec<_> = modes.iter().map(size).collect();
        [&shape[..axis], &sizes, &shape[axis + 1..]].concat()
    };
    let distinct = with_modes(|mode| {
        if mode.stride == 0 {
            Dim::ONE
        } else {
            mode.size.clone()
        }
    });
    let sliced = rewriter.emit(slice, &[data])?;
    let spread = rewriter.reshape(sliced, &distinct)?;
    let repeated = rewriter.broadcast(spread, &with_modes(|mode| mode.size.clone()))?;
    rewriter.reshape(repeated, &rewriter.shape(value)).map(Some)
}

/// A scatter that replaces every row in order, as an assignment to a whole slice is exported, gives its
/// updates.
fn scatter_everywhere(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::Scatter { combine: None }, [data, indices, updates])) = rewriter.parts(value));
    need!(let Some(positions) = as_affine(rewriter, indices, &mut { BUDGET }));
    need!(positions.is_contiguous() && rewriter.ty(data) == rewriter.ty(updates));
    Ok(Some(updates))
}

/// The running sum of ones, which is how exporters get positions from a mask, is a range.
fn count_by_scan(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::Scan { reduction: Reduction::Sum }, [input])) = rewriter.parts(value));
    let ty = rewriter.ty(value).clone();
    need!(ty.dtype.is_integer() && splat_value(rewriter, input).map(Scalar::to_i64) == Some(1));
    let axis = ty.rank() - 1;
    let positions = rewriter.iota(&ty.shape[axis])?;
    let counts = rewriter.with_scalar(Add, positions, 1.0)?;
    let counts = rewriter.cast(counts, ty.dtype)?;
    rewriter.along(counts, axis, &ty.shape).map(Some)
}

/// A comparison that has the same answer at every position, such as whether a count is negative.
fn fold_comparison(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::Elementwise(op @ (Less | LessEqual)), sides)) = rewriter.parts(value));
    let mut budget = BUDGET;
    need!(let [Some(left), Some(right)] = sides.map(|side| as_affine(rewriter, side, &mut budget)));
    need!(let Some([lowest, highest]) = difference(&right, &left).as_ref().and_then(bounds));
    let least_gap = i64::from(op == Less);
    let (always, never) = (lowest - least_gap, -highest + least_gap - 1);
    need!(always.is_never_negative() || never.is_never_negative());
    let answer = always.is_never_negative().into();
    rewriter.splat(answer, &rewriter.shape(value)).map(Some)
}

/// A check on positions that are known to lie in its range.
fn drop_check_of_affine(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::Check(check), [input])) = rewriter.parts(value));
    need!(let Allowed::Range(allowed) = &check.allowed);
    need!(let Some(positions) = as_affine(rewriter, input, &mut { BUDGET }));
    need!(let Some([lowest, highest]) = bounds(&positions));
    let margins = [lowest - allowed.start(), allowed.end() - highest];
    Ok(margins.iter().all(Dim::is_never_negative).then_some(input))
}

/// A check that a constant passes.
fn drop_check_of_constant(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::Check(check), [input])) = rewriter.parts(value));
    need!(let Some(constant) = broadcast_constant(rewriter, input));
    Ok(tachylite_ref::always_passes(constant, check).then_some(input))
}

/// The layout whose offsets are the value's elements.
fn as_affine(module: &Module, value: ValueId, budget: &mut usize) -> Option<Layout> {
    *budget = budget.checked_sub(1)?;
    let (instruction, ty) = (&module[value], module.checked_type(value).ok()?);
    if ty.dtype != DType::I64 {
        return None;
    }
    let mut input = |position: usize| as_affine(module, instruction.inputs[position], budget);
    let layout = match &instruction.op {
        Op::Iota { .. } => Layout::contiguous(&ty.shape),
        Op::DimValue(dim) => Layout::new(dim.clone(), []),
        Op::Literal(constant) => constant_as_affine(constant)?.reshape(&ty.shape)?,
        Op::Elementwise(Add) => sum(&input(0)?, &input(1)?)?,
        Op::Elementwise(Sub) => difference(&input(0)?, &input(1)?)?,
        Op::Elementwise(Mul) => match [input(0)?, input(1)?] {
            [factor, other] | [other, factor] if is_uniform(&factor) => {
                scaled(&other, &factor.offset)
            }
            _ => return None,
        },
        view if view.is_view() => input(0)?.view(view)?,
        _ => return None,
    };
    let strides = layout.axes.iter().flatten().map(|mode| &mode.stride);
    let is_small = |dim: &Dim| {
        (dim.terms().iter()).all(|term| term.coefficient.unsigned_abs() <= LARGEST_COEFFICIENT)
    };
    let stays_small = strides.chain([&layout.offset]).all(is_small);
    stays_small.then_some(layout)
}

/// The layout of one axis whose offsets are a constant's elements.
fn constant_as_affine(constant: &Constant) -> Option<Layout> {
    let tensor = (constant.count() <= SMALL).then(|| constant.stored().ok())???;
    let mut numbers = tensor.as_slice::<i64>().ok()?.to_vec();
    let mut modes = Vec::new();
    while let [first, second, ..] = numbers[..] {
        let stride = second.checked_sub(first)?;
        let is_step = |pair: &[i64]| pair[1].checked_sub(pair[0]) == Some(stride);
        let size = 1 + numbers.windows(2).take_while(|pair| is_step(pair)).count();
        if !(numbers.chunks(size)).all(|run| run.len() == size && run.windows(2).all(is_step)) {
            return None;
        }
        numbers = numbers.into_iter().step_by(size).collect();
        let (size, stride) = (size.into(), stride.into());
        modes.insert(0, Mode { size, stride });
    }
    Some(Layout::new((*numbers.first()?).into(), [modes]))
}

fn is_uniform(layout: &Layout) -> bool {
    layout.axes.iter().flatten().all(|mode| mode.stride == 0)
}

fn scaled(layout: &Layout, factor: &Dim) -> Layout {
    let mode = |mode: &Mode| Mode {
        size: mode.size.clone(),
        stride: &mode.stride * factor,
    };
    let axes = layout
        .axes
        .iter()
        .map(|modes| modes.iter().map(mode).collect());
    Layout::new(&layout.offset * factor, axes)
}

fn sum(left: &Layout, right: &Layout) -> Option<Layout> {
    let axis = |(axis, size): (usize, &Dim)| {
        let (size, stride) = (size.clone(), left.stride(axis)? + right.stride(axis)?);
        Some(vec![Mode { size, stride }])
    };
    let axes: Option<Vec<_>> = left.shape().iter().enumerate().map(axis).collect();
    Some(Layout::new(&left.offset + &right.offset, axes?))
}

fn difference(left: &Layout, right: &Layout) -> Option<Layout> {
    sum(left, &scaled(right, &(-1).into()))
}

/// The lowest and the highest offset, if there are any and the sign of each stride is known.
fn bounds(layout: &Layout) -> Option<[Dim; 2]> {
    let mut ends = [layout.offset.clone(), layout.offset.clone()];
    for Mode { size, stride } in layout.axes.iter().flatten() {
        let end = [-stride, stride.clone()]
            .iter()
            .position(Dim::is_never_negative)?;
        ends[end] = &ends[end] + (size - 1) * stride;
    }
    Some(ends)
}
