//! Tiled GEMM with 32-bit accumulators: chooses a tiling, and fills the hooks of its shader.

use tachylite_ir::{DType, Result, ScalarOp};

use super::GemmOperands;
use super::gathered::Gathering;
use super::packing::Packing;
use super::tiling::{self, GemmProblem, GemmTiling, GemmVariant};
use crate::kernel::{KernelContext, coopmat, multiply_add};
use crate::link::{Emitter, Form, Index, Linked, Point, template};

/// The bytes that a dot product takes of each operand.
const DOT_BYTES: usize = 4;

pub(super) fn link(
    context: KernelContext,
    gemm: &GemmOperands,
    packing: Option<Packing>,
    accumulator: DType,
) -> Result<Linked> {
    let dtypes @ [dtype, _] = context.operand_types();
    let fragment = match packing {
        Some(_) => context.hardware.fragment,
        None => context.hardware.fragment_for(dtype),
    };
    let uses_dot_products =
        fragment.is_none() && context.has_dot_products(accumulator) && gemm.right_along_depth;
    // The elements that the shader takes for one along the depth.
    let unit = match fragment {
        Some(_) => 16 / dtype.bits(),
        None if uses_dot_products => DOT_BYTES,
        None => 1,
    };
    let depth = gemm.depth.div_ceil(unit);
    let problem = GemmProblem {
        batches: context.estimate(&gemm.batches),
        rows: context.estimate(&gemm.rows),
        columns: context.estimate(&gemm.columns),
        depth: context.estimate(&depth),
        element_bytes: dtype.bytes_for(unit),
        // A unit's scales take as many registers as two more bits for each code would.
        right_share: match (&packing, &gemm.quantized) {
            (Some(_), Some(quantized)) => (quantized.bits + 2) as f64 / 16.0,
            _ => 1.0,
        },
        right_along_depth: gemm.right_along_depth,
        left_accesses: gemm.left_accesses(8 * unit),
        is_windowed: gemm.is_windowed(),
        epilogue_bytes: gemm.epilogue.bytes_per_element(),
        allows_split_k: !gemm.gathering.as_ref().is_some_and(Gathering::is_sorted),
        // The partial sums of many rows can be more bytes than the codes that they come from.
        scratch_budget: match (&packing, &gemm.quantized) {
            (Some(_), Some(_)) => 0,
            _ => context.scratch_budget,
        },
        fragment,
    };
    let layout = packing.as_ref().map(|packing| packing.fragment_layout);
    let tiling = context.choose(tiling::ranked(
        &problem,
        context.hardware,
        layout,
        context.tiling_rank + 1,
    ))?;
    let (template, width) = match tiling.variant {
        GemmVariant::Simt { .. } => (template!("gemm"), multiply_add::WIDTH),
        GemmVariant::Coopmat(_) => (template!("gemm_coopmat"), coopmat::WIDTH),
        GemmVariant::Packed(_) if dtype.is_integer() => {
            (template!("gemm_packed_int8"), coopmat::WIDTH)
        }
        GemmVariant::Packed(_) => (template!("gemm_packed"), coopmat::WIDTH),
    };

    let mut emitter = (context.emitter(template).with_weights(&gemm.weights))
        .with_weights(packing.as_ref().and_then(Packing::weights).as_slice());
    if let GemmVariant::Packed(packed) = tiling.variant {
        emitter.pins_loads = packed.is_staged && packed.prefetches;
    }
    specialize_tiling(&emitter, &tiling);
    match fragment {
        Some(shape) => coopmat::specialize(&emitter, shape, dtype, tiling.shared_bytes(&problem)),
        None => fill_simt_hooks(&emitter, dtypes, uses_dot_products),
    }
    gemm.fill_batch_hooks(&emitter);
    emitter.size_hook("hook_rows", &gemm.rows);
    emitter.size_hook("hook_columns", &gemm.columns);
    emitter.size_hook("hook_depth", &depth);
    emitter.specialize_split_k(tiling.split_k);

    let depth_tile = tiling.depth * tiling.split_k * unit;
    // Loads that go straight into fragments never leave the last block of the depth.
    let left_tile = match (tiling.variant, layout) {
        (GemmVariant::Packed(packed), Some(layout)) if !packed.is_staged => layout.block() * unit,
        _ => depth_tile,
    };
    emitter.hook("hook_load_left", |_, at| {
        gemm.left(
            &emitter,
            operand_at(at, width, unit),
            left_tile,
            Form::Packed,
        )
    });
    if let Some(packing) = &packing {
        packing.fill(&emitter, gemm);
    } else {
        emitter.specialize("RIGHT_ALONG_DEPTH", gemm.right_along_depth);
        emitter.hook("hook_load_right", |_, at| {
            let tile = [depth_tile, tiling.columns];
            gemm.right(&emitter, operand_at(at, width, unit), tile, Form::Packed)
        });
    }
    let results = |at| gemm.results(&emitter, Point::new(at, width), tiling.columns);
    if fragment.is_some() {
        emitter.hook("hook_load_epilogue_inputs", |_, at| {
            emitter.load_epilogue_inputs(&gemm.epilogue, &results(at))
        });
        fill_merged_hooks(context, &emitter, gemm);
    }
    emitter.hook("hook_store", |values, at @ [_, _, _]| {
        let (sums, epilogue_inputs) = values.split_at(width);
        let sums = &match (&packing, tiling.variant) {
            (_, GemmVariant::Coopmat(_)) => sums.to_vec(),
            (None, _) => emitter.registers_from_words(accumulator, sums),
            (Some(packing), _) => {
                let point = Point::new([at[0], at[1].zero(), at[2]], width);
                let runs = point.runs(&gemm.columns, &gemm.columns, tiling.columns);
                emitter.registers_from_words(accumulator, &packing.correct(&emitter, &runs, sums))
            }
        };
        let sums = gemm.gated(&emitter, dtype, sums);
        emitter.write_with(&gemm.epilogue, &results(at), &sums, epilogue_inputs);
        Vec::new()
    });

    let tiles =
        &gemm.batches * gemm.rows.div_ceil(tiling.rows) * gemm.columns.div_ceil(tiling.columns);
    let workgroups = &tiles * tiling.split_k;
    let dots = if uses_dot_products {
        ", dot products"
    } else {
        ""
    };
    let algorithm = format!(
        "{}, K {}, {tiling}{dots}{}",
        template.name,
        gemm.depth,
        gemm.features()
    );
    let linked = emitter.finish(algorithm, tiling.threads, workgroups)?;
    Ok(linked.with_split_k_scratch(tiles, tiling.rows * tiling.columns))
}

