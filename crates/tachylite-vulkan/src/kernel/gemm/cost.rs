//! A rough model of how long a tiled product takes, in cycles of one compute unit.
//!
//! It has only to rank tilings. A unit holds as many workgroups at once as its registers and shared
//! memory allow. The product then takes either the time for which they keep the unit busy, or that
//! for which one wave of them after another waits on its own chain of loads and arithmetic,
//! whichever is longer.
//!
//! The costs are fitted to the times of some thousands of tilings on an H200.

use super::tiling::{Coopmat, GemmProblem, GemmTiling, GemmVariant, UNIT_REGISTERS};
use crate::driver::Hardware;

/// What things cost under one shader. A vector is eight elements of an operand.
struct Costs {
    /// The cycles for which the unit is busy with a multiply-add; with a vector that is loaded for
    /// the left or the right or read from shared memory; and with finding a window's tap for one, or
    /// each further access that it takes.
    multiply_add: f64,
    left: f64,
    right: f64,
    shared: f64,
    window: f64,
    access: f64,
    /// The same for a byte of distinct operands, of the epilogue, and of a partial sum; and for a sum
    /// that slices exchange.
    operand_byte: f64,
    epilogue_byte: f64,
    partial_byte: f64,
    layout: f64,
    /// The cycles that a subgroup waits for one of its own multiply-adds, and a thread for issuing a
    /// load and for finding its tap.
    own_multiply_add: f64,
    own_load: f64,
    own_window: f64,
    /// The waits of a step for memory, and for each further block that is not fetched ahead; at a
    /// barrier, for each subgroup; and for adding up slices or splits.
    latency: f64,
    block_latency: f64,
    barrier: f64,
    k_slices: f64,
    split_k: f64,
    /// How much of a step's work can be done while the next step's loads are under way: if they go
    /// straight into fragments, and if through shared memory.
    hidden: f64,
    staged_hidden: f64,
    /// Fetching the code for each of a thread's loads and results, which runs from a cold cache.
    code: f64,
    /// Storing each of a thread's results while no other workgroup is there to use the unit.
    alone: f64,
    /// What a thread needs besides its sums and operands.
    registers: f64,
    /// The share by which a workgroup is slower if it is large, or does not divide among schedulers.
    uneven: f64,
}

const PACKED: Costs = Costs {
    multiply_add: 0.0008,
    left: 0.24,
    right: 0.12,
    shared: 0.11,
    window: 0.069,
    access: 0.068,
    operand_byte: 0.017,
    epilogue_byte: 0.025,
    partial_byte: 0.042,
    layout: 0.1,
    own_multiply_add: 0.0016,
    own_load: 26.0,
    own_window: 48.0,
    latency: 600.0,
    block_latency: 6.5,
    barrier: 60.0,
    k_slices: 530.0,
    split_k: 4800.0,
    hidden: 0.44,
    staged_hidden: 0.67,
    code: 26.0,
    alone: 14.0,
    registers: 32.0,
    uneven: 0.024,
};

const SUBGROUPS: Costs = Costs {
    multiply_add: 0.0014,
    left: 0.79,
    right: 0.11,
    shared: 0.0083,
    window: 0.04,
    access: 0.12,
    operand_byte: 0.027,
    epilogue_byte: 0.0073,
    partial_byte: 0.048,
    layout: 0.019,
    own_multiply_add: 0.00069,
    own_load: 8.6,
    own_window: 35.0,
    latency: 850.0,
    block_latency: 100.0,
    barrier: 7.7,
    k_slices: 45.0,
    split_k: 2500.0,
    hidden: 1.0,
    staged_hidden: 1.0,
    code: 39.0,
    alone: 25.0,
    registers: 74.0,
    uneven: 0.05,
};

const THREADS: Costs = Costs {
    multiply_add: 0.0093,
    left: 0.017,
    right: 0.0071,
    shared: 0.97,
    window: 0.044,
    access: 0.031,
    operand_byte: 0.0047,
    epilogue_byte: 0.059,
    partial_byte: 0.076,
    layout: 0.15,
    own_multiply_add: 0.06,
    own_load: 6.9,
    own_window: 90.0,
    latency: 890.0,
    block_latency: 100.0,
    barrier: 7.5,
    k_slices: 96.0,
    split_k: 3600.0,
    hidden: 1.0,
    staged_hidden: 1.0,
    code: 160.0,
    alone: 5.0,
    registers: 81.0,
    uneven: 0.05,
};

