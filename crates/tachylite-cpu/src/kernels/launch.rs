//! Launches: the parallel loops that a kernel is bound to. The threads share out a launch's chunks,
//! and finish them all before the next launch starts.

use std::ops::Range;

use super::worker::Worker;
use crate::base::matrix::{Block, Extent};
use crate::base::partition::Split;
use crate::base::view::Place;
use crate::base::window::Window;

/// Work whose chunks are independent of each other.
///
/// What a chunk computes never depends on which thread runs it, or when, and no sum is shared
/// between chunks. That is why every run gives the same bits.
pub trait Launch: Send + Sync {
    fn chunks(&self) -> usize;

    /// The launch as a part of a chain, if it can be one.
    fn layer(&self) -> Option<&dyn Layer> {
        None
    }

    /// For a convolution, a block of its input's pixels by words that has all that a chunk reads.
    fn reads(&self, _chunk: usize) -> Option<Block> {
        None
    }

    /// For a launch that runs as fast as its weights come from memory, those that some chunks read:
    /// a buffer, and its words. A thread that is waiting fetches them ahead.
    fn streams(&self, _chunks: Range<usize>) -> Option<(Place, Range<usize>)> {
        None
    }

    /// What a profile adds to the kernel's name.
    fn remark(&self) -> Option<&'static str> {
        None
    }

    /// Computes one chunk.
    ///
    /// # Safety
    /// The worker's buffers must have the sizes that the launch was bound to, and its scratch
    /// memory the size that the launch asked for. No other thread may run this chunk or another
    /// launch.
    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize);
}

/// A launch that can compute any block of a picture's pixels by its channels.
pub trait Layer {
    /// Its rows are those of the blocks.
    fn window(&self) -> &Window;

    /// Its columns are those of the blocks, and no block may have more rows than its largest.
    fn grid(&self) -> Grid;

    /// # Safety
    /// As for [`Launch::run`], with a block in place of a chunk.
    unsafe fn run_block(&self, worker: &Worker<'_>, block: Block);
}

/// A matrix cut into blocks, numbered row by row.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub rows: Split,
    pub columns: Split,
}

impl Grid {
    /// Cuts rows, and then columns if it must, to reach about `chunks` blocks. `grain` is the
    /// least that is worth a block, and `most` what scratch memory can hold.
    pub fn new(extent: Extent, chunks: usize, grain: Extent, most: Extent) -> Self {
        let columns = Split::at_most(extent.columns, grain.columns, most.columns);
        let rows = Split::at_most(extent.rows, grain.rows, most.rows)
            .at_least(chunks.div_ceil(columns.parts()));
        Self {
            rows,
            columns: columns.at_least(chunks.div_ceil(rows.parts())),
        }
    }

    pub fn len(&self) -> usize {
        self.rows.parts() * self.columns.parts()
    }

    /// The size of the largest block.
    pub fn largest(&self) -> Extent {
        Extent::new(self.rows.longest(), self.columns.longest())
    }

    pub fn block(&self, index: usize) -> Block {
        let across = self.columns.parts();
        Block::new(
            self.rows.part(index / across),
            self.columns.part(index % across),
        )
    }
}
