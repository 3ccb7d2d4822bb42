//! How a matrix product is divided among workgroups: the candidates, and which of them fit a device.

use std::fmt;

use itertools::iproduct;

use super::cost;
use crate::driver::{FragmentShape, Hardware};
use crate::kernel::FragmentLayout;

/// Shared memory is laid out in `vec4`s or `uvec4`s.
pub(crate) const VECTOR_BYTES: usize = 16;

const SPLIT_K_FACTORS: [usize; 9] = [1, 2, 3, 4, 6, 8, 9, 12, 16];
/// The most workgroups for each compute unit that splitting may lead to.
const MAX_SPLIT_WORKGROUPS: usize = 12;
/// How many times faster splits must be, if their partial sums add to a module's memory.
const GAIN_WORTH_MEMORY: f64 = 2.0;
/// The 32-bit registers that a compute unit has, that one thread can have, and that it needs besides
/// those for sums and operands.
pub(super) const UNIT_REGISTERS: usize = 65536;
const THREAD_REGISTERS: usize = 256;
const BASE_REGISTERS: usize = 40;

/// A product that is `batches` of `[rows, depth] x [depth, columns]`.
#[derive(Debug)]
pub(super) struct GemmProblem {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub element_bytes: usize,
    pub right_along_depth: bool,
    /// The loads that eight neighbours of the left operand take.
    pub left_accesses: usize,
    /// Whether each of them has to find the pixel under a window's tap.
    pub is_windowed: bool,
    /// What the epilogue loads and stores for each element of the result.
    pub epilogue_bytes: usize,
    /// The bytes that the partial sums of splits should keep to.
    pub scratch_room: usize,
    /// Present if the product is to run on cooperative matrices.
    pub fragment: Option<FragmentShape>,
}

/// One workgroup's share of a product.
#[derive(Clone, Copy, Debug)]
pub(super) struct GemmTiling {
    pub rows: usize,
    pub columns: usize,
    /// The depth of one step.
    pub depth: usize,
    /// The workgroups that divide the depth of one tile.
    pub split_k: usize,
    pub threads: usize,
    pub variant: GemmVariant,
}

/// How a tile is divided within its workgroup. The shaders explain each field.
#[derive(Clone, Copy, Debug)]
pub(super) enum GemmVariant {
    Simt {
        rows: usize,
        quads: usize,
        k_slices: usize,
    },
    Coopmat(Coopmat),
    Packed(Packed),
}

