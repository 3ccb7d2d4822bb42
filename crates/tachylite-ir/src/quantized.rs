//! Quantised constants: affine quantisation with a block shape, as in MLIR's sub-channel type.
//!
//! One block shape covers every granularity. For weights of `[K, N]` it is `[K, N]` per tensor,
//! `[K, 1]` per output channel, and `[32, 1]` for groups of 32 along K.

use crate::{Constant, Contents, DType, Op, Result, Scalar, ScalarOp, ensure};

/// The parts of a constant whose elements are `(code - zero point) * scale`. That is computed in
/// `f32`, and then rounded to the constant's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quantized {
    dtype: DType,
    codes: Constant,
    bits: u32,
    scales: Blockwise,
    zero_points: Blockwise,
}

/// Scales or zero points: the element at a coordinate has the value at `coordinate / block`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Blockwise {
    /// One for each block, counting the partial block at the end of an axis.
    pub values: Constant,
    /// The size of a block along each axis.
    pub block: Vec<usize>,
}

impl Blockwise {
    /// One value for a whole tensor of the given shape.
    pub fn uniform(value: Scalar, shape: &[usize]) -> Self {
        Self {
            values: Constant::unit(value, shape.len()),
            block: shape.to_vec(),
        }
    }

    /// Checks the values against a tensor's shape, and cuts the block down to that shape, so that
    /// equal quantisations compare equal.
    fn fitted(mut self, shape: &[usize], name: &str) -> Result<Self> {
        let Self { values, block } = &mut self;
        let counts = (shape.iter().zip(&*block)).map(|(size, &block)| size.div_ceil(block));
        ensure!(
            block.len() == shape.len()
                && !block.contains(&0)
                && counts.eq(values.shape().iter().copied()),
            InvalidModel,
            "the {name} {} are not one for each block {block:?} of {shape:?}",
            values.ty()
        );
        for (block, &size) in block.iter_mut().zip(shape) {
            *block = size.min(*block);
        }
        Ok(self)
    }
}

impl Quantized {
    /// Checks that the parts fit each other.
    ///
    /// `dtype` is a float. The codes are `i8` or `u8`, which may be [packed](Constant::packed).
    /// The scales are `f32`, `f16` or `bf16`, and the zero points are that or bytes.
    pub fn new(
        dtype: DType,
        codes: Constant,
        scales: Blockwise,
        zero_points: Blockwise,
    ) -> Result<Self> {
        let is_byte = |part: &Constant| matches!(part.dtype(), DType::I8 | DType::U8);
        let is_float = |part: &Constant| part.dtype().accumulator() == DType::F32;
        ensure!(
            codes.count() > 0,
            InvalidModel,
            "a quantised constant cannot be empty"
        );
        ensure!(
            dtype.is_float()
                && is_byte(&codes)
                && is_float(&scales.values)
                && (is_byte(&zero_points.values) || is_float(&zero_points.values)),
            InvalidModel,
            "{dtype} cannot be quantised as codes of {}, scales of {} and zero points of {}",
            codes.dtype(),
            scales.values.dtype(),
            zero_points.values.dtype()
        );
        Ok(Self {
            dtype,
            bits: width_of(&codes),
            scales: scales.fitted(codes.shape(), "scales")?,
            zero_points: zero_points.fitted(codes.shape(), "zero points")?,
            codes,
        })
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The codes, which have the constant's shape.
    pub fn codes(&self) -> &Constant {
        &self.codes
    }

    /// The bits that hold every code: 8, or the width that they are packed at, or 4 for bytes that
    /// are known to need no more.
    pub fn bits(&self) -> u32 {
        self.bits
    }

    /// Whether the codes are in two's complement.
    pub fn is_signed(&self) -> bool {
        self.codes.dtype() == DType::I8
    }

    /// The step between neighbouring codes.
    pub fn scales(&self) -> &Blockwise {
        &self.scales
    }

    /// The code that stands for 0. It need not be whole.
    pub fn zero_points(&self) -> &Blockwise {
        &self.zero_points
    }

    /// What the codes, at their width, and the scales and zero points take together.
    pub fn bytes(&self) -> usize {
        let parameters = [&self.scales.values, &self.zero_points.values];
        let parameters = parameters.map(|values| values.dtype().bytes_for(values.count()));
        self.codes.count().div_ceil(8 / self.bits as usize) + parameters[0] + parameters[1]
    }

    /// Whether scales and zero points change along an axis only at multiples of `length`.
    pub fn is_constant_within(&self, axis: usize, length: usize) -> bool {
        let fits = |Blockwise { values, block }: &Blockwise| {
            values.shape()[axis] == 1 || block[axis].is_multiple_of(length)
        };
        fits(&self.scales) && fits(&self.zero_points)
    }
}

/// ONNX had no 4-bit types before opset 21, so older models keep such codes in whole bytes, or split
/// bytes with bitwise operators.
fn width_of(codes: &Constant) -> u32 {
    let is_signed = codes.dtype() == DType::I8;
    match codes.contents() {
        Contents::Packed { bits, .. } => *bits,
        Contents::Stored(bytes) => {
            let offset = if is_signed { 8 } else { 0 };
            let merge = |seen: u8, byte: &u8| seen | byte.wrapping_add(offset);
            // True bytes show themselves in the first chunk, so the rest is not paged in.
            let fits = |chunk: &[u8]| chunk.iter().fold(0, merge) < 16;
            if bytes.chunks(256).all(fits) { 4 } else { 8 }
        }
        Contents::Lazy { op, inputs } => match op {
            _ if op.is_view() || matches!(op, Op::Concat { .. }) => {
                inputs.iter().map(width_of).max().unwrap_or(8)
            }
            Op::Elementwise(ScalarOp::And) if !is_signed => {
                inputs.iter().map(width_of).min().unwrap_or(8)
            }
            Op::Elementwise(ScalarOp::ShiftRight) => {
                let count = inputs[1].beneath_views().0.as_scalar();
                match count.is_some_and(|count| count.to_i64() >= 4) {
                    true => 4,
                    false => 8,
                }
            }
            _ => 8,
        },
        Contents::Quantized(_) => 8,
    }
}
