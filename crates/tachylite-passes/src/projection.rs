//! Norm and gate fusion: a matmul by weights takes in the norm before it and the gated linear unit
//! after it, where the target has one kernel for them.
//!
//! Neither is elementwise work on one matmul, so [`fuse`](crate::fuse) cannot make it a prologue or an
//! epilogue. With both, a layer of a language model is four matmuls and attention.

use tachylite_ir::ScalarOp::{Add, Cast, Gelu, GeluTanh, Mul, Sigmoid};
use tachylite_ir::{
    Constant, DType, Gate, Module, Norm, Op, Projection, Result, Scalar, ScalarOp, ValueId,
};

use crate::Limits;
use crate::quantized::to_quantized;
use crate::rewrite::{Rewriter, either_order, rebuild};
use crate::users::Users;

/// Turns matmuls into projections, within the target's limits.
pub fn fuse_projections(module: &Module, limits: &dyn Limits) -> Result<Module> {
    let users = Users::new(module);
    let nested = |_, nested: &Module| fuse_projections(nested, limits);
    rebuild(module, nested, |rewriter, value, op, inputs| {
        let found = Product::gated(module, &users, value).or_else(|| Product::plain(module, value));
        let fused = found.map(|product| product.emit(rewriter, module, limits));
        match fused.transpose()?.flatten() {
            Some(projection) => Ok(projection),
            None => rewriter.emit(op, &inputs),
        }
    })
}

/// Rows times constant weights. With a gate, its columns come first.
struct Product {
    rows: ValueId,
    weights: Constant,
    gate: Option<Gate>,
}

impl Product {
    fn plain(module: &Module, value: ValueId) -> Option<Self> {
        let (Op::MatMul { .. }, &[rows, weights]) = (&module[value].op, &module[value].inputs[..])
        else {
            return None;
        };
        let Op::Literal(weights) = &module[weights].op else {
            return None;
        };
        (weights.shape().len() == 2 && weights.dtype().is_float()).then(|| Self {
            rows,
            weights: weights.clone(),
            gate: None,
        })
    }

    /// `activation(rows * gate) * (rows * up)`, by two matmuls or by the halves of one.
    fn gated(module: &Module, users: &Users, value: ValueId) -> Option<Self> {
        let mut orders = either_order(operands(module, value, Mul)?).into_iter();
        orders.find_map(|(active, up)| {
            let (gate, sums) = activation(module, beneath_casts(module, active))?;
            let sides = [sums, beneath_casts(module, up)];
            let (product, matmuls) = match halves_of(module, sides) {
                Some(whole) => (Self::plain(module, whole)?, [whole; 2]),
                None => {
                    let [first, second] = sides.map(|side| Self::plain(module, side));
                    (first?.beside(second?)?, sides)
                }
            };
            let leads_only_here = |&matmul: &ValueId| leads_only_to(users, matmul, value);
            (product.weights.dtype() == module.ty(value).dtype
                && matmuls.iter().all(leads_only_here))
            .then(|| Self {
                gate: Some(gate),
                ..product
            })
        })
    }

    /// Beside floats or codes of the other sign, codes would have to be dequantised for good.
    fn beside(self, other: Self) -> Option<Self> {
        let sign = |each: &Self| Some(each.weights.as_quantized()?.is_signed());
        if self.rows != other.rows || sign(&self) != sign(&other) {
            return None;
        }
        let both =
            Constant::lazy(Op::Concat { axis: 1 }, vec![self.weights, other.weights]).ok()?;
        let weights = match to_quantized(&both) {
            Some(quantized) => Constant::quantized(quantized).ok()?,
            None => both,
        };
        Some(Self { weights, ..self })
    }

    /// The projection with as much as the target fuses, if that is anything.
    fn emit(
        &self,
        rewriter: &mut Rewriter<'_>,
        module: &Module,
        limits: &dyn Limits,
    ) -> Result<Option<ValueId>> {
        let ty = module.ty(self.rows);
        let attributes = |normalized: Option<&Normalized>| Projection {
            norm: normalized.map(|normalized| normalized.norm),
            epsilon: normalized.map_or(0.0_f32.into(), |normalized| normalized.epsilon),
            gate: self.gate,
        };
        let fuses = |normalized: Option<&Normalized>| {
            limits.fuses_projection(&attributes(normalized), ty, &self.weights)
        };
        let normalized = Normalized::find(module, self.rows).filter(|found| fuses(Some(found)));
        let originals = match &normalized {
            Some(normalized) => normalized.inputs.clone(),
            None if self.gate.is_some() && fuses(None) => vec![self.rows],
            None => return Ok(None),
        };
        let mut inputs = Vec::new();
        for input in rewriter.replacements_of(&originals) {
            inputs.push(rewriter.reshape(input, &ty.shape)?);
        }
        inputs.insert(1, rewriter.literal(&self.weights)?);
        let projection = Op::Projection(attributes(normalized.as_ref()));
        rewriter.emit(projection, &inputs).map(Some)
    }
}

