//! Requantisation: the epilogue of a quantised layer, which has a microkernel of its own. In the
//! [`Interpreter`](super::Interpreter) it would take longer than a shallow layer's GEMM.

use tachylite_ir::{DType, Node, NodeId, ScalarOp};

use super::bound::BoundExpr;
use super::peephole::{self, Superinstruction};
use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::view::{Grouping, View};
use crate::kernels::worker::Worker;
use crate::microkernels::{Dequantizer, Quantizer, Requantize, VectorOp};

/// A [`Requantize`] over row-major views.
pub struct Requantization(Requantize<View>);

struct Matcher<'a> {
    bound: &'a BoundExpr<'a>,
    superinstructions: Vec<Option<Superinstruction>>,
    grouping: &'a Grouping,
}

impl Requantization {
    /// The whole of an expression, if it has this form.
    pub fn find(bound: &BoundExpr<'_>, grouping: &Grouping) -> Option<Self> {
        let [(stored, access)] = &bound.stores[..] else {
            return None;
        };
        let output = access.view(grouping);
        if output.dtype.bits() != 8 || !output.is_row_major() {
            return None;
        }
        let matcher = Matcher {
            bound,
            superinstructions: peephole::recognize(bound),
            grouping,
        };
        let (last, real) = matcher.quantize(*stored)?;
        let (residual, real) = matcher.peel(real, |term| {
            let (dequantizer, codes) = matcher.dequantize(term)?;
            Some((matcher.load(codes, DType::U8)?, dequantizer))
        });
        let (rounding, real) = match matcher.round_trip(real) {
            Some((rounding, real)) => (Some(rounding), real),
            None => (None, real),
        };
        let (bias, scaled) = matcher.peel(real, |term| matcher.load(term, DType::F32));
        let (scales, scale, integer) = match matcher.superinstructions[scaled.index()]? {
            (VectorOp::Rescale, [integer, scales, _]) => {
                (Some(matcher.load(scales, DType::F32)?), 1.0, integer)
            }
            (VectorOp::Dequantize(Dequantizer { zero: 0.0, scale }), [integer, ..]) => {
                (None, scale, integer)
            }
            _ => return None,
        };
        let (shifts, sums) = match (&bound.expr[integer], bound.operands(integer)) {
            (Node::Apply(ScalarOp::Sub, _), &[sums, shifts]) => {
                (Some(matcher.load(shifts, DType::I32)?), sums)
            }
            _ => (None, integer),
        };
        let requantize = Requantize {
            shifts,
            scales,
            scale,
            bias,
            rounding,
            residual,
            last,
            output,
        };
        (Some(sums) == bound.given).then_some(Self(requantize))
    }

    /// # Safety
    /// As for [`Interpreter::run`](super::Interpreter::run).
    pub unsafe fn run(&self, worker: &Worker<'_>, block: &Block, sums: AnyMatrixPtr) {
        let matrices = self.0.map(|view| AnyMatrixPtr {
            start: view.address(
                worker.base(view.place),
                block.rows.start,
                block.columns.start,
            ),
            stride: view.rows.inner_stride(),
        });
        // SAFETY: every view is row-major, has the type that was matched, and covers the block.
        unsafe {
            worker
                .microkernels
                .requantize(&matrices, sums.cast(), block.extent())
        }
    }
}

impl Matcher<'_> {
    fn quantize(&self, node: NodeId) -> Option<(Quantizer, NodeId)> {
        match self.superinstructions[node.index()]? {
            (VectorOp::Quantize(quantizer), [real, ..]) => Some((quantizer, real)),
            _ => None,
        }
    }

    fn dequantize(&self, node: NodeId) -> Option<(Dequantizer, NodeId)> {
        match self.superinstructions[node.index()]? {
            (VectorOp::Dequantize(dequantizer), [codes, ..]) => Some((dequantizer, codes)),
            _ => None,
        }
    }

    /// A quantisation that is undone at once.
    fn round_trip(&self, node: NodeId) -> Option<((Quantizer, Dequantizer), NodeId)> {
        let (dequantizer, codes) = self.dequantize(node)?;
        let (quantizer, real) = self.quantize(codes)?;
        Some(((quantizer, dequantizer), real))
    }

    fn load(&self, node: NodeId, dtype: DType) -> Option<View> {
        let view = self.bound.reads[node.index()].as_ref()?.view(self.grouping);
        let is_load = matches!(self.bound.expr[node], Node::Load { .. });
        (is_load && view.dtype == dtype && view.is_row_major()).then_some(view)
    }

    /// If a node adds a term that `matches`, what that gives and the other term. Else the node.
    fn peel<T>(&self, node: NodeId, matches: impl Fn(NodeId) -> Option<T>) -> (Option<T>, NodeId) {
        let (Node::Apply(ScalarOp::Add, _), &[left, right]) =
            (&self.bound.expr[node], self.bound.operands(node))
        else {
            return (None, node);
        };
        let mut orders = [(left, right), (right, left)].into_iter();
        let found = orders.find_map(|(term, other)| Some((Some(matches(term)?), other)));
        found.unwrap_or((None, node))
    }
}
