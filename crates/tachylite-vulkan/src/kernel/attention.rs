//! Flash attention.

use tachylite_ir::{Attention, DType, Dim, Result, TensorType};

use super::product::specialize_fragment;
use super::tiling::VECTOR_BYTES;
use super::{DEFAULT_THREADS, Job, groups, regroup};
use crate::driver::{Fragment, Hardware};
use crate::link::{Epilogue, Form, Linked, Point, Template};

/// Longer heads would not fit a thread's registers; they get two products and a softmax.
const MAX_HEAD_SIZE: i64 = 256;

#[derive(Clone, Copy)]
struct Tiling {
    fragment: Option<Fragment>,
    queries: usize,
    keys: usize,
    threads: usize,
    /// The sizes of a key and of a value, padded.
    depth: usize,
    width: usize,
}

impl Tiling {
    /// The tilings that fit the device, largest first.
    fn candidates(hardware: &Hardware, query: &TensorType, value: &TensorType) -> Vec<Self> {
        let size = |ty: &TensorType| match ty.shape.last()?.as_constant()? {
            size @ 1..=MAX_HEAD_SIZE => Some(size as usize),
            _ => None,
        };
        let (Some(depth), Some(width)) = (size(query), size(value)) else {
            return Vec::new();
        };
        let mut tilings = Vec::new();
        if let Some(fragment) = hardware.fragment.filter(|_| query.dtype == DType::F16) {
            let (rows, subgroup_size) = (fragment.rows as usize, hardware.subgroup_size as usize);
            for (subgroups, keys) in [(4, 64), (2, 64), (1, 64), (4, 32), (2, 32), (8, 32)] {
                tilings.push(Self {
                    fragment: Some(fragment),
                    queries: subgroups * rows,
                    keys,
                    threads: subgroups * subgroup_size,
                    depth: depth.next_multiple_of(fragment.depth as usize),
                    width: width.next_multiple_of(fragment.columns as usize),
                });
            }
            // Each of the threads that share a row of scores takes whole octets of it.
            tilings.retain(|tiling| tiling.keys.is_multiple_of(8 * subgroup_size / rows));
        }
        for (queries, keys) in [(16, 64), (16, 32), (16, 16), (8, 16)] {
            tilings.push(Self {
                fragment: None,
                queries,
                keys,
                threads: DEFAULT_THREADS,
                depth: depth.next_multiple_of(4),
                width: width.next_multiple_of(4),
            });
        }
        tilings.retain(|tiling| {
            tiling.shared_bytes() <= hardware.shared_bytes as usize
                && tiling.threads <= hardware.workgroup_threads as usize
        });
        tilings
    }

    /// The shaders describe these layouts.
    fn shared_bytes(&self) -> usize {
        let Self {
            queries,
            keys,
            depth,
            width,
            ..
        } = *self;
        let Some(fragment) = self.fragment else {
            let floats = (queries + keys) * (depth + 4) + keys * width + queries * (keys + 1);
            return size_of::<f32>() * (floats + self.threads);
        };
        let (halves, floats) = (|count: usize| count / 8 + 1, |count: usize| count / 4 + 1);
        let weights_and_factors = halves(keys) + floats(fragment.columns as usize);
        let own = (halves(depth).max(floats(keys))).max(weights_and_factors.max(floats(width)));
        VECTOR_BYTES * (keys * (halves(depth) + halves(width)) + queries * own)
    }
}

/// Whether there is a kernel for attention over such inputs.
pub(super) fn fits(hardware: &Hardware, inputs: &[&TensorType]) -> bool {
    inputs[0].dtype != DType::F64 && !Tiling::candidates(hardware, inputs[0], inputs[2]).is_empty()
}

pub(super) fn link(job: Job, attention: &Attention) -> Result<Linked> {
    let operands = &job.fused.operands;
    let (query, key, value) = (&operands[0], &operands[1], &operands[2]);
    let row_axis = query.shape.len() - 2;
    let groups = groups([
        0..row_axis,
        row_axis..row_axis + 1,
        row_axis + 1..row_axis + 2,
    ]);
    let heads: Dim = query.shape[..row_axis].iter().product();
    let (queries, keys) = (&query.shape[row_axis], &key.shape[row_axis]);
    let (depth, width) = (&query.shape[row_axis + 1], &value.shape[row_axis + 1]);

    let candidates = Tiling::candidates(job.hardware, &query.ty(), &value.ty());
    let tiling = job.choose(candidates)?;
    let (template, form, lanes, mask_lanes) = match tiling.fragment {
        Some(_) => (Template::attention_cooperative(), Form::PackedF16, 8, 8),
        None => (Template::attention(), Form::Registers, 4, 1),
    };

    let emitter = job.emitter(template);
    emitter.specialize("TILE_QUERIES", tiling.queries);
    emitter.specialize("TILE_KEYS", tiling.keys);
    emitter.specialize("PADDED_DEPTH", tiling.depth);
    emitter.specialize("PADDED_WIDTH", tiling.width);
    emitter.specialize("ZERO_NAN_ROWS", attention.zero_nan_rows);
    if let Some(fragment) = tiling.fragment {
        specialize_fragment(&emitter, fragment, tiling.shared_bytes());
    }
    emitter.size_hook("hook_queries", queries);
    emitter.size_hook("hook_keys", keys);
    emitter.constant_hook("hook_scale", attention.scale);
    let loads = [
        ("hook_load_query", query, None, tiling.depth),
        ("hook_load_key", key, Some(keys), tiling.depth),
        ("hook_load_value", value, Some(keys), tiling.width),
    ];
    for (name, operand, rows, padded) in loads {
        emitter.hook(name, |_, at @ [_, row, _]| {
            let mut point = Point::new(at, lanes);
            if let Some(rows) = rows {
                point.require_below(row, rows);
            }
            let size = &operand.shape[row_axis + 1];
            let runs = point.runs(size, size, padded);
            emitter.read_runs(&regroup(operand, &groups), &runs, runs[0].lanes, form)
        });
    }
    emitter.hook("hook_load_mask", |_, at @ [_, _, _]| {
        let Some(mask) = operands.get(3) else {
            return Vec::new();
        };
        let runs = Point::new(at, mask_lanes).runs(keys, keys, tiling.keys);
        emitter.read_runs(
            &regroup(mask, &groups),
            &runs,
            runs[0].lanes,
            Form::Registers,
        )
    });
    emitter.hook("hook_store", |values, at @ [_, _, _]| {
        let runs = Point::new(at, lanes).runs(width, width, tiling.width);
        emitter.write_runs(&Epilogue::new(job.fused, &groups), &runs, values);
        Vec::new()
    });

    let kind = if tiling.fragment.is_some() {
        "cooperative "
    } else {
        ""
    };
    let algorithm = format!(
        "depth {depth}, {kind}{}x{} tiles",
        tiling.queries, tiling.keys
    );
    let workgroups = heads * queries.div_ceil(tiling.queries);
    emitter.finish(algorithm, tiling.threads, workgroups)
}
