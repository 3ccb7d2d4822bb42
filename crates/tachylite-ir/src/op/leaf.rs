//! The operators that have no inputs.

use std::sync::Arc;

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::{exactly, typed};
use crate::{Constant, DType, Dim, Result, Shape, TensorType, Type};

/// An input of the module, with the name that users and error messages know it by. Arguments bind to
/// parameters in order.
pub const PARAMETER: Definition<(Arc<str>, TensorType)> = Definition {
    name: "parameter",
    attributes: |visit| {
        let name = visit.positional(|(name, _)| name)?;
        visit.punctuation(":")?;
        Ok((name, visit.positional(|(_, ty)| ty)?))
    },
    infer: |(_, ty), inputs| leaf(inputs, ty.clone()),
    kind: OpKind::Leaf,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// A constant.
pub const LITERAL: Definition<Constant> = Definition {
    name: "literal",
    attributes: |visit| visit.positional(|constant| constant),
    infer: |constant, inputs| leaf(inputs, constant.ty().clone()),
    kind: OpKind::Leaf,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// The vector 0, 1, 2, ... of the given type and length.
pub const IOTA: Definition<(DType, Dim)> = Definition {
    name: "iota",
    attributes: |visit| {
        let dtype = visit.positional(|(dtype, _)| dtype)?;
        Ok((dtype, visit.positional(|(_, length)| length)?))
    },
    infer: |(dtype, length), inputs| {
        require!(*dtype != DType::Bool, "iota cannot count in bool");
        leaf(inputs, TensorType::new(*dtype, [length]))
    },
    kind: OpKind::Leaf,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// The value of a dim, as an `i64` with no axes.
pub const DIM_VALUE: Definition<Dim> = Definition {
    name: "dim_value",
    attributes: |visit| visit.positional(|dim| dim),
    infer: |_, inputs| leaf(inputs, typed(DType::I64, Shape::default())),
    kind: OpKind::Leaf,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

fn leaf(inputs: &[&TensorType], ty: TensorType) -> Result<Type> {
    exactly(inputs).map(|[]| ty.into())
}
