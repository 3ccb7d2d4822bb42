//! Dense and paged attention as the shaders see both: heads, each with its queries and its keys.
//!
//! Over a paged KV cache a head is one KV head of one sequence. The query heads that share it take
//! turns as its queries, position by position, so a key is read once for all of them.

use tachylite_ir::{Attention, DType, Dim, Expr, Fused, PagedAttention, Result, Scalar};

use crate::kernel::movement::clamp_index;
use crate::kernel::{KernelContext, groups, regroup};
use crate::link::{Emitter, Epilogue, Index, Point};

/// Stands for the lengths of a paged KV cache when tiles are chosen, so that one pipeline serves
/// block tables of any width.
const TYPICAL_LENGTH: usize = 4096;

/// Dense keys lie in one block.
const DENSE_BLOCK_SIZE: usize = 1 << 31;

pub(super) struct AttentionOperands<'a> {
    pub heads: Dim,
    /// The queries of a head, and the most keys that it can have.
    pub queries: Dim,
    pub keys: Dim,
    pub qk_head_size: Dim,
    pub v_head_size: Dim,
    /// These are over the coordinates of [`Self::of_query`].
    pub query: Expr,
    pub mask: Option<Expr>,
    pub sinks: Option<Expr>,
    pub epilogue: Epilogue,
    /// These are over the coordinates of [`Self::of_key`].
    pub key: Expr,
    pub value: Expr,
    scale: Scalar,
    softcap: Option<Scalar>,
    zero_nan_rows: bool,
    paging: Option<Paging<'a>>,
}

struct Paging<'a> {
    attention: &'a PagedAttention,
    block_table: &'a Expr,
    lengths: &'a Expr,
    table_width: &'a Dim,
    pool_blocks: Dim,
    kv_heads: &'a Dim,
    /// The query heads that share a KV head.
    group_size: Dim,
}

impl<'a> AttentionOperands<'a> {
    pub fn dense(fused: &Fused, attention: &Attention) -> Self {
        let (operands, rows) = (&fused.operands, fused.shape.len() - 2);
        let groups = groups([0..rows, rows..rows + 1, rows + 1..rows + 2]);
        let optional = |position: usize| Some(regroup(operands.get(position)?, &groups));
        let [query, key, value] = [0, 1, 2].map(|position| regroup(&operands[position], &groups));
        Self {
            heads: fused.shape[..rows].iter().product(),
            queries: fused.shape[rows].clone(),
            keys: operands[1].shape[rows].clone(),
            qk_head_size: operands[1].shape[rows + 1].clone(),
            v_head_size: fused.shape[rows + 1].clone(),
            query,
            mask: optional(3),
            sinks: optional(4),
            epilogue: Epilogue::new(fused, &groups),
            key,
            value,
            scale: attention.scale,
            softcap: attention.softcap,
            zero_nan_rows: attention.zero_nan_rows,
            paging: None,
        }
    }

    pub fn paged(fused: &'a Fused, attention: &'a PagedAttention) -> Result<Self> {
        let inputs = attention.inputs(&fused.operands)?;
        let (shape, pool) = (&fused.shape, &inputs.keys.shape);
        let paging = Paging {
            attention,
            block_table: &inputs.block_table.expr,
            lengths: &inputs.lengths.expr,
            table_width: &inputs.block_table.shape[1],
            pool_blocks: pool[0].div_floor(attention.block_size),
            kv_heads: &pool[1],
            group_size: shape[1].div_floor(&pool[1]),
        };
        Ok(Self {
            heads: &shape[0] * paging.kv_heads,
            queries: &shape[2] * &paging.group_size,
            keys: paging.table_width * attention.block_size,
            qk_head_size: pool[2].clone(),
            v_head_size: shape[3].clone(),
            query: inputs.query.expr.clone(),
            mask: inputs.bias.map(|bias| bias.expr.clone()),
            sinks: inputs.sinks.map(|sinks| sinks.expr.clone()),
            epilogue: Epilogue::new(fused, &groups((0..4).map(|axis| axis..axis + 1))),
            key: inputs.keys.expr.clone(),
            value: inputs.values.expr.clone(),
            scale: attention.scale,
            softcap: attention.softcap,
            zero_nan_rows: false,
            paging: Some(paging),
        })
    }

