//! Operators that read or write elements at given indices.

use tachylite_frontend::Value;
use tachylite_ir::{Check, DType, Reduction, Result, ensure};

use crate::import::Node;

pub fn gather(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    let axis = data.axis(node.int("axis", 0))?;
    // One fixed position is a view, which costs nothing.
    let only = (indices.count() == 1).then(|| indices.as_constant()?.as_scalar());
    let Some(index) = only.flatten().filter(|index| index.dtype().is_integer()) else {
        return Ok(data.take(axis, indices));
    };
    (node.tracer).guard(&Check::index(&data.dim(axis)), &index.to_i64().into())?;
    let position = match index.to_i64() {
        from_end @ ..0 => data.dim(axis) + from_end,
        position => position.into(),
    };
    Ok(data
        .slice(axis, position, 1)
        .split_axis(axis, &indices.shape()))
}

pub fn gather_elements(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    data.gather_elements(data.axis(node.int("axis", 0))?, indices)
}

pub fn gather_nd(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    let batch = usize::try_from(node.int("batch_dims", 0)).unwrap_or(usize::MAX);
    data.gather_nd(indices, batch)
}

/// How a scatter combines an element with its update; `None` replaces it.
fn reduction(node: Node) -> Result<Option<Reduction>> {
    let reduction = match node.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => return Ok(None),
        "add" => Reduction::Sum,
        "mul" => Reduction::Product,
        "max" => Reduction::Max,
        "min" => Reduction::Min,
        _ => Reduction::Mean,
    };
    let dtype = node.dtype_of(0);
    ensure!(
        !dtype.is_storage(),
        Unsupported,
        "elements of {dtype} can only be replaced"
    );
    Ok(Some(reduction))
}

pub fn scatter_elements(node: Node) -> Result<Value> {
    let [data, indices, updates] = node.inputs();
    let axis = data.axis(node.int("axis", 0))?;
    data.scatter_elements(axis, indices, updates, reduction(node)?)
}

pub fn scatter_nd(node: Node) -> Result<Value> {
    let [data, indices, updates] = node.inputs();
    data.scatter_nd(indices, updates, reduction(node)?)
}

pub fn tensor_scatter(node: Node) -> Result<Value> {
    let [cache, update] = node.inputs();
    let axis = cache.axis(node.int("axis", -2))?;
    let mut places = node
        .tracer
        .iota(DType::I64, update.dim(axis))
        .along(axis, axis + 1);
    let (length, capacity) = (update.dim(axis), cache.dim(axis));
    node.tracer.require_at_most(&length, &capacity, || {
        format!("the update {update} is longer than the cache {cache}")
    })?;
    let is_circular = node.choice("mode", &["linear", "circular"])? == "circular";
    if let Some(starts) = node.optional(2) {
        let starts = match is_circular {
            true => starts,
            false => starts.between("write index", 0, &capacity - &length),
        };
        places = places + starts.along(0, axis + 1);
    }
    if is_circular {
        places = places.modulo(capacity);
    }
    Ok(cache.write_along(axis, places, update))
}
