//! Trying again with exponential backoff.

use std::thread;
use std::time::Duration;

use super::Error;

/// Tries that may follow a failure before more of the file has come. With the waits, which double,
/// they bridge a quarter of a minute.
const MOST_RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(500);

/// The most that a server may ask for. The Hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(360);

/// When a request that failed may succeed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Retry {
    Never,
    Soon,
    After(Duration),
}

#[derive(Default)]
pub(super) struct Backoff {
    retries: u32,
    /// The most bytes of the file that there have been.
    furthest: u64,
}

impl Backoff {
    /// Starts the count again if a download has come further than before.
    pub fn note_progress(&mut self, received: u64) {
        if received > self.furthest {
            (self.furthest, self.retries) = (received, 0);
        }
    }

    /// Whether there is to be another try after this failure. If so, this waits for its time.
    pub fn waits_after(&mut self, error: &Error) -> bool {
        let Error::Network { retry, .. } = error else {
            return false;
        };
        let Some(wait) = self.next_wait(*retry) else {
            return false;
        };
        let retries = self.retries;
        tracing::warn!("{error}; retry {retries} of {MOST_RETRIES} in {wait:?}");
        thread::sleep(wait);
        true
    }

    /// How long to wait before the next try, unless there is to be none.
    fn next_wait(&mut self, retry: Retry) -> Option<Duration> {
        let wait = match retry {
            _ if self.retries == MOST_RETRIES => return None,
            Retry::Never => return None,
            Retry::Soon => FIRST_WAIT * (1 << self.retries),
            Retry::After(wait) => wait,
        };
        self.retries += 1;
        (wait <= LONGEST_WAIT).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(backoff: &mut Backoff) -> Vec<u128> {
        let waits = std::iter::from_fn(|| backoff.next_wait(Retry::Soon));
        waits.map(|wait| wait.as_millis()).collect()
    }

    #[test]
    fn waits_double_and_end_unless_the_download_gets_further() {
        let mut backoff = Backoff::default();
        backoff.note_progress(9);
        assert_eq!(waits(&mut backoff), [500, 1000, 2000, 4000, 8000]);
        backoff.note_progress(9);
        assert!(waits(&mut backoff).is_empty());
        backoff.note_progress(10);
        assert_eq!(waits(&mut backoff).len(), 5);
    }
}