    pub fn is_paged(&self) -> bool {
        self.paging.is_some()
    }

    /// The heads, the queries of each and its keys, to choose tiles for.
    pub fn estimates(&self, context: KernelContext) -> [usize; 3] {
        let [heads, queries, keys] =
            [&self.heads, &self.queries, &self.keys].map(|size| context.estimate(size));
        [
            heads,
            queries,
            if self.is_paged() {
                TYPICAL_LENGTH
            } else {
                keys
            },
        ]
    }

    /// Gives `flash_attention.glsl` the operator's attributes.
    pub fn specialize(&self, emitter: &Emitter) {
        let paged = self.paging.as_ref().map(|paging| paging.attention);
        let group_size = (self.paging.as_ref()).and_then(|paging| paging.group_size.as_constant());
        let window = paged.and_then(|paged| paged.window);
        emitter.specialize("ZERO_EMPTY_ROWS", self.zero_nan_rows || self.is_paged());
        emitter.specialize("ZERO_NAN_ROWS", self.zero_nan_rows);
        emitter.specialize(
            "BLOCK_SIZE",
            paged.map_or(DENSE_BLOCK_SIZE, |paged| paged.block_size),
        );
        emitter.specialize("QUERIES_PER_POSITION", group_size.unwrap_or(1));
        emitter.specialize("CAUSAL", paged.is_some_and(|paged| paged.causal));
        emitter.specialize("HAS_WINDOW", window.is_some());
        emitter.specialize("WINDOW", window.unwrap_or(0).min(u32::MAX as usize));
        emitter.constant_hook("hook_scale", self.scale);
        emitter.constant_hook("hook_softcap", self.softcap.unwrap_or(0.0_f32.into()));
    }

    /// The coordinates of a head, one of its queries and a place along that.
    pub fn of_query<'e>(&self, at @ [head, query, last]: [Index<'e>; 3]) -> Vec<Index<'e>> {
        let Some(Paging {
            kv_heads,
            group_size,
            ..
        }) = &self.paging
        else {
            return at.into();
        };
        let query_head = head % *kv_heads * group_size + query % group_size;
        vec![head / *kv_heads, query_head, query / group_size, last]
    }

    /// The coordinates of a head, a slot and a place along that.
    pub fn of_key<'e>(&self, at @ [head, slot, last]: [Index<'e>; 3]) -> [Index<'e>; 3] {
        (self.paging.as_ref()).map_or(at, |paging| [slot, head % paging.kv_heads, last])
    }

    pub fn key_count<'e>(&self, emitter: &'e Emitter<'e>, head: Index<'e>) -> Index<'e> {
        let Some(paging) = &self.paging else {
            return emitter.index(&self.keys);
        };
        let length = emitter.read(paging.lengths, &Point::new([head / paging.kv_heads], 1))[0];
        clamp_index(emitter, length, DType::I32, emitter.size(&(&self.keys + 1)))
    }

    /// The slot of a key. It is in the pool even if the key is beyond the table.
    pub fn slot<'e>(&self, emitter: &'e Emitter<'e>, head: Index<'e>, key: Index<'e>) -> Index<'e> {
        let Some(paging) = &self.paging else {
            return key;
        };
        let block_size = paging.attention.block_size;
        let mut entry = Point::new([head / paging.kv_heads, key / block_size], 1);
        entry.require_below(entry.coordinates[1], paging.table_width);
        let block = emitter.read(paging.block_table, &entry)[0];
        let block = clamp_index(
            emitter,
            block,
            DType::I32,
            emitter.size(&paging.pool_blocks),
        );
        block * block_size + key % block_size
    }
}
