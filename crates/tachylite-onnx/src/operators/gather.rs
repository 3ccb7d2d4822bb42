//! Operators that read or write elements at given indices.

use tachylite_frontend::Value;
use tachylite_ir::{Check, DType, Dim, Reduction, Result, ensure};

use crate::import::Node;

pub fn gather(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    let axis = data.axis(node.int("axis", 0))?;
    // One fixed position is a view, which costs nothing.
    let only = (indices.count() == 1).then(|| indices.as_constant()?.as_scalar());
    let Some(index) = only.flatten().filter(|index| index.dtype().is_integer()) else {
        return Ok(data.gather(axis, indices.indices_into(&data.dim(axis))));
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

/// The indices of `GatherElements` or `ScatterElements` and their axis. They lose the last axes
/// along which they are only repeated, as `expand_as` leaves them, so that whole rows move at once.
fn element_indices<'a>(node: Node<'a>) -> Result<(Value<'a>, usize)> {
    let [data, indices] = node.inputs();
    let axis = data.axis(node.int("axis", 0))?;
    require!(
        data.rank() == indices.rank(),
        "the ranks of {data} and {indices} differ"
    );
    for other in (0..data.rank()).filter(|&other| other != axis) {
        let message = || format!("the indices {indices} are longer than {data} on axis {other}");
        (node.tracer).require_at_most(&indices.dim(other), &data.dim(other), message)?;
    }
    let source = indices.broadcast_source();
    let is_repeated = |&axis: &usize| {
        source.dim(axis) == 1 && node.tracer.equal(indices.dim(axis), data.dim(axis))
    };
    let rank = data.rank()
        - (axis + 1..data.rank())
            .rev()
            .take_while(is_repeated)
            .count();
    let rows = source
        .reshape(&source.dims(..rank))
        .indices_into(&data.dim(axis))
        .wrap_negative(&data.dim(axis));
    Ok((rows.broadcast_to(&indices.dims(..rank)), axis))
}

pub fn gather_elements(node: Node) -> Result<Value> {
    let (indices, axis) = element_indices(node)?;
    Ok(node.input(0).take_along_axis(axis, indices))
}

/// The coordinates in `data` of index tuples, whose first `batch` axes are those of `data`.
pub fn tuple_coordinates<'a>(
    data: Value<'a>,
    tuples: Value<'a>,
    batch: usize,
) -> Result<Vec<Value<'a>>> {
    let last = tuples.axis(-1)?;
    let length = data.tracer.pin(&tuples.dim(last)) as usize;
    require!(
        batch <= last && batch + length <= data.rank(),
        "the indices {tuples} do not fit {data}"
    );
    for axis in 0..batch {
        let message = || format!("the batch axes of the indices {tuples} and of {data} differ");
        data.tracer
            .require_equal(&tuples.dim(axis), &data.dim(axis), message);
    }
    let batches = (0..batch).map(|axis| tuples.positions(axis).squeeze(last));
    let given = (0..length).map(|entry| {
        let size = data.dim(batch + entry);
        tuples
            .at(last, entry)
            .indices_into(&size)
            .wrap_negative(&size)
    });
    Ok(batches.chain(given).collect())
}

pub fn gather_nd(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    let batch = usize::try_from(node.int("batch_dims", 0)).unwrap_or(usize::MAX);
    let coordinates = tuple_coordinates(data, indices, batch)?;
    let offsets =
        (data.ravel_index(&coordinates)).broadcast_to(&indices.dims(..indices.last_axis()));
    Ok(data.merge(0..coordinates.len()).gather(0, offsets))
}

/// Writes or combines `updates` at points given by their coordinates along the first axes.
fn scatter_points<'a>(
    node: Node<'a>,
    coordinates: &[Value<'a>],
    points: &[Dim],
) -> Result<Value<'a>> {
    let [data, _, updates] = node.inputs();
    let rows = data.merge(0..coordinates.len());
    let offsets = data.ravel_index(coordinates).broadcast_to(points);
    let scatter = |combine| rows.scatter(offsets, updates, combine);
    let reduction = node.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])?;
    let dtype = node.dtype_of(0);
    ensure!(
        reduction == "none" || !dtype.is_storage(),
        Unsupported,
        "elements of {dtype} can only be replaced"
    );
    let result = match reduction {
        "none" => scatter(None),
        "add" => scatter(Some(Reduction::Sum)),
        "mul" => scatter(Some(Reduction::Product)),
        "max" => scatter(Some(Reduction::Max)),
        "min" => scatter(Some(Reduction::Min)),
        _ => {
            let wide = if data.dtype().is_float() {
                data.accumulator()
            } else {
                DType::I64
            };
            let sums = rows
                .cast(wide)
                .scatter(offsets, updates.cast(wide), Some(Reduction::Sum));
            let one = node.tracer.number(wide, 1.0);
            let counts =
                one.broadcast_to(&[rows.dim(0)])
                    .scatter(offsets, one, Some(Reduction::Sum));
            let counts = counts.along(0, rows.rank());
            let sums = if wide.is_float() {
                sums
            } else {
                sums - sums.modulo(counts)
            };
            (sums / counts).cast(data.dtype())
        }
    };
    Ok(result.reshape(&data.shape()))
}

pub fn scatter_elements(node: Node) -> Result<Value> {
    let (indices, axis) = element_indices(node)?;
    scatter_points(node, &indices.coordinates_along(axis), &indices.shape())
}

pub fn scatter_nd(node: Node) -> Result<Value> {
    let [data, indices] = node.inputs();
    scatter_points(
        node,
        &tuple_coordinates(data, indices, 0)?,
        &indices.dims(..indices.last_axis()),
    )
}

/// Writes `update` into `cache` at `places` along an axis, which broadcast to the axes up to it.
pub fn write_along<'a>(
    cache: Value<'a>,
    axis: usize,
    places: Value<'a>,
    update: Value<'a>,
) -> Value<'a> {
    let rank = axis + 1;
    let leading = (0..axis).map(|axis| {
        cache
            .tracer
            .iota(DType::I64, cache.dim(axis))
            .along(axis, rank)
    });
    let offsets = cache.ravel_index(&Vec::from_iter(leading.chain([places])));
    let rows = cache.merge(0..rank);
    let offsets = offsets.only_if(places.is_within(&cache.dim(axis)), rows.dim(0));
    rows.scatter(offsets, update, None).reshape(&cache.shape())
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
    Ok(write_along(cache, axis, places, update))
}
