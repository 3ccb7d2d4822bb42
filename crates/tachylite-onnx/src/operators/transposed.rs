//! Transposed convolution, by polyphase decomposition.
//!
//! Along an axis, the results that are a stride apart form a *phase*. Each phase is an ordinary
//! convolution by some of the kernel's taps, and the phases are then interleaved. Phases with equal
//! windows share one convolution, as more output channels. No weight is padded with zeros to make them
//! equal, since an infinity or NaN would then reach results that do not depend on it.

use tachylite_ir::{Dim, Padding, Result, Window, ensure};

use super::convolution::{convolve, kernel_of, with_bias};
use super::normalization::in_groups;
use super::window::{auto_pad, settings, shared_out, stated_windows};
use crate::import::Node;
use crate::vocabulary::Value;

/// The most convolutions that one node may become. Without dilation it takes up to three an axis.
const MAX_CONVOLUTIONS: usize = 4096;

/// Consecutive phases of an axis that have the same window.
#[derive(Clone, Copy)]
struct Run {
    first_phase: usize,
    phases: usize,
    /// The first phase's first tap. Each further phase starts one tap later.
    first_tap: usize,
    taps: usize,
    /// How many strides after its input the first tap lands.
    delay: i64,
}

/// How one spatial axis is decomposed.
struct Axis {
    stride: usize,
    /// The distance between the taps of a phase, in the kernel and in the input.
    period: usize,
    dilation: usize,
    /// In order. A phase that is in none has no tap.
    runs: Vec<Run>,
    /// The whole strides before the first result, and the results of each phase.
    skipped: Dim,
    length: Dim,
    /// The start and size of the part of the interleaved phases that is wanted.
    kept: (Dim, Dim),
}

impl Axis {
    fn new(node: Node, window: &Window, (start, size): (Dim, Dim)) -> Result<Self> {
        let &Window {
            size: kernel,
            stride,
            dilation,
            ..
        } = window;
        let common = gcd(stride, dilation);
        let (period, within) = (stride / common, start.modulo(stride));
        let phases = kernel.min(period);
        ensure!(
            dilation == 1 || phases <= MAX_CONVOLUTIONS,
            Unsupported,
            "the kernel has more than {MAX_CONVOLUTIONS} phases"
        );
        // Phases that are all alike stay one convolution, and are cropped afterwards. Any others
        // start where the result does, which spares a copy.
        let is_uniform = dilation == 1 && kernel.is_multiple_of(stride);
        let offset = if is_uniform {
            0
        } else {
            node.tape.pin(&within)
        };
        let alone = |first_tap: usize| {
            let landing = (first_tap * dilation) as i64 - offset;
            Run {
                first_phase: landing.rem_euclid(stride as i64) as usize,
                phases: 1,
                first_tap,
                taps: (kernel - first_tap).div_ceil(period),
                delay: landing.div_euclid(stride as i64),
            }
        };
        let mut runs = Vec::<Run>::new();
        for next in (0..phases).map(alone) {
            match runs.last_mut() {
                Some(run) if dilation == 1 && (run.taps, run.delay) == (next.taps, next.delay) => {
                    run.phases += 1;
                }
                _ => runs.push(next),
            }
        }
        runs.sort_by_key(|run| run.first_phase);
        let lead = if is_uniform { within } else { Dim::ZERO };
        Ok(Self {
            stride,
            period,
            dilation: dilation / common,
            runs,
            skipped: start.div_floor(stride),
            length: (&lead + &size).div_ceil(stride),
            kept: (lead, size),
        })
    }

    /// The window of a run over an input of the given size. Its padding may be negative.
    fn window(&self, run: &Run, input: &Dim) -> Window {
        let reach = (run.taps - 1) * self.dilation;
        let before = Dim::from(reach) + run.delay - &self.skipped;
        let after = &self.length + reach - input - &before;
        Window {
            size: run.taps,
            stride: 1,
            dilation: if run.taps > 1 { self.dilation } else { 1 },
            padding: Padding { before, after },
        }
    }

    /// Replaces an axis of the kernel by a run's taps, last first, and its phases.
    fn select<'a>(&self, run: &Run, weights: Value<'a>, axis: usize) -> Value<'a> {
        let kernel = weights.tape.pin(&weights.dim(axis)) as usize;
        let period = self.period.min(kernel);
        // A run with fewer taps than others ends before their last. One with as many may need the
        // kernel rounded up, by zeros that it does not select.
        weights
            .resized(axis, run.taps * period)
            .split_into(axis, run.taps)
            .slice(axis + 1, run.first_tap, run.phases)
            .reverse(axis)
    }
}

fn gcd(first: usize, second: usize) -> usize {
    match second {
        0 => first,
        _ => gcd(second, first % second),
    }
}

struct Polyphase<'a> {
    x: Value<'a>,
    /// `[groups, in / groups, out / groups, kernel..]`.
    weights: Value<'a>,
    groups: usize,
    axes: Vec<Axis>,
}

impl<'a> Polyphase<'a> {
    /// `[batch, outer, inner, out, lengths..]`, for so many phases of the first axes and of the others.
    fn shape(&self, outer: Dim, inner: Dim) -> Vec<Dim> {
        let (batch, outputs) = (self.x.dim(0), self.weights.dim(2) * self.groups);
        let lengths = self.axes.iter().map(|axis| axis.length.clone());
        let leading = [batch, outer, inner, outputs];
        leading.into_iter().chain(lengths).collect()
    }

