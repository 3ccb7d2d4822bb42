//! The input of a GEMM, as the 32-bit words that its driver reads.

use std::borrow::Cow;

use tachylite_ir::{DType, Expr, Result, Scalar, ScalarOp};

use crate::base::axis::{Axis, Mode};
use crate::base::view::Access;
use crate::kernels::binder::Binder;
use crate::kernels::elementwise;
use crate::microkernels::GemmConfig;

/// An input that has a temporary, but is not yet written to it.
pub struct PendingInput<'a> {
    pub expr: Cow<'a, Expr>,
    pub shape: Vec<usize>,
    /// In row-major order, with each row of the last axis in whole words.
    pub destination: Access,
    pub per_word: usize,
}

impl PendingInput<'_> {
    /// Adds a launch that writes all of it.
    pub fn write(self, binder: &mut Binder<'_>) -> Result<()> {
        elementwise::write(binder, &self.expr, &self.shape, self.destination)
    }
}

/// The first operand with its last axis in words, the last of them filled up with anything. It is
/// read in place if it has that form already and `suits` the anchor, and else is pending.
pub fn input_words<'a>(
    binder: &mut Binder<'a>,
    gemm: GemmConfig,
    suits: impl Fn(&Access) -> bool,
) -> Result<(Access, Option<PendingInput<'a>>)> {
    let (dtype, per_word) = (gemm.spec.lhs, gemm.spec.per_word());
    if let Some((input, layout)) = binder.fused.operands[0].expr.as_load() {
        let access = binder.load(input, layout)?;
        if access.dtype == dtype
            && suits(&access)
            && let Some(words) = in_words(&access, per_word)
        {
            return Ok((words, None));
        }
    }

    let mut expr = binder.operand_expr(0, dtype)?;
    if gemm.is_shifted {
        let expr = expr.to_mut();
        let wide = expr.apply(ScalarOp::Cast(DType::I32), &[expr.last()])?;
        let shift = expr.constant(Scalar::from_i64(DType::I32, GemmConfig::SHIFT.into()));
        expr.apply(ScalarOp::Add, &[wide, shift])?;
    }
    let shape = binder.operand_shape(0)?;
    let (last, mut padded) = (shape.len() - 1, shape.clone());
    padded[last] = shape[last].next_multiple_of(per_word);
    let mut destination = binder.temporary(dtype, &padded);
    destination.axes[last] = Axis::linear(shape[last], 1);
    padded[last] /= per_word;
    let words = Access::contiguous(destination.place, DType::F32, &padded);
    let pending = PendingInput {
        expr,
        shape,
        destination,
        per_word,
    };
    Ok((words, Some(pending)))
}

/// The same memory counted in words, if every row of the dense last axis is whole words.
pub fn in_words(access: &Access, per_word: usize) -> Option<Access> {
    let divide =
        |value: isize| (value % per_word as isize == 0).then_some(value / per_word as isize);
    let outer_axis = |axis: &Axis| {
        let mode = |Mode { size, stride }| {
            Some(Mode {
                size,
                stride: if size == 1 { 0 } else { divide(stride)? },
            })
        };
        axis.modes()
            .map(mode)
            .collect::<Option<Vec<_>>>()
            .map(Axis::new)
    };
    let (last, outer) = access.axes.split_last()?;
    let last = Axis::linear(divide(last.len() as isize)? as usize, 1);
    Some(Access {
        place: access.place,
        dtype: DType::F32,
        offset: divide(access.offset)?,
        axes: outer
            .iter()
            .map(outer_axis)
            .chain([Some(last)])
            .collect::<Option<_>>()?,
    })
}
