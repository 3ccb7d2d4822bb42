//! Decomposition: composite operators in terms of simpler ones, for targets that have no kernel for
//! them.

mod elimination;
mod gathers;

use tachylite_ir::ScalarOp::{
    Add, Div, Equal, Exp, Less, LessEqual, Log, Max, Min, Mul, Not, Or, Rsqrt, Select, Sub, Tanh,
};
use tachylite_ir::{
    ArgReduce, Attention, DType, Dim, Module, Norm, Op, PagedAttention, Reduction, Result, Scalar,
    Shape, Slice, ValueId,
};

use crate::Limits;
use crate::rewrite::{Rewriter, rebuild};

/// Expands the composites that the target lacks, and splits concatenations of too many inputs.
pub fn decompose(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let nested = |_, nested: &Module| decompose(nested, limits);
    rebuild(module, nested, |rewriter, _, op, inputs| {
        Decomposer { rewriter, limits }.emit(op, &inputs)
    })
}

struct Decomposer<'a, 'module> {
    rewriter: &'a mut Rewriter<'module>,
    limits: &'a dyn Limits,
}

impl Decomposer<'_, '_> {
    fn emit(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        let max_inputs = self.limits.max_buffers() - 1;
        let is_missing = |op: &Op| {
            let types: Vec<_> = inputs
                .iter()
                .map(|&input| self.rewriter.ty(input))
                .collect();
            !self.limits.has_composite(op, &types)
        };
        match &op {
            Op::Concat { .. } if inputs.len() > max_inputs => {
                let parts = inputs.chunks(max_inputs);
                let parts = parts.map(|part| self.rewriter.emit(op.clone(), part));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                self.emit(op, &parts)
            }
            &Op::ArgReduce(wanted) if is_missing(&op) => self.arg_reduce(inputs[0], wanted),
            Op::Softmax if is_missing(&op) => {
                self.widened(inputs, |this, inputs| this.softmax(inputs[0]))
            }
            Op::LogSoftmax if is_missing(&op) => {
                self.widened(inputs, |this, inputs| this.log_softmax(inputs[0]))
            }
            &Op::Normalize { norm, epsilon } if is_missing(&op) => self
                .widened(inputs, |this, inputs| {
                    this.normalize(inputs[0], norm, epsilon)
                }),
            // Only paged attention has kernels with a soft cap or sinks.
            Op::Attention(attention)
                if attention.softcap.is_some() || inputs.len() > 4 || is_missing(&op) =>
            {
                self.widened(inputs, |this, inputs| this.attention(inputs, attention))
            }
            Op::GatherMatMul if is_missing(&op) => self.gather_matmul(inputs),
            &Op::GatherReduce { reduction, axis } if is_missing(&op) => {
                self.gather_reduce(inputs, reduction, axis)
            }
            Op::Determinant if is_missing(&op) => self.determinant(inputs[0]),
            Op::Inverse if is_missing(&op) => self.inverse(inputs[0]),
            Op::GatherElements if is_missing(&op) => self.gather_elements(inputs[0], inputs[1]),
            Op::NonZero if is_missing(&op) => self.nonzero(inputs[0]),
            Op::PagedAttention(attention) if is_missing(&op) => {
                self.paged_attention(inputs, attention)
            }
            _ => self.rewriter.emit(op, inputs),
        }
    }

    /// Copies a matrix for each row.
    fn gather_matmul(&mut self, inputs: &[ValueId]) -> Result<ValueId> {
        let (rewriter, rows) = (&mut *self.rewriter, inputs[0]);
        let (mut shape, last) = (rewriter.shape(rows), rewriter.ty(rows).rank() - 1);
        let result = shape.with(last, &rewriter.shape(inputs[1])[2]);
        shape.0.insert(last, Dim::ONE);
        let rows = rewriter.reshape(rows, &shape)?;
        let matrices = rewriter.emit(Op::Gather { axis: 0 }, &inputs[1..])?;
        let accumulator = rewriter.ty(rows).dtype.accumulator();
        let products = rewriter.emit(Op::MatMul { accumulator }, &[rows, matrices])?;
        rewriter.reshape(products, &result)
    }

    /// Computes in the accumulator's type, as the composite itself would.
    fn widened(
        &mut self,
        inputs: &[ValueId],
        compute: impl FnOnce(&mut Self, &[ValueId]) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let dtype = self.rewriter.ty(inputs[0]).dtype;
        let widen = |&input: &ValueId| self.rewriter.cast(input, dtype.accumulator());
        let inputs = inputs.iter().map(widen).collect::<Result<Vec<_>>>()?;
        let result = compute(self, &inputs)?;
        self.rewriter.cast(result, dtype)
    }

    /// The reduction of each row, repeated along the row.
    fn per_row(&mut self, reduction: Reduction, rows: ValueId) -> Result<ValueId> {
        let shape = self.rewriter.shape(rows);
        let kept = (self.rewriter).reduce_keep_dims(reduction, rows, &[shape.len() - 1])?;
        self.rewriter.broadcast(kept, &shape)
    }

