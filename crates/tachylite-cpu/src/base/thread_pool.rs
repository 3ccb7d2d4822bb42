//! The thread pool: static partitioning with work stealing, and a spinning barrier between
//! launches.
//!
//! A run is a list of launches, each cut into chunks that may run in any order. The calling thread
//! works too, and takes the idle threads of the rayon pool as helpers, once for the whole run.
//!
//! Each worker owns a *queue*: the same contiguous share of every launch, so that what it wrote in
//! one layer tends to be in its own cache for the next. A worker that has emptied its queue takes
//! chunks from the others, so a launch never waits for a thread that has not arrived. Between
//! launches workers spin, and meanwhile prefetch weights for their next chunks, so that memory is
//! busy even then. After the last launch they return to rayon and sleep. A launch of one chunk is
//! always the caller's, so that a series of them costs no more than on one thread.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::process;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rayon::{Scope, ThreadPoolBuildError, ThreadPoolBuilder};
use tachylite_ir::Threads;

/// Spins before a waiting worker starts to yield its processor: some tens of microseconds, which
/// is longer than a launch's last chunk usually takes and far shorter than a time slice.
const SPINS: u32 = 2000;

/// A thread pool, and a count of the threads at work in runs.
pub struct ThreadPool {
    pool: ManuallyDrop<rayon::ThreadPool>,
    /// The id of the process that has the threads.
    owner: u32,
    /// Callers and helpers. Runs take helpers only up to the pool's size, so that many callers
    /// neither queue behind each other's helpers nor crowd the processors.
    busy: AtomicUsize,
}

/// Keeps a counter on cache lines of its own. Processors fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// The counters of one run, kept between runs to avoid allocating them.
pub struct Progress {
    /// Per queue, the launch it has reached (upper half) and the chunks claimed in it (lower half).
    queues: Box<[Padded<AtomicU64>]>,
    /// Chunks finished, over all launches.
    finished: Padded<AtomicUsize>,
    /// Set when a worker panics, so that the others stop waiting for its chunk.
    abandoned: AtomicBool,
}

/// What a pool runs.
pub trait Work: Sync {
    /// The number of chunks in each launch, each under `2^32`.
    fn launches(&self) -> &[usize];

    /// Runs one chunk. No two threads have the same `worker`, which is less than was asked for,
    /// and every chunk of earlier launches has finished.
    fn run(&self, launch: usize, chunk: usize, worker: usize);

    /// The launch whose memory is worth prefetching while a worker waits to start on `launch`.
    fn prefetched(&self, _launch: usize) -> Option<usize> {
        None
    }

    /// Prefetches one of the small parts of what some chunks will read. Returns false if there is no
    /// such part.
    fn prefetch(&self, _launch: usize, _chunks: Range<usize>, _part: usize) -> bool {
        false
    }
}

impl ThreadPool {
    /// Starts a pool in which a run uses at most `threads` threads, its caller among them.
    pub fn new(threads: usize) -> Result<Self, ThreadPoolBuildError> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("tachylite-{index}"))
            .build()?;
        Ok(Self {
            pool: ManuallyDrop::new(pool),
            owner: process::id(),
            busy: AtomicUsize::new(0),
        })
    }

    /// The most threads that a run uses.
    pub fn size(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// Calls `body` with rayon's parallel iterators bound to this pool's threads.
    pub fn install<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        self.pool.install(body)
    }

    /// Runs `work` on the calling thread and on idle ones, `workers` in all at most.
    pub fn run(&self, work: &dyn Work, workers: usize, progress: &mut Progress) {
        let reservation = self.reserve(workers.min(progress.queues.len()));
        if reservation.count == 1 {
            for (launch, &chunks) in work.launches().iter().enumerate() {
                (0..chunks).for_each(|chunk| work.run(launch, chunk, 0));
            }
            return;
        }
        progress.reset();
        let run = SharedRun {
            work,
            progress,
            workers: reservation.count,
        };
        self.pool.in_place_scope(|scope| run.join(scope, 0));
    }

    fn reserve(&self, wanted: usize) -> Reservation<'_> {
        let granted = |busy: usize| self.size().saturating_sub(busy).min(wanted).max(1);
        let before = self
            .busy
            .update(Relaxed, Relaxed, |busy| busy + granted(busy));
        Reservation {
            busy: &self.busy,
            count: granted(before),
        }
    }
}

