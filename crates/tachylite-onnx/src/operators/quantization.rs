//! Quantised tensors, and the operators of the default domain that make and use them.
//!
//! Integer matmuls and convolutions multiply the raw codes, and account for zero points afterwards
//! with sums of rows and columns, as gemmlowp does. That leaves targets one plain kernel to provide.

use tachylite_frontend::{Operand, Value, integer_matmul, signed_weights};
use tachylite_ir::{Blockwise, Constant, DType, Padding, Quantized, Result, Scalar, StorageFormat};

use super::elementwise::{encode, numbers};
use super::window::windows;
use crate::import::{Item, Node};

/// Stands for `(codes - zero) * scale`.
#[derive(Clone, Copy)]
pub struct QuantizedValue<'a> {
    pub codes: Value<'a>,
    pub scale: Value<'a>,
    pub zero: Option<Value<'a>>,
}

/// A scale or zero point that is one number, as one with no axes.
fn plain(parameter: Value) -> Value {
    if parameter.tracer.equal(parameter.count(), 1) {
        parameter.reshape(&[])
    } else {
        parameter
    }
}

/// A zero point, unless there is none or it is 0.
pub fn zero_point(node: Node, position: usize) -> Option<Value> {
    node.item(position)
        .map(|_| plain(numbers(node, position)))
        .filter(|zero| !zero.is_zero())
}

impl<'a> QuantizedValue<'a> {
    /// From the inputs at these positions.
    pub fn at(node: Node<'a>, [codes, scale, zero]: [usize; 3]) -> Self {
        Self {
            codes: numbers(node, codes),
            scale: plain(numbers(node, scale)),
            zero: zero_point(node, zero),
        }
    }

    /// From three inputs in a row.
    pub fn from(node: Node<'a>, first: usize) -> Self {
        Self::at(node, [first, first + 1, first + 2])
    }

    /// As bytes, over the range of the elements and 0.
    pub fn dynamic(x: Value<'a>) -> Self {
        let [codes, scale, zero] = x.quantize_dynamically();
        Self {
            codes,
            scale,
            zero: Some(zero),
        }
    }

    pub fn map_parameters(self, function: impl Fn(Value<'a>) -> Value<'a>) -> Self {
        let spread = |parameter: Value<'a>| {
            if parameter.rank() == 0 {
                parameter
            } else {
                function(parameter)
            }
        };
        Self {
            codes: self.codes,
            scale: spread(self.scale),
            zero: self.zero.map(spread),
        }
    }

    /// The numbers, in at least `f32`.
    pub fn real(self) -> Value<'a> {
        let scale = self.scale.upcast();
        let codes = self.codes.cast(scale.dtype());
        self.zero
            .map_or(codes, |zero| codes - zero.cast(scale.dtype()))
            * scale
    }

    /// The numbers as `dtype`, if the parameters are for each `block` positions of an axis.
    pub fn dequantize_blocks(self, axis: usize, block: i64, dtype: DType) -> Value<'a> {
        (self.to_constant(axis, block, dtype))
            .unwrap_or_else(|| self.spread(axis, block).real().cast(dtype).folded())
    }

    /// The same as a quantised constant, if all parts are constant and that form takes them. A
    /// parameter has the codes' rank, or none.
    pub fn to_constant(self, axis: usize, block: i64, dtype: DType) -> Option<Value<'a>> {
        let (codes, length) = (
            self.codes.as_constant()?,
            usize::try_from(block).ok().filter(|&length| length > 0)?,
        );
        let shape = codes.shape();
        let blockwise = |parameter: Value| {
            let values = match parameter.rank() {
                0 => parameter.along(0, shape.len()),
                _ => parameter,
            };
            let values = values.as_constant()?;
            let block = (values.shape().iter().zip(shape).enumerate()).map(|sizes| match sizes {
                (own, _) if own == axis && length > 1 && parameter.rank() > 0 => length,
                (_, (1, &whole)) => whole,
                _ => 1,
            });
            let block = block.collect();
            Some(Blockwise { values, block })
        };
        let zero_points = match self.zero {
            Some(zero) => blockwise(zero)?,
            None => Blockwise::uniform(0.0_f32.into(), shape),
        };
        let quantized = Quantized::new(dtype, codes.clone(), blockwise(self.scale)?, zero_points);
        let constant = quantized.and_then(Constant::quantized).ok()?;
        Some(self.codes.tracer.constant(constant))
    }

    /// Repeats the parameters of each `block` positions of an axis, to the shape of the codes.
    fn spread(self, axis: usize, block: i64) -> Self {
        self.map_parameters(|parameter| {
            let parameter = match block {
                1 => parameter,
                _ => {
                    (parameter.repeat_interleave(axis, block)).slice(axis, 0, self.codes.dim(axis))
                }
            };
            parameter.broadcast_to(&self.codes.shape())
        })
    }

    /// The matmul, in at least `f32`. Parameters may vary by row on the left and by column on the
    /// right.
    pub fn matmul(self, right: Self) -> Value<'a> {
        let left = self.map_parameters(per_row);
        if !left.codes.dtype().is_integer() || !right.codes.dtype().is_integer() {
            return left.real().matmul(right.real());
        }
        let scale = left.scale.upcast() * right.scale.upcast();
        integer_matmul([left.codes, right.codes], [left.zero, right.zero]).cast(scale.dtype())
            * scale
    }
}