    /// Two reductions suit any layout better than a sort.
    fn arg_reduce(&mut self, rows: ValueId, wanted: ArgReduce) -> Result<ValueId> {
        let extreme = self.per_row(wanted.reduction(), rows)?;
        let (shape, rewriter) = (self.rewriter.shape(rows), &mut *self.rewriter);
        let is_equal = rewriter.emit(Equal, &[rows, extreme])?;
        let is_number = rewriter.emit(Equal, &[rows, rows])?;
        let is_nan = rewriter.emit(Not, &[is_number])?;
        let is_extreme = rewriter.emit(Or, &[is_equal, is_nan])?;
        let axis = shape.len() - 1;
        let (dtype, length) = (DType::I32, shape[axis].clone());
        let positions = rewriter.emit(Op::Iota { dtype, length }, &[])?;
        let positions = rewriter.along(positions, axis, &shape)?;
        let (others, pick) = match wanted.last {
            true => (0, Reduction::Max),
            false => (i32::MAX, Reduction::Min),
        };
        let others = rewriter.splat(others.into(), &shape)?;
        let candidates = rewriter.emit(Select, &[is_extreme, positions, others])?;
        let position = rewriter.reduce_keep_dims(pick, candidates, &[axis])?;
        rewriter.cast(position, DType::I64)
    }

    fn softmax(&mut self, rows: ValueId) -> Result<ValueId> {
        let largest = self.per_row(Reduction::Max, rows)?;
        let shifted = self.rewriter.emit(Sub, &[rows, largest])?;
        let weights = self.rewriter.emit(Exp, &[shifted])?;
        let total = self.per_row(Reduction::Sum, weights)?;
        self.rewriter.emit(Div, &[weights, total])
    }

    /// The 1 of a largest element is left out of the sum, where it would swamp the other terms.
    fn log_softmax(&mut self, rows: ValueId) -> Result<ValueId> {
        let largest = self.per_row(Reduction::Max, rows)?;
        let (shape, rewriter) = (self.rewriter.shape(rows), &mut *self.rewriter);
        let last = [shape.len() - 1];
        let shifted = rewriter.emit(Sub, &[rows, largest])?;
        let zero = rewriter.splat_like(0.0, rows)?;
        let is_largest = rewriter.emit(Equal, &[shifted, zero])?;
        let ones = rewriter.cast(is_largest, rewriter.ty(rows).dtype)?;
        let count = rewriter.reduce_keep_dims(Reduction::Sum, ones, &last)?;
        let ties = rewriter.with_scalar(Sub, count, 1.0)?;
        let weights = rewriter.emit(Exp, &[shifted])?;
        let lesser = rewriter.emit(Select, &[is_largest, zero, weights])?;
        let lesser = rewriter.reduce_keep_dims(Reduction::Sum, lesser, &last)?;
        let excess = rewriter.emit(Add, &[lesser, ties])?;
        // log(1 + excess), with the rounding of that sum divided out again.
        let sum = rewriter.with_scalar(Add, excess, 1.0)?;
        let rough = rewriter.emit(Log, &[sum])?;
        let rounded = rewriter.with_scalar(Sub, sum, 1.0)?;
        let correction = rewriter.emit(Div, &[excess, rounded])?;
        let corrected = rewriter.emit(Mul, &[rough, correction])?;
        let is_tiny = rewriter.with_scalar(Equal, sum, 1.0)?;
        let logarithm = rewriter.emit(Select, &[is_tiny, excess, corrected])?;
        let logarithm = rewriter.broadcast(logarithm, &shape)?;
        rewriter.emit(Sub, &[shifted, logarithm])
    }

    fn normalize(&mut self, mut rows: ValueId, norm: Norm, epsilon: Scalar) -> Result<ValueId> {
        if norm == Norm::Layer {
            let mean = self.per_row(Reduction::Mean, rows)?;
            rows = self.rewriter.emit(Sub, &[rows, mean])?;
        }
        let squares = self.rewriter.emit(Mul, &[rows, rows])?;
        let mean_square = self.per_row(Reduction::Mean, squares)?;
        let padded = (self.rewriter).with_scalar(Add, mean_square, epsilon.to_f64())?;
        let scale = self.rewriter.emit(Rsqrt, &[padded])?;
        self.rewriter.emit(Mul, &[rows, scale])
    }