/// What a unit has besides registers: shared memory, and room for threads and workgroups.
const UNIT_SHARED_BYTES: f64 = 228e3;
const UNIT_THREADS: f64 = 2048.0;
const UNIT_WORKGROUPS: f64 = 32.0;
/// A unit's subgroups are dealt to this many schedulers, each with its own registers and arithmetic.
const SCHEDULERS: f64 = 4.0;
/// One unit's share of what the device's memory delivers in a cycle.
const MEMORY_BYTES: f64 = 15.0;
/// How far a count of registers may be off. A tiling that only just fills the device in one wave
/// takes two if it gets a few more.
const REGISTER_DOUBT: f64 = 8.0;
/// About how often a windowed product reads each element of its input.
const WINDOW_OVERLAP: f64 = 6.0;

/// A tiling's quantities for one workgroup. Vectors are counted for one step.
struct Workgroup {
    costs: &'static Costs,
    area: f64,
    threads: f64,
    subgroups: f64,
    depth: f64,
    steps: f64,
    left: f64,
    right: f64,
    shared: f64,
    accesses: f64,
    windows: f64,
    is_staged: bool,
    prefetches: bool,
}

pub(super) fn cycles(problem: &GemmProblem, tiling: &GemmTiling, hardware: &Hardware) -> f64 {
    let workgroup = Workgroup::new(problem, tiling, hardware);
    let doubts = [-REGISTER_DOUBT, REGISTER_DOUBT];
    let outcomes = doubts.map(|doubt| cycles_with(&workgroup, problem, tiling, hardware, doubt));
    f64::midpoint(outcomes[0], outcomes[1])
}

/// The cycles if the driver gives a thread `doubt` more registers than expected.
fn cycles_with(
    workgroup: &Workgroup,
    problem: &GemmProblem,
    tiling: &GemmTiling,
    hardware: &Hardware,
    doubt: f64,
) -> f64 {
    let units = f64::from(hardware.compute_units);
    let share = tiling.tiles(problem) as f64 * tiling.split_k as f64 / units;
    let resident = workgroup.resident(problem, tiling, doubt).min(share.ceil());
    let waves = (share.ceil() / resident).ceil();
    // The last workgroups run with less company, and so a little faster.
    let per_unit = (0.8 * share.ceil() + 0.2 * share).max(1.0);

    let Workgroup {
        costs,
        area,
        threads,
        steps,
        ..
    } = *workgroup;
    let is_doubled =
        matches!(tiling.variant, GemmVariant::Packed(packed) if packed.prefetches) && steps > 1.0;
    let loads = workgroup.accesses + workgroup.windows + workgroup.right;
    let code = (area + loads + when(is_doubled, loads)) / threads * costs.code;
    let alone = waves * area / threads / resident * costs.alone;
    let overlapping = [
        per_unit * workgroup.busy(problem, tiling, resident),
        waves * workgroup.chain(tiling),
        least_bytes(problem) / units / MEMORY_BYTES,
    ];
    let is_even = [1.0, 2.0, 4.0, 8.0].contains(&workgroup.subgroups);
    (overlapped(overlapping) + code + alone) * (1.0 + when(!is_even, costs.uneven))
}

impl Workgroup {
    fn new(problem: &GemmProblem, tiling: &GemmTiling, hardware: &Hardware) -> Self {
        let (rows, columns) = (tiling.rows, tiling.columns);
        let (costs, shared_lines, is_staged, prefetches) = match tiling.variant {
            GemmVariant::Simt {
                rows: own,
                quads,
                k_slices,
            } => {
                let reads = tiling.threads / k_slices * (own + 4 * quads) / 8;
                (&THREADS, reads + rows + columns, true, true)
            }
            GemmVariant::Coopmat(Coopmat { grid, .. }) => {
                let lines = rows * (grid.across + 1) + columns * (grid.down + 1);
                (&SUBGROUPS, lines, true, true)
            }
            GemmVariant::Packed(packed) => {
                let lines = usize::from(packed.is_staged) * rows * (packed.grid.across + 1);
                (&PACKED, lines, packed.is_staged, packed.prefetches)
            }
        };
        let vectors = |lines: usize| (lines * tiling.depth) as f64 / 8.0;
        let [left, right] = tiling.loaded_lines().map(vectors);
        Self {
            costs,
            area: (rows * columns) as f64,
            threads: tiling.threads as f64,
            subgroups: tiling.threads.div_ceil(hardware.subgroup_size as usize) as f64,
            depth: tiling.depth as f64,
            steps: tiling.steps(problem) as f64,
            left,
            right,
            shared: vectors(shared_lines),
            accesses: left * problem.left_accesses as f64,
            windows: when(problem.is_windowed, left),
            is_staged,
            prefetches,
        }
    }

