//! Pools.

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Dim, Op, Padding, Reduction, Result, Window};

use super::normalization::lp_norm;
use super::window::{auto_pad, settings, spatial_rank, stated_windows, windows};
use crate::import::Node;

/// The windows of a pool over the spatial axes.
struct Pool {
    windows: Vec<Window>,
    /// For each axis, the part of the padding at its end that only rounding up put there.
    overhangs: Vec<Dim>,
}

impl Pool {
    fn new(node: Node, x: Value) -> Result<Self> {
        node.required("kernel_shape", Node::ints)?;
        let kernel = settings(node, "kernel_shape", spatial_rank(x)?, 1)?;
        let mut windows = windows(node, x, &kernel)?;
        let mut overhangs = vec![Dim::ZERO; windows.len()];
        let rounds_up = node.flag("ceil_mode", false) && !auto_pad(node)?.starts_with("SAME");
        for ((window, overhang), size) in windows.iter_mut().zip(&mut overhangs).zip(x.dims(2..)) {
            // onnxruntime also rounds up where not even one window fits.
            let count = window.output_size(&size);
            if !rounds_up && node.tracer.less(0, &count) {
                continue;
            }
            // One more window is added if it covers something new, and starts before the end.
            let (next_start, end) = (count * window.stride, size + &window.padding.before);
            let missing = &next_start + window.span() - &end - &window.padding.after;
            if node.tracer.less(&missing, window.stride) && node.tracer.less(&next_start, &end) {
                window.padding.after = &window.padding.after + &missing;
                *overhang = missing;
            }
        }
        Ok(Self { windows, overhangs })
    }

    fn reduce<'a>(&self, x: Value<'a>, reduction: Reduction) -> Value<'a> {
        let windows = [&[Window::UNIT, Window::UNIT], &self.windows[..]].concat();
        x.apply(Op::WindowReduce { reduction, windows })
    }

    /// Where in `x` each of its maxima first occurs.
    fn positions_of<'a>(&self, maxima: Value<'a>, x: Value<'a>, column_major: bool) -> Value<'a> {
        let (tracer, sizes) = (x.tracer, x.dims(2..));
        let rank = 2 + 2 * sizes.len();
        let (mut patches, mut maxima) = (x, maxima);
        let mut places = tracer.number(DType::I64, 0.0);
        let mut inside = tracer.number(DType::Bool, 1.0);
        for (axis, (window, size)) in (2..).step_by(2).zip(self.windows.iter().zip(&sizes)) {
            let taps = tracer.taps(window, size);
            (patches, maxima) = (patches.gather(axis, taps), maxima.unsqueeze(axis + 1));
            let taps = taps.along(axis, rank);
            (places, inside) = (places * size + taps, inside & taps.is_within(size));
        }
        let found = places.only_if(
            inside & (patches.equal(maxima) | patches.is_nan()),
            i64::MAX,
        );
        let mut places = found.reduce(Reduction::Min, &Vec::from_iter((3..rank).step_by(2)));
        if column_major {
            let coordinates = places.unravel(&sizes).into_iter().zip(&sizes).rev();
            places = coordinates.fold(0.like(places), |outer, (inner, size)| outer * size + inner);
        }
        x.ravel_index(&[x.positions(0), x.positions(1)]) * sizes.iter().product::<Dim>() + places
    }
}

pub fn global(node: Node, reduction: Reduction) -> Value {
    let x = node.input(0);
    x.reduce_keepdims(reduction, &Vec::from_iter(2..x.rank()))
}

pub fn max_pool(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let pool = Pool::new(node, x)?;
    let mut outputs = vec![pool.reduce(x, Reduction::Max)];
    if node.wants(1) {
        outputs.push(pool.positions_of(outputs[0], x, node.flag("storage_order", false)));
    }
    Ok(outputs)
}

pub fn largest<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    Ok(Pool::new(node, x)?.reduce(x, Reduction::Max))
}

pub fn max_unpool(node: Node) -> Result<Value> {
    let [x, indices] = node.inputs();
    node.required("kernel_shape", Node::ints)?;
    let windows = stated_windows(node, &settings(node, "kernel_shape", spatial_rank(x)?, 1)?)?;
    let sizes = windows.iter().zip(x.dims(2..)).map(|(window, size)| {
        (size - 1) * window.stride + window.span() - &window.padding.before - &window.padding.after
    });
    let shape = node
        .dims_from("output_shape", 2)?
        .unwrap_or_else(|| [x.dims(..2), sizes.collect()].concat());
    let zeros = node.tracer.zeros(x.dtype(), &shape).flatten();
    let indices = indices.position_in("index", &zeros.count());
    Ok(zeros.scatter(indices, x, None).reshape(&shape))
}

pub fn lp_pool(node: Node) -> Result<Value> {
    let x = node.input(0);
    let pool = Pool::new(node, x)?;
    Ok(lp_norm(x, node.positive("p", Some(2))?, |powers| {
        pool.reduce(powers, Reduction::Sum)
    }))
}

pub fn global_lp_pool(node: Node) -> Result<Value> {
    let (x, p) = (node.input(0), node.positive("p", Some(2))?);
    Ok(lp_norm(x, p, |powers| {
        powers.reduce_keepdims(Reduction::Sum, &Vec::from_iter(2..x.rank()))
    }))
}

pub fn average_pool(node: Node) -> Result<Value> {
    average(node, node.input(0))
}

pub fn average<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    let pool = Pool::new(node, x)?;
    let counts_padding = node.flag("count_include_pad", false);
    // The number of taps that count is a product over the axes.
    let terms = x.upcast_for_sum();
    let mut count = node.tracer.number(terms.dtype(), 1.0);
    for (axis, (window, overhang)) in (2..).zip(pool.windows.iter().zip(&pool.overhangs)) {
        let (mut size, mut window) = (x.dim(axis), window.clone());
        if counts_padding {
            size = size + &window.padding.before + &window.padding.after - overhang;
            window.padding = Padding {
                before: Dim::ZERO,
                after: overhang.clone(),
            };
        }
        count = if window.padding == Padding::NONE {
            count * window.size as f64
        } else {
            let ones = node.tracer.number(count.dtype(), 1.0).broadcast_to(&[size]);
            let (reduction, windows) = (Reduction::Sum, vec![window]);
            count
                * ones
                    .apply(Op::WindowReduce { reduction, windows })
                    .along(axis, x.rank())
        };
    }
    Ok((pool.reduce(terms, Reduction::Sum) / count).cast(x.dtype()))
}
