//! The scalar operators.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use tachylite_ir::{Check, DType, Result, Scalar, ScalarOp, Sizes, TensorMut, bail, element_count};

use crate::cancellation;
use crate::compute_type::{BLOCK, ComputeType, Reader, map, widened};
use crate::view::View;

/// Applies an operator to views whose elements, in row-major order, each fill `shape`.
pub(crate) fn elementwise(op: ScalarOp, inputs: &[&View], shape: &[usize]) -> Result<View> {
    let dtypes: Vec<_> = inputs.iter().map(|input| input.dtype).collect();
    let (from, to) = (dtypes[0], op.result_type(&dtypes)?);
    let blockwise = Blockwise { inputs, shape, to };
    match (op, from.is_float(), to.is_float()) {
        (ScalarOp::Select, ..) => blockwise.on_bytes(select),
        // Every weight takes this cast when precision is lowered, so it skips the widening.
        (ScalarOp::Cast(DType::F16), ..) if from == DType::F32 => {
            blockwise.on_bytes(|inputs, output| {
                cast_slice_mut::<_, f16>(output).convert_from_f32_slice(cast_slice(inputs[0]));
            })
        }
        // So do these two, when unsigned codes become signed.
        (ScalarOp::Cast(_), ..)
            if from.is_integer() && to.is_integer() && from.bits() == to.bits() =>
        {
            blockwise.on_bytes(|inputs, output| output.copy_from_slice(inputs[0]))
        }
        (ScalarOp::Xor, ..) if from.is_integer() => {
            blockwise.on_bytes(|inputs, output| zip(inputs[0], inputs[1], output, |x, y| x ^ y))
        }
        (_, true, true) => blockwise.on_widened(|x, y, output| on_floats(op, x, y, output)),
        (_, true, false) => blockwise.on_widened(|x, y, output| from_floats(op, x, y, output)),
        (_, false, false) => {
            blockwise.on_widened(|x, y, output| on_integers(op, from, x, y, output))
        }
        (_, false, true) => blockwise.on_widened(|x, _, output| {
            map(x, output, |x| integer_to_float(x, to));
            Ok(())
        }),
    }
}

/// The same view, unless one of its elements does not pass the check.
pub(crate) fn checked(input: &View, check: &Check, sizes: &Sizes) -> Result<View> {
    let check = check.bind(sizes)?;
    let mut values = widened::<i128>(input)?
        .into_iter()
        .map(|value| value as i64);
    match values.find(|&value| !check.admits(value)) {
        Some(value) => Err(check.fault(value)),
        None => Ok(input.clone()),
    }
}

/// The operands and result type of an operator, which is applied a block at a time.
struct Blockwise<'a> {
    inputs: &'a [&'a View],
    shape: &'a [usize],
    to: DType,
}

impl Blockwise<'_> {
    /// Calls `fill` with the first index and the length of each block, and its bytes in the result.
    fn blocks(
        &self,
        mut fill: impl FnMut(&mut [Reader], usize, usize, &mut [u8]) -> Result<()>,
    ) -> Result<View> {
        let mut result = TensorMut::zeroed(self.to, self.shape)?;
        let total = element_count(self.shape);
        if total > 0 {
            let readers = self.inputs.iter().map(|input| Reader::new(input));
            let mut readers = readers.collect::<Result<Vec<_>>>()?;
            let blocks = result.as_bytes_mut().chunks_mut(self.to.bytes_for(BLOCK));
            for (first, bytes) in (0..total).step_by(BLOCK).zip(blocks) {
                cancellation::check_at(first / BLOCK)?;
                fill(&mut readers, first, BLOCK.min(total - first), bytes)?;
            }
        }
        Ok(result.into())
    }

    fn on_bytes(&self, function: impl Fn(&[&[u8]], &mut [u8])) -> Result<View> {
        self.blocks(|readers, first, length, output| {
            let inputs = readers.iter_mut().map(|reader| reader.bytes(first, length));
            function(&inputs.collect::<Vec<_>>(), output);
            Ok(())
        })
    }

    fn on_widened<In: ComputeType, Out: ComputeType>(
        &self,
        function: impl Fn(&[In], &[In], &mut [Out]) -> Result<()>,
    ) -> Result<View> {
        let mut operands = [[In::default(); BLOCK]; 2];
        let mut results = [Out::default(); BLOCK];
        self.blocks(|readers, first, length, output| {
            for (reader, operand) in readers.iter_mut().zip(&mut operands) {
                reader.read(first, &mut operand[..length]);
            }
            function(&operands[0], &operands[1], &mut results[..length])?;
            Out::narrow(self.to, &results[..length], output);
            Ok(())
        })
    }
}

fn select(inputs: &[&[u8]], output: &mut [u8]) {
    let size = output.len() / inputs[0].len();
    for (index, (element, &condition)) in output.chunks_mut(size).zip(inputs[0]).enumerate() {
        let chosen = if condition != 0 { inputs[1] } else { inputs[2] };
        element.copy_from_slice(&chosen[index * size..][..size]);
    }
}

#[inline]
fn zip<In: Copy, Out>(x: &[In], y: &[In], outputs: &mut [Out], function: impl Fn(In, In) -> Out) {
    for ((output, &x), &y) in outputs.iter_mut().zip(x).zip(y) {
        *output = function(x, y);
    }
}

