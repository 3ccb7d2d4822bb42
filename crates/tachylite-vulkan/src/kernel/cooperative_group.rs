//! Cooperative groups, the host's side of `cooperative_group.glsl`: what an accumulator holds, and
//! how two combine.

use tachylite_ir::{DType, Reduction};

use crate::driver::Hardware;
use crate::link::{Emitter, Id};

/// The size of an `Accumulator`.
pub(super) const ACCUMULATOR_BITS: usize = 8 * 32;

/// An associative and commutative way to combine accumulators, on their words.
pub(super) trait Monoid {
    /// The words of an accumulator that it uses.
    fn words(&self) -> usize;
    fn identity(&self, emitter: &Emitter) -> Vec<Id>;
    fn combine(&self, emitter: &Emitter, first: &[Id], second: &[Id]) -> Vec<Id>;
}

/// A reduction of numbers, `width` of them side by side.
pub(super) struct Arithmetic {
    pub reduction: Reduction,
    pub dtype: DType,
    pub width: usize,
}

impl Arithmetic {
    /// For a shader that combines only single words, in the ways that the library has built in.
    pub const WORD_SUM: Self = Self {
        reduction: Reduction::Sum,
        dtype: DType::U32,
        width: 1,
    };

    /// The reduction of one element of this type at a time.
    pub fn of(reduction: Reduction, dtype: DType) -> Self {
        Self {
            reduction,
            dtype: dtype.accumulator(),
            width: 1,
        }
    }

    /// Narrow integers take a whole word each, as they do in registers.
    fn storage_type(&self) -> DType {
        if self.dtype.bits() < 32 {
            DType::U32
        } else {
            self.dtype
        }
    }

    pub fn pack(&self, emitter: &Emitter, values: &[Id]) -> Vec<Id> {
        emitter.pack(self.storage_type(), values)
    }

    pub fn unpack(&self, emitter: &Emitter, words: &[Id]) -> Vec<Id> {
        emitter.unpack(self.storage_type(), words, self.width)
    }

    /// The first number of an accumulator, cast to `dtype`.
    pub fn total(&self, emitter: &Emitter, words: &[Id], dtype: DType) -> Id {
        emitter.cast(self.unpack(emitter, words)[0], self.dtype, dtype)
    }
}

impl Monoid for Arithmetic {
    fn words(&self) -> usize {
        self.width * self.storage_type().bits() / 32
    }

    fn identity(&self, emitter: &Emitter) -> Vec<Id> {
        let identity = emitter.constant(self.reduction.identity(self.dtype));
        self.pack(emitter, &vec![identity; self.width])
    }

    fn combine(&self, emitter: &Emitter, first: &[Id], second: &[Id]) -> Vec<Id> {
        let pairs = (self.unpack(emitter, first).into_iter()).zip(self.unpack(emitter, second));
        let combine = |(first, second)| {
            emitter.accumulate(self.reduction.combiner(), self.dtype, &[first, second])
        };
        self.pack(emitter, &Vec::from_iter(pairs.map(combine)))
    }
}

/// Fills the hooks and sets the constants of `cooperative_group.glsl`.
pub(super) fn fill(emitter: &Emitter, hardware: &Hardware, monoid: &dyn Monoid) {
    let width = hardware.smallest_subgroup;
    emitter.specialize("SHUFFLE_WIDTH", width);
    emitter.specialize("WORDS", monoid.words());
    emitter.hook("hook_shuffle", |word, [invocation]| match width {
        1 => word.to_vec(),
        _ => vec![emitter.shuffle(word[0], invocation.id())],
    });
    emitter.hook("hook_combine", |words, []| {
        let (first, second) = words.split_at(words.len() / 2);
        monoid.combine(emitter, first, second)
    });
}

#[cfg(test)]
mod tests {
    use tachylite_ir::{Layout, Shape};

    use super::*;
    use crate::kernel::fragment_probe::{REPORT, run_probe};
    use crate::link::{Point, template};
    use crate::{VulkanOptions, VulkanTarget};

    const THREADS: usize = 128;
    const COLLECTIVES: usize = 11;

    /// What `cooperative_group_test.comp` should report for a thread.
    fn expected(thread: usize, group_size: usize) -> [usize; COLLECTIVES] {
        let value = |thread: usize| thread * thread + 1;
        let (rank, first) = (thread % group_size, thread / group_size * group_size);
        let members = first..first + group_size;
        let (voters, spacing) = (group_size.min(32), THREADS / group_size);
        let votes = (0..voters)
            .map(|bit| usize::from((thread / voters * voters + bit).is_multiple_of(3)) << bit);
        [
            rank,
            value(first + (5 * thread + 3) % group_size),
            value(if rank >= 3 { thread - 3 } else { thread }),
            value(if rank + 1 < group_size {
                thread + 1
            } else {
                thread
            }),
            value(first + group_size - 1 - rank),
            votes.sum(),
            members.contains(&37).into(),
            (!members.contains(&70)).into(),
            members.map(value).sum(),
            (thread % spacing..THREADS)
                .step_by(spacing)
                .map(value)
                .sum(),
            (first..=thread).map(value).sum(),
        ]
    }

    #[test]
    fn every_collective_is_right_for_any_group_and_subgroup() {
        let options = VulkanOptions {
            cache_directory: None,
            ..VulkanOptions::default()
        };
        if !crate::testing::has_device() {
            return;
        }
        let target = VulkanTarget::new(0, &options).unwrap();
        let gpu = target.gpu();
        let widest = gpu.hardware.smallest_subgroup;
        for smallest_subgroup in [1, widest.min(4), widest] {
            let hardware = Hardware {
                smallest_subgroup,
                ..gpu.hardware.clone()
            };
            for group_size in (0..=THREADS.ilog2()).map(|exponent| 1_usize << exponent) {
                let emitter =
                    Emitter::new(template!("cooperative_group_test"), &[], REPORT, &hardware);
                fill(&emitter, &hardware, &Arithmetic::WORD_SUM);
                emitter.specialize("GROUP_SIZE", group_size);
                emitter.hook("hook_report", |word, [collective, thread]| {
                    let layout = Layout::contiguous(&Shape::new([THREADS, COLLECTIVES]));
                    emitter.store(
                        0,
                        &layout,
                        DType::U32,
                        &Point::new([thread, collective], 1),
                        word,
                    );
                    Vec::new()
                });
                let words: Vec<u32> =
                    run_probe(gpu, emitter, THREADS, THREADS * COLLECTIVES).unwrap();
                for (thread, words) in words.chunks(COLLECTIVES).enumerate() {
                    assert_eq!(
                        words,
                        expected(thread, group_size).map(|word| word as u32),
                        "thread {thread} in groups of {group_size}, with shuffles across {smallest_subgroup}"
                    );
                }
            }
        }
    }
}
