//! Static int8 quantisation, given the ranges that the layers' inputs were seen to have.
//!
//! Each layer's input is quantised and dequantised, and its weights become a quantised constant.
//! That is the QDQ form of a model that arrives quantised, so lowering treats the two alike.
//!
//! An integer GEMM needs one scale for its whole input, yet a few channels are often far larger
//! than the rest. So, as in SmoothQuant, each channel gets a step of its own, which is moved into
//! the weights that meet that channel before they are quantised in turn.

use std::collections::HashMap;

use tachylite_ir::ScalarOp::{Abs, Add, Div, Mul, Round, Sub};
use tachylite_ir::{
    Blockwise, Constant, DType, Module, Op, Quantized, Reduction, Result, Tensor, ValueId, Window,
    ensure,
};

use super::layer::Layer;
use super::ranges::key_of;
use super::{Gains, Ranges, Scope};
use crate::lazy::{LazyOps, aligned, axes_but};
use crate::qdq::codes::Quantize;
use crate::rewrite::{Rewriter, broadcast_constant, rebuild};

/// A channel's step grows with this power of its magnitude. At 1 the weights would bear all the
/// difference between channels, and a channel that was small in calibration would soon be clipped.
/// Of 0, 1/3, 1/2 and 2/3, this kept MiniLM's embeddings closest.
const SMOOTHING: f64 = 1.0 / 3.0;

/// No channel's magnitude counts as less than this share of the largest.
const MIN_SHARE: f64 = 1.0 / 64.0;

/// Quantises the inputs and weights of the layers whose ranges are known. A convolution must also
/// gain by it. A matmul always does with few rows, since its weights shrink.
///
/// Fails if the module has layers and the ranges are of none of them.
pub fn quantize_layers(
    module: &Module,
    ranges: &Ranges,
    scope: Scope<'_>,
    gains: Gains<'_>,
) -> Result<Module> {
    let layers = module
        .iter()
        .filter_map(|(value, _)| Layer::find(module, value));
    let (known, unknown): (Vec<_>, Vec<_>) =
        layers.partition(|layer| ranges.contains_key(&key_of(layer.weights)));
    ensure!(
        unknown.is_empty() || !known.is_empty(),
        InvalidInput,
        "the calibration has none of these {} layers: it is of another model, or its samples \
         never reached them",
        unknown.len()
    );
    quantize_module(module, ranges, scope, gains)
}

fn quantize_module(
    module: &Module,
    ranges: &Ranges,
    scope: Scope<'_>,
    gains: Gains<'_>,
) -> Result<Module> {
    // Inputs of convolutions that a residual connection may read as codes too.
    let mut skips: HashMap<ValueId, InputQuantization> = HashMap::new();
    let nested = |_, nested: &Module| quantize_module(nested, ranges, scope, gains);
    rebuild(module, nested, |rewriter, value, op, mut inputs| {
        if let Some(layer) = Layer::find(module, value).filter(|_| scope.includes(&module[value]))
            && (!matches!(op, Op::Conv(_)) || gains(module, value))
            && let Some(quantization) = InputQuantization::of(module, value, &layer, ranges)
        {
            let centred = quantization.centred_codes(rewriter, inputs[0])?;
            let weights = rewriter.literal(&quantization.weights(&layer)?)?;
            // After a rectifier codes lose little. A residual stream that is never rectified would
            // gather the error of every layer.
            if matches!(op, Op::Conv(_)) && quantization.zero == 0.0 {
                skips.insert(layer.input, quantization);
            }
            let result = rewriter.emit(op, &[centred, weights])?;
            return rewriter.cast(result, module.ty(value).dtype);
        }
        if is_residual_sum(module, value) {
            for (input, original) in inputs.iter_mut().zip(&module[value].inputs) {
                if let Some(quantization) = skips.get(original) {
                    *input = quantization.round_trip(rewriter, *input)?;
                }
            }
        }
        rewriter.emit(op, &inputs)
    })
}

fn is_residual_sum(module: &Module, value: ValueId) -> bool {
    let is_computed = |&input: &ValueId| broadcast_constant(module, input).is_none();
    module[value].op == Add.into() && module[value].inputs.iter().all(is_computed)
}

/// How a layer's input becomes bytes: it stands for `(codes - zero) * steps`.
struct InputQuantization {
    /// The axis of the channels.
    axis: usize,
    /// One for each channel.
    steps: Vec<f32>,
    zero: f64,
}

impl InputQuantization {
    fn of(module: &Module, value: ValueId, layer: &Layer<'_>, ranges: &Ranges) -> Option<Self> {
        let channels = &module.ty(layer.input).shape[layer.channels];
        let fits = |seen: &&Vec<_>| *channels == seen.len() as i64;
        let seen = ranges.get(&key_of(layer.weights)).filter(fits);
        if let (None, Some(origin)) = (seen, &module[value].origin) {
            tracing::warn!("calibration did not reach {origin}, so its input is not quantised");
        }
        Self::covering(seen?, layer.channels)
    }

