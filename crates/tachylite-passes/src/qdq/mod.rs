//! QDQ lowering: quantised matmuls and convolutions, computed on their codes.
//!
//! A QDQ model dequantises both operands of each and multiplies floats. With `y` and
//! `s` the zero point and scale of the input, and `z` and `t` those of an output channel's weights,
//!
//! ```text
//! Σ (x − y) s · (w − z) t  =  (Σ x w − z Σ x − y Σ (w − z)) · s t
//! ```
//!
//! where the first sum on the right is of 8-bit integers and the last is a constant. Targets are
//! quickest with unsigned `x` and signed `w`, so codes of the other kind are moved by 128.

pub(crate) mod codes;
mod requantize;
mod unsigned;
mod weights;

use tachylite_ir::ScalarOp::{Add, Mul, Sub};
use tachylite_ir::{
    Conv, DType, Dim, Module, Op, Padding, Reduction, Result, Shape, TensorType, ValueId,
};

use self::codes::{Dequantize, SHIFT, flip_signedness, keep_codes, pool_codes};
use self::weights::PerChannelWeights;
use crate::Limits;
use crate::lazy::{axes_but, filled};
use crate::rewrite::{Rewriter, Rewritten, need, rewrite};
use crate::simplify::followed_by_simplify;

/// So many products of two differences of bytes cannot overflow an `i32`.
const MAX_TERMS: i64 = 1 << 15;

/// Turns matmuls and convolutions of dequantised tensors into integer ones, where the target prefers
/// those, and keeps the tensors between them as codes.
pub fn lower_qdq(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let rules = followed_by_simplify(&[pool_codes, keep_codes]);
    let mut has_any = false;
    let nested = |_, nested: &Module| lower_qdq(nested, limits);
    let mut rewriter = Rewriter::new(module, &rules);
    let outputs = rewriter.walk(nested, |rewriter, _, op, inputs| {
        let copy = rewriter.emit(op, &inputs)?;
        let integers = match Contraction::find(rewriter, copy, limits) {
            Some(found) if found.ty.dtype.is_float() => found.on_codes(rewriter)?,
            Some(found) => found.with_signed_weights(rewriter)?,
            None => None,
        };
        has_any |= integers.is_some();
        Ok(integers.unwrap_or(copy))
    })?;
    let module = rewriter.finish(&outputs)?;
    if !has_any {
        return Ok(module);
    }
    let module = rewrite(&module, &followed_by_simplify(unsigned::RULES))?;
    rewrite(&module, &followed_by_simplify(requantize::RULES))
}

/// A matmul or convolution by constant weights that the target would rather compute on bytes.
struct Contraction {
    value: ValueId,
    /// Its operator, summing in `i32`.
    op: Op,
    ty: TensorType,
    input: ValueId,
    weights: ValueId,
    /// Where the output channels are in the weights.
    outputs: usize,
    /// Where they are in the result.
    channels: usize,
}

impl Contraction {
    fn find(rewriter: &Rewriter<'_>, value: ValueId, limits: &dyn Limits) -> Option<Self> {
        let (op, [input, weights]) = rewriter.parts(value)?;
        let (mut op, ty) = (op.clone(), rewriter.checked_type(value).ok()?.clone());
        let kernel = rewriter.shape(weights);
        let (outputs, channels) = match &mut op {
            Op::Conv(conv) => {
                conv.accumulator = DType::I32;
                (0, conv.layout.channel_axis(ty.rank()))
            }
            Op::MatMul { accumulator } if kernel.len() == 2 => {
                *accumulator = DType::I32;
                (1, ty.rank() - 1)
            }
            _ => return None,
        };
        let terms = kernel.with(outputs, 1).count().as_constant()?;
        let unsigned = TensorType::new(DType::U8, rewriter.shape(input).iter());
        let signed = TensorType::new(DType::I8, kernel.iter());
        let suits = (1..=MAX_TERMS).contains(&terms)
            && ty.dtype != DType::F64
            && matches!(rewriter.op(weights), Op::Literal(_))
            && limits.multiplies_integers(&op, &[&unsigned, &signed]);
        suits.then_some(Self {
            value,
            op,
            ty,
            input,
            weights,
            outputs,
            channels,
        })
    }

