//! The host's side of `multiply_add.glsl`.

use tachylite_ir::{DType, ScalarOp};

use crate::link::Emitter;

/// The words that its functions take at a time.
pub(super) const WIDTH: usize = 4;

/// Sets the arithmetic for factors of these types, each a word or, if dotted, four to a word.
pub(super) fn fill(emitter: &Emitter, dtypes: [DType; 2], is_dotted: bool) {
    emitter.specialize("INTEGERS", dtypes[0].is_integer());
    emitter.hook("hook_multiply", |words, []| {
        vec![match is_dotted {
            true => emitter.dot(dtypes, [words[0], words[1]]),
            false => emitter.apply(ScalarOp::Mul, DType::U32, words),
        }]
    });
}
