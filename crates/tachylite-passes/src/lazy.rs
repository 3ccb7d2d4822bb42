//! Building lazy constants: arithmetic that evaluates nothing.

use tachylite_ir::{
    Constant, Contents, DType, Op, Reduction, Result, Scalar, ScalarOp, Shape, Slice,
};

/// Operators on constants. Each gives a constant that a target evaluates when it packs its weights.
pub trait LazyOps {
    /// The result of an operator that has one input.
    fn then(&self, op: impl Into<Op>) -> Result<Constant>;

    /// The elements converted to a type that they may already have.
    fn cast(&self, dtype: DType) -> Result<Constant>;

    /// The same elements in another shape. Stored or packed ones stay so.
    fn reshape(&self, shape: &[usize]) -> Result<Constant>;

    /// The axes of size 1 repeated.
    fn broadcast(&self, shape: &[usize]) -> Result<Constant>;

    /// `length` positions of an axis, `step` apart.
    fn slice(&self, axis: usize, start: usize, length: usize, step: i64) -> Result<Constant>;

    /// Each position of an axis so many times in a row.
    fn repeat_interleave(&self, axis: usize, copies: usize) -> Result<Constant>;

    /// The reduction along some axes, which stay with size 1.
    fn reduce_keep_dims(&self, reduction: Reduction, axes: &[usize]) -> Result<Constant>;

    /// `self op other`, with `other` broadcast.
    fn with(&self, op: ScalarOp, other: &Constant) -> Result<Constant>;

    /// `self op number`.
    fn with_scalar(&self, op: ScalarOp, number: f64) -> Result<Constant>;
}

impl LazyOps for Constant {
    fn then(&self, op: impl Into<Op>) -> Result<Constant> {
        Constant::lazy(op.into(), vec![self.clone()])
    }

    fn cast(&self, dtype: DType) -> Result<Constant> {
        match self.dtype() == dtype {
            true => Ok(self.clone()),
            false => self.then(ScalarOp::Cast(dtype)),
        }
    }

    fn reshape(&self, shape: &[usize]) -> Result<Constant> {
        let dtype = self.dtype();
        match self.contents() {
            _ if self.shape() == shape => Ok(self.clone()),
            Contents::Stored(bytes) => Constant::from_shared(dtype, shape.to_vec(), bytes.clone()),
            Contents::Packed { bits, bytes } => {
                Constant::packed(dtype, shape.to_vec(), *bits, bytes.clone())
            }
            _ => self.then(Op::Reshape(Shape::new(shape.iter().copied()))),
        }
    }

    fn broadcast(&self, shape: &[usize]) -> Result<Constant> {
        match self.shape() == shape {
            true => Ok(self.clone()),
            false => self.then(Op::Broadcast(Shape::new(shape.iter().copied()))),
        }
    }

    fn slice(&self, axis: usize, start: usize, length: usize, step: i64) -> Result<Constant> {
        match (start, length, step) == (0, self.shape()[axis], 1) {
            true => Ok(self.clone()),
            false => self.then(Op::Slice(Slice {
                axis,
                start: start.into(),
                length: length.into(),
                step,
            })),
        }
    }

    fn repeat_interleave(&self, axis: usize, copies: usize) -> Result<Constant> {
        let (mut split, mut merged) = (self.shape().to_vec(), self.shape().to_vec());
        merged[axis] *= copies;
        if copies == 1 || split[axis] == 1 {
            return self.broadcast(&merged);
        }
        split.insert(axis + 1, 1);
        let once = self.reshape(&split)?;
        split[axis + 1] = copies;
        once.broadcast(&split)?.reshape(&merged)
    }

    fn reduce_keep_dims(&self, reduction: Reduction, axes: &[usize]) -> Result<Constant> {
        let mut kept = self.shape().to_vec();
        axes.iter().for_each(|&axis| kept[axis] = 1);
        let axes = axes.to_vec();
        self.then(Op::Reduce { reduction, axes })?.reshape(&kept)
    }

    fn with(&self, op: ScalarOp, other: &Constant) -> Result<Constant> {
        let inputs = vec![self.clone(), other.broadcast(self.shape())?];
        Constant::lazy(op.into(), inputs)
    }

    fn with_scalar(&self, op: ScalarOp, number: f64) -> Result<Constant> {
        self.with(op, &filled(self.dtype(), number, self.shape())?)
    }
}

/// The constant that is `number` throughout.
pub(crate) fn filled(dtype: DType, number: f64, shape: &[usize]) -> Result<Constant> {
    Constant::unit(Scalar::from_f64(dtype, number), shape.len()).broadcast(shape)
}

/// Every axis of a rank but one.
pub(crate) fn axes_but(axis: usize, rank: usize) -> Vec<usize> {
    (0..rank).filter(|&other| other != axis).collect()
}

/// The shape of a vector that lies along one axis of a rank.
pub(crate) fn aligned(length: usize, axis: usize, rank: usize) -> Vec<usize> {
    let mut shape = vec![1; rank];
    shape[axis] = length;
    shape
}
