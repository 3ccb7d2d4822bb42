//! Fourier transforms, windows and mel filters.
//!
//! A transform is a matmul with a matrix of roots of unity, which every target does well. A long
//! one is first split into two short ones.

use std::f64::consts::TAU;

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Dim, Result, Tensor, Window, ensure};

use crate::import::Node;

/// The longest transform that is one matmul if it could be split.
const LONGEST_DIRECT: usize = 512;

/// The longest transform, and the longest whose length is prime.
const LONGEST: usize = 1 << 22;
const LONGEST_PRIME: usize = 1 << 13;

#[derive(Clone, Copy)]
struct Complex<'a> {
    real: Value<'a>,
    /// None if it is 0.
    imaginary: Option<Value<'a>>,
}

impl<'a> Complex<'a> {
    /// From a tensor whose last axis holds one or two parts.
    fn from_parts(x: Value<'a>) -> Result<Self> {
        let last = x.axis(-1)?;
        let parts = x.tracer.pin(&x.dim(last));
        require!(parts == 1 || parts == 2, "{x} is neither real nor complex");
        Ok(Self {
            real: x.at(last, 0),
            imaginary: (parts == 2).then(|| x.at(last, 1)),
        })
    }

    fn to_parts(self) -> Value<'a> {
        let (tracer, real) = (self.real.tracer, self.real);
        let imaginary = self
            .imaginary
            .unwrap_or_else(|| tracer.zeros(real.dtype(), &real.shape()));
        tracer.stack(&[real, imaginary], real.rank())
    }

    fn map(self, function: impl Fn(Value<'a>) -> Value<'a>) -> Self {
        Self {
            real: function(self.real),
            imaginary: self.imaginary.map(function),
        }
    }

    fn conjugate(self) -> Self {
        Self {
            imaginary: self.imaginary.map(|part| -part),
            ..self
        }
    }

    /// The matmul with exp(−2πi · row · column / period), for a matrix of the given size.
    fn turned(
        self,
        period: usize,
        size: [usize; 2],
        times: fn(Value<'a>, Value<'a>) -> Value<'a>,
    ) -> Self {
        let tracer = self.real.tracer;
        let steps = tracer.iota(DType::I64, size[0]).unsqueeze(1)
            * tracer.iota(DType::I64, size[1])
            % period as i64;
        let [cosine, sine] = [0.0, 0.25].map(|quarter| {
            let table =
                (0..period).map(|step| cosine_of_turns(step as f64 / period as f64 - quarter));
            let table = tracer.constant(Tensor::vector(table.collect::<Vec<_>>()));
            table.cast(self.real.dtype()).gather(0, steps).folded()
        });
        let (real, imaginary) = (times(self.real, cosine), -times(self.real, sine));
        match self.imaginary {
            None => Self {
                real,
                imaginary: Some(imaginary),
            },
            Some(part) => Self {
                real: real + times(part, sine),
                imaginary: Some(imaginary + times(part, cosine)),
            },
        }
    }

    /// The first `kept` frequencies of the last axis, which has the given length.
    fn transform(self, length: usize, kept: usize) -> Result<Self> {
        let factor = (2..=length.isqrt())
            .rev()
            .find(|&factor| length.is_multiple_of(factor));
        let Some(rows) = factor.filter(|_| length > LONGEST_DIRECT) else {
            ensure!(
                length <= LONGEST_PRIME,
                Unsupported,
                "a length with the prime factor {length} is not supported"
            );
            return Ok(self.turned(length, [length, kept], Value::matmul));
        };
        let (last, columns) = (self.real.last_axis(), length / rows);
        let down = self
            .map(|part| part.split_into(last, rows).transposed())
            .transform(rows, rows)?;
        let twisted = down.turned(length, [columns, rows], |part, roots| part * roots);
        let across = twisted.map(Value::transposed).transform(columns, columns)?;
        Ok(across.map(|part| part.transposed().merge(last..last + 2).slice(last, 0, kept)))
    }
}

/// Exact at every quarter of a turn.
fn cosine_of_turns(turns: f64) -> f64 {
    let from_peak = (turns - turns.round()).abs();
    (TAU * (0.25 - from_peak)).sin()
}

fn transform_length(node: Node, length: &Dim) -> Result<usize> {
    let length = node.tracer.pin(length);
    require!(length > 0, "the length of the transform is {length}");
    ensure!(
        length as usize <= LONGEST,
        Unsupported,
        "a transform is limited to {LONGEST} points"
    );
    Ok(length as usize)
}

