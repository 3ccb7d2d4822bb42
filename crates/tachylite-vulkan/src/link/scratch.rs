//! How threads pass words to each other: through the scratch memory that the passes of a kernel
//! share, and by subgroup shuffles.

use rspirv::spirv::{Capability, Op, Scope};
use tachylite_ir::Dim;

use super::{Argument, Emitter, Id, Index, Linked};

const WORD_BYTES: usize = 4;

/// Gives the passes of a kernel so many words of scratch memory.
pub(crate) fn share_scratch(mut passes: Vec<Linked>, words: &Dim) -> Vec<Linked> {
    for pass in &mut passes {
        pass.config.scratch_bytes = words * WORD_BYTES;
    }
    passes
}

impl Linked {
    /// Gives the kernel the memory of `split_k.glsl`, if it has more workgroups than tiles.
    #[must_use]
    pub fn with_split_k_scratch(mut self, tiles: Dim, partial_words: usize) -> Self {
        if self.config.workgroups != tiles {
            self.config.scratch_bytes = &self.config.workgroups * (partial_words * WORD_BYTES);
            self.config.arrivals = tiles;
        }
        self
    }
}

impl<'e> Emitter<'e> {
    /// Consecutive words of scratch memory.
    pub fn load_scratch(&'e self, first: Index<'e>, count: usize) -> Vec<Id> {
        let address = self.argument(Argument::Scratch);
        let load = |word| self.load_unit(address, (first + word).position(), WORD_BYTES);
        (0..count).flat_map(load).collect()
    }

    /// Writes consecutive words of scratch memory, if there is no guard or it holds.
    pub fn store_scratch(&'e self, first: Index<'e>, words: &[Id], guard: Option<Id>) {
        let address = self.argument(Argument::Scratch);
        let positions = Vec::from_iter((0..words.len()).map(|word| (first + word).position()));
        self.when(guard, self.word_type(), || {
            for (position, &word) in positions.into_iter().zip(words) {
                self.store_unit(address, position, WORD_BYTES, vec![word]);
            }
            Vec::new()
        });
    }

    /// Atomically raises a word of scratch memory to at least `word`, if the guard holds.
    pub fn atomic_max_scratch(&'e self, position: Index<'e>, word: Id, guard: Id) {
        let address = self.argument(Argument::Scratch);
        let (scope, relaxed) = (self.word(Scope::Device as u32), self.word(0));
        self.when(Some(guard), self.word_type(), || {
            let pointer = self.unit_pointer(address, position.position(), WORD_BYTES, true);
            self.op(
                Op::AtomicUMax,
                self.word_type(),
                &[pointer, scope, relaxed, word],
            );
            Vec::new()
        });
    }

    /// The word that an invocation of the subgroup holds.
    pub fn shuffle(&self, word: Id, invocation: Id) -> Id {
        self.require(Capability::GroupNonUniformShuffle);
        let scope = self.word(Scope::Subgroup as u32);
        self.op(
            Op::GroupNonUniformShuffle,
            self.word_type(),
            &[scope, word, invocation],
        )
    }
}
