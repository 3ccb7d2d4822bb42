//! Type and shape inference: what the operators' rules share.
//!
//! Dims are compared by structure. A source that knows two different dims to be equal must say so
//! first, with [`Builder::equal`](crate::Builder::equal).

use crate::{DType, Dim, Result, Shape, TensorType, Type, error};

/// Refuses an instruction unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        $crate::ensure!($condition, InvalidModel, $($message)+)
    };
}

/// Keeps a tensor's size in bits, and any offset into it, well inside `i64`.
const MAX_ELEMENTS: i64 = 1 << 48;

pub(super) fn typed(dtype: DType, shape: Shape) -> TensorType {
    TensorType { dtype, shape }
}

/// The type of a result that is one tensor.
pub(super) fn tensor(dtype: DType, shape: Shape) -> Type {
    Type::Tensor(typed(dtype, shape))
}

/// The inputs, if there are as many as the caller's pattern names.
pub(super) fn exactly<'a, const COUNT: usize>(
    inputs: &[&'a TensorType],
) -> Result<[&'a TensorType; COUNT]> {
    let given = inputs.len();
    (inputs.try_into()).map_err(|_| error!(InvalidModel, "takes {COUNT} inputs, not {given}"))
}

pub(super) fn may_be_a_size(dim: &Dim) -> bool {
    dim.as_constant().is_none_or(|size| size >= 0)
}

pub(super) fn check_sizes(ty: &TensorType) -> Result<()> {
    require!(
        ty.shape.iter().all(may_be_a_size),
        "{ty} has a negative size"
    );
    // An empty axis must not hide the others, whose product still makes strides.
    let constants = ty.shape.iter().filter_map(Dim::as_constant);
    let count = constants.fold(1_i64, |count, size| count.saturating_mul(size.max(1)));
    require!(count <= MAX_ELEMENTS, "{ty} has too many elements");
    // Counts are compared by their formulas.
    Dim::check_product(ty.shape.iter().filter(|dim| dim.as_constant().is_none()))
}

pub(super) fn check_axis(ty: &TensorType, axis: usize) -> Result<()> {
    require!(axis < ty.rank(), "{ty} has no axis {axis}");
    Ok(())
}
