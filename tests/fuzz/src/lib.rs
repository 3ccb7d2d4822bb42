//! What the fuzz targets share. `cargo xtask fuzz` runs them.

pub mod protobuf;

use tachylite_ir::{ErrorKind, Module, Result};

/// The value, unless the input was refused. A refusal must blame the input, and be safe to print.
#[track_caller]
pub fn accepted<T>(result: Result<T>) -> Option<T> {
    if let Err(error) = &result {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
    result.ok()
}

/// Asserts that a module's text, whatever names it holds, is safe to print and parses back.
pub fn assert_text_is_faithful(module: &Module) {
    let text = format!("{module:#}");
    let is_raw = |letter: char| letter.is_control() && letter != '\n';
    assert!(!text.contains(is_raw), "{text:?}");
    match text.parse::<Module>() {
        Ok(again) => assert!(again == *module, "{text}\nbecame\n{again:#}"),
        Err(error) => panic!("{error}\n{text}"),
    }
}
