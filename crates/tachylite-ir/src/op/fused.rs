//! Fused kernels: an anchor with its prologues and its epilogue. Only lowering makes these operators.

use std::sync::Arc;

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::typed;
use crate::{DType, Dim, Expr, Layout, Node, NodeId, Op, Result, Shape, TensorType, Type, bail};

/// One kernel of a lowered module.
pub const FUSED: Definition<Arc<Fused>> = Definition {
    name: "fused",
    attributes: |visit| visit.kernel_body(|kernel| kernel),
    infer: |kernel, inputs| infer_kernel(inputs, kernel),
    kind: OpKind::Lowered,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: |kernel, _, _| kernel.flops(),
};

/// An in-place concatenation: the tensor of which each input holds a different part. The inputs all
/// have its type, and the kernels that give them write into one buffer, so nothing is copied. In
/// the lowered form of [`Op::Append`] the first input is instead the state, which is shorter.
pub const ASSEMBLE: Definition<()> = Definition {
    name: "assemble",
    attributes: |_| Ok(()),
    infer: |(), parts| {
        let (Some(&first), Some(&whole)) = (parts.first(), parts.last()) else {
            bail!(InvalidModel, "takes at least one input");
        };
        let is_state = first.dtype == whole.dtype
            && first
                .shape
                .get(1..)
                .is_some_and(|row| Some(row) == whole.shape.get(1..));
        for &part in &parts[usize::from(is_state)..] {
            require!(part == whole, "types differ: {part} and {whole}");
        }
        Ok(whole.clone().into())
    },
    kind: OpKind::Lowered,
    access: Access::General,
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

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

    /// The anchor's arithmetic operations, or one for each element if there is no anchor.
    pub fn flops(&self) -> Dim {
        let operands: Vec<_> = self.operands.iter().map(Operand::ty).collect();
        match &self.anchor {
            Some(anchor) => anchor.flops(&Vec::from_iter(&operands), &self.shape.count()),
            None => self.shape.count(),
        }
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

fn infer_kernel(inputs: &[&TensorType], fused: &Fused) -> Result<Type> {
    let mut operands = Vec::new();
    for operand in &fused.operands {
        require!(!operand.expr.is_empty(), "an operand has no expression");
        check_expr(&operand.expr, &operand.shape, inputs, None)?;
        operands.push(operand.ty());
    }
    let anchor = match &fused.anchor {
        None if operands.is_empty() => None,
        None => bail!(InvalidModel, "operands need an anchor"),
        Some(op) => match op.infer(&operands.iter().collect::<Vec<_>>())? {
            Type::Tensor(ty) if ty.shape == fused.shape => Some(ty.dtype),
            other => bail!(
                InvalidModel,
                "the anchor gives {other}, not {}",
                fused.shape
            ),
        },
    };
    check_expr(&fused.epilogue, &fused.shape, inputs, anchor)?;
    let mut results = Vec::new();
    for store in &fused.stores {
        require!(
            store.node.index() < fused.epilogue.len()
                && fused.epilogue.dtype(store.node) == store.ty.dtype,
            "a store of {} does not fit the epilogue",
            store.ty
        );
        check_layout(&store.layout, &fused.shape, &store.ty)?;
        results.push(store.ty.clone());
    }
    match results.len() {
        0 => bail!(InvalidModel, "the kernel stores nothing"),
        1 => Ok(Type::Tensor(results.remove(0))),
        _ => Ok(Type::Tuple(results)),
    }
}

fn check_expr(
    expr: &Expr,
    shape: &Shape,
    inputs: &[&TensorType],
    anchor: Option<DType>,
) -> Result<()> {
    for (_, node, dtype) in expr.iter() {
        match node {
            Node::Load { input, layout } => match inputs.get(*input) {
                Some(ty) if ty.dtype == dtype => check_layout(layout, shape, ty)?,
                _ => bail!(InvalidModel, "there is no input {input} of {dtype}"),
            },
            Node::Index(layout) => require!(
                layout.shape() == *shape,
                "an index over {} does not fit {shape}",
                layout.shape()
            ),
            Node::Anchor => require!(anchor == Some(dtype), "there is no anchor of {dtype}"),
            Node::Constant(_) | Node::Apply(..) | Node::Check { .. } => {}
        }
    }
    Ok(())
}

/// Checks that a layout covers `shape` and, where its sizes are constant, stays inside `buffer`.
fn check_layout(layout: &Layout, shape: &Shape, buffer: &TensorType) -> Result<()> {
    let access = typed(buffer.dtype, layout.shape());
    require!(
        access.shape == *shape,
        "an access to {access} does not fit {shape}"
    );
    let constant = layout.evaluate(&Default::default()).ok();
    if let Some(reach) = constant.and_then(|layout| layout.reach())
        && let Some(count) = buffer.shape.count().as_constant()
    {
        require!(
            *reach.start() >= 0 && *reach.end() < count,
            "an access to the elements {reach:?} leaves {buffer}"
        );
    }
    Ok(())
}