    /// How many of these a unit holds at once.
    fn resident(&self, problem: &GemmProblem, tiling: &GemmTiling, doubt: f64) -> f64 {
        let coordinates = 2.0 * (self.windows / self.threads).min(8.0);
        let registers =
            self.costs.registers + tiling.registers(problem) as f64 + coordinates + doubt;
        let width = self.threads / self.subgroups;
        let per_subgroup = (registers.min(255.0) / 8.0).ceil() * 8.0 * width;
        let subgroups = (UNIT_REGISTERS as f64 / SCHEDULERS / per_subgroup).floor() * SCHEDULERS;
        let by_threads = (subgroups * width).min(UNIT_THREADS) / self.threads;
        let by_memory = UNIT_SHARED_BYTES / (tiling.shared_bytes(problem) + 1024) as f64;
        let resident = by_threads.min(by_memory).floor();
        resident.clamp(1.0, UNIT_WORKGROUPS)
    }

    /// The time for which it keeps the unit from serving the other `resident` ones.
    fn busy(&self, problem: &GemmProblem, tiling: &GemmTiling, resident: f64) -> f64 {
        let Self {
            costs, area, depth, ..
        } = *self;
        let per_scheduler = resident * self.subgroups / SCHEDULERS;
        let imbalance = per_scheduler.ceil() / per_scheduler;
        let loading = self.left * costs.left
            + self.right * costs.right
            + self.shared * costs.shared
            + self.windows * costs.window
            + (self.accesses - self.left) * costs.access;
        let operand_bytes = ((tiling.rows + tiling.columns) * problem.element_bytes) as f64 * depth;
        let step = overlapped([
            area * depth * costs.multiply_add * imbalance,
            loading,
            operand_bytes * costs.operand_byte,
        ]);
        let (sums, split_k) = (tiling.sums() as f64, tiling.split_k as f64);
        self.steps * step
            + area * problem.epilogue_bytes as f64 / split_k * costs.epilogue_byte
            + when(sums > area, sums * costs.layout)
            + when(split_k > 1.0, 8.0 * area * costs.partial_byte)
    }

    /// The time that it takes with the unit to itself.
    fn chain(&self, tiling: &GemmTiling) -> f64 {
        let Self {
            costs,
            area,
            depth,
            steps,
            ..
        } = *self;
        let issuing =
            (self.accesses + self.right) * costs.own_load + self.windows * costs.own_window;
        let work = area * depth / self.subgroups * costs.own_multiply_add
            + issuing / self.threads
            + when(self.is_staged, self.subgroups * costs.barrier);
        let hidden = if self.is_staged {
            costs.staged_hidden
        } else {
            costs.hidden
        };
        let k_slices = tiling.sums() as f64 / area;
        let further_blocks = when(
            !self.prefetches && !self.is_staged,
            depth / k_slices / 32.0 - 1.0,
        );
        steps * (costs.latency + further_blocks.max(0.0) * costs.block_latency + work)
            - when(
                self.prefetches,
                (steps - 1.0) * work.min(costs.latency) * hidden,
            )
            + when(k_slices > 1.0, costs.k_slices)
            + when(tiling.split_k > 1, costs.split_k)
    }
}

/// What must come from and go to the device's memory under any tiling.
fn least_bytes(problem: &GemmProblem) -> f64 {
    let sizes = [
        problem.batches,
        problem.rows,
        problem.columns,
        problem.depth,
    ];
    let [batches, rows, columns, depth] = sizes.map(|size| size as f64);
    let overlap = when(problem.is_windowed, WINDOW_OVERLAP).max(1.0);
    let operands = (rows / overlap + columns) * depth * problem.element_bytes as f64;
    batches * (operands + rows * columns * problem.epilogue_bytes as f64)
}

/// Nearly the largest of some times that overlap, but not perfectly.
fn overlapped(times: [f64; 3]) -> f64 {
    times.iter().map(|time| time.powi(3)).sum::<f64>().cbrt()
}

fn when(condition: bool, amount: f64) -> f64 {
    if condition { amount } else { 0.0 }
}
