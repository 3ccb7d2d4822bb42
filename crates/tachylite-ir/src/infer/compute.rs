//! Types of the operators that do arithmetic.

use super::movement::check_padding;
use super::{check_axis, exactly, typed};
use crate::{Conv, DType, Dim, Reduction, Result, ScalarOp, TensorType, Window};

pub(super) fn elementwise(inputs: &[&TensorType], op: ScalarOp) -> Result<TensorType> {
    let dtypes: Vec<_> = inputs.iter().map(|input| input.dtype).collect();
    let dtype = op.result_type(&dtypes)?;
    let first = inputs[0];
    for input in inputs {
        require!(
            input.shape == first.shape,
            "shapes differ: {first} and {input}"
        );
    }
    Ok(typed(dtype, first.shape.clone()))
}

pub(super) fn reduce(
    input: &TensorType,
    reduction: Reduction,
    axes: &[usize],
) -> Result<TensorType> {
    require!(
        input.dtype.is_float() || (input.dtype.is_integer() && reduction != Reduction::Mean),
        "cannot take the {} of {input}",
        reduction.name()
    );
    require!(
        axes.is_sorted_by(|left, right| left < right),
        "the axes {axes:?} do not increase"
    );
    axes.iter().try_for_each(|&axis| check_axis(input, axis))?;
    let kept = (0..input.rank()).filter(|axis| !axes.contains(axis));
    Ok(TensorType::new(
        input.dtype,
        kept.map(|axis| &input.shape[axis]),
    ))
}

/// Checks that numbers can be folded in one at a time, with no final step.
pub(super) fn check_running(input: &TensorType, reduction: Reduction) -> Result<()> {
    require!(
        input.dtype != DType::Bool && input.rank() > 0 && reduction != Reduction::Mean,
        "cannot keep a running {} of {input}",
        reduction.name()
    );
    Ok(())
}

pub(super) fn scan(input: &TensorType, reduction: Reduction) -> Result<TensorType> {
    check_running(input, reduction).map(|()| input.clone())
}

fn slide(window: &Window, size: &Dim) -> Result<Dim> {
    let Window {
        size: taps,
        stride,
        dilation,
        padding,
    } = window;
    require!(
        *taps > 0 && *stride > 0 && *dilation > 0,
        "a window's size, stride and dilation must be positive, not {taps}, {stride} and {dilation}"
    );
    check_padding(padding)?;
    Ok(window.output_size(size))
}

pub(super) fn window_reduce(
    input: &TensorType,
    reduction: Reduction,
    windows: &[Window],
) -> Result<TensorType> {
    require!(
        matches!(reduction, Reduction::Sum | Reduction::Max) && input.dtype != DType::Bool,
        "cannot take a windowed {} of {input}",
        reduction.name()
    );
    require!(
        windows.len() == input.rank(),
        "{} windows do not fit {input}",
        windows.len()
    );
    let sizes = windows.iter().zip(input.shape.iter());
    let shape = sizes.map(|(window, size)| slide(window, size));
    Ok(typed(input.dtype, shape.collect::<Result<_>>()?))
}

/// The element type of a sum of products.
fn contraction_type(left: DType, right: DType, accumulator: DType) -> Result<DType> {
    let fits = |dtype: DType| dtype.is_integer() && dtype.bits() <= accumulator.bits();
    let floats = left.is_float() && left == right && accumulator == left.accumulator();
    require!(
        floats || (fits(left) && fits(right) && accumulator.is_integer()),
        "cannot sum products of {left} and {right} in {accumulator}"
    );
    Ok(if floats { left } else { accumulator })
}

pub(super) fn matmul([left, right]: [&TensorType; 2], accumulator: DType) -> Result<TensorType> {
    let dtype = contraction_type(left.dtype, right.dtype, accumulator)?;
    let ([left_batch @ .., _, inner], [right_batch @ .., depth, columns]) =
        (&left.shape[..], &right.shape[..])
    else {
        crate::bail!(InvalidModel, "both inputs need two axes: {left} x {right}");
    };
    require!(inner == depth, "inner sizes differ: {left} x {right}");
    require!(
        right_batch.is_empty() || left_batch == right_batch,
        "batch sizes differ: {left} x {right}"
    );
    Ok(typed(dtype, left.shape.with(left.rank() - 1, columns)))
}

pub(super) fn conv([input, weights]: [&TensorType; 2], conv: &Conv) -> Result<TensorType> {
    let dtype = contraction_type(input.dtype, weights.dtype, conv.accumulator)?;
    let rank = conv.windows.len() + 2;
    require!(
        rank > 2 && input.rank() == rank && weights.rank() == rank,
        "{} spatial axes do not fit the input {input} and weights {weights}",
        conv.windows.len()
    );
    let channels = conv.layout.channel_axis(rank);
    let groups = conv.groups;
    require!(
        groups > 0 && weights.shape[0].is_multiple_of(groups),
        "{groups} groups do not divide the output channels of the weights {weights}"
    );
    require!(
        input.shape[channels] == &weights.shape[channels] * groups,
        "channels differ: the input {input}, and {groups} groups of the weights {weights}"
    );
    let mut shape = input.shape.with(channels, &weights.shape[0]);
    for (axis, window) in conv.layout.spatial_axes(rank).zip(&conv.windows) {
        require!(
            weights.shape[axis] == Dim::from(window.size),
            "a window of {} does not fit axis {axis} of the weights {weights}",
            window.size
        );
        shape.0[axis] = slide(window, &input.shape[axis])?;
    }
    Ok(typed(dtype, shape))
}

pub(super) fn along_rows(input: &TensorType) -> Result<TensorType> {
    require!(
        input.dtype.is_float() && input.rank() > 0,
        "takes floats with at least one axis, not {input}"
    );
    Ok(input.clone())
}

pub(super) fn attention(inputs: &[&TensorType]) -> Result<TensorType> {
    let (operands, mask) = match inputs {
        [operands @ .., mask] if operands.len() == 3 => (operands, Some(mask)),
        _ => (inputs, None),
    };
    let [query, key, value] = exactly(operands)?;
    let rank = query.rank();
    let alike = |input: &&TensorType| input.dtype == query.dtype && input.rank() == rank;
    require!(
        query.dtype.is_float()
            && rank >= 2
            && inputs.iter().all(alike)
            && query.shape.with(rank - 2, 0) == key.shape.with(rank - 2, 0)
            && key.shape[..rank - 1] == value.shape[..rank - 1],
        "the query {query}, key {key} and value {value} do not fit together"
    );
    let scores = query.shape.with(rank - 1, &key.shape[rank - 2]);
    if let Some(mask) = mask {
        require!(mask.shape == scores, "the mask is {mask}, not {scores}");
    }
    let shape = query.shape.with(rank - 1, &value.shape[rank - 1]);
    Ok(typed(query.dtype, shape))
}
