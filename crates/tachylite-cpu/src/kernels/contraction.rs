//! Matmul, convolution and pooling, brought to one form and handed to the phase that suits them.

use tachylite_ir::{self as ir, Conv, ConvLayout, DType, Reduction, Result, ensure};

use super::gemm::{Pending, input_words};
use super::winograd::Filters;
use super::{channelwise, conv_prologue, depthwise, gemm, naive, winograd};
use crate::base::axis::Axis;
use crate::base::matrix::Block;
use crate::base::view::{Access, Grouping, Place, View};
use crate::base::window::{Window, WindowAxis};
use crate::elements::ComputeType;
use crate::kernels::binder::Binder;
use crate::microkernels::{Channelwise, Element};
use crate::weights::{Format, is_exact_in_floats};

/// An input, read through a window. Each address that the window gives starts adjacent lanes.
pub struct Windowed {
    pub place: Place,
    pub offset: isize,
    pub window: Window,
}

/// The second operand of a contraction.
pub enum Weights {
    /// Panels, packed when the plan was compiled.
    Packed(Place),
    /// A matrix of depth by columns, with each matrix of a batch after the last as in the result.
    Live(View),
}

/// A batch of products, each of rows of taps by a matrix of weights.
pub struct Contraction {
    pub input: Windowed,
    /// How far each product's input is from the first's.
    pub batch: Axis,
    /// Whether the products are the groups of a convolution, whose results lie side by side. Else
    /// they lie one below another.
    pub grouped: bool,
    /// The elements read through each tap.
    pub depth: usize,
    /// The columns of each product.
    pub columns: usize,
    pub weights: Weights,
    /// The first axis of the result that counts towards its columns.
    pub first_column: usize,
    /// What tiles read, if they can compute the products. The input is counted in these.
    pub element: Option<Element>,
}

impl Contraction {
    /// Where a block of one product lies among them all, if each is `height` rows high.
    pub fn locate(&self, product: usize, block: &Block, height: usize) -> Block {
        match self.grouped {
            true => block.shifted(0, product * self.columns),
            false => block.shifted(product * height, 0),
        }
    }

    fn bind(self, binder: &mut Binder<'_>) -> Result<()> {
        match self.element {
            Some(element) => gemm::bind(binder, self, element),
            None => naive::contraction(binder, self),
        }
    }
}

fn lane(binder: &Binder<'_>) -> ComputeType {
    ComputeType::of(binder.fused.operands[0].dtype())
}

/// What tiles would read to sum so many terms, if they can.
fn element(binder: &Binder<'_>, terms: usize) -> Option<Element> {
    match binder.weight {
        Some((_, format)) => Some(format.element()),
        None => (lane(binder) == ComputeType::F32 || is_exact_in_floats(binder.fused, terms))
            .then_some(Element::Float),
    }
}

/// The type in which plain loops read a contraction's operands.
fn plain_type(binder: &Binder<'_>) -> DType {
    match lane(binder) {
        ComputeType::I32 => DType::I64,
        lane => lane.dtype(),
    }
}

fn input<'a>(
    binder: &mut Binder<'a>,
    element: Option<Element>,
    suits: impl Fn(&Access) -> bool,
) -> Result<(Access, Option<Pending<'a>>)> {
    match element {
        Some(element) => input_words(binder, element, suits),
        None => Ok((binder.operand_as(0, plain_type(binder), suits)?, None)),
    }
}

fn weights(
    binder: &mut Binder<'_>,
    element: Option<Element>,
    grouping: &Grouping,
) -> Result<Weights> {
    let access = match (binder.weight, element) {
        (Some((place, _)), _) => return Ok(Weights::Packed(place)),
        // Tiles read copies of the weights, which can be made from floats in any layout.
        (None, Some(_)) if lane(binder) == ComputeType::F32 => binder.operand(1, |_| true)?,
        (None, Some(_)) => binder.stage(1, DType::F32)?,
        (None, None) => {
            let order = [&grouping.rows[..], &grouping.columns].concat();
            let is_row_major = |access: &Access| access.view(grouping).is_row_major();
            binder.operand_in_order(1, plain_type(binder), &order, is_row_major)?
        }
    };
    Ok(Weights::Live(access.view(grouping)))
}

