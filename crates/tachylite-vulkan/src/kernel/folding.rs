//! Sharing a fold among the threads of a team, and among the teams of the whole device.
//!
//! If there are too few items to fill the device, the steps of each are cut into parts. One pass
//! leaves the total of each part in scratch memory and a second combines those, so no workgroup
//! waits for another.

use tachylite_ir::{Constant, DType, Dim, Result, ScalarOp};

use super::collectives::{self, ACCUMULATOR_BITS, Monoid};
use super::{DEFAULT_THREADS, Job, floor_power_of_two};
use crate::link::{Emitter, Id, Index, Linked, Template, share_scratch};

/// Enough loads in flight to cover a pooling window, without much code; and as many as it takes to
/// keep memory busy with one element a step.
const MAX_UNROLL: usize = 9;
const MAX_SCALAR_UNROLL: usize = 16;
/// The items that a workgroup takes side by side if they are neighbours in memory: few while there
/// is little work, and else enough to read long runs.
const SIDE_BY_SIDE: [usize; 2] = [4, 64];
/// Combining a team costs about as much as this many steps, so each member gets at least as many.
const STEPS_PER_MEMBER: usize = 4;
/// A second pass costs about as much as this many steps.
const STEPS_PER_PASS: usize = 32;
/// Long folds are cut into so many times the threads that fill the device, so that the last of them
/// do not run alone for long.
const MAX_WAVES: usize = 2;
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
    /// Whether a step loads single elements.
    pub is_scalar: bool,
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
            is_scalar: true,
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
        let waves = (steps / STEPS_PER_PASS).clamp(1, MAX_WAVES);
        let to_fill =
            (waves * job.saturating_threads() / (items * team)).min(steps / STEPS_PER_MEMBER);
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
        let most = if self.is_scalar {
            MAX_SCALAR_UNROLL
        } else {
            MAX_UNROLL
        };
        // Rounds of equal length leave the fewest steps to be taken one by one.
        let steps = (job.estimate(&self.steps) / team).max(1);
        emitter.specialize("UNROLL", steps / steps.div_ceil(most));
        let algorithm = format!("{} words, teams of {team}", monoid.words());
        emitter.finish(algorithm, threads, self.items.div_ceil(threads / team))
    }

    /// The threads of a workgroup and of a team. Teams grow until the device is full, and along
    /// memory until their loads coalesce.
    fn teams(&self, job: Job) -> (usize, usize) {
        let (items, steps) = (job.estimate(&self.items), job.estimate(&self.steps));
        let mut wanted = job.saturating_threads() / items;
        if self.adjacent_steps {
            wanted = wanted.max(job.hardware.subgroup_size as usize);
        }
        let team = floor_power_of_two(wanted.min(steps / STEPS_PER_MEMBER));
        let [fewest, most] = SIDE_BY_SIDE;
        let work = items.saturating_mul(steps) / job.saturating_threads();
        let side_by_side = match self.adjacent_steps {
            true => 1,
            false => floor_power_of_two(work.min(items).clamp(fewest, most)),
        };
        let most_threads = (job.hardware.workgroup_threads as usize)
            .min(job.hardware.shared_bytes as usize / (ACCUMULATOR_BITS / 8));
        let threads =
            (team * side_by_side).clamp(DEFAULT_THREADS, floor_power_of_two(most_threads));
        (threads, team.min(threads / side_by_side))
    }
}
