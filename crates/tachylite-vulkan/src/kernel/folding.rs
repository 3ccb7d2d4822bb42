//! Sharing a fold among the threads of a team, and among the teams of the whole device.
//!
//! If there are too few items to fill the device, the steps of each are cut into parts. One pass
//! leaves the total of each part in scratch memory and a second combines those, so no workgroup
//! waits for another.

use tachylite_ir::{Constant, DType, Dim, Result, ScalarOp};

use super::collectives::{self, ACCUMULATOR_BITS, Monoid};
use super::{DEFAULT_THREADS, Job, floor_power_of_two};
use crate::link::{Emitter, Id, Index, Linked, Template, share_scratch};

/// Enough loads in flight to cover a pooling window, without much code.
const MAX_UNROLL: usize = 9;
/// Combining a team costs about as much as this many steps, so each member gets at least as many.
const STEPS_PER_MEMBER: usize = 4;
/// A second pass costs about as much as this many steps.
const STEPS_PER_PASS: usize = 32;
/// A thread takes no more steps than about this, even on a device that is already full: lavapipe
/// abandons a loop after 65535, and long `f32` sums lose accuracy.
const MOST_STEPS: usize = 4096;

/// A fold of `steps` terms into each of `items` accumulators.
pub(super) struct Folding<'a> {
    pub monoid: &'a dyn Monoid,
    pub items: Dim,
    pub steps: Dim,
    /// Whether neighbouring steps are neighbours in memory, or else neighbouring items.
    pub adjacent_steps: bool,
    /// A rearranged weight that the terms read.
    pub weight: Option<Constant>,
}

/// `(emitter, item, step)`: the words of one or more accumulators that a step takes in.
pub(super) trait Terms:
    for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>
{
}

impl<F: for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>> Terms for F {}

impl Folding<'_> {
    /// The passes of the fold. `store(emitter, item, words)` gets each finished accumulator.
    pub fn link(
        &self,
        job: Job,
        terms: impl Terms,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Vec<Linked>> {
        let parts = self.parts(job);
        if parts == 1 {
            return Ok(vec![self.pass(job, terms, store)?]);
        }
        let totals = Folding {
            steps: parts.into(),
            items: self.items.clone(),
            adjacent_steps: job.estimate(&self.items) == 1,
            weight: None,
            ..*self
        };
        let passes = vec![
            self.total_parts(job, parts, terms)?,
            totals.pass(
                job,
                |emitter, item, part| self.load_total(emitter, item, part),
                store,
            )?,
        ];
        Ok(share_scratch(passes, &self.scratch_words(parts)))
    }

    fn parts(&self, job: Job) -> usize {
        let (items, (_, team)) = (job.estimate(&self.items), self.teams(job));
        let steps = job.estimate(&self.steps) / team;
        let to_fill = (job.saturating_threads() / (items * team)).min(steps / STEPS_PER_MEMBER);
        let worthwhile = if steps > STEPS_PER_PASS { to_fill } else { 1 };
        worthwhile.max(steps.div_ceil(MOST_STEPS)).max(1)
    }

    /// The steps in each of so many parts. The last parts may have fewer, or none.
    pub fn part_length(&self, parts: usize) -> Dim {
        self.steps.div_ceil(parts)
    }

    pub fn scratch_words(&self, parts: usize) -> Dim {
        &self.items * parts * self.monoid.words()
    }

    /// The pass that leaves the total of each part in scratch memory.
    pub fn total_parts(&self, job: Job, parts: usize, terms: impl Terms) -> Result<Linked> {
        let (length, words) = (self.part_length(parts), self.monoid.words());
        let of_parts = Folding {
            items: &self.items * parts,
            steps: length.clone(),
            weight: self.weight.clone(),
            ..*self
        };
        of_parts.pass(
            job,
            |emitter, item, step| {
                let step = item / &self.items * &length + step;
                let (exists, last) = (
                    step.is_below(&self.steps),
                    emitter.index(&(&self.steps - 1)),
                );
                let step = emitter.apply(ScalarOp::Min, DType::U32, &[step.id(), last.id()]);
                let terms = terms(emitter, item % &self.items, Index::new(emitter, step));
                let identity = self.monoid.identity(emitter).into_iter().cycle();
                let keep = |(term, identity)| emitter.select(DType::U32, exists, term, identity);
                terms.into_iter().zip(identity).map(keep).collect()
            },
            |emitter, item, total| emitter.store_scratch(item * words, &total[..words], None),
        )
    }

    /// What [`Folding::total_parts`] left for one part of an item.
    pub fn load_total<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        item: Index<'e>,
        part: Index<'e>,
    ) -> Vec<Id> {
        let words = self.monoid.words();
        emitter.load_scratch((part * &self.items + item) * words, words)
    }

    /// Links `reduce.comp`.
    fn pass(
        &self,
        job: Job,
        terms: impl Terms,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Linked> {
        let monoid = self.monoid;
        let emitter = job
            .emitter(Template::reduce())
            .with_weight(self.weight.clone());
        collectives::fill(&emitter, job.hardware, monoid);
        emitter.size_hook("hook_items", &self.items);
        emitter.size_hook("hook_steps", &self.steps);
        emitter.hook("hook_identity", |_, []| monoid.identity(&emitter));
        emitter.hook("hook_fold", |sum, [item, step]| {
            let terms = terms(&emitter, item, step);
            let take_in = |sum: Vec<Id>, term: &[Id]| monoid.combine(&emitter, &sum, term);
            terms.chunks(monoid.words()).fold(sum.to_vec(), take_in)
        });
        emitter.hook("hook_store", |sum, [item]| {
            store(&emitter, item, sum);
            Vec::new()
        });

        let (threads, team) = self.teams(job);
        emitter.specialize("TEAM", team);
        emitter.specialize("ADJACENT_STEPS", self.adjacent_steps);
        emitter.specialize(
            "UNROLL",
            job.estimate(&self.steps).div_ceil(team).min(MAX_UNROLL),
        );
        let algorithm = format!("{} words, teams of {team}", monoid.words());
        emitter.finish(algorithm, threads, self.items.div_ceil(threads / team))
    }

    /// The threads of a workgroup and of a team. Teams grow until the device is full, and along
    /// memory until their loads coalesce.
    fn teams(&self, job: Job) -> (usize, usize) {
        let mut wanted = job.saturating_threads() / job.estimate(&self.items);
        if self.adjacent_steps {
            wanted = wanted.max(job.hardware.subgroup_size as usize);
        }
        let team = floor_power_of_two(wanted.min(job.estimate(&self.steps) / STEPS_PER_MEMBER));
        // Keep a few items side by side, if it is they that are neighbours in memory.
        let side_by_side = if self.adjacent_steps { 1 } else { 4 };
        let most_threads = (job.hardware.workgroup_threads as usize)
            .min(job.hardware.shared_bytes as usize / (ACCUMULATOR_BITS / 8));
        let threads =
            (team * side_by_side).clamp(DEFAULT_THREADS, floor_power_of_two(most_threads));
        (threads, team.min(threads / side_by_side))
    }
}
