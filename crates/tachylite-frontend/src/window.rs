//! Sliding windows, and the convolution that they define.

use tachylite_ir::{Conv, ConvLayout, DType, Dim, Op, Padding, Result, Window};

use crate::{Tracer, Value};

/// The most that a window's size, stride, dilation or padding should be, which keeps their products
/// far from overflow.
pub const MAX_WINDOW_SETTING: usize = 1 << 24;

/// How windows move. A list has one entry for each spatial axis, or is left out for the default.
#[derive(Clone, Debug, Default)]
pub struct WindowOptions {
    /// The distance between windows; 1 by default.
    pub strides: Option<Vec<usize>>,
    /// The distance between the taps of a window; 1 by default.
    pub dilations: Option<Vec<usize>>,
    /// The positions added before and after the input; none by default.
    pub padding: Option<Vec<(usize, usize)>>,
}

impl WindowOptions {
    /// The window along each axis of a kernel.
    pub fn windows(&self, kernel: &[usize]) -> Result<Vec<Window>> {
        let strides = per_axis("strides", self.strides.as_deref(), 1, kernel.len())?;
        let dilations = per_axis("dilations", self.dilations.as_deref(), 1, kernel.len())?;
        let padding = per_axis("paddings", self.padding.as_deref(), (0, 0), kernel.len())?;
        let window = |axis: usize| Window {
            size: kernel[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            padding: padding_of(padding[axis]),
        };
        Ok((0..kernel.len()).map(window).collect())
    }
}

pub(crate) fn per_axis<T: Copy>(
    what: &str,
    given: Option<&[T]>,
    default: T,
    count: usize,
) -> Result<Vec<T>> {
    let values = given.map_or_else(|| vec![default; count], <[T]>::to_vec);
    require!(
        values.len() == count,
        "{what} are given for {} axes, but the windows have {count}",
        values.len()
    );
    Ok(values)
}

/// So many positions before and after an axis.
pub fn padding_of((before, after): (impl Into<Dim>, impl Into<Dim>)) -> Padding {
    Padding {
        before: before.into(),
        after: after.into(),
    }
}

/// Divides padding between the two ends. An odd one goes at the end if `upper`.
pub fn split_padding(total: &Dim, upper: bool) -> Padding {
    let before = if upper {
        total.div_floor(2)
    } else {
        total.div_ceil(2)
    };
    padding_of((&before, total - &before))
}

impl<'a> Tracer<'a> {
    /// "Same" padding: the least that gives a window for every stride of the input. An odd position
    /// goes at the end if `upper`.
    pub fn same_padding(&'a self, window: &Window, size: &Dim, upper: bool) -> Padding {
        let covered = (size.div_ceil(window.stride) - 1) * window.stride + window.span();
        match self.less(&covered, size) {
            true => Padding::NONE,
            false => split_padding(&(covered - size), upper),
        }
    }

    /// The position that each tap reads, as `[windows, taps]`. It may lie in the padding.
    pub fn taps(&'a self, window: &Window, size: &Dim) -> Value<'a> {
        let starts = self.iota(DType::I64, window.output_size(size)) * window.stride as i64;
        starts.unsqueeze(1) + self.iota(DType::I64, window.size) * window.dilation as i64
            - &window.padding.before
    }
}

impl Value<'_> {
    /// The number of axes after the batch and the channels.
    pub fn spatial_rank(self) -> Result<usize> {
        require!(self.rank() > 2, "{self} has no spatial axes");
        Ok(self.rank() - 2)
    }

    /// The spatial sizes of weights for this input, which are compiled in.
    pub fn kernel_shape(self, weights: Self) -> Result<Vec<usize>> {
        require!(
            self.spatial_rank()? + 2 == weights.rank(),
            "the ranks of the input {self} and the weights {weights} differ"
        );
        let (tracer, sizes) = (self.tracer, weights.dims(2..));
        require!(
            tracer.has_hints() || sizes.iter().all(|size| size.as_constant().is_some()),
            "the windows of {weights} have no fixed size"
        );
        Ok(sizes.iter().map(|size| tracer.pin(size) as usize).collect())
    }

    /// Convolves `[batch, channels, spatial..]` with `[out, channels / groups, spatial..]`.
    pub fn conv(self, weights: Self, windows: Vec<Window>, groups: usize) -> Self {
        let tracer = self.tracer;
        tracer.require_equal(&self.dim(1), &(weights.dim(1) * groups), || {
            format!(
                "channels differ: the input {self}, and {groups} groups of the weights {weights}"
            )
        });
        tracer.require_multiple(&weights.dim(0), groups, || {
            format!("{groups} groups do not divide the output channels of the weights {weights}")
        });
        let conv = Conv {
            windows,
            groups,
            layout: ConvLayout::ChannelsFirst,
            accumulator: weights.accumulator(),
        };
        tracer.add(Op::Conv(conv), &[self, weights])
    }

    /// Adds a bias for each channel of `[batch, channels, ..]`, if there is one.
    pub fn with_bias(self, bias: Option<Self>) -> Self {
        bias.map_or(self, |bias| self + bias.per_channel(self))
    }
}
