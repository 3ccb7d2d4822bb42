//! The fragment layout: which elements of a cooperative matrix each invocation holds.
//!
//! Vulkan leaves that to the driver, so it is measured. Where the answer has the form that
//! `fragment_layout.glsl` describes, kernels can fill and read fragments in registers.

use itertools::iproduct;

use super::panels::{BLOCK, OCTET, UNIT_COLUMNS};
use crate::link::Emitter;

/// The elements of a fragment that one invocation holds: 16 bytes of `f16`.
pub(super) const ELEMENTS_PER_INVOCATION: usize = 8;
/// The left, the right and the accumulator.
pub(super) const USES: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FragmentLayout {
    grid: InvocationGrid,
    /// For each element of a block of weights in fragment order, its column and its depth.
    pub(super) weight_order: Vec<[u8; 2]>,
    /// Present if an invocation's part of a block is the unit of its own number, as on NVIDIA's GPUs.
    /// For each word of that part, the column of the unit and the pair of its octet.
    pub(super) unit_order: Option<Vec<[usize; 2]>>,
}

/// How left and accumulator fragments are spread over the invocations. `fragment_layout.glsl`
/// explains each field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct InvocationGrid {
    invocations_n: usize,
    row_run: usize,
    column_run: usize,
}

impl FragmentLayout {
    /// Reads the probe's report: the row-major position of each element of each invocation, for
    /// each use.
    pub fn from_report(report: &[f32]) -> Option<Self> {
        let count = report.len() / USES;
        let side = count.isqrt();
        let places = |positions: &[f32]| {
            let positions = Vec::from_iter(positions.iter().map(|&position| position as usize));
            let is_whole = (0..count).all(|position| positions.contains(&position));
            let places = positions.iter().map(|at| [at / side, at % side]);
            is_whole.then(|| Vec::from_iter(places))
        };
        let uses: Vec<_> = report.chunks(count).map(places).collect::<Option<_>>()?;
        let grid = InvocationGrid::of(&uses[0], side).filter(|_| uses[0] == uses[2])?;

        let fragments = ELEMENTS_PER_INVOCATION * grid.invocations_n / side;
        let order = iproduct!(0..fragments, 0..fragments, &uses[1]);
        let order = order.map(|(k, n, &[row, column])| {
            [
                grid.weight_column(n * side + column),
                grid.permuted_column(k * side + row),
            ]
        });
        let weight_order = Vec::from_iter(order.map(|place| place.map(|at| at as u8)));
        Some(Self {
            grid,
            unit_order: grid.unit_order(&weight_order),
            weight_order,
        })
    }

    /// The side of the squares that weights are packed in.
    pub(super) fn block(&self) -> usize {
        ELEMENTS_PER_INVOCATION * self.grid.invocations_n
    }

    /// Whether an invocation's elements come as pairs of neighbours, and so as whole words.
    pub(super) fn holds_pairs(&self) -> bool {
        self.grid.column_run == 2
    }

    /// Sets the constants of `fragment_layout.glsl`.
    pub(super) fn specialize(&self, emitter: &Emitter) {
        emitter.specialize("INVOCATIONS_N", self.grid.invocations_n);
        emitter.specialize("ROW_RUN", self.grid.row_run);
        emitter.specialize("COLUMN_RUN", self.grid.column_run);
    }
}

impl InvocationGrid {
    /// The grid that puts each element of each invocation at its `[row, column]`, if there is one.
    fn of(places: &[[usize; 2]], side: usize) -> Option<Self> {
        const LENGTHS: [usize; 4] = [1, 2, 4, 8];
        let mut grids = iproduct!(LENGTHS, LENGTHS, LENGTHS)
            .filter(|&(invocations_n, row_run, column_run)| {
                ELEMENTS_PER_INVOCATION * invocations_n >= side
                    && column_run <= row_run
                    && row_run * invocations_n <= side
            })
            .map(|(invocations_n, row_run, column_run)| Self {
                invocations_n,
                row_run,
                column_run,
            });
        grids.find(|grid| {
            let place = |position: usize| {
                grid.place(
                    side,
                    position / ELEMENTS_PER_INVOCATION,
                    position % ELEMENTS_PER_INVOCATION,
                )
            };
            (0..places.len()).all(|position| place(position) == places[position])
        })
    }

