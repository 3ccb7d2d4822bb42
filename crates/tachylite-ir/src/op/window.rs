//! Padding and sliding windows, which are attributes of padding, pooling and convolution.

use super::infer::may_be_a_size;
use crate::{Dim, Result};

/// Positions added at the ends of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Padding {
    /// How many come before the first element.
    pub before: Dim,
    /// How many come after the last.
    pub after: Dim,
}

impl Padding {
    /// No padding.
    pub const NONE: Self = Self {
        before: Dim::ZERO,
        after: Dim::ZERO,
    };

    pub(super) fn check(&self) -> Result<()> {
        let Self { before, after } = self;
        require!(
            may_be_a_size(before) && may_be_a_size(after),
            "the padding ({before}, {after}) is negative"
        );
        Ok(())
    }
}

/// A window sliding along one axis: tap `k` of output `i` reads position
/// `i * stride + k * dilation - padding.before`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The number of taps.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// Positions outside the input that windows may cover, never negative.
    pub padding: Padding,
}

impl Window {
    /// The window that passes an axis through.
    pub const UNIT: Self = Self {
        size: 1,
        stride: 1,
        dilation: 1,
        padding: Padding::NONE,
    };

    /// The distance from the first tap to just past the last.
    pub fn span(&self) -> Dim {
        (Dim::from(self.size) - 1) * self.dilation + 1
    }

    /// The number of windows that fit along an axis of the given size.
    pub fn output_size(&self, input: &Dim) -> Dim {
        let padded = input + &self.padding.before + &self.padding.after;
        (padded - self.span()).div_floor(self.stride) + 1
    }

    /// As [`Window::output_size`], but fails if the window is malformed.
    pub(super) fn checked_output_size(&self, input: &Dim) -> Result<Dim> {
        let (size, stride, dilation) = (self.size, self.stride, self.dilation);
        require!(
            size > 0 && stride > 0 && dilation > 0,
            "a window's size, stride and dilation must be positive, not {size}, {stride} and {dilation}"
        );
        self.padding.check()?;
        Ok(self.output_size(input))
    }
}
