//! The values of packed and of quantised constants, and the sums of their codes.

use tachylite_ir::{
    Blockwise, Constant, Contents, DType, Op, Quantized, Reduction, Result, ScalarOp,
    StorageFormat, Tensor, TensorMut,
};

use crate::{cancellation, materialize};

/// A byte for each of the integers that are packed in `bytes`.
pub(crate) fn unpack(constant: &Constant, bits: u32, bytes: &Constant) -> Result<Tensor> {
    let signed = matches!(constant.dtype(), DType::I8 | DType::I4 | DType::I2);
    let format = StorageFormat::Integer { bits, signed };
    let mut integers = TensorMut::zeroed(constant.dtype(), constant.shape())?;
    let groups = integers.as_bytes_mut().chunks_mut(8 / bits as usize);
    for (group, byte) in groups.zip(materialize(bytes)?.as_bytes()) {
        for (position, integer) in (0..).zip(group) {
            *integer = format.extend(byte >> (position * bits));
        }
    }
    Ok(integers.freeze())
}

/// `(code - zero point) * scale` for each code.
pub(crate) fn dequantize(quantized: &Quantized) -> Result<Tensor> {
    let shape = quantized.codes().shape();
    let codes = materialize(quantized.codes())?;
    let mut values = TensorMut::zeroed(DType::F32, shape)?;
    let elements = values.as_mut_slice::<f32>()?;
    for (value, &code) in elements.iter_mut().zip(codes.as_bytes()) {
        *value = match quantized.is_signed() {
            true => (code as i8).into(),
            false => code.into(),
        };
    }
    by_block(elements, shape, quantized.zero_points(), |x, zero| x - zero)?;
    by_block(elements, shape, quantized.scales(), |x, scale| x * scale)?;
    cast(values.freeze().into(), quantized.dtype())
}

/// The sums of constant bytes along one axis, if the constant is that. Every integer matmul has them for
/// its zero point, and evaluated step by step they would take longer than all else in compiling it.
pub(crate) fn sums_of_codes(constant: &Constant) -> Result<Option<Tensor>> {
    let step = |constant: &Constant| match constant.contents() {
        Contents::Lazy { op, inputs } => Some((op.clone(), inputs.first()?.clone())),
        _ => None,
    };
    let Some((
        Op::Reduce {
            reduction: Reduction::Sum,
            axes,
        },
        widened,
    )) = step(constant)
    else {
        return Ok(None);
    };
    let (&[axis], Some((Op::Elementwise(ScalarOp::Cast(DType::I32)), codes))) =
        (&axes[..], step(&widened))
    else {
        return Ok(None);
    };
    if !matches!(codes.dtype(), DType::I8 | DType::U8) || codes.count() == 0 {
        return Ok(None);
    }
    let (length, width) = (
        codes.shape()[axis],
        codes.shape()[axis + 1..].iter().product(),
    );
    // Flipping the sign bit and taking its value off again extends the sign.
    let sign = if codes.dtype() == DType::I8 { 0x80 } else { 0 };
    let add =
        |sum: i32, &code: &u8| sum.wrapping_add(i32::from(code ^ sign).wrapping_sub(sign.into()));
    let (codes, mut sums) = (
        materialize(&codes)?,
        TensorMut::zeroed(DType::I32, constant.shape())?,
    );
    let matrices = codes.as_bytes().chunks(length * width);
    for (matrix, sums) in matrices.zip(sums.as_mut_slice::<i32>()?.chunks_mut(width)) {
        cancellation::check()?;
        match sums {
            [sum] => *sum = matrix.iter().fold(0, add),
            _ => matrix.chunks(width).for_each(|row| {
                (sums.iter_mut().zip(row)).for_each(|(sum, code)| *sum = add(*sum, code));
            }),
        }
    }
    Ok(Some(sums.freeze()))
}

/// Combines each element with its block's value.
fn by_block(
    elements: &mut [f32],
    shape: &[usize],
    Blockwise { values, block }: &Blockwise,
    combine: impl Fn(f32, f32) -> f32,
) -> Result<()> {
    let floats = cast(values.clone(), DType::F32)?;
    let (floats, counts) = (floats.as_slice::<f32>()?, values.shape());
    let last = |sizes: &[usize]| sizes.last().copied().unwrap_or(1);
    for (mut index, row) in elements.chunks_mut(last(shape)).enumerate() {
        cancellation::check()?;
        let (mut first, mut stride) = (0, last(counts));
        for axis in (0..shape.len().saturating_sub(1)).rev() {
            first += index % shape[axis] / block[axis] * stride;
            (index, stride) = (index / shape[axis], stride * counts[axis]);
        }
        for (run, &value) in row.chunks_mut(last(block)).zip(&floats[first..]) {
            run.iter_mut().for_each(|x| *x = combine(*x, value));
        }
    }
    Ok(())
}

fn cast(constant: Constant, dtype: DType) -> Result<Tensor> {
    match constant.dtype() == dtype {
        true => materialize(&constant),
        false => materialize(&Constant::lazy(
            Op::from(ScalarOp::Cast(dtype)),
            vec![constant],
        )?),
    }
}
