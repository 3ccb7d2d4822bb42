//! Dynamic padding, as in XLA: the past length leaves every shape, and becomes data.
//!
//! An axis that depended on it gets the size that it would have if the block table were full. The
//! padding always repeats the axis's last element. It thus fails no check that the true elements pass, and
//! changes no maximum. Such axes occur in position biases, and in tables of angles that a model computes.

use tachylite_ir::ScalarOp::{Add, Min, Mul};
use tachylite_ir::{
    DType, Dim, Module, Op, Padding, Reduction, Result, Slice, Symbol, ValueId, bail, ensure,
};

use super::Lengths;
use crate::rewrite::{Rewriter, rebuild};

/// The module without the symbol of the past length. Its first parameter is the total length, which is at
/// most the `capacity`.
pub(super) fn past_as_data(module: &Module, lengths: &Lengths, capacity: &Dim) -> Result<Module> {
    let past = lengths.past.as_symbol();
    let Some(past) = past.filter(|past| !lengths.new.symbols().contains(past)) else {
        return Ok(module.clone());
    };
    let nested = |_, nested: &Module| Ok(nested.clone());
    rebuild(module, nested, |rewriter, value, op, inputs| {
        let mut padder = Padder {
            rewriter,
            past,
            new: &lengths.new,
            capacity,
        };
        let origin = module[value].origin.as_ref();
        (padder.emit(module, value, op, &inputs)).map_err(|error| match origin {
            Some(origin) => error.context(origin),
            None => error,
        })
    })
}

struct Padder<'a, 'module> {
    rewriter: &'a mut Rewriter<'module>,
    past: Symbol,
    new: &'a Dim,
    capacity: &'a Dim,
}

impl Padder<'_, '_> {
    fn varies(&self, dim: &Dim) -> bool {
        dim.symbols().contains(&self.past)
    }

    fn with_past(&self, dim: &Dim, past: &Dim) -> Dim {
        dim.substitute(&|symbol| (symbol == self.past).then(|| past.clone()))
    }

    fn padded(&self, dim: &Dim) -> Dim {
        self.with_past(dim, &(self.capacity - self.new))
    }

    /// The axes that will be padded.
    fn padded_axes(&self, shape: &[Dim]) -> Vec<usize> {
        Vec::from_iter((0..shape.len()).filter(|&axis| self.varies(&shape[axis])))
    }

    fn emit(
        &mut self,
        module: &Module,
        value: ValueId,
        op: Op,
        inputs: &[ValueId],
    ) -> Result<ValueId> {
        let originals = &module[value].inputs;
        let shapes = originals
            .iter()
            .flat_map(|&input| module[input].ty.tensors());
        let shapes = Vec::from_iter(shapes.map(|ty| &ty.shape[..]));
        let is_in_attributes = op.symbols().contains(&self.past);
        if !is_in_attributes && !shapes.iter().copied().flatten().any(|dim| self.varies(dim)) {
            return self.rewriter.emit(op, inputs);
        }
        let is_fixed = |input: usize, axis: usize| !self.varies(&shapes[input][axis]);
        let padded_op = op.map_dims(&|dim| self.padded(dim));
        let keeps_padding = match &op {
            Op::DimValue(dim) => return self.dim_value(dim),
            Op::Iota { dtype, length } => {
                let counts = self.count_to(length)?;
                return self.rewriter.cast(counts, *dtype);
            }
            Op::Slice(slice) if is_in_attributes || !is_fixed(0, slice.axis) => {
                return self.slice(inputs[0], slice);
            }
            &Op::Gather { axis } if !is_fixed(0, axis) => {
                // A negative index counts from the true end, and not from the padded one.
                let indices = self.rewriter.cast(inputs[1], DType::I64)?;
                let size = self.dim_like(&shapes[0][axis], indices)?;
                let indices = self.rewriter.wrap_indices(indices, size)?;
                return self.rewriter.emit(op, &[inputs[0], indices]);
            }
            // An axis may move, but may not be split or merged.
            Op::Reshape(shape) => {
                let extents = |shape: &[Dim]| {
                    let extent = |axis: usize| {
                        let inner: Dim = shape[axis + 1..].iter().product();
                        (shape[axis].clone(), inner)
                    };
                    Vec::from_iter(self.padded_axes(shape).into_iter().map(extent))
                };
                extents(shape) == extents(shapes[0])
            }
            Op::Pad { .. } => matches!(
                &padded_op,
                Op::Pad { padding, .. } if padding.iter().all(|ends| *ends == Padding::NONE)
            ),
            Op::Broadcast(shape) => shape.iter().all(|dim| self.grows(dim)),
            Op::Transpose(_) | Op::Slice(_) | Op::Gather { .. } | Op::PagedAttention(_) => true,
            Op::Concat { axis } => (0..inputs.len()).all(|input| is_fixed(input, *axis)),
            Op::MatMul { .. } => is_fixed(0, shapes[0].len() - 1),
            Op::Reduce { reduction, axes } => {
                matches!(reduction, Reduction::Max | Reduction::Min)
                    || axes.iter().all(|&axis| is_fixed(0, axis))
            }
            _ => op.is_elementwise() && !is_in_attributes,
        };
        ensure!(
            keeps_padding,
            Unsupported,
            "its {} depends on the number of earlier tokens",
            op.name()
        );
        self.rewriter.emit(padded_op, inputs)
    }

