//! Peephole matching of superinstructions: short runs of operators that one loop does together,
//! with the same roundings.

use tachylite_ir::{DType, Node, NodeId, ScalarOp};

use super::bound::BoundExpr;
use crate::elements::ComputeType;
use crate::microkernels::{AffineClamp, Bounds, Dequantizer, Quantizer, VectorOp};

/// A vector operation, and the nodes that it reads in place of its own node's operands.
pub(super) type Superinstruction = (VectorOp, [NodeId; 3]);

struct Peephole<'a> {
    bound: &'a BoundExpr<'a>,
    uses: Vec<usize>,
    found: Vec<Option<Superinstruction>>,
}

/// For each node, the superinstruction that ends there, if any.
pub(super) fn recognize(bound: &BoundExpr<'_>) -> Vec<Option<Superinstruction>> {
    let mut uses = vec![0; bound.expr.len()];
    let operands = bound.expr.iter().flat_map(|(id, ..)| bound.operands(id));
    for node in operands.chain(bound.stores.iter().map(|(node, _)| node)) {
        uses[node.index()] += 1;
    }
    let mut peephole = Peephole {
        bound,
        uses,
        found: Vec::new(),
    };
    for (id, _, dtype) in bound.expr.iter() {
        let is_f32 = dtype.is_float() && ComputeType::of(dtype) == ComputeType::F32;
        let superinstruction = match is_f32 {
            true => peephole.superinstruction(id),
            false if ComputeType::of(dtype) == ComputeType::I32 => {
                peephole.quantize(id).or_else(|| peephole.bits(id))
            }
            false => None,
        };
        peephole.found.push(superinstruction);
    }
    peephole.found
}