impl Threads for ThreadPool {
    fn count(&self) -> usize {
        self.size()
    }

    fn repeat(&self, times: usize, task: &(dyn Fn() + Sync)) {
        let workers = self.size().min(times);
        let work = Repetition(times, task);
        self.run(&work, workers, &mut Progress::new(workers));
    }
}

/// One launch of so many chunks, each of which calls the function.
struct Repetition<'a>(usize, &'a (dyn Fn() + Sync));

impl Work for Repetition<'_> {
    fn launches(&self) -> &[usize] {
        std::slice::from_ref(&self.0)
    }

    fn run(&self, _launch: usize, _chunk: usize, _worker: usize) {
        self.1();
    }
}

impl Drop for ThreadPool {
    /// A forked process leaks the pool. Ending it takes each thread's lock, and a thread that was
    /// falling asleep at the fork holds its own for ever.
    fn drop(&mut self) {
        if self.owner == process::id() {
            // SAFETY: the pool is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pool) };
        }
    }
}

/// One run's share of [`ThreadPool::busy`].
struct Reservation<'a> {
    busy: &'a AtomicUsize,
    count: usize,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.busy.fetch_sub(self.count, Relaxed);
    }
}

impl Progress {
    /// Counters for a run of at most `workers` threads.
    pub fn new(workers: usize) -> Self {
        Self {
            queues: (0..workers).map(|_| Padded::default()).collect(),
            finished: Padded::default(),
            abandoned: AtomicBool::new(false),
        }
    }

    fn reset(&mut self) {
        self.queues.fill_with(Padded::default);
        self.finished = Padded::default();
        self.abandoned = AtomicBool::new(false);
    }
}

struct SharedRun<'a> {
    work: &'a dyn Work,
    progress: &'a Progress,
    workers: usize,
}

/// A worker, and how far it has come with prefetching for a launch.
struct Lookahead {
    worker: usize,
    launch: usize,
    parts: usize,
}

impl SharedRun<'_> {
    /// Wakes this worker's helpers, then works until the run ends.
    fn join<'scope>(&'scope self, scope: &Scope<'scope>, worker: usize) {
        // Waking a thread takes microseconds, so the workers wake each other as a binary tree.
        for helper in (2 * worker).max(1)..(2 * worker + 2).min(self.workers) {
            scope.spawn(move |scope| self.join(scope, helper));
        }
        let _guard = AbandonOnPanic(&self.progress.abandoned);
        let finished = &self.progress.finished.0;
        // The chunks so far, and those of them that the caller has run but not yet counted.
        let (mut goal, mut unreported) = (0, 0);
        let mut lookahead = Lookahead {
            worker,
            launch: 0,
            parts: 0,
        };
        for (launch, &chunks) in self.work.launches().iter().enumerate() {
            if chunks <= 1 {
                if worker == 0 && chunks == 1 {
                    self.work.run(launch, 0, worker);
                    unreported += 1;
                }
                goal += chunks;
                continue;
            }
            if unreported > 0 {
                finished.fetch_add(std::mem::take(&mut unreported), Release);
            }
            if !self.wait_for(goal, launch, &mut lookahead) {
                return;
            }
            goal += chunks;
            for queue in (worker..self.workers).chain(0..worker) {
                if finished.load(Relaxed) >= goal {
                    break;
                }
                let mut done = 0;
                while let Some(chunk) = self.claim(launch, chunks, queue) {
                    self.work.run(launch, chunk, worker);
                    done += 1;
                }
                if done > 0 {
                    finished.fetch_add(done, Release);
                }
            }
            if !self.wait_for(goal, launch + 1, &mut lookahead) {
                return;
            }
        }
    }

    /// A queue's share of so many chunks.
    fn share(&self, chunks: usize, queue: usize) -> Range<usize> {
        (chunks * queue).div_ceil(self.workers)..(chunks * (queue + 1)).div_ceil(self.workers)
    }

    /// Takes the next chunk of `queue`, unless the queue is empty or has moved to a later launch.
    fn claim(&self, launch: usize, chunks: usize, queue: usize) -> Option<usize> {
        let share = self.share(chunks, queue);
        let (first, count) = (share.start, share.len());
        let start = (launch as u64) << 32;
        let claimed = |counter: u64| counter.saturating_sub(start);
        let take =
            |counter| (claimed(counter) < count as u64).then(|| start + claimed(counter) + 1);
        let before = self.progress.queues[queue]
            .0
            .try_update(Relaxed, Relaxed, take)
            .ok()?;
        Some(first + claimed(before) as usize)
    }

    /// Prefetches a little for a launch from `next` on. Returns false if there is nothing to fetch.
    fn prefetch(&self, next: usize, lookahead: &mut Lookahead) -> bool {
        let Some(launch) = self.work.prefetched(next) else {
            return false;
        };
        if launch != lookahead.launch {
            (lookahead.launch, lookahead.parts) = (launch, 0);
        }
        let share = self.share(self.work.launches()[launch], lookahead.worker);
        lookahead.parts += 1;
        self.work.prefetch(launch, share, lookahead.parts - 1)
    }

    /// Waits until `goal` chunks have finished, to go on with the launch `next`. Returns false if
    /// they never will.
    fn wait_for(&self, goal: usize, next: usize, lookahead: &mut Lookahead) -> bool {
        let is_waiting = || self.progress.finished.0.load(Acquire) < goal;
        while is_waiting() && self.prefetch(next, lookahead) {}
        let mut spins = 0;
        while is_waiting() {
            if spins < SPINS {
                spins += 1;
                std::hint::spin_loop();
            } else if self.progress.abandoned.load(Relaxed) {
                return false;
            } else {
                std::thread::yield_now();
            }
        }
        true
    }
}