fn per_row(parameter: Value) -> Value {
    if parameter.rank() == 1 {
        parameter.unsqueeze(1)
    } else {
        parameter
    }
}

/// As [`integer_matmul`], for the convolution that the node describes.
fn integer_conv<'a>(
    node: Node<'a>,
    [x, weights]: [Value<'a>; 2],
    zeros: [Option<Value<'a>>; 2],
) -> Result<Value<'a>> {
    let (mut x, mut windows) = (x, windows(node, x, &x.kernel_shape(weights)?)?);
    let groups = node.positive("group", Some(1))?;
    if let Some(zero) = zeros[0] {
        let spatial = windows
            .iter_mut()
            .map(|window| std::mem::replace(&mut window.padding, Padding::NONE));
        let padding = Vec::from_iter([Padding::NONE; 2].into_iter().chain(spatial));
        x = match zero.as_constant() {
            _ if padding.iter().all(|ends| *ends == Padding::NONE) => x,
            Some(_) => x.pad(&padding, zero.to_scalar()?),
            // Bytes wrap, so this pads with the zero point and leaves the rest.
            None => (x - zero).pad(&padding, Scalar::from_i64(x.dtype(), 0)) + zero,
        };
    }
    let [input_zero, zero] = zeros.map(|zero| Some(zero?.cast(DType::I32)));
    let by_channel = input_zero.map(|input_zero| {
        let wide = weights.cast(DType::I32);
        let shifted = zero.map_or(wide, |zero| wide - zero.along(0, weights.rank()));
        shifted.merge(1..weights.rank()).sum(1).folded() * input_zero
    });
    let (weights, zero) = signed_weights(weights, zero);
    let by_patch = zero.map(|zero| {
        let ones = 1
            .like(weights)
            .broadcast_to(&[vec![groups.into()], weights.dims(1..)].concat());
        let patches = x.conv(ones.folded(), windows.clone(), groups);
        let repeated =
            |patches: Value<'a>| patches.repeat_interleave(1, weights.dim(0).div_floor(groups));
        match zero.rank() {
            0 => repeated(patches * zero),
            _ => {
                let patches = repeated(patches);
                patches * zero.per_channel(patches)
            }
        }
    });
    let y = x.conv(weights, windows, groups);
    let y = by_patch.map_or(y, |correction| y - correction);
    Ok(by_channel.map_or(y, |correction| y - correction.per_channel(y)))
}

pub fn matmul_integer(node: Node) -> Value {
    integer_matmul(
        node.inputs(),
        [zero_point(node, 2).map(per_row), zero_point(node, 3)],
    )
}

pub fn conv_integer(node: Node) -> Result<Value> {
    integer_conv(
        node,
        node.inputs(),
        [zero_point(node, 2), zero_point(node, 3)],
    )
}

