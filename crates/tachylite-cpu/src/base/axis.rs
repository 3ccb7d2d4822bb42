//! An axis of a layout once its sizes are known: a map from an index to an offset.

use std::ops::Range;

/// One digit of a mixed-radix index, as in CuTe's layouts, and how far it moves the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    pub size: usize,
    pub stride: isize,
}

/// A mixed-radix map from indices to offsets, with as few modes as possible.
///
/// Nearly every axis has one mode, which is kept apart so that it needs no allocation or division.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The modes before the last, outermost first.
    outer: Vec<Mode>,
    inner: Mode,
}

/// Consecutive indices whose offsets are [`Axis::inner_stride`] apart.
pub struct Run {
    /// How many indices of the requested range came before.
    pub skipped: usize,
    pub offset: isize,
    pub len: usize,
}

impl Axis {
    /// An axis of one mode.
    pub fn linear(size: usize, stride: isize) -> Self {
        Self {
            outer: Vec::new(),
            inner: Mode { size, stride },
        }
    }

    /// Joins modes, given outermost first.
    pub fn new(modes: impl IntoIterator<Item = Mode>) -> Self {
        let mut axis = Self::linear(1, 0);
        for mode in modes.into_iter().filter(|mode| mode.size != 1) {
            let last = std::mem::replace(&mut axis.inner, mode);
            if last.size == 1 || last.stride == mode.stride * mode.size as isize {
                axis.inner.size *= last.size;
            } else {
                axis.outer.push(last);
            }
        }
        axis
    }

    /// The axis whose index runs through all of `axes`, the last fastest.
    pub fn join<'a>(axes: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::new(axes.into_iter().flat_map(Self::modes))
    }

    /// The modes, outermost first.
    pub fn modes(&self) -> impl Iterator<Item = Mode> {
        self.outer.iter().copied().chain([self.inner])
    }

    /// The axis without its last mode, and that mode, if there are several.
    pub fn split_inner(&self) -> Option<(Self, Mode)> {
        (!self.outer.is_empty()).then(|| (Self::new(self.outer.iter().copied()), self.inner))
    }

    pub fn len(&self) -> usize {
        self.modes().map(|mode| mode.size).product()
    }

    /// The distance between neighbours, if it is the same everywhere.
    pub fn stride(&self) -> Option<isize> {
        self.outer.is_empty().then_some(self.inner.stride)
    }

    /// The distance between neighbours within a [`Run`].
    pub fn inner_stride(&self) -> isize {
        self.inner.stride
    }

    /// The length of a whole [`Run`].
    pub fn run_len(&self) -> usize {
        self.inner.size
    }

    /// Whether index `i` is at offset `i`.
    pub fn is_dense(&self) -> bool {
        self.outer.is_empty() && (self.inner.stride == 1 || self.inner.size <= 1)
    }

    #[inline]
    pub fn offset(&self, index: usize) -> isize {
        match self.outer.is_empty() {
            true => index as isize * self.inner.stride,
            false => self.offset_by_modes(index),
        }
    }

    fn offset_by_modes(&self, index: usize) -> isize {
        let (mut rest, mut offset) = (index, 0);
        for mode in [&self.inner].into_iter().chain(self.outer.iter().rev()) {
            offset += (rest % mode.size) as isize * mode.stride;
            rest /= mode.size;
        }
        offset
    }

    /// Whether a range of indices is a single run.
    pub fn is_run(&self, indices: &Range<usize>) -> bool {
        self.outer.is_empty() || indices.start % self.inner.size + indices.len() <= self.inner.size
    }

    /// How many of `count` indices from `start` on are in the first run.
    #[inline]
    pub fn first_run(&self, start: usize, count: usize) -> usize {
        match self.outer.is_empty() {
            true => count,
            false => count.min(self.inner.size - start % self.inner.size),
        }
    }

    /// Cuts a range of indices into runs.
    pub fn runs(&self, indices: Range<usize>) -> impl Iterator<Item = Run> {
        let mut index = indices.start;
        std::iter::from_fn(move || {
            let rest = indices.end.checked_sub(index).filter(|&rest| rest > 0)?;
            let len = self.first_run(index, rest);
            let run = Run {
                skipped: index - indices.start,
                offset: self.offset(index),
                len,
            };
            index += len;
            Some(run)
        })
    }
}
