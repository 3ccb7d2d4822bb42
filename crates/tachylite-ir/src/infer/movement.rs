//! Types of the operators that move elements without changing them.

use super::compute::check_running;
use super::{check_axis, may_be_a_size, typed};
use crate::{
    DType, Dim, Padding, Reduction, Result, Scalar, Shape, Slice, TensorType, bail, permuted,
};

pub(super) fn reshape(input: &TensorType, shape: &Shape) -> Result<TensorType> {
    require!(
        input.shape.count() == shape.count(),
        "cannot reshape {input} to {shape}"
    );
    Ok(typed(input.dtype, shape.clone()))
}

pub(super) fn transpose(input: &TensorType, permutation: &[usize]) -> Result<TensorType> {
    let mut sorted = permutation.to_vec();
    sorted.sort_unstable();
    require!(
        sorted.into_iter().eq(0..input.rank()),
        "{permutation:?} does not permute the axes of {input}"
    );
    let shape = Shape(permuted(&input.shape, permutation));
    Ok(typed(input.dtype, shape))
}

pub(super) fn broadcast(input: &TensorType, shape: &Shape) -> Result<TensorType> {
    let mut sizes = input.shape.iter().zip(shape.iter());
    require!(
        input.rank() == shape.len() && sizes.all(|(from, to)| from == to || *from == 1),
        "cannot broadcast {input} to {shape}"
    );
    Ok(typed(input.dtype, shape.clone()))
}

pub(super) fn slice(input: &TensorType, slice: &Slice) -> Result<TensorType> {
    let Slice {
        axis,
        start,
        length,
        step,
    } = slice;
    check_axis(input, *axis)?;
    require!(*step != 0, "the step is 0");
    let may_exist = |position: &Dim| {
        may_be_a_size(position) && may_be_a_size(&(&input.shape[*axis] - 1 - position))
    };
    require!(
        *length == 0 || (may_exist(start) && may_exist(&(start + (length - 1) * *step))),
        "{length} positions from {start} by {step} leave axis {axis} of {input}"
    );
    Ok(typed(input.dtype, input.shape.with(*axis, length)))
}

pub(super) fn concat(inputs: &[&TensorType], axis: usize) -> Result<TensorType> {
    let Some(first) = inputs.first() else {
        bail!(InvalidModel, "takes at least one input");
    };
    for input in inputs {
        check_axis(input, axis)?;
        require!(
            input.dtype == first.dtype && input.shape.with(axis, 0) == first.shape.with(axis, 0),
            "cannot join {first} and {input} along axis {axis}"
        );
    }
    let total: Dim = inputs.iter().map(|input| &input.shape[axis]).sum();
    Ok(typed(first.dtype, first.shape.with(axis, total)))
}

pub(super) fn check_padding(Padding { before, after }: &Padding) -> Result<()> {
    require!(
        may_be_a_size(before) && may_be_a_size(after),
        "the padding ({before}, {after}) is negative"
    );
    Ok(())
}

pub(super) fn pad(input: &TensorType, padding: &[Padding], value: Scalar) -> Result<TensorType> {
    require!(
        padding.len() == input.rank() && value.dtype() == input.dtype,
        "cannot pad {input} along {} axes with {}",
        padding.len(),
        value.dtype()
    );
    padding.iter().try_for_each(check_padding)?;
    let sizes = input.shape.iter().zip(padding);
    let shape = sizes.map(|(size, ends)| size + &ends.before + &ends.after);
    Ok(typed(input.dtype, shape.collect()))
}

fn check_indices(indices: &TensorType) -> Result<()> {
    require!(
        matches!(indices.dtype, DType::I32 | DType::I64),
        "the indices are {indices}, not i32 or i64"
    );
    Ok(())
}

pub(super) fn gather([data, indices]: [&TensorType; 2], axis: usize) -> Result<TensorType> {
    check_axis(data, axis)?;
    check_indices(indices)?;
    let shape = [&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].concat();
    Ok(typed(data.dtype, Shape(shape)))
}

pub(super) fn scatter(
    [data, indices, updates]: [&TensorType; 3],
    combine: Option<Reduction>,
) -> Result<TensorType> {
    check_axis(data, 0)?;
    check_indices(indices)?;
    require!(
        indices.rank() == 1 && *updates == typed(data.dtype, data.shape.with(0, &indices.shape[0])),
        "the updates {updates} at the indices {indices} do not fit {data}"
    );
    if let Some(reduction) = combine {
        check_running(data, reduction)?;
    }
    Ok(data.clone())
}

pub(super) fn bit_cast(input: &TensorType, dtype: DType) -> Result<TensorType> {
    require!(
        input.dtype.bits() == dtype.bits() && ![input.dtype, dtype].contains(&DType::Bool),
        "cannot read the bits of {input} as {dtype}"
    );
    Ok(typed(dtype, input.shape.clone()))
}

pub(super) fn compress([data, keep]: [&TensorType; 2], length: &Dim) -> Result<TensorType> {
    require!(
        keep.dtype == DType::Bool && keep.rank() == 1 && data.shape.first() == keep.shape.first(),
        "{keep} is not one bool for each row of {data}"
    );
    Ok(typed(data.dtype, data.shape.with(0, length)))
}
