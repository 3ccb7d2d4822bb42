//! Convolution as an implicit GEMM, channels last.
//!
//! The batch is the group, a row is an output pixel, a column is an output channel of the group, and K
//! runs over the window's taps and then the group's input channels. The im2col matrix is never built:
//! reading it finds the input pixel under a tap.

use tachylite_ir::{
    Constant, Conv, ConvLayout, Dim, Op, Operand, Padding, Result, Scalar, ScalarOp, Shape, Tensor,
    Window, ensure,
};

use super::GemmOperands;
use crate::kernel::{
    Anchor, KernelContext, depthwise_conv, groups, is_coalesced_view, is_short, regroup,
};
use crate::link::{Epilogue, Linked, Point};

/// The channels of an image. They are padded by one, so that a vector holds whole taps.
const RGB_CHANNELS: usize = 3;
/// Narrower groups leave most of a cooperative matrix, and of a cache line, unused.
const MERGED_CHANNELS: usize = 32;
/// The same for dot products, and one load.
const MERGED_BYTES: usize = 16;
/// With fewer channels than make up one vector, no layout of the input gives wide loads.
const FEW_CHANNELS: i64 = 8;
/// Reading less than this share of an input costs less than rearranging all of it.
const SPARSE_SHARE: f64 = 0.125;

pub(crate) struct Convolution<'a>(pub &'a Conv);

impl Anchor for Convolution<'_> {
    fn fuses_prologue(&self, position: usize, operand: &Operand) -> bool {
        if is_coalesced_view(operand, 1) || (is_short(operand) && operand.combines_tensors()) {
            return true;
        }
        let share = |window: &Window| window.size as f64 / window.stride as f64;
        let is_sparse = self.0.windows.iter().map(share).product::<f64>() < SPARSE_SHARE;
        let channels = operand.shape.last().and_then(Dim::as_constant);
        let is_narrow = channels.is_some_and(|count| count < FEW_CHANNELS);
        let is_view = operand.expr.as_load().is_some();
        position == 0 && ((is_sparse && is_view) || (is_narrow && is_short(operand)))
    }

    fn uses_fragment_layout(&self) -> bool {
        true
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let conv = self.0;
        if depthwise_conv::suits(context, conv) {
            return Ok(vec![depthwise_conv::link(context, conv)?]);
        }
        super::link(
            context,
            &GemmOperands::conv(context, conv)?,
            conv.accumulator,
        )
    }
}

/// Where in the input each element of the left matrix is.
pub(super) struct ImplicitIm2col {
    /// Empty if each output pixel reads only the input pixel at its own place.
    pub windows: Vec<Window>,
    input: Shape,
    /// The result's batch and spatial axes.
    pixels: Vec<Dim>,
    /// The input channels of a group, and how much of the depth each tap takes.
    channels: Dim,
    pub tap_depth: Dim,
}

impl GemmOperands {
    fn conv(context: KernelContext, conv: &Conv) -> Result<Self> {
        ensure!(
            conv.layout == ConvLayout::ChannelsLast,
            Internal,
            "a convolution was not made channels-last"
        );
        let (given, last) = (&context.fused.operands[1], context.fused.shape.len() - 1);
        let (mut weights, mut weight) = (given.clone(), None);
        let merged = groups_to_merge(context, conv, &weights.shape);
        if merged > 1
            && let Some(original) = context.weight(&weights)
        {
            let diagonal = block_diagonal(original, conv.groups, merged)?;
            let rearranged;
            (rearranged, weights) = context.rearrange(
                diagonal,
                Op::Reshape(weights.shape.with(last, &weights.shape[last] * merged)),
            )?;
            weight = Some(rearranged);
        }
        let group_count = if weight.is_some() {
            conv.groups / merged
        } else {
            conv.groups
        };
        let channels = weights.shape[last].clone();

        if channels == RGB_CHANNELS as i64
            && context.fits_32_bits(conv.accumulator)
            && let Some(original) = weight.clone().or_else(|| context.weight(&weights))
        {
            let mut padding = vec![Padding::NONE; last + 1];
            padding[last].after = Dim::ONE;
            let value = Scalar::from_bits(original.dtype(), 0);
            let padded;
            (padded, weights) = context.rearrange(original, Op::Pad { padding, value })?;
            weight = Some(padded);
        }
        let is_mixed = group_count < conv.groups && given.dtype().is_float();
        let unmerged =
            || Self::in_groups(context, conv, given, conv.groups, given.shape[last].clone());
        Ok(Self {
            weights: Vec::from_iter(weight.map(Into::into)),
            unmerged: is_mixed.then(unmerged).map(Box::new),
            ..Self::in_groups(context, conv, &weights, group_count, channels)
        })
    }