pub fn matmul(binder: &mut Binder<'_>) -> Result<()> {
    let (last, right_rank) = (binder.shape.len() - 1, binder.fused.operands[1].shape.len());
    if binder.shape[last] == 1 && lane(binder) == ComputeType::F32 {
        return times_column(binder);
    }
    let element = element(binder, binder.operand_shape(0)?[last]);
    let (left, pending) = input(binder, element, |access| access.axes[last].is_dense())?;
    pending.map_or(Ok(()), |pending| pending.write(binder))?;
    // When there is one matrix on the right, the batch is only more rows.
    let first_row = right_rank - 2;
    let window = Window::over_rows(&left.join(first_row..last));
    let contraction = Contraction {
        input: Windowed {
            place: left.place,
            offset: left.offset,
            window,
        },
        batch: left.join(0..first_row),
        grouped: false,
        depth: left.axes[last].len(),
        columns: binder.shape[last],
        first_column: last,
        weights: weights(binder, element, &Grouping::by_last_axis(right_rank))?,
        element,
    };
    contraction.bind(binder)
}

/// A matmul whose right side is one column would use one lane of each vector. Its transpose, a row
/// times a matrix, has the same results in the same order.
fn times_column(binder: &mut Binder<'_>) -> Result<()> {
    let (last, batch_axes) = (
        binder.shape.len() - 1,
        binder.fused.operands[1].shape.len() - 2,
    );
    let matrix = binder.operand(0, |_| true)?.view(&Grouping {
        rows: (0..batch_axes).chain([last]).collect(),
        columns: (batch_axes..last).collect(),
    });
    let column = binder.native_operand(1, |access| access.axes[batch_axes].is_dense())?;
    let contraction = Contraction {
        input: Windowed {
            place: column.place,
            offset: column.offset,
            window: Window::new(Vec::new()),
        },
        batch: column.join(0..batch_axes),
        grouped: false,
        depth: column.axes[batch_axes].len(),
        columns: matrix.columns.len(),
        weights: Weights::Live(matrix),
        first_column: batch_axes,
        element: Some(Element::Float),
    };
    contraction.bind(binder)
}

/// Whether windows can slide over an input's rows, with its columns as the channels.
fn can_slide(access: &Access, grouping: &Grouping) -> bool {
    let is_even = |&axis: &usize| access.axes[axis].stride().is_some();
    grouping.rows.iter().all(is_even) && access.join(grouping.columns.iter().copied()).is_dense()
}

/// An input under a window for each of some axes.
fn windowed<'a>(
    binder: &Binder<'_>,
    input: &Access,
    windows: impl Iterator<Item = (usize, &'a ir::Window)>,
) -> Result<Windowed> {
    let slide = |(axis, window): (usize, &ir::Window)| {
        Ok(WindowAxis {
            inputs: input.axes[axis].len(),
            input_stride: input.axes[axis].inner_stride(),
            outputs: binder.shape[axis],
            taps: window.size,
            step: window.stride,
            dilation: window.dilation,
            padding: window.padding.before.length(binder.sizes)?,
        })
    };
    let slides = windows.map(slide).collect::<Result<_>>()?;
    Ok(Windowed {
        place: input.place,
        offset: input.offset,
        window: Window::new(slides),
    })
}

/// The input with each channel repeated, so that every output channel has one of its own.
fn repeat_channels(binder: &mut Binder<'_>, copies: usize) -> Result<Access> {
    let mut shape = binder.operand_shape(0)?;
    let last = shape.len() - 1;
    let channels = Axis::linear(shape[last], copies as isize);
    shape[last] *= copies;
    let repeated = binder.temporary(DType::F32, &shape);
    for offset in 0..copies as isize {
        let mut copy = Access {
            offset,
            ..repeated.clone()
        };
        copy.axes[last] = channels.clone();
        binder.write_operand(0, copy)?;
    }
    Ok(repeated)
}

/// The axes that a pool slides over, and those that serve as its channels. These are the last ones
/// without a window, or else the first if they fill more of a vector.
fn arrange_pool(windows: &[ir::Window], shape: &[usize], lanes: usize) -> Grouping {
    let (rank, is_unit) = (shape.len(), |window: &&ir::Window| {
        **window == ir::Window::UNIT
    });
    let leading = windows.iter().take_while(is_unit).count();
    let end = rank - usize::from(windows.last().as_ref().is_some_and(is_unit));
    let [first, last] =
        [&shape[..leading], &shape[end..]].map(|sizes| sizes.iter().product::<usize>());
    match leading < end && last < first.min(lanes) {
        true => Grouping {
            rows: (leading..rank).collect(),
            columns: (0..leading).collect(),
        },
        false => Grouping::split(end, rank),
    }
}