fn on_floats(op: ScalarOp, x: &[f64], y: &[f64], output: &mut [f64]) -> Result<()> {
    match op {
        ScalarOp::Cast(_) => map(x, output, |x| x),
        ScalarOp::Neg => map(x, output, |x| -x),
        ScalarOp::Abs => map(x, output, f64::abs),
        ScalarOp::Sign => map(x, output, |x| if x == 0.0 { 0.0 } else { x.signum() }),
        ScalarOp::Floor => map(x, output, f64::floor),
        ScalarOp::Ceil => map(x, output, f64::ceil),
        ScalarOp::Round => map(x, output, f64::round_ties_even),
        ScalarOp::Sqrt => map(x, output, f64::sqrt),
        ScalarOp::Rsqrt => map(x, output, |x| 1.0 / x.sqrt()),
        ScalarOp::Exp => map(x, output, f64::exp),
        ScalarOp::Log => map(x, output, f64::ln),
        ScalarOp::Sin => map(x, output, f64::sin),
        ScalarOp::Cos => map(x, output, f64::cos),
        ScalarOp::Atan => map(x, output, f64::atan),
        ScalarOp::Tanh => map(x, output, f64::tanh),
        ScalarOp::Erf => map(x, output, libm::erf),
        ScalarOp::Sigmoid => map(x, output, |x| 1.0 / (1.0 + (-x).exp())),
        ScalarOp::Gelu => map(x, output, |x| x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2)),
        ScalarOp::GeluTanh => map(x, output, |x| {
            let inner = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x);
            x / 2.0 * (1.0 + inner.tanh())
        }),
        ScalarOp::Add => zip(x, y, output, |x, y| x + y),
        ScalarOp::Sub => zip(x, y, output, |x, y| x - y),
        ScalarOp::Mul => zip(x, y, output, |x, y| x * y),
        ScalarOp::Div => zip(x, y, output, |x, y| x / y),
        ScalarOp::Rem => zip(x, y, output, |x, y| x % y),
        ScalarOp::Pow => zip(x, y, output, f64::powf),
        ScalarOp::Min => zip(x, y, output, f64::smaller),
        ScalarOp::Max => zip(x, y, output, f64::larger),
        _ => bail!(Internal, "{op} does not map floats to floats"),
    }
    Ok(())
}

fn from_floats(op: ScalarOp, x: &[f64], y: &[f64], output: &mut [i128]) -> Result<()> {
    match op {
        ScalarOp::Cast(DType::Bool) => map(x, output, |x| (x != 0.0).into()),
        ScalarOp::Cast(to) => {
            let (lowest, highest) = (Scalar::lowest(to).to_i128(), Scalar::highest(to).to_i128());
            map(x, output, |x| (x as i128).clamp(lowest, highest));
        }
        _ => return compare(op, x, y, output),
    }
    Ok(())
}

fn compare<N: ComputeType>(op: ScalarOp, x: &[N], y: &[N], output: &mut [i128]) -> Result<()> {
    match op {
        ScalarOp::Equal => zip(x, y, output, |x, y| (x == y).into()),
        ScalarOp::Less => zip(x, y, output, |x, y| (x < y).into()),
        ScalarOp::LessEqual => zip(x, y, output, |x, y| (x <= y).into()),
        _ => bail!(Internal, "{op} is not a comparison"),
    }
    Ok(())
}

fn on_integers(
    op: ScalarOp,
    dtype: DType,
    x: &[i128],
    y: &[i128],
    output: &mut [i128],
) -> Result<()> {
    let width = dtype.bits() as i128;
    let places = |count: i128| if count < 0 { width } else { count.min(width) };
    match op {
        ScalarOp::Cast(_) => map(x, output, |x| x),
        ScalarOp::Neg => map(x, output, |x| -x),
        ScalarOp::Abs => map(x, output, i128::abs),
        ScalarOp::Sign => map(x, output, i128::signum),
        ScalarOp::Not if dtype == DType::Bool => map(x, output, |x| 1 - x),
        ScalarOp::Not => map(x, output, |x| !x),
        ScalarOp::Add => zip(x, y, output, |x, y| x + y),
        ScalarOp::Sub => zip(x, y, output, |x, y| x - y),
        ScalarOp::Mul => zip(x, y, output, i128::times),
        ScalarOp::Div => zip(x, y, output, |x, y| x.checked_div(y).unwrap_or(0)),
        ScalarOp::Rem => zip(x, y, output, |x, y| x.checked_rem(y).unwrap_or(0)),
        ScalarOp::Pow => zip(x, y, output, integer_power),
        ScalarOp::Min => zip(x, y, output, i128::min),
        ScalarOp::Max => zip(x, y, output, i128::max),
        ScalarOp::And => zip(x, y, output, |x, y| x & y),
        ScalarOp::Or => zip(x, y, output, |x, y| x | y),
        ScalarOp::Xor => zip(x, y, output, |x, y| x ^ y),
        ScalarOp::ShiftLeft => zip(x, y, output, |x, y| x << places(y)),
        ScalarOp::ShiftRight => zip(x, y, output, |x, y| x >> places(y)),
        _ => return compare(op, x, y, output),
    }
    Ok(())
}

fn integer_power(mut base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut power, mut remaining) = (1, exponent.unsigned_abs());
    while remaining > 0 {
        if remaining % 2 == 1 {
            power = base.times(power);
        }
        (base, remaining) = (base.times(base), remaining / 2);
    }
    power
}

/// An `f64` that rounds to the same float of the given type as the integer does.
fn integer_to_float(value: i128, to: DType) -> f64 {
    /// The low bits of a 64-bit integer that an `f64` may be unable to hold.
    const EXCESS: i128 = (1 << (64 - f64::MANTISSA_DIGITS)) - 1;
    let is_exact = value.abs() >> f64::MANTISSA_DIGITS == 0 || value & EXCESS == 0;
    match is_exact || to == DType::F64 {
        true => value as f64,
        // Rounding to odd keeps the second rounding from seeing a false tie.
        false => (value & !EXCESS | (EXCESS + 1)) as f64,
    }
}