pub fn dft(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axis = match node.optional(2) {
        Some(axis) => axis.to_int()?,
        None => node.int("axis", if node.opset < 20 { 1 } else { -2 }),
    };
    let (axis, last) = (x.axis(axis)?, x.axis(-2)?);
    require!(axis <= last, "the last axis holds the parts of a number");
    let (is_inverse, is_onesided) = (node.flag("inverse", false), node.flag("onesided", false));
    let natural = if is_inverse && is_onesided {
        (x.dim(axis) - 1) * 2
    } else {
        x.dim(axis)
    };
    let length = transform_length(node, &node.optional(1).map_or(Ok(natural), Value::to_dim)?)?;
    let half = length / 2 + 1;

    let mut signal = Complex::from_parts(x.upcast().move_axis(axis, last))?;
    if is_inverse && is_onesided {
        // A frequency stands for its mirror image too, unless it is its own.
        let weight = |bin: usize| {
            if bin == 0 || 2 * bin == length {
                1.0
            } else {
                2.0
            }
        };
        let weights = node
            .tracer
            .constant(Tensor::vector(Vec::from_iter((0..half).map(weight))));
        signal = signal.map(|part| part.resized(last, half) * weights.cast(part.dtype()));
    }
    let signal = signal.map(|part| part.resized(last, length));
    let y = match is_inverse {
        false => signal
            .transform(length, if is_onesided { half } else { length })?
            .to_parts(),
        true => {
            let y = signal.conjugate().transform(length, length)?.conjugate();
            (if is_onesided {
                y.real.unsqueeze(last + 1)
            } else {
                y.to_parts()
            }) / length as f64
        }
    };
    Ok(y.move_axis(last, axis).cast(x.dtype()))
}

pub fn stft(node: Node) -> Result<Value> {
    let (x, step, window) = (node.input(0), node.input(1).to_int()?, node.optional(2));
    require!(step > 0, "the frame step is {step}");
    // PyTorch leaves out the axis of parts.
    let x = if x.rank() == 2 { x.unsqueeze(2) } else { x };
    let [_, samples, _] = x.sizes()?;
    let natural = window.map_or(samples.clone(), Value::count);
    let size = transform_length(node, &node.optional(3).map_or(Ok(natural), Value::to_dim)?)?;
    let taps = node.tracer.taps(
        &Window {
            size,
            stride: step as usize,
            ..Window::UNIT
        },
        &samples,
    );
    let frames = Complex::from_parts(x.upcast())?.map(|part| {
        let frames = part.gather(1, taps);
        window.map_or(frames, |window| frames * window.upcast())
    });
    let kept = if node.flag("onesided", true) {
        size / 2 + 1
    } else {
        size
    };
    Ok(frames.transform(size, kept)?.to_parts().cast(x.dtype()))
}

/// A sum of cosines of 0, 1, ... times the phase.
pub fn window<'a>(node: Node<'a>, coefficients: &[f64]) -> Result<Value<'a>> {
    let size = node.input(0).to_dim()?;
    let dtype = node.dtype("output_datatype", DType::F32)?;
    let steps = node.tracer.iota(
        if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        },
        &size,
    );
    let period = size - i64::from(!node.flag("periodic", true));
    let phase = steps * (TAU / period.like(steps));
    let terms = (0..)
        .zip(coefficients)
        .map(|(multiple, &weight)| (phase * multiple).cos() * weight);
    Ok(terms
        .fold(0.like(steps), |sum, term| sum + term)
        .cast(dtype))
}

pub fn hamming_window(node: Node) -> Result<Value> {
    match node.opset {
        ..29 => window(node, &[25.0 / 46.0, -21.0 / 46.0]),
        _ => window(
            node,
            &[node.float("alpha", 0.54), -node.float("beta", 0.46)],
        ),
    }
}

pub fn mel_weight_matrix(node: Node) -> Result<Value> {
    let (tracer, [filters, length]) = (node.tracer, node.inputs().map(Value::to_dim));
    let [_, _, rate, lowest, highest] = node
        .inputs()
        .map(|input| input.reshape(&[]).cast(DType::F32));
    let (filters, length) = (filters?, length?);
    // Mels are proportional to these logarithms.
    let [lowest, highest] = [lowest, highest].map(|hertz| (hertz / 700.0).log1p());
    let mels =
        tracer.iota(DType::F32, &filters + 2) * ((highest - lowest) / (&filters + 2)) + lowest;
    let edges = (700.0 * mels.expm1() * (&length + 1) / rate).floor();
    let [low, peak, high] = [0, 1, 2].map(|start| edges.slice(0, start, &filters));
    let bins = tracer
        .iota(DType::F32, length.div_floor(2) + 1)
        .unsqueeze(1);
    let slopes =
        ((bins - low) / (peak - low)).only_if(bins.less(peak), (high - bins) / (high - peak));
    let weights = slopes.max(0.0).replace_if(bins.equal(peak), 1);
    Ok(weights.cast(node.dtype("output_datatype", DType::F32)?))
}
