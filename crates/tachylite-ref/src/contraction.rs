//! Matmul as blocked dot products, and convolution by im2col. Their results are never empty here.

use tachylite_ir::{Conv, DType, Result, Sizes, element_count};

use crate::cancellation;
use crate::compute_type::{ComputeType, narrowed, widened, zeros};
use crate::movement::from_start;
use crate::reduction::SlidingWindow;
use crate::view::View;

/// The number of rows that are multiplied by each column while it is in the cache.
const BLOCK_ROWS: usize = 32;

pub(crate) fn dot<N: ComputeType>(left: &[N], right: &[N]) -> N {
    /// Separate partial sums, so that an addition need not wait for the one before it.
    const PARTS: usize = 8;
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks(), right.as_chunks());
    let mut sums = [N::default(); PARTS];
    for (left, right) in left.iter().zip(right) {
        let (left, right): (&[N; PARTS], &[N; PARTS]) = (left, right);
        sums = std::array::from_fn(|part| sums[part].plus(left[part].times(right[part])));
    }
    let rest = left_rest.iter().zip(right_rest);
    let rest = rest.map(|(&left, &right)| left.times(right));
    sums.into_iter().chain(rest).fold(N::default(), N::plus)
}

/// Sets `sums[i * stride + j]` to the dot product of row `i` and column `j`. Both are consecutive
/// runs of `depth` numbers, and there must be at least one in a run.
fn gemm<N: ComputeType>(
    rows: &[N],
    columns: &[N],
    depth: usize,
    sums: &mut [N],
    stride: usize,
) -> Result<()> {
    let blocks = rows.chunks(BLOCK_ROWS * depth);
    for (rows, sums) in blocks.zip(sums.chunks_mut(BLOCK_ROWS * stride)) {
        for (j, column) in columns.chunks(depth).enumerate() {
            cancellation::check_at(j)?;
            for (i, row) in rows.chunks(depth).enumerate() {
                sums[i * stride + j] = dot(row, column);
            }
        }
    }
    Ok(())
}

pub(crate) fn matmul<N: ComputeType>(
    left: &View,
    right: &View,
    dtype: DType,
    shape: &[usize],
) -> Result<View> {
    let mut sums = zeros::<N>(element_count(shape))?;
    let (depth, width) = (right.size_from_end(2), right.size_from_end(1));
    if depth > 0 {
        let last = right.shape.len() - 1;
        let (rows, columns) = (widened(left)?, widened(&right.move_axis(last, last - 1))?);
        let height = sums.len() / width / element_count(&right.shape[..last - 1]);
        let batches = rows
            .chunks(height * depth)
            .zip(columns.chunks(width * depth));
        for ((rows, columns), sums) in batches.zip(sums.chunks_mut(height * width)) {
            gemm(rows, columns, depth, sums, width)?;
        }
    }
    narrowed(dtype, shape, &sums)
}

pub(crate) fn gather_matmul(inputs: &[&View], shape: &[usize]) -> Result<View> {
    let [count, depth, width] = [0, 1, 2].map(|axis| inputs[1].shape[axis]);
    let mut sums = zeros::<f64>(element_count(shape))?;
    if depth > 0 {
        let (rows, columns) = (widened(inputs[0])?, widened(&inputs[1].move_axis(2, 1))?);
        let rows = rows.chunks(depth).zip(widened(inputs[2])?);
        for ((row, index), sums) in rows.zip(sums.chunks_mut(width)) {
            let matrix = from_start(index, count).clamp(0, count as i128 - 1) as usize;
            let columns = &columns[matrix * width * depth..][..width * depth];
            gemm(row, columns, depth, sums, width)?;
        }
    }
    narrowed(inputs[0].dtype, shape, &sums)
}

/// Works channels last: the patch under each window is a row, and each filter is a column.
pub(crate) fn conv<N: ComputeType>(
    [input, weights]: [&View; 2],
    conv: &Conv,
    dtype: DType,
    shape: &[usize],
    sizes: &Sizes,
) -> Result<View> {
    let last = shape.len() - 1;
    let channel_axis = conv.layout.channel_axis(shape.len());
    let [input, weights] = [input, weights].map(|view| view.move_axis(channel_axis, last));
    let (channels, group_channels) = (input.shape[last], weights.shape[last]);
    let (filters, depth) = (weights.shape[0], element_count(&weights.shape[1..]));
    let spatial = &shape[conv.layout.spatial_axes(shape.len())];
    let mut sums = zeros::<N>(element_count(shape))?;
    if depth > 0 {
        let windows = ConvWindows::new(conv, &input.shape[1..last], spatial, sizes)?;
        let (pixels, weights) = (widened::<N>(&input)?, widened::<N>(&weights)?);
        let (taps, group_filters) = (depth / group_channels, filters / conv.groups);
        let mut patches = zeros::<N>(BLOCK_ROWS * depth)?;
        for (block, sums) in sums.chunks_mut(BLOCK_ROWS * filters).enumerate() {
            let (first, rows) = (block * BLOCK_ROWS, sums.len() / filters);
            let read = |index: usize| windows.pixel(first + index / taps, index % taps);
            let reads: Vec<_> = (0..rows * taps).map(read).collect();
            for (group, columns) in weights.chunks(group_filters * depth).enumerate() {
                for (patch, pixel) in patches.chunks_mut(group_channels).zip(&reads) {
                    match pixel.map(|pixel| pixel * channels + group * group_channels) {
                        Some(start) => patch.copy_from_slice(&pixels[start..][..group_channels]),
                        None => patch.fill(N::default()),
                    }
                }
                let sums = &mut sums[group * group_filters..];
                gemm(&patches[..rows * depth], columns, depth, sums, filters)?;
            }
        }
    }
    let result = narrowed(dtype, &[&shape[..1], spatial, &[filters]].concat(), &sums)?;
    Ok(result.move_axis(last, channel_axis))
}

/// A convolution's windows over all of its spatial axes.
struct ConvWindows<'a> {
    conv: &'a Conv,
    sliding: Vec<SlidingWindow<'a>>,
    input: &'a [usize],
    output: &'a [usize],
}

impl<'a> ConvWindows<'a> {
    fn new(conv: &'a Conv, input: &'a [usize], output: &'a [usize], sizes: &Sizes) -> Result<Self> {
        let axes = conv.windows.iter().zip(input);
        let sliding = axes.map(|(window, &size)| SlidingWindow::new(window, size, sizes));
        Ok(Self {
            conv,
            sliding: sliding.collect::<Result<_>>()?,
            input,
            output,
        })
    }

    /// The input pixel under a tap of an output pixel, unless it is in the padding. Pixels are
    /// numbered through the whole batch.
    fn pixel(&self, mut output: usize, mut tap: usize) -> Option<usize> {
        let (mut pixel, mut stride) = (0, 1);
        for (axis, sliding) in self.sliding.iter().enumerate().rev() {
            let (outputs, taps) = (self.output[axis], self.conv.windows[axis].size);
            pixel += stride * sliding.position(output % outputs, tap % taps)?;
            (output, tap, stride) = (output / outputs, tap / taps, stride * self.input[axis]);
        }
        Some(output * stride + pixel)
    }
}
