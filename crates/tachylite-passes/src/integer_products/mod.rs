//! Products of quantised tensors, computed on their codes.
//!
//! A quantised model dequantises both inputs of each product and multiplies floats. With `z` and
//! `s` the zero point and scale of the input, and `t` the scale of an output channel's weights,
//!
//! ```text
//! Σ (x − z) s · w t  =  (Σ x w − z Σ w) · s t
//! ```
//!
//! where the first sum on the right is of 8-bit integers and the second is a constant.

mod unsigned;

use tachylite_ir::ScalarOp::{Cast, Mul, Sub, Xor};
use tachylite_ir::{
    Constant, Contents, Conv, DType, Dim, Module, Op, Padding, Reduction, Result, Scalar, Shape,
    TensorType, ValueId,
};

use crate::rewrite::{Rewriter, Rewritten, either_order, need, repeated_constant, splat_value};
use crate::{Limits, simplify};

/// More instructions than any exporter puts between a tensor's codes and its product.
const MAX_STEPS: usize = 8;

/// So many products of a `u8` and an `i8` cannot overflow an `i32`.
const MAX_TERMS: i64 = 1 << 16;

/// Turns products of dequantised tensors into integer products, where the target prefers those.
pub fn use_integer_products(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let mut rewriter = Rewriter::new(module, &simplify::RULES);
    let mut has_any = false;
    for (value, _) in module.iter() {
        let op = rewriter.enter(value, &|nested| use_integer_products(nested, limits))?;
        let floats = rewriter.emit(op, &rewriter.inputs_of(value))?;
        let integers = on_codes(&mut rewriter, floats, limits)?;
        has_any |= integers.is_some();
        rewriter.replace(value, integers.unwrap_or(floats));
    }
    let module = rewriter.finish(&rewriter.replacements_of(module.outputs()))?;
    match has_any {
        true => unsigned::quantize_to_unsigned(&module),
        false => Ok(module),
    }
}

/// `(codes - zero) * scale`, with a constant scale of the same shape as the codes.
struct Quantized {
    codes: ValueId,
    zero: f64,
    scale: Option<ValueId>,
}

impl Quantized {
    fn find(rewriter: &mut Rewriter<'_>, value: ValueId, steps: usize) -> Result<Option<Self>> {
        need!(steps < MAX_STEPS);
        let value = unfolded(rewriter, value)?;
        let (op, inputs) = (rewriter.op(value).clone(), rewriter[value].inputs.clone());
        let inner = |rewriter: &mut Rewriter<'_>, input| Self::find(rewriter, input, steps + 1);
        match (op, &inputs[..]) {
            (Op::Elementwise(Cast(DType::F32)), &[codes]) => {
                need!(matches!(rewriter.ty(codes).dtype, DType::I8 | DType::U8));
                let (zero, scale) = (0.0, None);
                Ok(Some(Self { codes, zero, scale }))
            }
            (Op::Elementwise(Sub), &[input, zero]) => {
                need!(let Some(zero) = uniform_value(rewriter, zero)?);
                need!(let Some(found @ Self { scale: None, .. }) = inner(rewriter, input)?);
                let zero = found.zero + zero;
                Ok(Some(Self { zero, ..found }))
            }
            (Op::Elementwise(Mul), &[left, right]) => {
                for (input, factor) in either_order([left, right]) {
                    if repeated_constant(rewriter, factor).is_some()
                        && let Some(found) = inner(rewriter, input)?
                    {
                        let scale = Some(match found.scale {
                            Some(scale) => rewriter.emit(Mul, &[scale, factor])?,
                            None => factor,
                        });
                        return Ok(Some(Self { scale, ..found }));
                    }
                }
                Ok(None)
            }
            (view, &[input]) if view.is_view() => {
                need!(let Some(Self { codes, zero, scale }) = inner(rewriter, input)?);
                let codes = rewriter.emit(view.clone(), &[codes])?;
                let scale = scale
                    .map(|scale| rewriter.emit(view, &[scale]))
                    .transpose()?;
                Ok(Some(Self { codes, zero, scale }))
            }
            _ => Ok(None),
        }
    }

    /// The zero point if the codes were of the given 8-bit type.
    fn zero_as(&self, rewriter: &Rewriter<'_>, dtype: DType) -> f64 {
        let lowest = |dtype| Scalar::lowest(dtype).to_f64();
        self.zero - lowest(rewriter.ty(self.codes).dtype) + lowest(dtype)
    }

    /// The codes moved by 128 into the given 8-bit type, if they have the other.
    fn codes_as(&self, rewriter: &mut Rewriter<'_>, dtype: DType) -> Result<ValueId> {
        if rewriter.ty(self.codes).dtype == dtype {
            return Ok(self.codes);
        }
        let wrapped = rewriter.cast(self.codes, dtype)?;
        let top_bit = rewriter.splat(Scalar::from_bits(dtype, 0x80), &rewriter.shape(wrapped))?;
        rewriter.emit(Xor, &[wrapped, top_bit])
    }
}

