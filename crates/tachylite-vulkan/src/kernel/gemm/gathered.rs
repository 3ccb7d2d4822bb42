//! Gathered matmul as a grouped GEMM: a batched one, each of whose batches is some rows that share a
//! matrix.
//!
//! With few rows, as in decode, each row is a batch. With many, a first pass sorts them into groups,
//! which the GEMM finds in scratch memory. Its grid has room for as many groups as any indices could
//! need, so the host never reads them.

use tachylite_ir::{DType, Dim, Expr, Operand, Result, TensorType};

use super::quantized::QuantizedOperand;
use super::{GemmOperands, MatMul};
use crate::driver::Hardware;
use crate::kernel::movement::resolve_index;
use crate::kernel::{
    Anchor, KernelContext, flatten, floor_power_of_two, groups, is_adjacent_along, regroup,
};
use crate::link::{Emitter, Epilogue, Id, Index, Linked, Point, share_scratch, template};

/// Sorting has two words of shared memory for each matrix.
const MAX_SORTED_MATRICES: usize = 2048;

/// The fewest and the most rows of a group.
const MIN_GROUP: usize = 16;
const MAX_GROUP: usize = 128;

/// A group's matrix, and how many rows it has.
const GROUP_WORDS: usize = 2;

pub(in crate::kernel) struct GatherMatMul;

/// Which rows and which matrix each batch stands for.
pub(super) struct Gathering {
    pub matrices: Dim,
    rows: Dim,
    indices: Expr,
    /// Present if the rows are sorted.
    groups: Option<Groups>,
}

/// Scratch memory has the words of each group, and then the row in each of their slots.
struct Groups {
    count: Dim,
    size: usize,
}

impl Anchor for GatherMatMul {
    fn fits(&self, _: &Hardware, inputs: &[&TensorType]) -> bool {
        inputs[0].dtype.bits() <= 32
    }

    fn fuses_prologue(&self, position: usize, operand: &Operand) -> bool {
        let accumulator = DType::F32;
        position == 2 || MatMul { accumulator }.fuses_prologue(position, operand)
    }

    fn uses_fragment_layout(&self) -> bool {
        true
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let gemm = operands(context)?;
        let mut passes = super::link(context, &gemm, DType::F32)?;
        if let Some(gathering) = &gemm.gathering
            && let Some(groups) = &gathering.groups
        {
            passes.insert(0, gathering.sort(context, groups)?);
            passes = share_scratch(passes, &(&groups.count * (GROUP_WORDS + groups.size)));
        }
        Ok(passes)
    }
}

fn operands(context: KernelContext) -> Result<GemmOperands> {
    let [rows, stack, indices] = [0, 1, 2].map(|at| &context.fused.operands[at]);
    let last = indices.shape.len();
    let by_row = groups([0..last, last..last + 1]);
    let gathering = Gathering::new(context, &stack.shape[0], indices);
    let (quantized, weights) = QuantizedOperand::of(context, stack, false)?.unzip();
    let is_along_depth = !is_adjacent_along(&stack.expr, 2) && is_adjacent_along(&stack.expr, 1);
    let (batches, batch_rows) = match &gathering.groups {
        Some(groups) => (groups.count.clone(), groups.size),
        None => (gathering.rows.clone(), 1),
    };
    Ok(GemmOperands {
        batches,
        rows: batch_rows.into(),
        columns: stack.shape[2].clone(),
        depth: stack.shape[1].clone(),
        right_along_depth: is_along_depth || quantized.is_some(),
        weights: weights.unwrap_or_default(),
        quantized,
        norm: None,
        gate: None,
        epilogue: Epilogue::new(context.fused, &by_row),
        left: regroup(rows, &by_row),
        right: match is_along_depth {
            true => regroup(stack, &groups([0..1, 2..3, 1..2])),
            false => stack.expr.clone(),
        },
        im2col: None,
        unmerged: None,
        gathering: Some(gathering),
    })
}

