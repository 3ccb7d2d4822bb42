//! Rounding 16-bit floats where the bits that a target carries beyond them would show.
//!
//! A kernel may keep such values in `f32` from one operator to the next. That only makes a smooth
//! function more accurate, but it can move a *step*, such as `floor` or a comparison, to its other
//! side. So whatever leads to a step is cast to its own type, which rounds it.

use tachylite_ir::ScalarOp::{
    Abs, Cast, Ceil, Equal, Floor, Less, LessEqual, Max, Min, Neg, Rem, Round, Select, Sign,
};
use tachylite_ir::{DType, Expr, Fused, Node, NodeId, Result};

pub(super) fn round_before_steps(kernel: &mut Fused) -> Result<()> {
    for operand in &mut kernel.operands {
        operand.expr = rounded(&operand.expr)?.0;
    }
    let (epilogue, places) = rounded(&kernel.epilogue)?;
    kernel.epilogue = epilogue;
    for store in &mut kernel.stores {
        store.node = places[store.node.index()];
    }
    Ok(())
}

/// The expression with its casts, and where each node went.
fn rounded(expr: &Expr) -> Result<(Expr, Vec<NodeId>)> {
    let mut leads_to_step = vec![false; expr.len()];
    for (id, node, _) in expr.iter().rev() {
        if leads_to_step[id.index()] || is_step(expr, node) {
            for operand in node.operands() {
                leads_to_step[operand.index()] = true;
            }
        }
    }
    let (mut copy, mut places) = (Expr::default(), Vec::<NodeId>::new());
    for (id, node, dtype) in expr.iter() {
        let place = match node {
            Node::Load { input, layout } => copy.load(*input, layout.clone(), dtype),
            Node::Constant(value) => copy.constant(*value),
            Node::Index(layout) => copy.offset(layout.clone(), dtype),
            Node::Anchor => copy.anchor(dtype),
            Node::Apply(op, operands) => {
                let operands = operands.iter().map(|operand| places[operand.index()]);
                copy.apply(*op, &Vec::from_iter(operands))?
            }
            Node::Check {
                check,
                operand,
                origin,
            } => copy.check(check.clone(), places[operand.index()], origin.clone())?,
        };
        let is_carried = matches!(dtype, DType::F16 | DType::BF16) && adds_bits(node);
        places.push(match is_carried && leads_to_step[id.index()] {
            true => copy.apply(Cast(dtype), &[place])?,
            false => place,
        });
    }
    Ok((copy, places))
}

fn is_step(expr: &Expr, node: &Node) -> bool {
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
