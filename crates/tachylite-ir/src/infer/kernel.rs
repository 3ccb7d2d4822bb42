//! The type of a fused kernel, and the consistency of its parts.

use super::typed;
use crate::{DType, Expr, Fused, Layout, Node, Result, Shape, TensorType, Type, bail};

pub(super) fn fused(inputs: &[&TensorType], fused: &Fused) -> Result<Type> {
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

pub(super) fn assemble(parts: &[&TensorType]) -> Result<TensorType> {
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
    Ok(whole.clone())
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
