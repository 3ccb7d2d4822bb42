//! Flash attention: chooses among its three shaders, and fills their hooks. They serve prefill,
//! and with split-KV also decode, over tensors or over a paged KV cache.

mod operands;
mod tiling;

use tachylite_ir::{
    Attention, DType, Dim, Expr, Layout, Mode, Operand, PagedAttention, Result, Scalar, TensorType,
};

use super::coopmat::WIDTH;
use super::{Anchor, KernelContext, is_coalesced_view, is_short};
use crate::driver::Hardware;
use crate::link::{Emitter, Form, Index, Linked, Point, template};
use operands::AttentionOperands;
use tiling::{AttentionTiling, AttentionVariant};

#[derive(Clone, Copy)]
pub(super) enum FlashAttention<'a> {
    Dense(&'a Attention),
    Paged(&'a PagedAttention),
}

impl Anchor for FlashAttention<'_> {
    fn supports(&self, dtype: DType) -> bool {
        dtype != DType::F64
    }

    fn fits(&self, hardware: &Hardware, inputs: &[&TensorType]) -> bool {
        // The shaders need to know how many query heads share a KV head.
        let has_known_groups =
            matches!(self, Self::Dense(_)) || inputs[0].shape[1].as_constant().is_some();
        self.supports(inputs[0].dtype)
            && has_known_groups
            && !AttentionTiling::candidates(hardware, None, inputs[0], inputs[2]).is_empty()
    }

    fn fuses_prologue(&self, position: usize, operand: &Operand) -> bool {
        match (self, position) {
            // A workgroup loads its queries once, and in decode a kernel to rotate them would cost more.
            (Self::Paged(_), 0) => true,
            // Keys and values are prefetched.
            (_, 1 | 2) => is_coalesced_view(operand, 1),
            _ => is_short(operand),
        }
    }

    fn uses_fragment_layout(&self) -> bool {
        true
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let operands = match self {
            Self::Dense(attention) => AttentionOperands::dense(context.fused, attention),
            Self::Paged(attention) => AttentionOperands::paged(context.fused, attention)?,
        };
        Ok(vec![link(context, &operands)?])
    }
}

fn link(context: KernelContext, operands: &AttentionOperands) -> Result<Linked> {
    let [query, value] = [0, 2].map(|position| context.fused.operands[position].ty());
    let block = context.fragment_layout.map(|layout| layout.block());
    let mut candidates = AttentionTiling::candidates(context.hardware, block, &query, &value);
    let sizes = operands.estimates(context);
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
    tiling.specialize(&emitter, query.dtype);
    let hooks = Hooks {
        emitter: &emitter,
        operands,
        tiling,
        form,
        width,
    };
    hooks.fill_scores();
    hooks.fill_loads_and_store();
    hooks.fill_masks();
    if let (AttentionVariant::Registers(..), Some(layout)) =
        (tiling.variant, context.fragment_layout)
    {
        layout.specialize(&emitter);
    }

    let heads = &operands.heads * tiling.value_parts;
    let tiles = &heads * operands.queries.div_ceil(tiling.queries);
    emitter.size_hook("hook_heads", &heads);
    let split_kv = tiling.split_kv(context, operands, &tiles);
    if !matches!(tiling.variant, AttentionVariant::Coopmat(_)) {
        emitter.specialize_split_k(split_kv.most);
        emitter.size_hook("hook_tiles_per_split", &split_kv.tiles_per_split);
    }
    let head_size = &operands.qk_head_size;
    let mut algorithm = format!("{}, head size {head_size}, {tiling}", template.name);
    if split_kv.most > 1 {
        algorithm += &format!(", split-KV {}", split_kv.most);
    }
    let linked = emitter.finish(algorithm, tiling.threads, &tiles * split_kv.most)?;
    // A row of a partial result ends with a vector of statistics.
    Ok(linked.with_split_k_scratch(tiles, tiling.queries * (tiling.v_head_size + 4)))
}

/// What it takes to fill a shader's hooks. The shader sees each part of a head's values as a head.
struct Hooks<'e> {
    emitter: &'e Emitter<'e>,
    operands: &'e AttentionOperands<'e>,
    tiling: AttentionTiling,
    /// How the shader takes vectors, and their width.
    form: Form,
    width: usize,
}

