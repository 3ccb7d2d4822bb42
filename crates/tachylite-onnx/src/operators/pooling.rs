//! Pools.

use tachylite_frontend::{Pool, Value, transposed_size};
use tachylite_ir::{Reduction, Result};

use super::window::{auto_pad, settings, stated_windows, windows};
use crate::import::Node;

fn kernel_shape(node: Node, x: Value) -> Result<Vec<usize>> {
    node.required("kernel_shape", Node::ints)?;
    settings(node, "kernel_shape", x.spatial_rank()?, 1)
}

/// As in onnxruntime, the size is also rounded up where not even one window fits.
fn pool(node: Node, x: Value) -> Result<Pool> {
    let windows = windows(node, x, &kernel_shape(node, x)?)?;
    let ceil_mode = node.flag("ceil_mode", false) && !auto_pad(node)?.starts_with("SAME");
    Ok(Pool::new(windows).rounded_up(x, ceil_mode))
}

pub fn global(node: Node, reduction: Reduction) -> Value {
    let x = node.input(0);
    x.reduce_keepdims(reduction, &Vec::from_iter(2..x.rank()))
}

pub fn max_pool(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let pool = pool(node, x)?;
    let mut outputs = vec![pool.reduce(x, Reduction::Max)];
    if node.wants(1) {
        outputs.push(pool.argmax(outputs[0], x, node.flag("storage_order", false)));
    }
    Ok(outputs)
}

pub fn largest<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    Ok(pool(node, x)?.reduce(x, Reduction::Max))
}

pub fn max_unpool(node: Node) -> Result<Value> {
    let [x, indices] = node.inputs();
    let windows = stated_windows(node, &kernel_shape(node, x)?)?;
    let sizes = windows
        .iter()
        .zip(x.dims(2..))
        .map(|(window, size)| transposed_size(window, &size));
    let shape = node
        .dims_from("output_shape", 2)?
        .unwrap_or_else(|| [x.dims(..2), sizes.collect()].concat());
    let zeros = node.tracer.zeros(x.dtype(), &shape).flatten();
    let indices = indices.position_in("index", &zeros.count());
    Ok(zeros.scatter(indices, x, None).reshape(&shape))
}

pub fn lp_pool(node: Node) -> Result<Value> {
    let x = node.input(0);
    let pool = pool(node, x)?;
    Ok(x.lp_norm(node.positive("p", Some(2))?, |powers| {
        pool.reduce(powers, Reduction::Sum)
    }))
}

pub fn global_lp_pool(node: Node) -> Result<Value> {
    let (x, p) = (node.input(0), node.positive("p", Some(2))?);
    Ok(x.lp_norm(p, |powers| {
        powers.reduce_keepdims(Reduction::Sum, &Vec::from_iter(2..x.rank()))
    }))
}

pub fn average_pool(node: Node) -> Result<Value> {
    average(node, node.input(0))
}

pub fn average<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    Ok(pool(node, x)?.average(x, node.flag("count_include_pad", false)))
}
