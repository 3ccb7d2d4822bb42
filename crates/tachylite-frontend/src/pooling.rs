//! Pooling: reductions under windows that slide along a tensor's last axes.

use tachylite_ir::{DType, Dim, Op, Padding, Reduction, Window};

use crate::{Operand, Value, padding_of};

/// The windows of a pool.
pub struct Pool {
    windows: Vec<Window>,
    /// For each axis, the part of the padding at its end that only rounding up put there.
    overhangs: Vec<Dim>,
}

impl Pool {
    /// The windows that fit into the padded input.
    pub fn new(windows: Vec<Window>) -> Self {
        let overhangs = vec![Dim::ZERO; windows.len()];
        Self { windows, overhangs }
    }

    /// Adds a window that hangs over the end of an axis of `x`, if it covers something new and starts
    /// before the end. That is done on every axis in `ceil_mode`, and else only where no window fits.
    #[must_use]
    pub fn rounded_up(mut self, x: Value, ceil_mode: bool) -> Self {
        let (tracer, sizes) = (x.tracer, x.dims(self.first_axis(x)..));
        for ((window, overhang), size) in
            self.windows.iter_mut().zip(&mut self.overhangs).zip(sizes)
        {
            let count = window.output_size(&size);
            if !ceil_mode && tracer.less(0, &count) {
                continue;
            }
            let (next_start, end) = (count * window.stride, size + &window.padding.before);
            let missing = &next_start + window.span() - &end - &window.padding.after;
            if tracer.less(&missing, window.stride) && tracer.less(&next_start, &end) {
                window.padding.after = &window.padding.after + &missing;
                *overhang = missing;
            }
        }
        self
    }

    fn first_axis(&self, x: Value) -> usize {
        x.rank().saturating_sub(self.windows.len())
    }

    /// The sum or the maximum under each window. Padding takes no part.
    pub fn reduce<'a>(&self, x: Value<'a>, reduction: Reduction) -> Value<'a> {
        let windows = [&vec![Window::UNIT; self.first_axis(x)], &self.windows[..]].concat();
        x.apply(Op::WindowReduce { reduction, windows })
    }

    /// The mean under each window. Padding counts as zeros if `counts_padding`, and else not at all.
    pub fn average<'a>(&self, x: Value<'a>, counts_padding: bool) -> Value<'a> {
        let (tracer, terms) = (x.tracer, x.upcast_for_sum());
        // The number of taps that count is a product over the axes.
        let mut count = tracer.number(terms.dtype(), 1.0);
        let axes = (self.first_axis(x)..).zip(self.windows.iter().zip(&self.overhangs));
        for (axis, (window, overhang)) in axes {
            let (mut size, mut window) = (x.dim(axis), window.clone());
            if counts_padding {
                size = size + &window.padding.before + &window.padding.after - overhang;
                window.padding = padding_of((0, overhang));
            }
            count = if window.padding == Padding::NONE {
                count * window.size as f64
            } else {
                let ones = tracer.number(count.dtype(), 1.0).broadcast_to(&[size]);
                let taps = Self::new(vec![window]).reduce(ones, Reduction::Sum);
                count * taps.along(axis, x.rank())
            };
        }
        (self.reduce(terms, Reduction::Sum) / count).cast(x.dtype())
    }

    /// The flat position in `x [batch, channels, spatial..]` at which each of its maxima first occurs.
    /// The spatial axes may be counted in column-major order.
    pub fn argmax<'a>(&self, maxima: Value<'a>, x: Value<'a>, column_major: bool) -> Value<'a> {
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