/// The elements that a load hook's components stand for, if each is `unit` of them.
fn operand_at([batch, outer, inner]: [Index; 3], width: usize, unit: usize) -> Point {
    Point::new([batch, outer, inner * unit], width * unit)
}

/// Says how `gemm.comp` makes words of its operands, and multiplies them.
fn fill_simt_hooks(emitter: &Emitter, dtypes: [DType; 2], uses_dot_products: bool) {
    multiply_add::fill(emitter, dtypes, uses_dot_products);
    for (name, dtype) in ["hook_widen_left", "hook_widen_right"]
        .into_iter()
        .zip(dtypes)
    {
        emitter.hook(name, |loaded, []| match uses_dot_products {
            true => loaded.to_vec(),
            false => emitter
                .registers_to_words(dtype, &emitter.unpack(dtype, loaded, multiply_add::WIDTH)),
        });
    }
}

/// Says how `merged_groups.glsl` sums within the model's own groups.
fn fill_merged_hooks<'e>(context: KernelContext, emitter: &'e Emitter<'e>, gemm: &GemmOperands) {
    let unmerged = gemm.unmerged.as_deref();
    let depth = unmerged.map_or(0, |unmerged| context.estimate(&unmerged.depth));
    emitter.specialize("UNMERGED_K", depth);
    emitter.hook("hook_unmerged_term", |_, [batch, row, column, step]| {
        let Some(unmerged) = unmerged else {
            return Vec::new();
        };
        let channel = batch * &gemm.columns + column;
        let (group, column) = (channel / &unmerged.columns, channel % &unmerged.columns);
        let [left, right] = [row, column].map(|line| Point::new([group, line, step], 1));
        let left = unmerged.left(emitter, left, 1, Form::Registers);
        let right = unmerged.right(emitter, right, [1, 1], Form::Registers);
        let [dtype, _] = context.operand_types();
        let operands = [left[0], right[0]].map(|operand| emitter.cast(operand, dtype, DType::F32));
        vec![emitter.apply(ScalarOp::Mul, DType::F32, &operands)]
    });
}

fn specialize_tiling(emitter: &Emitter, tiling: &GemmTiling) {
    emitter.specialize("TILE_M", tiling.rows);
    emitter.specialize("TILE_N", tiling.columns);
    emitter.specialize("TILE_K", tiling.depth);
    let grid = match tiling.variant {
        GemmVariant::Simt {
            rows,
            vectors,
            k_slices,
        } => {
            emitter.specialize("K_SLICES", k_slices);
            emitter.specialize("THREAD_M", rows);
            return emitter.specialize("THREAD_VECTORS", vectors);
        }
        GemmVariant::Coopmat(subgroups) => {
            emitter.specialize("STAGES", subgroups.stages);
            emitter.specialize("BAND_FRAGMENTS", subgroups.band_fragments);
            subgroups.grid
        }
        GemmVariant::Packed(packed) => {
            emitter.specialize("STAGED", packed.is_staged);
            emitter.specialize("PREFETCH", packed.prefetches);
            emitter.specialize("PRELOAD_EPILOGUE", tiling.preloads_epilogue());
            packed.grid
        }
    };
    emitter.specialize("SUBGROUPS_M", grid.m);
    emitter.specialize("SUBGROUPS_N", grid.n);
    emitter.specialize("K_SLICES", grid.k_slices);
}
