//! The values of packed and of quantised constants.

use tachylite_ir::{
    Blockwise, Constant, DType, Op, Quantized, Result, ScalarOp, StorageFormat, Tensor, TensorMut,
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
