//! Sliding windows over a channels-last tensor, and the filling of indirection buffers from them.

use std::ops::Range;

use super::axis::Axis;
use super::matrix::MatrixPtr;
use super::view::Place;
use crate::base::partition::hull;

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug)]
pub struct WindowAxis {
    pub inputs: usize,
    /// The distance between neighbouring inputs, in elements.
    pub input_stride: isize,
    pub outputs: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the first input.
    pub padding: usize,
}

impl WindowAxis {
    /// An axis along which each output reads the input of the same index.
    pub fn identity(size: usize, input_stride: isize) -> Self {
        Self {
            inputs: size,
            input_stride,
            outputs: size,
            taps: 1,
            stride: 1,
            dilation: 1,
            padding: 0,
        }
    }

    /// The most inputs that some consecutive outputs read, from the first to the last.
    pub fn span(&self, outputs: usize) -> usize {
        ((outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1).min(self.inputs)
    }

    /// The inputs from the first to the last that some outputs read.
    pub fn reads(&self, outputs: Range<usize>) -> Range<usize> {
        let clamp = |index: isize| index.clamp(0, self.inputs as isize) as usize;
        clamp(self.index(outputs.start, 0))..clamp(self.index(outputs.end - 1, self.taps - 1) + 1)
    }

    /// The index that an output reads through a tap. Padding lies outside `0..inputs`.
    fn index(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    fn offset(&self, output: usize, tap: usize) -> Option<isize> {
        let index = self.index(output, tap);
        (0..self.inputs as isize)
            .contains(&index)
            .then(|| index * self.input_stride)
    }

    /// The outputs that read an input, not padding, through a tap.
    fn inside(&self, tap: usize) -> Range<usize> {
        let reaching = |index: usize| {
            (index + self.padding)
                .saturating_sub(tap * self.dilation)
                .div_ceil(self.stride)
        };
        reaching(0)..reaching(self.inputs)
    }
}

/// A window over every axis but the channels. Its outputs are *rows*, numbered in row-major order,
/// and so are its taps.
#[derive(Clone, Debug)]
pub struct Window {
    pub outer: Vec<WindowAxis>,
    /// The last axis, along which indirection buffers are filled in runs.
    pub inner: WindowAxis,
    /// Per tap of the last axis, the outputs that read no padding.
    inside: Vec<Range<usize>>,
}

/// An input, read through a window. Each address that the window gives starts adjacent channels.
#[derive(Clone)]
pub struct Windowed {
    pub place: Place,
    pub offset: isize,
    pub window: Window,
}

/// Where a window reads.
#[derive(Clone, Copy)]
pub struct TapSource {
    pub input: *const f32,
    /// What a tap reads in the padding: as many elements as it would have read of the input.
    pub padding: *const f32,
}

impl Window {
    /// A window over the given axes, outermost first.
    pub fn new(mut axes: Vec<WindowAxis>) -> Self {
        let inner = axes.pop().unwrap_or(WindowAxis::identity(1, 0));
        let inside = (0..inner.taps).map(|tap| inner.inside(tap)).collect();
        Self {
            outer: axes,
            inner,
            inside,
        }
    }

    /// The window of one tap that visits the rows of a matrix.
    pub fn over_rows(rows: &Axis) -> Self {
        Self::new(
            rows.modes()
                .map(|mode| WindowAxis::identity(mode.size, mode.stride))
                .collect(),
        )
    }

    /// The window whose rows are tiles of this one's outputs, `side` long on each of the last
    /// `tiled_axes` axes, and whose taps are all the inputs of a tile. Those axes must have no
    /// dilation.
    pub fn tiled(self, tiled_axes: usize, side: usize) -> Self {
        let mut axes = self.outer;
        axes.push(self.inner);
        for axis in axes.iter_mut().rev().take(tiled_axes) {
            axis.outputs = axis.outputs.div_ceil(side);
            axis.taps += (side - 1) * axis.stride;
            axis.stride *= side;
        }
        Self::new(axes)
    }

    pub fn rows(&self) -> usize {
        self.outer
            .iter()
            .map(|axis| axis.outputs)
            .product::<usize>()
            * self.inner.outputs
    }

    pub fn taps(&self) -> usize {
        self.outer_taps() * self.inner.taps
    }

    /// The number of taps over all axes but the last.
    pub fn outer_taps(&self) -> usize {
        self.outer.iter().map(|axis| axis.taps).product()
    }

    /// Whether some tap of some row reads padding.
    pub fn is_padded(&self) -> bool {
        let reaches_out = |axis: &WindowAxis| {
            axis.padding > 0 || axis.index(axis.outputs - 1, axis.taps - 1) >= axis.inputs as isize
        };
        self.outer.iter().chain([&self.inner]).any(reaches_out)
    }

    /// The offset that a row reads through a tap, unless it reads padding.
    pub fn offset(&self, row: usize, tap: usize) -> Option<isize> {
        let WindowAxis { outputs, taps, .. } = self.inner;
        Some(self.line(row / outputs, tap / taps)? + self.inner.offset(row % outputs, tap % taps)?)
    }

    /// The inputs, numbered in row-major order, from the first to the last that some rows read.
    pub fn reads(&self, rows: Range<usize>) -> Range<usize> {
        let of_run = |(_, mut line, outputs): (usize, usize, Range<usize>)| {
            let (mut read, mut stride) = (self.inner.reads(outputs), self.inner.inputs);
            for axis in self.outer.iter().rev() {
                let output = line % axis.outputs;
                let lines = axis.reads(output..output + 1);
                if read.is_empty() || lines.is_empty() {
                    return 0..0;
                }
                read = read.start + lines.start * stride..read.end + (lines.end - 1) * stride;
                (line, stride) = (line / axis.outputs, stride * axis.inputs);
            }
            read
        };
        self.runs(rows).map(of_run).fold(0..0, hull)
    }

    /// The offset along the outer axes.
    fn line(&self, mut line: usize, mut tap: usize) -> Option<isize> {
        let mut offset = 0;
        for axis in self.outer.iter().rev() {
            offset += axis.offset(line % axis.outputs, tap % axis.taps)?;
            line /= axis.outputs;
            tap /= axis.taps;
        }
        Some(offset)
    }

    /// Cuts `rows` where the last axis wraps: the rows before each run, its line and its outputs.
    pub fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        let width = self.inner.outputs;
        (rows.start / width..rows.end.div_ceil(width)).map(move |line| {
            let (start, end) = (
                rows.start.max(line * width),
                rows.end.min((line + 1) * width),
            );
            (
                start - rows.start,
                line,
                start - line * width..end - line * width,
            )
        })
    }

    /// Writes to line `t` of `table` the address that each of `rows` reads through tap `t`.
    ///
    /// # Safety
    /// `table` must have room for [`Self::taps`] lines of `rows.len()` addresses.
    pub unsafe fn fill(&self, source: TapSource, rows: Range<usize>, table: MatrixPtr<*const f32>) {
        let inner = self.inner;
        let outer_taps = self.outer_taps();
        for (skipped, line, outputs) in self.runs(rows) {
            for outer_tap in 0..outer_taps {
                let line = self.line(line, outer_tap);
                for (tap, inside) in self.inside.iter().enumerate() {
                    let first = table.at(outer_tap * inner.taps + tap, skipped);
                    // SAFETY: the run is within the caller's rows.
                    let entries = unsafe { std::slice::from_raw_parts_mut(first, outputs.len()) };
                    let Some(line) = line else {
                        entries.fill(source.padding);
                        continue;
                    };
                    let offset = line + inner.index(outputs.start, tap) * inner.input_stride;
                    let mut address = source.input.wrapping_offset(offset);
                    for entry in entries.iter_mut() {
                        *entry = address;
                        address =
                            address.wrapping_offset(inner.stride as isize * inner.input_stride);
                    }
                    let entry =
                        |output: usize| output.clamp(outputs.start, outputs.end) - outputs.start;
                    entries[..entry(inside.start)].fill(source.padding);
                    entries[entry(inside.end)..].fill(source.padding);
                }
            }
        }
    }

    /// Like [`Self::fill`], but with one line per *outer* tap, whose address has all the taps of
    /// the last axis after it. Those that straddle an edge are copied to `patches` among padding.
    ///
    /// # Safety
    /// The last axis must have no dilation, and its inputs must be adjacent. Those that the rows
    /// read must be in memory, though the start of their line need not be. `table` must have room
    /// for [`Self::outer_taps`] lines of `rows.len()` addresses, and `patches` for what they all
    /// point to.
    pub unsafe fn fill_merged(
        &self,
        source: TapSource,
        rows: Range<usize>,
        table: MatrixPtr<*const f32>,
        mut patches: *mut f32,
    ) {
        let inner = self.inner;
        let channels = inner.input_stride;
        let (span, width) = (
            inner.taps as isize * channels,
            inner.inputs as isize * channels,
        );
        for (skipped, line, outputs) in self.runs(rows) {
            for tap in 0..self.outer_taps() {
                let line = self
                    .line(line, tap)
                    .map(|line| source.input.wrapping_offset(line));
                for (row, output) in (skipped..).zip(outputs.clone()) {
                    let start = inner.index(output, 0) * channels;
                    // SAFETY: only the part of a span within its line is read, and the caller has
                    // made room for each entry and its patch.
                    unsafe {
                        *table.at(tap, row) = match line {
                            Some(line) if start >= 0 && start + span <= width => {
                                line.wrapping_offset(start)
                            }
                            Some(line) if start + span > 0 && start < width => {
                                let (first, end) = (start.max(0), (start + span).min(width));
                                let patch = patches;
                                patches = patches.offset(span);
                                patch.copy_from_nonoverlapping(source.padding, span as usize);
                                let inside = patch.offset(first - start).cast::<u8>();
                                let bytes = (end - first) as usize * size_of::<f32>();
                                let inputs = line.wrapping_offset(first);
                                inside.copy_from_nonoverlapping(inputs.cast(), bytes);
                                patch
                            }
                            _ => source.padding,
                        };
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_read_nothing_outside_what_they_declare() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let (mut axes, mut stride) = (Vec::new(), 1);
            for _ in 0..random.usize(1..4) {
                let axis = WindowAxis {
                    inputs: random.usize(0..7),
                    input_stride: stride,
                    outputs: random.usize(1..6),
                    taps: random.usize(1..4),
                    stride: random.usize(1..4),
                    dilation: random.usize(1..4),
                    padding: random.usize(0..5),
                };
                stride *= axis.inputs as isize;
                axes.insert(0, axis);
            }
            let window = Window::new(axes);
            let first = random.usize(..window.rows());
            let rows = first..random.usize(first..window.rows()) + 1;
            let declared = window.reads(rows.clone());
            assert!(declared.end <= stride as usize, "{window:?} {rows:?}");
            for row in rows {
                for offset in (0..window.taps()).filter_map(|tap| window.offset(row, tap)) {
                    assert!(declared.contains(&(offset as usize)), "{window:?} {row}");
                }
            }
        }
    }
}