    /// The result in floats, computed from the codes.
    fn on_codes(mut self, rewriter: &mut Rewriter<'_>) -> Rewritten {
        need!(let Op::Literal(weights) = rewriter.op(self.weights).clone());
        need!(let Some(x) = Dequantize::find(rewriter, self.input)?);
        need!(let Some(w) = PerChannelWeights::find(&weights, self.outputs)?);
        let x = x.unsigned(rewriter)?;
        need!(x.zero == f64::from(x.zero as u8));

        self.input = x.codes;
        if let (Op::Conv(conv), true) = (&mut self.op, x.zero != 0.0) {
            self.input = pad_with_zero_point(rewriter, x.codes, conv, x.zero as u8)?;
        }
        self.weights = rewriter.literal(&w.codes)?;
        if w.codes.dtype() == DType::U8 {
            self.weights = flip_signedness(rewriter, self.weights)?;
        }
        let (mut totals, mut corrections) = (self.weight_sums(rewriter)?, Vec::new());
        if let Some(zero) = &w.zero {
            let zero = rewriter.literal(zero)?;
            let terms = weights.count() / weights.shape()[self.outputs];
            let excess = rewriter.with_scalar(Mul, zero, terms as f64)?;
            totals = rewriter.emit(Sub, &[totals, excess])?;
            let factors = [self.input_sums(rewriter)?, self.spread(rewriter, zero)?];
            corrections.push(rewriter.emit(Mul, &factors)?);
        }
        if x.zero != 0.0 {
            let offsets = rewriter.with_scalar(Mul, totals, x.zero)?;
            corrections.push(self.spread(rewriter, offsets)?);
        }
        // The sums come after what corrects them, so that all the rest is their epilogue.
        let mut sums = rewriter.emit(self.op.clone(), &[self.input, self.weights])?;
        for correction in corrections {
            sums = rewriter.emit(Sub, &[sums, correction])?;
        }
        let scales = rewriter.literal(&w.scale)?;
        let scales = rewriter.with_scalar(Mul, scales, x.scale)?;
        let scales = self.spread(rewriter, scales)?;
        let floats = rewriter.cast(sums, DType::F32)?;
        let scaled = rewriter.emit(Mul, &[floats, scales])?;
        rewriter.cast(scaled, self.ty.dtype).map(Some)
    }

    /// The result, if the operands are bytes already, with weights that are signed where that pays.
    fn with_signed_weights(self, rewriter: &mut Rewriter<'_>) -> Rewritten {
        let weights = rewriter.ty(self.weights).clone();
        need!(self.ty.dtype == DType::I32 && rewriter.ty(self.input).dtype.bits() == 8);
        // The sums of the input cost as much as one more output channel in each group.
        let is_narrow = weights.shape[self.outputs] == self.groups() as i64;
        if weights.dtype != DType::U8 || is_narrow {
            return Ok(Some(self.value));
        }
        let signed = flip_signedness(rewriter, self.weights)?;
        let input_sums = self.input_sums(rewriter)?;
        let lacking = rewriter.with_scalar(Mul, input_sums, SHIFT)?;
        let sums = rewriter.emit(self.op.clone(), &[self.input, signed])?;
        rewriter.emit(Add, &[sums, lacking]).map(Some)
    }

    fn groups(&self) -> usize {
        match &self.op {
            Op::Conv(conv) => conv.groups,
            _ => 1,
        }
    }

    /// A vector with an element for each output channel, in the result's shape.
    fn spread(&self, rewriter: &mut Rewriter<'_>, vector: ValueId) -> Result<ValueId> {
        let count = rewriter.shape(vector).count();
        let aligned = Shape(vec![Dim::ONE; self.ty.rank()]).with(self.channels, count);
        let aligned = rewriter.reshape(vector, &aligned)?;
        rewriter.broadcast(aligned, &self.ty.shape)
    }

    /// The sum of each output channel's weights.
    fn weight_sums(&self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let wide = rewriter.cast(self.weights, DType::I32)?;
        let axes = axes_but(self.outputs, rewriter.ty(wide).rank());
        let reduction = Reduction::Sum;
        rewriter.emit(Op::Reduce { reduction, axes }, &[wide])
    }

    /// For each element of the result, the sum of the input's elements that went into it.
    fn input_sums(&self, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let (Op::Conv(_), Some(mut kernel)) =
            (&self.op, rewriter.shape(self.weights).as_constant())
        else {
            let wide = rewriter.cast(self.input, DType::I32)?;
            let sums = rewriter.reduce_keep_dims(Reduction::Sum, wide, &[self.channels])?;
            return rewriter.broadcast(sums, &self.ty.shape);
        };
        let per_group = kernel[self.outputs] / self.groups();
        kernel[self.outputs] = self.groups();
        let ones = rewriter.literal(&filled(DType::I8, 1.0, &kernel)?)?;
        let sums = rewriter.emit(self.op.clone(), &[self.input, ones])?;
        let mut split = rewriter.shape(sums);
        split.0.insert(self.channels + 1, Dim::ONE);
        let sums = rewriter.reshape(sums, &split)?;
        let repeated = rewriter.broadcast(sums, &split.with(self.channels + 1, per_group))?;
        rewriter.reshape(repeated, &self.ty.shape)
    }
}

/// Takes a convolution's padding over. It stands for the number 0, whose code is the zero point.
fn pad_with_zero_point(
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
