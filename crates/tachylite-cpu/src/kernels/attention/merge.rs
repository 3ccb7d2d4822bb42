//! The second half of split-KV: weighing the segments of the keys against each other, when each has
//! had a softmax of its own.

use std::slice;

use tachylite_ir::{DType, Result};

use super::bias::Bias;
use crate::base::matrix::{Block, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Grouping, Place};
use crate::kernels::binder::Binder;
use crate::kernels::elementwise::ELEMENT_COST;
use crate::kernels::expr::Epilogue;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Slot, Worker};

/// The most queries in a chunk, whose results stay in L1 until the epilogue has run.
const MAX_QUERIES: usize = 64;

/// For each query, for each segment: its weighted values, its greatest score and the sum of its
/// weights, which are relative to that score.
#[derive(Clone, Copy)]
pub struct Partials {
    place: Place,
    queries: usize,
    pub segments: usize,
    pub features: usize,
}

impl Partials {
    /// Room for those of every row of the kernel's result.
    pub fn new(binder: &mut Binder<'_>, segments: usize) -> Self {
        let (rows, features) = binder.shape.split_at(binder.shape.len() - 1);
        let (queries, features) = (rows.iter().product(), features[0]);
        Self {
            place: (binder.temporary(DType::F32, &[queries, segments, features + 2])).place,
            queries,
            segments,
            features,
        }
    }

    pub fn width(self) -> usize {
        self.features + 2
    }

    /// One segment's, from a query on.
    pub fn matrix(self, worker: &Worker<'_>, query: usize, segment: usize) -> MatrixPtr {
        let rows = MatrixPtr::dense(worker.element(self.place, 0), self.segments * self.width());
        rows.from(query, segment * self.width())
    }

    /// Adds the launch that makes the result of them. A query gives zeros if the sum of its weights
    /// `is_void`. `sinks` is the position of that operand.
    pub fn merge(
        self,
        binder: &mut Binder<'_>,
        is_void: fn(f32) -> bool,
        sinks: Option<usize>,
    ) -> Result<()> {
        let cost = [self.queries, self.segments, self.features, ELEMENT_COST / 2];
        let queries =
            Split::at_most(self.queries, 1, MAX_QUERIES).at_least(binder.chunks_for(cost));
        let launch = Merge {
            partials: self,
            is_void,
            sinks: Bias::new(binder, sinks, queries.longest())?,
            queries,
            epilogue: Epilogue::new(binder, &Grouping::by_last_axis(binder.shape.len()))?,
            buffer: binder.values(DType::F32, queries.longest() * self.features),
        };
        binder.push(launch);
        Ok(())
    }
}

struct Merge {
    partials: Partials,
    is_void: fn(f32) -> bool,
    sinks: Option<Bias>,
    queries: Split,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

impl Merge {
    fn merge(&self, partials: &[f32], sink: f32, result: &mut [f32]) {
        let (features, segments) = (result.len(), partials.chunks(self.partials.width()));
        let peaks = segments.clone().map(|partial| partial[features]);
        let peak = peaks.fold(sink.max(f32::MIN), f32::max);
        let mut total = (sink - peak).exp();
        result.fill(0.0);
        for partial in segments {
            let factor = (partial[features] - peak).exp();
            total += factor * partial[features + 1];
            for (sum, value) in result.iter_mut().zip(partial) {
                *sum += factor * value;
            }
        }
        match (self.is_void)(total) {
            true => result.fill(0.0),
            false => result.iter_mut().for_each(|sum| *sum /= total),
        }
    }
}

impl Launch for Merge {
    fn chunks(&self) -> usize {
        self.queries.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let Partials {
            segments, features, ..
        } = self.partials;
        let block = Block::new(self.queries.part(chunk), 0..features);
        let output = self.epilogue.output(worker, &block, self.buffer);
        // SAFETY: the queries are this chunk's, and the launch before wrote all their partials.
        unsafe {
            let column = Block::new(block.rows.clone(), 0..1);
            let sinks = (self.sinks.as_ref()).map(|sinks| sinks.evaluate(worker, &column));
            for (row, query) in block.rows.clone().enumerate() {
                let partials = self.partials.matrix(worker, query, 0).start;
                self.merge(
                    slice::from_raw_parts(partials, segments * self.partials.width()),
                    sinks.map_or(f32::NEG_INFINITY, |sinks| *sinks.at(row, 0)),
                    slice::from_raw_parts_mut(output.cast().at(row, 0), features),
                );
            }
            self.epilogue.complete(worker, &block, output);
        }
    }
}
