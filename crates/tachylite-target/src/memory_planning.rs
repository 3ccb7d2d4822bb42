//! Static memory planning: buffers with known lifetimes are packed into one arena, greedily by size.

use std::cmp::Reverse;
use std::ops::Range;

use tachylite_ir::{Result, error};

/// A buffer that is in use from one step to another, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// Its size.
    pub bytes: usize,
    /// The step that writes it.
    pub first_step: usize,
    /// The last step that reads it.
    pub last_step: usize,
}

/// Where each buffer lies in an arena. Buffers overlap only if no step uses both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    /// The byte offset of each buffer.
    pub offsets: Vec<usize>,
    /// The size of the arena.
    pub bytes: usize,
}

impl MemoryPlan {
    /// Places the largest buffers first, each at the lowest offset that is free throughout its
    /// life. Small buffers then fill the gaps, which on real networks comes close to the peak of
    /// live memory. Offsets and sizes are multiples of `alignment`.
    pub fn new(buffers: &[Lifetime], alignment: usize) -> Result<Self> {
        let too_large = || error!(OutOfMemory, "the intermediate results cannot be addressed");
        let mut order: Vec<usize> = (0..buffers.len()).collect();
        order.sort_by_key(|&index| Reverse(buffers[index].bytes));

        let steps = buffers.iter().map(|buffer| buffer.last_step + 1).max();
        let mut taken: Vec<Vec<Range<usize>>> = vec![Vec::new(); steps.unwrap_or(0)];
        let mut plan = Self {
            offsets: vec![0; buffers.len()],
            bytes: 0,
        };
        for index in order {
            let buffer = buffers[index];
            let life = &mut taken[buffer.first_step..=buffer.last_step];
            let bytes = (buffer.bytes.checked_next_multiple_of(alignment)).ok_or_else(too_large)?;
            let start = lowest_gap(life.concat(), bytes);
            let end = start.checked_add(bytes).ok_or_else(too_large)?;
            for step in life {
                occupy(step, start..end);
            }
            plan.offsets[index] = start;
            plan.bytes = plan.bytes.max(end);
        }
        Ok(plan)
    }
}

fn lowest_gap(mut taken: Vec<Range<usize>>, bytes: usize) -> usize {
    taken.sort_unstable_by_key(|range| range.start);
    let mut start = 0;
    for range in taken {
        if range.start.saturating_sub(start) >= bytes {
            break;
        }
        start = start.max(range.end);
    }
    start
}

/// Adds a range, joining it to one that it continues so that crowded steps keep short lists.
fn occupy(taken: &mut Vec<Range<usize>>, range: Range<usize>) {
    match taken.iter_mut().find(|below| below.end == range.start) {
        Some(below) => below.end = range.end,
        None => taken.push(range),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lifetime(bytes: usize, first_step: usize, last_step: usize) -> Lifetime {
        Lifetime {
            bytes,
            first_step,
            last_step,
        }
    }

    #[test]
    fn a_chain_alternates_between_two_places() {
        let chain: Vec<_> = (0..5).map(|step| lifetime(100, step, step + 1)).collect();
        insta::assert_snapshot!(
            format!("{:?}", MemoryPlan::new(&chain, 64).unwrap()),
            @"MemoryPlan { offsets: [0, 128, 0, 128, 0], bytes: 256 }"
        );
    }

    #[test]
    fn buffers_alive_together_never_overlap() {
        let mut random = fastrand::Rng::with_seed(2);
        let buffers: Vec<_> = (0..300)
            .map(|_| (random.usize(1..5000), random.usize(..80), random.usize(..9)))
            .map(|(bytes, first, length)| lifetime(bytes, first, first + length))
            .collect();
        let plan = MemoryPlan::new(&buffers, 16).unwrap();
        let placed: Vec<_> = buffers.iter().zip(plan.offsets).collect();
        for (index, &(buffer, offset)) in placed.iter().enumerate() {
            assert!(offset % 16 == 0 && offset + buffer.bytes <= plan.bytes);
            for &(other, other_offset) in &placed[..index] {
                let apart_in_time =
                    buffer.last_step < other.first_step || other.last_step < buffer.first_step;
                let apart_in_space =
                    offset + buffer.bytes <= other_offset || other_offset + other.bytes <= offset;
                assert!(apart_in_time || apart_in_space);
            }
        }
    }

    #[test]
    fn an_overflowing_arena_is_an_error() {
        let huge = lifetime(usize::MAX / 2 + 2, 0, 0);
        assert!(MemoryPlan::new(&[huge, huge], 1).is_err());
    }
}
