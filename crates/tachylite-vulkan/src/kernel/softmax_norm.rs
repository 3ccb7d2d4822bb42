//! Softmax and the norms.

use itertools::Itertools;
use tachylite_ir::{Dim, Norm, Result, Scalar};

use super::cooperative_group::{self, Arithmetic};
use super::{DEFAULT_THREADS, KernelContext, floor_power_of_two, groups, regroup};
use crate::link::{Epilogue, Form, Index, Linked, Point, Template};

/// The values of `OPERATION` in `softmax_norm.comp`.
#[derive(Clone, Copy)]
enum Operation {
    Softmax,
    LayerNorm,
    RmsNorm,
}

const WIDTH: usize = 8;
/// Octets per thread when there are rows enough to fill the device: a few loads in flight each.
const PREFERRED_OCTETS: usize = 4;
/// More than this in registers would leave room for too few threads.
const MAX_KEPT: usize = 8;
/// A larger team spends longer combining its members than it saves in loads.
const MAX_TEAM: usize = 512;

pub(super) fn softmax(context: KernelContext) -> Result<Linked> {
    link(context, Operation::Softmax, 0.0_f32.into())
}

pub(super) fn normalize(context: KernelContext, norm: Norm, epsilon: Scalar) -> Result<Linked> {
    match norm {
        Norm::Layer => link(context, Operation::LayerNorm, epsilon),
        Norm::Rms => link(context, Operation::RmsNorm, epsilon),
    }
}

fn link(context: KernelContext, operation: Operation, epsilon: Scalar) -> Result<Linked> {
    let shape = &context.fused.shape;
    let last = shape.len() - 1;
    let (rows, columns) = (shape[..last].iter().product(), &shape[last]);
    let groups = groups([0..last, last..last + 1]);
    let input = regroup(&context.fused.operands[0], &groups);
    let epilogue = Epilogue::new(context.fused, &groups);

    let octets = context.estimate(columns).div_ceil(WIDTH);
    let group_size = (context.saturating_threads() / context.estimate(&rows))
        .max(octets.div_ceil(PREFERRED_OCTETS))
        .min(octets)
        .next_power_of_two();
    let largest = MAX_TEAM.min(floor_power_of_two(
        context.hardware.workgroup_threads as usize,
    ));
    let group_sizes = [
        group_size,
        group_size / 2,
        group_size / 4,
        group_size * 2,
        group_size * 4,
    ];
    let group_size = context.choose(
        group_sizes
            .map(|group_size| group_size.clamp(1, largest))
            .into_iter()
            .unique(),
    )?;
    let threads = group_size.max(DEFAULT_THREADS);
    let kept = match octets.div_ceil(group_size) {
        kept @ ..=MAX_KEPT => kept,
        _ => 1,
    };
    let spacing = if columns.is_multiple_of(2) {
        1
    } else {
        group_size
    };

    let emitter = context.emitter(Template::softmax_norm());
    emitter.specialize("OPERATION", operation as u32);
    emitter.specialize("GROUP_SIZE", group_size);
    cooperative_group::fill(&emitter, context.hardware, &Arithmetic::WORD_SUM);
    emitter.specialize("CACHED_VECTORS", kept);
    emitter.size_hook("hook_rows", &rows);
    emitter.size_hook("hook_columns", columns);
    emitter.constant_hook("hook_epsilon", epsilon);
    emitter.specialize("SPACING", spacing);
    let runs = |at| octet_at(at, columns, spacing, WIDTH * group_size * kept);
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
    emitter.finish(
        format!("teams of {group_size}"),
        threads,
        rows.div_ceil(threads / group_size),
    )
}

/// The runs of an octet whose lanes are `spacing` apart, in a row that is covered in steps of `tile`.
fn octet_at<'e>(at: [Index<'e>; 2], columns: &Dim, spacing: usize, tile: usize) -> Vec<Point<'e>> {
    if spacing == 1 {
        return Point::new(at, WIDTH).runs(columns, columns, tile);
    }
    let component = |component| {
        Point::new([at[0], at[1] + component * spacing], 1).runs(columns, columns, tile)
    };
    (0..WIDTH).flat_map(component).collect()
}