    /// The results for one run of each of the first axes, and all phases of the others.
    fn phases(&self, chosen: &[Run]) -> Value<'a> {
        let Some((axis, later)) = self.axes[chosen.len()..].split_first() else {
            return self.convolve(chosen);
        };
        let outer: Dim = chosen.iter().map(|run| Dim::from(run.phases)).product();
        let inner: Dim = later.iter().map(|axis| Dim::from(axis.stride)).product();
        let shape = |phases: usize| self.shape(outer.clone(), &inner * phases);
        let (tape, dtype) = (self.x.tape, self.x.dtype());
        let gap = |phases: usize| (phases > 0).then(|| tape.zeros(dtype, &shape(phases)));
        let (mut parts, mut end) = (Vec::new(), 0);
        for &run in &axis.runs {
            parts.extend(gap(run.first_phase - end));
            let part = self.phases(&[chosen, &[run]].concat());
            parts.push(part.reshape(&shape(run.phases)));
            end = run.first_phase + run.phases;
        }
        parts.extend(gap(axis.stride - end));
        tape.concat(&parts, 2)
    }

    /// The results for one run of each axis, as `[batch, phases, groups, out / groups, lengths..]`.
    fn convolve(&self, runs: &[Run]) -> Value<'a> {
        let (mut x, mut weights, mut windows) = (self.x, self.weights, Vec::new());
        let (tape, rank) = (x.tape, runs.len());
        for (position, (axis, run)) in self.axes.iter().zip(runs).enumerate() {
            weights = axis.select(run, weights, 3 + 2 * position);
            let mut window = axis.window(run, &x.dim(2 + position));
            let Padding { before, after } = &window.padding;
            if tape.less(before, 0) || tape.less(after, 0) {
                x = x.pad_axis(2 + position, before.clone(), after.clone(), 0.0);
                window.padding = Padding::NONE;
            }
            windows.push(window);
        }
        let (taps, phases) = ((3..).step_by(2).take(rank), (4..).step_by(2).take(rank));
        let order = Vec::from_iter([0].into_iter().chain(phases).chain([2, 1]).chain(taps));
        let filters = weights.transpose(&order).merge(0..rank + 2).folded();
        let phases = runs.iter().map(|run| Dim::from(run.phases)).product();
        convolve(x, filters, windows, self.groups)
            .split_axis(1, &[self.groups.into(), phases, self.weights.dim(2)])
            .move_axis(1, 2)
    }

    fn interleaved(&self) -> Value<'a> {
        let rank = self.axes.len();
        let strides = Vec::from_iter(self.axes.iter().map(|axis| Dim::from(axis.stride)));
        // From [batch, phases.., out, lengths..] to [batch, out, (lengths, phases)..].
        let spatial = (0..rank).flat_map(|axis| [rank + 2 + axis, 1 + axis]);
        let mut y = (self.phases(&[]).reshape_axes(1..3, &strides))
            .transpose(&Vec::from_iter([0, rank + 1].into_iter().chain(spatial)));
        for axis in 2..rank + 2 {
            y = y.merge(axis..axis + 2);
        }
        for (position, axis) in (2..).zip(&self.axes) {
            y = y.slice(position, &axis.kept.0, &axis.kept.1);
        }
        y
    }
}

pub fn conv_transpose(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let groups = node.positive("group", Some(1))?;
    let stated = stated_windows(node, &kernel_of(x, weights)?)?;
    node.tape.agree(&x.dim(1), &weights.dim(0), || {
        format!("channels differ: the input {x}, and the weights {weights}")
    });
    let axes = stated.iter().zip(extents(node, x, &stated)?);
    let axes = axes.map(|(window, extent)| Axis::new(node, window, extent));
    let axes = axes.collect::<Result<Vec<_>>>()?;
    let runs = axes.iter().map(|axis| axis.runs.len());
    ensure!(
        runs.fold(1, usize::saturating_mul) <= MAX_CONVOLUTIONS,
        Unsupported,
        "the kernel has more than {MAX_CONVOLUTIONS} phases"
    );
    let polyphase = Polyphase {
        x,
        weights: in_groups(weights, 0, groups),
        groups,
        axes,
    };
    node.tape.check()?;
    Ok(with_bias(polyphase.interleaved(), node.optional(2)))
}

/// For each spatial axis, where the result starts among all that the kernel reaches, and its size.
fn extents(node: Node, x: Value, windows: &[Window]) -> Result<Vec<(Dim, Dim)>> {
    let extra = settings(node, "output_padding", windows.len(), 0)?;
    let stated = node.ints("output_shape").unwrap_or_default();
    let stated = stated
        .len()
        .checked_sub(windows.len())
        .map(|leading| &stated[leading..]);
    let auto_pad = auto_pad(node)?;
    let extent = |(axis, window): (usize, &Window)| {
        let reach = (x.dim(axis + 2) - 1) * window.stride + window.span() + extra[axis];
        let size = match (stated, auto_pad) {
            (Some(sizes), _) => sizes[axis].into(),
            (_, "NOTSET") => {
                let Padding { before, after } = &window.padding;
                return (before.clone(), reach - before - after);
            }
            (_, "VALID") => reach.clone(),
            _ => x.dim(axis + 2) * window.stride,
        };
        match node.tape.less(&reach, &size) {
            true => (Dim::ZERO, size),
            false => (
                shared_out(&(reach - &size), auto_pad == "SAME_UPPER").before,
                size,
            ),
        }
    };
    Ok(windows.iter().enumerate().map(extent).collect())
}
