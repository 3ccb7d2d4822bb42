//! Fused kernels, evaluated one node at a time over the whole shape.
//!
//! Every node is rounded to its type, so a kernel gives the same bits as the instructions that it
//! was made from. The kernel's type has been checked at its actual sizes, so its layouts stay inside
//! their buffers.

use tachylite_ir::{
    DType, Expr, Fused, Layout, Node, Result, ScalarOp, Sizes, TensorMut, element_count, error,
};

use crate::elementwise::{checked, elementwise};
use crate::operator::apply;
use crate::strided::StridedLayout;
use crate::view::{View, scalar};

pub(crate) fn fused(kernel: &Fused, inputs: &[&View], sizes: &Sizes) -> Result<Vec<View>> {
    let inputs = inputs.iter().map(|input| input.dense());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let mut operands = Vec::new();
    for operand in &kernel.operands {
        let shape = operand.shape.evaluate(sizes)?;
        let nodes = nodes(&operand.expr, &shape, &inputs, None, sizes)?;
        operands.push(nodes[operand.expr.last().index()].reshape(&shape)?);
    }
    let anchor = match &kernel.anchor {
        Some(op) => apply(op, &operands.iter().collect::<Vec<_>>(), sizes)?.pop(),
        None => None,
    };
    let shape = kernel.shape.evaluate(sizes)?;
    let nodes = nodes(&kernel.epilogue, &shape, &inputs, anchor, sizes)?;
    let mut results = Vec::new();
    for store in &kernel.stores {
        let mut result = TensorMut::zeroed(store.ty.dtype, store.ty.shape.evaluate(sizes)?)?;
        let (modes, layout) = by_modes(&store.layout, sizes)?;
        (nodes[store.node.index()].reshape(&modes)?).copy_into(&mut result, &layout);
        results.push(result.into());
    }
    Ok(results)
}

/// The elements of each node in row-major order, though not always under the given shape.
fn nodes(
    expr: &Expr,
    shape: &[usize],
    inputs: &[View],
    anchor: Option<View>,
    sizes: &Sizes,
) -> Result<Vec<View>> {
    let mut values: Vec<View> = Vec::with_capacity(expr.len());
    for (_, node, dtype) in expr.iter() {
        values.push(match node {
            Node::Load { input, layout } => {
                let mut view = inputs[*input].clone();
                (view.shape, view.layout) = by_modes(layout, sizes)?;
                view
            }
            Node::Constant(value) => scalar(*value).broadcast(shape),
            Node::Index(layout) => offsets(&layout.evaluate(sizes)?, dtype, shape)?,
            Node::Anchor => (anchor.clone()).ok_or_else(|| error!(Internal, "no anchor"))?,
            Node::Apply(op, operands) => {
                let operands = operands.iter().map(|operand| &values[operand.index()]);
                elementwise(*op, &operands.collect::<Vec<_>>(), shape)?
            }
            Node::Check { check, operand, .. } => checked(&values[operand.index()], check, sizes)?,
        });
    }
    Ok(values)
}

/// A layout as plain strides, with an axis for each mode.
fn by_modes(layout: &Layout, sizes: &Sizes) -> Result<(Vec<usize>, StridedLayout)> {
    let (mut shape, mut strides) = (Vec::new(), Vec::new());
    for mode in layout.axes.iter().flatten() {
        shape.push(mode.size.length(sizes)?);
        strides.push(mode.stride.evaluate(sizes)?);
    }
    let offset = layout.offset.evaluate(sizes)?;
    Ok((shape, StridedLayout { offset, strides }))
}

/// The offset that a layout gives each coordinate, as numbers of the given type.
pub(crate) fn offsets(layout: &Layout<i64>, dtype: DType, shape: &[usize]) -> Result<View> {
    let mut offsets = TensorMut::zeroed(DType::I64, [element_count(shape)])?;
    for (offset, index) in offsets.as_mut_slice()?.iter_mut().zip(0..) {
        *offset = layout.offset_of(index);
    }
    elementwise(ScalarOp::Cast(dtype), &[&offsets.into()], shape)
}
