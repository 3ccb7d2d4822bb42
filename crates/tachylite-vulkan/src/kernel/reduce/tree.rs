//! Tree reduction with any [`Monoid`], over cooperative groups and, in two passes, over the device.
//!
//! An item is one accumulator, and a step is what a thread adds to it at a time. If there are too
//! few items to fill the device, the steps of each are split into parts. One pass leaves the total
//! of each part in scratch memory and a second combines those, so no workgroup waits for another.

use tachylite_ir::{Dim, Result};

use crate::kernel::Weight;
use crate::kernel::cooperative_group::{self, ACCUMULATOR_BITS, Monoid};
use crate::kernel::{DEFAULT_THREADS, KernelContext, floor_power_of_two};
use crate::link::{Emitter, Id, Index, Linked, share_scratch, template};

/// The items that a workgroup takes side by side if they are neighbours in memory: few while there
/// is little work, and else enough to read long runs.
const COALESCED_ITEMS: [usize; 2] = [4, 64];
/// Combining a group costs about as much as this many steps, so each member gets as many.
const STEPS_PER_MEMBER: usize = 4;
/// A second pass costs about as much as this many steps.
const STEPS_PER_PASS: usize = 32;
/// A thread takes no more steps than about this, even on a device that is already full: lavapipe
/// abandons a loop after 65535, and long `f32` sums lose accuracy.
const MAX_STEPS: usize = 4096;

/// What a thread loads in one step.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Element,
    Vector,
}

impl Step {
    pub fn of(width: usize) -> Self {
        if width == 1 {
            Self::Element
        } else {
            Self::Vector
        }
    }

    /// Enough loads in flight to keep memory busy and to cover a pooling window, without much code.
    fn max_unroll(self) -> usize {
        match self {
            Self::Element => 16,
            Self::Vector => 9,
        }
    }
}

/// A reduction of `steps` terms into each of `items` accumulators.
pub(crate) struct TreeReduce<'a> {
    pub monoid: &'a dyn Monoid,
    pub items: Dim,
    pub steps: Dim,
    /// Whether neighbouring steps are neighbours in memory, or else neighbouring items.
    pub adjacent_steps: bool,
    pub step: Step,
    /// Rearranged weights that the terms read.
    pub weights: &'a [Weight],
}

/// `(emitter, item, step)`: the words of one or more accumulators that a step adds.
pub(crate) trait LoadTerms:
    for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>
{
}

impl<F: for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>> LoadTerms for F {}

impl<'a> TreeReduce<'a> {
    /// The passes of the reduction. `store(emitter, item, words)` gets each finished accumulator.
    pub fn link(
        &self,
        context: KernelContext,
        terms: impl LoadTerms,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Vec<Linked>> {
        self.link_in_parts(context, self.parts(context), terms, store)
    }

    /// As [`TreeReduce::link`], with the steps of each item cut into so many parts.
    pub fn link_in_parts(
        &self,
        context: KernelContext,
        parts: usize,
        terms: impl LoadTerms,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Vec<Linked>> {
        if parts == 1 {
            return Ok(vec![self.pass(context, None, terms, store)?]);
        }
        let passes = vec![
            self.total_parts(context, parts, terms)?,
            TreeReduce::of_totals(context, self.monoid, self.items.clone(), parts).pass(
                context,
                None,
                |emitter, item, part| self.load_total(emitter, item, part),
                store,
            )?,
        ];
        Ok(share_scratch(passes, &self.scratch_words(parts)))
    }

    /// The reduction that combines the totals of so many parts.
    pub fn of_totals(
        context: KernelContext,
        monoid: &'a dyn Monoid,
        items: Dim,
        parts: usize,
    ) -> Self {
        Self {
            monoid,
            // Few items must each have a workgroup, for there to be enough threads.
            adjacent_steps: context.estimate(&items) <= parts,
            items,
            steps: parts.into(),
            step: Step::Element,
            weights: &[],
        }
    }

    /// How many parts to cut the steps of each item into.
    pub fn parts(&self, context: KernelContext) -> usize {
        let items = context.estimate(&self.items);
        // The parts of an item lie side by side too.
        let (_, group_size) = self.launch_shape(context, COALESCED_ITEMS[1]);
        let steps = context.estimate(&self.steps) / group_size;
        let to_fill =
            (self.filling_threads(context) / (items * group_size)).min(steps / STEPS_PER_MEMBER);
        let worthwhile = if steps > STEPS_PER_PASS { to_fill } else { 1 };
        worthwhile.max(steps.div_ceil(MAX_STEPS)).max(1)
    }

    /// The steps in each of so many parts. The last parts may have fewer, or none.
    pub fn part_length(&self, parts: usize) -> Dim {
        self.steps.div_ceil(parts)
    }

    pub fn scratch_words(&self, parts: usize) -> Dim {
        &self.items * parts * self.monoid.words()
    }

    /// The pass that leaves the total of each part in scratch memory.
    pub fn total_parts(
        &self,
        context: KernelContext,
        parts: usize,
        terms: impl LoadTerms,
    ) -> Result<Linked> {
        let (length, words) = (self.part_length(parts), self.monoid.words());
        let of_parts = TreeReduce {
            items: &self.items * parts,
            steps: length.clone(),
            ..*self
        };
        of_parts.pass(
            context,
            Some((self, parts)),
            |emitter, item, step| {
                let part = item / &self.items;
                let step = match self.adjacent_steps {
                    true => part * &length + step,
                    false => step * parts + part,
                };
                terms(emitter, item % &self.items, step)
            },
            |emitter, item, total| emitter.store_scratch(item * words, &total[..words], None),
        )
    }

    /// The steps of one item of [`TreeReduce::total_parts`]. Adjacent steps are cut into runs. Others
    /// are interleaved, so that neighbouring parts read neighbouring memory.
    fn steps_of_part<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        item: Index<'e>,
        parts: usize,
    ) -> Index<'e> {
        let (part, steps) = (item / &self.items, emitter.index(&self.steps));
        let length = self.part_length(parts);
        match self.adjacent_steps {
            true => (steps - (part * &length).min(&self.steps)).min(&length),
            false => (steps + (parts - 1) - part) / parts,
        }
    }