    /// The finest quantisation that holds 0 and every range, unless they are all just 0.
    fn covering(ranges: &[[f32; 2]], axis: usize) -> Option<Self> {
        let ranges = ranges.iter().map(|range| range.map(f64::from));
        let magnitudes = ranges.clone().map(|[low, high]| high.max(-low));
        let largest = magnitudes.clone().fold(0.0, f64::max);
        let shares = magnitudes.map(|it| (it / largest).max(MIN_SHARE).powf(SMOOTHING));
        let (lowest, highest) = (ranges.zip(shares.clone())).fold(
            (0.0_f64, 0.0_f64),
            |(lowest, highest), ([low, high], share)| {
                (lowest.min(low / share), highest.max(high / share))
            },
        );
        let step = (highest - lowest) / f64::from(u8::MAX);
        let steps: Vec<_> = shares.map(|share| (share * step) as f32).collect();
        let zero = (-lowest / step).round().abs();
        (steps.iter().all(|step| step.is_normal())).then_some(Self { axis, steps, zero })
    }

    /// The value times a number for each channel.
    fn scaled(
        &self,
        rewriter: &mut Rewriter<'_>,
        value: ValueId,
        numbers: Vec<f32>,
    ) -> Result<ValueId> {
        let shape = rewriter.shape(value);
        let numbers = Tensor::new(aligned(numbers.len(), self.axis, shape.len()), numbers)?;
        let numbers = rewriter.literal(&numbers.into())?;
        let numbers = rewriter.broadcast(numbers, &shape)?;
        rewriter.emit(Mul, &[value, numbers])
    }

    fn codes(&self, rewriter: &mut Rewriter<'_>, value: ValueId) -> Result<ValueId> {
        // Rounding keeps the order of numbers, so pooling can work on a quarter of the bytes.
        if let Op::WindowReduce {
            reduction: Reduction::Max,
            windows,
        } = rewriter.op(value)
            && windows[self.axis] == Window::UNIT
            && !rewriter.is_shared(rewriter.input(value))
        {
            let codes = self.rounded(rewriter, rewriter.input(value))?;
            return rewriter.emit_copy(value, &[codes]);
        }
        self.rounded(rewriter, value)
    }

    fn rounded(&self, rewriter: &mut Rewriter<'_>, value: ValueId) -> Result<ValueId> {
        let floats = rewriter.cast(value, DType::F32)?;
        let reciprocals = self.steps.iter().map(|step| step.recip()).collect();
        let steps = self.scaled(rewriter, floats, reciprocals)?;
        let (zero, dtype) = (self.zero, DType::U8);
        Quantize { steps, zero, dtype }.emit(rewriter)
    }

    /// The codes less their zero point, as `f32`.
    fn centred_codes(&self, rewriter: &mut Rewriter<'_>, value: ValueId) -> Result<ValueId> {
        let codes = self.codes(rewriter, value)?;
        let floats = rewriter.cast(codes, DType::F32)?;
        rewriter.with_scalar(Sub, floats, self.zero)
    }

    /// The value as its codes give it back.
    fn round_trip(&self, rewriter: &mut Rewriter<'_>, value: ValueId) -> Result<ValueId> {
        let centred = self.centred_codes(rewriter, value)?;
        let restored = self.scaled(rewriter, centred, self.steps.clone())?;
        rewriter.cast(restored, rewriter.ty(value).dtype)
    }

    /// The weights for centred codes: symmetric bytes with a scale for each output channel.
    fn weights(&self, layer: &Layer<'_>) -> Result<Constant> {
        let weights = layer.weights.cast(DType::F32)?;
        let weights = weights.with(Mul, &self.steps_across(layer)?)?;
        let others = axes_but(layer.outputs, weights.shape().len());
        let largest = weights
            .then(Abs)?
            .reduce_keep_dims(Reduction::Max, &others)?;
        let scale = largest.with_scalar(Div, i8::MAX.into())?;
        // A channel of zeros gives NaN here, whose code is 0.
        let codes = weights.with(Div, &scale)?.then(Round)?.cast(DType::I8)?;
        let mut block = codes.shape().to_vec();
        block[layer.outputs] = 1;
        let scales = Blockwise {
            values: scale,
            block,
        };
        let zero_points = Blockwise::uniform(0.0_f32.into(), codes.shape());
        Constant::quantized(Quantized::new(DType::F32, codes, scales, zero_points)?)
    }

    /// For each of a layer's weights, the step of the channel that it meets, ready to broadcast.
    fn steps_across(&self, layer: &Layer<'_>) -> Result<Constant> {
        let shape = layer.weights.shape();
        // A convolution's weights have their channels where its input has.
        let axis = if layer.outputs == 0 { self.axis } else { 0 };
        let mut spread = aligned(shape[axis], axis, shape.len());
        let groups = self.steps.chunks(shape[axis]);
        let outputs_per_group = match groups.len() {
            1 => 1,
            count => shape[layer.outputs] / count,
        };
        spread[layer.outputs] = groups.len() * outputs_per_group;
        let steps = groups.flat_map(|group| group.repeat(outputs_per_group));
        Ok(Tensor::new(spread, Vec::from_iter(steps))?.into())
    }
}
