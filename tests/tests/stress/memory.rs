//! Memory stays flat over many runs, shapes and sessions.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use tachylite::{Result, Tensor};
use tachylite_tests::{compile, only, resident_bytes, run, targets};
use tachylite_vulkan::testing::FaultInjector;

use crate::{layer, run_layer};

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller keeps to the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller keeps to the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Frees what rayon has left of threads that have ended.
///
/// Its queues use crossbeam-epoch, where the record of such a thread goes into the bag of whichever
/// thread comes by next. A bag is emptied only when it is full, with some 140 KB, so each thread that
/// outlives sessions has to be asked.
fn collect_garbage() {
    let flush = || crossbeam_epoch::pin().flush();
    let compilers = tachylite_target::compile_pool().unwrap();
    // Emptying a bag leaves a little garbage of its own, which a few rounds gather in one place.
    for _ in 0..50 {
        compilers.broadcast(|_| flush());
        rayon::broadcast(|_| flush());
        (0..20).for_each(|_| flush());
    }
}

/// The bytes on the heap once they have stopped falling. A session's threads end after it is dropped.
fn settled_heap() -> usize {
    let mut least = usize::MAX;
    loop {
        thread::sleep(Duration::from_millis(100));
        collect_garbage();
        match HEAP.0.load(Ordering::Relaxed) {
            bytes if bytes < least => least = bytes,
            _ => return least,
        }
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
struct Usage {
    heap: usize,
    /// This sees the driver's own memory too. It is 0 except on Linux.
    resident: usize,
    device: u64,
}

impl Usage {
    /// On a busy machine, a few threads may be slow to end.
    const HEAP_SLACK: usize = 64 << 10;
    /// The system's allocator keeps some of what is freed.
    const RESIDENT_SLACK: usize = 48 << 20;

    fn now(injector: &FaultInjector) -> Self {
        Self {
            heap: settled_heap(),
            resident: resident_bytes(),
            device: injector.allocated_bytes(),
        }
    }

    /// Asserts that some work, done twice to fill every cache, takes no more memory when repeated.
    fn assert_flat(
        injector: &FaultInjector,
        title: &str,
        times: usize,
        work: &dyn Fn() -> Result<()>,
    ) {
        (0..2).try_for_each(|_| work()).unwrap();
        let before = Self::now(injector);
        (0..times).try_for_each(|_| work()).unwrap();
        let after = Self::now(injector);
        let report = format!("{title}: from {before:?} to {after:?}");
        assert!(after.heap <= before.heap + Self::HEAP_SLACK, "{report}");
        assert!(
            after.resident <= before.resident + Self::RESIDENT_SLACK,
            "{report}"
        );
        assert!(after.device <= before.device, "{report}");
        println!("{report}");
    }
}

fn wear(runs: usize, shapes: usize, sessions: usize) -> Result<()> {
    let injector = FaultInjector::begin();
    for target in targets() {
        let session = layer(&only(&target))?;
        let every_shape = || (1..=shapes).try_for_each(|rows| run_layer(&session, rows));
        let title = format!("{target}, {runs} runs over {shapes} shapes");
        Usage::assert_flat(&injector, &title, runs / shapes, &every_shape);

        let brief_session = || run_layer(&layer(&only(&target))?, 8);
        let title = format!("{target}, {sessions} sessions beside another");
        Usage::assert_flat(&injector, &title, sessions, &brief_session);
        drop(session);
        let title = format!("{target}, {sessions} sessions");
        Usage::assert_flat(&injector, &title, sessions, &brief_session);
        assert_eq!(injector.allocated_bytes(), 0);
    }
    Ok(())
}

#[test]
fn memory_stays_flat_with_one_driver() -> Result<()> {
    wear(2000, 50, 10)
}

#[test]
fn one_large_run_leaves_no_large_arena_with_one_driver() -> Result<()> {
    const COLUMNS: usize = 1024;
    const LARGE_BYTES: usize = 32 << 20;
    // The sums wait for the whole of the first result, which is in the arena.
    let text = r#"module main {
        %x = parameter "x" : f32[s0, 1]
        %wide = broadcast [s0, 1024] %x
        %sums = scan sum %wide
        %y = reduce max axes=[0] %sums
        return %y
    }"#;
    let injector = FaultInjector::begin();
    // One row has a plan of its own, and two rows share that of the large run.
    for (target, rows) in targets()
        .into_iter()
        .flat_map(|target| [(target.clone(), 1), (target, 2)])
    {
        let session = compile(text, &only(&target))?;
        let bytes_after = |rows: usize, runs: usize| -> Result<usize> {
            let x = [Tensor::new([rows, 1], vec![1.0_f32; rows])?];
            (0..runs).try_for_each(|_| run(&session, &x).map(drop))?;
            Ok(match session.gpu_memory(0) {
                Ok(_) => injector.allocated_bytes() as usize,
                Err(_) => resident_bytes(),
            })
        };
        let large = bytes_after(LARGE_BYTES / (4 * COLUMNS), 1)?;
        let small = bytes_after(rows, 16)?;
        assert!(
            small + LARGE_BYTES * 3 / 4 < large,
            "{target}: from {large} to {small}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "takes minutes; `cargo xtask soak` runs it"]
fn memory_stays_flat_for_long() -> Result<()> {
    wear(100_000, 1000, 200)
}
