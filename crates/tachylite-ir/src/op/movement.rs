//! Data movement: the operators that copy elements to other positions.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::{check_axis, exactly, tensor, typed};
use super::reduction::check_running;
use crate::{DType, Dim, Padding, Reduction, Result, Scalar, Shape, TensorType, Type, bail};

/// Joins one or more inputs along an axis.
pub const CONCAT: Definition<usize> = Definition {
    name: "concat",
    attributes: |visit| visit.named("axis", |axis| axis),
    infer: |&axis, inputs| concatenated(inputs, axis),
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// `(state [N, rest..], rows [M, rest..])`: the two joined, in the state's own memory, as a KV cache
/// grows. The state is a parameter, and the result is an output. Whoever runs the module gives that
/// output a destination which already begins with the state, so only the rows are written.
pub const APPEND: Definition<()> = Definition {
    name: "append",
    attributes: |_| Ok(()),
    infer: |(), inputs| concatenated(&exactly::<2>(inputs)?, 0),
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// Surrounds the input with a constant. Each axis has its own padding, which is never negative.
pub const PAD: Definition<(Vec<Padding>, Scalar)> = Definition {
    name: "pad",
    attributes: |visit| {
        let padding = visit.named("padding", |(padding, _)| padding)?;
        Ok((padding, visit.element("value", |(_, value)| value)?))
    },
    infer: |(padding, value), inputs| {
        let [input] = exactly(inputs)?;
        require!(
            padding.len() == input.rank() && value.dtype() == input.dtype,
            "cannot pad {input} along {} axes with {}",
            padding.len(),
            value.dtype()
        );
        padding.iter().try_for_each(Padding::check)?;
        let sizes = input.shape.iter().zip(padding);
        let shape = sizes.map(|(size, ends)| size + &ends.before + &ends.after);
        Ok(tensor(input.dtype, shape.collect()))
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// `(data, indices)`: replaces an axis of the data by the axes of the `i32` or `i64` indices. A
/// negative index counts from the end, and one still out of range is clamped. Gathering from an
/// empty axis gives zeros.
pub const GATHER: Definition<usize> = Definition {
    name: "gather",
    attributes: |visit| visit.named("axis", |axis| axis),
    infer: |&axis, inputs| {
        let [data, indices] = exactly(inputs)?;
        check_axis(data, axis)?;
        check_indices(indices)?;
        let shape = [&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].concat();
        Ok(tensor(data.dtype, Shape(shape)))
    },
    kind: OpKind::Anchor,
    access: Access::Indexed,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// `(data [rows.., N], indices [rows.., M])`: a composite, in which each row is a [`GATHER`] from its
/// own row of the data.
pub const GATHER_ELEMENTS: Definition<()> = Definition {
    name: "gather_elements",
    attributes: |_| Ok(()),
    infer: |(), inputs| {
        let [data, indices] = exactly(inputs)?;
        check_indices(indices)?;
        let rows = [data, indices].map(|input| Some(input.shape.split_last()?.1));
        require!(
            rows[0].is_some() && rows[0] == rows[1],
            "the indices {indices} do not have a row for each of {data}"
        );
        Ok(tensor(data.dtype, indices.shape.clone()))
    },
    kind: OpKind::Anchor,
    access: Access::Rowwise,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// `(data, indices [T, points..], weights [T, points..])`: a composite that interpolates, as an
/// embedding bag does. Each of the `T` taps is a [`GATHER`] of floats times its weights, and the
/// result is their sum or their maximum, in the weights' type. A term whose weight is 0 is 0, even
/// if its element is not finite.
///
/// `T` is a constant, and neither it nor the data's axis is empty.
pub const GATHER_REDUCE: Definition<(Reduction, usize)> = Definition {
    name: "gather_reduce",
    attributes: |visit| {
        let reductions = [("sum", Reduction::Sum), ("max", Reduction::Max)];
        let reduction = visit.choice(&reductions, |(reduction, _)| reduction)?;
        Ok((reduction, visit.named("axis", |(_, axis)| axis)?))
    },
    infer: |&(reduction, axis), inputs| {
        let [data, indices, weights] = exactly(inputs)?;
        check_axis(data, axis)?;
        check_indices(indices)?;
        let taps = indices.shape.first().and_then(Dim::as_constant);
        require!(
            matches!(reduction, Reduction::Sum | Reduction::Max)
                && data.dtype.is_float()
                && weights.dtype.is_float()
                && indices.shape == weights.shape
                && taps > Some(0)
                && data.shape[axis] != 0,
            "cannot interpolate {data} at the indices {indices} with the weights {weights}"
        );
        let shape = [
            &data.shape[..axis],
            &indices.shape[1..],
            &data.shape[axis + 1..],
        ]
        .concat();
        Ok(tensor(weights.dtype, Shape(shape)))
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: |_, inputs, elements| elements * &inputs[1].shape[0] * 2,
};

/// `(data [N, rest..], indices [M], updates [M, rest..])`: the data with each update applied, in
/// order, to the row that its `i32` or `i64` index names. A negative index counts from the end, and
/// one still out of range is skipped.
///
/// An update is combined with the element by a reduction other than the mean, or else replaces it.
pub const SCATTER: Definition<Option<Reduction>> = Definition {
    name: "scatter",
    attributes: |visit| {
        let reductions = Reduction::ALL.map(|reduction| (reduction.name(), Some(reduction)));
        let options = [&[("replace", None)], &reductions[..]].concat();
        visit.choice(&options, |combine| combine)
    },
    infer: |&combine, inputs| {
        let data = scattered_into(inputs)?;
        if let Some(reduction) = combine {
            check_running(data, reduction)?;
        }
        Ok(data.clone().into())
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// `(state [N, rest..], indices [M], rows [M, rest..])`: as a [`SCATTER`] that replaces, but in the
/// state's own memory, as new keys go into the slots of a paged KV cache. If an index is repeated, each
/// element of its row may come from any of those rows.
///
/// The state is a parameter, and the result is an output. Whoever runs the module gives that output
/// the state's memory as its destination, so only the rows are written. Another kernel that reads those
/// rows of the parameter may find either contents.
pub const SCATTER_IN_PLACE: Definition<()> = Definition {
    name: "scatter_in_place",
    attributes: |_| Ok(()),
    infer: |(), inputs| Ok(scattered_into(inputs)?.clone().into()),
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// `(data [N, rest..], keep [N])`: the rows whose `bool` is true.
///
/// Their number is a symbol that no other instruction defines or uses earlier. The session runs this
/// operator, and so learns a size that depends on data.
pub const COMPRESS: Definition<Dim> = Definition {
    name: "compress",
    attributes: |visit| visit.named("length", |length| length),
    infer: |length, inputs| {
        let [data, keep] = exactly(inputs)?;
        require!(
            keep.dtype == DType::Bool
                && keep.rank() == 1
                && data.shape.first() == keep.shape.first(),
            "{keep} is not one bool for each row of {data}"
        );
        Ok(tensor(data.dtype, data.shape.with(0, length)))
    },
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

fn concatenated(inputs: &[&TensorType], axis: usize) -> Result<Type> {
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
    Ok(tensor(first.dtype, first.shape.with(axis, total)))
}

fn scattered_into<'a>(inputs: &[&'a TensorType]) -> Result<&'a TensorType> {
    let [data, indices, updates] = exactly(inputs)?;
    check_axis(data, 0)?;
    check_indices(indices)?;
    require!(
        indices.rank() == 1 && *updates == typed(data.dtype, data.shape.with(0, &indices.shape[0])),
        "the updates {updates} at the indices {indices} do not fit {data}"
    );
    Ok(data)
}

pub(super) fn check_indices(indices: &TensorType) -> Result<()> {
    require!(
        matches!(indices.dtype, DType::I32 | DType::I64),
        "the indices are {indices}, not i32 or i64"
    );
    Ok(())
}
