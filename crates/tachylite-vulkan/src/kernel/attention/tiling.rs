//! Flash attention's tilings: the candidates for each shader, their order, and split-KV.

use std::fmt;

use itertools::iproduct;
use tachylite_ir::{DType, Dim, TensorType};

use super::AttentionOperands;
use crate::driver::{FragmentShape, Hardware};
use crate::kernel::coopmat::{self, VECTOR_BYTES, WIDTH};
use crate::kernel::{DEFAULT_THREADS, KernelContext, floor_power_of_two};
use crate::link::Emitter;

/// Longer heads would not fit a thread's registers; they get two GEMMs and a softmax.
const MAX_HEAD_SIZE: i64 = 256;
/// The sums of longer values do not fit in registers beside the queries, so workgroups divide them.
const MAX_VALUE_PART: usize = 128;
/// With more than this, slicing the keys only adds the work of merging them.
const SUBGROUPS_PER_UNIT: usize = 8;
/// One thread reads what all the splits have for its columns.
const MAX_SPLIT_KV: usize = 16;
/// Paged sequences of this length are split just enough to give each unit a workgroup.
const FILLING_LENGTH: usize = 512;
/// Over so many keys, larger tiles and queries in registers repay their slower start.
const LONG_LENGTH: usize = 1024;

