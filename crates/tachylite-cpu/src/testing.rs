//! Guard pages for tests that reach the CPU through a session, which has no option for them.

use std::cell::Cell;

use crate::base::memory::Side;

thread_local! {
    pub(crate) static GUARD_PAGES: Cell<Option<Side>> = const { Cell::new(None) };
}

/// Calls `open`. Any target that [`CpuBackend`](crate::CpuBackend) opens meanwhile on this thread has
/// guard pages at this side.
#[cfg(feature = "guard-pages")]
pub fn with_guard_pages<T>(side: Option<Side>, open: impl FnOnce() -> T) -> T {
    let outer = GUARD_PAGES.replace(side);
    let opened = open();
    GUARD_PAGES.set(outer);
    opened
}
