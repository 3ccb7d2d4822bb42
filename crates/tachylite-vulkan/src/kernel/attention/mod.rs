//! Flash attention: chooses among its three shaders, and fills their hooks. They serve prefill,
//! and with split-KV also decode, over tensors or over a paged KV cache.

mod forwarding;
mod hooks;
mod operands;
mod tiling;

use tachylite_ir::{Attention, DType, Operand, PagedAttention, Result, TensorType};

use super::coopmat::WIDTH;
use super::{Anchor, KernelContext, is_coalesced_view, is_short};
use crate::driver::Hardware;
use crate::link::{Form, Linked, template};
use forwarding::Forwarded;
pub(crate) use forwarding::overlap_kv_writes;
use hooks::Hooks;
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

    let forwarded = Forwarded::find(context);
    let emitter = context.emitter_reading(template, &forwarded.inputs);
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
    hooks.fill_forwarding(&forwarded);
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
    if forwarded.writes.iter().any(Option::is_some) {
        algorithm += ", forwarding";
    }
    let linked = emitter.finish(algorithm, tiling.threads, &tiles * split_kv.most)?;
    // A row of a partial result ends with a vector of statistics.
    Ok(linked.with_split_k_scratch(tiles, tiling.queries * (tiling.v_head_size + 4)))
}
