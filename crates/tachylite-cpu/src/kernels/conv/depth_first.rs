//! Depth-first execution with line buffers: consecutive layers take a picture a few lines at a
//! time.
//!
//! The early layers of an image network have few weights and large results, and spend much of their
//! time moving those through the outer caches. In a chain, each thread takes a strip of the picture
//! through all the layers. What lies between two of them is only a buffer of the latest lines, in
//! that thread's scratch memory. The lines at the edge of a strip are computed by both neighbours.

use std::ops::Range;
use std::sync::Arc;

use tachylite_ir::{Op, Result, Sizes};
use tachylite_target::{Buffer, Kernel};

use crate::base::matrix::Block;
use crate::base::memory::{ALIGNMENT, Address};
use crate::base::partition::{Split, pieces};
use crate::base::view::Place;
use crate::base::window::WindowAxis;
use crate::kernels::binder::Launches;
use crate::kernels::launch::{Launch, Layer};
use crate::kernels::worker::{Slot, Worker};

const MAX_LAYERS: usize = 8;

/// A result of fewer bytes than this stays in L2 anyway.
const MIN_RESULT: usize = 512 << 10;

/// The most bytes of line buffers, and the most weights. Together they about fill a small L2.
const MAX_BUFFER_BYTES: usize = 400 << 10;
const MAX_WEIGHTS: usize = 48 << 10;

/// The most lines that the last layer computes at a time.
const MAX_LINES: usize = 8;

/// No layer may compute more than this many times its share of lines.
const MAX_OVERLAP: f64 = 1.2;

#[derive(Clone)]
struct Link {
    launch: Arc<dyn Launch>,
    /// How the lines of its result read those of its input.
    vertical: WindowAxis,
    images: usize,
    weights: usize,
    line_bytes: usize,
    /// Its position among the launches.
    position: usize,
}

impl Link {
    fn new(
        kernel: &Kernel,
        launches: &Launches,
        position: usize,
        sizes: &Sizes,
    ) -> Result<Option<Self>> {
        let (fused, launch) = (&kernel.fused, &launches.list[position]);
        let window = launch.layer().map(Layer::window);
        let (Some(&[batch, vertical]), &[images, _, width, channels]) = (
            window.map(|window| &window.outer[..]),
            &fused.shape.evaluate(sizes)?[..],
        ) else {
            return Ok(None);
        };
        let filters = fused
            .operands
            .get(1)
            .map(|filters| filters.shape.evaluate(sizes))
            .transpose()?;
        let link = Self {
            launch: launch.clone(),
            vertical,
            images,
            weights: filters.map_or(0, |shape| shape.iter().product()),
            line_bytes: fused.stores[0].ty.dtype.bytes_for(width * channels),
            position,
        };
        Ok((batch.taps == 1 && batch.stride == 1 && batch.inputs == images).then_some(link))
    }

    fn result_bytes(&self) -> usize {
        self.images * self.vertical.outputs * self.line_bytes
    }
}

/// Where a layer's result is meant to be, and where its latest lines are.
struct LineBuffer {
    temporary: usize,
    lines: Slot<u8>,
}

struct Chain {
    links: Vec<Link>,
    /// One between each two links.
    buffers: Vec<LineBuffer>,
    /// The lines of an image of the last layer, and how many of them are computed at a time.
    strips: Split,
    step: usize,
}

/// What is left in the place of a launch that a chain before it runs.
struct Chained;

impl Launch for Chained {
    fn chunks(&self) -> usize {
        0
    }

    fn remark(&self) -> Option<&'static str> {
        Some("timed with the layer before")
    }

    unsafe fn run(&self, _: &Worker<'_>, _: usize) {}
}

