//! GEMM tilings, with split-K and sliced-K: the candidates for each shader, and which of them fit a
//! device. Autotuning times the best of them.

use std::fmt;

use itertools::iproduct;

use super::cost;
use crate::driver::{FragmentShape, Hardware};
use crate::kernel::FragmentLayout;
use crate::kernel::coopmat::VECTOR_BYTES;

const SPLIT_K_FACTORS: [usize; 9] = [1, 2, 3, 4, 6, 8, 9, 12, 16];
/// The most workgroups for each compute unit that split-K may lead to.
const MAX_SPLIT_WORKGROUPS: usize = 12;
/// How many times faster split-K must be, if its partial sums add to a module's memory.
const GAIN_WORTH_MEMORY: f64 = 2.0;
/// The 32-bit registers that a compute unit has, that one thread can have, and that it needs besides
/// those for sums and operands.
pub(super) const UNIT_REGISTERS: usize = 65536;
const THREAD_REGISTERS: usize = 256;
const BASE_REGISTERS: usize = 40;

/// A GEMM that is `batches` of `[rows, depth] x [depth, columns]`.
#[derive(Debug)]
pub(super) struct GemmProblem {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub element_bytes: usize,
    /// What is loaded for an element of the right operand, as a share of `element_bytes`.
    pub right_share: f64,
    pub right_along_depth: bool,
    /// The loads that eight neighbours of the left operand take.
    pub left_accesses: usize,
    /// Whether each of them has to find the pixel under a window's tap.
    pub is_windowed: bool,
    /// What the epilogue loads and stores for each element of the result.
    pub epilogue_bytes: usize,
    /// The bytes that the partial sums of split-K should keep to.
    pub scratch_budget: usize,
    pub allows_split_k: bool,
    /// Present if the GEMM is to run on cooperative matrices.
    pub fragment: Option<FragmentShape>,
}

/// One workgroup's share of a GEMM.
#[derive(Clone, Copy, Debug)]
pub(super) struct GemmTiling {
    pub rows: usize,
    pub columns: usize,
    /// The depth of one step.
    pub depth: usize,
    /// Split-K: the workgroups that divide the depth of one tile.
    pub split_k: usize,
    pub threads: usize,
    pub variant: GemmVariant,
}

/// The shader, and how it divides a tile within a workgroup. The shaders explain each field.
#[derive(Clone, Copy, Debug)]
pub(super) enum GemmVariant {
    Simt {
        rows: usize,
        vectors: usize,
        k_slices: usize,
    },
    Coopmat(Coopmat),
    Packed(Packed),
}

