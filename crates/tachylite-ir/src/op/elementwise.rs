//! The operators that treat each element on its own. [`ScalarOp`] lists the arithmetic.

use super::definition::{
    Access, Definition, Folding, HalfPrecision, OpKind, flop_per_element, no_flops,
};
use super::infer::{exactly, tensor};
use crate::{DType, ScalarOp};

/// A scalar operator on inputs of one shape. The text form has the scalar operator's name in place of
/// this one.
pub const ELEMENTWISE: Definition<ScalarOp> = Definition {
    name: "elementwise",
    attributes: |visit| visit.scalar_op(|op| op),
    infer: |op, inputs| {
        let dtypes: Vec<_> = inputs.iter().map(|input| input.dtype).collect();
        let dtype = op.result_type(&dtypes)?;
        let first = inputs[0];
        for input in inputs {
            require!(
                input.shape == first.shape,
                "shapes differ: {first} and {input}"
            );
        }
        Ok(tensor(dtype, first.shape.clone()))
    },
    kind: OpKind::Elementwise,
    access: Access::Pointwise,
    folding: Folding::Always,
    half_precision: |op| match op {
        ScalarOp::Exp | ScalarOp::Pow => HalfPrecision::MayOverflow,
        _ => HalfPrecision::FollowsInputs,
    },
    flops: flop_per_element,
};

/// The same bits as another type of the same width. Neither type is `bool`.
///
/// It is an anchor, since an expression may carry a 16-bit float in `f32`, whose bits are other ones.
pub const BIT_CAST: Definition<DType> = Definition {
    name: "bit_cast",
    attributes: |visit| visit.positional(|dtype| dtype),
    infer: |&dtype, inputs| {
        let [input] = exactly(inputs)?;
        require!(
            input.dtype.bits() == dtype.bits() && ![input.dtype, dtype].contains(&DType::Bool),
            "cannot read the bits of {input} as {dtype}"
        );
        Ok(tensor(dtype, input.shape.clone()))
    },
    kind: OpKind::Anchor,
    access: Access::Pointwise,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};
