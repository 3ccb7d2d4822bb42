//! The evaluator's values: strided views of shared bytes.
//!
//! View operators cost nothing here, so a broadcast is never written out for an operator that can
//! read it in place, and weights are read straight from their file at any alignment.

use bytes::Bytes;
use tachylite_ir::{
    Constant, DType, Result, Sizes, Slice, Tensor, TensorMut, TensorType, element_count, permuted,
};

use crate::strided::{LoopNest, StridedLayout};

/// A tensor whose elements lie anywhere in a buffer. Every coordinate is inside the buffer.
#[derive(Clone)]
pub(crate) struct View {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub layout: StridedLayout,
    pub bytes: Bytes,
}

impl View {
    /// A constant that is stored in these bytes.
    pub fn stored(constant: &Constant, bytes: &Bytes) -> Self {
        Self {
            dtype: constant.dtype(),
            shape: constant.shape().to_vec(),
            layout: StridedLayout::row_major(constant.shape()),
            bytes: bytes.clone(),
        }
    }

    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape.iter().copied())
    }

    pub fn count(&self) -> usize {
        element_count(&self.shape)
    }

    /// The size of the axis that is `back` from the end: 1 for the last.
    pub fn size_from_end(&self, back: usize) -> usize {
        self.shape[self.shape.len() - back]
    }

    /// The loops that read a non-empty view in row-major order.
    pub fn loop_nest(&self) -> LoopNest {
        let destination = StridedLayout::row_major(&self.shape);
        LoopNest::new(&self.shape, &self.layout, &destination)
    }

    pub fn copy_into(&self, destination: &mut TensorMut, layout: &StridedLayout) {
        if self.count() > 0 {
            let loop_nest = LoopNest::new(&self.shape, &self.layout, layout);
            loop_nest.copy(self.dtype, &self.bytes, destination.as_bytes_mut());
        }
    }

    /// The same elements, consecutive and in row-major order. Copies only if they are not yet.
    pub fn dense(&self) -> Result<Self> {
        let layout = StridedLayout::row_major(&self.shape);
        if self.count() > 0 && self.loop_nest().is_dense() {
            let start = self.dtype.bytes_for(self.layout.offset as usize);
            let end = start + self.dtype.bytes_for(self.count());
            return Ok(Self {
                layout,
                bytes: self.bytes.slice(start..end),
                ..self.clone()
            });
        }
        let mut copy = TensorMut::zeroed(self.dtype, &self.shape[..])?;
        self.copy_into(&mut copy, &layout);
        Ok(copy.into())
    }

    pub fn to_tensor(&self) -> Result<Tensor> {
        // No view operator takes strings, so those are as they were made.
        if self.dtype == DType::String {
            return Tensor::from_stored(self.dtype, self.shape.clone(), self.bytes.clone());
        }
        let dense = self.dense()?;
        Tensor::from_shared(dense.dtype, dense.shape, dense.bytes)
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        Ok(Self {
            shape: shape.to_vec(),
            layout: StridedLayout::row_major(shape),
            ..self.dense()?
        })
    }

    pub fn transpose(&self, permutation: &[usize]) -> Self {
        let mut view = self.clone();
        view.shape = permuted(&self.shape, permutation);
        view.layout.strides = permuted(&self.layout.strides, permutation);
        view
    }

    /// The view with one axis moved to another position and the rest in order.
    pub fn move_axis(&self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.shape.len()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(&order)
    }

    /// Repeats the axes of size 1. A view with no axes may be given any shape.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let stride = |axis: usize| match self.shape.get(axis) {
            None | Some(1) => 0,
            Some(_) => self.layout.strides[axis],
        };
        let mut view = self.clone();
        view.shape = shape.to_vec();
        view.layout.strides = (0..shape.len()).map(stride).collect();
        view
    }

    pub fn slice(&self, slice: &Slice, sizes: &Sizes) -> Result<Self> {
        let mut view = self.clone();
        view.shape[slice.axis] = slice.length.length(sizes)?;
        (view.layout).advance(slice.axis, slice.start.evaluate(sizes)?);
        // The step of a single position is arbitrary, and is never taken.
        let stride = &mut view.layout.strides[slice.axis];
        *stride = stride.saturating_mul(slice.step);
        Ok(view)
    }
}

impl From<Tensor> for View {
    fn from(tensor: Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            layout: StridedLayout::row_major(tensor.shape()),
            bytes: tensor.shared_bytes(),
        }
    }
}

impl From<TensorMut> for View {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze().into()
    }
}

/// A view with no axes.
pub(crate) fn scalar(value: tachylite_ir::Scalar) -> View {
    View {
        dtype: value.dtype(),
        shape: Vec::new(),
        layout: StridedLayout::row_major(&[]),
        bytes: Bytes::copy_from_slice(&value.bits().to_le_bytes()),
    }
}
