//! Multiply-add in `f32` or 32-bit integers, the host's side of `multiply_add.glsl`.

use tachylite_ir::{DType, ScalarOp};

use crate::link::Emitter;

/// The words that its functions take at a time.
pub(super) const WIDTH: usize = 4;

/// Sets the arithmetic for operands of these types: one to a word or, for dot products, four.
pub(super) fn fill(emitter: &Emitter, dtypes: [DType; 2], uses_dot_products: bool) {
    emitter.specialize("INTEGERS", dtypes[0].is_integer());
    emitter.hook("hook_multiply", |words, []| {
        vec![match uses_dot_products {
            true => emitter.dot(dtypes, [words[0], words[1]]),
            false => emitter.apply(ScalarOp::Mul, DType::U32, words),
        }]
    });
}
