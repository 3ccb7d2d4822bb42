//! Stream compaction: the positions of a vector's true values.

use std::slice;

use tachylite_ir::{DType, Result};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::launch::Launch;
use super::worker::Worker;
use crate::base::view::Access;

/// So many false values in a row are passed over at once.
const RUN: usize = 16;

struct NonZero {
    /// Both are contiguous.
    flags: Access,
    output: Access,
}

pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    let flags = binder.operand_as(0, DType::Bool, |access| access.axes[0].is_dense())?;
    binder.account([binder.shape[0], ELEMENT_COST]);
    let output = binder.store(0)?;
    binder.push(NonZero { flags, output });
    Ok(())
}

impl Launch for NonZero {
    fn chunks(&self) -> usize {
        1
    }

    unsafe fn run(&self, worker: &Worker<'_>, _chunk: usize) {
        let Self { flags, output } = self;
        let len = flags.axes[0].len();
        // SAFETY: both vectors are that long, and no other chunk has them.
        let (flags, positions) = unsafe {
            (
                slice::from_raw_parts(worker.element::<u8>(flags.place, flags.offset), len),
                slice::from_raw_parts_mut(worker.element::<i64>(output.place, output.offset), len),
            )
        };
        let mut found = 0;
        for (first, run) in (0..).step_by(RUN).zip(flags.chunks(RUN)) {
            if run == [0; RUN] {
                continue;
            }
            // Every position is written and only the true ones are kept, which needs no branch.
            for (position, &flag) in (first..).zip(run) {
                positions[found] = position;
                found += usize::from(flag != 0);
            }
        }
        positions[found..].fill(0);
    }
}
