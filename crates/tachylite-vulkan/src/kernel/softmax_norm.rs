//! Softmax, layer norm and RMS norm: a cooperative group for each row, which it reads once as far
//! as it fits in registers.

use itertools::Itertools;
use tachylite_ir::{DType, Dim, Norm, Result, Scalar};

use super::cooperative_group::{self, Arithmetic};
use super::{Anchor, DEFAULT_THREADS, KernelContext, floor_power_of_two, groups, regroup};
use crate::link::{Epilogue, Form, Index, Linked, Point, template};

/// The values of `OPERATION` in `softmax_norm.comp`.
#[derive(Clone, Copy)]
enum Operation {
    Softmax,
    LayerNorm,
    RmsNorm,
}

const WIDTH: usize = 8;
/// Vectors per thread when there are rows enough to fill the device: a few loads in flight each.
const PREFERRED_VECTORS: usize = 4;
/// More than this in registers would leave room for too few threads.
const MAX_CACHED_VECTORS: usize = 8;
/// A larger group spends longer combining its members than it saves in loads.
const MAX_GROUP_SIZE: usize = 512;

pub(super) struct SoftmaxNorm {
    operation: Operation,
    epsilon: Scalar,
}

impl SoftmaxNorm {
    pub fn softmax() -> Self {
        Self {
            operation: Operation::Softmax,
            epsilon: 0.0_f32.into(),
        }
    }

    pub fn norm(norm: Norm, epsilon: Scalar) -> Self {
        let operation = match norm {
            Norm::Layer => Operation::LayerNorm,
            Norm::Rms => Operation::RmsNorm,
        };
        Self { operation, epsilon }
    }
}

impl Anchor for SoftmaxNorm {
    fn supports(&self, dtype: DType) -> bool {
        dtype != DType::F64
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { operation, epsilon } = *self;
        let shape = &context.fused.shape;
        let last = shape.len() - 1;
        let (rows, columns) = (shape[..last].iter().product(), &shape[last]);
        let groups = groups([0..last, last..last + 1]);
        let input = regroup(&context.fused.operands[0], &groups);
        let epilogue = Epilogue::new(context.fused, &groups);

        let vectors = context.estimate(columns).div_ceil(WIDTH);
        let likely = (context.saturating_threads() / context.estimate(&rows))
            .max(vectors.div_ceil(PREFERRED_VECTORS))
            .min(vectors)
            .next_power_of_two();
        let largest = MAX_GROUP_SIZE.min(floor_power_of_two(
            context.hardware.workgroup_threads as usize,
        ));
        let candidates = [likely, likely / 2, likely / 4, likely * 2, likely * 4];
        let candidates = candidates.map(|size| size.clamp(1, largest));
        let group_size = context.choose(candidates.into_iter().unique())?;
        let threads = group_size.max(DEFAULT_THREADS);
        let cached = match vectors.div_ceil(group_size) {
            cached @ ..=MAX_CACHED_VECTORS => cached,
            _ => 1,
        };
        let spacing = if columns.is_multiple_of(2) {
            1
        } else {
            group_size
        };

        let emitter = context.emitter(template!("softmax_norm"));
        emitter.specialize("OPERATION", operation as u32);
        emitter.specialize("GROUP_SIZE", group_size);
        cooperative_group::fill(&emitter, context.hardware, &Arithmetic::WORD_SUM);
        emitter.specialize("CACHED_VECTORS", cached);
        emitter.size_hook("hook_rows", &rows);
        emitter.size_hook("hook_columns", columns);
        emitter.constant_hook("hook_epsilon", epsilon);
        emitter.specialize("SPACING", spacing);
        let runs = |at| vector_at(at, columns, spacing, WIDTH * group_size * cached);
        emitter.hook("hook_load", |_, at| {
            let runs = runs(at);
            emitter.read_runs(&input, &runs, runs[0].width, Form::Registers)
        });
        emitter.hook("hook_load_epilogue_inputs", |_, at| {
            emitter.load_epilogue_inputs(&epilogue, &runs(at))
        });
        emitter.hook("hook_store", |values, at| {
            let (values, epilogue_inputs) = values.split_at(WIDTH);
            emitter.write_with(&epilogue, &runs(at), values, epilogue_inputs);
            Vec::new()
        });
        let algorithm = format!("groups of {group_size}");
        let workgroups = rows.div_ceil(threads / group_size);
        Ok(vec![emitter.finish(algorithm, threads, workgroups)?])
    }
}

/// The runs of a vector whose components are `spacing` apart, in a row that is covered in steps of
/// `tile`.
fn vector_at<'e>(at: [Index<'e>; 2], columns: &Dim, spacing: usize, tile: usize) -> Vec<Point<'e>> {
    if spacing == 1 {
        return Point::new(at, WIDTH).runs(columns, columns, tile);
    }
    let component = |component| {
        Point::new([at[0], at[1] + component * spacing], 1).runs(columns, columns, tile)
    };
    (0..WIDTH).flat_map(component).collect()
}
