//! Elementwise microkernels: one vector operation over a block of `f32`, or of `i32`.

use tachylite_ir::{DType, Scalar, ScalarOp};

use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::pair::Four;
use crate::simd::{Simd, Vector, math};

/// A scalar operator, or a few that often go together.
#[derive(Clone, Copy, Debug)]
pub enum VectorOp {
    Scalar(ScalarOp),
    AffineClamp(AffineClamp),
    /// `x / divisor`.
    Divide(f32),
    /// `x * y + z`, rounded twice.
    MulAdd,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x`, times a slope where it is negative.
    Leaky(f32),
    /// `y` where `x` is less than a threshold, or with a `sign` of -0 greater; and else `z`.
    Choose {
        threshold: f32,
        sign: f32,
    },
    /// The wrapping sum and difference of `i32`s.
    IntegerAdd,
    IntegerSub,
    /// The value of an `i32`.
    FromI32,
    /// Of an `i32`.
    Dequantize(Dequantizer),
    /// `x * y`, where `x` is an `i32`.
    Rescale,
    /// `x * y + z`, where `x` is an `i32`.
    RescaleAdd,
    /// `x & keep ^ flip`, on the bits of an `i32`.
    Bits {
        keep: u32,
        flip: u32,
    },
    ToI32(Bounds),
    /// To an `i32`.
    Quantize(Quantizer),
    /// `round(x / y) + z` as an `i32`.
    QuantizeBy(Bounds),
}

/// `round(x / divisor) + zero`, within bounds.
#[derive(Clone, Copy, Debug)]
pub struct Quantizer {
    pub divisor: Option<f32>,
    pub zero: f32,
    pub bounds: Bounds,
}

impl Quantizer {
    /// The `i32` code of a number that has been divided already. NaN gets the lowest. Loops branch
    /// around the division themselves: given the choice for one vector, the compiler always divides.
    #[inline(always)]
    pub(super) fn code<V: Vector>(self, steps: V) -> V {
        // Adding this rounds a small number, and leaves it in the low bits.
        const SHIFTER: f32 = (3 << 22) as f32;

        let Bounds(low, high) = self.bounds;
        let [low, high] = [
            steps.splat_like(low - self.zero),
            steps.splat_like(high - self.zero),
        ];
        let shifted = steps.blend(low.less(steps), low).clamp_max(high) + steps.splat_like(SHIFTER);
        shifted.integer_sub(steps.splat_like(SHIFTER - self.zero))
    }

    /// Whether the lowest code is not 0, which is the code of NaN.
    pub(super) fn is_signed(self) -> bool {
        self.bounds.0 < 0.0
    }

    /// NaN becomes the number whose code is 0.
    #[inline(always)]
    pub(super) fn without_nan<V: Vector>(self, steps: V) -> V {
        steps.blend(steps.equal(steps), steps.splat_like(-self.zero))
    }
}

/// `(x - zero) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Dequantizer {
    pub zero: f32,
    pub scale: f32,
}

impl Dequantizer {
    #[inline(always)]
    pub(super) fn apply<V: Vector>(self, x: V) -> V {
        (x - x.splat_like(self.zero)) * x.splat_like(self.scale)
    }
}

/// What a float is clamped to before it is truncated to an `i32`. NaN gives zero.
#[derive(Clone, Copy, Debug)]
pub struct Bounds(f32, f32);

impl Bounds {
    /// The integers that `f32` holds without gaps.
    pub const EXACT: Self = Self(-16_777_216.0, 16_777_216.0);

    /// The range of a type, if it is an integer of at most 16 bits.
    pub fn of(dtype: DType) -> Option<Self> {
        let float = |bound: Scalar| bound.to_f64() as f32;
        (dtype.is_integer() && dtype.bits() <= 16)
            .then(|| Self(float(Scalar::lowest(dtype)), float(Scalar::highest(dtype))))
    }