    fn attention(&mut self, inputs: &[ValueId], attention: &Attention) -> Result<ValueId> {
        let (query, key, values) = (inputs[0], inputs[1], inputs[2]);
        let matmul = Op::MatMul {
            accumulator: self.rewriter.ty(query).dtype,
        };
        let key = self.rewriter.transpose_matrices(key)?;
        let scores = self.rewriter.emit(matmul.clone(), &[query, key])?;
        let mut logits = (self.rewriter).with_scalar(Mul, scores, attention.scale.to_f64())?;
        if let Some(cap) = attention.softcap.map(Scalar::to_f64) {
            let ratios = self.rewriter.with_scalar(Div, logits, cap)?;
            let bounded = self.rewriter.emit(Tanh, &[ratios])?;
            logits = self.rewriter.with_scalar(Mul, bounded, cap)?;
        }
        if let Some(&mask) = inputs.get(3) {
            logits = self.rewriter.emit(Add, &[logits, mask])?;
        }
        let mut weights = match inputs.get(4) {
            None => self.emit(Op::Softmax, &[logits])?,
            Some(&sinks) => {
                let shape = self.rewriter.shape(logits);
                let axis = shape.len() - 1;
                let all = self.rewriter.emit(Op::Concat { axis }, &[logits, sinks])?;
                let all = self.emit(Op::Softmax, &[all])?;
                let keys = Slice::run(axis, 0, &shape[axis]);
                self.rewriter.emit(Op::Slice(keys), &[all])?
            }
        };
        if attention.zero_nan_rows {
            let is_number = self.rewriter.emit(Equal, &[weights, weights])?;
            let zero = self.rewriter.splat_like(0.0, weights)?;
            weights = self.rewriter.emit(Select, &[is_number, weights, zero])?;
        }
        self.rewriter.emit(matmul, &[weights, values])
    }

    /// Copies each sequence's blocks out of the pools, and masks what it does not see.
    fn paged_attention(&mut self, inputs: &[ValueId], paged: &PagedAttention) -> Result<ValueId> {
        let (inputs, rewriter) = (paged.inputs(inputs.iter().copied())?, &mut *self.rewriter);
        let query = rewriter.shape(inputs.query);
        let capacity = &rewriter.shape(inputs.block_table)[1] * paged.block_size;
        let table = rewriter.with_scalar(Max, inputs.block_table, 0.0)?;
        let lengths = rewriter.cast(inputs.lengths, DType::I64)?;
        let most = rewriter.dim_like(&capacity, lengths)?;
        let lengths = rewriter.emit(Min, &[lengths, most])?;
        let (keys, queries) = (rewriter.iota(&capacity)?, rewriter.iota(&query[2])?);
        // For each key along an axis, how many of its sequence's positions come from there on.
        let remaining = |rewriter: &mut Rewriter<'_>, axis: usize, shape: &[Dim]| {
            let ends = [
                rewriter.along(lengths, 0, shape)?,
                rewriter.along(keys, axis, shape)?,
            ];
            rewriter.emit(Sub, &ends)
        };
        let unless = |rewriter: &mut Rewriter<'_>, is_hidden, value, otherwise: f64| {
            let otherwise = rewriter.splat_like(otherwise, value)?;
            rewriter.emit(Select, &[is_hidden, otherwise, value])
        };

        let mut operands = vec![inputs.query];
        for pool in [inputs.keys, inputs.values] {
            let shape = rewriter.shape(pool);
            let (batch, shared, features) = (&query[0], &shape[1], &shape[2]);
            let blocks = [
                shape[0].div_floor(paged.block_size),
                shared * features * paged.block_size,
            ];
            let blocks = rewriter.reshape(pool, &blocks)?;
            let rows = rewriter.emit(Op::Gather { axis: 0 }, &[blocks, table])?;
            let by_key = Shape::new([batch, &capacity, shared, &Dim::ONE, features]);
            let rows = rewriter.reshape(rows, &by_key)?;
            // A weight of 0 would not hide a NaN.
            let remaining = remaining(rewriter, 1, &by_key)?;
            let is_unused = rewriter.with_scalar(LessEqual, remaining, 0.0)?;
            let rows = unless(rewriter, is_unused, rows, 0.0)?;
            let rows = rewriter.broadcast(rows, &by_key.with(3, query[1].div_floor(shared)))?;
            let rows = rewriter.transpose(rows, &[0, 2, 3, 1, 4])?;
            operands.push(rewriter.reshape(rows, &query.with(2, &capacity).with(3, features))?);
        }

        let scores = query.with(3, &capacity);
        let zero = Scalar::from_f64(rewriter.ty(inputs.query).dtype, 0.0);
        let mut mask = (inputs.bias).map_or_else(|| rewriter.splat(zero, &scores), Ok)?;
        let remaining = remaining(rewriter, 3, &scores)?;
        let count = rewriter.dim_like(&query[2], remaining)?;
        let first_distances = rewriter.emit(Sub, &[remaining, count])?;
        let queries = rewriter.along(queries, 2, &scores)?;
        let distances = rewriter.emit(Add, &[first_distances, queries])?;
        let mut hidden = vec![rewriter.with_scalar(LessEqual, remaining, 0.0)?];
        if paged.causal {
            hidden.push(rewriter.with_scalar(Less, distances, 0.0)?);
        }
        if let Some(window) = paged.window {
            let window = rewriter.splat_like(window as f64, distances)?;
            hidden.push(rewriter.emit(LessEqual, &[window, distances])?);
        }
        for is_hidden in hidden {
            mask = unless(rewriter, is_hidden, mask, f64::NEG_INFINITY)?;
        }
        operands.extend([mask].into_iter().chain(inputs.sinks));
        let attention = Attention {
            scale: paged.scale,
            softcap: paged.softcap,
            zero_nan_rows: true,
        };
        self.emit(Op::Attention(attention), &operands)
    }
}