/// The subgroups along a tile's M, N and K. Those along K are sliced-K.
#[derive(Clone, Copy, Debug)]
pub(super) struct SubgroupGrid {
    pub m: usize,
    pub n: usize,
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

/// Rows, columns and depth of a tile; the rows and vectors of each thread; and K slices.
#[rustfmt::skip]
const SIMT_TILES: &[[usize; 6]] = &[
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

/// Rows, columns and depth of a tile; the subgroups along each of them; and stages.
#[rustfmt::skip]
const COOPMAT_TILES: &[[usize; 7]] = &[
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

/// The `count` tilings that the cost model expects to be fastest, best first. `fragment_layout` is
/// given if the right operand is packed for them.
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
        (Some(fragment), None) => (COOPMAT_TILES.iter())
            .map(|tile| GemmTiling::coopmat(*tile, fragment, problem, hardware))
            .filter(GemmTiling::loads_evenly)
            .collect(),
        (None, _) => SIMT_TILES.iter().map(GemmTiling::simt).collect(),
    };
    // The shaders keep one more word, for split-K.
    let fits = |tiling: &&GemmTiling| {
        tiling.shared_bytes(problem) < hardware.shared_bytes as usize
            && tiling.threads <= hardware.workgroup_threads as usize
    };
    // Split-K is for filling the device, and no split may be left without work.
    let divides = |tiling: &GemmTiling| {
        let steps = problem.depth.div_ceil(tiling.depth);
        let max_tiles = MAX_SPLIT_WORKGROUPS * hardware.compute_units as usize / tiling.split_k;
        tiling.split_k == 1
            || (problem.allows_split_k
                && tiling.tiles(problem) <= max_tiles
                && (tiling.split_k - 1) * tiling.steps(problem) < steps)
    };
    let cost = |tiling: &GemmTiling| {
        let cycles = cost::cycles(problem, tiling, hardware);
        match tiling.scratch_bytes(problem) > problem.scratch_budget {
            true => (cycles * GAIN_WORTH_MEMORY) as u64,
            false => cycles as u64,
        }
    };
    let mut tilings: Vec<_> = iproduct!(tiles.iter().filter(fits), SPLIT_K_FACTORS)
        .map(|(tiling, split_k)| GemmTiling { split_k, ..*tiling })
        .filter(|tiling| divides(tiling) && (hardware.is_software || tiling.has_registers(problem)))
        .map(|tiling| (cost(&tiling), tiling))
        .collect();
    tilings.sort_by_key(|&(cost, _)| cost);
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
    let extents = |size: usize, unit: usize, units: &[usize]| {
        let pairs = iproduct!(units, COUNTS).map(|(units, count)| (units * unit, count));
        Vec::from_iter(pairs.filter(|(extent, count)| extent * count < (2 * size).max(unit + 1)))
    };
    let (fragment_rows, block) = (fragment.rows as usize, fragment_layout.block());
    let mut tilings = Vec::new();
    for ((rows, m), (columns, n), (depth, k_slices)) in iproduct!(
        extents(problem.rows, fragment_rows, &[1, 2, 3, 4, 6, 8]),
        extents(problem.columns, block, &[1, 2, 3]),
        extents(problem.depth, block, &[1, 2, 3, 4, 6])
    ) {
        let subgroups = m * n * k_slices;
        if !COUNTS.contains(&subgroups) || m.max(n) > 8 {
            continue;
        }
        for (is_staged, prefetches) in iproduct!([false, true], [false, true]) {
            let grid = SubgroupGrid { m, n, k_slices };
            let tiling = GemmTiling {
                rows: rows * m,
                columns: columns * n,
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
                && n > 1
                && tiling.threads.is_multiple_of(tiling.depth / 8);
            if can_stage || !is_staged {
                tilings.push(tiling);
            }
        }
    }
    tilings
}

impl GemmTiling {
    fn simt(&[rows, columns, depth, thread_rows, vectors, k_slices]: &[usize; 6]) -> Self {
        Self {
            rows,
            columns,
            depth,
            split_k: 1,
            threads: rows / thread_rows * columns / (4 * vectors) * k_slices,
            variant: GemmVariant::Simt {
                rows: thread_rows,
                vectors,
                k_slices,
            },
        }
    }

    fn coopmat(
        tile: [usize; 7],
        fragment: FragmentShape,
        problem: &GemmProblem,
        hardware: &Hardware,
    ) -> Self {
        let [rows, columns, depth, m, n, k_slices, stages] = tile;
        let with_band = |band_fragments| Self {
            rows,
            columns,
            depth,
            split_k: 1,
            threads: m * n * k_slices * hardware.subgroup_size as usize,
            variant: GemmVariant::Coopmat(Coopmat {
                grid: SubgroupGrid { m, n, k_slices },
                stages,
                band_fragments,
            }),
        };
        // The whole tile is one band if it fits, and if that is no more than a few vectors a thread.
        let whole = with_band(rows / m / fragment.rows as usize);
        let is_small = rows * columns <= 4 * 8 * whole.threads;
        match is_small && whole.shared_bytes(problem) < hardware.shared_bytes as usize {
            true => whole,
            false => with_band(1),
        }
    }

    /// `gemm_coopmat.comp` gives each thread one place along the lines of a tile.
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

    /// Whether a thread stores so few vectors that it can hold the epilogue's inputs throughout.
    pub fn preloads_epilogue(&self) -> bool {
        self.rows * self.columns <= 4 * 8 * self.threads
    }

    /// The lines of operand, each as long as a step is deep, that all threads together load.
    pub fn loaded_lines(&self) -> [usize; 2] {
        match self.variant {
            GemmVariant::Packed(Packed {
                grid, is_staged, ..
            }) => [
                self.rows * if is_staged { 1 } else { grid.n },
                self.columns * grid.m,
            ],
            _ => [self.rows, self.columns],
        }
    }

    pub fn tiles(&self, problem: &GemmProblem) -> usize {
        let tiles = problem.rows.div_ceil(self.rows) * problem.columns.div_ceil(self.columns);
        tiles.saturating_mul(problem.batches)
    }

    /// What the partial sums of split-K take.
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
        let right = (right as f64 * problem.right_share) as usize;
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
                let band_rows = subgroups.grid.m * subgroups.band_fragments * fragment_rows;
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
        let (rows, columns, depth) = (self.rows, self.columns, self.depth);
        write!(formatter, "{rows}x{columns}x{depth} tiles, ")?;
        match self.grid() {
            Some(SubgroupGrid { m, n, k_slices }) => {
                write!(formatter, "{m}x{n}x{k_slices} subgroups")?;
            }
            None => write!(formatter, "{} threads", self.threads)?,
        }
        if let GemmVariant::Packed(packed) = self.variant {
            if packed.is_staged {
                write!(formatter, ", staged")?;
            }
            if packed.prefetches {
                write!(formatter, ", prefetch")?;
            }
        }
        if self.split_k > 1 {
            write!(formatter, ", split-K {}", self.split_k)?;
        }
        Ok(())
    }
}
