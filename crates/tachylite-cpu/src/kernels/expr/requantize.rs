//! Requantisation: the start of a quantised layer's epilogue, which has a microkernel of its own.
//! In the [`Interpreter`](super::Interpreter) it would take longer than a shallow layer's GEMM.
//!
//! The microkernel has one accumulator, so it takes the chain of nodes that each are the only user of
//! the one before. Any function from one byte to another, such as a quantised SiLU, is one link of
//! that chain: a look-up table.

use tachylite_ir::{DType, Node, NodeId, Op, ScalarOp, Sizes, Tensor};

use super::bound::BoundExpr;
use super::peephole::{self, Superinstruction};
use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::view::{Grouping, Place, View};
use crate::kernels::binder::Binder;
use crate::kernels::worker::Worker;
use crate::microkernels::{Quantizer, RequantizeStep as Step, Source, VectorOp};

/// The most matrices that the steps may name. The first is always the anchor's own.
const MAX_MATRICES: usize = 12;

/// A table is quicker than computing more nodes than this.
const TABLE_COST: usize = 4;

pub struct Requantization {
    steps: Vec<Step>,
    /// The matrices after the first.
    views: Vec<View>,
}

impl Requantization {
    /// Takes the chain that starts at the given node out of an expression, with its stores.
    pub fn take(
        binder: &Binder<'_>,
        bound: &mut BoundExpr<'_>,
        grouping: &Grouping,
    ) -> Option<Self> {
        let is_layer = matches!(binder.fused.anchor, Some(Op::MatMul { .. } | Op::Conv(_)));
        let start =
            (bound.given).filter(|&node| is_layer && bound.expr.dtype(node) == DType::I32)?;
        let mut chain = Chain {
            taken: Self {
                steps: Vec::new(),
                views: Vec::new(),
            },
            stores: (bound.stores.iter())
                .map(|(node, access)| Some((*node, access.view(grouping))))
                .collect(),
            superinstructions: peephole::recognize(bound),
            inputs: binder.inputs.iter().map(|input| input.place).collect(),
            bound,
            grouping,
        };
        let end = std::iter::successors(Some(start), |&node| chain.extend(node)).last()?;
        let Chain {
            mut taken, stores, ..
        } = chain;
        if end == start {
            return None;
        }
        let mut is_left = stores.iter().map(Option::is_some);
        bound.stores.retain(|_| is_left.next() == Some(true));
        bound.given = Some(end);
        if !bound.stores.is_empty() {
            taken.steps.push(Step::StoreWords(0));
        }
        Some(taken)
    }

    /// Leaves the end of the chain in place of the sums, if the rest of the expression needs it.
    ///
    /// # Safety
    /// As for [`Interpreter::run`](super::Interpreter::run).
    pub unsafe fn run(&self, worker: &Worker<'_>, block: &Block, sums: AnyMatrixPtr) {
        let mut matrices = [sums; MAX_MATRICES];
        for (matrix, view) in matrices[1..].iter_mut().zip(&self.views) {
            let base = worker.base(view.place);
            *matrix = AnyMatrixPtr {
                start: view.address(base, block.rows.start, block.columns.start),
                stride: view.rows.inner_stride(),
            };
        }
        // SAFETY: every view has the layout and the type that its step reads, and covers the block.
        unsafe {
            (worker.microkernels).requantize(&self.steps, &matrices, sums.cast(), block.extent())
        }
    }
}

/// A chain that is being followed.
struct Chain<'a> {
    bound: &'a BoundExpr<'a>,
    grouping: &'a Grouping,
    superinstructions: Vec<Option<Superinstruction>>,
    inputs: Vec<Place>,
    /// The expression's stores, but for those that are taken.
    stores: Vec<Option<(NodeId, View)>>,
    taken: Requantization,
}

