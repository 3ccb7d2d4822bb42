//! Recurrent layers as a persistent kernel: a thread takes its part of the states through all the steps,
//! while the weights stay in its cache.
//!
//! A step is a GEMM for each gate and block of units, and then that block's gates. Directions and rows never
//! meet, so they are the chunks of one launch. Where those are too few for the threads, the units are shared
//! too, and each step is a launch of its own.

mod chunk;
mod quantized;

use std::ops::Range;
use std::sync::Arc;

use tachylite_ir::{Cell, DType, Recurrent, Result, element_count, ensure, fits_in_memory};

use self::chunk::Chunk;
use self::quantized::Quantization;
use super::binder::Binder;
use super::expr::Epilogue;
use super::gemm::Driver;
use super::launch::{Grid, Launch};
use super::worker::{Slot, Worker};
use crate::base::axis::Axis;
use crate::base::matrix::Extent;
use crate::base::partition::{Split, pieces};
use crate::base::view::{Access, Grouping, Place, View};
use crate::microkernels::GemmSpec;
use crate::weights::Panels;

/// The units and the rows of a block. Its products then fit in L1, and so do the weights of a gate of 128
/// units.
const BLOCK_UNITS: usize = 64;
const BLOCK_ROWS: usize = 24;

/// A GEMM of fewer rows takes about as long as one of so many, since it waits for its weights.
const FEWEST_ROWS: usize = 3;

/// The fewest multiply-adds in a thread's share of a step that are worth a barrier.
const MIN_SHARE: usize = 3 << 16;

/// The weights that stay in a core's L2 from step to step.
const CACHED_WEIGHTS: usize = 1 << 17;

enum Weights {
    /// A matrix for each gate of each direction.
    Packed(Place, Panels),
    /// Those matrices side by side.
    Unpacked(View),
}

/// What all the launches of a layer share.
struct Layer {
    attributes: Recurrent,
    limit: Option<f32>,
    steps: usize,
    batch: usize,
    units: usize,
    /// The rows by the units of each direction.
    grid: Grid,
    /// A step reads one and writes the other.
    hidden: [Access; 2],
    /// The cell state, or what the weights of [`Cell::Gru`]'s candidate meet.
    second: Access,
    drives: Vec<Access>,
    weights: Weights,
    bias: Option<Access>,
    peepholes: Option<Access>,
    lengths: Option<Access>,
    quantization: Option<Quantization>,
    driver: Driver,
    epilogue: Epilogue,
    addresses: Slot<*const f32>,
    products: Slot<f32>,
    results: Slot<()>,
}

/// The launch of some rounds. A round is as much as can be done without the other units' results: a step,
/// or half of one of [`Cell::Gru`]. The one after all of those stores the last states.
struct Rounds(Arc<Layer>, Range<usize>);

/// Cuts the rows by the units of a direction for some threads.
fn cut(threads: usize, extent: Extent, gates: usize, spec: &GemmSpec) -> Grid {
    let (batch, units) = (extent.rows, extent.columns);
    let weights = (gates * units).saturating_mul(units);
    let most_columns = weights.saturating_mul(batch.clamp(FEWEST_ROWS, BLOCK_ROWS)) / MIN_SHARE;
    // Each part of the rows reads all the weights, so it needs enough rows to pay for that.
    let fewest_rows = match most_columns {
        0 | 1 => 1,
        _ if weights <= CACHED_WEIGHTS => FEWEST_ROWS,
        _ => BLOCK_ROWS / 2,
    };
    let even = batch.div_ceil(BLOCK_ROWS).next_multiple_of(threads);
    let rows = Split::at_most(batch, 1, BLOCK_ROWS).at_least(even.min(batch / fewest_rows));
    let columns = Split::into_parts(units, spec.nr, most_columns.min(threads / rows.parts()));
    Grid { rows, columns }
}

