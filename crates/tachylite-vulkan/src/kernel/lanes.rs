//! Which elements of a cooperative matrix each lane holds.
//!
//! Vulkan leaves that to the driver, so it is measured. Where the answer has the form that
//! `lanes.glsl` describes, kernels can fill and read fragments in registers.

use tachylite_ir::{DType, Dim, Layout, Result, Shape};
use tachylite_target::Buffer;

use super::product::specialize_fragment;
use crate::driver::{Fragment, Hardware, Shader};
use crate::link::{Emitter, Point, Template};

/// The elements of a fragment that one lane holds: 16 bytes of `f16`.
pub(super) const HELD: usize = 8;
/// The left, the right and the sum.
const USES: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lanes {
    /// The lanes that share a row of a left or a sum fragment.
    across: usize,
    left_run: usize,
    sum_run: usize,
    /// For each element of a block of weights in fragment order, its column and its depth.
    pub(super) weight_order: Vec<[u8; 2]>,
}

/// How a left or a sum fragment is spread over the lanes.
struct Grid {
    across: usize,
    run: usize,
    /// For each column, which lane of a row holds it, and in which slot.
    holders: Vec<(usize, usize)>,
}

impl Lanes {
    /// The kernel that finds the layout, and how many `f32`s it writes at its one argument. `None`
    /// if fragments are not square, or not of eight elements a lane.
    pub fn probe(hardware: &Hardware) -> Result<Option<(Shader, usize)>> {
        let lanes = hardware.subgroup_size as usize;
        let suits = |&Fragment {
                         rows,
                         columns,
                         depth,
                     }: &Fragment| {
            rows == columns && rows == depth && (rows * rows) as usize == HELD * lanes
        };
        let Some(fragment) = hardware.fragment.filter(suits) else {
            return Ok(None);
        };
        let report = [Buffer::Temporary(0)];
        let emitter = Emitter::new(Template::fragment_probe(), &[], &report, hardware);
        let matrices_bytes = HELD * lanes * (size_of::<u16>() + size_of::<f32>());
        specialize_fragment(&emitter, fragment, matrices_bytes);
        emitter.hook("hook_report", |positions, [fragment, lane]| {
            let layout = Layout::contiguous(&Shape::new([USES, lanes, HELD]));
            let point = Point::new([fragment, lane, lane * 0], HELD);
            emitter.store(0, &layout, DType::F32, &point, positions);
            Vec::new()
        });
        let shader = emitter.finish(String::new(), lanes, Dim::ONE)?.shader;
        Ok(Some((shader, USES * lanes * HELD)))
    }

    /// Reads the probe's report: the row-major position of each element of each lane, for each use.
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
        let (left, sum) = (Grid::of(&uses[0], side)?, Grid::of(&uses[2], side)?);
        if left.across != sum.across {
            return None;
        }

        let (slots, fragments) = (side / left.across, HELD * left.across / side);
        let in_block = |grid: &Grid, fragment: usize, column: usize| {
            let (lane, slot) = grid.holders[column];
            (lane * HELD + fragment * slots + slot) as u8
        };
        let mut weight_order = Vec::new();
        for deep in 0..fragments {
            for across in 0..fragments {
                weight_order.extend(uses[1].iter().map(|&[row, column]| {
                    [in_block(&sum, across, column), in_block(&left, deep, row)]
                }));
            }
        }
        Some(Self {
            across: left.across,
            left_run: left.run,
            sum_run: sum.run,
            weight_order,
        })
    }

    /// The side of the squares that weights are packed in.
    pub(super) fn block(&self) -> usize {
        HELD * self.across
    }

    /// Sets the constants of `lanes.glsl`.
    pub(super) fn specialize(&self, emitter: &Emitter) {
        emitter.specialize("LANES_ACROSS", self.across);
        emitter.specialize("LEFT_RUN", self.left_run);
        emitter.specialize("SUM_RUN", self.sum_run);
    }
}

impl Grid {
    /// The grid that puts each element of each lane at its `[row, column]`, if there is one.
    fn of(places: &[[usize; 2]], side: usize) -> Option<Self> {
        let widths = [8, 4, 2, 1].into_iter();
        let mut grids = widths.flat_map(|across| [8, 4, 2, 1].map(|run| (across, run)));
        grids.find_map(|(across, run)| {
            let row_slots = HELD * across / side;
            if row_slots == 0 || run * row_slots > HELD {
                return None;
            }
            let mut holders = vec![None; side];
            for (position, &[row, column]) in places.iter().enumerate() {
                let (lane, element) = (position / HELD, position % HELD);
                let holder = (
                    lane % across,
                    element / (run * row_slots) * run + element % run,
                );
                let expected_row = lane / across + element / run % row_slots * (side / row_slots);
                if row != expected_row || *holders[column].get_or_insert(holder) != holder {
                    return None;
                }
            }
            Some(Self {
                across,
                run,
                holders: holders.into_iter().collect::<Option<_>>()?,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A report for 16 x 16 fragments in which each of the uses has the given `(row, column)`s.
    fn report(places: [fn(usize, usize) -> (usize, usize); USES]) -> Vec<f32> {
        let positions = places.into_iter().flat_map(|place| {
            (0..256).map(move |position| place(position / HELD, position % HELD))
        });
        positions
            .map(|(row, column)| (16 * row + column) as f32)
            .collect()
    }

    /// Four lanes to a row, with pairs of columns from each 8 x 8 quarter.
    fn quarters(lane: usize, element: usize) -> (usize, usize) {
        let column = lane % 4 * 2 + element % 2 + element / 4 * 8;
        (lane / 4 + element / 2 % 2 * 8, column)
    }

    fn transposed_quarters(lane: usize, element: usize) -> (usize, usize) {
        let (row, column) = quarters(lane, element);
        (column, row)
    }

    #[test]
    fn a_block_of_weights_is_permuted_whole() {
        let lanes = Lanes::from_report(&report([quarters, transposed_quarters, quarters])).unwrap();
        assert_eq!((lanes.block(), lanes.left_run, lanes.sum_run), (32, 2, 2));
        let mut order = lanes.weight_order;
        assert_eq!(order[..5], [[0, 0], [0, 1], [2, 0], [2, 1], [0, 2]]);
        order.sort_unstable();
        order.dedup();
        assert_eq!(order.len(), 32 * 32);
    }

    #[test]
    fn other_layouts_are_declined() {
        let halves = |lane, element| (lane % 16, lane / 16 * 8 + element);
        assert_eq!(Lanes::from_report(&report([halves; USES])), None);
        let silent = |_, _| (0, 0);
        assert_eq!(
            Lanes::from_report(&report([quarters, silent, quarters])),
            None
        );
    }
}