impl Chain<'_> {
    /// Takes a node's stores, and the link after it. Returns where that ends.
    fn extend(&mut self, node: NodeId) -> Option<NodeId> {
        let is_last = self.users(node).next().is_none();
        if Some(node) != self.bound.given {
            self.store(node, is_last);
        }
        if self.taken.views.len() + 1 == MAX_MATRICES {
            return None;
        }
        let (step, next) = (self.look_up(node))
            .or_else(|| self.quantize(node))
            .or_else(|| self.apply(node))?;
        self.taken.steps.push(step);
        Some(next)
    }

    fn store(&mut self, node: NodeId, is_last: bool) {
        for position in 0..self.stores.len() {
            let is_alone = is_last && self.stores.iter().flatten().count() == 1;
            let Some((_, view)) = self.stores[position].take_if(|(stored, view)| {
                // An output may be in the place of an input, which later nodes still read.
                *stored == node
                    && view.is_row_major()
                    && view.dtype == self.bound.expr.dtype(node)
                    && matches!(view.dtype.bits(), 8 | 32)
                    && (is_alone || !self.inputs.contains(&view.place))
                    && self.taken.views.len() + 1 < MAX_MATRICES
            }) else {
                continue;
            };
            let step = match view.dtype.bits() {
                8 => Step::StoreBytes(self.matrix(view)),
                _ => Step::StoreWords(self.matrix(view)),
            };
            self.taken.steps.push(step);
        }
    }

    fn matrix(&mut self, view: View) -> usize {
        self.taken.views.push(view);
        self.taken.views.len()
    }

    /// A node once for each of its operands that is this one.
    fn users(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        self.bound.expr.iter().flat_map(move |(user, ..)| {
            let uses = self.bound.operands(user).iter();
            uses.filter(move |&&used| used == node).map(move |_| user)
        })
    }

    fn is_stored(&self, node: NodeId) -> bool {
        self.stores.iter().flatten().any(|store| store.0 == node)
    }

    fn only_user(&self, node: NodeId) -> Option<NodeId> {
        let mut users = self.users(node);
        (users.next()).filter(|_| users.next().is_none() && !self.is_stored(node))
    }

    /// One operator whose other operand, if it has one, does not depend on the anchor.
    fn apply(&mut self, node: NodeId) -> Option<(Step, NodeId)> {
        let (expr, user) = (self.bound.expr, self.only_user(node)?);
        let Node::Apply(op, operands) = &expr[user] else {
            return None;
        };
        let other = match operands[..] {
            [_] if *op == ScalarOp::Cast(DType::F32) && expr.dtype(node).is_integer() => {
                return Some((Step::ToFloat, user));
            }
            [left, right] if left == node => right,
            [left, _] if op.is_commutative() => left,
            _ => return None,
        };
        if let (ScalarOp::Add, Some((VectorOp::Dequantize(dequantizer), [codes, ..]))) =
            (op, self.superinstructions[other.index()])
            && let Some(codes) = self.load(codes)
            && codes.dtype == DType::U8
            && codes.is_row_major()
            && expr.dtype(user) == DType::F32
        {
            return Some((Step::AddCodes(self.matrix(codes), dequantizer), user));
        }
        let step = match (op, expr.dtype(user)) {
            (ScalarOp::Add, DType::I32) => Step::IntegerAdd,
            (ScalarOp::Sub, DType::I32) => Step::IntegerSub,
            (ScalarOp::Add, DType::F32) => Step::Add,
            (ScalarOp::Sub, DType::F32) => Step::Sub,
            (ScalarOp::Mul, DType::F32) => Step::Mul,
            (ScalarOp::Div, DType::F32) => Step::Div,
            _ => return None,
        };
        Some((step(self.source(other)?), user))
    }

    fn load(&self, node: NodeId) -> Option<View> {
        let view = self.bound.reads[node.index()].as_ref()?.view(self.grouping);
        matches!(self.bound.expr[node], Node::Load { .. }).then_some(view)
    }

    fn source(&mut self, node: NodeId) -> Option<Source> {
        if let Node::Constant(constant) = self.bound.expr[node] {
            return Some(Source::Constant(f32::from_bits(constant.bits() as u32)));
        }
        let view = self.load(node)?;
        let source = match (view.rows.stride()?, view.columns.stride()?) {
            (_, 0) => Source::PerRow,
            (0, 1) => Source::PerColumn,
            (_, 1) => Source::PerElement,
            _ => return None,
        };
        Some(source(self.matrix(view)))
    }

    /// A rounding, a zero point and a cast. Any division has been a step of its own.
    fn quantize(&self, node: NodeId) -> Option<(Step, NodeId)> {
        let rounded = self.only_user(node)?;
        if !matches!(self.bound.expr[rounded], Node::Apply(ScalarOp::Round, _)) {
            return None;
        }
        let following = std::iter::successors(self.only_user(rounded), |&at| self.only_user(at));
        following.take(2).find_map(|cast| {
            let (VectorOp::Quantize(quantizer), _) = self.superinstructions[cast.index()]? else {
                return None;
            };
            let divisor = None;
            Some((
                Step::Quantize(Quantizer {
                    divisor,
                    ..quantizer
                }),
                cast,
            ))
        })
    }

    /// The longest stretch from a byte to a `u8` that depends on nothing else, and within which
    /// nothing else is used.
    fn look_up(&self, byte: NodeId) -> Option<(Step, NodeId)> {
        let expr = self.bound.expr;
        if !matches!(expr.dtype(byte), DType::U8 | DType::I8) {
            return None;
        }
        let mut stretch = vec![byte];
        for (id, node, _) in expr.iter().skip(byte.index() + 1) {
            let is_inner = |operand: &NodeId| stretch.contains(operand);
            let is_known = |at: &NodeId| is_inner(at) || matches!(expr[*at], Node::Constant(_));
            if let Node::Apply(_, operands) = node
                && operands.iter().all(is_known)
                && operands.iter().any(is_inner)
            {
                stretch.push(id);
            }
        }
        let is_closed = |nodes: &[NodeId]| {
            nodes[..nodes.len() - 1].iter().all(|&inner| {
                self.users(inner).all(|user| nodes.contains(&user)) && !self.is_stored(inner)
            })
        };
        let mut stretches = (TABLE_COST + 1..stretch.len()).rev();
        let last = stretches
            .find(|&last| expr.dtype(stretch[last]) == DType::U8 && is_closed(&stretch[..=last]))?;
        Some((
            Step::LookUp(self.tabulate(&stretch[..=last])?),
            stretch[last],
        ))
    }

    /// The last node's value for each value of the first.
    fn tabulate(&self, nodes: &[NodeId]) -> Option<Box<[u8; 256]>> {
        let expr = self.bound.expr;
        let bytes: [u8; 256] = std::array::from_fn(|byte| byte as u8);
        let mut values = vec![Tensor::from_bytes(expr.dtype(nodes[0]), [256], &bytes).ok()?];
        for &node in &nodes[1..] {
            let Node::Apply(op, operands) = &expr[node] else {
                return None;
            };
            let value = |operand: &NodeId| match expr[*operand] {
                Node::Constant(constant) => {
                    let element = &constant.bits().to_le_bytes()[..constant.dtype().bytes_for(1)];
                    Tensor::from_bytes(constant.dtype(), [256], &element.repeat(256)).ok()
                }
                _ => Some(values[nodes.binary_search(operand).ok()?].clone()),
            };
            let inputs = operands.iter().map(value).collect::<Option<Vec<_>>>()?;
            let results =
                tachylite_ref::evaluate(&Op::Elementwise(*op), &inputs, &Sizes::default());
            values.extend(results.ok()?);
        }
        Some(Box::new(values.last()?.as_bytes().try_into().ok()?))
    }
}
