//! Regions of interest: boxes of an image, each pooled or resampled to one size.

use std::slice;

use tachylite_frontend::{Iteration, Operand, Value};
use tachylite_ir::{DType, Dim, Reduction, Result, bail, ensure};

use super::sampling::{Tap, interpolate, triangle};
use crate::import::Node;

/// The most samples along a side of a bin.
const MAX_SAMPLES: i64 = 4096;

/// With fewer items, a trip of a loop would cost more to start than to run.
const FEWEST_ITEMS: usize = 16;

/// How many regions there are. Each must be a row of `width` numbers.
fn region_count(regions: Value, width: usize) -> Result<Dim> {
    let [count, given] = regions.sizes()?;
    regions.tracer.require_equal(&given, &width.into(), || {
        format!("each of the regions {regions} should have {width} numbers")
    });
    Ok(count)
}

/// The image of each region as `[regions, 1, 1]`, if the inputs are images, regions and batch indices.
fn batch_indices(node: Node) -> Result<Value> {
    let [x, regions, batch] = node.inputs();
    (node.tracer).require_equal(&batch.count(), &region_count(regions, 4)?, || {
        format!("there are not as many batch indices {batch} as regions {regions}")
    });
    Ok((batch.flatten().position_in("batch index", &x.dim(0))).along(0, 3))
}