/// The last step of a recipe as an instruction, and any other value as it is.
fn unfolded(rewriter: &mut Rewriter<'_>, value: ValueId) -> Result<ValueId> {
    let Op::Literal(constant) = rewriter.op(value).clone() else {
        return Ok(value);
    };
    let Contents::Recipe { op, inputs } = constant.contents() else {
        return Ok(value);
    };
    let mut operands = Vec::new();
    for input in inputs {
        operands.push(match input.contents() {
            Contents::Recipe {
                op: repeat @ Op::Broadcast(_),
                inputs,
            } => {
                let source = rewriter.emit(Op::Literal(inputs[0].clone()), &[])?;
                rewriter.emit(repeat.clone(), &[source])?
            }
            _ => rewriter.emit(Op::Literal(input.clone()), &[])?,
        });
    }
    rewriter.append(op.clone(), &operands)
}

/// The one number that a small constant, or a broadcast of it, holds throughout.
fn uniform_value(rewriter: &Rewriter<'_>, value: ValueId) -> Result<Option<f64>> {
    let is_small = |constant: &&Constant| constant.count() <= crate::fold::SMALL;
    need!(let Some(constant) = repeated_constant(rewriter, value).filter(is_small));
    let mut numbers = tachylite_ref::materialize(constant)?.to_f64_vec();
    numbers.dedup();
    Ok((numbers.len() == 1).then(|| numbers[0]))
}

fn on_codes(rewriter: &mut Rewriter<'_>, value: ValueId, limits: &dyn Limits) -> Rewritten {
    let mut op = rewriter.op(value).clone();
    need!(let &[input, weights] = &rewriter[value].inputs[..]);
    need!(matches!(op, Op::Conv(_) | Op::MatMul { .. }));
    let (ty, kernel) = (rewriter.ty(value).clone(), rewriter.shape(weights));
    // Where the output channels are in the weights and in the result.
    let (outputs, channels) = match &mut op {
        Op::Conv(conv) => {
            conv.accumulator = DType::I32;
            (0, conv.layout.channel_axis(ty.rank()))
        }
        Op::MatMul { accumulator } if kernel.len() == 2 => {
            *accumulator = DType::I32;
            (1, ty.rank() - 1)
        }
        _ => return Ok(None),
    };
    let terms = kernel.with(outputs, 1).count().as_constant();
    need!(ty.dtype == DType::F32 && terms.is_some_and(|terms| (1..=MAX_TERMS).contains(&terms)));
    need!(let Op::Literal(_) = rewriter.op(weights));
    let unsigned = TensorType::new(DType::U8, rewriter.shape(input).iter());
    need!(limits.multiplies_integers(
        &op,
        &[&unsigned, &TensorType::new(DType::I8, kernel.iter())]
    ));

    need!(let Some(x) = Quantized::find(rewriter, input, 0)?);
    need!(let Some(w) = Quantized::find(rewriter, weights, 0)?);
    need!(let (Some(x_scale), Some(w_scale)) = (x.scale, w.scale));
    need!(let Some(x_scale) = splat_value(rewriter, x_scale));
    need!(let Some(w_scale) = repeated_constant(rewriter, w_scale).cloned());
    let zero = x.zero_as(rewriter, DType::U8);
    need!(zero == f64::from(zero as u8) && w.zero_as(rewriter, DType::I8) == 0.0);
    need!(w_scale.shape()[outputs] == w_scale.count());

    let weights = w.codes_as(rewriter, DType::I8)?;
    let mut input = x.codes_as(rewriter, DType::U8)?;
    if let (Op::Conv(conv), true) = (&mut op, zero != 0.0) {
        input = pad_ahead(rewriter, input, conv, zero as u8)?;
    }
    let spread = |rewriter: &mut Rewriter<'_>, vector: ValueId| {
        let count = rewriter.shape(vector).count();
        let aligned = Shape(vec![Dim::ONE; ty.rank()]).with(channels, count);
        let aligned = rewriter.reshape(vector, &aligned)?;
        rewriter.broadcast(aligned, &ty.shape)
    };
    let mut sums = rewriter.emit(op, &[input, weights])?;
    if zero != 0.0 {
        let wide = rewriter.cast(weights, DType::I32)?;
        let others: Vec<_> = (0..kernel.len()).filter(|&axis| axis != outputs).collect();
        let totals = rewriter.reduce_keeping(Reduction::Sum, wide, &others)?;
        let offsets = times(rewriter, totals, zero)?;
        let offsets = spread(rewriter, offsets)?;
        sums = rewriter.emit(Sub, &[sums, offsets])?;
    }
    let w_scale = rewriter.emit(Op::Literal(w_scale), &[])?;
    let scales = times(rewriter, w_scale, x_scale.to_f64())?;
    let scales = spread(rewriter, scales)?;
    let floats = rewriter.cast(sums, DType::F32)?;
    rewriter.emit(Mul, &[floats, scales]).map(Some)
}

/// Takes a convolution's padding over. It stands for the number 0, whose code is the zero point.
fn pad_ahead(
    rewriter: &mut Rewriter<'_>,
    codes: ValueId,
    conv: &mut Conv,
    zero: u8,
) -> Result<ValueId> {
    let rank = rewriter.ty(codes).rank();
    let mut padding = vec![Padding::NONE; rank];
    for (axis, window) in conv.layout.spatial_axes(rank).zip(&mut conv.windows) {
        padding[axis] = std::mem::replace(&mut window.padding, Padding::NONE);
    }
    let value = zero.into();
    rewriter.emit(Op::Pad { padding, value }, &[codes])
}

fn times(rewriter: &mut Rewriter<'_>, value: ValueId, number: f64) -> Result<ValueId> {
    let factor = rewriter.splat_like(number, value)?;
    rewriter.emit(Mul, &[value, factor])
}