impl Peephole<'_> {
    fn superinstruction(&self, node: NodeId) -> Option<Superinstruction> {
        let Node::Apply(op, _) = self.bound.expr[node] else {
            return None;
        };
        match (op, self.bound.operands(node)) {
            (ScalarOp::Sub, &[x, y]) => self.affine_clamp(ScalarOp::Add, x, -self.constant(y)?),
            (ScalarOp::Div, &[x, y]) => Some((VectorOp::Divide(self.constant(y)?), [x; 3])),
            (ScalarOp::Select, &[condition, y, z]) => self.choose(condition, y, z),
            // Of two zeros the first is taken, but an affine clamp would take the one that it is
            // given.
            (ScalarOp::Min | ScalarOp::Max, &[x, _]) if self.constant(x) == Some(0.0) => None,
            (ScalarOp::Add | ScalarOp::Mul | ScalarOp::Min | ScalarOp::Max, &[x, y]) => self
                .commutative(op, x, y)
                .or_else(|| self.commutative(op, y, x)),
            _ => None,
        }
    }

    /// A selection by comparing a float with a constant, as activations have.
    fn choose(&self, condition: NodeId, y: NodeId, z: NodeId) -> Option<Superinstruction> {
        let &[left, right] = self.inner(condition, ScalarOp::Less)? else {
            return None;
        };
        let (x, threshold, sign) = match self.constant(right) {
            _ if ComputeType::of(self.bound.expr.dtype(left)) != ComputeType::F32 => return None,
            Some(0.0)
                if left == z
                    && let Some(slope) = self.slope(y, z) =>
            {
                return Some((VectorOp::Leaky(slope), [z; 3]));
            }
            Some(threshold) => (left, threshold, 0.0),
            None => (right, self.constant(left)?, -0.0),
        };
        Some((VectorOp::Choose { threshold, sign }, [x, y, z]))
    }

    /// A cast of `round(x / divisor) + zero` to a small integer.
    fn quantize(&self, node: NodeId) -> Option<Superinstruction> {
        let (&Node::Apply(ScalarOp::Cast(target), _), &[shifted]) =
            (&self.bound.expr[node], self.bound.operands(node))
        else {
            return None;
        };
        let bounds = Bounds::of(target).filter(|_| self.bound.expr.dtype(shifted) == DType::F32)?;
        self.quantize_by_constants(shifted, bounds).or_else(|| {
            let &[rounded, zero] = self.inner(shifted, ScalarOp::Add)? else {
                return None;
            };
            let ratio = self.inner(self.inner(rounded, ScalarOp::Round)?[0], ScalarOp::Div)?;
            Some((VectorOp::QuantizeBy(bounds), [ratio[0], ratio[1], zero]))
        })
    }

    fn quantize_by_constants(&self, shifted: NodeId, bounds: Bounds) -> Option<Superinstruction> {
        let (rounded, zero) = (self.with_constant(shifted, ScalarOp::Add))
            .filter(|&(_, zero)| zero.fract() == 0.0 && zero.abs() <= u16::MAX.into())
            .unwrap_or((shifted, 0.0));
        let steps = self.inner(rounded, ScalarOp::Round)?[0];
        let (x, divisor) = self
            .with_constant(steps, ScalarOp::Div)
            .map_or((steps, None), |(x, divisor)| (x, Some(divisor)));
        Some((
            VectorOp::Quantize(Quantizer {
                divisor,
                zero,
                bounds,
            }),
            [x; 3],
        ))
    }

    /// A cast of an `i32` value to a byte, or an exclusive or with a constant, or one after the
    /// other. That is how signed codes become unsigned.
    fn bits(&self, node: NodeId) -> Option<Superinstruction> {
        let expr = self.bound.expr;
        match (&expr[node], self.bound.operands(node)) {
            (Node::Apply(ScalarOp::Cast(DType::U8), _), &[x])
                if ComputeType::of(expr.dtype(x)) == ComputeType::I32 =>
            {
                Some((
                    VectorOp::Bits {
                        keep: u8::MAX.into(),
                        flip: 0,
                    },
                    [x; 3],
                ))
            }
            (Node::Apply(ScalarOp::Xor, _), &[x, y]) if let Node::Constant(constant) = expr[y] => {
                let (keep, operands) = match self.found[x.index()] {
                    Some((VectorOp::Bits { keep, flip: 0 }, operands)) => (keep, operands),
                    _ => (u32::MAX, [x; 3]),
                };
                Some((
                    VectorOp::Bits {
                        keep,
                        flip: constant.to_i64() as u32,
                    },
                    operands,
                ))
            }
            _ => None,
        }
    }

    /// `x * y`, where `x` is a cast of an `i32` value, perhaps less a constant.
    fn dequantize(&self, x: NodeId, y: NodeId) -> Option<Superinstruction> {
        let integer = |node| {
            let integer = self.inner(node, ScalarOp::Cast(DType::F32))?[0];
            (ComputeType::of(self.bound.expr.dtype(integer)) == ComputeType::I32).then_some(integer)
        };
        let Some(scale) = self.constant(y) else {
            return Some((VectorOp::Rescale, [integer(x)?, y, y]));
        };
        let (cast, zero) = self.with_constant(x, ScalarOp::Sub).unwrap_or((x, 0.0));
        Some((
            VectorOp::Dequantize(Dequantizer { zero, scale }),
            [integer(cast)?; 3],
        ))
    }

    /// The operands of an inner node that applies `op` with a constant on the right.
    fn with_constant(&self, node: NodeId, op: ScalarOp) -> Option<(NodeId, f32)> {
        let operands = self.inner(node, op)?;
        Some((operands[0], self.constant(operands[1])?))
    }

    fn commutative(&self, op: ScalarOp, x: NodeId, y: NodeId) -> Option<Superinstruction> {
        if op == ScalarOp::Mul
            && let Some(superinstruction) = self.dequantize(x, y)
        {
            return Some(superinstruction);
        }
        if let Some(constant) = self.constant(y) {
            return self.affine_clamp(op, x, constant);
        }
        match op {
            ScalarOp::Mul if self.inner(y, ScalarOp::Sigmoid)? == [x] => {
                Some((VectorOp::Silu, [x; 3]))
            }
            ScalarOp::Add
                if let Some((VectorOp::Rescale, [integer, scale, _])) = self.found[x.index()] =>
            {
                (self.uses[x.index()] == 1).then_some((VectorOp::RescaleAdd, [integer, scale, y]))
            }
            ScalarOp::Add if self.found[x.index()].is_none() => {
                let factors = self.inner(x, ScalarOp::Mul)?;
                Some((VectorOp::MulAdd, [factors[0], factors[1], y]))
            }
            _ => None,
        }
    }

    /// `op` with a constant, as the next stage of the affine clamp that `x` is or else as a new
    /// one.
    fn affine_clamp(&self, op: ScalarOp, x: NodeId, constant: f32) -> Option<Superinstruction> {
        let extended = match self.found[x.index()] {
            Some((VectorOp::AffineClamp(affine_clamp), operands)) if self.uses[x.index()] == 1 => {
                affine_clamp
                    .then(op, constant)
                    .map(|affine_clamp| (affine_clamp, operands))
            }
            _ => None,
        };
        let (affine_clamp, operands) =
            extended.or_else(|| Some((AffineClamp::IDENTITY.then(op, constant)?, [x; 3])))?;
        Some((VectorOp::AffineClamp(affine_clamp), operands))
    }

    /// The factor, if `product` is `x` times a constant.
    fn slope(&self, product: NodeId, x: NodeId) -> Option<f32> {
        match *self.inner(product, ScalarOp::Mul)? {
            [left, right] if left == x => self.constant(right),
            [left, right] if right == x => self.constant(left),
            _ => None,
        }
    }

    /// The operands of a node that applies `op` and has one use.
    fn inner(&self, node: NodeId, op: ScalarOp) -> Option<&[NodeId]> {
        let applies = matches!(self.bound.expr[node], Node::Apply(applied, _) if applied == op);
        let operands = self.bound.operands(node);
        (applies && self.uses[node.index()] == 1 && !operands.is_empty()).then_some(operands)
    }

    fn constant(&self, node: NodeId) -> Option<f32> {
        match self.bound.expr[node] {
            Node::Constant(value) => Some(value.to_f64() as f32).filter(|value| !value.is_nan()),
            _ => None,
        }
    }
}
