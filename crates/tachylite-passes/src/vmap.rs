//! Automatic batching, as JAX's `vmap` does it: a module for one item becomes a module for many.
//!
//! Every value that differs among the items gains a leading axis. A value that they share stays as it
//! is, so weights are read once, and a GEMV becomes a GEMM.

use tachylite_ir::ScalarOp::{Add, Equal, Mul, Select};
use tachylite_ir::{
    Access, Dim, Module, Op, Padding, Result, Shape, Slice, TensorType, ValueId, Window, bail,
};

use crate::rewrite::Rewriter;
use crate::simplify;

/// The module for `count` items. The parameters for which `is_mapped` holds gain a leading axis, and so
/// do the outputs, except that all items write into the same state of a `scatter_in_place`. Fails with
/// `Unsupported` if control flow, among others, depends on an item.
pub fn vmap(module: &Module, is_mapped: &[bool], count: &Dim) -> Result<Module> {
    let mut batcher = Batcher {
        rewriter: Rewriter::new(module, &simplify::RULES),
        count,
    };
    let mut is_batched = vec![false; module.len()];
    let mut is_mapped = is_mapped.iter();
    for (value, instruction) in module.iter() {
        let (op, inputs) = batcher.rewriter.begin(value);
        let operand = |(value, original): (ValueId, &ValueId)| Operand {
            value,
            is_batched: is_batched[original.index()],
        };
        let operands = Vec::from_iter(inputs.iter().copied().zip(&instruction.inputs).map(operand));
        let (replacement, differs) = match op {
            Op::Parameter { name, ty } if is_mapped.next() == Some(&true) => {
                let ty = TensorType::new(ty.dtype, batcher.with_batch(&ty.shape).0);
                (
                    batcher.rewriter.emit(Op::Parameter { name, ty }, &[])?,
                    true,
                )
            }
            op if operands.iter().any(|operand| operand.is_batched) => {
                let differs = op != Op::ScatterInPlace;
                (batcher.emit(op, &operands)?, differs)
            }
            op => (batcher.rewriter.emit(op, &inputs)?, false),
        };
        is_batched[value.index()] = differs;
        batcher.rewriter.end(value, replacement);
    }
    let mut outputs = batcher.rewriter.replacements_of(module.outputs());
    for (output, &original) in outputs.iter_mut().zip(module.outputs()) {
        let (value, is_batched) = (*output, is_batched[original.index()]);
        if module[original].op != Op::ScatterInPlace {
            *output = batcher.batched(Operand { value, is_batched })?;
        }
    }
    batcher.rewriter.finish(&outputs)
}

#[derive(Clone, Copy)]
struct Operand {
    value: ValueId,
    is_batched: bool,
}

struct Batcher<'a> {
    rewriter: Rewriter<'a>,
    count: &'a Dim,
}

