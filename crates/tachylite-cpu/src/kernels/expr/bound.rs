//! An expression at actual sizes.

use tachylite_ir::{DType, Expr, Node, NodeId, Result, ScalarOp};

use super::check::Checker;
use crate::base::view::Access;
use crate::kernels::binder::Binder;

/// An expression with its layouts at actual sizes, and what becomes of its values.
#[derive(Clone)]
pub struct BoundExpr<'a> {
    pub expr: &'a Expr,
    /// For each node that is a load or an index, where it reads.
    pub reads: Vec<Option<Access>>,
    /// For each node that is a check, its bounds.
    pub checkers: Vec<Option<Checker>>,
    pub stores: Vec<(NodeId, Access)>,
    /// The node whose values the caller provides.
    pub given: Option<NodeId>,
}

impl<'a> BoundExpr<'a> {
    /// An expression that stores nothing yet.
    pub fn new(binder: &Binder<'_>, expr: &'a Expr) -> Result<Self> {
        let read = |(_, node, _): (NodeId, &Node, DType)| match node {
            Node::Load { input, layout } => binder.load(*input, layout).map(Some),
            Node::Index(layout) => binder.index(layout).map(Some),
            _ => Ok(None),
        };
        let checker = |(_, node, _): (NodeId, &Node, DType)| match node {
            Node::Check { check, origin, .. } => {
                Checker::new(check, origin.as_ref(), binder.sizes).map(Some)
            }
            _ => Ok(None),
        };
        let anchor = expr
            .iter()
            .find(|(_, node, _)| matches!(node, Node::Anchor));
        Ok(Self {
            expr,
            reads: expr.iter().map(read).collect::<Result<_>>()?,
            checkers: expr.iter().map(checker).collect::<Result<_>>()?,
            stores: Vec::new(),
            given: anchor.map(|(id, ..)| id),
        })
    }

    /// The kernel's epilogue with its stores.
    pub fn epilogue(binder: &Binder<'a>) -> Result<Self> {
        let mut bound = Self::new(binder, &binder.fused.epilogue)?;
        for (position, store) in binder.fused.stores.iter().enumerate() {
            // A store rounds to its own type anyway.
            let node = match &bound.expr[store.node] {
                Node::Apply(ScalarOp::Cast(DType::F16 | DType::BF16), operands)
                    if bound.expr.dtype(operands[0]) == DType::F32 =>
                {
                    operands[0]
                }
                _ => store.node,
            };
            bound.stores.push((node, binder.store(position)?));
        }
        Ok(bound)
    }

    /// The stores and then the reads.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> + Clone {
        self.stores
            .iter()
            .map(|(_, access)| access)
            .chain(self.reads.iter().flatten())
    }

    /// The nodes that must be computed for this one.
    pub(super) fn operands(&self, node: NodeId) -> &'a [NodeId] {
        match Some(node) == self.given {
            true => &[],
            false => self.expr[node].operands(),
        }
    }
}
