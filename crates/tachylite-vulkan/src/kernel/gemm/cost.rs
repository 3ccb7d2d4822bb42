//! A cost model for tiled GEMMs, in cycles of one compute unit.
//!
//! It has only to rank tilings. Occupancy is the number of workgroups that a unit's registers and
//! shared memory hold at once. A GEMM then takes the longer of two times: that for which they keep
//! the unit busy, and the latency of one wave of them after another.
//!
//! The costs are fitted to the times of some thousands of tilings on an H200.

use super::tiling::{Coopmat, GemmProblem, GemmTiling, GemmVariant, UNIT_REGISTERS};
use crate::driver::Hardware;

/// The costs of one shader, in cycles. A vector is eight elements of an operand.
struct Costs {
    /// The unit's time for a multiply-add; for a vector loaded for the left or the right operand,
    /// or read from shared memory; for finding its window's tap; and for each further access that
    /// it takes.
    multiply_add: f64,
    left: f64,
    right: f64,
    shared: f64,
    window: f64,
    access: f64,
    /// The same for a byte of distinct operands, of the epilogue, and of a split-K partial sum; and
    /// for a sum that K slices add up.
    operand_byte: f64,
    epilogue_byte: f64,
    partial_byte: f64,
    slice_sum: f64,
    /// A subgroup's wait for one of its multiply-adds, and a thread's for issuing a load and for
    /// finding its tap.
    multiply_add_latency: f64,
    load_latency: f64,
    window_latency: f64,
    /// A step's wait for memory, and for each further block that is not prefetched; at a barrier,
    /// for each subgroup; and for the reductions of sliced-K and of split-K.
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
    instruction_fetch: f64,
    /// Storing each of a thread's results while no other workgroup is there to use the unit.
    exposed_store: f64,
    /// The registers that a thread needs besides its accumulators and operands.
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
    slice_sum: 0.1,
    multiply_add_latency: 0.0016,
    load_latency: 26.0,
    window_latency: 48.0,
    latency: 600.0,
    block_latency: 6.5,
    barrier: 60.0,
    k_slices: 530.0,
    split_k: 4800.0,
    hidden: 0.44,
    staged_hidden: 0.67,
    instruction_fetch: 26.0,
    exposed_store: 14.0,
    registers: 32.0,
    uneven: 0.024,
};

const COOPMAT: Costs = Costs {
    multiply_add: 0.0014,
    left: 0.79,
    right: 0.11,
    shared: 0.0083,
    window: 0.04,
    access: 0.12,
    operand_byte: 0.027,
    epilogue_byte: 0.0073,
    partial_byte: 0.048,
    slice_sum: 0.019,
    multiply_add_latency: 0.00069,
    load_latency: 8.6,
    window_latency: 35.0,
    latency: 850.0,
    block_latency: 100.0,
    barrier: 7.7,
    k_slices: 45.0,
    split_k: 2500.0,
    hidden: 1.0,
    staged_hidden: 1.0,
    instruction_fetch: 39.0,
    exposed_store: 25.0,
    registers: 74.0,
    uneven: 0.05,
};

const SIMT: Costs = Costs {
    multiply_add: 0.0093,
    left: 0.017,
    right: 0.0071,
    shared: 0.97,
    window: 0.044,
    access: 0.031,
    operand_byte: 0.0047,
    epilogue_byte: 0.059,
    partial_byte: 0.076,
    slice_sum: 0.15,
    multiply_add_latency: 0.06,
    load_latency: 6.9,
    window_latency: 90.0,
    latency: 890.0,
    block_latency: 100.0,
    barrier: 7.5,
    k_slices: 96.0,
    split_k: 3600.0,
    hidden: 1.0,
    staged_hidden: 1.0,
    instruction_fetch: 160.0,
    exposed_store: 5.0,
    registers: 81.0,
    uneven: 0.05,
};

/// What a unit has besides registers: shared memory, and room for threads and workgroups.
const UNIT_SHARED_BYTES: f64 = 228e3;
const UNIT_THREADS: f64 = 2048.0;
const UNIT_WORKGROUPS: f64 = 32.0;
/// A unit's subgroups are divided among this many schedulers, each with its own registers and
/// arithmetic.
const SCHEDULERS: f64 = 4.0;
/// One unit's share of what the device's memory delivers in a cycle.
const MEMORY_BYTES: f64 = 15.0;
/// How far a count of registers may be off. A tiling that only just fills the device in one wave
/// takes two if it gets a few more.
const REGISTER_ERROR: f64 = 8.0;
/// About how often a convolution reads each element of its input.
const WINDOW_OVERLAP: f64 = 6.0;

/// What dequantising a vector into fragments takes of a unit's time, and of its thread's.
const DEQUANTIZE: f64 = 0.12;
const DEQUANTIZE_LATENCY: f64 = 60.0;

/// The work of one workgroup. Vectors are counted for one step.
struct WorkgroupLoad {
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
    dequantized: f64,
    is_staged: bool,
    prefetches: bool,
}

pub(super) fn cycles(problem: &GemmProblem, tiling: &GemmTiling, hardware: &Hardware) -> f64 {
    let workgroup = WorkgroupLoad::new(problem, tiling, hardware);
    let errors = [-REGISTER_ERROR, REGISTER_ERROR];
    let outcomes = errors.map(|error| cycles_with(&workgroup, problem, tiling, hardware, error));
    f64::midpoint(outcomes[0], outcomes[1])
}

