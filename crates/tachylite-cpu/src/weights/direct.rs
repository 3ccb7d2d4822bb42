//! The filters of a Winograd convolution, packed for a direct one when a run first needs that.
//!
//! Undoing the transform would not do, since whether an infinity gives NaN depends on which weights
//! are exactly 0.

use parking_lot::Mutex;
use tachylite_ir::Result;

use super::format::Request;
use super::matrix::WeightMatrix;
use super::panels::Panels;
use crate::base::memory::{Memory, Side};
use crate::base::partition::pieces;
use crate::microkernels::Microkernels;

pub struct DirectFilters {
    request: Request,
    packed: Mutex<Option<Memory>>,
}

impl DirectFilters {
    pub(super) fn new(request: &Request) -> Self {
        Self {
            request: request.clone(),
            packed: Mutex::new(None),
        }
    }

    /// The first of the [`Panels`], whose depth is the taps and then the channels.
    pub fn start(
        &self,
        microkernels: &dyn Microkernels,
        guard_pages: Option<Side>,
    ) -> Result<*mut u8> {
        let mut packed = self.packed.lock();
        let memory = match packed.take() {
            Some(memory) => memory,
            None => self.pack(microkernels, guard_pages)?,
        };
        Ok(packed.insert(memory).start())
    }

    /// The other threads are taken by the run, so this uses none.
    fn pack(&self, microkernels: &dyn Microkernels, guard_pages: Option<Side>) -> Result<Memory> {
        let Request {
            constant, shape, ..
        } = &self.request;
        let source = WeightMatrix::filters(constant, shape, microkernels)?;
        let gemm = microkernels
            .gemms()
            .get(self.request.format.gemm(microkernels));
        let panels = Panels::row_major(gemm.spec(), source.depth(), source.columns());
        let len = panels.packed(gemm.spec()).offset(1, 0);
        let memory = match guard_pages {
            Some(side) => Memory::guarded(len * size_of::<f32>(), side)?,
            None => Memory::zeroed(len * size_of::<f32>())?,
        };
        // SAFETY: the memory is aligned, has that many zeros, and is not yet shared.
        let packed = unsafe { std::slice::from_raw_parts_mut(memory.start().cast(), len) };
        panels.pack(gemm, packed, |rows| {
            let columns = pieces(0..source.columns(), panels.width);
            for (columns, panel) in columns.zip(rows.chunks_mut(panels.width * panels.depth)) {
                source.read(0..panels.depth, columns, panel);
            }
        });
        constant.release_pages();
        Ok(memory)
    }
}
