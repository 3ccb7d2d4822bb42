//! A counting allocator, and the test that sessions leave nothing behind.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

use crate::is_alone;
use crate::sessions::Dense;

struct Counting(AtomicIsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicIsize::new(0));

thread_local! {
    /// The address of what this thread allocated last.
    pub static LATEST: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller keeps to the same contract.
        let memory = unsafe { System.alloc(layout) };
        LATEST.set(memory.addr());
        memory
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller keeps to the same contract.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn sessions_leave_nothing_on_the_heap() {
    if !is_alone("sessions_leave_nothing") {
        return;
    }
    // A pool's threads may be part way through freeing a job, so the least of many counts is taken.
    let least_over = |sessions: isize| {
        let count = |_| {
            // The CPU's threads leave records, which rayon frees only hundreds at a time.
            let session = Dense::open(&[(c"tachylite.targets", c"ref")]);
            assert_eq!(session.unwrap().run(), [3.0]);
            HEAP.0.load(Ordering::Relaxed)
        };
        (0..sessions).map(count).min().unwrap()
    };
    let [_, before, _, after] = [10, 10, 200, 10].map(least_over);
    assert!(after - before < 200 * 8, "{before} bytes became {after}");
}
