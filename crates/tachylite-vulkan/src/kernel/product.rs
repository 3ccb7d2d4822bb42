//! Tiled matrix products and convolutions that accumulate in 32 bits.

use tachylite_ir::{DType, Dim, Result};

use super::tiling::{self, Inner, Problem, Tiling};
use super::{Contraction, Job};
use crate::driver::Fragment;
use crate::link::{Argument, Emitter, Form, Linked, Point, Template};

/// The size of `Addends` in `product.glsl`.
const ADDEND_WORDS: usize = 16;

pub(super) fn link(job: Job, product: &Contraction, accumulator: DType) -> Result<Linked> {
    let dtype = job.fused.operands[0].dtype();
    let fragment = job.hardware.fragment.filter(|_| dtype == DType::F16);
    let packing = (job.lanes.filter(|_| fragment.is_some() && !job.is_wide))
        .and_then(|lanes| Some((lanes, product.packed_weight(job, lanes)?)));
    let problem = Problem {
        batches: job.estimate(&product.batches),
        rows: job.estimate(&product.rows),
        columns: job.estimate(&product.columns),
        depth: job.estimate(&product.depth),
        element_bytes: dtype.bytes_for(1),
        right_along_depth: product.right_along_depth,
        left_accesses: product.left_accesses(),
        is_windowed: product.is_windowed(),
        epilogue_bytes: product.epilogue.bytes_per_element(),
        is_integer: accumulator.is_integer(),
        fragment,
    };
    let layout = packing.as_ref().map(|&(lanes, _)| lanes);
    let tiling = job.choose(tiling::ranked(&problem, job.hardware, layout, job.rank + 1))?;
    let (template, lanes, form) = match tiling.inner {
        Inner::Threads { .. } => (Template::product(), 4, Form::Words),
        Inner::Subgroups(_) => (Template::product_cooperative(), 8, Form::PackedF16),
        Inner::Packed(_) => (Template::product_packed(), 8, Form::PackedF16),
    };

    let emitter = job.emitter(template).with_weight(product.weight.clone());
    specialize_tiling(&emitter, &tiling, &problem);
    emitter.size_hook("hook_batches", &product.batches);
    emitter.size_hook("hook_rows", &product.rows);
    emitter.size_hook("hook_columns", &product.columns);
    emitter.size_hook("hook_depth", &product.depth);
    emitter.split_hooks(tiling.splits > 1);

    let depth_tile = tiling.depth * tiling.splits;
    // Loads that go straight into fragments never leave the last block of the depth.
    let left_tile = match (tiling.inner, layout) {
        (Inner::Packed(packed), Some(layout)) if !packed.is_staged => layout.block(),
        _ => depth_tile,
    };
    emitter.hook("hook_load_left", |_, at @ [_, _, _]| {
        product.left(&emitter, Point::new(at, lanes), left_tile, form)
    });
    if let Some((lanes, weight)) = packing {
        lanes.specialize(&emitter);
        emitter.address_hook("hook_weights", Some(Argument::Weight(weight)));
    } else {
        emitter.specialize("RIGHT_ALONG_DEPTH", product.right_along_depth);
        emitter.hook("hook_load_right", |_, at @ [_, _, _]| {
            let tile = [depth_tile, tiling.columns];
            product.right(&emitter, Point::new(at, lanes), tile, form)
        });
    }
    let results = |at| product.results(Point::new(at, lanes), tiling.columns);
    if fragment.is_some() {
        emitter.hook("hook_load_addends", |_, at| match &results(at)[..] {
            [whole] => emitter.load_early(&product.epilogue, whole, ADDEND_WORDS),
            _ => Vec::new(),
        });
    }
    emitter.hook("hook_store", |values, at @ [_, _, _]| {
        let (sums, addends) = values.split_at(lanes);
        let sums = &match form {
            Form::Words => emitter.registers_of(accumulator, sums),
            _ => sums.to_vec(),
        };
        match &results(at)[..] {
            [whole] => emitter.write_with(&product.epilogue, whole, sums, addends),
            runs => emitter.write_runs(&product.epilogue, runs, sums),
        }
        Vec::new()
    });

    let tiles = &product.batches
        * product.rows.div_ceil(tiling.rows)
        * product.columns.div_ceil(tiling.columns);
    let workgroups = &tiles * tiling.splits;
    let algorithm = format!("depth {}, {tiling}", product.depth);
    let mut linked = emitter.finish(algorithm, tiling.threads, workgroups)?;
    if tiling.splits > 1 {
        let tile_bytes = Dim::from(tiling.rows * tiling.columns * size_of::<f32>());
        linked.grid.scratch_bytes = &linked.grid.workgroups * tile_bytes;
        linked.grid.arrivals = tiles;
    }
    Ok(linked)
}

fn specialize_tiling(emitter: &Emitter, tiling: &Tiling, problem: &Problem) {
    emitter.specialize("TILE_ROWS", tiling.rows);
    emitter.specialize("TILE_COLUMNS", tiling.columns);
    emitter.specialize("TILE_DEPTH", tiling.depth);
    emitter.specialize("SPLITS", tiling.splits);
    if let Some(fragment) = problem.fragment {
        specialize_fragment(emitter, fragment, tiling.shared_bytes(problem));
    }
    let team = match tiling.inner {
        Inner::Threads {
            rows,
            quads,
            slices,
        } => {
            emitter.specialize("SLICES", slices);
            emitter.specialize("INTEGERS", problem.is_integer);
            emitter.specialize("THREAD_ROWS", rows);
            return emitter.specialize("THREAD_QUADS", quads);
        }
        Inner::Subgroups(subgroups) => {
            emitter.specialize("STAGES", subgroups.stages);
            emitter.specialize("BAND_FRAGMENTS", subgroups.band_fragments);
            subgroups.team
        }
        Inner::Packed(packed) => {
            emitter.specialize("STAGED", packed.is_staged);
            emitter.specialize("AHEAD", packed.is_ahead);
            emitter.specialize("EARLY_ADDENDS", tiling.loads_addends_early());
            packed.team
        }
    };
    emitter.specialize("SUBGROUPS_DOWN", team.down);
    emitter.specialize("SUBGROUPS_ACROSS", team.across);
    emitter.specialize("SLICES", team.slices);
}

/// Sets the constants of `cooperative.glsl`.
pub(super) fn specialize_fragment(emitter: &Emitter, fragment: Fragment, shared_bytes: usize) {
    emitter.cooperate();
    emitter.specialize("FRAGMENT_ROWS", fragment.rows);
    emitter.specialize("FRAGMENT_COLUMNS", fragment.columns);
    emitter.specialize("FRAGMENT_DEPTH", fragment.depth);
    let vectors = shared_bytes / tiling::VECTOR_BYTES;
    emitter.specialize("SHARED_VECTORS", vectors.max(1));
}