    fn place(self, side: usize, invocation: usize, element: usize) -> [usize; 2] {
        let Self {
            invocations_n,
            row_run,
            column_run,
        } = self;
        let row_slots = ELEMENTS_PER_INVOCATION * invocations_n / side;
        let slot = element / (row_run * row_slots) * row_run + element % row_run;
        [
            invocation / invocations_n + element / row_run % row_slots * (side / row_slots),
            (slot / column_run * invocations_n + invocation % invocations_n) * column_run
                + slot % column_run,
        ]
    }

    /// [`FragmentLayout::unit_order`].
    fn unit_order(self, weight_order: &[[u8; 2]]) -> Option<Vec<[usize; 2]>> {
        let octets = BLOCK / OCTET;
        if (self.invocations_n, self.column_run, weight_order.len()) != (octets, 2, BLOCK * BLOCK) {
            return None;
        }
        let fragments = || weight_order.chunks(BLOCK * ELEMENTS_PER_INVOCATION);
        let part = |invocation: usize| {
            let held =
                fragments().map(move |fragment| &fragment[invocation * ELEMENTS_PER_INVOCATION..]);
            let places = held.flat_map(|held| &held[..ELEMENTS_PER_INVOCATION]);
            places.map(|place| place.map(usize::from))
        };
        let words = Vec::from_iter(
            part(0)
                .step_by(2)
                .map(|[column, depth]| [column, depth / 2]),
        );
        let is_unit = |invocation: usize| {
            let (first, top) = (
                invocation / octets * UNIT_COLUMNS,
                invocation % octets * OCTET,
            );
            let unit = iproduct!(&words, 0..2)
                .map(|(&[column, pair], half)| [first + column, top + 2 * pair + half]);
            part(invocation).eq(unit)
        };
        (0..BLOCK).all(is_unit).then_some(words)
    }

    /// As in `fragment_layout.glsl`, within one block.
    fn permuted_column(self, column: usize) -> usize {
        let run = column / self.column_run;
        run % self.invocations_n * ELEMENTS_PER_INVOCATION
            + run / self.invocations_n * self.column_run
            + column % self.column_run
    }

    /// The column of the weights that is kept in this column of a block's right fragments. Those that
    /// one invocation holds are neighbours.
    fn weight_column(self, column: usize) -> usize {
        let run = column / self.column_run;
        run % self.invocations_n * ELEMENTS_PER_INVOCATION
            + column % self.column_run * (ELEMENTS_PER_INVOCATION / self.column_run)
            + run / self.invocations_n
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The row and column of an element of an invocation.
    type Place = fn(usize, usize) -> (usize, usize);

    /// A report for 16 x 16 fragments.
    fn report(places: [Place; USES]) -> Vec<f32> {
        let positions = places.into_iter().flat_map(|place| {
            (0..256).map(move |position| {
                place(
                    position / ELEMENTS_PER_INVOCATION,
                    position % ELEMENTS_PER_INVOCATION,
                )
            })
        });
        positions
            .map(|(row, column)| (16 * row + column) as f32)
            .collect()
    }

    /// Four invocations to a row, with pairs of columns from each 8 x 8 quarter.
    fn quarters(invocation: usize, element: usize) -> (usize, usize) {
        let column = invocation % 4 * 2 + element % 2 + element / 4 * 8;
        (invocation / 4 + element / 2 % 2 * 8, column)
    }

    fn transposed_quarters(invocation: usize, element: usize) -> (usize, usize) {
        let (row, column) = quarters(invocation, element);
        (column, row)
    }

    #[test]
    fn a_block_of_weights_is_permuted_whole() {
        let layout =
            FragmentLayout::from_report(&report([quarters, transposed_quarters, quarters]))
                .unwrap();
        assert_eq!((layout.block(), layout.grid.row_run), (32, 2));
        let words = layout.unit_order.unwrap();
        assert_eq!(words[..5], [[0, 0], [1, 0], [0, 1], [1, 1], [2, 0]]);
        let mut order = layout.weight_order;
        assert_eq!(order[..5], [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2]]);
        order.sort_unstable();
        order.dedup();
        assert_eq!(order.len(), 32 * 32);
    }

    #[test]
    fn other_layouts_are_declined() {
        let halves = |invocation, element| (invocation % 16, invocation / 16 * 8 + element);
        assert_eq!(FragmentLayout::from_report(&report([halves; USES])), None);
        let silent = |_, _| (0, 0);
        assert_eq!(
            FragmentLayout::from_report(&report([quarters, silent, quarters])),
            None
        );
    }
}
