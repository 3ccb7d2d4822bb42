//! Scalar expressions: what a kernel computes for each element.

use std::ops::Index;
use std::slice;

use crate::{Check, DType, Dim, Layout, Origin, Result, Scalar, ScalarOp, ensure};

/// A node of an [`Expr`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    /// The node's position in its expression.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One step of an [`Expr`], evaluated at a coordinate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// An element of one of the kernel's inputs.
    Load {
        /// The position among the instruction's inputs.
        input: usize,
        /// Which element the coordinate reads.
        layout: Layout,
    },
    /// A constant.
    Constant(Scalar),
    /// The offset that a layout gives the coordinate, converted to the node's type.
    Index(Layout),
    /// The anchor's result at the coordinate.
    Anchor,
    /// An operator on earlier nodes.
    Apply(ScalarOp, Vec<NodeId>),
    /// The value of an earlier node, which must pass a check.
    Check {
        /// What it must be.
        check: Check,
        /// The earlier node.
        operand: NodeId,
        /// The node of the model that a fault is reported for; the kernel may stand for many.
        origin: Option<Origin>,
    },
}

impl Node {
    /// The earlier nodes that it uses.
    pub fn operands(&self) -> &[NodeId] {
        match self {
            Self::Apply(_, operands) => operands,
            Self::Check { operand, .. } => slice::from_ref(operand),
            _ => &[],
        }
    }

    fn operands_mut(&mut self) -> &mut [NodeId] {
        match self {
            Self::Apply(_, operands) => operands,
            Self::Check { operand, .. } => slice::from_mut(operand),
            _ => &mut [],
        }
    }
}

/// A list of distinct, typed nodes in which each comes after those it uses.
///
/// Values of 16-bit float types may be carried in `f32`. They must be rounded only by
/// [`ScalarOp::Cast`] and when they are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Expr {
    nodes: Vec<(Node, DType)>,
}

impl Expr {
    fn intern(&mut self, node: Node, dtype: DType) -> NodeId {
        let entry = (node, dtype);
        let known = self.nodes.iter().position(|known| *known == entry);
        NodeId(known.unwrap_or_else(|| {
            self.nodes.push(entry);
            self.nodes.len() - 1
        }) as u32)
    }

    /// Adds a [`Node::Load`].
    pub fn load(&mut self, input: usize, layout: Layout, dtype: DType) -> NodeId {
        self.intern(Node::Load { input, layout }, dtype)
    }

    /// Adds a [`Node::Constant`].
    pub fn constant(&mut self, value: Scalar) -> NodeId {
        self.intern(Node::Constant(value), value.dtype())
    }

    /// Adds a [`Node::Index`].
    pub fn offset(&mut self, layout: Layout, dtype: DType) -> NodeId {
        self.intern(Node::Index(layout), dtype)
    }

    /// Adds the [`Node::Anchor`].
    pub fn anchor(&mut self, dtype: DType) -> NodeId {
        self.intern(Node::Anchor, dtype)
    }

    /// Adds a [`Node::Apply`]. Fails if the operator does not take these nodes.
    pub fn apply(&mut self, op: ScalarOp, operands: &[NodeId]) -> Result<NodeId> {
        ensure!(
            operands.iter().all(|operand| operand.index() < self.len()),
            InvalidModel,
            "{op} uses a node that is not defined"
        );
        let dtypes: Vec<_> = operands.iter().map(|&node| self.dtype(node)).collect();
        let dtype = op.result_type(&dtypes)?;
        Ok(self.intern(Node::Apply(op, operands.to_vec()), dtype))
    }

    /// Adds a [`Node::Check`]. Fails if the check does not take the operand's type.
    pub fn check(
        &mut self,
        check: Check,
        operand: NodeId,
        origin: Option<Origin>,
    ) -> Result<NodeId> {
        let dtype = self.dtype(operand);
        check.takes(dtype)?;
        Ok(self.intern(
            Node::Check {
                check,
                operand,
                origin,
            },
            dtype,
        ))
    }

    /// Copies another expression in, and returns where each of its nodes went.
    pub fn append(&mut self, other: &Expr) -> Vec<NodeId> {
        let mut copies: Vec<NodeId> = Vec::with_capacity(other.len());
        for (_, node, dtype) in other.iter() {
            let mut node = node.clone();
            for operand in node.operands_mut() {
                *operand = copies[operand.index()];
            }
            copies.push(self.intern(node, dtype));
        }
        copies
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there are no nodes.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The last node, which is the value of an operand. The expression must not be empty.
    pub fn last(&self) -> NodeId {
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// The type of a node.
    pub fn dtype(&self, node: NodeId) -> DType {
        self.nodes[node.index()].1
    }

    /// The nodes in order, with their types.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node, DType)> {
        let numbered = self.nodes.iter().enumerate();
        numbered.map(|(index, (node, dtype))| (NodeId(index as u32), node, *dtype))
    }

    /// The input and layout of each load.
    pub fn loads(&self) -> impl Iterator<Item = (usize, &Layout)> {
        self.nodes.iter().filter_map(|(node, _)| match node {
            Node::Load { input, layout } => Some((*input, layout)),
            _ => None,
        })
    }

    /// Whether evaluating it can fail.
    pub fn has_checks(&self) -> bool {
        (self.nodes.iter()).any(|(node, _)| matches!(node, Node::Check { .. }))
    }

    /// The input and layout, if the expression is one load and nothing else.
    pub fn as_load(&self) -> Option<(usize, &Layout)> {
        self.loads().next().filter(|_| self.len() == 1)
    }

    /// This expression with each layout replaced, node for node; `None` if `map` declines one.
    pub fn try_map_layouts(&self, mut map: impl FnMut(&Layout) -> Option<Layout>) -> Option<Self> {
        let mut mapped = self.clone();
        for layout in mapped.layouts_mut() {
            *layout = map(layout)?;
        }
        Some(mapped)
    }

    /// This expression with each layout replaced, node for node.
    #[must_use]
    pub fn map_layouts(&self, mut map: impl FnMut(&Layout) -> Layout) -> Self {
        let mut mapped = self.clone();
        for layout in mapped.layouts_mut() {
            *layout = map(layout);
        }
        mapped
    }

    /// Changes which input each load reads.
    pub fn renumber_inputs(&mut self, mut map: impl FnMut(usize) -> usize) {
        for (node, _) in &mut self.nodes {
            if let Node::Load { input, .. } = node {
                *input = map(*input);
            }
        }
    }

    pub(crate) fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mut mapped = self.map_layouts(|layout| layout.map_dims(map));
        for (node, _) in &mut mapped.nodes {
            if let Node::Check { check, .. } = node {
                *check = check.map_dims(map);
            }
        }
        mapped
    }

    fn layouts_mut(&mut self) -> impl Iterator<Item = &mut Layout> {
        self.nodes.iter_mut().filter_map(|(node, _)| match node {
            Node::Load { layout, .. } | Node::Index(layout) => Some(layout),
            _ => None,
        })
    }
}

impl Index<NodeId> for Expr {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node.index()].0
    }
}
