//! Tensors for cases to run on.

use itertools::Itertools;
use tachylite_ir::{DType, Scalar, Tensor};

/// A tensor with a function of each row-major position.
pub fn with_elements(
    dtype: DType,
    shape: &[usize],
    element: impl FnMut(usize) -> Scalar,
) -> Tensor {
    let (count, width) = (shape.iter().product(), dtype.bytes_for(1));
    let mut bytes = Vec::with_capacity(count * width);
    for element in (0..count).map(element) {
        bytes.extend_from_slice(&element.bits().to_le_bytes()[..width]);
    }
    Tensor::from_bytes(dtype, shape, &bytes).unwrap()
}

/// The same for numbers, which are rounded to the type.
pub fn tensor(dtype: DType, shape: &[usize], mut element: impl FnMut(usize) -> f64) -> Tensor {
    with_elements(dtype, shape, |position| {
        Scalar::from_f64(dtype, element(position))
    })
}

/// Seeded elements: floats in [-1, 1), and integers from the whole of their range.
pub fn random(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    with_elements(dtype, shape, |_| match dtype {
        DType::Bool => Scalar::from_bits(dtype, random.u64(..2)),
        _ if dtype.is_float() => Scalar::from_f64(dtype, 2.0 * random.f64() - 1.0),
        _ => Scalar::from_bits(dtype, random.u64(..) >> (64 - dtype.bits())),
    })
}

/// The text of a constant whose integers cover their type's range, which those of `seed=` do not.
pub fn literal(dtype: &str, shape: &[usize]) -> String {
    let elements = random(dtype.parse().unwrap(), shape, 7);
    let elements = Scalar::elements_of(&elements).join(", ");
    format!("{dtype}{shape:?} {{{elements}}}")
}
