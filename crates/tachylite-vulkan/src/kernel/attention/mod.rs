//! Flash attention: chooses among its three shaders, and fills their hooks. They serve prefill,
//! and with split-KV also decode over a KV cache.

mod tiling;

use tachylite_ir::{Attention, DType, Dim, Expr, Layout, Mode, Operand, Result, TensorType};

use super::coopmat::{self, WIDTH};
use super::{Anchor, KernelContext, groups, is_coalesced_view, is_short, regroup};
use crate::driver::Hardware;
use crate::link::{Epilogue, Form, Linked, Point, template};
use tiling::{AttentionTiling, AttentionVariant};

pub(super) struct FlashAttention<'a> {
    pub attention: &'a Attention,
}

impl Anchor for FlashAttention<'_> {
    fn supports(&self, dtype: DType) -> bool {
        dtype != DType::F64
    }

    fn fits(&self, hardware: &Hardware, inputs: &[&TensorType]) -> bool {
        self.supports(inputs[0].dtype)
            && !AttentionTiling::candidates(hardware, None, inputs[0], inputs[2]).is_empty()
    }

    fn fuses_prologue(&self, position: usize, operand: &Operand) -> bool {
        match position {
            // Keys and values are prefetched.
            1 | 2 => is_coalesced_view(operand, 1),
            _ => is_short(operand),
        }
    }

    fn uses_fragment_layout(&self) -> bool {
        true
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        Ok(vec![link(context, self.attention)?])
    }
}

fn link(context: KernelContext, attention: &Attention) -> Result<Linked> {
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
        AttentionVariant::Simt(_) => (template!("flash_attention"), Form::Registers, 4),
        AttentionVariant::Coopmat(_) => (template!("flash_attention_coopmat"), Form::Packed, WIDTH),
        AttentionVariant::Registers(..) => {
            (template!("flash_attention_registers"), Form::Packed, WIDTH)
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
        coopmat::specialize(&emitter, fragment, query.dtype(), tiling.shared_bytes());
    }
    if let AttentionVariant::Simt(rows) = tiling.variant {
        emitter.specialize("GROUP_QUERIES", rows);
    }
    let split_kv = tiling.split_kv(context, sizes);
    if !matches!(tiling.variant, AttentionVariant::Coopmat(_)) {
        emitter.specialize_split_k(split_kv);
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
            let mut assumed = AssumeAligned::default();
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
    let mut algorithm = format!("{}, head size {qk_head_size}, {tiling}", template.name);
    if split_kv > 1 {
        algorithm += &format!(", split-KV {split_kv}");
    }
    let linked = emitter.finish(algorithm, tiling.threads, &tiles * split_kv)?;
    // A row of a partial result ends with a vector of statistics.
    Ok(linked.with_split_k_scratch(tiles, tiling.queries * (tiling.v_head_size + 4)))
}

/// Specialises a layout for symbolic sizes that are whole vectors, as sequence lengths often are.
/// The shader takes that fast path when their remainders are zero.
#[derive(Default)]
struct AssumeAligned {
    misalignment: Vec<Dim>,
}

impl AssumeAligned {
    fn dim(&mut self, dim: &Dim) -> Dim {
        if dim.as_constant().is_some() {
            return dim.clone();
        }
        let aligned = dim.div_floor(WIDTH) * WIDTH;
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