/// The queries and keys of a tile of `flash_attention.comp`, and the queries of a cooperative
/// group; largest first.
const SIMT_TILES: [[usize; 3]; 8] = [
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
pub(super) enum AttentionVariant {
    /// With so many queries for each cooperative group.
    Simt(usize),
    Coopmat(FragmentShape),
    /// With so many slices of the keys.
    Registers(FragmentShape, usize),
}

#[derive(Clone, Copy)]
pub(super) struct AttentionTiling {
    pub variant: AttentionVariant,
    pub queries: usize,
    pub keys: usize,
    pub threads: usize,
    /// Padded to what the shader steps by.
    pub qk_head_size: usize,
    pub v_head_size: usize,
    /// The workgroups among which a head's values are divided. Each computes all of the scores.
    pub value_parts: usize,
    pub queries_in_registers: bool,
}

/// How the keys of one tile of queries are divided among workgroups.
pub(super) struct SplitKv {
    /// The workgroups that are launched. Those that the keys do not call for end at once.
    pub most: usize,
    /// The tiles of keys that call for one. Zero stands for a length that calls for them all.
    pub tiles_per_split: Dim,
}

impl AttentionTiling {
    /// The tilings that fit the device, from the fastest shader to the slowest. `block` is that of
    /// the device's fragment layout.
    pub fn candidates(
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
            let tiling = |variant, subgroups_m: usize, kv_slices: usize, keys| Self {
                variant,
                queries: subgroups_m * rows,
                keys,
                threads: subgroups_m * kv_slices * subgroup_size,
                qk_head_size: qk_head_size.next_multiple_of(fragment.depth as usize),
                v_head_size: v_head_size.next_multiple_of(fragment.columns as usize),
                value_parts: 1,
                queries_in_registers: false,
            };
            let subgroup_grids = [
                (1, 4),
                (2, 4),
                (1, 2),
                (2, 2),
                (4, 2),
                (2, 1),
                (4, 1),
                (8, 1),
            ];
            for (block, (subgroups_m, kv_slices), blocks) in
                iproduct!(block, subgroup_grids, [1, 2])
            {
                let variant = AttentionVariant::Registers(fragment, kv_slices);
                let plain = tiling(variant, subgroups_m, kv_slices, kv_slices * blocks * block);
                tilings.push(plain);
                if kv_slices == 1 {
                    let value_parts = v_head_size.div_ceil(MAX_VALUE_PART);
                    let part = v_head_size.div_ceil(value_parts);
                    tilings.push(Self {
                        v_head_size: part.next_multiple_of(fragment.columns as usize),
                        value_parts,
                        queries_in_registers: true,
                        ..plain
                    });
                }
            }
            for (subgroups_m, keys) in [(4, 64), (4, 32), (2, 64), (2, 32)] {
                // Each of the threads that share a row of scores takes whole vectors of it.
                if usize::is_multiple_of(keys, WIDTH * subgroup_size / rows) {
                    tilings.push(tiling(
                        AttentionVariant::Coopmat(fragment),
                        subgroups_m,
                        1,
                        keys,
                    ));
                }
            }
        }
        for [queries, keys, rows] in SIMT_TILES {
            tilings.push(Self {
                variant: AttentionVariant::Simt(rows),
                queries,
                keys,
                threads: DEFAULT_THREADS,
                qk_head_size: qk_head_size.next_multiple_of(4),
                v_head_size: v_head_size.next_multiple_of(4),
                value_parts: 1,
                queries_in_registers: false,
            });
        }
        // The shaders keep one more word, for split-KV.
        tilings.retain(|tiling| {
            tiling.shared_bytes() < hardware.shared_bytes as usize
                && tiling.threads <= hardware.workgroup_threads as usize
        });
        tilings
    }

    /// The shaders describe these layouts.
    pub fn shared_bytes(&self) -> usize {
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
                let probabilities_and_factors = halves(keys) + floats(fragment.columns as usize);
                let private = [
                    halves(qk_head_size),
                    floats(keys),
                    probabilities_and_factors,
                    floats(v_head_size),
                ];
                VECTOR_BYTES * (keys_and_values + queries * private.into_iter().fold(0, usize::max))
            }
            AttentionVariant::Registers(_, kv_slices) => {
                let operands = match self.queries_in_registers {
                    true => keys_and_values.max(queries * halves(qk_head_size)),
                    false => keys_and_values + queries * halves(qk_head_size),
                };
                VECTOR_BYTES * operands.max(kv_slices * queries * floats(v_head_size))
            }
        }
    }

    /// Sets the shader's constants, for operands of a type.
    pub fn specialize(&self, emitter: &Emitter, dtype: DType) {
        emitter.specialize("TILE_QUERIES", self.queries);
        emitter.specialize("TILE_KEYS", self.keys);
        emitter.specialize("QK_HEAD_SIZE", self.qk_head_size);
        emitter.specialize("V_HEAD_SIZE", self.v_head_size);
        match self.variant {
            AttentionVariant::Simt(rows) => emitter.specialize("GROUP_QUERIES", rows),
            AttentionVariant::Coopmat(fragment) => {
                coopmat::specialize(emitter, fragment, dtype, self.shared_bytes());
            }
            AttentionVariant::Registers(fragment, _) => {
                coopmat::specialize(emitter, fragment, dtype, self.shared_bytes());
                emitter.specialize("QUERIES_IN_REGISTERS", self.queries_in_registers);
            }
        }
    }

    /// `tiles` counts the tiles of queries of all heads.
    pub fn split_kv(
        &self,
        context: KernelContext,
        operands: &AttentionOperands,
        tiles: &Dim,
    ) -> SplitKv {
        let [_, queries, keys] = operands.estimates(context);
        let units = context.hardware.compute_units as usize;
        let to_fill = |per_unit: usize| per_unit * units / context.estimate(tiles);
        let steps = keys.div_ceil(self.keys);
        let is_decode = operands.is_paged() && queries <= self.queries;
        let most = match self.variant {
            AttentionVariant::Coopmat(_) => 1,
            // One long sequence among short ones must not be left to a single workgroup.
            _ if is_decode => floor_power_of_two(to_fill(4)).max(2),
            // Merging workgroups takes about as long as these tiles of keys.
            AttentionVariant::Simt(_) if steps <= 2 => 1,
            AttentionVariant::Registers(..) if steps <= 4 => 1,
            _ => to_fill(2).min(steps),
        };
        let tiles_per_split = match operands.is_paged() && most > 1 {
            true => (tiles * FILLING_LENGTH.div_ceil(self.keys)).div_ceil(units),
            false => Dim::ZERO,
        };
        SplitKv {
            most: most.clamp(1, MAX_SPLIT_KV),
            tiles_per_split,
        }
    }

    /// How far this is from what should suit the sizes best: `flash_attention_registers.comp`, with
    /// as many slices as it takes to fill the device, four subgroups, and the fewest registers unless
    /// the keys are many. The other shaders keep their order, except for tiles too large to fill the
    /// device or be filled.
    pub fn distance(
        &self,
        context: KernelContext,
        [heads, queries, keys]: [usize; 3],
    ) -> [usize; 5] {
        let units = context.hardware.compute_units as usize;
        let (rows, kv_slices) = match self.variant {
            AttentionVariant::Registers(fragment, kv_slices) => (fragment.rows as usize, kv_slices),
            AttentionVariant::Coopmat(_) => return [usize::MAX - 1, 0, 0, 0, 0],
            AttentionVariant::Simt(_) => {
                let tiles = heads.saturating_mul(queries.div_ceil(self.queries));
                let is_too_large = tiles < units * 2 / 3 || self.queries >= 2 * queries;
                return [
                    usize::MAX,
                    usize::from(is_too_large) * self.queries,
                    0,
                    0,
                    0,
                ];
            }
        };
        let query_fragments = heads.saturating_mul(queries.div_ceil(rows));
        let wanted = (SUBGROUPS_PER_UNIT * units / query_fragments)
            .min(keys.div_ceil(self.keys / kv_slices));
        let wanted = floor_power_of_two(wanted).min(4);
        // With more workgroups than units, it is better that two fragments of queries share their keys.
        let subgroups_m = (4 / kv_slices).max(if query_fragments > units { 2 } else { 1 });
        let is_long = keys >= LONG_LENGTH && wanted == 1;
        [
            kv_slices.abs_diff(wanted),
            subgroups_m.abs_diff(self.queries / rows),
            self.value_parts,
            (self.keys / kv_slices).abs_diff(if is_long { keys } else { 0 }),
            usize::from(self.queries_in_registers != is_long),
        ]
    }
}

impl fmt::Display for AttentionTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{} tiles", self.queries, self.keys)?;
        if let AttentionVariant::Registers(_, kv_slices) = self.variant {
            write!(formatter, ", {kv_slices} KV slices")?;
        }
        if self.value_parts > 1 {
            write!(formatter, ", values in {} parts", self.value_parts)?;
        }
        if self.queries_in_registers {
            write!(formatter, ", queries in registers")?;
        }
        Ok(())
    }
}
