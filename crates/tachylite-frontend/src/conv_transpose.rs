//! Transposed convolution, by polyphase decomposition.
//!
//! Along an axis, the results that are a stride apart form a *phase*. Each phase is an ordinary
//! convolution by some of the kernel's taps, and the phases are then interleaved. Phases with equal
//! windows share one convolution, as more output channels. No weight is padded with zeros to make them
//! equal, since an infinity or NaN would then reach results that do not depend on it.
//!
//! A *thin* layer has too few output channels to fill a vector without all its phases. So its taps are
//! divided instead, into those that every phase has and a last one that only some have. The last one's
//! products are dropped for the other phases, and the parts are added.

use tachylite_ir::{DType, Dim, Padding, Result, Window, ensure};

use crate::window::per_axis;
use crate::{MAX_WINDOW_SETTING, Value};

/// The most convolutions that one node may become. Without dilation it takes up to three an axis.
const MAX_CONVOLUTIONS: usize = 4096;

/// The most output channels of a thin layer, and the most for all its phases together.
const THIN: [usize; 2] = [8, 64];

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

impl Run {
    /// The runs of phases that are alike, if the first phase is `offset` into a stride.
    fn by_phases(window: &Window, period: usize, offset: i64) -> Result<Vec<Self>> {
        let (mut runs, stride) = (Vec::<Self>::new(), window.stride as i64);
        for first_tap in 0..window.size.min(period) {
            let landing = (first_tap * window.dilation) as i64 - offset;
            let (taps, delay) = (
                (window.size - first_tap).div_ceil(period),
                landing.div_euclid(stride),
            );
            match runs.last_mut() {
                Some(run) if window.dilation == 1 && (run.taps, run.delay) == (taps, delay) => {
                    run.phases += 1;
                }
                _ => runs.push(Self {
                    first_phase: landing.rem_euclid(stride) as usize,
                    phases: 1,
                    first_tap,
                    taps,
                    delay,
                }),
            }
            check_count(runs.len())?;
        }
        runs.sort_by_key(|run| run.first_phase);
        Ok(runs)
    }

    /// The taps that all phases have, and the one that only some have. There must be no dilation.
    fn by_taps(window: &Window) -> Vec<Self> {
        let whole = window.size / window.stride;
        let run = |(earlier, taps): (usize, usize)| Self {
            first_phase: 0,
            phases: window.stride,
            first_tap: earlier * window.stride,
            taps,
            delay: earlier as i64,
        };
        let runs = [(0, whole), (whole, 1)].map(run).into_iter();
        Vec::from_iter(runs.filter(|run| run.taps > 0 && run.first_tap < window.size))
    }
}

fn check_count(convolutions: usize) -> Result<()> {
    ensure!(
        convolutions <= MAX_CONVOLUTIONS,
        Unsupported,
        "the kernel has more than {MAX_CONVOLUTIONS} phases that differ"
    );
    Ok(())
}

/// How one spatial axis is decomposed.
struct Axis {
    kernel: usize,
    stride: usize,
    /// The distance between the taps of a phase, in the kernel and in the input.
    period: usize,
    dilation: usize,
    /// In order. A phase that is in none has no tap. In a thin layer they overlap.
    runs: Vec<Run>,
    /// The whole strides before the first result, and the results of each phase.
    skipped: Dim,
    length: Dim,
    /// The start and size of the part of the interleaved phases that is wanted.
    kept: (Dim, Dim),
}

impl Axis {
    /// The decomposition for a result of the given size.
    fn new(x: Value, window: &Window, size: Dim, is_thin: bool) -> Result<Self> {
        let start = &window.padding.before;
        let &Window {
            size: kernel,
            stride,
            dilation,
            ..
        } = window;
        let common = gcd(stride, dilation);
        let (period, within) = (stride / common, start.modulo(stride));
        // Phases that share their convolutions are cropped afterwards. Any others start where the
        // result does, which spares a copy.
        let is_shared = is_thin || (dilation == 1 && kernel.is_multiple_of(stride));
        let runs = match is_shared {
            true => Run::by_taps(window),
            false => Run::by_phases(window, period, x.tracer.pin(&within))?,
        };
        let lead = if is_shared { within } else { Dim::ZERO };
        Ok(Self {
            kernel,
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
        let remaining = self.kernel - run.first_tap;
        let period = self.period.min(remaining).max(run.phases);
        // The zeros that round the kernel up are not selected, or their products are dropped.
        weights
            .slice(axis, run.first_tap, remaining)
            .resized(axis, run.taps * period)
            .split_into(axis, run.taps)
            .slice(axis + 1, 0, run.phases)
            .reverse(axis)
    }
}

/// Cuts from an axis what is negative of its padding, and returns the rest.
fn crop(x: &mut Value, axis: usize, Padding { before, after }: Padding) -> Padding {
    let (tracer, size) = (x.tracer, x.dim(axis));
    let [first, last] = [&before, &after].map(|amount| match tracer.less(amount, 0) {
        true => -amount,
        false => Dim::ZERO,
    });
    let left = size - &first - &last;
    if tracer.less_or(&left, 0, first != 0 || last != 0) {
        *x = x.pad_axis(axis, before, after, 0.0);
        return Padding::NONE;
    }
    *x = x.slice(axis, &first, left);
    Padding {
        before: before + first,
        after: after + last,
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
            let phases = chosen.iter().map(|run| Dim::from(run.phases)).product();
            let channels = [self.groups.into(), phases, self.weights.dim(2)];
            return self
                .convolve(chosen)
                .split_axis(1, &channels)
                .move_axis(1, 2);
        };
        let outer: Dim = chosen.iter().map(|run| Dim::from(run.phases)).product();
        let inner: Dim = later.iter().map(|axis| Dim::from(axis.stride)).product();
        let shape = |phases: usize| self.shape(outer.clone(), &inner * phases);
        let (tracer, dtype) = (self.x.tracer, self.x.dtype());
        let gap = |phases: usize| (phases > 0).then(|| tracer.zeros(dtype, &shape(phases)));
        let (mut parts, mut end) = (Vec::new(), 0);
        for &run in &axis.runs {
            parts.extend(gap(run.first_phase - end));
            let part = self.phases(&[chosen, &[run]].concat());
            parts.push(part.reshape(&shape(run.phases)));
            end = run.first_phase + run.phases;
        }
        parts.extend(gap(axis.stride - end));
        tracer.concat(&parts, 2)
    }

    /// The same for a thin layer, whose runs each have every phase.
    fn sums(&self, chosen: &[Run]) -> Value<'a> {
        let tracer = self.x.tracer;
        if let Some(axis) = self.axes.get(chosen.len()) {
            let part = |&run: &Run| self.sums(&[chosen, &[run]].concat());
            let (first, others) = (part(&axis.runs[0]), axis.runs[1..].iter().map(part));
            return others.fold(first, |sum, part| sum + part);
        }
        let mut has_taps = tracer.number(DType::Bool, 1.0);
        for (axis, run) in self.axes.iter().zip(chosen) {
            let taps = tracer.iota(DType::I64, axis.stride) + run.first_tap as i64;
            has_taps = (has_taps.flatten().unsqueeze(1) & taps.less(axis.kernel as i64)).flatten();
        }
        let (y, has_taps) = (
            self.convolve(chosen),
            has_taps.repeat_interleave(0, self.weights.dim(2)),
        );
        let is_whole = |(axis, run): (&Axis, &Run)| run.first_tap + axis.stride <= axis.kernel;
        match self.axes.iter().zip(chosen).all(is_whole) {
            true => y,
            false => y.only_if(has_taps.folded().along(1, y.rank()), 0),
        }
    }

