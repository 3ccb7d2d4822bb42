//! Blocking along K.

use std::ops::Range;

use crate::base::partition::Split;

/// K cut into the blocks that a GEMM takes in turn. K is some taps, with the same number of words
/// read through each. A block is a few whole taps, or a part of one.
#[derive(Clone, Copy)]
pub struct KBlocks {
    per_tap: usize,
    taps: Split,
    steps: Split,
}

impl KBlocks {
    /// Blocks of at most `longest` words. Within a tap they start on multiples of `grain`.
    pub fn new(taps: usize, per_tap: usize, grain: usize, longest: usize) -> Self {
        Self {
            per_tap,
            taps: Split::at_most(taps, 1, longest / per_tap.max(1)),
            steps: Split::at_most(per_tap, grain, longest),
        }
    }

    /// The words in the longest block.
    pub fn longest(&self) -> usize {
        self.taps.longest() * self.steps.longest()
    }

    /// The number of blocks. A K of nothing has one, which is empty.
    pub fn count(&self) -> usize {
        self.taps.parts() * self.steps.parts().max(1)
    }

    /// A block's taps, and its words within each.
    pub fn taps_and_words(&self, index: usize) -> (Range<usize>, Range<usize>) {
        match self.steps.parts() {
            0 => (0..0, 0..0),
            parts => (
                self.taps.part(index / parts),
                self.steps.part(index % parts),
            ),
        }
    }

    /// A block as a range of K.
    pub fn range(&self, index: usize) -> Range<usize> {
        let (taps, words) = self.taps_and_words(index);
        let start = taps.start * self.per_tap + words.start;
        start..start + taps.len() * words.len()
    }
}
