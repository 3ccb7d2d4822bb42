//! Rounding 16-bit floats where excess precision would show.
//!
//! A kernel may keep such values in `f32` from one operator to the next. That only makes a continuous
//! function more accurate, but it can move the input of a discontinuous one, such as `floor` or a
//! comparison, across a jump. So whatever leads to one is cast to its own type, which rounds it.

use tachylite_ir::ScalarOp::{
    Abs, Cast, Ceil, Equal, Floor, Less, LessEqual, Max, Min, Neg, Rem, Round, Select, Sign,
};
use tachylite_ir::{DType, Expr, Fused, Node, NodeId, Result};

pub(super) fn round_before_discontinuities(kernel: &mut Fused) -> Result<()> {
    for operand in &mut kernel.operands {
        operand.expr = rounded(&operand.expr)?.0;
    }
    let (epilogue, new_ids) = rounded(&kernel.epilogue)?;
    kernel.epilogue = epilogue;
    for store in &mut kernel.stores {
        store.node = new_ids[store.node.index()];
    }
    Ok(())
}

/// The expression with its casts, and where each node went.
fn rounded(expr: &Expr) -> Result<(Expr, Vec<NodeId>)> {
    let mut needs_rounding = vec![false; expr.len()];
    for (id, node, _) in expr.iter().rev() {
        if needs_rounding[id.index()] || is_discontinuous(expr, node) {
            for operand in node.operands() {
                needs_rounding[operand.index()] = true;
            }
        }
    }
    let (mut copy, mut new_ids) = (Expr::default(), Vec::<NodeId>::new());
    for (id, node, dtype) in expr.iter() {
        let new_id = match node {
            Node::Load { input, layout } => copy.load(*input, layout.clone(), dtype),
            Node::Constant(value) => copy.constant(*value),
            Node::Index(layout) => copy.offset(layout.clone(), dtype),
            Node::Anchor => copy.anchor(dtype),
            Node::Apply(op, operands) => {
                let operands = operands.iter().map(|operand| new_ids[operand.index()]);
                copy.apply(*op, &Vec::from_iter(operands))?
            }
            Node::Check {
                check,
                operand,
                origin,
            } => copy.check(check.clone(), new_ids[operand.index()], origin.clone())?,
        };
        let has_excess_precision = matches!(dtype, DType::F16 | DType::BF16) && adds_bits(node);
        new_ids.push(match has_excess_precision && needs_rounding[id.index()] {
            true => copy.apply(Cast(dtype), &[new_id])?,
            false => new_id,
        });
    }
    Ok((copy, new_ids))
}

fn is_discontinuous(expr: &Expr, node: &Node) -> bool {
    let is_zero = |&node: &NodeId| matches!(expr[node], Node::Constant(c) if c.to_f64() == 0.0);
    let has_anchor = || expr.iter().any(|(_, node, _)| *node == Node::Anchor);
    match node {
        // That is how an activation chooses its branch, and a sum's sign is unsure near 0 anyway.
        Node::Apply(Less, operands) if operands.iter().any(is_zero) => !has_anchor(),
        Node::Apply(Cast(target), _) => !target.is_float(),
        Node::Apply(op, _) => {
            matches!(
                op,
                Floor | Ceil | Round | Sign | Rem | Equal | Less | LessEqual
            )
        }
        _ => false,
    }
}

/// Whether a node's value may need more bits than its type has, when its operands do not.
fn adds_bits(node: &Node) -> bool {
    match node {
        Node::Apply(op, _) => !matches!(
            op,
            Cast(_) | Neg | Abs | Sign | Floor | Ceil | Round | Rem | Min | Max | Select
        ),
        _ => *node == Node::Anchor,
    }
}
