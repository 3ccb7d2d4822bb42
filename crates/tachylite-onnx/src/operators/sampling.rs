//! Reading images between their pixels, at points that are themselves data.
//!
//! Channels go last, so that each point fetches one row.

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Dim, Reduction, Result, bail, ensure};

use super::window::windows;
use crate::import::Node;

/// The most pixels that one point may be made of.
const MAX_CORNERS: usize = 4096;

/// Each corner takes 12 bytes for each point, until its group has been gathered.
const CORNERS_AT_A_TIME: usize = 4;

/// The weight of a pixel at a distance, for linear interpolation.
pub fn triangle(distance: Value) -> Value {
    (1.0 - distance).max(0.0)
}

/// The weight of a pixel at a distance, for Keys' cubic convolution.
pub fn cubic(distance: Value, a: f64) -> Value {
    let near = ((a + 2.0) * distance - (a + 3.0)) * distance.square() + 1.0;
    let far = a * (distance - 1.0) * (distance - 2.0).square();
    near.only_if(distance.less_equal(1), far.only_if(distance.less(2), 0))
}

/// Whole positions along one axis, and how much each counts.
#[derive(Clone, Copy)]
pub struct Tap<'a> {
    pub places: Value<'a>,
    pub weights: Value<'a>,
}

impl<'a> Tap<'a> {
    /// The pixels within `reach` of some points.
    pub fn around(
        points: Value<'a>,
        reach: i64,
        weigh: impl Fn(Value<'a>) -> Value<'a>,
    ) -> Vec<Self> {
        let tap = |offset| {
            let places = points.floor() + offset;
            Self {
                places,
                weights: weigh((places - points).abs()),
            }
        };
        (1 - reach..=reach).map(tap).collect()
    }

    /// The same, with nothing but zeros beyond the ends of the axis.
    fn within(self, size: &Dim) -> Self {
        let weights = self.weights.only_if(self.places.is_within(size), 0);
        Self { weights, ..self }
    }
}

/// Combines the weighted pixels of `images`, `[batch, spatial.., channels]`, at each
/// combination of one tap for each axis. The channels come after the shape of the points.
pub fn interpolate<'a>(
    images: Value<'a>,
    batch: Value<'a>,
    taps: &[Vec<Tap<'a>>],
    reduction: Reduction,
) -> Result<Value<'a>> {
    let mut corners = vec![Tap {
        places: batch.cast(DType::I64),
        weights: images.tracer.number(images.dtype().accumulator(), 1.0),
    }];
    for (axis, taps) in (1..).zip(taps) {
        ensure!(
            corners.len() * taps.len() <= MAX_CORNERS,
            Unsupported,
            "{images} has too many axes"
        );
        let size = images.dim(axis);
        let extend = |outer: &Tap<'a>, inner: &Tap<'a>| Tap {
            places: outer.places * &size + inner.places.cast(DType::I64).clamp(0, &size - 1),
            weights: outer.weights * inner.weights.cast(outer.weights.dtype()),
        };
        corners = corners
            .iter()
            .flat_map(|outer| taps.iter().map(|inner| extend(outer, inner)))
            .collect();
    }
    let (tracer, mut pixels) = (images.tracer, images.merge(0..images.last_axis()));
    let points = corners[0].places.shape();
    // If most pixels are read, it pays to copy them with their channels together. Padding makes that
    // copy, and only once if this is in a loop.
    if tracer.less(
        pixels.dim(0),
        corners[0].places.count() * corners.len() as i64,
    ) {
        pixels = pixels.resized(0, pixels.dim(0) + 1);
    }
    let combined = |corners: &[Tap<'a>]| {
        let stacked = |part: fn(&Tap<'a>) -> Value<'a>| {
            let parts = corners
                .iter()
                .map(|corner| part(corner).broadcast_to(&points));
            tracer.stack(&Vec::from_iter(parts), 0)
        };
        let (places, weights) = (stacked(|tap| tap.places), stacked(|tap| tap.weights));
        pixels.gather_reduce(reduction, 0, places, weights)
    };
    let (first, rest) = corners.split_at(corners.len().min(CORNERS_AT_A_TIME));
    Ok(
        (rest.chunks(CORNERS_AT_A_TIME).map(combined)).fold(combined(first), |total, part| {
            total.binary(reduction.combiner(), part)
        }),
    )
}

pub fn grid_sample(node: Node) -> Result<Value> {
    let [x, grid] = node.inputs();
    let (rank, grid) = (x.spatial_rank()?, grid.upcast());
    require!(
        grid.rank() == x.rank() && node.tracer.equal(grid.dim(rank + 1), rank),
        "the grid {grid} does not fit {x}"
    );
    node.tracer.require_equal(&x.dim(0), &grid.dim(0), || {
        format!("the batches of {x} and {grid} differ")
    });
    let mode = node.choice(
        "mode",
        &["linear", "bilinear", "nearest", "cubic", "bicubic"],
    )?;
    let padding = node.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let margin = if node.flag("align_corners", false) {
        0.0
    } else {
        0.5
    };

    let taps = |axis: usize| {
        let size = x.dim(axis + 2);
        let extent = (&size).like(grid) - (1.0 - 2.0 * margin);
        let points = (grid.at(rank + 1, rank - 1 - axis) + 1.0) * 0.5 * extent - margin;
        let confine = |points: Value<'_>| {
            let points = node.tracer.value(points.id);
            let mirrored = || {
                extent - ((points + margin).abs() % (2.0 * extent).max(1.0) - extent).abs() - margin
            };
            match padding {
                "zeros" => points,
                "border" => points.clamp(0, &size - 1),
                _ => mirrored().clamp(0, &size - 1),
            }
        };
        let taps = match mode {
            "nearest" => vec![Tap {
                places: confine(points).round(),
                weights: 1.0.like(points),
            }],
            "linear" | "bilinear" => Tap::around(confine(points), 1, triangle),
            _ => (Tap::around(points, 2, |distance| cubic(distance, -0.75)).into_iter())
                .map(|tap| Tap {
                    places: confine(tap.places),
                    ..tap
                })
                .collect(),
        };
        taps.into_iter().map(|tap| tap.within(&size)).collect()
    };
    let images = if x.dtype().is_float() {
        x
    } else {
        x.cast(DType::F64)
    }
    .move_axis(1, rank + 1);
    let batch = grid.positions(0).squeeze(rank + 1);
    let y = interpolate(
        images,
        batch,
        &Vec::from_iter((0..rank).map(taps)),
        Reduction::Sum,
    )?;
    Ok(y.cast(x.dtype()).move_axis(rank + 1, 1))
}

