//! A cancellable partial sort, for top-k and sorting kernels: quicksort steps, until the standard library
//! can finish a piece quickly. Its own sort cannot be stopped, and one long row takes it many seconds.

use std::cmp::Ordering;

/// As many items as are sorted, or compared with a pivot, between two checks for cancellation.
const PIECE: usize = 1 << 18;

/// A pivot is the median of so many items.
const SAMPLES: usize = 63;

/// Moves the `count` least of some items to the front, in order. No two may compare equal.
///
/// Once `should_stop` says so, it returns and leaves them in any order.
pub fn partial_sort<T: Copy>(
    items: &mut [T],
    count: usize,
    compare: impl Fn(&T, &T) -> Ordering + Copy,
    should_stop: &dyn Fn() -> bool,
) {
    let is_run = |items: &[T]| {
        let way = compare(&items[0], &items[1]);
        items.is_sorted_by(|left, right| compare(left, right) == way)
    };
    let mut rest = (items, count);
    // A rising or falling run is quick to sort as it is.
    while rest.0.len() > PIECE && !is_run(rest.0) {
        let (items, count) = rest;
        let Some(split) = partition(items, compare, should_stop) else {
            return;
        };
        // Only a row that was made to mislead the samples is split so badly.
        if split.min(items.len() - split) < items.len() / 16 {
            return sort_at_once(items, count, compare);
        }
        let (low, high) = items.split_at_mut(split);
        rest = match count.checked_sub(split) {
            None | Some(0) => (low, count),
            Some(others) => {
                partial_sort(low, split, compare, should_stop);
                (high, others)
            }
        };
    }
    sort_at_once(rest.0, rest.1, compare);
}

fn sort_at_once<T>(items: &mut [T], count: usize, compare: impl Fn(&T, &T) -> Ordering + Copy) {
    if count < items.len() {
        items.select_nth_unstable_by(count, compare);
    }
    items[..count].sort_unstable_by(compare);
}

/// Moves about the lesser half to the front, and gives its length unless it was stopped.
fn partition<T: Copy>(
    items: &mut [T],
    compare: impl Fn(&T, &T) -> Ordering + Copy,
    should_stop: &dyn Fn() -> bool,
) -> Option<usize> {
    // Steps of the golden ratio avoid any period that the row has.
    let place = |sample| (sample as f64 * 0.618_033_988_749_895).fract() * items.len() as f64;
    let mut samples: [_; SAMPLES] = std::array::from_fn(|sample| items[place(sample) as usize]);
    let pivot = *samples.select_nth_unstable_by(SAMPLES / 2, compare).1;
    let mut split = 0;
    for index in 0..items.len() {
        if index % PIECE == 0 && should_stop() {
            return None;
        }
        let is_less = compare(&items[index], &pivot).is_lt();
        items.swap(index, split);
        split += usize::from(is_less);
    }
    Some(split)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const LENGTH: usize = 2 * PIECE + 9;

    fn scrambled() -> Vec<usize> {
        Vec::from_iter((0..LENGTH).map(|index| index * 1009 % LENGTH))
    }

    #[test]
    fn the_front_of_a_long_row_is_sorted() {
        for count in [3, PIECE + PIECE / 2, LENGTH] {
            let mut positions = scrambled();
            partial_sort(&mut positions, count, usize::cmp, &|| false);
            assert!(positions[..count].iter().copied().eq(0..count));
        }
    }

    #[test]
    fn little_is_compared_once_it_should_stop() {
        let comparisons = Cell::new(0);
        let compare = |left: &usize, right: &usize| {
            comparisons.update(|count| count + 1);
            left.cmp(right)
        };
        partial_sort(&mut scrambled(), LENGTH, compare, &|| {
            comparisons.get() > PIECE / 2
        });
        assert!(comparisons.get() < 2 * PIECE);
    }
}