/// `normalize(rows) * scale + shift`, which may end after either step.
struct Normalized {
    norm: Norm,
    epsilon: Scalar,
    /// The rows, and then the scale and the shift.
    inputs: Vec<ValueId>,
}

impl Normalized {
    fn find(module: &Module, value: ValueId) -> Option<Self> {
        let length = module.ty(value).shape.last();
        let bare = |value| {
            let value = beneath_casts_and_reshapes(module, value);
            let Op::Normalize { norm, epsilon } = module[value].op else {
                return None;
            };
            let (mut rows, ty) = (module[value].inputs[0], module.ty(value));
            if operands::<1>(module, rows, Cast(DType::F32))
                .is_some_and(|[narrow]| matches!(module.ty(narrow).dtype, DType::F16 | DType::BF16))
            {
                rows = module[rows].inputs[0];
            }
            (ty.shape.last() == length && ty.dtype != DType::F64).then(|| Self {
                norm,
                epsilon,
                inputs: vec![rows],
            })
        };
        let then = |value, op, inner: &dyn Fn(ValueId) -> Option<Self>| {
            let pair = operands(module, beneath_casts_and_reshapes(module, value), op)?;
            either_order(pair).into_iter().find_map(|(first, second)| {
                let mut found = inner(first)?;
                found.inputs.push(second);
                Some(found)
            })
        };
        let scaled = |value| then(value, Mul, &bare);
        (bare(value).or_else(|| scaled(value))).or_else(|| then(value, Add, &scaled))
    }
}

/// The activation that gives a value, and its input.
fn activation(module: &Module, value: ValueId) -> Option<(Gate, ValueId)> {
    let input = |value, op| Some(beneath_casts(module, operands::<1>(module, value, op)?[0]));
    match module[value].op {
        Op::Elementwise(Gelu) => Some((Gate::Gelu, input(value, Gelu)?)),
        Op::Elementwise(GeluTanh) => Some((Gate::GeluTanh, input(value, GeluTanh)?)),
        _ => {
            let factors = operands(module, value, Mul)?.map(|each| beneath_casts(module, each));
            let mut orders = either_order(factors).into_iter();
            let (sums, _) = orders.find(|&(sums, other)| input(other, Sigmoid) == Some(sums))?;
            Some((Gate::Silu, sums))
        }
    }
}

/// The value whose columns are those of these two, in order.
fn halves_of(module: &Module, sides: [ValueId; 2]) -> Option<ValueId> {
    let whole = *module[sides[0]].inputs.first()?;
    let is_half = |(half, side): (usize, ValueId)| match &module[side].op {
        Op::Slice(slice) if module[side].inputs[0] == whole => {
            let shape = &module.ty(whole).shape;
            (slice.axis, slice.step) == (shape.len() - 1, 1)
                && slice.start == &slice.length * half
                && shape[slice.axis] == &slice.length * 2
        }
        _ => false,
    };
    (sides.into_iter().enumerate().all(is_half)).then_some(whole)
}

/// Whether nothing needs a value once `end` no longer does.
fn leads_only_to(users: &Users, value: ValueId, end: ValueId) -> bool {
    /// A slice, a sigmoid and a product, each with a cast before and after it.
    const MAX_STEPS: usize = 10;
    let mut front = vec![value];
    for _ in 0..MAX_STEPS {
        let is_needed = |&each: &ValueId| users.is_output(each) || each > end;
        if front.iter().any(is_needed) {
            return false;
        }
        let next = front.iter().flat_map(|&each| users.of(each));
        front = Vec::from_iter(next.copied().filter(|&user| user != end));
        front.sort_unstable();
        front.dedup();
    }
    front.is_empty()
}

fn operands<const N: usize>(module: &Module, value: ValueId, op: ScalarOp) -> Option<[ValueId; N]> {
    let inputs = module[value].inputs[..].try_into().ok();
    inputs.filter(|_| module[value].op == op.into())
}

/// Exporters widen to `f32` around a step, as a projection does within itself.
fn beneath_casts(module: &Module, mut value: ValueId) -> ValueId {
    let is_narrow_float = |value| module.ty(value).dtype.accumulator() == DType::F32;
    while let Op::Elementwise(Cast(_)) = module[value].op
        && is_narrow_float(value)
        && is_narrow_float(module[value].inputs[0])
    {
        value = module[value].inputs[0];
    }
    value
}

fn beneath_casts_and_reshapes(module: &Module, value: ValueId) -> ValueId {
    let mut value = beneath_casts(module, value);
    while let Op::Reshape(_) = module[value].op {
        value = beneath_casts(module, module[value].inputs[0]);
    }
    value
}