/// Joins whichever kernels gain by it. `ends` has the number of launches up to the end of each.
pub fn form_chains(
    kernels: &[Kernel],
    ends: &[usize],
    launches: &mut Launches,
    sizes: &Sizes,
    threads: usize,
) -> Result<()> {
    let (shared_scratch, mut first) = (launches.scratch, 0);
    while first < kernels.len() {
        let (links, temporaries) = candidates(&kernels[first..], &ends[first..], launches, sizes)?;
        // A chain leaves one result in memory, so it ends where that is smallest.
        let plans = (1..=links.len())
            .rev()
            .filter_map(|len| Some((len, plan(&links[..len], threads)?)));
        let best = plans.min_by_key(|&(len, _)| links[len - 1].result_bytes());
        let Some((len @ 2.., (strips, step))) = best else {
            first += 1;
            continue;
        };
        let (links, mut offset) = (&links[..len], shared_scratch);
        let mut buffers = Vec::new();
        for (bytes, &temporary) in buffer_bytes(links, step).zip(&temporaries) {
            let lines = Slot::new(offset, bytes);
            buffers.push(LineBuffer { temporary, lines });
            offset = lines.end();
            launches.lifetimes[temporary].bytes = 0;
        }
        launches.scratch = launches.scratch.max(offset);
        for output in &kernels[first + len - 1].outputs {
            if let &Buffer::Temporary(index) = output {
                let born = &mut launches.lifetimes[index].first_step;
                *born = kernels[first].step.min(*born);
            }
        }
        for link in &links[1..] {
            launches.list[link.position] = Arc::new(Chained);
        }
        launches.list[links[0].position] = Arc::new(Chain {
            links: links.to_vec(),
            buffers,
            strips,
            step,
        });
        first += len;
    }
    Ok(())
}

/// The layers from the first kernel on that could be chained, and the temporaries between them.
fn candidates(
    kernels: &[Kernel],
    ends: &[usize],
    launches: &Launches,
    sizes: &Sizes,
) -> Result<(Vec<Link>, Vec<usize>)> {
    let (mut links, mut temporaries) = (Vec::<Link>::new(), Vec::new());
    for (index, kernel) in kernels.iter().enumerate().take(MAX_LAYERS) {
        let is_layer = matches!(
            kernel.fused.anchor,
            Some(Op::Conv(_) | Op::WindowReduce { .. })
        );
        if !is_layer || kernel.fused.shape.evaluate(sizes)?.contains(&0) {
            break;
        }
        if let Some(before) = links.last() {
            // Strips overlap, so nothing that an earlier layer reads may be overwritten.
            let is_read = |output| {
                kernels[..index]
                    .iter()
                    .any(|each| each.inputs.contains(output))
            };
            let can_follow = before.result_bytes() >= MIN_RESULT
                && ends[index] == ends[index - 1] + 1
                && !kernel.outputs.iter().any(is_read);
            match handed_on(&kernels[index - 1], kernel, launches).filter(|_| can_follow) {
                Some(temporary) => temporaries.push(temporary),
                None => break,
            }
        }
        match Link::new(kernel, launches, ends[index] - 1, sizes)? {
            Some(link) => links.push(link),
            None => break,
        }
    }
    Ok((links, temporaries))
}

/// The temporary that holds a kernel's only result, if that is the next one's input and no more.
fn handed_on(producer: &Kernel, consumer: &Kernel, launches: &Launches) -> Option<usize> {
    let [ref buffer @ Buffer::Temporary(index)] = producer.outputs[..] else {
        return None;
    };
    let (life, operand) = (launches.lifetimes[index], &consumer.fused.operands[0]);
    let (input, layout) = operand.expr.as_load()?;
    let loads = consumer.fused.exprs().flat_map(|expr| expr.loads());
    let is_handed_on = (life.first_step, life.last_step) == (producer.step, consumer.step)
        && consumer.inputs[input] == *buffer
        && !consumer.outputs.contains(buffer)
        && loads
            .filter(|load| consumer.inputs[load.0] == *buffer)
            .count()
            == 1
        && operand.shape == producer.fused.shape
        && layout.is_contiguous()
        && producer.fused.stores[0].layout.is_contiguous();
    is_handed_on.then_some(index)
}

/// The lines of one layer's result that some lines of the last layer depend on.
fn lines_needed(links: &[Link], index: usize, lines: usize) -> usize {
    let later = links[index + 1..].iter().rev();
    later.fold(lines, |lines, link| link.vertical.span(lines))
}

