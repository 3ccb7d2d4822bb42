//! Recurrent layers as a persistent kernel: a thread takes its part of the states through all the steps,
//! while the weights stay in its cache.
//!
//! A step is a GEMM for each gate and block of units, and then that block's gates. Directions and rows never
//! meet, so they are the chunks of one launch. Where those are too few for the threads, the units are shared
//! too, and each step is a launch of its own.

mod quantized;

use std::ops::Range;
use std::sync::Arc;

use tachylite_ir::{Cell, DType, Recurrent, Result, Scalar};

use self::quantized::Quantization;
use super::binder::Binder;
use super::expr::Epilogue;
use super::gemm::{ActiveDriver, Driver, PackedRhs, Rhs};
use super::indirection::rows_at;
use super::launch::{Grid, Launch};
use super::worker::{Slot, Worker};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::{Split, pieces};
use crate::base::view::{Access, Grouping, Place, View};
use crate::microkernels::{Gates, GemmSpec, PostOps};
use crate::weights::Panels;

/// The units and the rows of a block. Its products then fit in L1, and so do the weights of a gate of 128
/// units.
const BLOCK_UNITS: usize = 64;
const BLOCK_ROWS: usize = 24;

/// A GEMM of fewer rows takes about as long as one of so many, since it waits for its weights.
const FEWEST_ROWS: usize = 3;

/// The fewest multiply-adds in a thread's share of a step that are worth a barrier.
const MIN_SHARE: usize = 3 << 15;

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
    steps: usize,
    batch: usize,
    units: usize,
    /// The rows by the units of each direction.
    grid: Grid,
    /// A step reads one and writes the other.
    hidden: [View; 2],
    /// The cell state, or what the weights of [`Cell::Gru`]'s candidate meet.
    second: View,
    drives: Vec<View>,
    weights: Weights,
    bias: Option<View>,
    peepholes: Option<View>,
    lengths: Option<View>,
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
    let by_row = Grouping::by_last_axis(3);

    let states = [(); 3].map(|()| binder.temporary(DType::F32, &[directions, batch, units]));
    binder.write_operand(positions.hidden, states[0].clone())?;
    if let Some(memory) = positions.memory {
        binder.write_operand(memory, states[2].clone())?;
    }
    let [even, odd, second] = states.map(|state| state.view(&by_row));
    let mut rows_of = |position: usize, dtype| {
        let has_rows = |access: &Access| access.axes.last().is_some_and(|axis| axis.is_dense());
        let access = binder.operand_as(position, dtype, has_rows)?;
        Ok(access.view(&Grouping::by_last_axis(access.axes.len())))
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

/// A view from one of its rows on. Only that row is valid unless they are evenly spaced.
fn from_row(worker: &Worker<'_>, view: &View, row: usize) -> MatrixPtr {
    MatrixPtr {
        start: worker.element(view.place, view.offset + view.rows.offset(row)),
        stride: view.rows.inner_stride(),
    }
}

/// One thread's part of a direction: some rows by some units.
///
/// # Safety
/// Its unsafe methods need the contract of [`Launch::run`], and every earlier round to be complete.
struct Chunk<'a> {
    layer: &'a Layer,
    worker: &'a Worker<'a>,
    driver: ActiveDriver<'a>,
    direction: usize,
    block: Block,
}