/// The cycles if the driver gives a thread `error` more registers than expected.
fn cycles_with(
    workgroup: &WorkgroupLoad,
    problem: &GemmProblem,
    tiling: &GemmTiling,
    hardware: &Hardware,
    error: f64,
) -> f64 {
    let units = f64::from(hardware.compute_units);
    let share = tiling.tiles(problem) as f64 * tiling.split_k as f64 / units;
    let occupancy = workgroup
        .occupancy(problem, tiling, error)
        .min(share.ceil());
    let waves = (share.ceil() / occupancy).ceil();
    // The last wave is partial, and so runs a little faster.
    let per_unit = (0.8 * share.ceil() + 0.2 * share).max(1.0);

    let WorkgroupLoad {
        costs,
        area,
        threads,
        steps,
        ..
    } = *workgroup;
    let is_double_buffered =
        matches!(tiling.variant, GemmVariant::Packed(packed) if packed.prefetches) && steps > 1.0;
    let loads = workgroup.accesses + workgroup.windows + workgroup.right;
    let instruction_fetch =
        (area + loads + when(is_double_buffered, loads)) / threads * costs.instruction_fetch;
    let exposed_store = waves * area / threads / occupancy * costs.exposed_store;
    let overlapping = [
        per_unit * workgroup.busy_cycles(problem, tiling, occupancy),
        waves * workgroup.latency(tiling),
        least_bytes(problem) / units / MEMORY_BYTES,
    ];
    let is_even = [1.0, 2.0, 4.0, 8.0].contains(&workgroup.subgroups);
    (overlapped(overlapping) + instruction_fetch + exposed_store)
        * (1.0 + when(!is_even, costs.uneven))
}

impl WorkgroupLoad {
    fn new(problem: &GemmProblem, tiling: &GemmTiling, hardware: &Hardware) -> Self {
        let (rows, columns) = (tiling.rows, tiling.columns);
        let (costs, shared_lines, is_staged, prefetches) = match tiling.variant {
            GemmVariant::Simt {
                rows: thread_rows,
                vectors,
                k_slices,
            } => {
                let reads = tiling.threads / k_slices * (thread_rows + 4 * vectors) / 8;
                (&SIMT, reads + rows + columns, true, true)
            }
            GemmVariant::Coopmat(Coopmat { grid, .. }) => {
                let lines = rows * (grid.n + 1) + columns * (grid.m + 1);
                (&COOPMAT, lines, true, true)
            }
            GemmVariant::Packed(packed) => {
                let lines = usize::from(packed.is_staged) * rows * (packed.grid.n + 1);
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
            dequantized: when(problem.right_share < 1.0, right),
            is_staged,
            prefetches,
        }
    }

    /// The workgroups that a unit holds at once.
    fn occupancy(&self, problem: &GemmProblem, tiling: &GemmTiling, error: f64) -> f64 {
        let coordinates = 2.0 * (self.windows / self.threads).min(8.0);
        let registers =
            self.costs.registers + tiling.registers(problem) as f64 + coordinates + error;
        let subgroup_size = self.threads / self.subgroups;
        let per_subgroup = (registers.min(255.0) / 8.0).ceil() * 8.0 * subgroup_size;
        let subgroups = (UNIT_REGISTERS as f64 / SCHEDULERS / per_subgroup).floor() * SCHEDULERS;
        let by_threads = (subgroups * subgroup_size).min(UNIT_THREADS) / self.threads;
        let by_memory = UNIT_SHARED_BYTES / (tiling.shared_bytes(problem) + 1024) as f64;
        let occupancy = by_threads.min(by_memory).floor();
        occupancy.clamp(1.0, UNIT_WORKGROUPS)
    }

    /// The time for which it keeps the unit from serving the other resident workgroups.
    fn busy_cycles(&self, problem: &GemmProblem, tiling: &GemmTiling, occupancy: f64) -> f64 {
        let Self {
            costs, area, depth, ..
        } = *self;
        let per_scheduler = occupancy * self.subgroups / SCHEDULERS;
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
        self.steps * (step + self.dequantized * DEQUANTIZE)
            + area * problem.epilogue_bytes as f64 / split_k * costs.epilogue_byte
            + when(sums > area, sums * costs.slice_sum)
            + when(split_k > 1.0, 8.0 * area * costs.partial_byte)
    }

    /// The time that it takes with the unit to itself.
    fn latency(&self, tiling: &GemmTiling) -> f64 {
        let Self {
            costs,
            area,
            depth,
            steps,
            ..
        } = *self;
        let issuing =
            (self.accesses + self.right) * costs.load_latency + self.windows * costs.window_latency;
        let work = area * depth / self.subgroups * costs.multiply_add_latency
            + (issuing + self.dequantized * DEQUANTIZE_LATENCY) / self.threads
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
    let operands =
        (rows / overlap + columns * problem.right_share) * depth * problem.element_bytes as f64;
    batches * (operands + rows * columns * problem.epilogue_bytes as f64)
}

/// Nearly the largest of some times that overlap, but not perfectly.
fn overlapped(times: [f64; 3]) -> f64 {
    times.iter().map(|time| time.powi(3)).sum::<f64>().cbrt()
}

fn when(condition: bool, amount: f64) -> f64 {
    if condition { amount } else { 0.0 }
}