fn buffer_bytes(links: &[Link], step: usize) -> impl Iterator<Item = usize> {
    (0..links.len() - 1)
        .map(move |index| lines_needed(links, index, step) * links[index].line_bytes)
}

/// The strips and the step of a chain of these layers, if it is within the limits.
fn plan(links: &[Link], threads: usize) -> Option<(Split, usize)> {
    let last = links.last()?;
    let is_even = |strips: &usize| {
        (strips * last.images).is_multiple_of(threads) || last.images >= 4 * threads
    };
    let strips = Split::into_parts(last.vertical.outputs, 1, (1..).find(is_even)?);
    let overlaps_little = (0..links.len()).all(|index| {
        let computed = lines_needed(links, index, strips.longest()) * strips.parts();
        computed as f64 <= MAX_OVERLAP * links[index].vertical.outputs as f64
    });
    let is_worthwhile = overlaps_little
        && is_even(&strips.parts())
        && links.iter().map(|link| link.weights).sum::<usize>() <= MAX_WEIGHTS;
    let fits = |&step: &usize| {
        let aligned = buffer_bytes(links, step).map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        aligned.sum::<usize>() <= MAX_BUFFER_BYTES
    };
    let step = (1..=MAX_LINES).rev().find(fits)?;
    is_worthwhile.then_some((strips, step))
}

impl Chain {
    /// Computes some lines of one layer, and first those of earlier layers that they read.
    /// `buffered` has the lines that are in each buffer, which only ever move down.
    ///
    /// # Safety
    /// The lines must be within this layer's buffer, or this chunk's if it is the last.
    unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        image: usize,
        index: usize,
        lines: Range<usize>,
        buffered: &mut [Range<usize>],
    ) {
        let (link, before) = (&self.links[index], index.checked_sub(1));
        let Some(layer) = link.launch.layer().filter(|_| !lines.is_empty()) else {
            return;
        };
        let start = |index: usize| worker.scratch(self.buffers[index].lines);
        if let Some(before) = before {
            let (needed, line) = (
                link.vertical.reads(lines.clone()),
                self.links[before].line_bytes,
            );
            let old = std::mem::replace(&mut buffered[before], needed.clone());
            let kept = needed.start..old.end.clamp(needed.start, needed.end);
            // SAFETY: the lines that are kept lie in the buffer, which has room for all those
            // needed.
            unsafe {
                let first = start(before).wrapping_add((needed.start - old.start) * line);
                first.copy_to(start(before), kept.len() * line);
                self.compute(worker, image, before, kept.end..needed.end, buffered);
            }
        }
        // Where a whole result would start, for its lines to lie where the buffer has them.
        let redirect = |index: usize| {
            let (buffer, link) = (self.buffers.get(index)?, &self.links[index]);
            let above = (image * link.vertical.outputs + buffered[index].start) * link.line_bytes;
            Some((
                Place::Arena(buffer.temporary),
                Address(start(index).wrapping_sub(above)),
            ))
        };
        let worker = Worker {
            redirects: [before.and_then(redirect), redirect(index)],
            ..*worker
        };
        let (grid, width) = (layer.grid(), layer.window().inner.outputs);
        let row = |line: usize| (image * link.vertical.outputs + line) * width;
        for rows in pieces(row(lines.start)..row(lines.end), grid.largest().rows) {
            for part in 0..grid.columns.parts() {
                // SAFETY: the block reads and writes only lines that the buffers hold.
                unsafe {
                    layer.run_block(&worker, Block::new(rows.clone(), grid.columns.part(part)))
                };
            }
        }
    }
}

impl Launch for Chain {
    fn chunks(&self) -> usize {
        self.links[0].images * self.strips.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (image, strip) = (chunk / self.strips.parts(), chunk % self.strips.parts());
        let mut buffered = [const { 0..0 }; MAX_LAYERS];
        for lines in pieces(self.strips.part(strip), self.step) {
            // SAFETY: the lines are this chunk's.
            unsafe { self.compute(worker, image, self.buffers.len(), lines, &mut buffered) };
        }
    }
}