impl Gathering {
    fn new(context: KernelContext, matrices: &Dim, indices: &Operand) -> Self {
        let rows = indices.shape.count();
        let usual_rows = context.estimate(&rows).div_ceil(context.estimate(matrices));
        // With fewer rows than this, so few share a matrix that sorting costs more than it spares.
        let pays = context.estimate(&rows) > MIN_GROUP.max(context.estimate(matrices) / 2);
        let fits =
            (matrices.as_constant()).is_some_and(|count| count as usize <= MAX_SORTED_MATRICES);
        // A matrix wastes half a group on average, but larger groups make better tiles.
        let size = floor_power_of_two(usual_rows).clamp(MIN_GROUP, MAX_GROUP);
        Self {
            groups: (pays && fits).then(|| Groups {
                count: rows.minimum(&(rows.div_floor(size) + matrices)),
                size,
            }),
            matrices: matrices.clone(),
            indices: flatten(indices),
            rows,
        }
    }

    /// Whether scratch memory has the groups, and so cannot have the partial sums of split-K.
    pub fn is_sorted(&self) -> bool {
        self.groups.is_some()
    }

    fn matrix_of_row<'e>(&self, emitter: &'e Emitter<'e>, row: Index<'e>) -> Index<'e> {
        let index = emitter.read(&self.indices, &Point::new([row], 1))[0];
        let dtype = self.indices.dtype(self.indices.last());
        resolve_index(emitter, index, dtype, &self.matrices)
    }

    /// The matrix of a batch, and how many rows it has.
    pub fn batch<'e>(&self, emitter: &'e Emitter<'e>, batch: Index<'e>) -> Vec<Id> {
        match self.groups {
            Some(_) => emitter.load_scratch(batch * GROUP_WORDS, GROUP_WORDS),
            None => vec![
                self.matrix_of_row(emitter, batch).id(),
                emitter.size(&Dim::ONE),
            ],
        }
    }

    /// The row at (batch, row). For padding that is one past the last.
    fn row<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> Index<'e> {
        let (batch, row) = (point.coordinates[0], point.coordinates[1]);
        self.groups.as_ref().map_or(batch, |groups| {
            let position = groups.position(batch * groups.size + row);
            Index::new(emitter, emitter.load_scratch(position, 1)[0])
        })
    }

    /// Where a point at (batch, row, depth) is among all the rows. Padding repeats the last of them.
    pub fn locate_left<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> Point<'e> {
        let row = self.row(emitter, point).min(&(&self.rows - 1));
        point.at([row, point.coordinates[2]])
    }

    /// The same for a result, whose guard fails for padding.
    pub fn locate_result<'e>(&self, emitter: &'e Emitter<'e>, point: &Point<'e>) -> Point<'e> {
        let row = self.row(emitter, point);
        let mut located = point.at([row, point.coordinates[2]]);
        if self.is_sorted() {
            located.require_below(row, &self.rows);
        }
        located
    }

    fn sort(&self, context: KernelContext, groups: &Groups) -> Result<Linked> {
        let emitter = context.emitter(template!("group_rows"));
        emitter.specialize("MATRICES", context.estimate(&self.matrices));
        emitter.specialize("GROUP_ROWS", groups.size);
        emitter.size_hook("hook_rows", &self.rows);
        emitter.size_hook("hook_groups", &groups.count);
        emitter.hook("hook_matrix_of_row", |_, [row]| {
            vec![self.matrix_of_row(&emitter, row).id()]
        });
        emitter.hook("hook_store_group", |words, [group]| {
            emitter.store_scratch(group * GROUP_WORDS, words, None);
            Vec::new()
        });
        emitter.hook("hook_store_row", |row, [slot]| {
            emitter.store_scratch(groups.position(slot), row, None);
            Vec::new()
        });
        let threads = context.hardware.workgroup_threads as usize;
        let threads = threads.min(context.estimate(&self.rows).next_power_of_two());
        emitter.finish(
            format!("sorting into groups of {}", groups.size),
            threads,
            Dim::ONE,
        )
    }
}

impl Groups {
    fn position<'e>(&self, slot: Index<'e>) -> Index<'e> {
        slot + &(&self.count * GROUP_WORDS)
    }
}
