//! How a matrix product is divided among workgroups: the candidates, and which of them fit a device.

use std::fmt;

use tachylite_ir::{Result, error};

use super::cost;
use crate::driver::{Fragment, Hardware};

/// Shared memory is laid out in `vec4`s or `uvec4`s.
pub(super) const VECTOR_BYTES: usize = 16;

const SPLITS: [usize; 9] = [1, 2, 3, 4, 6, 8, 9, 12, 16];

/// The sizes of a product that is `batches` of `[rows, depth] x [depth, columns]`.
pub(super) struct Problem {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub element_bytes: usize,
    pub right_along_depth: bool,
}

/// One workgroup's share of a product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub rows: usize,
    pub columns: usize,
    /// The depth of one step.
    pub depth: usize,
    /// The workgroups that divide the depth of one tile.
    pub splits: usize,
    pub threads: usize,
    pub inner: Inner,
}

/// How a tile is divided within its workgroup. The shaders explain each field.
#[derive(Clone, Copy, Debug)]
pub(super) enum Inner {
    Threads { rows: usize, quads: usize },
    Subgroups(Subgroups),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Subgroups {
    pub fragment: Fragment,
    pub down: usize,
    pub across: usize,
    pub slices: usize,
    pub stages: usize,
    pub band_fragments: usize,
}

/// Rows, columns and depth of a tile, and the rows and quads of each thread.
#[rustfmt::skip]
const THREAD_TILES: &[[usize; 5]] = &[
    [128, 128, 16, 8, 2],
    [128,  64, 16, 8, 2],
    [ 64, 128, 16, 8, 2],
    [128,  64, 32, 8, 1],
    [ 64,  64, 32, 8, 1],
    [ 64,  64, 32, 4, 1],
    [ 64,  64, 16, 8, 1],
    [128,  32, 16, 8, 1],
    [ 64,  32, 32, 4, 1],
    [ 32,  64, 32, 4, 1],
    [ 32,  32, 32, 2, 1],
    [ 32,  32, 64, 2, 1],
    [128,  16, 16, 4, 1],
    [128,   4, 16, 1, 1],
    [ 16,  32, 64, 1, 1],
    [  4,  64, 32, 1, 1],
];

/// Rows, columns and depth of a tile; the subgroups down, across and along the depth; and stages.
#[rustfmt::skip]
const SUBGROUP_TILES: &[[usize; 7]] = &[
    [128, 128,  64, 2, 4, 1, 1],
    [128, 128,  64, 2, 2, 1, 1],
    [128, 128,  32, 2, 4, 1, 2],
    [128, 128,  32, 2, 2, 1, 2],
    [128, 256,  32, 2, 4, 1, 1],
    [256,  64,  64, 4, 2, 1, 1],
    [256,  64,  32, 4, 1, 1, 1],
    [128,  64,  64, 2, 2, 1, 1],
    [128,  64,  64, 4, 2, 1, 1],
    [128,  64,  32, 2, 2, 1, 2],
    [ 64, 128,  64, 2, 2, 1, 1],
    [ 64, 128,  64, 2, 4, 1, 1],
    [ 64,  64,  64, 2, 2, 1, 2],
    [ 64,  64,  32, 2, 2, 1, 2],
    [ 64,  64,  64, 2, 2, 2, 2],
    [ 64,  64, 128, 2, 2, 2, 1],
    [128,  32,  32, 4, 1, 1, 2],
    [128,  32,  16, 4, 1, 1, 2],
    [ 64,  32,  32, 4, 1, 1, 2],
    [ 64,  32,  64, 2, 1, 2, 2],
    [ 64,  32, 128, 2, 1, 4, 1],
    [ 32,  64, 128, 1, 2, 4, 1],
    [ 32,  64,  64, 1, 2, 2, 2],
    [ 32,  32,  64, 2, 2, 1, 2],
    [ 32,  32, 128, 1, 1, 4, 2],
    [ 32,  32, 128, 1, 1, 8, 2],
    [ 32,  32, 256, 1, 1, 8, 1],
    [128,  16,  32, 4, 1, 1, 2],
    [ 32,  16, 256, 1, 1, 8, 1],
    [ 16,  32, 256, 1, 1, 8, 1],
    [ 16,  16, 512, 1, 1, 8, 1],
    [ 16,  16, 128, 1, 1, 4, 2],
    [ 32,  32,  32, 2, 1, 1, 1],
];

/// The tiling that the cost model expects to be fastest; on cooperative matrices if given a fragment.
pub(super) fn choose(
    problem: &Problem,
    hardware: &Hardware,
    fragment: Option<Fragment>,
) -> Result<Tiling> {
    let tiles = candidates(problem, hardware, fragment);
    let split = |tiling: &Tiling| SPLITS.map(|splits| Tiling { splits, ..*tiling });
    let tilings = tiles.iter().flat_map(split);
    tilings
        .filter(|tiling| tiling.splits <= problem.depth.div_ceil(tiling.depth))
        .min_by_key(|tiling| cost::cycles(problem, tiling, hardware) as u64)
        .ok_or_else(|| error!(Unsupported, "no tile of a matrix product fits the device"))
}

fn candidates(problem: &Problem, hardware: &Hardware, fragment: Option<Fragment>) -> Vec<Tiling> {
    let mut tilings: Vec<Tiling> = match fragment {
        Some(fragment) => (SUBGROUP_TILES.iter())
            .map(|tile| Tiling::of_subgroups(*tile, fragment, problem, hardware))
            .collect(),
        None => THREAD_TILES
            .iter()
            .copied()
            .map(Tiling::of_threads)
            .collect(),
    };
    // The shaders keep one more word, for split products.
    let fits = |tiling: &Tiling| tiling.shared_bytes(problem) < hardware.shared_bytes as usize;
    tilings.retain(|tiling| {
        fits(tiling)
            && tiling.threads <= hardware.workgroup_threads as usize
            && tiling.loads_evenly()
    });
    tilings
}

impl Tiling {
    fn of_threads([rows, columns, depth, thread_rows, quads]: [usize; 5]) -> Self {
        Self {
            rows,
            columns,
            depth,
            splits: 1,
            threads: rows / thread_rows * columns / (4 * quads),
            inner: Inner::Threads {
                rows: thread_rows,
                quads,
            },
        }
    }

