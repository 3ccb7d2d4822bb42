//! Flash attention.

use std::fmt;

use itertools::iproduct;
use tachylite_ir::{Attention, DType, Dim, Expr, Layout, Mode, Result, TensorType};

use super::gemm::{VECTOR_BYTES, specialize_fragment};
use super::{DEFAULT_THREADS, KernelContext, floor_power_of_two, groups, regroup};
use crate::driver::{FragmentShape, Hardware};
use crate::link::{Epilogue, Form, Linked, Point, Template};

/// Longer heads would not fit a thread's registers; they get two products and a softmax.
const MAX_HEAD_SIZE: i64 = 256;
const OCTET: usize = 8;
/// With more than this, slicing the keys only adds the work of merging them.
const SUBGROUPS_PER_UNIT: usize = 8;
/// One thread reads what all the splits have for its columns.
const MAX_SPLITS: usize = 16;

/// The queries and keys of a tile of `flash_attention.comp`, and the queries of a team; largest first.
const THREAD_TILES: [[usize; 3]; 8] = [
    [64, 32, 4],
    [32, 32, 2],
    [16, 64, 2],
    [16, 32, 1],
    [8, 64, 1],
    [16, 16, 1],
    [8, 32, 1],
    [8, 16, 1],
];

#[derive(Clone, Copy)]
enum AttentionVariant {
    /// With so many queries for each team.
    Simt(usize),
    Coopmat(FragmentShape),
    /// With so many slices of the keys.
    Registers(FragmentShape, usize),
}

#[derive(Clone, Copy)]
struct AttentionTiling {
    variant: AttentionVariant,
    queries: usize,
    keys: usize,
    threads: usize,
    /// The sizes of a key and of a value, padded.
    qk_head_size: usize,
    v_head_size: usize,
}

impl AttentionTiling {
    /// The tilings that fit the device, from the fastest shader to the slowest. `block` is that of
    /// the device's [`FragmentLayout`](super::Lanes).
    fn candidates(
        hardware: &Hardware,
        block: Option<usize>,
        query: &TensorType,
        value: &TensorType,
    ) -> Vec<Self> {
        let size = |ty: &TensorType| match ty.shape.last()?.as_constant()? {
            size @ 1..=MAX_HEAD_SIZE => Some(size as usize),
            _ => None,
        };
        let (Some(qk_head_size), Some(v_head_size)) = (size(query), size(value)) else {
            return Vec::new();
        };
        let mut tilings = Vec::new();
        if let Some(fragment) = hardware.fragment_for(query.dtype) {
            let (rows, subgroup_size) = (fragment.rows as usize, hardware.subgroup_size as usize);
            let tiling = |variant, down: usize, kv_slices: usize, keys| Self {
                variant,
                queries: down * rows,
                keys,
                threads: down * kv_slices * subgroup_size,
                qk_head_size: qk_head_size.next_multiple_of(fragment.depth as usize),
                v_head_size: v_head_size.next_multiple_of(fragment.columns as usize),
            };
            let group_sizes = [
                (1, 4),
                (2, 4),
                (1, 2),
                (2, 2),
                (4, 2),
                (2, 1),
                (4, 1),
                (8, 1),
            ];
            for (block, (down, kv_slices), blocks) in iproduct!(block, group_sizes, [1, 2]) {
                let variant = AttentionVariant::Registers(fragment, kv_slices);
                tilings.push(tiling(variant, down, kv_slices, kv_slices * blocks * block));
            }
            for (down, keys) in [(4, 64), (4, 32), (2, 64), (2, 32)] {
                // Each of the threads that share a row of scores takes whole octets of it.
                if usize::is_multiple_of(keys, OCTET * subgroup_size / rows) {
                    tilings.push(tiling(AttentionVariant::Coopmat(fragment), down, 1, keys));
                }
            }
        }
        for [queries, keys, rows] in THREAD_TILES {
            tilings.push(Self {
                variant: AttentionVariant::Simt(rows),
                queries,
                keys,
                threads: DEFAULT_THREADS,
                qk_head_size: qk_head_size.next_multiple_of(4),
                v_head_size: v_head_size.next_multiple_of(4),
            });
        }
        // The shaders keep one more word, for splits.
        tilings.retain(|tiling| {
            tiling.shared_bytes() < hardware.shared_bytes as usize
                && tiling.threads <= hardware.workgroup_threads as usize
        });
        tilings
    }

    /// The shaders describe these layouts.
    fn shared_bytes(&self) -> usize {
        let (queries, keys, qk_head_size, v_head_size) =
            (self.queries, self.keys, self.qk_head_size, self.v_head_size);
        let (halves, floats) = (|count: usize| count / 8 + 1, |count: usize| count / 4 + 1);
        let keys_and_values = keys * (halves(qk_head_size) + halves(v_head_size));
        match self.variant {
            AttentionVariant::Simt(rows) => {
                let floats = (queries + keys) * (qk_head_size + 4)
                    + keys * v_head_size
                    + queries * (keys + 4);
                size_of::<f32>() * (floats + rows * self.threads)
            }
            AttentionVariant::Coopmat(fragment) => {
                let weights_and_factors = halves(keys) + floats(fragment.columns as usize);
                let own = [
                    halves(qk_head_size),
                    floats(keys),
                    weights_and_factors,
                    floats(v_head_size),
                ];
                VECTOR_BYTES * (keys_and_values + queries * own.into_iter().fold(0, usize::max))
            }
            AttentionVariant::Registers(_, kv_slices) => {
                let operands = keys_and_values + queries * halves(qk_head_size);
                VECTOR_BYTES * operands.max(kv_slices * queries * floats(v_head_size))
            }
        }
    }

