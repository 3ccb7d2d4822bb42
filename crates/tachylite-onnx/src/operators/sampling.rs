//! Reading images between their pixels, at points that are themselves data.
//!
//! Channels go last, so that each point fetches one row.

use tachylite_frontend::{Iteration, Operand, Value};
use tachylite_ir::{DType, Dim, Reduction, Result, ScalarOp, ensure};

use super::window::windows;
use crate::import::Node;

/// The most pixels that one point may be made of.
const MAX_CORNERS: usize = 4096;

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

/// Pixels times their weights. One with no weight takes no part, even if it is infinite or NaN.
pub fn weighted<'a>(pixels: Value<'a>, weights: Value<'a>) -> Value<'a> {
    (pixels * weights).replace_if(weights.equal(0), 0)
}

/// Whole positions along one axis, and how much each counts.
#[derive(Clone, Copy)]
struct Tap<'a> {
    places: Value<'a>,
    weights: Value<'a>,
}

impl<'a> Tap<'a> {
    /// The pixels within `reach` of some points.
    fn around(points: Value<'a>, reach: i64, weigh: impl Fn(Value<'a>) -> Value<'a>) -> Vec<Self> {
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
fn interpolate<'a>(
    images: Value<'a>,
    batch: Value<'a>,
    taps: &[Vec<Tap<'a>>],
    combine: ScalarOp,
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
    let pixels = images.merge(0..images.last_axis());
    let term = |Tap { places, weights }: &Tap<'a>| {
        weighted(
            pixels.gather(0, *places).upcast(),
            weights.unsqueeze(weights.rank()),
        )
    };
    Ok(corners[1..].iter().fold(term(&corners[0]), |total, next| {
        total.binary(combine, term(next))
    }))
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
        ScalarOp::Add,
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
    let columns = sizes.iter().enumerate().rev().map(coordinate).chain([one]);
    let points = tracer.stack(
        &Vec::from_iter(columns.map(|column| column.broadcast_to(sizes))),
        sizes.len(),
    );
    let moved = points
        .merge(0..sizes.len())
        .matmul(theta.upcast().transposed());
    Ok(moved.split_axis(1, sizes).cast(theta.dtype()))
}

/// How many regions there are. Each must be a row of `width` numbers.
fn region_count(regions: Value, width: usize) -> Result<Dim> {
    let [count, given] = regions.sizes()?;
    regions.tracer.require_equal(&given, &width.into(), || {
        format!("each of the regions {regions} should have {width} numbers")
    });
    Ok(count)
}

pub fn roi_align(node: Node) -> Result<Value> {
    let ([x, regions, batch], tracer) = (node.inputs(), node.tracer);
    let ([_, channels, height, width], count) = (x.sizes()?, region_count(regions, 4)?);
    tracer.require_equal(&batch.count(), &count, || {
        format!("there are not as many batch indices {batch} as regions {regions}")
    });
    let batch = batch.position_in("batch index", &x.dim(0));
    let modes = match node.opset {
        ..16 => ["output_half_pixel", "half_pixel"],
        _ => ["half_pixel", "output_half_pixel"],
    };
    let is_centred = node.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let combine = if node.choice("mode", &["avg", "max"])? == "avg" {
        ScalarOp::Add
    } else {
        ScalarOp::Max
    };
    let bins = [
        node.positive("output_height", Some(1))?,
        node.positive("output_width", Some(1))?,
    ];
    let corners =
        regions.upcast() * node.float("spatial_scale", 1.0) - if is_centred { 0.5 } else { 0.0 };

    // Each of these is `[regions, 1, 1]`, for the height and then the width.
    let corner = |column: usize| corners.at(1, column).along(0, 3);
    let starts = [corner(1), corner(0)];
    let bin_sizes = [0, 1].map(|axis| {
        let extent = corner(3 - axis) - starts[axis];
        (if is_centred { extent } else { extent.max(1.0) }) / bins[axis] as f64
    });
    let ratio = node.int("sampling_ratio", 0);
    let samples = bin_sizes.map(|size| {
        if ratio > 0 {
            ratio.like(size)
        } else {
            size.ceil().max(0.0)
        }
        .cast(DType::I64)
    });
    let total = samples[0] * samples[1];
    let (most, _) =
        node.data_dependent_size(|| (total.reduce_all(Reduction::Max).max(0), Vec::new()))?;

    let (images, sizes) = (x.move_axis(1, 3), [height, width]);
    let nothing = tracer.number(
        x.dtype().accumulator(),
        if combine == ScalarOp::Add {
            0.0
        } else {
            f64::NEG_INFINITY
        },
    );
    let pooled = nothing.broadcast_to(&[count, bins[0].into(), bins[1].into(), channels]);
    let end = tracer.scan(&most, vec![pooled], |number, state| {
        let within_bin = [number / samples[1], number % samples[1]];
        let taps = [0, 1].map(|axis| {
            let [sample, samples] =
                [within_bin[axis], samples[axis]].map(|whole| whole.cast(corners.dtype()));
            let bins = tracer.iota(corners.dtype(), bins[axis]).along(axis + 1, 3);
            let points =
                starts[axis] + (bins + (sample + 0.5) / samples.max(1.0)) * bin_sizes[axis];
            let is_near = points.greater_equal(-1) & points.less_equal(&sizes[axis]);
            Tap::around(points.clamp(0, &sizes[axis] - 1), 1, |distance| {
                triangle(distance).only_if(is_near, 0)
            })
        });
        let sample = interpolate(images, batch.along(0, 3), &taps, combine)?;
        let state = vec![state[0].binary(
            combine,
            sample.only_if(number.less(total).along(0, 4), nothing),
        )];
        Ok(Iteration {
            state,
            results: Vec::new(),
        })
    })?;
    let (pooled, total) = (end.state[0], total.along(0, 4).cast(nothing.dtype()));
    let y = if combine == ScalarOp::Add {
        pooled / total.max(1.0)
    } else {
        pooled.only_if(total.greater(0), 0)
    };
    Ok(y.cast(x.dtype()).move_axis(3, 1))
}

pub fn max_roi_pool(node: Node) -> Result<Value> {
    let [x, regions] = node.inputs();
    let (bins, _) = (node.required("pooled_shape", Node::ints)?, x.sizes::<4>()?);
    require!(
        bins.len() == 2,
        "pooled_shape should have 2 entries, but is {bins:?}"
    );
    let corner = |column: usize| {
        let exact = regions.at(1, column).upcast() * node.float("spatial_scale", 1.0);
        (exact.sign() * (exact.abs() + 0.5).floor()).along(0, 5)
    };
    region_count(regions, 5)?;
    let mut y = x.gather(0, regions.at(1, 0).position_in("batch index", &x.dim(0)));
    for (axis, &count) in (2..).zip(bins) {
        let start = corner(4 - axis);
        let size = (corner(6 - axis) - start + 1.0).max(1.0) / count;
        let pixels = y.unsqueeze(axis);
        let bins = node.tracer.iota(start.dtype(), count).along(axis, 5);
        let places = pixels.positions(axis + 1).cast(start.dtype()) - start;
        let inside =
            places.greater_equal((bins * size).floor()) & places.less(((bins + 1.0) * size).ceil());
        y = pixels
            .only_if(inside, f64::NEG_INFINITY)
            .reduce(Reduction::Max, &[axis + 1]);
    }
    Ok(y.replace_if(y.equal(f64::NEG_INFINITY), 0))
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
    let mut patches = interpolate(images, batch, &corners, ScalarOp::Add)?.cast(x.dtype());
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
