//! Matrix multiplication.

use tachylite_ir::{DType, Op, error};

use crate::Value;

impl Value<'_> {
    /// The type in which products of this value are summed: at least 32 bits wide.
    pub fn accumulator(self) -> DType {
        match self.dtype() {
            dtype if dtype.is_integer() && dtype.bits() < 32 => DType::I32,
            dtype => dtype.accumulator(),
        }
    }

    /// `[batch.., M, K] x [batch.., K, N]` or `[batch.., M, K] x [K, N]`, with no broadcasting.
    fn batch_matmul(self, right: Self) -> Self {
        let accumulator = self.accumulator();
        self.tracer.add(Op::MatMul { accumulator }, &[self, right])
    }

    /// Each row of `[.., K]` times the one of the matrices `[E, K, N]` that its index names.
    pub fn gather_matmul(self, matrices: Self, indices: Self) -> Self {
        self.tracer
            .add(Op::GatherMatMul, &[self, matrices, indices])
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
        match (left_rank, right_rank) {
            (_, 1) => left.matmul(right.unsqueeze(1)).squeeze(left_rank - 1),
            (1, _) => left.unsqueeze(0).matmul(right).squeeze(right_rank - 2),
            (_, 2) => left.batch_matmul(right),
            _ => {
                let batch_of = |side: Self| side.dims(..side.rank() - 2);
                let batch = tracer.broadcast_shapes(&batch_of(left), &batch_of(right));
                let batched = |side: Self| {
                    side.broadcast_to(&[batch.clone(), side.dims(side.rank() - 2..)].concat())
                };
                batched(left).batch_matmul(batched(right))
            }
        }
    }
}