    #[inline(always)]
    fn clamp<V: Vector>(self, x: V) -> V {
        let number = x.blend(x.equal(x), x.splat_like(0.0));
        number
            .clamp_min(x.splat_like(self.0))
            .clamp_max(x.splat_like(self.1))
    }
}

/// `min(max(x * scale + shift, low), high)`, where no constant is NaN.
#[derive(Clone, Copy, Debug)]
pub struct AffineClamp {
    /// The scale, the shift and the two bounds.
    constants: [f32; 4],
    /// How many of them are settled.
    stages: usize,
}

impl AffineClamp {
    pub const IDENTITY: Self = Self {
        constants: [1.0, -0.0, f32::NEG_INFINITY, f32::INFINITY],
        stages: 0,
    };

    /// This followed by an operator with a constant, if that is still an affine clamp.
    pub fn then(mut self, op: ScalarOp, constant: f32) -> Option<Self> {
        let order = [ScalarOp::Mul, ScalarOp::Add, ScalarOp::Max, ScalarOp::Min];
        let stage = (self.stages..order.len()).find(|&stage| order[stage] == op)?;
        (self.constants[stage], self.stages) = (constant, stage + 1);
        Some(self)
    }
}

/// Applies `function` to as many of `operands` as it takes. Returns false, having done nothing, if
/// it has no vector loop for them.
///
/// # Safety
/// The matrices that are used must hold the extent. The output may be one of the operands.
#[inline(always)]
pub(super) unsafe fn map<S: Simd>(
    simd: S,
    function: VectorOp,
    operands: [MatrixPtr; 3],
    output: MatrixPtr,
    extent: Extent,
) -> bool {
    macro_rules! each {
        (|$($operand:ident),*| $value:expr) => {
            for row in 0..extent.rows {
                let [$($operand,)* ..] = operands;
                for_vectors!(S, extent.columns, |column, lanes| {
                    // SAFETY: the lanes are within the extent.
                    $(let $operand = unsafe { simd.load_first($operand.at(row, column), lanes) };)*
                    let value = $value;
                    // SAFETY: the lanes are within the extent.
                    unsafe { simd.store_first(output.at(row, column), lanes, value) };
                });
            }
        };
    }

    // For functions of many steps.
    macro_rules! interleaved {
        ($function:expr) => {
            for row in 0..extent.rows {
                let (input, output, mut column) = (operands[0].at(row, 0), output.at(row, 0), 0);
                // The portable code of the narrowest vectors is not worth its size.
                while S::LANES >= 4 && column + 4 * S::LANES <= extent.columns {
                    // SAFETY: the vectors are within the extent.
                    let x = unsafe { Four::load(simd, input.add(column)) };
                    let values: Four<S::Vector> = $function(x);
                    // SAFETY: the vectors are within the extent.
                    unsafe { values.store(simd, output.add(column)) };
                    column += 4 * S::LANES;
                }
                while column < extent.columns {
                    let lanes = S::LANES.min(extent.columns - column);
                    // SAFETY: the lanes are within the extent.
                    let x = unsafe { simd.load_first(input.add(column), lanes) };
                    let value = $function(x);
                    // SAFETY: the lanes are within the extent.
                    unsafe { simd.store_first(output.add(column), lanes, value) };
                    column += lanes;
                }
            }
        };
    }

    let has_large_angles = || {
        simd.vectorize(
            #[inline(always)]
            || {
                // SAFETY: the operand holds the extent.
                unsafe { largest(simd, operands[0], extent) > math::MAX_ANGLE }
            },
        )
    };
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match function {
        VectorOp::AffineClamp(AffineClamp {
            constants: [scale, shift, low, high],
            ..
        }) => each!(|x| {
            let line = x * simd.splat(scale) + simd.splat(shift);
            line.clamp_min(simd.splat(low)).clamp_max(simd.splat(high))
        }),
        VectorOp::Divide(divisor) => each!(|x| x / simd.splat(divisor)),
        VectorOp::Leaky(slope) => each!(|x| (x * simd.splat(slope)).blend(x.less(zero), x)),
        VectorOp::Choose { threshold, sign } => {
            let sign = simd.splat(sign);
            each!(|x, y, z| y.blend(x.xor(sign).less(simd.splat(threshold).xor(sign)), z));
        }
        VectorOp::IntegerAdd => each!(|x, y| x.integer_add(y)),
        VectorOp::IntegerSub => each!(|x, y| x.integer_sub(y)),
        VectorOp::Silu => interleaved!(math::silu),
        VectorOp::FromI32 => each!(|x| x.integer_to_float()),
        VectorOp::Dequantize(dequantizer) => each!(|x| dequantizer.apply(x.integer_to_float())),
        VectorOp::Rescale => each!(|x, y| x.integer_to_float() * y),
        VectorOp::RescaleAdd => each!(|x, y, z| x.integer_to_float() * y + z),
        VectorOp::Bits { keep, flip } => {
            let (keep, flip) = (
                simd.splat(f32::from_bits(keep)),
                simd.splat(f32::from_bits(flip)),
            );
            each!(|x| x.and(keep).xor(flip));
        }
        VectorOp::ToI32(bounds) => each!(|x| bounds.clamp(x).float_to_integer()),
        VectorOp::Quantize(quantizer) => match quantizer.divisor {
            Some(step) => each!(|x| quantizer.code(quantizer.without_nan(x / simd.splat(step)))),
            None => each!(|x| quantizer.code(quantizer.without_nan(x))),
        },
        VectorOp::QuantizeBy(bounds) => {
            each!(|x, y, z| bounds.clamp((x / y).round() + z).float_to_integer())
        }
        VectorOp::MulAdd => each!(|x, y, z| x * y + z),
        VectorOp::Scalar(op) => match op {
            ScalarOp::Sin | ScalarOp::Cos if has_large_angles() => return false,
            ScalarOp::Sin => interleaved!(math::sine::<_, false>),
            ScalarOp::Cos => interleaved!(math::sine::<_, true>),
            ScalarOp::Atan => interleaved!(math::atan),
            ScalarOp::Log => each!(|x| math::log(x)),
            ScalarOp::Cast(DType::BF16) => each!(|x| x.round_to_bf16()),
            ScalarOp::Neg => each!(|x| x.negate()),
            ScalarOp::Abs => each!(|x| x.abs()),
            ScalarOp::Floor => each!(|x| x.floor()),
            ScalarOp::Ceil => each!(|x| x.negate().floor().negate()),
            ScalarOp::Round => each!(|x| x.round()),
            ScalarOp::Sqrt => each!(|x| x.sqrt()),
            ScalarOp::Rsqrt => each!(|x| one / x.sqrt()),
            ScalarOp::Exp => interleaved!(math::exp),
            ScalarOp::Tanh => interleaved!(math::tanh),
            ScalarOp::Erf => interleaved!(math::erf),
            ScalarOp::Sigmoid => interleaved!(math::sigmoid),
            ScalarOp::Gelu => interleaved!(math::gelu),
            ScalarOp::GeluTanh => interleaved!(math::gelu_tanh),
            ScalarOp::Cast(DType::F16) => each!(|x| {
                let halves = simd.to_halves(x);
                // SAFETY: the array holds any vector.
                unsafe { simd.load_halves(halves.as_ptr()) }
            }),
            ScalarOp::Add => each!(|x, y| x + y),
            ScalarOp::Sub => each!(|x, y| x - y),
            ScalarOp::Mul => each!(|x, y| x * y),
            ScalarOp::Div => each!(|x, y| x / y),
            ScalarOp::Min => each!(|x, y| x.minimum(y)),
            ScalarOp::Max => each!(|x, y| x.maximum(y)),
            _ => return false,
        },
    }
    true
}

/// The greatest magnitude that is not NaN.
///
/// # Safety
/// The matrix must hold the extent.
#[inline(always)]
unsafe fn largest<S: Simd>(simd: S, values: MatrixPtr, extent: Extent) -> f32 {
    let mut peaks = simd.splat(0.0);
    for row in 0..extent.rows {
        for_vectors!(S, extent.columns, |column, lanes| {
            // SAFETY: the lanes are within the extent.
            let magnitude = unsafe { simd.load_first(values.at(row, column), lanes) }.abs();
            peaks = magnitude.blend(peaks.less(magnitude), peaks);
        });
    }
    simd.to_array(simd.reduce_max(peaks))[0]
}
