//! A convolution's prologue: its input is evaluated a band of pixels at a time, as it is read.
//!
//! Microkernels read each pixel many times, and by address, so an input that is an expression, or
//! that has another type or layout, must lie in memory. But it need not lie there whole. A few
//! consecutive chunks evaluate the *band* of pixels that they read into their thread's scratch
//! memory, and use it while it is in the cache. The pixels at the edge of a band are evaluated by
//! both neighbours.

use std::ops::Range;
use std::sync::Arc;

use tachylite_ir::{Result, element_count, error};

use crate::base::matrix::{Block, MatrixPtr};
use crate::base::memory::Address;
use crate::base::partition::Split;
use crate::base::view::{Grouping, Place};
use crate::kernels::binder::Binder;
use crate::kernels::elementwise::{ELEMENT_COST, NARROW};
use crate::kernels::expr::{BoundExpr, Interpreter};
use crate::kernels::gemm::PendingInput;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Slot, Worker};

/// The most words in a band: 512 KiB, which stays in or near L2.
const MAX_WORDS: usize = 128 << 10;

/// Bands that would evaluate more than this many times the input are slower than writing it whole.
const MAX_OVERLAP: f64 = 1.5;

/// Planning visits every chunk, and must end even for a result that no memory could hold.
const MAX_CHUNKS: usize = 1 << 18;

/// Consecutive chunks of the convolution, and the pixels and words that they read.
struct Band {
    chunks: Range<usize>,
    block: Block,
}

struct Banded {
    convolution: Arc<dyn Launch>,
    bands: Vec<Band>,
    interpreter: Interpreter,
    /// The temporary that the interpreter writes and the convolution reads. It has no memory.
    place: Place,
    channels: usize,
    per_word: usize,
    memory: Slot<f32>,
}

/// Gives the convolution that was bound last its input: in bands, or else whole and beforehand.
pub fn supply(binder: &mut Binder<'_>, input: PendingInput<'_>) -> Result<()> {
    let convolution = (binder.launches.list.pop())
        .ok_or_else(|| error!(Internal, "there is no convolution to supply"))?;
    let Some(bands) = plan(&*convolution, &input, binder.threads) else {
        input.write(binder)?;
        binder.launches.list.push(convolution);
        return Ok(());
    };
    let (place, rank) = (input.destination.place, input.shape.len());
    let channels = input.shape[rank - 1];
    let pixels = bands.iter().map(|band| band.block.rows.len()).max();
    let mut bound = BoundExpr::new(binder, &input.expr)?;
    bound.stores.push((input.expr.last(), input.destination));
    binder.account([element_count(&input.shape), ELEMENT_COST]);
    binder.release(place);
    // The convolution's scratch memory is in use at the same time.
    binder.taken = binder.launches.scratch;
    let launch = Banded {
        convolution,
        bands,
        interpreter: Interpreter::new(binder, &bound, &Grouping::by_last_axis(rank)),
        place,
        channels,
        per_word: input.per_word,
        memory: binder.scratch(pixels.unwrap_or(0) * channels.div_ceil(input.per_word)),
    };
    binder.push(launch);
    Ok(())
}

/// Gathers each thread's share of the chunks into bands, unless these would not repay it.
fn plan(convolution: &dyn Launch, input: &PendingInput<'_>, threads: usize) -> Option<Vec<Band>> {
    let (&channels, pixels) = input.shape.split_last()?;
    if channels < NARROW || convolution.chunks() > MAX_CHUNKS {
        return None;
    }
    let words = channels.div_ceil(input.per_word);
    let fits = |block: &Block| block.rows.len() <= MAX_WORDS / words;
    let shares = Split::into_parts(convolution.chunks(), 1, threads);
    let mut bands = Vec::<Band>::new();
    for share in (0..shares.parts()).map(|index| shares.part(index)) {
        for chunk in share.clone() {
            let block = convolution.reads(chunk).filter(fits)?;
            match bands.last_mut().filter(|_| chunk > share.start) {
                Some(band) if fits(&band.block.hull(&block)) => {
                    band.block = band.block.hull(&block);
                    band.chunks.end += 1;
                }
                _ => bands.push(Band {
                    chunks: chunk..chunk + 1,
                    block,
                }),
            }
        }
    }
    let evaluated: usize = bands.iter().map(|band| band.block.extent().len()).sum();
    (evaluated as f64 <= MAX_OVERLAP * (element_count(pixels) * words) as f64).then_some(bands)
}

impl Launch for Banded {
    fn chunks(&self) -> usize {
        self.bands.len()
    }

    fn remark(&self) -> Option<&'static str> {
        Some("input in bands")
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let Band { chunks, block } = &self.bands[chunk];
        // Where the whole input would start, for the band's pixels to lie in scratch memory.
        let above = block.rows.start * self.channels.div_ceil(self.per_word);
        let start = worker.scratch(self.memory).wrapping_sub(above);
        let worker = &Worker {
            redirects: [Some((self.place, Address(start.cast()))), None],
            ..*worker
        };
        let channel = |word: usize| self.channels.min(word * self.per_word);
        let channels = channel(block.columns.start)..channel(block.columns.end);
        let nothing = MatrixPtr::dense(std::ptr::null_mut(), 0);
        // SAFETY: the memory holds the longest band, and no other thread uses it. These chunks are
        // this thread's, and read nothing of the input outside the band.
        unsafe {
            (self.interpreter).run(worker, &Block::new(block.rows.clone(), channels), nothing);
            for chunk in chunks.clone() {
                self.convolution.run(worker, chunk);
            }
        }
    }
}
