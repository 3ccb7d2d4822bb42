//! The threads that share a run.
//!
//! A run is a list of phases, each cut into chunks that may run in any order. The calling thread
//! works too, and recruits whichever threads of the rayon pool are idle, once for the whole run.
//!
//! Each worker owns a *lane*: the same contiguous share of every phase, so that what it wrote in
//! one layer tends to be in its own cache for the next. A worker that has emptied its lane takes
//! chunks from the others, so a phase never waits for a thread that has not arrived. Between phases
//! workers spin; after the last they return to rayon and sleep. A phase of one chunk is always the
//! caller's, so that a series of them costs no more than on one thread.

use std::mem::ManuallyDrop;
use std::process;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rayon::{Scope, ThreadPoolBuildError, ThreadPoolBuilder};

/// Spins before a waiting worker starts to yield its processor: some tens of microseconds, which
/// is longer than a phase's last chunk usually takes and far shorter than a time slice.
const SPINS: u32 = 2000;

/// A thread pool, and a count of the threads at work in runs.
pub struct ThreadPool {
    pool: ManuallyDrop<rayon::ThreadPool>,
    /// The id of the process that has the threads.
    owner: u32,
    /// Callers and recruits. Runs recruit only up to the pool's size, so that many callers
    /// neither queue behind each other's recruits nor crowd the processors.
    busy: AtomicUsize,
}

/// Keeps a counter on cache lines of its own. Processors fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// The counters of one run, kept between runs to avoid allocating them.
pub struct Progress {
    /// Per lane, the phase it has reached (upper half) and the chunks claimed in it (lower half).
    lanes: Box<[Padded<AtomicU64>]>,
    /// Chunks finished, over all phases.
    finished: Padded<AtomicUsize>,
    /// Set when a worker panics, so that the others stop waiting for its chunk.
    abandoned: AtomicBool,
}

/// What a team runs.
pub trait Work: Sync {
    /// The number of chunks in each phase, each under `2^32`.
    fn phases(&self) -> &[usize];

    /// Runs one chunk. No two threads have the same `worker`, which is less than was asked for,
    /// and every chunk of earlier phases has finished.
    fn run(&self, phase: usize, chunk: usize, worker: usize);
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

    /// Calls `body` with rayon's parallel iterators bound to this team's threads.
    pub fn install<R: Send>(&self, body: impl FnOnce() -> R + Send) -> R {
        self.pool.install(body)
    }

    /// Runs `work` on the calling thread and on idle ones, `workers` in all at most.
    pub fn run(&self, work: &dyn Work, workers: usize, progress: &mut Progress) {
        let seats = self.take_seats(workers.min(progress.lanes.len()));
        if seats.count == 1 {
            for (phase, &chunks) in work.phases().iter().enumerate() {
                (0..chunks).for_each(|chunk| work.run(phase, chunk, 0));
            }
            return;
        }
        progress.reset();
        let run = Run {
            work,
            progress,
            workers: seats.count,
        };
        self.pool.in_place_scope(|scope| run.join(scope, 0));
    }

    fn take_seats(&self, wanted: usize) -> Reservation<'_> {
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
            lanes: (0..workers).map(|_| Padded::default()).collect(),
            finished: Padded::default(),
            abandoned: AtomicBool::new(false),
        }
    }

    fn reset(&mut self) {
        self.lanes.fill_with(Padded::default);
        self.finished = Padded::default();
        self.abandoned = AtomicBool::new(false);
    }
}

struct Run<'a> {
    work: &'a dyn Work,
    progress: &'a Progress,
    workers: usize,
}