    /// The workgroups that should share the keys of one tile of queries.
    fn split_kv(&self, context: KernelContext, [heads, queries, keys]: [usize; 3]) -> usize {
        // Merging workgroups takes about as long as this many tiles of keys.
        let merging = match self.variant {
            AttentionVariant::Simt(_) => 2,
            AttentionVariant::Registers(..) => 4,
            AttentionVariant::Coopmat(_) => return 1,
        };
        let tiles = heads.saturating_mul(queries.div_ceil(self.queries));
        let to_fill = 2 * context.hardware.compute_units as usize / tiles;
        match keys.div_ceil(self.keys) {
            steps if steps > merging => to_fill.min(steps).clamp(1, MAX_SPLITS),
            _ => 1,
        }
    }

    /// How far this is from what should suit the sizes best: `flash_attention_registers.comp`, with as many
    /// slices as it takes to fill the device, four subgroups, and the fewest keys in registers. The
    /// other shaders keep their order, except for tiles too large to fill the device or be filled.
    fn distance(&self, context: KernelContext, [heads, queries, keys]: [usize; 3]) -> [usize; 3] {
        let units = context.hardware.compute_units as usize;
        let (rows, kv_slices) = match self.variant {
            AttentionVariant::Registers(fragment, kv_slices) => (fragment.rows as usize, kv_slices),
            AttentionVariant::Coopmat(_) => return [usize::MAX - 1, 0, 0],
            AttentionVariant::Simt(_) => {
                let tiles = heads.saturating_mul(queries.div_ceil(self.queries));
                let is_too_large = tiles < units * 2 / 3 || self.queries >= 2 * queries;
                return [usize::MAX, usize::from(is_too_large) * self.queries, 0];
            }
        };
        let bands = heads.saturating_mul(queries.div_ceil(rows));
        let wanted = (SUBGROUPS_PER_UNIT * units / bands).min(keys.div_ceil(self.keys / kv_slices));
        let wanted = floor_power_of_two(wanted).min(4);
        // With more workgroups than units, it is better that two bands share their keys.
        let down = (4 / wanted).max(if bands > units { 2 } else { 1 });
        let distances = [
            kv_slices.abs_diff(wanted),
            down.abs_diff(self.queries / rows),
        ];
        [distances[0], self.keys / kv_slices, distances[1]]
    }
}

impl fmt::Display for AttentionTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiles = format_args!("{}x{} tiles", self.queries, self.keys);
        match self.variant {
            AttentionVariant::Simt(_) => write!(formatter, "{tiles}"),
            AttentionVariant::Coopmat(_) => write!(formatter, "cooperative {tiles}"),
            AttentionVariant::Registers(_, kv_slices) => {
                write!(formatter, "cooperative {tiles}, {kv_slices} slices")
            }
        }
    }
}

/// Whether there is a kernel for attention over such inputs.
pub(super) fn fits(hardware: &Hardware, inputs: &[&TensorType]) -> bool {
    inputs[0].dtype != DType::F64
        && !AttentionTiling::candidates(hardware, None, inputs[0], inputs[2]).is_empty()
}