pub fn bind(binder: &mut Binder<'_>, attributes: &Recurrent) -> Result<()> {
    let positions = attributes.inputs(0..binder.fused.operands.len())?;
    let [directions, batch, units] = [1, 2, 3].map(|axis| binder.shape[axis]);
    let (steps, gates) = (binder.operand_shape(2)?[0], attributes.cell.gates());

    let states = [(); 3].map(|()| binder.temporary(DType::F32, &[directions, batch, units]));
    binder.write_operand(positions.hidden, states[0].clone())?;
    if let Some(memory) = positions.memory {
        binder.write_operand(memory, states[2].clone())?;
    }
    let [even, odd, second] = states;
    let mut rows_of = |position: usize, dtype| {
        let has_rows = |access: &Access| {
            access.axes.iter().all(|axis| axis.stride().is_some())
                && access.axes.last().is_some_and(Axis::is_dense)
        };
        binder.operand_as(position, dtype, has_rows)
    };
    let drives = (positions.drives.iter()).map(|&position| rows_of(position, DType::F32));
    let drives = drives.collect::<Result<_>>()?;
    let mut optional =
        |position: Option<usize>, dtype| position.map(|at| rows_of(at, dtype)).transpose();
    let bias = optional(positions.bias, DType::F32)?;
    let peepholes = optional(positions.peepholes, DType::F32)?;
    let lengths = optional(positions.lengths, DType::I64)?;
    let scales = optional(positions.quantization.map(|[at, _]| at), DType::F32)?;
    let zero_points = optional(positions.quantization.map(|[_, at]| at), DType::F32)?;
    let (config, weights) = match binder.weight {
        Some((place, format)) => {
            let (config, shape) = (format.gemm(binder.microkernels), binder.operand_shape(1)?);
            let panels = format.matrices(&shape, binder.microkernels).1;
            (config, Weights::Packed(place, panels.packed(config.spec)))
        }
        None => {
            let transposed = Grouping {
                rows: vec![1],
                columns: vec![0],
            };
            let view = binder
                .operand_as(1, DType::F32, |_| true)?
                .view(&transposed);
            let config = binder.microkernels.gemms().for_floats(DType::F32);
            (config, Weights::Unpacked(view))
        }
    };

    let (spec, threads) = (config.spec, binder.threads.div_ceil(directions));
    let grid = cut(threads, Extent::new(batch, units), gates, spec);
    let (most, words) = (grid.largest(), units.div_ceil(spec.per_word()));
    binder.account([
        steps,
        directions,
        batch.max(FEWEST_ROWS),
        gates,
        units,
        units,
    ]);
    let layer = Arc::new(Layer {
        attributes: attributes.clone(),
        limit: attributes.clip.map(|limit| limit.to_f64() as f32),
        steps,
        batch,
        units,
        grid,
        hidden: [even, odd],
        second,
        drives,
        weights,
        bias,
        peepholes,
        lengths,
        quantization: (scales.zip(zero_points)).map(|parameters| {
            Quantization::new(binder, config, parameters, Extent::new(most.rows, units))
        }),
        driver: Driver::new(binder, config, most.rows, (1, words)),
        epilogue: Epilogue::new(binder, &Grouping::by_last_axis(4))?,
        addresses: binder.scratch(most.rows),
        products: binder.scratch(most.rows * gates * BLOCK_UNITS.next_multiple_of(spec.nr)),
        results: binder.values(DType::F32, most.len()),
    });
    // The range over which a state is quantised is that of all its rows.
    let is_coupled = grid.columns.parts() > 1 || attributes.is_quantized && grid.len() > 1;
    // A run would find this out only after its launches had filled the memory.
    let drive_bytes = DType::F32.bytes_for(element_count(&binder.operand_shape(2)?));
    ensure!(
        fits_in_memory(drive_bytes),
        OutOfMemory,
        "cannot allocate {drive_bytes} bytes"
    );
    let rounds = steps * layer.rounds_per_step() + 1;
    for rounds in pieces(0..rounds, if is_coupled { 1 } else { rounds }) {
        binder.push(Rounds(layer.clone(), rounds));
    }
    Ok(())
}

impl Layer {
    fn rounds_per_step(&self) -> usize {
        1 + usize::from(self.attributes.cell == Cell::Gru)
    }
}

impl Launch for Rounds {
    fn chunks(&self) -> usize {
        self.0.attributes.directions() * self.0.grid.len()
    }

    fn remark(&self) -> Option<&'static str> {
        (self.1.start == 1).then_some("a launch for each step")
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (layer, per_step) = (&*self.0, self.0.rounds_per_step());
        let chunk = Chunk::new(layer, worker, chunk);
        for round in self.1.clone().take_while(|_| !worker.frame.is_cancelled()) {
            // SAFETY: the earlier rounds that this one depends on are this chunk's, or earlier launches.
            unsafe {
                match round / per_step {
                    step if step < layer.steps => {
                        chunk.round(step, round % per_step + 1 < per_step)
                    }
                    _ => chunk.store_last_states(),
                }
            }
        }
    }
}
