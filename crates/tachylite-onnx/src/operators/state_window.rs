//! The `state_window` of onnxruntime's recurrent operators: their states after each of the last few
//! tokens, along a first axis, so that speculative decoding can go back to one.

use tachylite_frontend::Value;
use tachylite_ir::{Dim, Result};

use crate::import::Node;

/// The most states that `state_window` may ask for, by onnxruntime's schemas.
const LONGEST_STATE_WINDOW: i64 = 8;

/// The number of states that are kept, or 0 if only the last is, with no axis for them.
pub struct StateWindow(pub usize);

impl StateWindow {
    pub fn of(node: Node) -> Result<Self> {
        let size = node.int("state_window", 0);
        require!(
            (0..=LONGEST_STATE_WINDOW).contains(&size),
            "state_window is {size}, not from 0 to {LONGEST_STATE_WINDOW}"
        );
        Ok(Self(size as usize))
    }

    /// How many states a sequence of this length puts in the window.
    pub fn filled_by(&self, node: Node, length: &Dim) -> usize {
        match self.0 > 0 && node.tracer.less(length, self.0) {
            true => node.tracer.pin(length) as usize,
            false => self.0,
        }
    }

    /// The last state of the input at `position`, which must have the given shape, or else zeros.
    pub fn past<'a>(&self, node: Node<'a>, position: usize, shape: &[Dim]) -> Value<'a> {
        let tracer = node.tracer;
        let Some(past) = node.optional(position) else {
            return tracer.zeros(node.dtype_of(0), shape);
        };
        let window = (self.0 > 0).then(|| Dim::from(self.0));
        let wanted = Vec::from_iter(window.into_iter().chain(shape.iter().cloned()));
        past.require_shape("past state", &wanted);
        match self.0 {
            0 => past,
            size => past.at(0, size - 1),
        }
    }

    /// Stacked states, with zeros in front to fill the window.
    pub fn padded<'a>(&self, states: Value<'a>) -> Value<'a> {
        states.pad_axis(0, -states.dim(0) + self.0, Dim::ZERO, 0.0)
    }
}