/// The subgroups down a tile, across it, and along its depth.
#[derive(Clone, Copy, Debug)]
pub(super) struct SubgroupGrid {
    pub down: usize,
    pub across: usize,
    pub k_slices: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Coopmat {
    pub grid: SubgroupGrid,
    pub stages: usize,
    pub band_fragments: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Packed {
    pub grid: SubgroupGrid,
    pub is_staged: bool,
    pub prefetches: bool,
}

/// Rows, columns and depth of a tile; the rows and quads of each thread; and slices.
#[rustfmt::skip]
const THREAD_TILES: &[[usize; 6]] = &[
    [128, 128,  16, 8, 2,  1],
    [128,  64,  16, 8, 2,  1],
    [ 64, 128,  16, 8, 2,  1],
    [128,  64,  32, 8, 1,  1],
    [ 64,  64,  32, 8, 1,  1],
    [ 64,  64,  32, 4, 1,  1],
    [ 64,  64,  64, 8, 1,  2],
    [ 64,  64,  16, 8, 1,  1],
    [128,  32,  16, 8, 1,  1],
    [128,  32,  32, 4, 1,  1],
    [ 64,  32,  32, 4, 1,  1],
    [ 64,  32,  64, 8, 1,  4],
    [ 64,  32,  64, 4, 1,  2],
    [ 32,  64,  32, 4, 1,  1],
    [ 32,  64,  64, 8, 1,  4],
    [ 32,  32,  32, 4, 1,  1],
    [ 32,  32,  32, 2, 1,  1],
    [ 32,  32,  64, 4, 1,  2],
    [ 32,  32,  64, 4, 1,  4],
    [ 32,  32, 128, 4, 1,  4],
    [ 32,  32, 128, 8, 1,  8],
    [128,  16,  16, 4, 1,  1],
    [ 64,  16,  32, 2, 1,  1],
    [ 32,  16, 128, 4, 1,  8],
    [ 16,  32, 128, 4, 1,  8],
    [ 16,  32,  64, 2, 1,  2],
    [ 16,  16, 256, 4, 1, 16],
    [128,   8,  32, 2, 1,  1],
    [128,   4,  16, 1, 1,  1],
    [  4,  64, 128, 4, 1,  8],
    [  4,  32, 256, 4, 1, 32],
    [  4,  16, 512, 4, 1, 64],
    [  1,  64, 128, 1, 1,  8],
    [  1,  32, 256, 1, 1, 32],
    [  1,  16, 512, 1, 1, 64],
    [  1,   8, 512, 1, 1, 64],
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

/// The `count` tilings that the cost model expects to be fastest, best first. `fragment_layout` is given if the
/// right operand is packed for them.
pub(super) fn ranked(
    problem: &GemmProblem,
    hardware: &Hardware,
    fragment_layout: Option<&FragmentLayout>,
    count: usize,
) -> Vec<GemmTiling> {
    let tiles: Vec<GemmTiling> = match (problem.fragment, fragment_layout) {
        (Some(fragment), Some(fragment_layout)) => {
            packed_tiles(problem, fragment, fragment_layout, hardware)
        }
        (Some(fragment), None) => (SUBGROUP_TILES.iter())
            .map(|tile| GemmTiling::of_subgroups(*tile, fragment, problem, hardware))
            .filter(GemmTiling::loads_evenly)
            .collect(),
        (None, _) => THREAD_TILES.iter().map(GemmTiling::of_threads).collect(),
    };
    // The shaders keep one more word, for split products.
    let fits = |tiling: &&GemmTiling| {
        tiling.shared_bytes(problem) < hardware.shared_bytes as usize
            && tiling.threads <= hardware.workgroup_threads as usize
    };
    // Splitting is for filling the device, and no split may be left without work.
    let divides = |tiling: &GemmTiling| {
        let steps = problem.depth.div_ceil(tiling.depth);
        let room = MAX_SPLIT_WORKGROUPS * hardware.compute_units as usize / tiling.split_k;
        tiling.split_k == 1
            || (tiling.tiles(problem) <= room
                && (tiling.split_k - 1) * tiling.steps(problem) < steps)
    };
    let price = |tiling: &GemmTiling| {
        let cycles = cost::cycles(problem, tiling, hardware);
        match tiling.scratch_bytes(problem) > problem.scratch_room {
            true => (cycles * GAIN_WORTH_MEMORY) as u64,
            false => cycles as u64,
        }
    };
    let mut tilings: Vec<_> = iproduct!(tiles.iter().filter(fits), SPLIT_K_FACTORS)
        .map(|(tiling, split_k)| GemmTiling { split_k, ..*tiling })
        .filter(|tiling| divides(tiling) && (hardware.is_software || tiling.has_registers(problem)))
        .map(|tiling| (price(&tiling), tiling))
        .collect();
    tilings.sort_by_key(|&(price, _)| price);
    let best = tilings.into_iter().take(count);
    best.map(|(_, tiling)| tiling).collect()
}

/// Every arrangement of subgroups, and of fragments and blocks in them, that has the registers it
/// needs and is not half empty.
fn packed_tiles(
    problem: &GemmProblem,
    fragment: FragmentShape,
    fragment_layout: &FragmentLayout,
    hardware: &Hardware,
) -> Vec<GemmTiling> {
    const COUNTS: [usize; 8] = [1, 2, 3, 4, 6, 8, 12, 16];
    // Pairs of one subgroup's extent along an axis, and the subgroups along it.
    let extents = |size: usize, grain: usize, grains: &[usize]| {
        let pairs = iproduct!(grains, COUNTS).map(|(grains, count)| (grains * grain, count));
        Vec::from_iter(pairs.filter(|(extent, count)| extent * count < (2 * size).max(grain + 1)))
    };
    let (fragment_rows, block) = (fragment.rows as usize, fragment_layout.block());
    let mut tilings = Vec::new();
    for ((rows, down), (columns, across), (depth, k_slices)) in iproduct!(
        extents(problem.rows, fragment_rows, &[1, 2, 3, 4, 6, 8]),
        extents(problem.columns, block, &[1, 2, 3]),
        extents(problem.depth, block, &[1, 2, 3, 4, 6])
    ) {
        let subgroups = down * across * k_slices;
        if !COUNTS.contains(&subgroups) || down.max(across) > 8 {
            continue;
        }
        for (is_staged, prefetches) in iproduct!([false, true], [false, true]) {
            let grid = SubgroupGrid {
                down,
                across,
                k_slices,
            };
            let tiling = GemmTiling {
                rows: rows * down,
                columns: columns * across,
                depth: depth * k_slices,
                split_k: 1,
                threads: subgroups * hardware.subgroup_size as usize,
                variant: GemmVariant::Packed(Packed {
                    grid,
                    is_staged,
                    prefetches,
                }),
            };
            let can_stage = fragment_layout.holds_pairs()
                && across > 1
                && tiling.threads.is_multiple_of(tiling.depth / 8);
            if can_stage || !is_staged {
                tilings.push(tiling);
            }
        }
    }
    tilings
}

impl GemmTiling {
    fn of_threads(&[rows, columns, depth, thread_rows, quads, k_slices]: &[usize; 6]) -> Self {
        Self {
            rows,
            columns,
            depth,
            split_k: 1,
            threads: rows / thread_rows * columns / (4 * quads) * k_slices,
            variant: GemmVariant::Simt {
                rows: thread_rows,
                quads,
                k_slices,
            },
        }
    }

    fn of_subgroups(
        tile: [usize; 7],
        fragment: FragmentShape,
        problem: &GemmProblem,
        hardware: &Hardware,
    ) -> Self {
        let [rows, columns, depth, down, across, k_slices, stages] = tile;
        let with_band = |band_fragments| Self {
            rows,
            columns,
            depth,
            split_k: 1,
            threads: down * across * k_slices * hardware.subgroup_size as usize,
            variant: GemmVariant::Coopmat(Coopmat {
                grid: SubgroupGrid {
                    down,
                    across,
                    k_slices,
                },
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
        divides(self.depth) && divides(self.columns)
    }

    pub fn grid(&self) -> Option<SubgroupGrid> {
        match self.variant {
            GemmVariant::Simt { .. } => None,
            GemmVariant::Coopmat(Coopmat { grid, .. })
            | GemmVariant::Packed(Packed { grid, .. }) => Some(grid),
        }
    }

    /// The sums of all threads together.
    pub fn sums(&self) -> usize {
        let k_slices = match self.variant {
            GemmVariant::Simt { k_slices, .. } => k_slices,
            GemmVariant::Coopmat(Coopmat { grid, .. })
            | GemmVariant::Packed(Packed { grid, .. }) => grid.k_slices,
        };
        self.rows * self.columns * k_slices
    }

    /// Whether a thread stores so few octets that it can hold their addends throughout.
    pub fn loads_addends_early(&self) -> bool {
        self.rows * self.columns <= 4 * 8 * self.threads
    }

    /// The lines of operand, each as long as a step is deep, that all threads together load.
    pub fn loaded_lines(&self) -> [usize; 2] {
        match self.variant {
            GemmVariant::Packed(Packed {
                grid, is_staged, ..
            }) => [
                self.rows * if is_staged { 1 } else { grid.across },
                self.columns * grid.down,
            ],
            _ => [self.rows, self.columns],
        }
    }

    pub fn tiles(&self, problem: &GemmProblem) -> usize {
        let tiles = problem.rows.div_ceil(self.rows) * problem.columns.div_ceil(self.columns);
        tiles.saturating_mul(problem.batches)
    }

    /// What the partial sums of splits take.
    fn scratch_bytes(&self, problem: &GemmProblem) -> usize {
        let parts = usize::from(self.split_k > 1) * self.split_k * self.tiles(problem);
        parts * self.rows * self.columns * size_of::<f32>()
    }

    pub fn steps(&self, problem: &GemmProblem) -> usize {
        problem.depth.div_ceil(self.depth * self.split_k)
    }

    /// What a thread needs for its sums, and for operands that it holds or has asked for.
    pub fn registers(&self, problem: &GemmProblem) -> usize {
        let [left, right] = self.loaded_lines();
        let halves = match self.variant {
            GemmVariant::Simt { .. } => 2 * (left + right),
            GemmVariant::Packed(packed) if packed.prefetches && self.steps(problem) > 1 => {
                2 * (left + right) - usize::from(packed.is_staged) * left
            }
            _ => left + right,
        };
        (self.sums() + halves * self.depth / 2).div_ceil(self.threads)
    }

    fn has_registers(&self, problem: &GemmProblem) -> bool {
        // Workgroups take registers in steps of four subgroups of 32.
        let available = (UNIT_REGISTERS / self.threads.next_multiple_of(128)).min(THREAD_REGISTERS);
        self.registers(problem) + BASE_REGISTERS <= available
    }

    pub fn shared_bytes(&self, problem: &GemmProblem) -> usize {
        let vectors = match self.variant {
            GemmVariant::Simt { k_slices, .. } => {
                let operands = (self.rows + self.columns) * (self.depth / 4 + 1);
                operands.max(usize::from(k_slices > 1) * self.sums() / 4)
            }
            GemmVariant::Coopmat(subgroups) => {
                let padded = |lines: usize, length: usize| lines * (length / 8 + 1);
                let right = match problem.right_along_depth {
                    true => padded(self.columns, self.depth),
                    false => padded(self.depth, self.columns),
                };
                let operands = subgroups.stages * (padded(self.rows, self.depth) + right);
                let fragment_rows = problem.fragment.map_or(0, |shape| shape.rows as usize);
                let band_rows = subgroups.grid.down * subgroups.band_fragments * fragment_rows;
                operands.max(subgroups.grid.k_slices * band_rows * (self.columns / 4 + 1))
            }
            GemmVariant::Packed(Packed {
                grid, is_staged, ..
            }) => {
                let stages = usize::from(is_staged) * 2 * self.rows * (self.depth / 8 + 1);
                stages.max(usize::from(grid.k_slices > 1) * self.sums() / 4)
            }
        };
        vectors * VECTOR_BYTES
    }
}

impl fmt::Display for GemmTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.variant {
            GemmVariant::Simt { .. } => "",
            GemmVariant::Coopmat(_) => "cooperative ",
            GemmVariant::Packed(packed) if packed.is_staged => "packed and staged ",
            GemmVariant::Packed(_) => "packed ",
        };
        let (rows, columns, depth) = (self.rows, self.columns, self.depth);
        write!(formatter, "{kind}{rows}x{columns}x{depth} tiles, ")?;
        match self.grid() {
            Some(SubgroupGrid {
                down,
                across,
                k_slices,
            }) => {
                write!(formatter, "{down}x{across}x{k_slices} subgroups")?;
            }
            None => write!(formatter, "{} threads", self.threads)?,
        }
        if let GemmVariant::Packed(Packed {
            prefetches: true, ..
        }) = self.variant
        {
            write!(formatter, ", ahead")?;
        }
        if self.split_k > 1 {
            write!(formatter, ", {} splits", self.split_k)?;
        }
        Ok(())
    }
}