    /// The results for one run of each axis, as `[batch, (groups, phases, out / groups), lengths..]`.
    fn convolve(&self, runs: &[Run]) -> Value<'a> {
        let (mut x, mut weights, mut windows) = (self.x, self.weights, Vec::new());
        let rank = runs.len();
        for (position, (axis, run)) in self.axes.iter().zip(runs).enumerate() {
            weights = axis.select(run, weights, 3 + 2 * position);
            let mut window = axis.window(run, &x.dim(2 + position));
            window.padding = crop(&mut x, 2 + position, window.padding);
            windows.push(window);
        }
        let (taps, phases) = ((3..).step_by(2).take(rank), (4..).step_by(2).take(rank));
        let order = Vec::from_iter([0].into_iter().chain(phases).chain([2, 1]).chain(taps));
        let filters = weights.transpose(&order).merge(0..rank + 2).folded();
        x.conv(filters, windows, self.groups)
    }

    fn interleaved(&self, is_thin: bool) -> Value<'a> {
        let rank = self.axes.len();
        let strides = Vec::from_iter(self.axes.iter().map(|axis| Dim::from(axis.stride)));
        let phases = match is_thin {
            true => (self.sums(&[])).reshape(&self.shape(Dim::ONE, strides.iter().product())),
            false => self.phases(&[]),
        };
        // From [batch, phases.., out, lengths..] to [batch, out, (lengths, phases)..].
        let spatial = (0..rank).flat_map(|axis| [rank + 2 + axis, 1 + axis]);
        let mut y = phases
            .reshape_axes(1..3, &strides)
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

/// The size that a transposed convolution makes of an axis: what a window slides over to give `input`.
pub fn transposed_size(window: &Window, input: &Dim) -> Dim {
    (input - 1) * window.stride + window.span() - &window.padding.before - &window.padding.after
}

impl Value<'_> {
    /// The transposed convolution of `[batch, channels, spatial..]` with `[channels, out / groups,
    /// spatial..]`. The windows' padding is cut from the result, and `output_padding` added at its end.
    pub fn conv_transpose(
        self,
        weights: Self,
        windows: &[Window],
        output_padding: Option<&[usize]>,
        groups: usize,
    ) -> Result<Self> {
        let extra = per_axis("output paddings", output_padding, 0, windows.len())?;
        let mut settings = windows
            .iter()
            .flat_map(|window| [window.size, window.stride, window.dilation]);
        require!(
            groups > 0 && settings.all(|setting| (1..=MAX_WINDOW_SETTING).contains(&setting)),
            "the groups must be positive, and sizes, strides and dilations from 1 to {MAX_WINDOW_SETTING}"
        );
        self.require_limited_rank()?;
        (self.tracer).require_equal(&self.dim(1), &weights.dim(0), || {
            format!("channels differ: the input {self}, and the weights {weights}")
        });
        let outputs = (weights.dim(1).as_constant()).map_or(usize::MAX, |count| count as usize);
        let strides = windows.iter().map(|window| window.stride);
        let is_thin = groups == 1
            && windows.iter().all(|window| window.dilation == 1)
            && (1..=THIN[0]).contains(&outputs)
            && strides.fold(outputs, usize::saturating_mul) <= THIN[1];
        let axes = windows.iter().enumerate().map(|(axis, window)| {
            let size = transposed_size(window, &self.dim(axis + 2)) + extra[axis];
            Axis::new(self, window, size, is_thin)
        });
        let axes = axes.collect::<Result<Vec<_>>>()?;
        let runs = axes.iter().map(|axis| axis.runs.len());
        check_count(runs.fold(1, usize::saturating_mul))?;
        let polyphase = Polyphase {
            x: self,
            weights: weights.in_groups(0, groups),
            groups,
            axes,
        };
        self.tracer.check()?;
        Ok(polyphase.interleaved(is_thin))
    }
}