    /// What [`TreeReduce::total_parts`] left for one part of an item.
    pub fn load_total<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        item: Index<'e>,
        part: Index<'e>,
    ) -> Vec<Id> {
        let words = self.monoid.words();
        emitter.load_scratch((part * &self.items + item) * words, words)
    }

    /// Links `reduce.comp`. If its items are the parts of another reduction's, that is given with their
    /// number.
    pub fn pass(
        &self,
        context: KernelContext,
        whole: Option<(&TreeReduce, usize)>,
        terms: impl LoadTerms,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Linked> {
        let monoid = self.monoid;
        let emitter = context
            .emitter(template!("reduce"))
            .with_weights(self.weights);
        cooperative_group::fill(&emitter, context.hardware, monoid);
        emitter.size_hook("hook_items", &self.items);
        emitter.hook("hook_steps", |_, [item]| {
            vec![match whole {
                Some((whole, parts)) => whole.steps_of_part(&emitter, item, parts).id(),
                None => emitter.size(&self.steps),
            }]
        });
        emitter.hook("hook_identity", |_, []| monoid.identity(&emitter));
        emitter.hook("hook_accumulate", |sum, [item, step]| {
            let terms = terms(&emitter, item, step);
            let accumulate = |sum: Vec<Id>, term: &[Id]| monoid.combine(&emitter, &sum, term);
            terms.chunks(monoid.words()).fold(sum.to_vec(), accumulate)
        });
        emitter.hook("hook_store", |sum, [item]| {
            store(&emitter, item, sum);
            Vec::new()
        });

        let (threads, group_size) = self.launch_shape(context, context.estimate(&self.items));
        emitter.specialize("GROUP_SIZE", group_size);
        emitter.specialize("ADJACENT_STEPS", self.adjacent_steps);
        // Unrolled batches of equal length leave the fewest steps to be taken one by one.
        let steps = (context.estimate(&self.steps) / group_size).max(1);
        emitter.specialize("UNROLL", steps / steps.div_ceil(self.step.max_unroll()));
        let algorithm = format!(
            "{}-word accumulators, groups of {group_size}",
            monoid.words()
        );
        emitter.finish(
            algorithm,
            threads,
            self.items.div_ceil(threads / group_size),
        )
    }

    /// The steps for each thread, if the device were just full.
    fn work(&self, context: KernelContext) -> usize {
        let (items, steps) = (context.estimate(&self.items), context.estimate(&self.steps));
        items.saturating_mul(steps) / context.saturating_threads()
    }

    /// It takes more threads to keep memory busy with single elements.
    fn filling_threads(&self, context: KernelContext) -> usize {
        let is_starved = matches!(self.step, Step::Element) && self.work(context) > STEPS_PER_PASS;
        context.saturating_threads() * if is_starved { 4 } else { 1 }
    }

    /// The threads of a workgroup and of a cooperative group. Groups grow until the device is full,
    /// and along memory until their loads coalesce. So many items are `neighbours` in memory, if
    /// steps are not.
    fn launch_shape(&self, context: KernelContext, neighbours: usize) -> (usize, usize) {
        let (items, steps) = (context.estimate(&self.items), context.estimate(&self.steps));
        let mut wanted = self.filling_threads(context) / items;
        if self.adjacent_steps {
            wanted = wanted.max(context.hardware.subgroup_size as usize);
        }
        let group_size = floor_power_of_two(wanted.min(steps / STEPS_PER_MEMBER));
        let [fewest, most] = COALESCED_ITEMS;
        let coalesced_items = match self.adjacent_steps {
            true => 1,
            false => floor_power_of_two(self.work(context).min(neighbours).clamp(fewest, most)),
        };
        let most_threads = (context.hardware.workgroup_threads as usize)
            .min(context.hardware.shared_bytes as usize / (ACCUMULATOR_BITS / 8));
        // Small workgroups of short reductions would end faster than a device can start them.
        let is_crowded = items.saturating_mul(group_size) >= 4 * context.saturating_threads();
        let fewest_threads = if is_crowded { 4 } else { 1 } * DEFAULT_THREADS;
        let threads = (group_size * coalesced_items)
            .max(fewest_threads)
            .min(floor_power_of_two(most_threads));
        (threads, group_size.min(threads / coalesced_items))
    }
}
