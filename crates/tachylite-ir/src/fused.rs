//! Fused kernels: an anchor with the elementwise and view work around it.

use crate::{DType, Dim, Expr, Layout, NodeId, Op, Shape, TensorType};

/// One kernel. For each coordinate of `shape` it evaluates the epilogue and performs the stores.
///
/// The instruction gives a tensor if there is one store, and else a tuple.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fused {
    /// The operator at the core, if the kernel is not purely elementwise.
    pub anchor: Option<Op>,
    /// The anchor's inputs.
    pub operands: Vec<Operand>,
    /// The shape of the anchor's result, over which the epilogue runs.
    pub shape: Shape,
    /// What happens to the anchor's result.
    pub epilogue: Expr,
    /// The results.
    pub stores: Vec<Store>,
}

/// An input of an anchor, computed as it is loaded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The shape that the anchor sees.
    pub shape: Shape,
    /// The prologue, whose last node is the element.
    pub expr: Expr,
}

/// A result of a kernel. No element of it is written twice. Those that are not written at all are
/// left to other kernels, whose results [`Op::Assemble`] joins with this one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// The node of the epilogue that is stored.
    pub node: NodeId,
    /// Where each coordinate of the kernel goes.
    pub layout: Layout,
    /// The type of the result.
    pub ty: TensorType,
}

impl Operand {
    /// The element type that the anchor sees.
    pub fn dtype(&self) -> DType {
        self.expr.dtype(self.expr.last())
    }

    /// Whether the prologue combines several tensors of its own size, so that computing it ahead
    /// would write and read one more.
    pub fn combines_tensors(&self) -> bool {
        let whole = self.expr.loads().filter(|(_, layout)| layout.is_dense());
        whole.count() > 1
    }

    /// The type that the anchor sees.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype(), self.shape.iter())
    }
}

impl Fused {
    /// The name of the anchor, or `elementwise`.
    pub fn name(&self) -> &'static str {
        self.anchor.as_ref().map_or("elementwise", Op::name)
    }

    /// The prologues and then the epilogue.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let prologues = self.operands.iter().map(|operand| &operand.expr);
        prologues.chain([&self.epilogue])
    }

    /// This kernel with every dim replaced.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let operand = |operand: &Operand| Operand {
            shape: operand.shape.map_dims(map),
            expr: operand.expr.map_dims(map),
        };
        let store = |store: &Store| Store {
            node: store.node,
            layout: store.layout.map_dims(map),
            ty: store.ty.map_dims(map),
        };
        Self {
            anchor: self.anchor.as_ref().map(|anchor| anchor.map_dims(map)),
            operands: self.operands.iter().map(operand).collect(),
            shape: self.shape.map_dims(map),
            epilogue: self.epilogue.map_dims(map),
            stores: self.stores.iter().map(store).collect(),
        }
    }
}
