//! Compute types: all arithmetic is done in `f64` for floats, and in `i128` for integers and
//! `bool`. An operator widens its inputs, computes, and narrows its result.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tachylite_ir::{DType, Result, Scalar, TensorMut, error, round_to_odd};

use crate::cancellation;
use crate::view::View;

/// The number of elements converted at a time: a few widened blocks fit in the L1 cache.
pub(crate) const BLOCK: usize = 512;

/// Calls a function that is generic over the [`ComputeType`] that holds an element type.
macro_rules! dispatch_dtype {
    ($dtype:expr, $($function:ident)::+($($argument:expr),*)) => {
        match $dtype.is_float() {
            true => $($function)::+::<f64>($($argument),*),
            false => $($function)::+::<i128>($($argument),*),
        }
    };
}
pub(crate) use dispatch_dtype;

/// A type that holds every value of a family of element types.
pub(crate) trait ComputeType: Copy + Default + PartialOrd + Zeroable {
    fn of(scalar: Scalar) -> Self;
    /// Converts at most a [`BLOCK`] of aligned elements.
    fn widen(dtype: DType, bytes: &[u8], values: &mut [Self]);
    /// Rounds or wraps at most a [`BLOCK`] of values into aligned elements.
    fn narrow(dtype: DType, values: &[Self], bytes: &mut [u8]);
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn smaller(self, other: Self) -> Self {
        if self.is_nan() || self <= other {
            self
        } else {
            other
        }
    }

    fn larger(self, other: Self) -> Self {
        if self.is_nan() || self >= other {
            self
        } else {
            other
        }
    }
}

/// Writes a function of each input to the output at the same position.
#[inline]
pub(crate) fn map<In: Copy, Out>(inputs: &[In], outputs: &mut [Out], function: impl Fn(In) -> Out) {
    for (output, &input) in outputs.iter_mut().zip(inputs) {
        *output = function(input);
    }
}

fn widen_halves(halves: &(impl HalfFloatSliceExt + ?Sized), values: &mut [f64]) {
    let singles = &mut [0.0; BLOCK][..values.len()];
    halves.convert_to_f32_slice(singles);
    map(singles, values, f64::from);
}

fn narrow_halves(values: &[f64], halves: &mut (impl HalfFloatSliceExt + ?Sized)) {
    let singles = &mut [0.0; BLOCK][..values.len()];
    map(values, singles, round_to_odd);
    halves.convert_from_f32_slice(singles);
}

impl ComputeType for f64 {
    fn of(scalar: Scalar) -> Self {
        scalar.to_f64()
    }

    fn widen(dtype: DType, bytes: &[u8], values: &mut [Self]) {
        match dtype {
            DType::F16 => widen_halves(cast_slice::<_, f16>(bytes), values),
            DType::BF16 => widen_halves(cast_slice::<_, bf16>(bytes), values),
            DType::F32 => map(cast_slice::<_, f32>(bytes), values, f64::from),
            _ => values.copy_from_slice(cast_slice(bytes)),
        }
    }

    fn narrow(dtype: DType, values: &[Self], bytes: &mut [u8]) {
        match dtype {
            DType::F16 => narrow_halves(values, cast_slice_mut::<_, f16>(bytes)),
            DType::BF16 => narrow_halves(values, cast_slice_mut::<_, bf16>(bytes)),
            DType::F32 => map(values, cast_slice_mut(bytes), |value| value as f32),
            _ => bytes.copy_from_slice(cast_slice(values)),
        }
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }
}

impl ComputeType for i128 {
    fn of(scalar: Scalar) -> Self {
        scalar.to_i128()
    }

    fn widen(dtype: DType, bytes: &[u8], values: &mut [Self]) {
        fn extend<T: Pod + Into<i128>>(bytes: &[u8], values: &mut [i128]) {
            map(cast_slice(bytes), values, T::into);
        }
        match dtype {
            DType::Bool => map(bytes, values, |byte| (byte != 0).into()),
            DType::I8 => extend::<i8>(bytes, values),
            DType::U8 => extend::<u8>(bytes, values),
            DType::I16 => extend::<i16>(bytes, values),
            DType::U16 => extend::<u16>(bytes, values),
            DType::I32 => extend::<i32>(bytes, values),
            DType::U32 => extend::<u32>(bytes, values),
            DType::I64 => extend::<i64>(bytes, values),
            _ => extend::<u64>(bytes, values),
        }
    }

    fn narrow(dtype: DType, values: &[Self], bytes: &mut [u8]) {
        match dtype.bits() {
            _ if dtype == DType::Bool => map(values, bytes, |value| (value != 0).into()),
            8 => map(values, bytes, |value| value as u8),
            16 => map(values, cast_slice_mut(bytes), |value| value as u16),
            32 => map(values, cast_slice_mut(bytes), |value| value as u32),
            _ => map(values, cast_slice_mut(bytes), |value| value as u64),
        }
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }
}

/// A vector of zeros. Fails instead of aborting if there is too little memory.
pub(crate) fn zeros<T: Zeroable>(count: usize) -> Result<Vec<T>> {
    tachylite_ir::zeroed_vec(count)
        .ok_or_else(|| error!(OutOfMemory, "too little memory for {count} numbers"))
}

/// Reads a non-empty view a block at a time.
pub(crate) struct Reader {
    view: View,
    loop_nest: crate::strided::LoopNest,
    /// `u64`s, so that the block is aligned for every element type.
    block: Vec<u64>,
}

impl Reader {
    pub fn new(view: &View) -> Result<Self> {
        // Reading across a transposed view would miss the cache at every element.
        let view = match view.loop_nest().transposed_axis() {
            Some(_) if !view.layout.strides.contains(&0) => view.dense()?,
            _ => view.clone(),
        };
        Ok(Self {
            loop_nest: view.loop_nest(),
            block: vec![0; BLOCK.min(view.count())],
            view,
        })
    }

    /// At most a [`BLOCK`] of elements, aligned, from the given row-major index on.
    pub fn bytes(&mut self, first: usize, count: usize) -> &[u8] {
        let View { dtype, bytes, .. } = &self.view;
        let block = &mut cast_slice_mut(&mut self.block)[..dtype.bytes_for(count)];
        self.loop_nest.read(*dtype, bytes, first, block);
        block
    }

    /// As [`Reader::bytes`], widened.
    pub fn read<N: ComputeType>(&mut self, first: usize, values: &mut [N]) {
        N::widen(self.view.dtype, self.bytes(first, values.len()), values);
    }
}

/// Every element of a view, in row-major order.
pub(crate) fn widened<N: ComputeType>(view: &View) -> Result<Vec<N>> {
    let mut values = zeros(view.count())?;
    if !values.is_empty() {
        let mut reader = Reader::new(view)?;
        for (index, block) in values.chunks_mut(BLOCK).enumerate() {
            cancellation::check_at(index)?;
            reader.read(index * BLOCK, block);
        }
    }
    Ok(values)
}

/// The tensor that holds the values, rounded or wrapped to its type.
pub(crate) fn narrowed<N: ComputeType>(
    dtype: DType,
    shape: &[usize],
    values: &[N],
) -> Result<View> {
    let mut tensor = TensorMut::zeroed(dtype, shape)?;
    let blocks = tensor.as_bytes_mut().chunks_mut(dtype.bytes_for(BLOCK));
    for (index, (values, bytes)) in values.chunks(BLOCK).zip(blocks).enumerate() {
        cancellation::check_at(index)?;
        N::narrow(dtype, values, bytes);
    }
    Ok(tensor.into())
}
