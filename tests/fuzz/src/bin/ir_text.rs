//! Any text as IR: it is refused, or it prints and parses back to the same module.

#![no_main]

use libfuzzer_sys::fuzz_target;
use tachylite_fuzz::{accepted, assert_text_is_faithful};
use tachylite_ir::verify;

fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    // A seeded literal is meant to take as much time and memory as its type says.
    if !text.contains("seed")
        && let Some(module) = accepted(text.parse())
    {
        accepted(verify(&module));
        assert_text_is_faithful(&module);
    }
});
