//! Arena shrinkage: when to release working memory that only an unusually large run needed.
//!
//! Targets keep their arenas between runs, since a new one costs page faults or a call to the
//! driver. Runs are counted in windows, and at the end of one, whatever is far larger than any of
//! its runs needed is released. If that memory is wanted again soon the windows double, so a load
//! that alternates between large and small runs soon stops paying for it.

use std::time::{Duration, Instant};

/// The runs in a window at first.
const SHORTEST_WINDOW: usize = 8;

/// Less surplus than this is not worth a new allocation.
const SLACK_BYTES: usize = 4 << 20;

/// A release was a mistake if the memory is needed again within this time.
const SOON: Duration = Duration::from_secs(5);

/// The recent needs of one target's runs.
#[derive(Debug)]
pub struct ShrinkPolicy {
    window: usize,
    /// The runs of the present window so far, and the most that one has needed.
    runs: usize,
    peak: usize,
    /// The most that a run has needed since the last release.
    high_water: usize,
    /// The limit of the last release, and its time, until a run exceeds it.
    released: Option<(usize, Instant)>,
}

impl Default for ShrinkPolicy {
    fn default() -> Self {
        Self {
            window: SHORTEST_WINDOW,
            runs: 0,
            peak: 0,
            high_water: 0,
            released: None,
        }
    }
}

impl ShrinkPolicy {
    /// Records the bytes that a finished run needed, and those that its arena has. If that gives a
    /// limit, the target should now release every idle arena that is larger.
    pub fn record_run(&mut self, needed: usize, held: usize) -> Option<usize> {
        if let Some((_, when)) = self.released.take_if(|(limit, _)| needed > *limit) {
            self.window = match when.elapsed() < SOON {
                true => self.window.saturating_mul(2),
                false => SHORTEST_WINDOW,
            };
        }
        self.high_water = self.high_water.max(needed);
        self.peak = self.peak.max(needed);
        self.runs += 1;
        let is_due = self.runs >= self.window && self.end_window();
        // An arena that was in use during the release goes when its run ends.
        let (limit, _) = self.released?;
        (is_due || held > limit).then_some(limit)
    }

    /// Whether there is something to release.
    fn end_window(&mut self) -> bool {
        self.runs = 0;
        let peak = std::mem::take(&mut self.peak);
        let limit = peak.saturating_mul(2).saturating_add(SLACK_BYTES);
        let has_surplus = self.high_water > limit;
        if has_surplus {
            (self.high_water, self.released) = (peak, Some((limit, Instant::now())));
        }
        has_surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: usize = 1 << 20;
    const LARGE: usize = 1 << 30;

    /// The position of each run that ends in a release.
    fn releases(needs: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut policy = ShrinkPolicy::default();
        let releases = needs
            .enumerate()
            .filter(|&(_, needed)| policy.record_run(needed, needed).is_some());
        releases.map(|(run, _)| run).collect()
    }

    #[test]
    fn one_large_run_is_released_once() {
        let needs = (0..100).map(|run| if run == 0 { LARGE } else { SMALL });
        assert_eq!(releases(needs), [15]);
    }

    #[test]
    fn an_arena_that_was_in_use_is_released_afterwards() {
        let mut policy = ShrinkPolicy::default();
        policy.record_run(LARGE, LARGE);
        let limit = (0..SHORTEST_WINDOW * 2).find_map(|_| policy.record_run(SMALL, SMALL));
        assert!(limit.is_some());
        assert_eq!(policy.record_run(SMALL, LARGE), limit);
        assert_eq!(policy.record_run(SMALL, SMALL), None);
    }

    #[test]
    fn needs_of_one_order_release_nothing() {
        let needs = (0..100).map(|run| if run < 50 { LARGE } else { LARGE / 2 });
        assert_eq!(releases(needs), [0_usize; 0]);
    }

    #[test]
    fn large_runs_that_keep_coming_are_soon_waited_for() {
        let needs = (0..10_000).map(|run| if run % 100 == 0 { LARGE } else { SMALL });
        let releases = releases(needs);
        assert!((1..=5).contains(&releases.len()), "{releases:?}");
    }
}
