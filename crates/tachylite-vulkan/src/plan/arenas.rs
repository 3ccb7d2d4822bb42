//! A binding's memory plan, over as many arenas as the device's limit on one allocation calls for.

use tachylite_ir::{Result, ensure};
use tachylite_target::{Lifetime, MemoryPlan};

use crate::driver::Buffer;

pub(super) const ALIGNMENT: usize = Buffer::ALIGNMENT as usize;

#[derive(Default)]
pub(super) struct ArenaPlan {
    /// The size of each arena.
    pub bytes: Vec<usize>,
    /// One for each buffer, in their order.
    pub placements: Vec<Placement>,
}

#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub arena: usize,
    pub offset: usize,
    bytes: usize,
}

impl ArenaPlan {
    /// An arena exceeds `limit` only if its one buffer does.
    pub fn new(buffers: &[Lifetime], limit: usize) -> Result<Self> {
        let mut plan = Self::default();
        plan.add(buffers, limit)?;
        Ok(plan)
    }

    /// Adds one arena or, if that would exceed the limit, one for each half of the buffers, and so on.
    fn add(&mut self, buffers: &[Lifetime], limit: usize) -> Result<()> {
        let plan = MemoryPlan::new(buffers, ALIGNMENT)?;
        if plan.bytes > limit && buffers.len() > 1 {
            let (first, second) = buffers.split_at(buffers.len() / 2);
            self.add(first, limit)?;
            return self.add(second, limit);
        }
        let arena = self.bytes.len();
        let placements = buffers.iter().zip(plan.offsets);
        self.placements
            .extend(placements.map(|(buffer, offset)| Placement {
                arena,
                offset,
                bytes: buffer.bytes,
            }));
        self.bytes.push(plan.bytes);
        Ok(())
    }

    /// Fails unless a buffer fits its arena, with the padding that a load of its last vector may read.
    pub fn check(&self, buffer: usize) -> Result<()> {
        let Placement {
            arena,
            offset,
            bytes,
        } = self.placements[buffer];
        let end = offset.saturating_add(bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
        let capacity = self.bytes[arena];
        ensure!(
            end <= capacity,
            Internal,
            "a buffer takes bytes {offset} to {end} of an arena of {capacity}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arenas_are_split_only_to_meet_the_allocation_limit() {
        let buffer = Lifetime {
            bytes: 1024,
            first_step: 0,
            last_step: 0,
        };
        let arenas = |limit| ArenaPlan::new(&[buffer; 4], limit).unwrap().bytes;
        assert_eq!(arenas(4096), [4096]);
        assert_eq!(arenas(3000), [2048, 2048]);
    }
}
