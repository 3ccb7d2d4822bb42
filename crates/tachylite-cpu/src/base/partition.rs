//! Cutting a range of indices into parts, for threads and for caches.

use std::ops::Range;

/// `0..len` cut into nearly equal parts, each a multiple of `grain` but for the last.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    len: usize,
    grain: usize,
    grains: usize,
    parts: usize,
}

impl Split {
    /// Cuts into `parts` parts, or as many as there are grains.
    pub fn into_parts(len: usize, grain: usize, parts: usize) -> Self {
        let grains = len.div_ceil(grain);
        Self {
            len,
            grain,
            grains,
            parts: parts.max(1).min(grains),
        }
    }

    /// Cuts into as few parts as possible of at most `longest`, or of one grain.
    pub fn at_most(len: usize, grain: usize, longest: usize) -> Self {
        Self::into_parts(
            len,
            grain,
            len.div_ceil(grain).div_ceil((longest / grain).max(1)),
        )
    }

    /// The same range in more parts, if it has fewer than `parts` and grains to spare.
    #[must_use]
    pub fn at_least(self, parts: usize) -> Self {
        Self::into_parts(self.len, self.grain, self.parts.max(parts))
    }

    pub fn parts(&self) -> usize {
        self.parts
    }

    /// The length of the longest part.
    pub fn longest(&self) -> usize {
        (self.grains.div_ceil(self.parts.max(1)) * self.grain).min(self.len)
    }

    pub fn part(&self, index: usize) -> Range<usize> {
        let start = |index: usize| (self.grains * index).div_ceil(self.parts) * self.grain;
        start(index)..start(index + 1).min(self.len)
    }
}

/// Cuts `range` into pieces of `longest` and a shorter last one.
pub fn pieces(range: Range<usize>, longest: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    let starts = std::iter::successors(Some(range.start), move |start| Some(start + longest));
    starts
        .take_while(move |&start| start < end)
        .map(move |start| start..end.min(start + longest))
}

/// Cuts `range` at the multiples of `size`.
pub fn aligned_pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = range;
    let pieces = pieces(start - start % size..end, size);
    (pieces.map(move |piece| piece.start.max(start)..piece.end)).filter(|piece| !piece.is_empty())
}

/// The least range that holds all the indices of both.
pub fn hull(first: Range<usize>, second: Range<usize>) -> Range<usize> {
    match (first.is_empty(), second.is_empty()) {
        (true, _) => second,
        (_, true) => first,
        _ => first.start.min(second.start)..first.end.max(second.end),
    }
}