impl Run<'_> {
    /// Wakes this worker's recruits, then works until the run ends.
    fn join<'scope>(&'scope self, scope: &Scope<'scope>, worker: usize) {
        // Waking a thread takes microseconds, so the workers wake each other as a binary tree.
        for recruit in (2 * worker).max(1)..(2 * worker + 2).min(self.workers) {
            scope.spawn(move |scope| self.join(scope, recruit));
        }
        let _alarm = AbandonOnPanic(&self.progress.abandoned);
        let finished = &self.progress.finished.0;
        // The chunks so far, and those of them that the caller has run without telling.
        let (mut goal, mut untold) = (0, 0);
        for (phase, &chunks) in self.work.phases().iter().enumerate() {
            if chunks <= 1 {
                if worker == 0 && chunks == 1 {
                    self.work.run(phase, 0, worker);
                    untold += 1;
                }
                goal += chunks;
                continue;
            }
            if untold > 0 {
                finished.fetch_add(std::mem::take(&mut untold), Release);
            }
            if !self.wait_for(goal) {
                return;
            }
            goal += chunks;
            for lane in (worker..self.workers).chain(0..worker) {
                if finished.load(Relaxed) >= goal {
                    break;
                }
                let mut done = 0;
                while let Some(chunk) = self.claim(phase, chunks, lane) {
                    self.work.run(phase, chunk, worker);
                    done += 1;
                }
                if done > 0 {
                    finished.fetch_add(done, Release);
                }
            }
            if !self.wait_for(goal) {
                return;
            }
        }
    }

    /// Takes the next chunk of `lane`, unless the lane is empty or has moved to a later phase.
    fn claim(&self, phase: usize, chunks: usize, lane: usize) -> Option<usize> {
        let first = (chunks * lane).div_ceil(self.workers);
        let count = (chunks * (lane + 1)).div_ceil(self.workers) - first;
        let start = (phase as u64) << 32;
        let claimed = |counter: u64| counter.saturating_sub(start);
        let take =
            |counter| (claimed(counter) < count as u64).then(|| start + claimed(counter) + 1);
        let before = self.progress.lanes[lane]
            .0
            .try_update(Relaxed, Relaxed, take)
            .ok()?;
        Some(first + claimed(before) as usize)
    }

    /// Waits until `goal` chunks have finished. Returns false if they never will.
    fn wait_for(&self, goal: usize) -> bool {
        let mut spins = 0;
        while self.progress.finished.0.load(Acquire) < goal {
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

    /// Counts each chunk's runs, and checks in each that the phase before is complete.
    struct Tally {
        phases: Vec<usize>,
        runs: Vec<Vec<AtomicUsize>>,
        failing_phase: Option<usize>,
    }

    impl Tally {
        fn new(failing_phase: Option<usize>) -> Self {
            let phases = [7, 0, 1, 64, 3, 2].repeat(20);
            let counters = |&chunks| (0..chunks).map(|_| AtomicUsize::new(0)).collect();
            Self {
                runs: phases.iter().map(counters).collect(),
                phases,
                failing_phase,
            }
        }

        fn ran_once(&self, phases: usize) -> bool {
            self.runs[..phases]
                .iter()
                .flatten()
                .all(|runs| runs.load(Relaxed) == 1)
        }
    }

    impl Work for Tally {
        fn phases(&self) -> &[usize] {
            &self.phases
        }

        fn run(&self, phase: usize, chunk: usize, _worker: usize) {
            assert!(self.ran_once(phase));
            assert_ne!(
                Some((phase, chunk)),
                self.failing_phase.map(|phase| (phase, 0))
            );
            self.runs[phase][chunk].fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn concurrent_callers_each_run_every_chunk_once_and_in_phase_order() {
        let team = ThreadPool::new(5).unwrap();
        std::thread::scope(|scope| {
            for workers in [1, 2, 3, 5] {
                let team = &team;
                scope.spawn(move || {
                    let mut progress = Progress::new(workers);
                    for _ in 0..3 {
                        let tally = Tally::new(None);
                        team.run(&tally, workers, &mut progress);
                        assert!(tally.ran_once(tally.phases.len()));
                    }
                });
            }
        });
        assert_eq!(team.busy.load(Relaxed), 0);
    }

    #[test]
    fn a_panic_in_one_chunk_ends_the_run() {
        let team = ThreadPool::new(3).unwrap();
        let run = || team.run(&Tally::new(Some(9)), 3, &mut Progress::new(3));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
        assert_eq!(team.busy.load(Relaxed), 0);
    }
}
