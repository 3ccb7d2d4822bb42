//! The steps of one thread's part of a recurrent layer.

use std::ops::Range;

use tachylite_ir::Cell;

use super::{BLOCK_UNITS, Layer, Weights};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::view::Access;
use crate::kernels::gemm::{ActiveDriver, PackedRhs, Rhs};
use crate::kernels::indirection::rows_at;
use crate::kernels::worker::Worker;
use crate::microkernels::{Gates, PostOps};

/// The address of an element whose axes are evenly spaced, from its first coordinates.
pub fn element<T>(worker: &Worker<'_>, access: &Access, coordinates: &[usize]) -> *mut T {
    let offsets = (access.axes.iter().zip(coordinates)).map(|(axis, &index)| axis.offset(index));
    worker.element(access.place, access.offset + offsets.sum::<isize>())
}

/// Some rows by some units of a direction. Its addresses are worked out once, since a step may take only
/// some hundreds of cycles. They start at its first row, and at the layer's first unit.
///
/// # Safety
/// Its unsafe methods need the contract of a launch, and every earlier round to be complete.
pub struct Chunk<'a> {
    layer: &'a Layer,
    worker: &'a Worker<'a>,
    driver: ActiveDriver<'a>,
    direction: usize,
    block: Block,
    hidden: [MatrixPtr; 2],
    second: MatrixPtr,
    /// That of the first time, and the distance to the next.
    drive: (MatrixPtr, isize),
    /// These two have a row for each gate.
    bias: Option<MatrixPtr>,
    peepholes: Option<MatrixPtr>,
    lengths: Option<*mut i64>,
    /// The panels, if there is one row and a GEMV can read them.
    panels: Option<*const f32>,
    /// The units of a block, and for each row, its products with each gate's.
    width: usize,
    products: MatrixPtr,
}

impl<'a> Chunk<'a> {
    pub fn new(layer: &'a Layer, worker: &'a Worker<'a>, index: usize) -> Self {
        let (direction, block) = (
            index / layer.grid.len(),
            layer.grid.block(index % layer.grid.len()),
        );
        let rows = |access: &Access, outer| MatrixPtr {
            start: element(worker, access, &[outer, block.rows.start]),
            stride: access.axes[1].inner_stride(),
        };
        let by_gate = |access| MatrixPtr::dense(element(worker, access, &[direction]), layer.units);
        let (drive, config) = (&layer.drives[direction], layer.driver.config());
        let width = BLOCK_UNITS.next_multiple_of(config.spec.nr);
        let takes_gemv = block.rows.len() == 1
            && config.is_float()
            && !config.spec.needs_packing()
            && config.spec.nr == worker.microkernels.tile_width();
        Self {
            layer,
            worker,
            driver: layer.driver.activate(worker),
            direction,
            hidden: layer.hidden.each_ref().map(|state| rows(state, direction)),
            second: rows(&layer.second, direction),
            drive: (rows(drive, 0), drive.axes[0].inner_stride()),
            bias: layer.bias.as_ref().map(by_gate),
            peepholes: layer.peepholes.as_ref().map(by_gate),
            lengths: (layer.lengths.as_ref()).map(|all| element(worker, all, &[block.rows.start])),
            panels: match layer.weights {
                Weights::Packed(place, _) if takes_gemv => Some(worker.element(place, 0)),
                _ => None,
            },
            width,
            products: MatrixPtr::dense(
                worker.scratch(layer.products),
                layer.attributes.cell.gates() * width,
            ),
            block,
        }
    }

    /// Whether a row is still within its sequence.
    fn is_live(&self, row: usize, time: usize) -> bool {
        // SAFETY: the access was checked against its buffer, and has a length for each row.
        (self.lengths).is_none_or(|lengths| (time as i64) < unsafe { *lengths.add(row) })
    }

    /// Multiplies rows by the weights of some units of one gate, which start a panel.
    #[inline]
    unsafe fn multiply(&self, rows: MatrixPtr, gate: usize, units: &Range<usize>) {
        let Self { layer, worker, .. } = *self;
        let matrix = self.direction * layer.attributes.cell.gates() + gate;
        let post_ops = PostOps {
            initial: (self.bias).map(|bias| MatrixPtr::dense(bias.at(gate, units.start), 0)),
            ..PostOps::plain(self.products.from(0, gate * self.width))
        };
        let rhs = match (&layer.weights, self.panels) {
            (Weights::Packed(_, panels), Some(start)) => {
                let start = start.wrapping_add(panels.offset(matrix, units.start));
                let extent = Extent::new(layer.units, units.len());
                // SAFETY: the panels and the slot have these units.
                return unsafe {
                    worker
                        .microkernels
                        .gemv_panels(rows.start, start, extent, &post_ops)
                };
            }
            (Weights::Packed(place, panels), None) => Rhs::Packed(PackedRhs::new(
                worker.base(*place),
                *panels,
                (matrix, units.start),
                None,
            )),
            (Weights::Unpacked(view), _) => Rhs::Unpacked {
                view,
                corner: (0, matrix * layer.units + units.start),
            },
        };
        let extent = Extent::new(self.block.rows.len(), units.len());
        // SAFETY: the driver and the slots were sized for the largest chunk, and the units are the layer's.
        unsafe {
            let starts = (0..extent.rows).map(|row| rows.at(row, 0));
            let taps = rows_at(worker.scratch(layer.addresses), starts);
            self.driver.multiply(taps, &rhs, extent, &post_ops);
        }
    }