pub(super) fn link(context: KernelContext, attention: &Attention) -> Result<Linked> {
    let operands = &context.fused.operands;
    let (query, key, value) = (&operands[0], &operands[1], &operands[2]);
    let row_axis = query.shape.len() - 2;
    let groups = groups([
        0..row_axis,
        row_axis..row_axis + 1,
        row_axis + 1..row_axis + 2,
    ]);
    let heads: Dim = query.shape[..row_axis].iter().product();
    let (queries, keys) = (&query.shape[row_axis], &key.shape[row_axis]);
    let (qk_head_size, v_head_size) = (&query.shape[row_axis + 1], &value.shape[row_axis + 1]);

    let block = context.fragment_layout.map(|layout| layout.block());
    let mut candidates =
        AttentionTiling::candidates(context.hardware, block, &query.ty(), &value.ty());
    let sizes = [&heads, queries, keys].map(|size| context.estimate(size));
    candidates.sort_by_key(|tiling| tiling.distance(context, sizes));
    let tiling = context.choose(candidates)?;
    let (template, form, width) = match tiling.variant {
        AttentionVariant::Simt(_) => (Template::flash_attention(), Form::Registers, 4),
        AttentionVariant::Coopmat(_) => (Template::flash_attention_coopmat(), Form::Packed, OCTET),
        AttentionVariant::Registers(..) => {
            (Template::flash_attention_registers(), Form::Packed, OCTET)
        }
    };

    let emitter = context.emitter(template);
    emitter.specialize("TILE_QUERIES", tiling.queries);
    emitter.specialize("TILE_KEYS", tiling.keys);
    emitter.specialize("QK_HEAD_SIZE", tiling.qk_head_size);
    emitter.specialize("V_HEAD_SIZE", tiling.v_head_size);
    emitter.specialize("ZERO_NAN_ROWS", attention.zero_nan_rows);
    if let AttentionVariant::Coopmat(fragment) | AttentionVariant::Registers(fragment, _) =
        tiling.variant
    {
        specialize_fragment(&emitter, fragment, query.dtype(), tiling.shared_bytes());
    }
    if let AttentionVariant::Simt(rows) = tiling.variant {
        emitter.specialize("GROUP_QUERIES", rows);
    }
    let split_kv = tiling.split_kv(context, sizes);
    if !matches!(tiling.variant, AttentionVariant::Coopmat(_)) {
        emitter.split_among(split_kv);
    }
    emitter.size_hook("hook_queries", queries);
    emitter.size_hook("hook_keys", keys);
    emitter.constant_hook("hook_scale", attention.scale);
    let loads = [
        ("hook_load_query", query, None, tiling.qk_head_size),
        ("hook_load_key", key, Some(keys), tiling.qk_head_size),
        ("hook_load_value", value, Some(keys), tiling.v_head_size),
    ];
    for (name, operand, rows, padded) in loads {
        emitter.hook(name, |_, at @ [_, row, _]| {
            let mut point = Point::new(at, width);
            if let Some(rows) = rows {
                point.require_below(row, rows);
            }
            let size = &operand.shape[row_axis + 1];
            let runs = point.runs(size, size, padded);
            emitter.read_runs(&regroup(operand, &groups), &runs, runs[0].width, form)
        });
    }

    let mask = operands.get(3).map(|mask| regroup(mask, &groups));
    let mask_hook = |name, mask: Option<&Expr>, keys: &Dim, width, form| {
        emitter.hook(name, |_, at @ [_, _, _]| {
            let runs = Point::new(at, width).runs(keys, keys, tiling.keys);
            let read = |mask| emitter.read_runs(mask, &runs, runs[0].width, form);
            mask.map(read).unwrap_or_default()
        });
    };
    match (tiling.variant, context.fragment_layout) {
        (AttentionVariant::Registers(..), Some(layout)) => {
            layout.specialize(&emitter);
            let mut assumed = Assumed::default();
            let aligned = mask
                .as_ref()
                .map(|mask| mask.map_layouts(|layout| assumed.layout(layout)));
            let aligned_keys = if mask.is_some() {
                assumed.dim(keys)
            } else {
                keys.clone()
            };
            mask_hook("hook_load_mask", mask.as_ref(), keys, width, form);
            mask_hook(
                "hook_load_aligned_mask",
                aligned.as_ref(),
                &aligned_keys,
                width,
                form,
            );
            emitter.size_hook("hook_mask_misalignment", &assumed.misalignment.iter().sum());
        }
        (AttentionVariant::Simt(_), _) => mask_hook("hook_load_mask", mask.as_ref(), keys, 1, form),
        _ => mask_hook(
            "hook_load_mask",
            mask.as_ref(),
            keys,
            width,
            Form::Registers,
        ),
    }
    emitter.hook("hook_store", |values, at @ [_, _, _]| {
        let runs = Point::new(at, width).runs(v_head_size, v_head_size, tiling.v_head_size);
        emitter.write_runs(&Epilogue::new(context.fused, &groups), &runs, values);
        Vec::new()
    });

    let tiles = heads * queries.div_ceil(tiling.queries);
    let algorithm = match split_kv {
        1 => format!("depth {qk_head_size}, {tiling}"),
        _ => format!("depth {qk_head_size}, {tiling}, {split_kv} splits"),
    };
    let linked = emitter.finish(algorithm, tiling.threads, &tiles * split_kv)?;
    // A row of a part ends with a vector of statistics.
    Ok(linked.with_parts(tiles, tiling.queries * (tiling.v_head_size + 4)))
}

/// Takes symbolic sizes for whole octets, as sequence lengths often are, and notes what is left over.
#[derive(Default)]
struct Assumed {
    misalignment: Vec<Dim>,
}

impl Assumed {
    fn dim(&mut self, dim: &Dim) -> Dim {
        if dim.as_constant().is_some() {
            return dim.clone();
        }
        let aligned = dim.div_floor(OCTET) * OCTET;
        self.misalignment.push(dim - &aligned);
        aligned
    }

    /// The layout with aligned distances, and an aligned length along the keys.
    fn layout(&mut self, layout: &Layout) -> Layout {
        let mut aligned = layout.clone();
        aligned.offset = self.dim(&layout.offset);
        for Mode { stride, .. } in aligned.axes.iter_mut().flatten() {
            *stride = self.dim(stride);
        }
        if let Some(Mode { size, .. }) = aligned.axes.last_mut().and_then(|modes| modes.last_mut())
        {
            *size = self.dim(size);
        }
        aligned
    }
}