/// Rounds numbers that have been divided by their scale to codes of `dtype`.
pub fn to_codes<'a>(
    node: Node<'a>,
    steps: Value<'a>,
    zero: Option<Value<'a>>,
    dtype: DType,
) -> Result<Item> {
    let steps = steps.upcast();
    let shifted = |x: Value<'a>| zero.map_or(x, |zero| x + zero.cast(x.dtype()));
    let codes = match StorageFormat::of(dtype) {
        None => shifted(steps.round()),
        Some(StorageFormat::Integer { bits, signed }) => {
            let lowest = if signed { -1 << (bits - 1) } else { 0 };
            shifted(steps.round()).clamp(lowest, lowest + (1 << bits) - 1)
        }
        Some(_) => shifted(steps),
    };
    encode(node, codes, dtype)
}

/// Quantises by the scale at `position` and the zero point after it, whose type is else `dtype`.
pub fn requantize<'a>(
    node: Node<'a>,
    real: Value<'a>,
    position: usize,
    dtype: DType,
) -> Result<Item> {
    let dtype = node
        .item(position + 1)
        .map_or(dtype, |_| node.dtype_of(position + 1));
    let steps = real / plain(node.input(position)).cast(real.dtype());
    to_codes(node, steps, zero_point(node, position + 1), dtype)
}

/// The inputs of `QuantizeLinear` or `DequantizeLinear`, with the axis and the length of the blocks
/// that the parameters are for. Those for each position of the axis become blocks of 1.
fn in_blocks(node: Node) -> Result<(QuantizedValue, usize, i64)> {
    let x = QuantizedValue::from(node, 0);
    if x.scale.rank() == 0 && x.zero.is_none_or(|zero| zero.rank() == 0) {
        return Ok((x, 0, 1));
    }
    let axis = x.codes.axis(node.int("axis", 1))?;
    Ok(match node.int("block_size", 0) {
        0 => (
            x.map_parameters(|vector| vector.along(axis, x.codes.rank())),
            axis,
            1,
        ),
        block => (x, axis, block),
    })
}

pub fn quantize(node: Node) -> Result<Item> {
    let (inputs, axis, block) = in_blocks(node)?;
    let QuantizedValue {
        codes: x,
        scale,
        zero,
    } = inputs.spread(axis, block);
    let dtype = node.dtype(
        "output_dtype",
        node.item(2).map_or(DType::U8, |_| node.dtype_of(2)),
    )?;
    let precision = node.dtype(
        "precision",
        if scale.dtype() == x.dtype() {
            x.dtype()
        } else {
            DType::F32
        },
    )?;
    let precision = if precision.is_float() {
        precision
    } else {
        DType::F32
    };
    to_codes(node, x.cast(precision) / scale.cast(precision), zero, dtype)
}

pub fn dequantize(node: Node) -> Result<Value> {
    let (x, axis, block) = in_blocks(node)?;
    Ok(x.dequantize_blocks(axis, block, node.dtype("output_dtype", x.scale.dtype())?))
}

pub fn dynamic_quantize(node: Node) -> Vec<Value> {
    let QuantizedValue { codes, scale, zero } = QuantizedValue::dynamic(node.input(0));
    [codes, scale].into_iter().chain(zero).collect()
}

pub fn linear_matmul(node: Node) -> Result<Item> {
    requantize(
        node,
        QuantizedValue::from(node, 0).matmul(QuantizedValue::from(node, 3)),
        6,
        node.dtype_of(0),
    )
}

pub fn linear_conv(node: Node) -> Result<Item> {
    let (x, weights) = (QuantizedValue::from(node, 0), QuantizedValue::from(node, 3));
    // Only onnxruntime's own version of the operator has this attribute.
    let channels = match node.flag("channels_last", false) {
        true => x.codes.last_axis(),
        false => 1,
    };
    let codes = [x.codes.move_axis(channels, 1), weights.codes];
    let sums = integer_conv(node, codes, [x.zero, weights.zero])?;
    let sums = sums.with_bias(node.optional(8)).cast(DType::F32);
    let steps = sums * (x.scale * weights.scale / plain(node.input(6))).per_channel(sums);
    let steps = steps.move_axis(1, channels);
    to_codes(node, steps, zero_point(node, 7), node.dtype_of(7))
}
