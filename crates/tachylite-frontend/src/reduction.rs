//! Reductions, cumulative ones included.

use tachylite_ir::{ArgReduce, DType, Dim, Op, Reduction, Result, ensure};

use crate::Value;

impl Value<'_> {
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

    /// Combines all the elements.
    pub fn reduce_all(self, reduction: Reduction) -> Self {
        self.reduce(reduction, &Vec::from_iter(0..self.rank()))
    }

    /// The sum along one axis, which the result lacks.
    pub fn sum(self, axis: usize) -> Self {
        self.reduce(Reduction::Sum, &[axis])
    }

    /// Combines each element of an axis with all those before it.
    pub fn cumulative(self, axis: usize, reduction: Reduction) -> Self {
        self.on_axis(axis, |rows| rows.apply(Op::Scan { reduction }))
    }

    /// The `i64` position of the first or last element of an axis that is its maximum or minimum.
    /// The axis remains.
    pub fn arg_reduce(self, extreme: Reduction, axis: usize, last: bool) -> Self {
        if self.dtype() == DType::Bool {
            return self.cast(DType::I32).arg_reduce(extreme, axis, last);
        }
        let largest = extreme == Reduction::Max;
        self.on_axis(axis, |rows| {
            rows.apply(Op::ArgReduce(ArgReduce { largest, last }))
        })
    }

    /// As [`Value::arg_reduce`], but it is an error if there is nothing to choose from.
    pub fn checked_arg_reduce(self, extreme: Reduction, axis: usize, last: bool) -> Result<Self> {
        const COMPLAINT: &str = "has nothing to choose from";
        let others: Dim = self.keepdims_shape(&[axis]).iter().product();
        ensure!(
            self.dim(axis) != 0 || others == 0,
            InvalidInput,
            "axis {axis} of {self} {COMPLAINT}"
        );
        let positions = self.arg_reduce(extreme, axis, last);
        Ok(positions.unless_axis_is_empty(&self.dim(axis), COMPLAINT))
    }

    /// log Σ eˣ along some axes, which the result lacks. It does not overflow.
    pub fn log_sum_exp(self, axes: &[usize]) -> Self {
        let largest = self.reduce(Reduction::Max, axes);
        let shift = largest.only_if(largest.abs().less(f64::INFINITY), 0);
        let terms = (self - shift.reshape(&self.keepdims_shape(axes))).exp();
        terms.reduce(Reduction::Sum, axes).log() + shift
    }

    /// The mean and the variance, with the axes kept.
    pub fn moments(self, axes: &[usize]) -> (Self, Self) {
        let mean = self.reduce_keepdims(Reduction::Mean, axes);
        let squares = (self - mean).square();
        (mean, squares.reduce_keepdims(Reduction::Mean, axes))
    }
}
