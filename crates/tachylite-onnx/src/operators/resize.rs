//! `Resize` and `Upsample`, one axis at a time: a gather, or a weighted sum of a few.

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Dim, Reduction, Result, ensure};

use super::rearrange::chosen_axes;
use super::sampling::{cubic, triangle};
use super::window::settings;
use crate::import::Node;

/// A scale that is a whole number of these parts gives sizes that stay symbolic.
const SCALE_PARTS: f64 = 1024.0;

/// A position this close to halfway is there but for the rounding of the scale.
const TIE: f64 = 1e-6;

/// The most taps that an antialiasing filter may have.
const MAX_TAPS: f64 = 4096.0;

struct Method {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
}

/// What happens to one axis.
struct Stretch<'a> {
    axis: usize,
    from: Dim,
    to: Dim,
    /// If there is none, it is the ratio of the sizes.
    scale: Option<f64>,
    /// The start and end of the region that is resized, as fractions.
    region: Option<[Value<'a>; 2]>,
}

impl Method {
    fn of(node: Node) -> Result<Self> {
        let mode = node.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?;
        if node.opset < 11 {
            return Ok(Self {
                mode,
                coordinates: "asymmetric",
                rounding: "floor",
            });
        }
        let transformations = [
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
            "tf_half_pixel_for_nn",
            "tf_crop_and_resize",
        ];
        Ok(Self {
            mode,
            coordinates: node.choice("coordinate_transformation_mode", &transformations)?,
            rounding: node.choice(
                "nearest_mode",
                &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
            )?,
        })
    }

    /// Whether growing by a whole factor just repeats each element.
    fn repeats(&self) -> bool {
        self.mode == "nearest"
            && match self.coordinates {
                "asymmetric" | "tf_half_pixel_for_nn" => self.rounding == "floor",
                "align_corners" | "tf_crop_and_resize" => false,
                _ => self.rounding.starts_with("round"),
            }
    }

    /// Where in the input each output is, as a vector of `dtype`.
    fn sources<'a>(&self, node: Node<'a>, stretch: &Stretch<'a>, dtype: DType) -> Value<'a> {
        let outputs = node.tracer.iota(dtype, &stretch.to);
        // Which element is nearest depends on the last bit, which a GPU's division may get wrong.
        let divide = |left: Value<'a>, right: Value<'a>| match self.mode {
            "nearest" => (left.cast(DType::F64) / right.cast(DType::F64)).cast(dtype),
            _ => left / right,
        };
        let (from, to) = ((&stretch.from).like(outputs), (&stretch.to).like(outputs));
        let scale = stretch
            .scale
            .map_or_else(|| divide(to, from), |scale| scale.like(outputs));
        let exact_size = stretch.scale.map_or(to, |scale| from * scale);
        let is_single = node.tracer.equal(&stretch.to, 1);
        let centred = || divide(outputs + 0.5, scale) - 0.5;
        match (self.coordinates, stretch.region) {
            ("tf_crop_and_resize", Some(region)) => {
                let [start, end] = region.map(|bound| bound.cast(dtype) * (from - 1.0));
                match is_single {
                    true => outputs + (start + end) * 0.5,
                    false => start + divide(outputs * (end - start), to - 1.0),
                }
            }
            ("pytorch_half_pixel" | "align_corners", _) if is_single => outputs,
            ("align_corners" | "tf_crop_and_resize", _) => divide(outputs * (from - 1.0), to - 1.0),
            ("asymmetric", _) => divide(outputs, scale),
            ("tf_half_pixel_for_nn", _) => divide(outputs + 0.5, scale),
            ("half_pixel_symmetric", _) => from * 0.5 * (1.0 - to / exact_size) + centred(),
            _ => centred(),
        }
    }

