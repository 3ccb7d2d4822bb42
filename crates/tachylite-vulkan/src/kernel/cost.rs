//! A rough model of how long a tiled product takes, in cycles of one compute unit.

use super::tiling::{BASE_REGISTERS, Inner, Problem, Tiling, UNIT_REGISTERS};
use crate::driver::Hardware;

const LOAD_LATENCY: f64 = 800.0;
const SPLIT_LATENCY: f64 = 3000.0;
const MEMORY_BYTES: f64 = 40.0;
const SHARED_BYTES: f64 = 128.0;
const THREAD_RATE: f64 = 100.0;
const FRAGMENT_RATE: f64 = 1200.0;

pub(super) fn cycles(problem: &Problem, tiling: &Tiling, hardware: &Hardware) -> f64 {
    let tiles = problem.batches as f64
        * problem.rows.div_ceil(tiling.rows) as f64
        * problem.columns.div_ceil(tiling.columns) as f64;
    let per_unit = (tiles * tiling.splits as f64 / f64::from(hardware.compute_units)).ceil();
    let steps = problem.depth.div_ceil(tiling.depth * tiling.splits) as f64;
    let (area, edge) = (tiling.rows * tiling.columns, tiling.rows + tiling.columns);
    let loaded_bytes = edge * tiling.depth * problem.element_bytes;
    let [left, right] = tiling.loaded_lines();
    let left = left * problem.left_accesses * (2 + usize::from(problem.is_windowed)) / 2;

    let (rate, shared_bytes) = match tiling.inner {
        Inner::Threads { rows, quads } => {
            let reads = tiling.threads * (rows + 4 * quads) * tiling.depth;
            (THREAD_RATE, 4 * edge * tiling.depth + 2 * reads)
        }
        Inner::Subgroups(subgroups) => {
            let reads = tiling.rows * subgroups.team.across + tiling.columns * subgroups.team.down;
            (FRAGMENT_RATE, 2 * loaded_bytes + 2 * reads * tiling.depth)
        }
        Inner::Packed(packed) => {
            let staged = usize::from(packed.is_staged) * tiling.rows * (1 + packed.team.across);
            let left = if packed.is_staged { left } else { left * 3 / 2 };
            (FRAGMENT_RATE, 2 * (left + right + staged) * tiling.depth)
        }
    };
    let registers = (BASE_REGISTERS + tiling.registers(problem)) * tiling.threads;
    let resident = ((UNIT_REGISTERS / registers).max(1) as f64).min(per_unit);
    let subgroups = (tiling.threads as f64 / 32.0 * resident).min(4.0) / 4.0;

    let computing =
        ((area * tiling.depth) as f64 / rate / subgroups).max(shared_bytes as f64 / SHARED_BYTES);
    let loading = loaded_bytes as f64 / MEMORY_BYTES;
    let exchanged = if tiling.sums() > area {
        tiling.sums()
    } else {
        0
    };
    let mut storing = (8 * exchanged) as f64 / SHARED_BYTES
        + (problem.epilogue_bytes * area) as f64 / MEMORY_BYTES;
    let mut waiting = steps * (LOAD_LATENCY + loading).max(computing) + LOAD_LATENCY + storing;
    if tiling.splits > 1 {
        let partial_sums = (4 * area) as f64 / MEMORY_BYTES;
        storing += 2.0 * partial_sums;
        waiting += SPLIT_LATENCY + partial_sums * (1 + tiling.splits) as f64;
    }
    let busy = steps * computing.max(loading) + storing + 30.0;
    (per_unit * busy).hypot((per_unit / resident).ceil() * waiting)
}
