//! The operators that combine elements along axes. Their results are never empty here.

use tachylite_ir::{Reduction, Result, Sizes, Window, element_count};

use crate::cancellation;
use crate::compute_type::{BLOCK, ComputeType, Reader, dispatch_dtype, narrowed, widened, zeros};
use crate::movement::update_rows;
use crate::view::View;

fn combine<N: ComputeType>(reduction: Reduction, total: N, value: N) -> N {
    match reduction {
        Reduction::Sum | Reduction::Mean => total.plus(value),
        Reduction::Product => total.times(value),
        Reduction::Min => total.smaller(value),
        Reduction::Max => total.larger(value),
    }
}

pub(crate) fn reduce(
    input: &View,
    reduction: Reduction,
    axes: &[usize],
    shape: &[usize],
) -> Result<View> {
    fn whole_rows<N: ComputeType>(
        rows: &View,
        reduction: Reduction,
        shape: &[usize],
    ) -> Result<View> {
        narrowed(
            rows.dtype,
            shape,
            &reduce_rows::<N>(rows, reduction, shape)?,
        )
    }
    let kept = (0..input.shape.len()).filter(|axis| !axes.contains(axis));
    let rows = input.transpose(&kept.chain(axes.iter().copied()).collect::<Vec<_>>());
    if reduction != Reduction::Mean {
        return dispatch_dtype!(input.dtype, whole_rows(&rows, reduction, shape));
    }
    let mut sums = reduce_rows::<f64>(&rows, reduction, shape)?;
    let length = (input.count() / sums.len()) as f64;
    sums.iter_mut().for_each(|sum| *sum /= length);
    narrowed(input.dtype, shape, &sums)
}

/// Reduces the axes that `rows` has beyond `shape`. It widens a block at a time, since the column sums of
/// 8-bit weights would otherwise take 16 bytes for each.
fn reduce_rows<N: ComputeType>(
    rows: &View,
    reduction: Reduction,
    shape: &[usize],
) -> Result<Vec<N>> {
    let (count, mut totals) = (rows.count(), zeros(element_count(shape))?);
    totals.fill(N::of(reduction.identity(rows.dtype)));
    if count == 0 {
        return Ok(totals);
    }
    let (length, mut reader) = (count / totals.len(), Reader::new(rows)?);
    let (mut block, mut position) = ([N::default(); BLOCK], 0);
    while position < count {
        cancellation::check_at(position / BLOCK)?;
        let values = &mut block[..BLOCK.min(count - position)];
        reader.read(position, values);
        let (rest_of_row, later) = values.split_at(values.len().min(length - position % length));
        let pieces = [rest_of_row].into_iter().chain(later.chunks(length));
        for (total, piece) in totals[position / length..].iter_mut().zip(pieces) {
            *total = (piece.iter()).fold(*total, |total, &value| combine(reduction, total, value));
        }
        position += values.len();
    }
    Ok(totals)
}

pub(crate) fn scan<N: ComputeType>(input: &View, reduction: Reduction) -> Result<View> {
    let mut values = widened::<N>(input)?;
    for row in values.chunks_mut(input.size_from_end(1)) {
        for position in 1..row.len() {
            row[position] = combine(reduction, row[position - 1], row[position]);
        }
    }
    narrowed(input.dtype, &input.shape, &values)
}

pub(crate) fn scatter_combining<N: ComputeType>(
    inputs: &[&View],
    reduction: Reduction,
) -> Result<View> {
    let (data, indices) = (inputs[0], inputs[1]);
    let (mut values, updates) = (widened::<N>(data)?, widened(inputs[2])?);
    let merge = |old, new| combine(reduction, old, new);
    update_rows(&mut values, data.shape[0], indices, &updates, merge)?;
    narrowed(data.dtype, &data.shape, &values)
}

/// A [`Window`] on an axis of known size.
pub(crate) struct SlidingWindow<'a> {
    window: &'a Window,
    before: i128,
    size: usize,
}

impl<'a> SlidingWindow<'a> {
    pub fn new(window: &'a Window, size: usize, sizes: &Sizes) -> Result<Self> {
        Ok(Self {
            window,
            before: window.padding.before.evaluate(sizes)?.into(),
            size,
        })
    }

    /// The position that a tap of an output reads, unless it is in the padding.
    pub fn position(&self, output: usize, tap: usize) -> Option<usize> {
        let start = output as i128 * self.window.stride as i128 - self.before;
        let position = usize::try_from(start + tap as i128 * self.window.dilation as i128).ok()?;
        (position < self.size).then_some(position)
    }
}

/// Sums and maxima are separable, so the window slides along one axis at a time.
pub(crate) fn window_reduce<N: ComputeType>(
    input: &View,
    reduction: Reduction,
    windows: &[Window],
    shape: &[usize],
    sizes: &Sizes,
) -> Result<View> {
    let identity = N::of(reduction.identity(input.dtype));
    let mut values = widened::<N>(input)?;
    for (axis, window) in windows.iter().enumerate() {
        if *window == Window::UNIT {
            continue;
        }
        let (size, outputs) = (input.shape[axis], shape[axis]);
        let sliding = SlidingWindow::new(window, size, sizes)?;
        let inner = element_count(&input.shape[axis + 1..]);
        let mut slid = zeros(element_count(&[element_count(&shape[..=axis]), inner]))?;
        for (index, totals) in slid.chunks_mut(inner.max(1)).enumerate() {
            cancellation::check_at(index)?;
            totals.fill(identity);
            for position in
                (0..window.size).filter_map(|tap| sliding.position(index % outputs, tap))
            {
                let row = &values[(index / outputs * size + position) * inner..];
                for (total, &value) in totals.iter_mut().zip(row) {
                    *total = combine(reduction, *total, value);
                }
            }
        }
        values = slid;
    }
    narrowed(input.dtype, shape, &values)
}