    fn resize<'a>(&self, node: Node<'a>, x: Value<'a>, stretch: &Stretch<'a>) -> Result<Value<'a>> {
        let Stretch {
            axis,
            ref from,
            ref to,
            ..
        } = *stretch;
        let factor = to.div_exact(from).and_then(|factor| factor.as_constant());
        match factor.filter(|&factor| stretch.scale.is_none_or(|scale| scale == factor as f64)) {
            Some(1) if stretch.region.is_none() => return Ok(x),
            Some(factor) if self.repeats() => return Ok(x.repeat_interleave(axis, factor)),
            _ => {}
        }
        let dtype = if x.dtype() == DType::F64 {
            DType::F64
        } else {
            DType::F32
        };
        let sources = self.sources(node, stretch, dtype);
        let y = match (self.mode, self.rounding) {
            // Before opset 11 the rounding was left open. This is onnxruntime's.
            ("nearest", _) if node.opset < 11 && stretch.scale < Some(1.0) => {
                read(x, axis, sources.ceil())
            }
            ("nearest", "floor") => read(x, axis, sources.floor()),
            ("nearest", "ceil") => read(x, axis, sources.ceil()),
            ("nearest", rounding) => {
                let half = if rounding == "round_prefer_ceil" {
                    0.5 - TIE
                } else {
                    0.5 + TIE
                };
                let below = sources.floor();
                read(
                    x,
                    axis,
                    below.replace_if((sources - below).greater(half), below + 1.0),
                )
            }
            _ => self.filter(node, x, stretch, sources)?,
        };
        if stretch.region.is_none() {
            return Ok(y);
        }
        let outside = sources.less(0) | sources.greater(from - 1);
        Ok(y.replace_if(
            outside.along(axis, x.rank()),
            node.float("extrapolation_value", 0.0),
        ))
    }

    fn filter<'a>(
        &self,
        node: Node<'a>,
        x: Value<'a>,
        stretch: &Stretch<'a>,
        sources: Value<'a>,
    ) -> Result<Value<'a>> {
        let pinned_ratio =
            || node.tracer.pin(&stretch.to) as f64 / node.tracer.pin(&stretch.from) as f64;
        let scale = node
            .flag("antialias", false)
            .then(|| stretch.scale.unwrap_or_else(pinned_ratio));
        let narrowing = scale.filter(|scale| (f64::MIN_POSITIVE..1.0).contains(scale));
        let reach =
            (if self.mode == "cubic" { 2.0 } else { 1.0 } / narrowing.unwrap_or(1.0)).ceil();
        ensure!(
            2.0 * reach <= MAX_TAPS,
            Unsupported,
            "the filter would have more than {MAX_TAPS} taps"
        );
        let excludes_outside = node.flag("exclude_outside", false);

        // These have a row for each tap.
        let taps = node
            .tracer
            .iota(sources.dtype(), 2 * reach as i64)
            .unsqueeze(1);
        let places = sources.floor() + (taps + (1.0 - reach));
        let distances = (places - sources).abs() * narrowing.unwrap_or(1.0);
        let mut weights = match self.mode {
            "cubic" => cubic(distances, node.float("cubic_coeff_a", -0.75)),
            _ => triangle(distances),
        };
        if excludes_outside {
            weights = weights.only_if(places.is_within(&stretch.from), 0);
        }
        if excludes_outside || narrowing.is_some() {
            weights = weights / weights.sum(0);
        }
        let (indices, weights) = (indices_of(places), weights.cast(x.dtype()));
        Ok(x.gather_reduce(Reduction::Sum, stretch.axis, indices, weights))
    }
}

/// The indices of some places of an axis, or of its nearer end.
fn indices_of(places: Value) -> Value {
    places.cast(DType::I32).max(0)
}

fn read<'a>(x: Value<'a>, axis: usize, places: Value<'a>) -> Value<'a> {
    x.gather(axis, indices_of(places))
}

fn scaled_size(node: Node, size: &Dim, scale: f64) -> Dim {
    match scale * SCALE_PARTS {
        parts if parts.fract() == 0.0 => (size * parts as i64).div_floor(SCALE_PARTS as i64),
        // In single precision, where 0.7 of 10 is 7.
        _ => ((node.tracer.pin(size) as f32 * scale as f32) as i64).into(),
    }
}

