//! Reductions along axes.

use tachylite_ir::{Reduction, Result};

use crate::import::Node;
use crate::vocabulary::Value;

/// Applies a formula, which removes the axes that it is given, as the node's attributes say.
pub fn reduce_with<'a>(
    node: Node<'a>,
    formula: impl FnOnce(Value<'a>, &[usize]) -> Value<'a>,
) -> Result<Value<'a>> {
    let x = node.input(0);
    let mut axes = x.axes(&node.ints_from("axes", 1)?.unwrap_or_default())?;
    if axes.is_empty() && !node.flag("noop_with_empty_axes", false) {
        axes = (0..x.rank()).collect();
    }
    let reduced = formula(x, &axes).cast(x.dtype());
    Ok(match node.flag("keepdims", true) {
        true => reduced.reshape(&x.collapsed(&axes)),
        false => reduced,
    })
}

pub fn reduce(node: Node, reduction: Reduction) -> Result<Value> {
    reduce_with(node, |x, axes| x.reduce(reduction, axes))
}
