//! GEMV by constant weights, as in decode: chooses a tiling, and fills the hooks of `gemv.glsl`. It
//! reads the same packed weights as the GEMM of prefill does.

use itertools::{Itertools, iproduct};
use tachylite_ir::{DType, Expr, Norm, Reduction, Result, ScalarOp};

use super::GemmOperands;
use super::packing::Packing;
use super::quantized::QuantizedOperand;
use crate::driver::{FragmentShape, Hardware};
use crate::kernel::cooperative_group::{self, Arithmetic};
use crate::kernel::panels::{BLOCK, OCTET, UNIT_COLUMNS, fragment_units};
use crate::kernel::{KernelContext, coopmat, flatten, floor_power_of_two};
use crate::link::{Emitter, Form, Linked, Point, template};

/// The rows that a workgroup takes at once, and the most for which that beats a tiled GEMM without
/// cooperative matrices.
const MAX_TILE_ROWS: usize = 4;
const MAX_ROWS: usize = 16;
/// A tiled GEMM is as quick for one row by floats, unless both their sides are this long.
const LARGE_SIDE: usize = 2048;
const MAX_THREADS: usize = 1024;
/// `GROUP_SIZE` in `gemv.glsl`, and the words of an `Octet`.
const GROUP_SIZE: usize = 32;
const OCTET_WORDS: usize = 8;

pub(super) struct Gemv<'a> {
    context: KernelContext<'a>,
    gemm: &'a GemmOperands,
    shader: Shader<'a>,
}

#[derive(Clone, Copy)]
enum Shader<'a> {
    MultiplyAdds(&'a QuantizedOperand),
    Coopmat(&'a Packing<'a>, FragmentShape),
}

/// One workgroup's share, as `gemv.glsl` explains.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GemvTiling {
    rows: usize,
    columns: usize,
    slices: usize,
    stages: usize,
}

/// Whether a row of this length and type can be normalised in shared memory.
pub(super) fn holds_row(hardware: &Hardware, length: usize, dtype: DType) -> bool {
    let for_sums = size_of::<f32>() * (MAX_THREADS + 2 * MAX_THREADS / GROUP_SIZE);
    length.is_multiple_of(OCTET)
        && dtype.bytes_for(length) + for_sums + coopmat::VECTOR_BYTES
            <= hardware.shared_bytes as usize
}

impl<'a> Gemv<'a> {
    /// `None` unless this is quicker than a tiled GEMM, or has a norm.
    pub fn of(
        context: KernelContext<'a>,
        gemm: &'a GemmOperands,
        packing: Option<&'a Packing>,
    ) -> Option<Self> {
        let (rows, dtype) = (context.estimate(&gemm.rows), context.operand_types()[1]);
        let fragment = context.hardware.fragment_for(dtype);
        let in_units = packing.filter(|packing| packing.fragment_layout.unit_order.is_some());
        let shader = match (in_units.zip(fragment), &gemm.quantized) {
            (Some((packing, fragment)), quantized) => {
                let [columns, depth] =
                    [&gemm.columns, &gemm.depth].map(|size| context.estimate(size));
                let is_large = columns.min(depth) >= LARGE_SIDE && !gemm.is_convolution();
                let pays = quantized.is_some() || gemm.norm.is_some() || is_large;
                (rows == 1 && pays).then_some(Shader::Coopmat(packing, fragment))?
            }
            (None, Some(quantized)) => {
                let most = match (gemm.norm, fragment) {
                    (Some(_), _) => 1,
                    (None, Some(_)) => MAX_TILE_ROWS,
                    (None, None) => MAX_ROWS,
                };
                (rows <= most).then_some(Shader::MultiplyAdds(quantized))?
            }
            (None, None) => return None,
        };
        Some(Self {
            context,
            gemm,
            shader,
        })
    }

