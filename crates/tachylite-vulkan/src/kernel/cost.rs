//! A rough model of how long a tiled product takes, in cycles of one compute unit.
//!
//! It has only to rank tilings. A unit holds several workgroups at once, so a step takes either the
//! latency of one workgroup's loads or the time that all of them keep the unit's busiest resource
//! occupied, whichever is longer.

use super::tiling::{Inner, Problem, Tiling};
use crate::driver::Hardware;

/// From issuing a load to having its data.
const LOAD_LATENCY: f64 = 700.0;
/// Publishing partial sums, counting the arrival and reading them back: three round trips.
const SPLIT_LATENCY: f64 = 3000.0;
/// What one unit moves in a cycle.
const MEMORY_BYTES: f64 = 40.0;
const SHARED_BYTES: f64 = 128.0;
/// Multiply-adds of one unit in a cycle.
const THREAD_RATE: f64 = 100.0;
const FRAGMENT_RATE: f64 = 1024.0;
/// The 32-bit registers of one unit, and what a thread needs besides its sums and loads.
const REGISTERS: usize = 65536;
const BASE_REGISTERS: usize = 48;

pub(super) fn cycles(problem: &Problem, tiling: &Tiling, hardware: &Hardware) -> f64 {
    let tiles = problem.batches as f64
        * problem.rows.div_ceil(tiling.rows) as f64
        * problem.columns.div_ceil(tiling.columns) as f64;
    let per_unit = (tiles * tiling.splits as f64 / f64::from(hardware.compute_units)).ceil();
    let steps = problem.depth.div_ceil(tiling.depth * tiling.splits) as f64;
    let (area, edge) = (tiling.rows * tiling.columns, tiling.rows + tiling.columns);
    let loaded_bytes = edge * tiling.depth * problem.element_bytes;

    let (rate, shared_bytes, sums) = match tiling.inner {
        Inner::Threads { rows, quads } => {
            let reads = tiling.threads * (rows + 4 * quads) * tiling.depth;
            (THREAD_RATE, 4 * edge * tiling.depth + 2 * reads, area)
        }
        Inner::Subgroups(subgroups) => {
            let reads = tiling.rows * subgroups.across + tiling.columns * subgroups.down;
            (
                FRAGMENT_RATE,
                loaded_bytes + 2 * reads * tiling.depth,
                area * subgroups.slices,
            )
        }
    };
    let registers = BASE_REGISTERS * tiling.threads + sums + loaded_bytes / 4;
    let resident = ((REGISTERS / registers).max(1) as f64).min(per_unit);

    let computing = ((area * tiling.depth) as f64 / rate).max(shared_bytes as f64 / SHARED_BYTES);
    let loading = loaded_bytes as f64 / MEMORY_BYTES;
    let mut storing = (8 * sums) as f64 / SHARED_BYTES + (2 * area) as f64 / MEMORY_BYTES;
    let mut waiting = steps * (LOAD_LATENCY + loading).max(computing) + LOAD_LATENCY + storing;
    if tiling.splits > 1 {
        let partial_sums = (4 * area) as f64 / MEMORY_BYTES;
        storing += 2.0 * partial_sums;
        waiting += SPLIT_LATENCY + partial_sums * (1 + tiling.splits) as f64;
    }
    let busy = steps * computing.max(loading) + storing;
    (per_unit * busy).hypot((per_unit / resident).ceil() * waiting)
}
