//! Tiled matrix products and convolutions that accumulate in 32 bits.

use tachylite_ir::{DType, Result, ScalarOp};

use super::Contraction;
use super::packing::Packing;
use super::tiling::{self, Inner, Problem, Tiling};
use crate::driver::Fragment;
use crate::kernel::{Job, multiply_add};
use crate::link::{Emitter, Form, Index, Linked, Point, Template};

/// The bytes that a dot product takes of each operand.
const DOT_BYTES: usize = 4;

pub(super) fn link(job: Job, product: &Contraction, accumulator: DType) -> Result<Linked> {
    let dtypes @ [dtype, _] = job.factor_types();
    let packing = Packing::of(job, product)?;
    let fragment = match packing {
        Some(_) => job.hardware.fragment,
        None => job.hardware.fragment_for(dtype),
    };
    let is_dotted =
        fragment.is_none() && job.has_dot_products(accumulator) && product.right_along_depth;
    // The elements that the shader takes for one along the depth.
    let unit = match fragment {
        Some(_) => 16 / dtype.bits(),
        None if is_dotted => DOT_BYTES,
        None => 1,
    };
    let depth = product.depth.div_ceil(unit);
    let problem = Problem {
        batches: job.estimate(&product.batches),
        rows: job.estimate(&product.rows),
        columns: job.estimate(&product.columns),
        depth: job.estimate(&depth),
        element_bytes: dtype.bytes_for(unit),
        right_along_depth: product.right_along_depth,
        left_accesses: product.left_accesses(8 * unit),
        is_windowed: product.is_windowed(),
        epilogue_bytes: product.epilogue.bytes_per_element(),
        scratch_room: job.scratch_room,
        fragment,
    };
    let layout = packing.as_ref().map(|packing| packing.lanes);
    let tiling = job.choose(tiling::ranked(&problem, job.hardware, layout, job.rank + 1))?;
    let (template, lanes) = match tiling.inner {
        Inner::Threads { .. } => (Template::gemm(), multiply_add::LANES),
        Inner::Subgroups(_) => (Template::gemm_coopmat(), 8),
        Inner::Packed(_) if dtype.is_integer() => (Template::gemm_packed_int8(), 8),
        Inner::Packed(_) => (Template::gemm_packed(), 8),
    };

    let mut emitter = (job.emitter(template).with_weights(&product.weights))
        .with_weights(packing.as_ref().and_then(Packing::weights).as_slice());
    emitter.pins_loads =
        matches!(tiling.inner, Inner::Packed(packed) if packed.is_staged && packed.is_ahead);
    specialize_tiling(&emitter, &tiling);
    match fragment {
        Some(shape) => specialize_fragment(&emitter, shape, dtype, tiling.shared_bytes(&problem)),
        None => fill_word_hooks(&emitter, dtypes, is_dotted),
    }
    emitter.size_hook("hook_batches", &product.batches);
    emitter.size_hook("hook_rows", &product.rows);
    emitter.size_hook("hook_columns", &product.columns);
    emitter.size_hook("hook_depth", &depth);
    emitter.split_among(tiling.splits);

    let depth_tile = tiling.depth * tiling.splits * unit;
    // Loads that go straight into fragments never leave the last block of the depth.
    let left_tile = match (tiling.inner, layout) {
        (Inner::Packed(packed), Some(layout)) if !packed.is_staged => layout.block() * unit,
        _ => depth_tile,
    };
    emitter.hook("hook_load_left", |_, at| {
        product.left(
            &emitter,
            operand_at(at, lanes, unit),
            left_tile,
            Form::Packed,
        )
    });
    if let Some(packing) = &packing {
        packing.fill(&emitter);
    } else {
        emitter.specialize("RIGHT_ALONG_DEPTH", product.right_along_depth);
        emitter.hook("hook_load_right", |_, at| {
            let tile = [depth_tile, tiling.columns];
            product.right(&emitter, operand_at(at, lanes, unit), tile, Form::Packed)
        });
    }
    let results = |at| product.results(Point::new(at, lanes), tiling.columns);
    if fragment.is_some() {
        emitter.hook("hook_load_addends", |_, at| {
            emitter.load_addends(&product.epilogue, &results(at))
        });
        fill_merged_hooks(job, &emitter, product);
    }
    emitter.hook("hook_store", |values, at @ [_, _, _]| {
        let (sums, addends) = values.split_at(lanes);
        let sums = &match (&packing, tiling.inner) {
            (_, Inner::Subgroups(_)) => sums.to_vec(),
            (None, _) => emitter.registers_of(accumulator, sums),
            (Some(packing), _) => {
                let point = Point::new([at[0], at[1].zero(), at[2]], lanes);
                let runs = point.runs(&product.columns, &product.columns, tiling.columns);
                emitter.registers_of(accumulator, &packing.correct(&emitter, &runs, sums))
            }
        };
        emitter.write_with(&product.epilogue, &results(at), sums, addends);
        Vec::new()
    });

    let tiles = &product.batches
        * product.rows.div_ceil(tiling.rows)
        * product.columns.div_ceil(tiling.columns);
    let workgroups = &tiles * tiling.splits;
    let dots = if is_dotted { ", dot products" } else { "" };
    let algorithm = format!("depth {}, {tiling}{dots}{}", product.depth, product.codes());
    let linked = emitter.finish(algorithm, tiling.threads, workgroups)?;
    Ok(linked.with_parts(tiles, tiling.rows * tiling.columns))
}

