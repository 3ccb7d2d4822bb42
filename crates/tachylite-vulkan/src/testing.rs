//! What the project's tests need of this crate.

use std::io::Write;
use std::sync::OnceLock;

pub use crate::driver::fault_injection::FaultInjector;

/// Whether there is a usable Vulkan device. If there is none, this says so once, past the harness's
/// capture.
///
/// # Panics
///
/// If there is none and `TACHYLITE_REQUIRE_GPU` is set.
pub fn has_device() -> bool {
    static ABSENCE: OnceLock<Option<String>> = OnceLock::new();
    let absence = ABSENCE.get_or_init(|| {
        let cause = match crate::devices() {
            Ok(found) => found.into_iter().next()?.unusable?,
            Err(error) => error.to_string(),
        };
        let notice = format!("\n!!!! SKIPPING THE GPU IN EVERY TEST OF THIS SUITE: {cause}\n");
        std::io::stderr().write_all(notice.as_bytes()).ok();
        Some(cause)
    });
    let Some(cause) = absence else {
        return true;
    };
    let is_required = std::env::var_os("TACHYLITE_REQUIRE_GPU").is_some_and(|set| !set.is_empty());
    assert!(!is_required, "TACHYLITE_REQUIRE_GPU is set, but {cause}");
    false
}