impl<'e> Hooks<'e> {
    fn whole_head(&self, head: Index<'e>) -> Index<'e> {
        head / self.tiling.value_parts
    }

    fn whole_column(&self, head: Index<'e>, column: Index<'e>) -> Index<'e> {
        head % self.tiling.value_parts * self.tiling.v_head_size + column
    }

    fn query_point(&self, [head, query, last]: [Index<'e>; 3], width: usize) -> Point<'e> {
        Point::new(
            self.operands.of_query([self.whole_head(head), query, last]),
            width,
        )
    }

    /// Which keys a query sees, and how their scores are weighed.
    fn fill_scores(&self) {
        let Self {
            emitter, operands, ..
        } = *self;
        operands.specialize(emitter);
        emitter.size_hook("hook_queries", &operands.queries);
        emitter.hook("hook_keys", |_, [head]| {
            vec![operands.key_count(emitter, self.whole_head(head)).id()]
        });
        emitter.hook("hook_sink", |_, [head, query]| match &operands.sinks {
            Some(sinks) => emitter.read(sinks, &self.query_point([head, query, head.zero()], 1)),
            None => vec![emitter.constant(Scalar::from(f32::NEG_INFINITY))],
        });
    }

    fn fill_loads_and_store(&self) {
        let Self {
            emitter,
            operands,
            tiling,
            form,
            width,
        } = *self;
        let qk_runs = |point: Point<'e>| {
            let size = &operands.qk_head_size;
            point.runs(size, size, tiling.qk_head_size)
        };
        let v_runs = |point: Point<'e>| {
            let size = &operands.v_head_size;
            point.runs(size, size, tiling.v_head_size)
        };
        let read = |expr, runs: Vec<Point<'e>>| emitter.read_runs(expr, &runs, runs[0].width, form);
        let key_point = |is_wanted, head, slot, last| Point {
            guard: Some(is_wanted),
            ..Point::new(operands.of_key([self.whole_head(head), slot, last]), width)
        };
        emitter.hook("hook_slot", |_, [head, key]| {
            vec![operands.slot(emitter, self.whole_head(head), key).id()]
        });
        emitter.hook("hook_load_query", |_, at| {
            read(&operands.query, qk_runs(self.query_point(at, width)))
        });
        emitter.hook("hook_load_key", |is_wanted, [head, slot, depth]| {
            read(
                &operands.key,
                qk_runs(key_point(is_wanted[0], head, slot, depth)),
            )
        });
        emitter.hook("hook_load_value", |is_wanted, [head, slot, column]| {
            let column = self.whole_column(head, column);
            read(
                &operands.value,
                v_runs(key_point(is_wanted[0], head, slot, column)),
            )
        });
        emitter.hook("hook_store", |values, [head, query, column]| {
            let point = self.query_point([head, query, self.whole_column(head, column)], width);
            emitter.write_runs(&operands.epilogue, &v_runs(point), values);
            Vec::new()
        });
    }

    fn fill_masks(&self) {
        let Self {
            emitter,
            operands,
            form,
            width,
            ..
        } = *self;
        let (mask, keys) = (operands.mask.as_ref(), &operands.keys);
        let mask_hook = |name, mask: Option<&Expr>, keys: &Dim, width, form| {
            emitter.hook(name, |_, at| {
                let runs = self
                    .query_point(at, width)
                    .runs(keys, keys, self.tiling.keys);
                let read = |mask| emitter.read_runs(mask, &runs, runs[0].width, form);
                mask.map(read).unwrap_or_default()
            });
        };
        match self.tiling.variant {
            AttentionVariant::Registers(..) => {
                let mut assumed = AssumeAligned::default();
                let aligned = mask.map(|mask| mask.map_layouts(|layout| assumed.layout(layout)));
                let aligned_keys = mask.map_or_else(|| keys.clone(), |_| assumed.dim(keys));
                mask_hook("hook_load_mask", mask, keys, width, form);
                mask_hook(
                    "hook_load_aligned_mask",
                    aligned.as_ref(),
                    &aligned_keys,
                    width,
                    form,
                );
                emitter.size_hook("hook_mask_misalignment", &assumed.misalignment.iter().sum());
            }
            AttentionVariant::Simt(_) => mask_hook("hook_load_mask", mask, keys, 1, form),
            AttentionVariant::Coopmat(_) => {
                mask_hook("hook_load_mask", mask, keys, width, Form::Registers)
            }
        }
    }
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
