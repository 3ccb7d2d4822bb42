//! Norms and softmax.

use tachylite_ir::{DType, Norm, Op, Reduction, Scalar};

use crate::Value;

impl Value<'_> {
    /// Normalises along the last axis, with no scale or bias.
    pub fn normalize(self, norm: Norm, epsilon: f64) -> Self {
        let epsilon = Scalar::from(epsilon as f32);
        self.apply(Op::Normalize { norm, epsilon })
    }

    /// Normalises over the axes from `first` on, taken together.
    pub fn normalize_from(self, first: usize, norm: Norm, epsilon: f64) -> Self {
        let rows = self.merge(first..self.rank());
        rows.normalize(norm, epsilon).reshape(&self.shape())
    }

    /// Normalises each group of the channels of `[batch, channels, ..]`, with all their positions.
    pub fn group_norm(self, groups: usize, epsilon: f64) -> Self {
        let groups = self.in_groups(1, groups);
        (groups.normalize_from(2, Norm::Layer, epsilon)).reshape(&self.shape())
    }

    /// The `p`-norm, given a way to sum.
    pub fn lp_norm(self, p: usize, sum: impl FnOnce(Self) -> Self) -> Self {
        // `f32` holds the sixth power of any `f16` with room to sum them, but not the eighth.
        let terms = match self.dtype() {
            DType::F16 if p > 6 => self.cast(DType::F64),
            _ => self.upcast(),
        };
        let norm = match p {
            1 => sum(terms.abs()),
            2 => sum(terms.square()).sqrt(),
            _ => sum(terms.abs().pow(p as f64)).pow(1.0 / p as f64),
        };
        norm.cast(self.dtype())
    }

    /// Divides by the `p`-norm along an axis, unless that is 0.
    pub fn lp_normalize(self, axis: usize, p: usize) -> Self {
        self.with_upcast(|x| {
            if (self.dtype(), p) == (DType::F16, 2) {
                // `f32` has room for any square, and this epsilon is too small to change any but 0.
                let normalized = x.on_axis(axis, |rows| rows.normalize(Norm::Rms, 1e-36));
                return normalized / self.tracer.size(x.dtype(), &x.dim(axis)).sqrt();
            }
            // Scaled first, so that the powers neither overflow nor vanish.
            let largest = x.abs().reduce_keepdims(Reduction::Max, &[axis]);
            let scaled = x / largest.only_if(largest.greater(0) & largest.less(f64::INFINITY), 1);
            let norm = scaled.lp_norm(p, |powers| powers.reduce_keepdims(Reduction::Sum, &[axis]));
            scaled / norm.replace_if(norm.equal(0), 1)
        })
    }

    /// Softmax along the last axis.
    pub fn softmax(self) -> Self {
        self.apply(Op::Softmax)
    }

    /// The logarithm of the softmax along the last axis.
    pub fn log_softmax(self) -> Self {
        self.with_upcast(|rows| rows.apply(Op::LogSoftmax))
    }

    /// log Σ eˣ over rows whose largest element is 0, with the axes kept. That one's 1 is left out of
    /// the sum, where it would swamp the other terms.
    pub fn log_sum_exp_of_shifted(self, axes: &[usize]) -> Self {
        let sum = |terms: Self| terms.reduce_keepdims(Reduction::Sum, axes);
        let is_largest = self.equal(0);
        let ties = sum(is_largest.cast(self.dtype())) - 1.0;
        (sum(self.exp().replace_if(is_largest, 0)) + ties).log1p()
    }
}
