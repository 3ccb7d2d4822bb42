//! Reductions along axes.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Reduction, Result};

use crate::import::Node;

/// Applies a formula, which removes the axes that it is given, as the node's attributes say.
pub fn reduce_with<'a>(
    node: Node<'a>,
    formula: impl FnOnce(Value<'a>, &[usize]) -> Value<'a>,
) -> Result<Value<'a>> {
    let x = node.input(0);
    let mut axes = x.axis_set(&node.ints_from("axes", 1)?.unwrap_or_default())?;
    if axes.is_empty() && !node.flag("noop_with_empty_axes", false) {
        axes = (0..x.rank()).collect();
    }
    let reduced = formula(x, &axes).cast(x.dtype());
    Ok(match node.flag("keepdims", true) {
        true => reduced.reshape(&x.keepdims_shape(&axes)),
        false => reduced,
    })
}

pub fn reduce(node: Node, reduction: Reduction) -> Result<Value> {
    reduce_with(node, |x, axes| x.reduce(reduction, axes))
}

fn as_float(x: Value) -> Value {
    if x.dtype().is_float() {
        x.upcast()
    } else {
        x.cast(DType::F64)
    }
}

pub fn l1(node: Node) -> Result<Value> {
    reduce_with(node, |x, axes| x.abs().reduce(Reduction::Sum, axes))
}

pub fn l2(node: Node) -> Result<Value> {
    reduce_with(node, |x, axes| {
        as_float(x).square().reduce(Reduction::Sum, axes).sqrt()
    })
}

pub fn sum_square(node: Node) -> Result<Value> {
    reduce_with(node, |x, axes| {
        x.upcast().square().reduce(Reduction::Sum, axes)
    })
}

pub fn log_sum(node: Node) -> Result<Value> {
    reduce_with(node, |x, axes| {
        as_float(x).reduce(Reduction::Sum, axes).log()
    })
}

pub fn log_sum_exp(node: Node) -> Result<Value> {
    reduce_with(node, |x, axes| as_float(x).log_sum_exp(axes))
}

pub fn cumulative(node: Node, reduction: Reduction) -> Result<Value> {
    let x = node.input(0);
    let axis = x.axis(node.input(1).to_int()?)?;
    let directed = |x| {
        if node.flag("reverse", false) {
            Value::reverse(x, axis)
        } else {
            x
        }
    };
    let mut terms = directed(x);
    if node.flag("exclusive", false) {
        terms = terms.pad_axis(
            axis,
            Dim::ONE,
            (-1).into(),
            reduction.identity(x.dtype()).to_f64(),
        );
    }
    Ok(directed(terms.cumulative(axis, reduction)))
}

/// Doubles the reach of each element until it spans the axis. One shift for a whole row would lose
/// early elements that are far below later ones.
pub fn log_cum_sum_exp(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axis = x.axis(node.int("axis", 0))?;
    let (mut sums, mut reach) = (x.upcast(), 1_i64);
    while node.tracer.less(reach, x.dim(axis)) {
        let earlier = sums.pad_axis(axis, reach.into(), (-reach).into(), f64::NEG_INFINITY);
        let (larger, smaller) = (sums.max(earlier), sums.min(earlier));
        sums = larger.replace_if(
            larger.abs().less(f64::INFINITY),
            larger + (smaller - larger).exp().log1p(),
        );
        reach *= 2;
    }
    Ok(sums.cast(x.dtype()))
}
