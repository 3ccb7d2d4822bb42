//! Merge sort of the positions of rows by a key, in scratch memory.
//!
//! A bitonic pass sorts tiles, and later passes merge a few runs at a time. The last merges all
//! that are left, so the passes are right for rows of any length, and quick for those they were
//! planned for. A run keeps only as many entries as are wanted in the end.

mod keys;
mod nms;
mod top_k;

use tachylite_ir::{DType, Dim, Result, ScalarOp};

use super::{DEFAULT_THREADS, KernelContext, floor_power_of_two};
use crate::link::{Emitter, Id, Index, Linked, Point, template};
pub(super) use nms::Nms;
pub(super) use top_k::TopK;

/// Three words for each fit in the 16 KB of shared memory that every device has.
const MAX_TILE: usize = 1024;
/// Merging more runs at once means fewer passes, but more searches for each entry.
const MERGE_FAN_IN: usize = 8;

/// Rows of `length` keys, of which the first `wanted` in order are to be found.
pub(super) struct Sort {
    pub rows: Dim,
    pub length: Dim,
    pub wanted: Dim,
    pub key_words: usize,
}

/// The sorted runs that one pass leaves.
#[derive(Clone)]
struct Runs {
    /// The positions of the row that each covers.
    span: Dim,
    per_row: Dim,
    capacity: Dim,
    /// Where in scratch memory they start.
    offset: Dim,
    entry_words: usize,
}

/// The outcome of a [`Sort`].
pub(super) struct Sorted {
    runs: Runs,
    /// The scratch memory that the passes use, from its start.
    pub scratch_words: Dim,
}

impl Runs {
    fn address<'e>(&self, [row, run, place]: [Index<'e>; 3]) -> Index<'e> {
        ((row * &self.per_row + run) * &self.capacity + place) * self.entry_words + &self.offset
    }

    fn load<'e>(&self, emitter: &'e Emitter<'e>, at: [Index<'e>; 3]) -> Vec<Id> {
        emitter.load_scratch(self.address(at), self.entry_words)
    }

    fn store<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        at: [Index<'e>; 3],
        entry: &[Id],
        guard: Option<Id>,
    ) {
        emitter.store_scratch(self.address(at), &entry[..self.entry_words], guard);
    }
}

impl Sorted {
    /// The words of the `Entry` at a place of a row.
    pub fn entry<'e>(&self, emitter: &'e Emitter<'e>, row: Index<'e>, place: Index<'e>) -> Vec<Id> {
        self.runs.load(emitter, [row, row.zero(), place])
    }

    /// The position whose key is at a place of a row.
    pub fn position<'e>(&self, emitter: &'e Emitter<'e>, row: Index<'e>, place: Index<'e>) -> Id {
        emitter.load_scratch(self.runs.address([row, row.zero(), place]) + 1, 1)[0]
    }
}

