//! Pools.

use tachylite_ir::{Dim, Op, Padding, Reduction, Result, Window};

use super::window::{auto_pad, settings, spatial_rank, windows};
use crate::import::Node;
use crate::vocabulary::Value;

/// The windows of a pool over the spatial axes.
struct Pool {
    windows: Vec<Window>,
    /// For each axis, the part of the padding at its end that only `ceil_mode` put there.
    overhangs: Vec<Dim>,
}

impl Pool {
    fn new(node: Node, x: Value) -> Result<Self> {
        node.required("kernel_shape", Node::ints)?;
        let kernel = settings(node, "kernel_shape", spatial_rank(x)?, 1)?;
        let mut windows = windows(node, x, &kernel)?;
        let mut overhangs = vec![Dim::ZERO; windows.len()];
        if node.flag("ceil_mode", false) && auto_pad(node)? == "NOTSET" {
            for ((window, overhang), size) in
                windows.iter_mut().zip(&mut overhangs).zip(x.dims(2..))
            {
                // One more window is added if it covers something new, and starts before the end.
                let end = size.clone() + &window.padding.before;
                let next_start = window.output_size(&size) * window.stride;
                let missing = &next_start + window.span() - &end - &window.padding.after;
                if node.tape.less(&missing, window.stride) && node.tape.less(&next_start, &end) {
                    window.padding.after = &window.padding.after + &missing;
                    *overhang = missing;
                }
            }
        }
        Ok(Self { windows, overhangs })
    }

    fn reduce<'a>(&self, x: Value<'a>, reduction: Reduction) -> Value<'a> {
        let windows = [&[Window::UNIT, Window::UNIT], &self.windows[..]].concat();
        x.apply(Op::WindowReduce { reduction, windows })
    }
}

pub fn global(node: Node, reduction: Reduction) -> Value {
    let x = node.input(0);
    x.reduce_keeping(reduction, &Vec::from_iter(2..x.rank()))
}

pub fn max_pool(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let pool = Pool::new(node, x)?;
    Ok(vec![pool.reduce(x, Reduction::Max)])
}

pub fn average_pool(node: Node) -> Result<Value> {
    let x = node.input(0);
    let pool = Pool::new(node, x)?;
    let counts_padding = node.flag("count_include_pad", false);
    // The number of taps that count is a product over the axes.
    let mut count = node.tape.number(x.dtype().accumulator(), 1.0);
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
            let ones = node.tape.number(count.dtype(), 1.0).broadcast_to(&[size]);
            let (reduction, windows) = (Reduction::Sum, vec![window]);
            count
                * ones
                    .apply(Op::WindowReduce { reduction, windows })
                    .along(axis, x.rank())
        };
    }
    Ok(x.precisely(|x| pool.reduce(x, Reduction::Sum) / count))
}