/// The elements that a load hook's lanes stand for, if each is `unit` of them.
fn operand_at([batch, outer, inner]: [Index; 3], lanes: usize, unit: usize) -> Point {
    Point::new([batch, outer, inner * unit], lanes * unit)
}

/// Says how `gemm.comp` makes words of its operands, and multiplies them.
fn fill_word_hooks(emitter: &Emitter, dtypes: [DType; 2], is_dotted: bool) {
    multiply_add::fill(emitter, dtypes, is_dotted);
    for (name, dtype) in ["hook_widen_left", "hook_widen_right"]
        .into_iter()
        .zip(dtypes)
    {
        emitter.hook(name, |loaded, []| match is_dotted {
            true => loaded.to_vec(),
            false => emitter.words_of(dtype, &emitter.unpack(dtype, loaded, multiply_add::LANES)),
        });
    }
}

/// Says how `merged_groups.glsl` sums within the model's own groups.
fn fill_merged_hooks<'e>(job: Job, emitter: &'e Emitter<'e>, product: &Contraction) {
    let unmerged = product.unmerged.as_deref();
    let depth = unmerged.map_or(0, |unmerged| job.estimate(&unmerged.depth));
    emitter.specialize("GROUP_DEPTH", depth);
    emitter.hook("hook_group_term", |_, [batch, row, column, step]| {
        let Some(unmerged) = unmerged else {
            return Vec::new();
        };
        let channel = batch * &product.columns + column;
        let (group, column) = (channel / &unmerged.columns, channel % &unmerged.columns);
        let [left, right] = [row, column].map(|line| Point::new([group, line, step], 1));
        let left = unmerged.left(emitter, left, 1, Form::Registers);
        let right = unmerged.right(emitter, right, [1, 1], Form::Registers);
        let [dtype, _] = job.factor_types();
        let factors = [left[0], right[0]].map(|factor| emitter.cast(factor, dtype, DType::F32));
        vec![emitter.apply(ScalarOp::Mul, DType::F32, &factors)]
    });
}

fn specialize_tiling(emitter: &Emitter, tiling: &Tiling) {
    emitter.specialize("TILE_ROWS", tiling.rows);
    emitter.specialize("TILE_COLUMNS", tiling.columns);
    emitter.specialize("TILE_DEPTH", tiling.depth);
    let team = match tiling.inner {
        Inner::Threads {
            rows,
            quads,
            slices,
        } => {
            emitter.specialize("SLICES", slices);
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

/// Sets the constants of `coopmat.glsl`.
pub(crate) fn specialize_fragment(
    emitter: &Emitter,
    fragment: Fragment,
    dtype: DType,
    shared_bytes: usize,
) {
    emitter.cooperate(dtype);
    emitter.specialize("FRAGMENT_ROWS", fragment.rows);
    emitter.specialize("FRAGMENT_COLUMNS", fragment.columns);
    emitter.specialize("FRAGMENT_DEPTH", fragment.depth);
    let vectors = shared_bytes / tiling::VECTOR_BYTES;
    emitter.specialize("SHARED_VECTORS", vectors.max(1));
}