    /// Takes a step, or only applies [`Cell::Gru`]'s reset gate ahead of one.
    pub unsafe fn round(&self, step: usize, only_resets: bool) {
        let Self {
            layer,
            worker,
            direction,
            width,
            second,
            ..
        } = *self;
        let (attributes, rows) = (&layer.attributes, 0..self.block.rows.len());
        let (time, next) = match attributes.direction.reversals()[direction] {
            true => (layer.steps - 1 - step, -self.drive.1),
            false => (step, self.drive.1),
        };
        let (before, after) = (self.hidden[step % 2], self.hidden[1 - step % 2]);
        let drive = MatrixPtr {
            start: self
                .drive
                .0
                .start
                .wrapping_offset(time as isize * self.drive.1),
            ..self.drive.0
        };
        let cell = attributes.cell;
        let gates: &[usize] = match cell {
            Cell::Gru if only_resets => &[1],
            Cell::Gru => &[0, 2],
            Cell::CoupledLstm => &[0, 1, 3],
            _ => &[0, 1, 2, 3][..cell.gates()],
        };
        let live = rows.clone().filter(|&row| self.is_live(row, time));
        let blocks = (live.clone().next()).map_or(0, |_| self.block.columns.len().div_ceil(width));
        // Every other step reads the weights backwards, and so starts with those that the caches still have.
        let nth = |index, count| {
            if step % 2 == 1 {
                count - 1 - index
            } else {
                index
            }
        };

        // SAFETY: the accesses were checked against their buffers, and the slots sized for the largest chunk.
        // Of the states that this round reads, it writes only the cell state, where it is the chunk's own.
        unsafe {
            let codes = (layer.quantization.as_ref()).map(|quantization| {
                let all = MatrixPtr::dense(
                    element(worker, &layer.hidden[step % 2], &[direction]),
                    layer.units,
                );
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
                    let input = match &codes {
                        Some(codes) => codes.rows,
                        None if (cell, gate) == (Cell::Gru, 2) => second,
                        None => before,
                    };
                    // The processor does not foresee this order, and a long sequence's drive is in memory.
                    let ahead = MatrixPtr {
                        start: drive
                            .at(0, gate * layer.units + first)
                            .wrapping_offset(next)
                            .cast(),
                        stride: drive.stride * size_of::<f32>() as isize,
                    };
                    (worker.microkernels).prefetch(
                        ahead,
                        Extent::new(rows.len(), units.len() * size_of::<f32>()),
                    );
                    self.multiply(input, gate, &units);
                    if let Some(codes) = &codes {
                        codes.dequantize(
                            layer,
                            (direction, gate),
                            &units,
                            self.products.from(0, gate * width),
                        );
                    }
                }
                for row in live.clone() {
                    worker.microkernels.apply_gates(&Gates {
                        cell,
                        only_resets,
                        limit: layer.limit,
                        units: units.len(),
                        drive: MatrixPtr::dense(drive.at(row, first), layer.units),
                        products: MatrixPtr::dense(self.products.at(row, 0), width),
                        peepholes: self.peepholes.map(|factors| factors.from(0, first)),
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
                let destination = values.cast::<f32>().at(row, 0);
                match is_kept(row) {
                    true => destination
                        .copy_from_nonoverlapping(state.at(row, block.columns.start), len),
                    false => destination.write_bytes(0, len),
                }
            }
            layer.epilogue.complete(worker, &block, values);
        }
    }

    pub unsafe fn store_last_states(&self) {
        let (steps, attributes) = (self.layer.steps, &self.layer.attributes);
        let first = steps * usize::from(attributes.gives_sequence);
        let states = [self.hidden[steps % 2], self.second];
        for (position, &state) in (first..).zip(&states[..attributes.cell.states()]) {
            // SAFETY: the contract is the same.
            unsafe { self.store(position, state, |_| true) };
        }
    }
}
