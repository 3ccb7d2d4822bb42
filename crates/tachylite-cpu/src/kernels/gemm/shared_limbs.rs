//! The limbs of a 4-bit GEMV's input, written once by a launch of their own. Chunks can then be as
//! small as one panel, which evens out the threads, and not each pay for them.

use std::slice;

use tachylite_ir::DType;

use crate::base::matrix::Extent;
use crate::base::partition::Split;
use crate::base::view::Place;
use crate::base::window::Windowed;
use crate::kernels::binder::Binder;
use crate::kernels::elementwise::ELEMENT_COST;
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::launch::Launch;
use crate::kernels::worker::Worker;
use crate::microkernels::{Compressed, Limbs, limbs_len};

#[derive(Clone, Copy)]
pub struct SharedLimbs {
    form: Compressed,
    /// The input's rows by its depth.
    extent: Extent,
    /// The parts of the depth that are written together.
    steps: Split,
    limbs: Place,
    /// For each part, a `bool` that says whether its values could be scaled.
    are_written: Place,
}

struct WriteLimbs {
    shared: SharedLimbs,
    input: Windowed,
    indirection: IndirectionBuffer,
}

impl SharedLimbs {
    /// Adds the launch that writes them, for an input of one tap. Call this before taking scratch
    /// memory.
    pub fn new(binder: &mut Binder<'_>, input: &Windowed, depth: usize, form: Compressed) -> Self {
        let extent = Extent::new(input.window.rows(), depth);
        let chunks = binder.chunks_for([extent.len(), ELEMENT_COST]);
        let steps = Split::into_parts(depth, form.block, chunks);
        let shared = Self {
            form,
            extent,
            steps,
            limbs: (binder.temporary(DType::F32, &[extent.rows, limbs_len(form, depth)])).place,
            are_written: binder.temporary(DType::Bool, &[steps.parts()]).place,
        };
        let launch = WriteLimbs {
            shared,
            input: input.clone(),
            indirection: IndirectionBuffer::new(binder, input, extent, 0.0),
        };
        binder.push(launch);
        shared
    }

    /// The limbs, unless some value could not be scaled.
    ///
    /// # Safety
    /// Their launch must have ended.
    pub unsafe fn get(&self, worker: &Worker<'_>) -> Option<Limbs> {
        let flags = worker.element::<bool>(self.are_written, 0);
        // SAFETY: each chunk of that launch wrote its flag.
        let flags = unsafe { slice::from_raw_parts(flags, self.steps.parts()) };
        (!flags.contains(&false)).then(|| Limbs {
            start: worker.element(self.limbs, 0),
            extent: self.extent,
            form: self.form,
        })
    }
}

impl Launch for WriteLimbs {
    fn chunks(&self) -> usize {
        self.shared.steps.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (shared, steps) = (&self.shared, self.shared.steps.part(chunk));
        let (form, rows) = (shared.form, shared.extent.rows);
        let part = Limbs {
            start: worker.element(shared.limbs, (rows * limbs_len(form, steps.start)) as isize),
            extent: Extent::new(rows, steps.len()),
            form,
        };
        // SAFETY: the steps are this chunk's, and so are their limbs and the flag.
        unsafe {
            let taps = (self.indirection).fill(worker, &self.input, steps.start as isize, 0..rows);
            let write = |row| (worker.microkernels).write_limbs(part, row, *taps.table.at(0, row));
            *worker.element(shared.are_written, chunk as isize) = (0..rows).all(write);
        }
    }
}