pub fn conv(binder: &mut Binder<'_>, conv: &Conv) -> Result<()> {
    ensure!(
        conv.layout == ConvLayout::ChannelsLast,
        Internal,
        "a convolution's channels are not last"
    );
    let rank = binder.shape.len();
    let element = element(binder, binder.operand_shape(1)?[1..].iter().product());
    let (by_pixel, filters) = (Grouping::by_last_axis(rank), binder.operand_shape(1)?);
    let (words, depth, pending) = match (binder.weight, filters[0] / conv.groups, filters[rank - 1])
    {
        (Some((_, Format::Channelwise)), copies @ 2.., 1) => {
            (repeat_channels(binder, copies)?, 1, None)
        }
        _ => {
            let (words, pending) = input(binder, element, |access| can_slide(access, &by_pixel))?;
            let depth = words.axes[rank - 1].len() / conv.groups;
            (words, depth, pending)
        }
    };
    let over_batch = ir::Window::UNIT;
    let windows = [&over_batch].into_iter().chain(&conv.windows);
    let input = windowed(binder, &words, windows.enumerate())?;
    convolve(binder, input, element, conv.groups, depth)?;
    pending.map_or(Ok(()), |pending| conv_prologue::supply(binder, pending))
}

/// Adds the phase that suits the form of the weights. Each group reads `depth` words of a pixel.
fn convolve(
    binder: &mut Binder<'_>,
    input: Windowed,
    element: Option<Element>,
    groups: usize,
    depth: usize,
) -> Result<()> {
    let rank = binder.shape.len();
    match binder.weight {
        Some((place, Format::Winograd(tiling))) => {
            winograd::bind(binder, input, depth, (place, Filters::Transformed), tiling)
        }
        Some((place, Format::PlainWinograd(tiling))) => {
            let filters = Filters::plain(binder, tiling);
            winograd::bind(binder, input, depth, (place, filters), tiling)
        }
        Some((place, Format::Channelwise)) if depthwise::suits(&input.window.inner) => {
            depthwise::bind(binder, input, place, depth)
        }
        Some((place, Format::Channelwise)) => {
            let kind = if depth == 1 {
                Channelwise::Depthwise
            } else {
                Channelwise::SmallGroups
            };
            let by_pixel = Grouping::by_last_axis(rank);
            channelwise::bind(binder, input, &by_pixel, kind, (place, depth))
        }
        _ => Contraction {
            input,
            batch: Axis::linear(groups, depth as isize),
            grouped: true,
            first_column: rank - 1,
            depth,
            columns: binder.shape[rank - 1] / groups,
            element,
            weights: weights(
                binder,
                element,
                &Grouping {
                    rows: (1..rank).collect(),
                    columns: vec![0],
                },
            )?,
        }
        .bind(binder),
    }
}

pub fn pool(binder: &mut Binder<'_>, reduction: Reduction, windows: &[ir::Window]) -> Result<()> {
    let dtype = binder.fused.operands[0].dtype();
    let is_small = dtype.bits() <= 16 && reduction == Reduction::Max;
    let lane = if is_small {
        ComputeType::F32
    } else {
        ComputeType::of(dtype)
    };
    let grouping = arrange_pool(windows, &binder.shape, binder.microkernels.lanes());
    let order = [&grouping.rows[..], &grouping.columns].concat();
    let lanes = binder.operand_in_order(0, lane.dtype(), &order, |access| {
        can_slide(access, &grouping)
    })?;
    let input = windowed(
        binder,
        &lanes,
        grouping.rows.iter().map(|&axis| (axis, &windows[axis])),
    )?;
    if lane != ComputeType::F32 {
        return naive::pool(binder, input, &grouping, reduction);
    }
    let kind = if reduction == Reduction::Max {
        Channelwise::Maximum
    } else {
        Channelwise::Sum
    };
    channelwise::bind(binder, input, &grouping, kind, (Place::Nowhere, 0))
}
