//! Tiled matrix products and convolutions that accumulate in `f32`.

use tachylite_ir::{DType, Dim, Result};

use super::tiling::{self, Inner, Problem};
use super::{Contraction, Job};
use crate::driver::Fragment;
use crate::link::{Argument, Emitter, Form, Linked, Point, Template};

/// The size of `Addends` in `product_cooperative.comp`.
const ADDEND_WORDS: usize = 16;

pub(super) fn link(job: Job, product: &Contraction) -> Result<Linked> {
    let dtype = job.fused.operands[0].dtype();
    let problem = Problem {
        batches: job.estimate(&product.batches),
        rows: job.estimate(&product.rows),
        columns: job.estimate(&product.columns),
        depth: job.estimate(&product.depth),
        element_bytes: dtype.bytes_for(1),
        right_along_depth: product.right_along_depth,
    };
    let fragment = job.hardware.fragment.filter(|_| dtype == DType::F16);
    let tiling = tiling::choose(&problem, job.hardware, fragment)?;
    let (template, lanes, form) = match tiling.inner {
        Inner::Threads { .. } => (Template::product(), 4, Form::Registers),
        Inner::Subgroups { .. } => (Template::product_cooperative(), 8, Form::PackedF16),
    };

    let emitter = job.emitter(template).with_weight(product.weight.clone());
    emitter.specialize("TILE_ROWS", tiling.rows);
    emitter.specialize("TILE_COLUMNS", tiling.columns);
    emitter.specialize("TILE_DEPTH", tiling.depth);
    emitter.specialize("SPLITS", tiling.splits);
    emitter.specialize("RIGHT_ALONG_DEPTH", product.right_along_depth);
    emitter.size_hook("hook_batches", &product.batches);
    emitter.size_hook("hook_rows", &product.rows);
    emitter.size_hook("hook_columns", &product.columns);
    emitter.size_hook("hook_depth", &product.depth);
    let is_split = tiling.splits > 1;
    emitter.address_hook(
        "hook_partial_sums",
        is_split.then_some(Argument::PartialSums),
    );
    emitter.address_hook("hook_arrivals", is_split.then_some(Argument::Arrivals));

    let depth_tile = tiling.depth * tiling.splits;
    emitter.hook("hook_load_left", |_, at @ [_, _, _]| {
        product.left(&emitter, Point::new(at, lanes), depth_tile, form)
    });
    emitter.hook("hook_load_right", |_, at @ [_, _, _]| {
        product.right(
            &emitter,
            Point::new(at, lanes),
            [depth_tile, tiling.columns],
            form,
        )
    });
    let results = |at| product.results(Point::new(at, lanes), tiling.columns);
    emitter.hook("hook_store", |values, at @ [_, _, _]| {
        let (sums, addends) = values.split_at(lanes);
        match &results(at)[..] {
            [whole] => emitter.write_with(&product.epilogue, whole, sums, addends),
            runs => emitter.write_runs(&product.epilogue, runs, sums),
        }
        Vec::new()
    });

    match tiling.inner {
        Inner::Threads { rows, quads } => {
            emitter.specialize("THREAD_ROWS", rows);
            emitter.specialize("THREAD_QUADS", quads);
        }
        Inner::Subgroups(subgroups) => {
            specialize_fragment(&emitter, subgroups.fragment, tiling.shared_bytes(&problem));
            emitter.specialize("SUBGROUPS_DOWN", subgroups.down);
            emitter.specialize("SUBGROUPS_ACROSS", subgroups.across);
            emitter.specialize("SLICES", subgroups.slices);
            emitter.specialize("STAGES", subgroups.stages);
            emitter.specialize("BAND_FRAGMENTS", subgroups.band_fragments);
            emitter.hook("hook_load_addends", |_, at| match &results(at)[..] {
                [whole] => emitter.load_early(&product.epilogue, whole, ADDEND_WORDS),
                _ => Vec::new(),
            });
        }
    }

    let tiles = &product.batches
        * product.rows.div_ceil(tiling.rows)
        * product.columns.div_ceil(tiling.columns);
    let workgroups = &tiles * tiling.splits;
    let algorithm = format!("depth {}, {tiling}", product.depth);
    let mut linked = emitter.finish(algorithm, tiling.threads, workgroups)?;
    linked.shader.full_subgroups = fragment.is_some();
    if is_split {
        let tile_bytes = Dim::from(tiling.rows * tiling.columns * size_of::<f32>());
        linked.grid.partial_sum_bytes = &linked.grid.workgroups * tile_bytes;
        linked.grid.arrivals = tiles;
    }
    Ok(linked)
}

/// Sets the constants of `cooperative.glsl`.
pub(super) fn specialize_fragment(emitter: &Emitter, fragment: Fragment, shared_bytes: usize) {
    emitter.specialize("FRAGMENT_ROWS", fragment.rows);
    emitter.specialize("FRAGMENT_COLUMNS", fragment.columns);
    emitter.specialize("FRAGMENT_DEPTH", fragment.depth);
    emitter.specialize("SHARED_VECTORS", shared_bytes / tiling::VECTOR_BYTES);
}