impl Batcher<'_> {
    fn with_batch(&self, shape: &[Dim]) -> Shape {
        Shape::new([self.count].into_iter().chain(shape))
    }

    /// The operand with a batch axis, along which it is repeated if the items share it.
    fn batched(&mut self, operand: Operand) -> Result<ValueId> {
        if operand.is_batched {
            return Ok(operand.value);
        }
        let shape = self.with_batch(&self.rewriter.shape(operand.value));
        let one = self.rewriter.reshape(operand.value, &shape.with(0, 1))?;
        self.rewriter.broadcast(one, &shape)
    }

    /// The operand with the batch merged into its own first axis.
    fn merged(&mut self, operand: Operand) -> Result<ValueId> {
        let value = self.batched(operand)?;
        let shape = self.rewriter.shape(value);
        let merged = Shape::new(&shape[1..]).with(0, &shape[0] * &shape[1]);
        self.rewriter.reshape(value, &merged)
    }

    /// Emits an operator on operands of which all but the `shared` ones are [merged](Self::merged).
    fn emit_merged(&mut self, op: Op, operands: &[Operand], shared: &[usize]) -> Result<ValueId> {
        let mut inputs = Vec::new();
        for (position, &operand) in operands.iter().enumerate() {
            inputs.push(match (shared.contains(&position), operand.is_batched) {
                (false, _) => self.merged(operand)?,
                (true, false) => operand.value,
                (true, true) => bail!(Unsupported, "a batch cannot share a {}", op.name()),
            });
        }
        self.rewriter.emit(op, &inputs)
    }

    /// The inverse of [`Self::merged`].
    fn split(&mut self, value: ValueId) -> Result<ValueId> {
        let shape = self.rewriter.shape(value);
        let own = shape.with(0, shape[0].div_floor(self.count));
        self.rewriter.reshape(value, &self.with_batch(&own))
    }

    fn emit(&mut self, op: Op, operands: &[Operand]) -> Result<ValueId> {
        let next = |axes: &[usize]| Vec::from_iter(axes.iter().map(|axis| axis + 1));
        let mut shared = None;
        let op = match op {
            Op::Reshape(shape) => Op::Reshape(self.with_batch(&shape)),
            Op::Broadcast(shape) => Op::Broadcast(self.with_batch(&shape)),
            Op::Transpose(permutation) => Op::Transpose([vec![0], next(&permutation)].concat()),
            Op::Slice(slice) => Op::Slice(Slice {
                axis: slice.axis + 1,
                ..slice
            }),
            Op::Concat { axis } => Op::Concat { axis: axis + 1 },
            Op::Pad { padding, value } => {
                let padding = [vec![Padding::NONE], padding].concat();
                Op::Pad { padding, value }
            }
            Op::Reduce { reduction, axes } => {
                let axes = next(&axes);
                Op::Reduce { reduction, axes }
            }
            Op::WindowReduce { reduction, windows } => {
                let windows = [vec![Window::UNIT], windows].concat();
                Op::WindowReduce { reduction, windows }
            }
            Op::Gather { axis } => return self.gather(axis, operands[0], operands[1]),
            Op::Scatter { .. } => return self.scatter(op, operands),
            Op::MatMul { .. } => return self.matmul(op, operands[0], operands[1]),
            Op::ScatterInPlace => return self.emit_merged(op, operands, &[0]),
            Op::Conv(_) => {
                let merged = self.emit_merged(op, operands, &[1])?;
                return self.split(merged);
            }
            Op::PagedAttention(_) => {
                let merged = self.emit_merged(op, operands, &[1, 2])?;
                return self.split(merged);
            }
            Op::GatherMatMul if !operands[1].is_batched => {
                shared = Some(1);
                op
            }
            Op::GatherReduce { reduction, axis }
                if !operands[1..].iter().any(|tap| tap.is_batched) =>
            {
                let (axis, inputs) = (axis + 1, [0, 1, 2].map(|at| operands[at].value));
                return (self.rewriter).emit(Op::GatherReduce { reduction, axis }, &inputs);
            }
            Op::BitCast(_) | Op::Attention(_) | Op::TopK { .. } | Op::Scan { .. } => op,
            _ if op.is_elementwise() || op.access() == Access::Rowwise => op,
            _ => bail!(Unsupported, "a batch cannot share a {}", op.name()),
        };
        let input = |(position, &operand): (usize, &Operand)| match shared == Some(position) {
            true => Ok(operand.value),
            false => self.batched(operand),
        };
        let inputs: Vec<_> = operands
            .iter()
            .enumerate()
            .map(input)
            .collect::<Result<_>>()?;
        self.rewriter.emit(op, &inputs)
    }

    fn matmul(&mut self, op: Op, left: Operand, right: Operand) -> Result<ValueId> {
        let left = self.batched(left)?;
        if !right.is_batched && self.rewriter.ty(right.value).rank() == 2 {
            return self.rewriter.emit(op, &[left, right.value]);
        }
        let right = self.batched(right)?;
        let [outer, own] = [left, right].map(|operand| self.rewriter.shape(operand));
        let shape = [&outer[..outer.len() - 2], &own[own.len() - 2..]].concat();
        let mut aligned = own.0;
        aligned.splice(1..1, vec![Dim::ONE; shape.len() - aligned.len()]);
        let right = self.rewriter.reshape(right, &aligned)?;
        let right = self.rewriter.broadcast(right, &shape)?;
        self.rewriter.emit(op, &[left, right])
    }

    fn gather(&mut self, axis: usize, data: Operand, indices: Operand) -> Result<ValueId> {
        if !indices.is_batched {
            let op = Op::Gather { axis: axis + 1 };
            return self.rewriter.emit(op, &[data.value, indices.value]);
        }
        let (mut table, mut positions) = (data.value, indices.value);
        // Each item's data becomes a stretch of one axis.
        if data.is_batched {
            let shape = self.rewriter.shape(table);
            let size = &shape[axis + 1];
            let order = (1..=axis).chain([0]).chain(axis + 1..shape.len());
            let moved = self.rewriter.transpose(table, &Vec::from_iter(order))?;
            let merged = Shape::new(&shape[1..]).with(axis, self.count * size);
            table = self.rewriter.reshape(moved, &merged)?;
            let (_, clamped) = self.rewriter.wrapped_and_clamped(positions, size)?;
            positions = self.within_own_stretch(clamped, size)?;
        }
        let gathered = self
            .rewriter
            .emit(Op::Gather { axis }, &[table, positions])?;
        let rank = self.rewriter.ty(gathered).rank();
        let order = [axis].into_iter().chain(0..axis).chain(axis + 1..rank);
        self.rewriter.transpose(gathered, &Vec::from_iter(order))
    }

    fn scatter(&mut self, op: Op, operands: &[Operand]) -> Result<ValueId> {
        let [data, indices] = [self.batched(operands[0])?, self.batched(operands[1])?];
        let size = self.rewriter.shape(data)[1].clone();
        let (own, clamped) = self.rewriter.wrapped_and_clamped(indices, &size)?;
        let positions = self.within_own_stretch(clamped, &size)?;
        let is_in_range = self.rewriter.emit(Equal, &[own, clamped])?;
        let beyond = self.rewriter.dim_like(&(self.count * size), positions)?;
        let mut operands = operands.to_vec();
        operands[1] = Operand {
            value: (self.rewriter).emit(Select, &[is_in_range, positions, beyond])?,
            is_batched: true,
        };
        let merged = self.emit_merged(op, &operands, &[])?;
        self.rewriter.reshape(merged, &self.rewriter.shape(data))
    }

    /// Each item's indices, plus `size` for each earlier item.
    fn within_own_stretch(&mut self, indices: ValueId, size: &Dim) -> Result<ValueId> {
        let rewriter = &mut self.rewriter;
        let items = rewriter.iota(self.count)?;
        let items = rewriter.along(items, 0, &rewriter.shape(indices))?;
        let size = rewriter.dim_like(size, items)?;
        let starts = rewriter.emit(Mul, &[items, size])?;
        rewriter.emit(Add, &[starts, indices])
    }
}