impl Chunk<'_> {
    /// The chunk's rows of a state, with all their units.
    fn state(&self, view: &View) -> MatrixPtr {
        from_row(
            self.worker,
            view,
            self.direction * self.layer.batch + self.block.rows.start,
        )
    }

    /// A row that has all the gates, as a row for each.
    fn by_gate(&self, view: &View, row: usize) -> MatrixPtr {
        MatrixPtr::dense(from_row(self.worker, view, row).start, self.layer.units)
    }

    /// Whether one of the chunk's rows is still within its sequence.
    fn is_live(&self, row: usize, time: usize) -> bool {
        self.layer.lengths.as_ref().is_none_or(|lengths| {
            let offset = lengths.offset + (self.block.rows.start + row) as isize;
            // SAFETY: the view was checked against its buffer, and has a length for each row.
            (time as i64) < unsafe { *self.worker.element(lengths.place, offset) }
        })
    }

    /// Multiplies rows by the weights of some units of one gate, which start a panel.
    unsafe fn multiply(
        &self,
        rows: MatrixPtr,
        gate: usize,
        units: &Range<usize>,
        output: MatrixPtr,
    ) {
        let Self { layer, worker, .. } = *self;
        let matrix = self.direction * layer.attributes.cell.gates() + gate;
        let rhs = match &layer.weights {
            Weights::Packed(place, panels) => Rhs::Packed(PackedRhs::new(
                worker.base(*place),
                *panels,
                (matrix, units.start),
                None,
            )),
            Weights::Unpacked(view) => Rhs::Unpacked {
                view,
                corner: (0, matrix * layer.units + units.start),
            },
        };
        let bias =
            |bias| from_row(worker, bias, self.direction).at(0, gate * layer.units + units.start);
        let post_ops = PostOps {
            initial: (layer.bias.as_ref()).map(|view| MatrixPtr::dense(bias(view), 0)),
            ..PostOps::plain(output)
        };
        let extent = Extent::new(self.block.rows.len(), units.len());
        // SAFETY: the driver and the slots were sized for the largest chunk, and the units are the layer's.
        unsafe {
            let starts = (0..extent.rows).map(|row| rows.at(row, 0));
            let taps = rows_at(worker.scratch(layer.addresses), starts);
            self.driver.multiply(taps, &rhs, extent, &post_ops);
        }
    }

    unsafe fn round(&self, step: usize, only_resets: bool) {
        let Self {
            layer,
            worker,
            direction,
            ..
        } = *self;
        let (attributes, rows) = (&layer.attributes, 0..self.block.rows.len());
        let time = match attributes.direction.reversals()[direction] {
            true => layer.steps - 1 - step,
            false => step,
        };
        let [before, after] = [step, step + 1].map(|step| self.state(&layer.hidden[step % 2]));
        let (second, cell) = (self.state(&layer.second), attributes.cell);
        let gates: &[usize] = match cell {
            Cell::Gru if only_resets => &[1],
            Cell::Gru => &[0, 2],
            Cell::CoupledLstm => &[0, 1, 3],
            _ => &[0, 1, 2, 3][..cell.gates()],
        };
        let live = rows.clone().filter(|&row| self.is_live(row, time));
        let width = BLOCK_UNITS.next_multiple_of(layer.driver.config().spec.nr);
        let products = MatrixPtr::dense(worker.scratch(layer.products), cell.gates() * width);
        let blocks = live
            .clone()
            .next()
            .map_or(0, |_| self.block.columns.len().div_ceil(width));
        // Every other step reads the weights backwards, and so starts with those that the caches still have.
        let nth = |index, count| {
            if step % 2 == 1 {
                count - 1 - index
            } else {
                index
            }
        };

        // SAFETY: the views were checked against their buffers, and the slots sized for the largest chunk.
        // Of the states that this round reads, it writes only the cell state, where it is the chunk's own.
        unsafe {
            let codes = (layer.quantization.as_ref()).map(|quantization| {
                let all = from_row(worker, &layer.hidden[step % 2], direction * layer.batch);
                quantization.quantize(
                    worker,
                    all,
                    Extent::new(layer.batch, layer.units),
                    &self.block.rows,
                )
            });
            for index in 0..blocks {
                let first = self.block.columns.start + nth(index, blocks) * width;
                let units = first..self.block.columns.end.min(first + width);
                for gate in (0..gates.len()).map(|index| gates[nth(index, gates.len())]) {
                    let output = products.from(0, gate * width);
                    let Some(codes) = &codes else {
                        let input = if (cell, gate) == (Cell::Gru, 2) {
                            second
                        } else {
                            before
                        };
                        self.multiply(input, gate, &units, output);
                        continue;
                    };
                    self.multiply(codes.rows, gate, &units, output);
                    codes.dequantize(layer, (direction, gate), &units, output);
                }
                for row in live.clone() {
                    let position = time * layer.batch + self.block.rows.start + row;
                    let peepholes = layer.peepholes.as_ref();
                    worker.microkernels.apply_gates(&Gates {
                        cell,
                        only_resets,
                        limit: attributes.clip.map_or(f64::INFINITY, Scalar::to_f64) as f32,
                        units: units.len(),
                        drive: self
                            .by_gate(&layer.drives[direction], position)
                            .from(0, first),
                        products: MatrixPtr::dense(products.at(row, 0), width),
                        peepholes: peepholes
                            .map(|view| self.by_gate(view, direction).from(0, first)),
                        before: before.at(row, first),
                        after: (if only_resets { second } else { after }).at(row, first),
                        memory: second.at(row, first),
                    });
                }
            }
            if only_resets {
                return;
            }
            let Range { start, end } = self.block.columns;
            for row in rows.filter(|&row| !self.is_live(row, time)) {
                (after.at(row, start)).copy_from_nonoverlapping(before.at(row, start), end - start);
            }
            if attributes.gives_sequence {
                self.store(time, after, |row| self.is_live(row, time));
            }
        }
    }

    /// Stores the chunk's part of a state at a position of the result, with zeros for rows that are not kept.
    unsafe fn store(&self, position: usize, state: MatrixPtr, is_kept: impl Fn(usize) -> bool) {
        let Self { layer, worker, .. } = *self;
        let top = (position * layer.attributes.directions() + self.direction) * layer.batch;
        let block = self.block.shifted(top, 0);
        let (values, len) = (
            layer.epilogue.output(worker, &block, layer.results),
            block.columns.len(),
        );
        // SAFETY: the block is this chunk's, and the matrix holds it.
        unsafe {
            for row in 0..block.rows.len() {
                let (source, destination) = (
                    state.at(row, block.columns.start),
                    values.cast::<f32>().at(row, 0),
                );
                match is_kept(row) {
                    true => destination.copy_from_nonoverlapping(source, len),
                    false => destination.write_bytes(0, len),
                }
            }
            layer.epilogue.complete(worker, &block, values);
        }
    }

    unsafe fn store_last_states(&self) {
        let (layer, attributes) = (self.layer, &self.layer.attributes);
        let first = layer.steps * usize::from(attributes.gives_sequence);
        let states = [&layer.hidden[layer.steps % 2], &layer.second];
        for (position, state) in (first..).zip(&states[..attributes.cell.states()]) {
            // SAFETY: the contract is the same.
            unsafe { self.store(position, self.state(state), |_| true) };
        }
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
        let chunk = Chunk {
            layer,
            worker,
            driver: layer.driver.activate(worker),
            direction: chunk / layer.grid.len(),
            block: layer.grid.block(chunk % layer.grid.len()),
        };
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
