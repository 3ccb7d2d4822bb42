//! Reductions and matrix products.

use tachylite_ir::{DType, Dim, Op, Reduction, error};

use crate::Value;

impl<'a> Value<'a> {
    /// Combines the elements along some axes, which the result lacks.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        if axes.is_empty() {
            return self;
        }
        if self.dtype() == DType::Bool {
            return (self.cast(DType::I32).reduce(reduction, axes)).greater(0);
        }
        if reduction == Reduction::Mean && self.dtype().is_integer() {
            return self.integer_mean(axes);
        }
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        self.apply(Op::Reduce { reduction, axes })
    }

    /// The exact mean, rounded towards 0, however large the sum is.
    fn integer_mean(self, axes: &[usize]) -> Self {
        let count: Dim = axes.iter().map(|&axis| self.dim(axis)).product();
        let sum = |terms: Self| terms.reduce(Reduction::Sum, axes);
        if self.dtype().bits() < 64 {
            return (sum(self.upcast_for_sum()) / count).cast(self.dtype());
        }
        // No type is wider, so each term is divided first, and the remainders are summed apart.
        let remainders = sum(self % &count);
        let whole = sum(self / &count) + remainders / &count;
        if !self.dtype().is_signed_integer() {
            return whole;
        }
        let pull = (remainders % count).sign();
        whole.replace_if((whole.sign() * pull).less(0), whole + pull)
    }

    /// As [`Value::reduce`], but the axes remain with a size of 1.
    pub fn reduce_keepdims(self, reduction: Reduction, axes: &[usize]) -> Self {
        self.reduce(reduction, axes)
            .reshape(&self.keepdims_shape(axes))
    }

    /// The shape with some axes set to 1.
    pub fn keepdims_shape(self, axes: &[usize]) -> Vec<Dim> {
        let size = |(axis, size)| if axes.contains(&axis) { Dim::ONE } else { size };
        self.shape().into_iter().enumerate().map(size).collect()
    }

    pub fn reduce_all(self, reduction: Reduction) -> Self {
        self.reduce(reduction, &Vec::from_iter(0..self.rank()))
    }

    pub fn sum(self, axis: usize) -> Self {
        self.reduce(Reduction::Sum, &[axis])
    }

    /// Combines each element of an axis with all those before it.
    pub fn cumulative(self, axis: usize, reduction: Reduction) -> Self {
        self.on_axis(axis, |rows| rows.apply(Op::Scan { reduction }))
    }

    /// The `i64` position of the first or last element of an axis that is its maximum or minimum.
    /// The axis remains. Two reductions suit any axis and any target better than a sort.
    pub fn arg_reduce(self, extreme: Reduction, axis: usize, last: bool) -> Self {
        let is_extreme = self.equal(self.reduce_keepdims(extreme, &[axis])) | self.is_nan();
        let positions = self
            .tracer
            .iota(DType::I32, self.dim(axis))
            .along(axis, self.rank());
        let (others, pick) = if last {
            (0, Reduction::Max)
        } else {
            (i32::MAX.into(), Reduction::Min)
        };
        positions
            .only_if(is_extreme, others)
            .reduce_keepdims(pick, &[axis])
            .cast(DType::I64)
    }

    /// The type in which products of this value are summed: at least 32 bits wide.
    pub fn accumulator(self) -> DType {
        match self.dtype() {
            dtype if dtype.is_integer() && dtype.bits() < 32 => DType::I32,
            dtype => dtype.accumulator(),
        }
    }

    /// NumPy's `matmul`. Integers narrower than 32 bits give `i32`.
    pub fn matmul(self, right: Self) -> Self {
        let (left, tracer) = (self, self.tracer);
        let (left_rank, right_rank) = (left.rank(), right.rank());
        if left_rank == 0 || right_rank == 0 {
            return tracer.fail(error!(
                InvalidModel,
                "an input has no axes: {left} x {right}"
            ));
        }
        let depth = right.dim(right_rank.saturating_sub(2));
        tracer.require_equal(&left.dim(left_rank - 1), &depth, || {
            format!("inner sizes differ: {left} x {right}")
        });
        if tracer.check().is_err() {
            return left;
        }
        let accumulator = left.accumulator();
        match (left_rank, right_rank) {
            (_, 1) => left.matmul(right.unsqueeze(1)).squeeze(left_rank - 1),
            (1, _) => left.unsqueeze(0).matmul(right).squeeze(right_rank - 2),
            (_, 2) => tracer.add(Op::MatMul { accumulator }, &[left, right]),
            _ => {
                let batch_of = |side: Self| side.dims(..side.rank() - 2);
                let batch = tracer.broadcast_shapes(&batch_of(left), &batch_of(right));
                let batched = |side: Self| {
                    side.broadcast_to(&[batch.clone(), side.dims(side.rank() - 2..)].concat())
                };
                tracer.add(Op::MatMul { accumulator }, &[batched(left), batched(right)])
            }
        }
    }
}
