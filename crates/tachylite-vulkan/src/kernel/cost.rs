//! A rough model of how long a tiled product takes, in cycles of one compute unit.
//!
//! It has only to rank tilings. A unit holds as many workgroups at once as its registers and shared
//! memory allow. The product then takes either the time for which they keep the unit busy, or that
//! for which one wave of them after another waits on its own chain of loads and arithmetic,
//! whichever is longer.

use super::tiling::{Inner, Problem, Tiling, UNIT_REGISTERS};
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
    exchange: f64,
    /// The cycles that a subgroup waits for one of its own multiply-adds, and a thread for issuing a
    /// load, finding its tap, and storing a result.
    own_multiply_add: f64,
    own_load: f64,
    own_window: f64,
    own_store: f64,
    /// The waits for memory, for a barrier, and for adding up slices or splits.
    latency: f64,
    barrier: f64,
    slices: f64,
    splits: f64,
    /// Fetching the code for each of a thread's loads and results, which runs from a cold cache.
    code: f64,
    /// What a thread needs besides its sums and operands.
    registers: f64,
}

const PACKED: Costs = Costs {
    multiply_add: 1.0 / 900.0,
    left: 0.25,
    right: 0.08,
    shared: 0.12,
    window: 0.08,
    access: 0.1,
    operand_byte: 1.0 / 60.0,
    epilogue_byte: 1.0 / 39.0,
    partial_byte: 1.0 / 16.0,
    exchange: 0.2,
    own_multiply_add: 1.0 / 200.0,
    own_load: 16.0,
    own_window: 17.0,
    own_store: 16.0,
    latency: 400.0,
    barrier: 60.0,
    slices: 120.0,
    splits: 2850.0,
    code: 25.0,
    registers: 36.0,
};

const SUBGROUPS: Costs = Costs {
    right: 0.25,
    latency: 700.0,
    ..PACKED
};

const THREADS: Costs = Costs {
    multiply_add: 1.0 / 100.0,
    own_multiply_add: 1.0 / 20.0,
    right: 0.3,
    left: 0.3,
    latency: 700.0,
    ..PACKED
};

/// What a unit has besides registers: shared memory, and room for subgroups and workgroups.
const UNIT_SHARED_BYTES: f64 = 100e3;
const UNIT_THREADS: f64 = 2048.0;
const UNIT_WORKGROUPS: f64 = 32.0;
/// A unit's subgroups are dealt to this many schedulers, each with registers and arithmetic of its own.
const SCHEDULERS: f64 = 4.0;

/// Nearly the largest of some times that overlap, but not perfectly.
fn overlapped<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(3)).sum::<f64>().cbrt()
}

pub(super) fn cycles(problem: &Problem, tiling: &Tiling, hardware: &Hardware) -> f64 {
    let (rows, columns) = (tiling.rows, tiling.columns);
    let (costs, shared_lines, is_staged, is_ahead) = match tiling.inner {
        Inner::Threads { rows: own, quads } => {
            let reads = tiling.threads * (own + 4 * quads) / 8;
            (&THREADS, reads + rows + columns, true, true)
        }
        Inner::Subgroups(subgroups) => {
            let team = subgroups.team;
            let lines = rows * (team.across + 1) + columns * (team.down + 1);
            (&SUBGROUPS, lines, true, true)
        }
        Inner::Packed(packed) => {
            let lines = usize::from(packed.is_staged) * rows * (packed.team.across + 1);
            (&PACKED, lines, packed.is_staged, packed.is_ahead)
        }
    };
    let when = |condition: bool, cycles: f64| if condition { cycles } else { 0.0 };
    let (area, threads) = ((rows * columns) as f64, tiling.threads as f64);
    let (depth, steps) = (tiling.depth as f64, tiling.steps(problem) as f64);
    let (splits, sums) = (tiling.splits as f64, tiling.sums() as f64);
    let subgroups = (threads / f64::from(hardware.subgroup_size)).ceil();
    let [left, right] = tiling
        .loaded_lines()
        .map(|lines| lines as f64 * depth / 8.0);
    let (accesses, windows) = (
        left * problem.left_accesses as f64,
        when(problem.is_windowed, left),
    );

    let share = tiling.tiles(problem) as f64 * splits / f64::from(hardware.compute_units);
    let registers =
        costs.registers + tiling.registers(problem) as f64 + 2.0 * (windows / threads).min(8.0);
    let resident = resident(problem, tiling, hardware, registers).min(share.ceil());
    let imbalance =
        (resident * subgroups / SCHEDULERS).ceil() * SCHEDULERS / (resident * subgroups);

    let busy_step = overlapped([
        area * depth * costs.multiply_add * imbalance,
        left * costs.left
            + right * costs.right
            + shared_lines as f64 * depth / 8.0 * costs.shared
            + windows * costs.window
            + (accesses - left) * costs.access,
        ((rows + columns) * problem.element_bytes) as f64 * depth * costs.operand_byte,
    ]);
    let busy = steps * busy_step
        + area * problem.epilogue_bytes as f64 / splits * costs.epilogue_byte
        + when(sums > area, sums * costs.exchange)
        + when(splits > 1.0, 8.0 * area * costs.partial_byte);

    let own_step = area * depth / subgroups * costs.own_multiply_add
        + ((accesses + right) * costs.own_load + windows * costs.own_window) / threads
        + when(is_staged, costs.barrier);
    let hidden = when(is_ahead, (steps - 1.0) * own_step.min(costs.latency));
    let chain = steps * (costs.latency + own_step) - hidden
        + area / threads * costs.own_store * (1.0 + when(splits > 1.0, splits / 2.0))
        + when(sums > area, costs.slices)
        + when(splits > 1.0, costs.splits);

    // The last workgroups run with less company, and so a little faster.
    let per_unit = (0.8 * share.ceil() + 0.2 * share).max(1.0);
    let waves = (share.ceil() / resident).ceil();
    let code = (area + accesses + windows + right) / threads * costs.code;
    overlapped([per_unit * busy, waves * chain]) + code
}

/// The workgroups that a unit holds at once, if each thread needs so many registers.
fn resident(problem: &Problem, tiling: &Tiling, hardware: &Hardware, registers: f64) -> f64 {
    let lanes = f64::from(hardware.subgroup_size);
    let per_subgroup = (registers.min(255.0) / 8.0).ceil() * 8.0 * lanes;
    let subgroups = (UNIT_REGISTERS as f64 / SCHEDULERS / per_subgroup).floor() * SCHEDULERS;
    let by_threads = (subgroups * lanes).min(UNIT_THREADS) / tiling.threads as f64;
    let by_memory = UNIT_SHARED_BYTES / (tiling.shared_bytes(problem) + 1024) as f64;
    by_threads
        .min(by_memory)
        .floor()
        .clamp(1.0, UNIT_WORKGROUPS)
}