/// The new size of each of the axes, with the scale if it is not their ratio.
fn targets(node: Node, sizes: &[Dim]) -> Result<Vec<(Dim, Option<f64>)>> {
    let given = |position| node.optional(position).filter(|input| input.count() != 0);
    let Some(wanted) = given(3) else {
        let scales = match (
            node.floats("scales"),
            given(if node.opset < 11 { 1 } else { 2 }),
        ) {
            (Some(scales), _) => scales.iter().map(|&scale| scale.into()).collect(),
            (_, scales) => scales.map_or(Ok(Vec::new()), Value::to_floats)?,
        };
        require!(
            scales.len() == sizes.len(),
            "{} scales do not fit {} axes",
            scales.len(),
            sizes.len()
        );
        require!(
            scales.iter().all(|&scale| scale > 0.0),
            "the scales {scales:?} are not all positive"
        );
        let target = |(size, scale)| (scaled_size(node, size, scale), Some(scale));
        return Ok(sizes.iter().zip(scales).map(target).collect());
    };
    let wanted = wanted.to_dims()?;
    require!(
        wanted.len() == sizes.len(),
        "{} sizes do not fit {} axes",
        wanted.len(),
        sizes.len()
    );
    let pin = |size| node.tracer.pin(size) as f64;
    let ratios = wanted
        .iter()
        .zip(sizes)
        .map(|(to, from)| pin(to) / pin(from));
    let scale = match node.choice(
        "keep_aspect_ratio_policy",
        &["stretch", "not_larger", "not_smaller"],
    )? {
        "stretch" => return Ok(wanted.iter().map(|size| (size.clone(), None)).collect()),
        "not_larger" => ratios.fold(f64::INFINITY, f64::min),
        _ => ratios.fold(0.0, f64::max),
    };
    Ok(sizes
        .iter()
        .map(|size| (((scale * pin(size)).round() as i64).into(), Some(scale)))
        .collect())
}

pub fn resize(node: Node) -> Result<Value> {
    let (x, method) = (node.input(0), Method::of(node)?);
    let axes = chosen_axes(x, node.ints("axes"))?;
    let sizes: Vec<_> = axes.iter().map(|&axis| x.dim(axis)).collect();
    let region = node
        .optional(1)
        .filter(|roi| method.coordinates == "tf_crop_and_resize" && roi.count() != 0);
    let is_exact = method.mode == "nearest" || x.dtype().is_float();

    let mut y = match method.mode {
        _ if !is_exact => x.cast(DType::F32),
        // Some weights are negative, so a partial sum may be larger than the whole.
        "cubic" => x.upcast(),
        _ => x,
    };
    // Inner axes are the costliest to gather along, so they go first, while the tensor is small.
    for (position, (to, scale)) in targets(node, &sizes)?.into_iter().enumerate().rev() {
        let region = region.map(|roi| roi.chunks(0).map(|bounds| bounds.at(0, position)));
        let (axis, from) = (axes[position], node.tracer.resolve(&sizes[position]));
        // Batches and channels that keep their size by value should be seen to keep it.
        let to = if axis < 2 && node.tracer.equal(&from, &to) {
            from.clone()
        } else {
            node.tracer.resolve(&to)
        };
        y = method.resize(
            node,
            y,
            &Stretch {
                axis,
                from,
                to,
                scale,
                region,
            },
        )?;
    }
    Ok(if is_exact { y } else { y.round() }.cast(x.dtype()))
}

/// The `Upsample` of `com.microsoft.nchwc`, whose scales are whole numbers.
pub fn upsample_by_factors(node: Node) -> Result<Value> {
    let (mut x, transformations) = (node.input(0), ["asymmetric", "align_corners", "half_pixel"]);
    let method = Method {
        mode: node.choice("mode", &["nearest", "linear"])?,
        coordinates: node.choice("coordinate_transformation_mode", &transformations)?,
        rounding: "floor",
    };
    for (axis, factor) in settings(node, "scales", x.rank(), 1)?
        .into_iter()
        .enumerate()
        .rev()
    {
        let stretch = Stretch {
            axis,
            from: x.dim(axis),
            to: x.dim(axis) * factor,
            scale: Some(factor as f64),
            region: None,
        };
        x = method.resize(node, x, &stretch)?;
    }
    Ok(x)
}