    /// The candidates, with the one that is expected to be fastest first.
    fn tilings(&self) -> Vec<GemvTiling> {
        let Self { context, gemm, .. } = *self;
        let hardware = context.hardware;
        let rows = context.estimate(&gemm.rows).min(MAX_TILE_ROWS);
        let blocks = context.estimate(&gemm.depth).div_ceil(BLOCK);
        let all_columns =
            context.estimate(&(&gemm.batches * gemm.rows.div_ceil(rows) * &gemm.columns));
        // So many workgroups for each compute unit, each with an equal share of the columns, and with at
        // most so many threads.
        let tiling = |((workgroups, threads), stages): ((usize, usize), usize)| {
            let threads = threads.min(floor_power_of_two(hardware.workgroup_threads as usize));
            let share = all_columns.div_ceil(hardware.compute_units as usize * workgroups);
            let share = share
                .div_ceil(share.div_ceil(threads))
                .max(2 * UNIT_COLUMNS);
            // Depths tend to be multiples of a power of two, and then no slice ever idles.
            let slices = floor_power_of_two((threads / share).min(blocks / 2));
            GemvTiling {
                rows,
                columns: share.next_multiple_of((GROUP_SIZE / slices).max(UNIT_COLUMNS)),
                slices,
                stages: stages.min(blocks.div_ceil(slices)),
            }
        };
        // Codes take more threads than floats to keep as many bytes in flight. But a row that is not in
        // shared memory takes registers, and several rows take so many that small workgroups pack better.
        let is_wide = all_columns > hardware.compute_units as usize * BLOCK;
        let likely = match (rows, &gemm.quantized) {
            (1, Some(_)) if is_wide || gemm.norm.is_some() => (2, 512),
            (1, _) => (2, 256),
            _ => (4, 128),
        };
        // A third stage makes up for threads that the columns leave unused.
        let first = tiling((likely, 2));
        let is_sparse =
            gemm.quantized.is_none() && 4 * first.columns * first.slices <= 3 * likely.1;
        let stages = if is_sparse { [3, 2] } else { [2, 3] };
        let grids = [
            likely,
            (2, 256),
            (2, 512),
            (1, 512),
            (4, 256),
            (1, MAX_THREADS / rows.min(2)),
        ];
        let candidates = iproduct!(grids, stages).map(tiling);
        candidates.unique().collect()
    }

    pub fn link(&self) -> Result<Linked> {
        let Self {
            context,
            gemm,
            shader,
        } = *self;
        let GemvTiling {
            rows,
            columns,
            slices,
            stages,
        } = context.choose(self.tilings())?;
        let [_, dtype] = context.operand_types();
        let (template, fragments) = match shader {
            Shader::MultiplyAdds(_) => (template!("gemv"), &None),
            Shader::Coopmat(packing, _) => (template!("gemv_coopmat"), &packing.weight),
        };
        let mut emitter = (context.emitter(template).with_weights(&gemm.weights))
            .with_weights(fragments.as_slice());
        emitter.pins_loads = true;
        match shader {
            Shader::MultiplyAdds(quantized) => {
                emitter.specialize("TILE_M", rows);
                emitter.hook("hook_widen_left", |words, []| {
                    emitter.unpack(dtype, words, OCTET)
                });
                quantized.fill_float_hooks(&emitter);
            }
            Shader::Coopmat(packing, fragment) => {
                coopmat::specialize(&emitter, fragment, dtype, 0);
                packing.fragment_layout.specialize(&emitter);
                match &gemm.quantized {
                    Some(quantized) => {
                        quantized.fill_fragment_hooks(&emitter, packing.fragment_layout)
                    }
                    None => fill_fragment_hooks(context, &emitter, gemm),
                }
            }
        }
        let sums = Arithmetic {
            reduction: Reduction::Sum,
            dtype: DType::F32,
            width: rows,
        };
        cooperative_group::fill(&emitter, context.hardware, &sums);
        emitter.specialize("TILE_N", columns);
        emitter.specialize("STAGES", stages);
        gemm.fill_batch_hooks(&emitter);
        emitter.size_hook("hook_rows", &gemm.rows);
        emitter.size_hook("hook_columns", &gemm.columns);
        emitter.size_hook("hook_depth", &gemm.depth);
        emitter.hook("hook_load_left", |_, at @ [_, _, _]| {
            gemm.left(&emitter, Point::new(at, OCTET), OCTET, Form::Packed)
        });
        fill_norm_hooks(context, &emitter, gemm);
        let results = |at: [_; 3]| gemm.results(&emitter, Point::new(at, 2), columns);
        emitter.hook("hook_load_epilogue_inputs", |_, at| {
            emitter.load_epilogue_inputs(&gemm.epilogue, &results(at))
        });
        emitter.hook("hook_store", |values, at| {
            let (sums, epilogue_inputs) = values.split_at(2);
            let sums = gemm.gated(&emitter, dtype, sums);
            emitter.write_with(&gemm.epilogue, &results(at), &sums, epilogue_inputs);
            Vec::new()
        });

        let (threads, depth) = (columns * slices, slices * BLOCK);
        let algorithm = format!(
            "{}, K {}, {rows}x{columns}x{depth} tiles, {threads} threads, {stages} stages{}",
            template.name,
            gemm.depth,
            gemm.features()
        );
        let workgroups = &gemm.batches * gemm.rows.div_ceil(rows) * gemm.columns.div_ceil(columns);
        emitter.finish(algorithm, threads, workgroups)
    }
}