    /// Whether a size is at its largest when the past is.
    fn grows(&self, size: &Dim) -> bool {
        !self.varies(size) || !self.varies(&(size - Dim::from(self.past)))
    }

    /// A linear function of the past length, as an `i64` scalar.
    fn dim_value(&mut self, dim: &Dim) -> Result<ValueId> {
        if !self.varies(dim) {
            return self.rewriter.emit(Op::DimValue(dim.clone()), &[]);
        }
        let intercept = self.with_past(dim, &Dim::ZERO);
        let slope = self.with_past(dim, &Dim::ONE) - &intercept;
        if *dim != &slope * Dim::from(self.past) + &intercept {
            bail!(
                Unsupported,
                "the size {dim} is not linear in the past length"
            );
        }
        let total = self.rewriter.parameters()[0];
        let total = self.rewriter.reshape(total, &[])?;
        let total = self.rewriter.cast(total, DType::I64)?;
        let offset = self.dim_value(&(intercept - &slope * self.new))?;
        let slope = self.dim_value(&slope)?;
        let scaled = self.rewriter.emit(Mul, &[total, slope])?;
        self.rewriter.emit(Add, &[scaled, offset])
    }

    fn dim_like(&mut self, dim: &Dim, like: ValueId) -> Result<ValueId> {
        let value = self.dim_value(dim)?;
        self.rewriter.repeated(value, &self.rewriter.shape(like))
    }

    /// 0, 1, 2, ... up to a length, and then its padding.
    fn count_to(&mut self, length: &Dim) -> Result<ValueId> {
        ensure!(
            self.grows(length),
            Unsupported,
            "the size {length} does not grow with the past length"
        );
        let counts = self.rewriter.iota(&self.padded(length))?;
        if !self.varies(length) {
            return Ok(counts);
        }
        let last = self.dim_like(&(length - 1), counts)?;
        self.rewriter.emit(Min, &[counts, last])
    }

    fn slice(&mut self, data: ValueId, slice: &Slice) -> Result<ValueId> {
        let counts = self.count_to(&slice.length)?;
        let offsets = self.rewriter.with_scalar(Mul, counts, slice.step as f64)?;
        let start = self.dim_like(&slice.start, counts)?;
        let positions = self.rewriter.emit(Add, &[start, offsets])?;
        (self.rewriter).emit(Op::Gather { axis: slice.axis }, &[data, positions])
    }
}