struct AbandonOnPanic<'a>(&'a AtomicBool);

impl Drop for AbandonOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.store(true, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    /// Counts each chunk's runs, and checks in each that the launch before is complete.
    struct Tally {
        launches: Vec<usize>,
        runs: Vec<Vec<AtomicUsize>>,
        failing_launch: Option<usize>,
    }

    impl Tally {
        fn new(failing_launch: Option<usize>) -> Self {
            let launches = [7, 0, 1, 64, 3, 2].repeat(20);
            let counters = |&chunks| (0..chunks).map(|_| AtomicUsize::new(0)).collect();
            Self {
                runs: launches.iter().map(counters).collect(),
                launches,
                failing_launch,
            }
        }

        fn ran_once(&self, launches: usize) -> bool {
            self.runs[..launches]
                .iter()
                .flatten()
                .all(|runs| runs.load(Relaxed) == 1)
        }
    }

    impl Work for Tally {
        fn launches(&self) -> &[usize] {
            &self.launches
        }

        fn run(&self, launch: usize, chunk: usize, _worker: usize) {
            assert!(self.ran_once(launch));
            assert_ne!(
                Some((launch, chunk)),
                self.failing_launch.map(|launch| (launch, 0))
            );
            self.runs[launch][chunk].fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn concurrent_callers_each_run_every_chunk_once_and_in_launch_order() {
        let pool = ThreadPool::new(5).unwrap();
        std::thread::scope(|scope| {
            for workers in [1, 2, 3, 5] {
                let pool = &pool;
                scope.spawn(move || {
                    let mut progress = Progress::new(workers);
                    for _ in 0..3 {
                        let tally = Tally::new(None);
                        pool.run(&tally, workers, &mut progress);
                        assert!(tally.ran_once(tally.launches.len()));
                    }
                });
            }
        });
        assert_eq!(pool.busy.load(Relaxed), 0);
    }

    #[test]
    fn a_panic_in_one_chunk_ends_the_run() {
        let pool = ThreadPool::new(3).unwrap();
        let run = || pool.run(&Tally::new(Some(9)), 3, &mut Progress::new(3));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
        assert_eq!(pool.busy.load(Relaxed), 0);
    }
}