    fn of_subgroups(
        tile: [usize; 7],
        fragment: Fragment,
        problem: &Problem,
        hardware: &Hardware,
    ) -> Self {
        let [rows, columns, depth, down, across, slices, stages] = tile;
        let with_band = |band_fragments| Self {
            rows,
            columns,
            depth,
            splits: 1,
            threads: down * across * slices * hardware.subgroup_size as usize,
            inner: Inner::Subgroups(Subgroups {
                fragment,
                down,
                across,
                slices,
                stages,
                band_fragments,
            }),
        };
        // The whole tile is one band if it fits, and if that is no more than a few octets a thread.
        let whole = with_band(rows / down / fragment.rows as usize);
        let is_small = rows * columns <= 4 * 8 * whole.threads;
        match is_small && whole.shared_bytes(problem) < hardware.shared_bytes as usize {
            true => whole,
            false => with_band(1),
        }
    }

    /// The cooperative shader gives each thread one place along the lines of a tile.
    fn loads_evenly(&self) -> bool {
        let divides = |length: usize| self.threads.is_multiple_of(length / 8);
        matches!(self.inner, Inner::Threads { .. })
            || (divides(self.depth) && divides(self.columns))
    }

    pub fn shared_bytes(&self, problem: &Problem) -> usize {
        let vectors = match self.inner {
            Inner::Threads { .. } => (self.rows + self.columns) * (self.depth / 4 + 1),
            Inner::Subgroups(subgroups) => {
                let padded = |lines: usize, length: usize| lines * (length / 8 + 1);
                let right = match problem.right_along_depth {
                    true => padded(self.columns, self.depth),
                    false => padded(self.depth, self.columns),
                };
                let operands = subgroups.stages * (padded(self.rows, self.depth) + right);
                let band_rows =
                    subgroups.down * subgroups.band_fragments * subgroups.fragment.rows as usize;
                operands.max(subgroups.slices * band_rows * (self.columns / 4 + 1))
            }
        };
        vectors * VECTOR_BYTES
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            rows,
            columns,
            depth,
            splits,
            threads,
            ..
        } = self;
        if let Inner::Subgroups(_) = self.inner {
            write!(formatter, "cooperative ")?;
        }
        write!(
            formatter,
            "{rows}x{columns}x{depth} tiles, {threads} threads"
        )?;
        if *splits > 1 {
            write!(formatter, ", {splits} splits")?;
        }
        Ok(())
    }
}