pub fn affine_grid(node: Node) -> Result<Value> {
    let (theta, shape, tracer) = (node.input(0), node.input(1).to_dims()?, node.tracer);
    let sizes = shape.get(2..).unwrap_or_default();
    let one = tracer.number(theta.dtype().accumulator(), 1.0);
    let coordinate = |(axis, size): (usize, &Dim)| {
        let doubled = tracer.iota(one.dtype(), size) * 2.0;
        let spread = match node.flag("align_corners", false) {
            true => doubled / (size - 1).like(one).max(1.0),
            false => (doubled + 1.0) / size,
        };
        (spread - 1.0).along(axis, sizes.len())
    };
    let Some((width, outer)) = sizes.split_last() else {
        bail!(InvalidModel, "the size has no spatial axes");
    };
    let mut coordinates = sizes.iter().enumerate().rev().map(coordinate);
    let across = coordinates.next().unwrap_or(one).flatten().unsqueeze(1);
    // A whole line of the grid is linear in its place along the outer axes, and makes a long row.
    let places = coordinates
        .chain([one])
        .map(|place| place.broadcast_to(&[outer, &[Dim::ONE]].concat()));
    let places = tracer.concat(&Vec::from_iter(places), outer.len());
    let columns = theta.upcast().transposed().unsqueeze(2);
    let [batch, count, _, rank] = columns.sizes()?;
    require!(
        tracer.equal(&count, sizes.len() + 1),
        "the matrices {theta} do not fit {} axes",
        sizes.len()
    );
    let slopes = columns.slice(1, 1, outer.len());
    let slopes = slopes.broadcast_to(&[batch, outer.len().into(), width.clone(), rank.clone()]);
    let middle = across * columns.slice(1, 0, 1) + columns.slice(1, sizes.len(), 1);
    let lines = tracer.concat(&[slopes, middle], 1).merge(2..4);
    let moved = places.merge(0..outer.len()).matmul(lines);
    Ok(moved
        .reshape_axes(1..3, &[sizes, &[rank]].concat())
        .cast(theta.dtype()))
}

pub fn deform_conv(node: Node) -> Result<Value> {
    let ([x, weights, offsets], tracer) = (node.inputs(), node.tracer);
    let kernel = x.kernel_shape(weights)?;
    let (rank, taps) = (kernel.len(), kernel.iter().copied().product::<Dim>());
    let groups = node.positive("group", Some(1))?;
    let offset_groups = node.positive("offset_group", Some(1))?;
    let outputs = offsets.dims(2..);

    // Points are `[batch * offset groups, kernel.., outputs..]`.
    let layout = |tail: &[Dim]| {
        let kernel = kernel.iter().map(|&size| Dim::from(size)).collect();
        [
            vec![x.dim(0) * offset_groups],
            kernel,
            tail.to_vec(),
            outputs.clone(),
        ]
        .concat()
    };
    let offsets = offsets.upcast().reshape(&layout(&[rank.into()]));
    let mut corners = Vec::new();
    for (axis, window) in windows(node, x, &kernel)?.iter().enumerate() {
        let (size, mut shape) = (x.dim(axis + 2), vec![Dim::ONE; 2 * rank]);
        (shape[axis], shape[rank + axis]) = (window.size.into(), window.output_size(&size));
        let regular = tracer
            .taps(window, &size)
            .transposed()
            .reshape(&shape)
            .cast(offsets.dtype());
        let around = Tap::around(regular + offsets.at(rank + 1, axis), 1, triangle);
        corners.push(around.into_iter().map(|tap| tap.within(&size)).collect());
    }
    let images = x
        .split_into(1, offset_groups)
        .merge(0..2)
        .move_axis(1, rank + 1);
    let batch = tracer
        .iota(DType::I64, images.dim(0))
        .along(0, 2 * rank + 1);
    let mut patches = interpolate(images, batch, &corners, Reduction::Sum)?.cast(x.dtype());
    if let Some(mask) = node.optional(4) {
        patches = patches * mask.reshape(&layout(&[])).unsqueeze(2 * rank + 1);
    }
    let depth = weights.dim(1) * taps;
    let columns = patches.move_axis(2 * rank + 1, 1).reshape(&[
        x.dim(0),
        groups.into(),
        depth,
        outputs.iter().product(),
    ]);
    let y = weights
        .merge(1..rank + 2)
        .split_into(0, groups)
        .matmul(columns);
    Ok(y.merge(1..3)
        .split_axis(2, &outputs)
        .with_bias(node.optional(3)))
}