/// Regions that are cut into bins, each with a grid of samples. The values are `[regions, 1, 1]`, and pairs
/// are for the height and then the width.
#[derive(Clone, Copy)]
struct Bins<'a> {
    batch: Value<'a>,
    starts: [Value<'a>; 2],
    sizes: [Value<'a>; 2],
    samples: [Value<'a>; 2],
    counts: [usize; 2],
}

impl<'a> Bins<'a> {
    fn new(node: Node<'a>) -> Result<Self> {
        let batch = batch_indices(node)?;
        let modes = match node.opset {
            ..16 => ["output_half_pixel", "half_pixel"],
            _ => ["half_pixel", "output_half_pixel"],
        };
        let is_centred = node.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
        let counts = [
            node.positive("output_height", Some(1))?,
            node.positive("output_width", Some(1))?,
        ];
        let corners = node.input(1).upcast() * node.float("spatial_scale", 1.0);
        let corners = corners - if is_centred { 0.5 } else { 0.0 };
        let corner = |column: usize| corners.at(1, column).along(0, 3);
        let starts = [corner(1), corner(0)];
        let sizes = [0, 1].map(|axis| {
            let extent = corner(3 - axis) - starts[axis];
            (if is_centred { extent } else { extent.max(1.0) }) / counts[axis] as f64
        });
        let ratio = node.int("sampling_ratio", 0);
        ensure!(
            ratio <= MAX_SAMPLES,
            Unsupported,
            "sampling_ratio is limited to {MAX_SAMPLES}"
        );
        let samples = sizes.map(|size| match ratio {
            1.. => ratio.like(batch).broadcast_to(&batch.shape()),
            _ => (size.ceil().max(0.0).cast(DType::I64)).between("size of a bin", 0, MAX_SAMPLES),
        });
        Ok(Self {
            batch,
            starts,
            sizes,
            samples,
            counts,
        })
    }

    fn of_regions(self, regions: Value<'a>) -> Self {
        let chosen = |x: Value<'a>| x.gather(0, regions);
        Self {
            batch: chosen(self.batch),
            starts: self.starts.map(chosen),
            sizes: self.sizes.map(chosen),
            samples: self.samples.map(chosen),
            ..self
        }
    }

    /// One sample of each bin, as `[regions, rows, columns, channels]`.
    fn sample(
        self,
        images: Value<'a>,
        number: Value<'a>,
        reduction: Reduction,
    ) -> Result<Value<'a>> {
        let within_bin = [number / self.samples[1], number % self.samples[1]];
        let taps = [0, 1].map(|axis| {
            let (dtype, size) = (self.starts[axis].dtype(), images.dim(axis + 1));
            let [sample, samples] = [within_bin[axis], self.samples[axis]].map(|x| x.cast(dtype));
            let bins = (images.tracer.iota(dtype, self.counts[axis])).along(axis + 1, 3);
            let points =
                self.starts[axis] + (bins + (sample + 0.5) / samples.max(1.0)) * self.sizes[axis];
            let is_near = points.greater_equal(-1) & points.less_equal(&size);
            Tap::around(points.clamp(0, &size - 1), 1, |distance| {
                triangle(distance).only_if(is_near, 0)
            })
        });
        interpolate(images, self.batch, &taps, reduction)
    }
}

/// Goes through the items of ragged rows, about as many at a time as there are rows. `step` gets the state,
/// and the row of each item with its position there. After the last item, the row is one beyond the last.
fn fold_ragged<'a>(
    lengths: Value<'a>,
    initial: Value<'a>,
    step: impl FnOnce(Value<'a>, Value<'a>, Value<'a>) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    let (tracer, last_row) = (lengths.tracer, lengths.count() - 1);
    let width = lengths.count().maximum(FEWEST_ITEMS);
    let ends = lengths.cumulative(0, Reduction::Sum);
    let trips = (lengths.sum(0) + (&width - 1)) / &width;
    let always = tracer.number(DType::Bool, 1.0);
    let end = tracer.while_loop(trips, always, &[initial], |trip, state| {
        let first = trip * &width;
        // An item's row is the number of rows that end at or before it.
        let zeros = tracer.zeros(DType::I64, slice::from_ref(&width));
        let places = (ends - first).clamp(0, &width);
        let ending = zeros.scatter(places, 1.like(ends), Some(Reduction::Sum));
        let rows = ending.cumulative(0, Reduction::Sum);
        let starts = (ends - lengths).gather(0, rows.min(last_row));
        let next = step(state[0], rows, first + rows.positions(0) - starts)?;
        Ok((always, vec![next]))
    })?;
    Ok(end[0])
}

pub fn roi_align(node: Node) -> Result<Value> {
    let (x, tracer) = (node.input(0), node.tracer);
    let ([_, channels, _, _], bins) = (x.sizes()?, Bins::new(node)?);
    let (reduction, nothing) = match node.choice("mode", &["avg", "max"])? {
        "avg" => (Reduction::Sum, 0.0),
        _ => (Reduction::Max, f64::NEG_INFINITY),
    };
    let (images, count, [rows, columns]) = (x.move_axis(1, 3), bins.batch.count(), bins.counts);
    let shape = [count.clone(), rows.into(), columns.into(), channels];
    let initial = (tracer.number(x.dtype().accumulator(), nothing)).broadcast_to(&shape);
    let totals = (bins.samples[0] * bins.samples[1]).flatten();
    let pooled = match node.int("sampling_ratio", 0) {
        _ if count == 0 => initial,
        ratio @ 1.. => {
            let end = tracer.scan(
                &(Dim::from(ratio) * ratio),
                vec![initial],
                |number, state| {
                    Ok(Iteration {
                        state: vec![state[0].binary(
                            reduction.combiner(),
                            bins.sample(images, number, reduction)?,
                        )],
                        results: Vec::new(),
                    })
                },
            )?;
            end.state[0]
        }
        // A region has about one sample for each pixel, and small ones must not wait for the largest.
        _ => fold_ragged(totals, initial, |pooled, regions, numbers| {
            let bins = bins.of_regions(regions.min(&count - 1));
            let samples = bins.sample(images, numbers.along(0, 3), reduction)?;
            Ok(pooled.scatter(regions, samples, Some(reduction)))
        })?,
    };
    let totals = totals.along(0, 4).cast(pooled.dtype());
    let y = match reduction {
        Reduction::Sum => pooled / totals.max(1.0),
        _ => pooled.only_if(totals.greater(0), 0),
    };
    Ok(y.cast(x.dtype()).move_axis(3, 1))
}

pub fn max_roi_pool<'a>(node: Node<'a>) -> Result<Value<'a>> {
    let [x, regions] = node.inputs();
    let (bins, _) = (node.required("pooled_shape", Node::ints)?, x.sizes::<4>()?);
    require!(
        bins.len() == 2,
        "pooled_shape should have 2 entries, but is {bins:?}"
    );
    let (tracer, count) = (node.tracer, region_count(regions, 5)?);
    let batch = regions.at(1, 0).position_in("batch index", &x.dim(0));
    let corner = |column: usize| {
        let exact = regions.at(1, column).upcast() * node.float("spatial_scale", 1.0);
        (exact.sign() * (exact.abs() + 0.5).floor()).unsqueeze(1)
    };
    // Along each axis, the first pixel of each bin and how many it has, as `[regions, bins]`.
    let spans = [0, 1].map(|axis| {
        let start = corner(2 - axis);
        let size = (corner(4 - axis) - start + 1.0).max(1.0) / bins[axis];
        let numbers = tracer.iota(start.dtype(), bins[axis]);
        let [first, end] = [(numbers * size).floor(), ((numbers + 1.0) * size).ceil()]
            .map(|offset| (start + offset).cast(DType::I64).clamp(0, x.dim(axis + 2)));
        (first, (end - first).max(0))
    });
    let [heights, widths] = spans.map(|(_, lengths)| lengths.reduce(Reduction::Max, &[1]).max(0));
    // A last pixel that is lower than all stands in for those that a bin lacks.
    let pixels = x.move_axis(1, 3).merge(0..3);
    let (nothing, pixels) = (
        pixels.dim(0),
        pixels.pad_axis(0, Dim::ZERO, Dim::ONE, f64::NEG_INFINITY),
    );
    let shape = [count.clone(), bins[0].into(), bins[1].into(), x.dim(1)];
    let mut y = tracer
        .number(x.dtype(), f64::NEG_INFINITY)
        .broadcast_to(&shape);
    if count != 0 {
        y = fold_ragged(heights * widths, y, |y, regions, numbers| {
            let chosen = |values: Value<'a>| values.gather(0, regions.min(&count - 1));
            let width = chosen(widths).max(1);
            let (mut places, mut is_inside) =
                (chosen(batch).along(0, 3), tracer.number(DType::Bool, 1.0));
            for (axis, offset) in [numbers / width, numbers % width].into_iter().enumerate() {
                let [first, lengths] =
                    [spans[axis].0, spans[axis].1].map(|span| chosen(span).unsqueeze(2 - axis));
                places = places * x.dim(axis + 2) + first + offset.along(0, 3);
                is_inside = is_inside & offset.along(0, 3).less(lengths);
            }
            let samples = pixels.gather(0, places.only_if(is_inside, &nothing));
            Ok(y.scatter(regions, samples, Some(Reduction::Max)))
        })?;
    }
    Ok(y.replace_if(y.equal(f64::NEG_INFINITY), 0).move_axis(3, 1))
}

