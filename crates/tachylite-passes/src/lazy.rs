//! Arithmetic on constants that evaluates nothing.

use tachylite_ir::{Constant, DType, Op, Reduction, Result, Scalar, ScalarOp, Shape};

/// The steps of a recipe. Each gives a constant that a target evaluates when it packs its weights.
pub trait LazyOps {
    /// The result of an operator that has one input.
    fn then(&self, op: impl Into<Op>) -> Result<Constant>;

    /// The elements converted to a type that they may already have.
    fn cast(&self, dtype: DType) -> Result<Constant>;

    /// The same elements in another shape.
    fn reshape(&self, shape: &[usize]) -> Result<Constant>;

    /// The axes of size 1 repeated.
    fn broadcast(&self, shape: &[usize]) -> Result<Constant>;

    /// The reduction along some axes, which stay with size 1.
    fn reduce_keeping(&self, reduction: Reduction, axes: &[usize]) -> Result<Constant>;

    /// `self op other`, with `other` broadcast.
    fn with(&self, op: ScalarOp, other: &Constant) -> Result<Constant>;

    /// `self op number`.
    fn with_number(&self, op: ScalarOp, number: f64) -> Result<Constant>;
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
        match self.shape() == shape {
            true => Ok(self.clone()),
            false => self.then(Op::Reshape(Shape::new(shape.iter().copied()))),
        }
    }

    fn broadcast(&self, shape: &[usize]) -> Result<Constant> {
        match self.shape() == shape {
            true => Ok(self.clone()),
            false => self.then(Op::Broadcast(Shape::new(shape.iter().copied()))),
        }
    }

    fn reduce_keeping(&self, reduction: Reduction, axes: &[usize]) -> Result<Constant> {
        let mut kept = self.shape().to_vec();
        axes.iter().for_each(|&axis| kept[axis] = 1);
        let axes = axes.to_vec();
        self.then(Op::Reduce { reduction, axes })?.reshape(&kept)
    }

    fn with(&self, op: ScalarOp, other: &Constant) -> Result<Constant> {
        let inputs = vec![self.clone(), other.broadcast(self.shape())?];
        Constant::lazy(op.into(), inputs)
    }

    fn with_number(&self, op: ScalarOp, number: f64) -> Result<Constant> {
        self.with(op, &filled(self.dtype(), number, self.shape())?)
    }
}

/// The constant that is `number` throughout.
pub(crate) fn filled(dtype: DType, number: f64, shape: &[usize]) -> Result<Constant> {
    let scalar = Constant::from(Scalar::from_f64(dtype, number));
    scalar.reshape(&vec![1; shape.len()])?.broadcast(shape)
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
