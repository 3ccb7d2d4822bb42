//! Operators that read elements at given indices.

use tachylite_ir::Result;

use crate::import::Node;
use crate::vocabulary::Value;

pub fn gather(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    let axis = data.axis(node.int("axis", 0))?;
    // One fixed position is a view, which costs nothing.
    let only = (indices.count() == 1).then(|| indices.as_constant()?.as_scalar());
    let Some(index) = only.flatten().filter(|index| index.dtype().is_integer()) else {
        return Ok(data.gather(axis, indices));
    };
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
    let axis = data.axis(node.int("axis", 0))?;
    require!(
        data.rank() == indices.rank(),
        "the ranks of {data} and {indices} differ"
    );
    Ok(data.take_along(axis, indices.wrapped(&data.dim(axis))))
}

/// The coordinates in `data` of index tuples, whose first `batch` axes are those of `data`.
pub fn tuple_coordinates<'a>(
    data: Value<'a>,
    tuples: Value<'a>,
    batch: usize,
) -> Result<Vec<Value<'a>>> {
    let last = tuples.axis(-1)?;
    let length = data.tape.pin(&tuples.dim(last)) as usize;
    require!(
        batch <= last && batch + length <= data.rank(),
        "the indices {tuples} do not fit {data}"
    );
    let batches = (0..batch).map(|axis| tuples.positions(axis).squeeze(last));
    let given = (0..length).map(|entry| tuples.at(last, entry).wrapped(&data.dim(batch + entry)));
    Ok(batches.chain(given).collect())
}

pub fn gather_nd(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    let batch = usize::try_from(node.int("batch_dims", 0)).unwrap_or(usize::MAX);
    let coordinates = tuple_coordinates(data, indices, batch)?;
    let offsets = (data.offsets(&coordinates)).broadcast_to(&indices.dims(..indices.last_axis()));
    Ok(data.merge(0..coordinates.len()).gather(0, offsets))
}
