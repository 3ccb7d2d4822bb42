//! The transcendental and activation functions that the IR has no scalar operator for.
//!
//! Each takes several steps, so a 16-bit float should go through [`Value::with_upcast`].

use std::f64::consts::LN_2;

use crate::{Operand, Value};

/// Beyond this, x² ± 1 rounds to x² in every float type, and x² may overflow.
const HUGE: f64 = 1e9;

impl<'a> Value<'a> {
    /// log(1 + x), accurate near 0: the rounding of 1 + x is divided out again.
    pub fn log1p(self) -> Self {
        let sum = self + 1.0;
        let corrected = sum.log() * (self / (sum - 1.0));
        corrected.replace_if(sum.equal(1.0) | sum.equal(f64::INFINITY), self)
    }

    /// eˣ − 1, accurate near 0, where it is 2t / (1 − t) for t = tanh(x / 2).
    pub fn expm1(self) -> Self {
        let tangent = (self * 0.5).tanh();
        let small = (2.0 * tangent / (1.0 - tangent)).replace_if(self.abs().less(1e-15), self);
        small.only_if(self.abs().less(0.5), self.exp() - 1.0)
    }

    /// The tangent.
    pub fn tan(self) -> Self {
        self.sin() / self.cos()
    }

    /// The inverse sine.
    pub fn asin(self) -> Self {
        2.0 * (self / (1.0 + ((1.0 - self) * (1.0 + self)).sqrt())).atan()
    }

    /// The inverse cosine.
    pub fn acos(self) -> Self {
        2.0 * ((1.0 - self) / (1.0 + self)).sqrt().atan()
    }

    /// eˣ / 2. Halving before the exponential would overflow keeps the whole range.
    fn half_exp(self) -> Self {
        let root = (self * 0.5).exp();
        root * 0.5 * root
    }

    /// The hyperbolic sine.
    pub fn sinh(self) -> Self {
        self.tanh() * self.cosh()
    }

    /// The hyperbolic cosine.
    pub fn cosh(self) -> Self {
        self.half_exp() + (-self).half_exp()
    }

    /// The inverse hyperbolic sine.
    pub fn asinh(self) -> Self {
        let size = self.abs();
        let moderate = (size + size.square() / (1.0 + (1.0 + size.square()).sqrt())).log1p();
        self.sign() * moderate.replace_if(size.greater(HUGE), size.log() + LN_2)
    }

    /// The inverse hyperbolic cosine.
    pub fn acosh(self) -> Self {
        let moderate = (self - 1.0 + (self - 1.0).sqrt() * (self + 1.0).sqrt()).log1p();
        moderate.replace_if(self.greater(HUGE), self.log() + LN_2)
    }

    /// The inverse hyperbolic tangent.
    pub fn atanh(self) -> Self {
        0.5 * (self.log1p() - (-self).log1p())
    }

    /// max(x, 0).
    pub fn relu(self) -> Self {
        self.max(0.0)
    }

    /// x, times `slope` where it is negative.
    pub fn leaky_relu(self, slope: impl Operand<'a>) -> Self {
        self.replace_if(self.less(0), self * slope)
    }

    /// x, or α (eˣ − 1) where it is negative.
    pub fn elu(self, alpha: f64) -> Self {
        self.replace_if(self.less(0), alpha * self.expm1())
    }

    /// log(1 + eˣ), which does not overflow.
    pub fn softplus(self) -> Self {
        self.relu() + (-self.abs()).exp().log1p()
    }

    /// x tanh(softplus(x)).
    pub fn mish(self) -> Self {
        self * self.softplus().tanh()
    }

    /// x sigmoid(α x), which for α = 1 is SiLU.
    pub fn swish(self, alpha: f64) -> Self {
        self * if alpha == 1.0 { self } else { self * alpha }.sigmoid()
    }

    /// α x + β, clamped to [0, 1].
    pub fn hard_sigmoid(self, alpha: f64, beta: f64) -> Self {
        (self * alpha + beta).clamp(0.0, 1.0)
    }

    /// x times (x + 3) / 6 clamped to [0, 1].
    pub fn hard_swish(self) -> Self {
        self * self.hard_sigmoid(1.0 / 6.0, 0.5)
    }
}