/// Says how `gemv_coopmat.comp` loads floats, which are packed as its fragments already.
fn fill_fragment_hooks<'e>(context: KernelContext, emitter: &'e Emitter<'e>, gemm: &GemmOperands) {
    let sizes = [gemm.matrices(), &gemm.columns, &gemm.depth].map(|size| context.estimate(size));
    let mut units = Expr::default();
    let input = context.kernel.inputs.len() + gemm.weights.len();
    units.load(input, fragment_units(sizes), context.operand_types()[1]);
    emitter.hook("hook_load_unit", |_, [batch, column, block, octet]| {
        let at = [batch, column / UNIT_COLUMNS, block, octet, batch.zero()];
        let width = UNIT_COLUMNS * OCTET;
        emitter.read_runs(&units, &[Point::new(at, width)], width, Form::Packed)
    });
    emitter.hook("hook_dequantize", |words, []| words.to_vec());
}

fn fill_norm_hooks<'e>(context: KernelContext, emitter: &'e Emitter<'e>, gemm: &GemmOperands) {
    let [row_type, dtype] = context.operand_types();
    let octets = context.estimate(&gemm.depth) / OCTET;
    let (norm, octets, epsilon) = match gemm.norm {
        None => (0, 1, 0.0_f32.into()),
        Some((Norm::Layer, epsilon)) => (1, octets, epsilon),
        Some((Norm::Rms, epsilon)) => (2, octets, epsilon),
    };
    emitter.specialize("NORM", norm);
    emitter.specialize("ROW_OCTETS", octets);
    emitter.specialize(
        "OCTET_VECTORS",
        dtype.bytes_for(OCTET) / coopmat::VECTOR_BYTES,
    );
    emitter.constant_hook("hook_epsilon", epsilon);
    emitter.hook("hook_widen_row", |words, []| {
        emitter.unpack(row_type, words, OCTET)
    });
    let affine = gemm.norm.map_or(&[][..], |_| &context.fused.operands[2..]);
    emitter.hook("hook_load_affine", |_, [depth]| {
        let octets = affine.iter().flat_map(|operand| {
            let octet = [Point::new([depth], OCTET)];
            let mut words = emitter.read_runs(&flatten(operand), &octet, OCTET, Form::Packed);
            words.resize(OCTET_WORDS, words[0]);
            words
        });
        octets.collect()
    });
    emitter.hook("hook_apply_affine", |values, []| {
        let (normalized, loaded) = values.split_at(OCTET);
        let mut values = normalized.to_vec();
        let steps = [ScalarOp::Mul, ScalarOp::Add].into_iter().zip(affine);
        for ((op, operand), words) in steps.zip(loaded.chunks(OCTET_WORDS)) {
            let others = emitter.unpack(operand.dtype(), words, OCTET);
            for (value, other) in values.iter_mut().zip(others) {
                *value = emitter.apply(op, DType::F32, &[*value, other]);
            }
        }
        emitter.pack(dtype, &values)
    });
}
