//! Packing a quantised matrix in panels of 32 columns, each of which is one run of memory.
//!
//! A panel is a column of blocks of 32 by 32 codes, and a block is 32 units, as `unit.glsl` calls
//! them: 8 groups of four columns, by 4 octets of depth. A unit of 4-bit codes is 16 bytes, with a
//! word for each column. So a subgroup loads a block in one access, and it then has the block just
//! as a GEMV and NVIDIA's cooperative matrices need it. A block of 8-bit codes is two such halves,
//! for the first and the last four codes of each octet.

use std::array;

use itertools::izip;
use rayon::prelude::*;
use tachylite_ir::{DType, Dim, Element, Layout, Mode, Result, Tensor, TensorMut};
use tachylite_target::CodeReader;

/// The side of a block, and so the fewest rows that may share a scale.
pub(super) const BLOCK: usize = 32;
/// The columns and the depth of a unit.
pub(super) const UNIT_COLUMNS: usize = 4;
pub(super) const OCTET: usize = 8;

const BLOCK_OCTETS: usize = BLOCK / OCTET;
const BLOCK_UNITS: usize = BLOCK / UNIT_COLUMNS * BLOCK_OCTETS;

/// The shape of a matrix, and the order of its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Panels {
    pub depth: usize,
    pub columns: usize,
    /// Whether the two halves of the columns alternate, as a gate needs.
    pub is_interleaved: bool,
}

/// Where the code at some depth of a word starts. Neighbours are 16 bits apart, so one mask takes both.
pub(super) fn field_offset(position: usize, bits: usize) -> usize {
    position / 2 * bits + position % 2 * 16
}

/// Moves the fields of a word from their natural order to that of [`field_offset`].
fn in_pairs(mut word: u32, bits: usize) -> u32 {
    let mut swap = |mask: u32, distance: u32| {
        let difference = (word ^ word >> distance) & mask;
        word ^= difference | difference << distance;
    };
    if bits == 4 {
        swap(0x00f0_00f0, 4);
    }
    swap(0x0000_ff00, 8);
    word
}

fn layout<const AXES: usize>(axes: [&[(usize, usize)]; AXES]) -> Layout {
    let mode = |&(size, stride): &(usize, usize)| Mode {
        size: size.into(),
        stride: stride.into(),
    };
    Layout::new(
        Dim::ZERO,
        axes.map(|modes| modes.iter().map(mode).collect()),
    )
}

/// Floats of `[batch, columns, depth]` in fragment order, where that has the same panels and units: at
/// (batch, group of columns, block, octet, element of the unit).
pub(super) fn fragment_units([batches, columns, depth]: [usize; 3]) -> Layout {
    let (panels, blocks, area) = (
        columns.div_ceil(BLOCK),
        depth.div_ceil(BLOCK),
        BLOCK * BLOCK,
    );
    layout([
        &[(batches, panels * blocks * area)],
        &[(panels, blocks * area), (BLOCK / UNIT_COLUMNS, BLOCK)],
        &[(blocks, area)],
        &[(BLOCK_OCTETS, OCTET)],
        &[(UNIT_COLUMNS, BLOCK_UNITS * OCTET), (OCTET, 1)],
    ])
}

impl Panels {
    /// The columns that are stored. Those past the last are zeros.
    pub fn padded_columns(self) -> usize {
        self.columns.next_multiple_of(BLOCK)
    }

    /// The column of the constant that is stored in this place.
    fn source(self, column: usize) -> Option<usize> {
        (column < self.columns).then_some(match self.is_interleaved {
            true => column % 2 * (self.columns / 2) + column / 2,
            false => column,
        })
    }

    /// The words of the codes, at (block, octet, word of the octet, column).
    pub(super) fn code_layout(self, bits: usize) -> Layout {
        let (words, half) = (OCTET * bits / 32, BLOCK_UNITS * UNIT_COLUMNS);
        let blocks = self.depth / BLOCK;
        layout([
            &[(blocks, words * half)],
            &[(BLOCK_OCTETS, UNIT_COLUMNS)],
            &[(words, half)],
            &[
                (self.padded_columns() / BLOCK, blocks * words * half),
                (BLOCK / UNIT_COLUMNS, BLOCK_OCTETS * UNIT_COLUMNS),
                (UNIT_COLUMNS, 1),
            ],
        ])
    }

    /// Scales or zero points that each serve so many rows, at (block, column).
    pub(super) fn parameter_layout(self, rows: usize) -> Layout {
        let count = self.depth.div_ceil(rows);
        layout([
            &[(count, BLOCK), (rows / BLOCK, 0)],
            &[(self.padded_columns() / BLOCK, count * BLOCK), (BLOCK, 1)],
        ])
    }

    pub(super) fn pack_codes<const BITS: usize>(self, reader: &CodeReader) -> Result<Tensor> {
        let (length, words) = (self.depth * BITS / 32, OCTET * BITS / 32);
        let mut packed = TensorMut::zeroed(DType::U32, [self.padded_columns(), length])?;
        let panels = packed.as_mut_slice::<u32>()?.par_chunks_mut(BLOCK * length);
        panels.enumerate().for_each(|(panel, packed)| {
            let vectors = packed.as_chunks_mut::<UNIT_COLUMNS>().0;
            let mut lines: [_; UNIT_COLUMNS] = array::from_fn(|_| vec![0; length]);
            for group in 0..BLOCK / UNIT_COLUMNS {
                for (column, line) in (panel * BLOCK + group * UNIT_COLUMNS..).zip(&mut lines) {
                    match self.source(column) {
                        Some(source) => reader.read(source, 0..self.depth, line),
                        None => line.fill(0),
                    }
                    (line.iter_mut()).for_each(|word| *word = in_pairs(*word, BITS));
                }
                let [first, second, third, fourth] = &lines;
                for (at, vector) in izip!(first, second, third, fourth).enumerate() {
                    let (octet, word) = (at / words, at % words);
                    let half = octet / BLOCK_OCTETS * words + word;
                    let unit = group * BLOCK_OCTETS + octet % BLOCK_OCTETS;
                    vectors[half * BLOCK_UNITS + unit] =
                        [*vector.0, *vector.1, *vector.2, *vector.3];
                }
            }
        });
        Ok(packed.freeze())
    }

    /// `get` gives the value for a column and for one of its runs of so many rows.
    pub(super) fn pack_parameters<T: Element>(
        self,
        rows: usize,
        get: impl Fn(usize, usize) -> T + Sync,
    ) -> Result<Tensor> {
        let count = self.depth.div_ceil(rows);
        let mut packed = TensorMut::zeroed(T::DTYPE, [self.padded_columns(), count])?;
        let panels = packed.as_mut_slice::<T>()?.par_chunks_mut(BLOCK * count);
        panels.enumerate().for_each(|(panel, packed)| {
            let sources = (0..BLOCK).map_while(|column| self.source(panel * BLOCK + column));
            for (column, source) in sources.enumerate() {
                for (run, values) in packed.chunks_mut(BLOCK).enumerate() {
                    values[column] = get(source, run);
                }
            }
        });
        Ok(packed.freeze())
    }
}