/// TensorFlow's `crop_and_resize`. A region's corners are fractions of the image, and are sampled themselves.
pub fn crop_and_resize(node: Node) -> Result<Value> {
    let ([x, regions, _, crop], batch) = (node.inputs(), batch_indices(node)?);
    let [_, _, height, width] = x.sizes()?;
    let (counts, sizes) = match crop.to_ints()?[..] {
        [rows, columns] if rows > 0 && columns > 0 => ([rows, columns], [height, width]),
        ref other => bail!(
            InvalidModel,
            "crop_size is {other:?}, not 2 positive numbers"
        ),
    };
    let is_nearest = node.choice("mode", &["bilinear", "nearest"])? == "nearest";
    let points = [0, 1].map(|axis| {
        let corner = |column| regions.at(1, column).upcast().along(0, 3);
        let (start, end, steps) = (corner(axis), corner(axis + 2), counts[axis] - 1);
        let (last_pixel, middle) = ((&sizes[axis] - 1).like(start), (start + end) * 0.5);
        let step = node
            .tracer
            .iota(start.dtype(), counts[axis])
            .along(axis + 1, 3);
        let spread = start * last_pixel + step * ((end - start) * last_pixel / steps.max(1));
        // Rounding must not carry the last point out of the image.
        spread.replace_if(
            step.equal(steps),
            if steps == 0 { middle } else { end } * last_pixel,
        )
    });
    let taps = points.map(|points| match is_nearest {
        true => vec![Tap {
            places: (points + 0.5).floor(),
            weights: 1.0.like(points),
        }],
        false => Tap::around(points, 1, triangle),
    });
    let y = interpolate(x.move_axis(1, 3), batch, &taps, Reduction::Sum)?;
    let is_inside =
        |axis: usize| points[axis].greater_equal(0) & points[axis].less_equal(&sizes[axis] - 1);
    let y = y.only_if(
        (is_inside(0) & is_inside(1)).unsqueeze(3),
        node.float("extrapolation_value", 0.0),
    );
    Ok(y.cast(x.dtype()).move_axis(3, 1))
}