    /// A convolution by the given weights, in groups that each read so many channels.
    fn in_groups(
        context: KernelContext,
        conv: &Conv,
        weights: &Operand,
        count: usize,
        channels: Dim,
    ) -> Self {
        let (input, shape) = (&context.fused.operands[0], &context.fused.shape);
        let last = shape.len() - 1;
        let pixels_then_channels = groups([0..last, last..last + 1]);
        let is_pointwise = conv.windows.iter().all(|window| *window == Window::UNIT);
        let (left, windows, pixels) = match is_pointwise {
            true => {
                let pixels = vec![shape[..last].iter().product()];
                (regroup(input, &pixels_then_channels), Vec::new(), pixels)
            }
            false => (
                input.expr.clone(),
                conv.windows.clone(),
                shape[..last].to_vec(),
            ),
        };
        Self {
            batches: count.into(),
            rows: pixels.iter().product(),
            columns: shape[last].div_floor(count),
            depth: weights.shape[1..].iter().product(),
            right_along_depth: true,
            weights: Vec::new(),
            quantized: None,
            norm: None,
            gate: None,
            epilogue: Epilogue::new(context.fused, &pixels_then_channels),
            left,
            right: regroup(weights, &groups([0..1, 1..last + 1])),
            im2col: Some(ImplicitIm2col {
                windows,
                input: input.shape.clone(),
                pixels,
                channels,
                tap_depth: weights.shape[last].clone(),
            }),
            unmerged: None,
            gathering: None,
        }
    }
}

/// How many neighbouring groups of a convolution to treat as one.
fn groups_to_merge(context: KernelContext, conv: &Conv, weights: &Shape) -> usize {
    let is_cooperative = context
        .hardware
        .fragment_for(context.operand_types()[0])
        .is_some()
        || context.fragment_layout.is_some();
    let merged_channels = match (is_cooperative, context.has_dot_products(conv.accumulator)) {
        (true, _) => MERGED_CHANNELS,
        (_, true) => MERGED_BYTES,
        _ => return 1,
    };
    let Some(weights) = weights.as_constant() else {
        return 1;
    };
    let channels = (weights[0] / conv.groups).max(weights[weights.len() - 1]);
    let mut counts = (1..=merged_channels / channels.max(1)).rev();
    (counts.find(|&count| conv.groups.is_multiple_of(count))).unwrap_or(1)
}

/// Weights in which each group also takes the channels of the others that it is merged with, times
/// zero. `merged_groups.glsl` repairs what that does to an infinity or NaN.
fn block_diagonal(weights: Constant, groups: usize, merged: usize) -> Result<Constant> {
    let channels = weights.shape()[weights.shape().len() - 1];
    let lines = weights.count() / groups / channels.max(1);
    let spread = |constant: Constant, shape: [usize; 5]| {
        let constant = Constant::lazy(Op::Reshape(Shape::new(shape)), vec![constant])?;
        let whole = Shape::new([groups / merged, merged, lines, merged, channels]);
        Constant::lazy(Op::Broadcast(whole), vec![constant])
    };
    let diagonal = (0..merged * merged).map(|position| position % (merged + 1) == 0);
    let diagonal = Tensor::vector(Vec::from_iter(diagonal));
    let zero = Scalar::from_bits(weights.dtype(), 0);
    let choices = vec![
        spread(diagonal.into(), [1, merged, 1, merged, 1])?,
        spread(weights, [groups / merged, merged, lines, 1, channels])?,
        spread(zero.into(), [1; 5])?,
    ];
    Constant::lazy(ScalarOp::Select.into(), choices)
}

impl ImplicitIm2col {
    /// The place in the input of a run of the left matrix that lies within one tap.
    pub fn locate<'e>(&self, run: &Point<'e>) -> Point<'e> {
        let (group, row, depth) = (run.coordinates[0], run.coordinates[1], run.coordinates[2]);
        let sizes = self.windows.iter().map(|window| Dim::from(window.size));
        let sizes: Vec<Dim> = sizes.chain([self.tap_depth.clone()]).collect();
        let taps = depth.delinearize(&sizes);
        let channel = taps[self.windows.len()];

        let mut point = run.at(row.delinearize(&self.pixels));
        for (axis, (window, tap)) in (1..).zip(self.windows.iter().zip(taps)) {
            point.apply_window(axis, window, tap, &self.input[axis]);
        }
        if self.tap_depth == self.channels {
            point.coordinates.push(group * &self.channels + channel);
        } else {
            point.coordinates.push(group * RGB_CHANNELS);
            point.width = RGB_CHANNELS;
        }
        point
    }
}
