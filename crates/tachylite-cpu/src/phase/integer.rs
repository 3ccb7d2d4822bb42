//! The input of a product of small integers, as the 32-bit words that its tiles read.

use std::borrow::Cow;

use tachylite_ir::{DType, Result, Scalar, ScalarOp};

use crate::axis::{Axis, Digit};
use crate::bind::Binder;
use crate::routines::Element;
use crate::view::Access;

/// The first operand with its last axis in words, the last of them filled up with anything. It is
/// read in place if it has that form already and `suits` the anchor.
pub fn input_words(
    binder: &mut Binder<'_>,
    element: Element,
    suits: impl Fn(&Access) -> bool,
) -> Result<Access> {
    let dtype = match element {
        Element::Float => return binder.operand_as(0, DType::F32, suits),
        Element::Pairs => DType::I16,
        Element::Quads { .. } => DType::U8,
    };
    let operand = &binder.fused.operands[0];
    if let Some((input, layout)) = operand.expr.as_load() {
        let access = binder.load(input, layout)?;
        if access.dtype == dtype
            && suits(&access)
            && let Some(words) = in_words(&access, element.per_word())
        {
            return Ok(words);
        }
    }

    let mut expr = Cow::Borrowed(&operand.expr);
    if element == (Element::Quads { is_shifted: true }) {
        let expr = expr.to_mut();
        let wide = expr.apply(ScalarOp::Cast(DType::I32), &[expr.last()])?;
        let shift = expr.constant(Scalar::from_i64(DType::I32, Element::SHIFT.into()));
        expr.apply(ScalarOp::Add, &[wide, shift])?;
    }
    let shape = binder.operand_shape(0)?;
    let (last, mut padded) = (shape.len() - 1, shape.clone());
    padded[last] = shape[last].next_multiple_of(element.per_word());
    let mut staged = binder.temporary(dtype, &padded);
    staged.axes[last] = Axis::linear(shape[last], 1);
    let place = staged.place;
    binder.write(&expr, &shape, staged)?;
    padded[last] /= element.per_word();
    Ok(Access::contiguous(place, DType::F32, &padded))
}

/// The same memory counted in words, if every row of the dense last axis is whole words.
fn in_words(access: &Access, per_word: usize) -> Option<Access> {
    let divide =
        |value: isize| (value % per_word as isize == 0).then_some(value / per_word as isize);
    let outer_axis = |axis: &Axis| {
        let digit = |Digit { size, stride }| {
            Some(Digit {
                size,
                stride: if size == 1 { 0 } else { divide(stride)? },
            })
        };
        axis.digits()
            .map(digit)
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