impl Sort {
    /// `key(emitter, point)` gives the words of the key at a row and position, most significant
    /// first. The point may have a guard.
    pub fn link(
        &self,
        context: KernelContext,
        key: impl for<'e> FnOnce(&'e Emitter<'e>, &Point<'e>) -> Vec<Id>,
    ) -> Result<(Vec<Linked>, Sorted)> {
        let length = context.estimate(&self.length);
        let tile = length.next_power_of_two().clamp(2, MAX_TILE);
        let spans = std::iter::successors(Some(tile), |span| Some(span * MERGE_FAN_IN));
        let spans = spans.take_while(|&span| span == tile || span < length);
        let mut levels =
            Vec::from_iter(spans.map(|span| self.runs(span.into(), self.length.div_ceil(span))));
        if levels[0].per_row != 1 {
            levels.push(self.runs(self.length.clone(), Dim::ONE));
        }

        // The passes write to two halves in turn.
        let size = |runs: &Runs| &self.rows * &runs.per_row * &runs.capacity * runs.entry_words;
        let half = levels
            .iter()
            .map(size)
            .reduce(|largest, size| largest.maximum(size));
        let half = half.unwrap_or(Dim::ZERO);
        for runs in levels.iter_mut().skip(1).step_by(2) {
            runs.offset = half.clone();
        }

        let mut passes = vec![self.sort_tiles(context, tile, &levels[0], key)?];
        for [from, to] in levels.array_windows() {
            passes.push(self.merge(context, from, to)?);
        }
        let sorted = Sorted {
            scratch_words: half * levels.len().min(2),
            runs: levels.swap_remove(levels.len() - 1),
        };
        Ok((passes, sorted))
    }

    fn runs(&self, span: Dim, per_row: Dim) -> Runs {
        Runs {
            capacity: self.wanted.minimum(&span),
            span,
            per_row,
            offset: Dim::ZERO,
            entry_words: self.key_words + 1,
        }
    }

    fn sort_tiles(
        &self,
        context: KernelContext,
        tile: usize,
        runs: &Runs,
        key: impl for<'e> FnOnce(&'e Emitter<'e>, &Point<'e>) -> Vec<Id>,
    ) -> Result<Linked> {
        let threads =
            (tile / 2).clamp(DEFAULT_THREADS, context.hardware.workgroup_threads as usize);
        let threads = floor_power_of_two(threads);
        let entries = tile.max(2 * threads);
        let emitter = context.emitter(template!("sort_bitonic"));
        emitter.specialize("TILE", tile);
        emitter.specialize("ENTRIES", entries);
        emitter.specialize("ENTRY_WORDS", runs.entry_words);
        emitter.hook("hook_load", |_, [entry]| {
            let (_, point) = self.locate(runs, entry);
            let last = emitter.constant(u32::MAX.into());
            let or_last = |word| {
                point.guard.map_or(word, |exists| {
                    emitter.select(DType::U32, exists, word, last)
                })
            };
            let mut words = Vec::from_iter(key(&emitter, &point).into_iter().map(or_last));
            words.insert(1, point.coordinates[1].id());
            words
        });
        emitter.hook("hook_store", |words, [entry]| {
            let (at, mut point) = self.locate(runs, entry);
            point.require_below(at[2], &runs.capacity);
            runs.store(&emitter, at, words, point.guard);
            Vec::new()
        });
        let workgroups = (&self.rows * &runs.per_row).div_ceil(entries / tile);
        emitter.finish(
            format!("bitonic sort, tiles of {tile}"),
            threads,
            workgroups,
        )
    }

    /// The row, run and place of an entry of the tiles, and the guarded point that it is read from.
    fn locate<'e>(&self, runs: &Runs, entry: Index<'e>) -> ([Index<'e>; 3], Point<'e>) {
        let (tile, place) = (entry / &runs.span, entry % &runs.span);
        let (row, run) = (tile / &runs.per_row, tile % &runs.per_row);
        let position = run * &runs.span + place;
        let mut point = Point::new([row, position], 1);
        point.require_below(row, &self.rows);
        point.require_below(position, &self.length);
        ([row, run, place], point)
    }

    fn merge(&self, context: KernelContext, from: &Runs, to: &Runs) -> Result<Linked> {
        let fan_in = match to.per_row == 1 {
            true => from.per_row.clone(),
            false => MERGE_FAN_IN.into(),
        };
        let emitter = context.emitter(template!("sort_merge"));
        emitter.size_hook("hook_rows", &self.rows);
        emitter.size_hook("hook_runs_per_row", &from.per_row);
        emitter.size_hook("hook_fan_in", &fan_in);
        emitter.size_hook("hook_run_capacity", &from.capacity);
        emitter.size_hook("hook_wanted", &self.wanted);
        emitter.hook("hook_run_length", |_, [run]| {
            let left = emitter.index(&self.length) - run * &from.span;
            vec![emitter.apply(
                ScalarOp::Min,
                DType::U32,
                &[left.id(), emitter.size(&from.capacity)],
            )]
        });
        emitter.hook("hook_load", |_, at| from.load(&emitter, at));
        emitter.hook("hook_store", |entry, at| {
            to.store(&emitter, at, entry, None);
            Vec::new()
        });
        let entries = &self.rows * &from.per_row * &from.capacity;
        emitter.finish(
            format!("merging {fan_in} runs"),
            DEFAULT_THREADS,
            entries.div_ceil(DEFAULT_THREADS),
        )
    }
}
