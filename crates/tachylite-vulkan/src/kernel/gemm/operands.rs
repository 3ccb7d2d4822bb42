//! Matrix products and convolutions, both seen as `[batch, rows, depth] x [batch, depth, columns]`.
//!
//! For a convolution the batch is the group, a row is an output pixel, a column is an output channel
//! of the group, and the depth runs over the window's taps and then the group's input channels. The
//! left matrix is never built: reading it finds the input pixel under a tap.

use tachylite_ir::{
    Constant, Conv, ConvLayout, DType, Dim, Expr, Layout, Op, Operand, Padding, Result, Scalar,
    ScalarOp, Shape, Tensor, Window, ensure,
};
use tachylite_target::Buffer;

use super::blocks::Blocks;
use crate::kernel::{KernelContext, groups, is_adjacent_along, regroup};
use crate::link::{Emitter, Epilogue, Form, Id, Point, accesses, width_dividing};

/// The channels of a picture. They are padded by one, so that a vector holds whole taps.
const COLOURS: usize = 3;
/// Narrower groups leave most of a cooperative matrix, and of a cache line, unused.
const MERGED_CHANNELS: usize = 32;
/// The same for dot products, and one load.
const MERGED_BYTES: usize = 16;

pub(super) struct GemmOperands {
    pub batches: Dim,
    pub rows: Dim,
    pub columns: Dim,
    pub depth: Dim,
    /// Whether the right operand is read at (batch, column, depth), and not (batch, depth, column).
    pub right_along_depth: bool,
    /// The rearranged weights that the right operand is read from, if any.
    pub weights: Vec<Constant>,
    /// Present if it is read from their codes.
    pub blocks: Option<Blocks>,
    pub epilogue: Epilogue,
    left: Expr,
    right: Expr,
    /// Present for a convolution. Its weights and its result then have no batch axis: the groups lie
    /// one after the other along their channels.
    im2col: Option<ImplicitIm2col>,
    /// The convolution with the model's own groups, if groups of floats were merged.
    pub unmerged: Option<Box<Self>>,
}

struct ImplicitIm2col {
    /// Empty if each output pixel reads only the input pixel at its own place.
    windows: Vec<Window>,
    input: Shape,
    /// The result's batch and spatial axes.
    pixels: Vec<Dim>,
    /// The input channels of a group, and how much of the depth each tap takes.
    channels: Dim,
    tap_depth: Dim,
}

impl GemmOperands {
    pub fn matmul(context: KernelContext, accumulator: DType) -> Result<Self> {
        let (left, mut right) = (
            &context.fused.operands[0],
            context.fused.operands[1].clone(),
        );
        let shape = &context.fused.shape;
        let (last, batch_axes) = (shape.len() - 1, right.shape.len() - 2);
        let mut weight = None;
        // The four bytes of a dot product must be neighbours.
        if context.has_dot_products(accumulator)
            && let Some(original) = context.weight(&right)
        {
            let swapped = Vec::from_iter((0..batch_axes).chain([batch_axes + 1, batch_axes]));
            let (turned, operand) = context.rearrange(original, Op::Transpose(swapped.clone()))?;
            right.expr = (operand.expr).map_layouts(|layout| layout.transpose(&swapped));
            weight = Some(turned);
        }
        // If the right operand has no batch, the left's is just more rows.
        let result_groups = groups([0..batch_axes, batch_axes..last, last..last + 1]);
        let (depth_axis, column_axis) =
            (batch_axes..batch_axes + 1, batch_axes + 1..batch_axes + 2);
        let right_along_depth = !is_adjacent_along(&right.expr, batch_axes + 1)
            && is_adjacent_along(&right.expr, batch_axes);
        let right_groups = match right_along_depth {
            true => groups([0..batch_axes, column_axis, depth_axis]),
            false => groups([0..batch_axes, depth_axis, column_axis]),
        };
        let (blocks, weights) = match Blocks::of(context, &context.fused.operands[1])? {
            Some((blocks, weights)) => (Some(blocks), weights),
            None => (None, Vec::from_iter(weight)),
        };
        Ok(Self {
            batches: shape[..batch_axes].iter().product(),
            rows: shape[batch_axes..last].iter().product(),
            columns: shape[last].clone(),
            depth: left.shape[last].clone(),
            right_along_depth: right_along_depth || blocks.is_some(),
            weights,
            blocks,
            epilogue: Epilogue::new(context.fused, &result_groups),
            left: regroup(left, &result_groups),
            right: regroup(&right, &right_groups),
            im2col: None,
            unmerged: None,
        })
    }

    pub fn conv(context: KernelContext, conv: &Conv) -> Result<Self> {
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

        if channels == COLOURS as i64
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
            weights: Vec::from_iter(weight),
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
            blocks: None,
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
        }
    }

    /// The weight that the right operand is a view of, and that view as `[batch, columns, depth]`.
    pub fn right_weight(&self, context: KernelContext) -> Option<(Constant, Layout)> {
        let (input, layout) = self.right.as_load().filter(|_| self.blocks.is_none())?;
        let constant = match context.kernel.inputs.get(input) {
            Some(Buffer::Constant(constant)) => constant,
            Some(_) => return None,
            None => self.weights.first()?,
        };
        let shape = [&self.batches, &self.columns, &self.depth].map(Dim::clone);
        let view = match (&self.im2col, self.right_along_depth) {
            (Some(_), _) => layout.reshape(&shape)?,
            (None, true) => layout.clone(),
            (None, false) => layout.transpose(&[0, 2, 1]),
        };
        let is_static = view.evaluate(&Default::default()).is_ok();
        (is_static && self.depth != 0 && !view.is_broadcast()).then(|| (constant.clone(), view))
    }

    /// The stretch of the left operand's depth that no run may straddle.
    fn left_grain(&self) -> &Dim {
        (self.im2col.as_ref()).map_or(&self.depth, |im2col| &im2col.tap_depth)
    }

    /// The loads that so many neighbours along the depth of the left operand take.
    pub fn left_accesses(&self, neighbours: usize) -> usize {
        let width = width_dividing(self.left_grain(), neighbours);
        accesses(&self.left, width).max(1) * neighbours / width
    }

    /// What a profile adds about quantised weights.
    pub fn codes(&self) -> String {
        let named = |blocks: &Blocks| format!(", {}-bit codes", blocks.bits);
        self.blocks.as_ref().map(named).unwrap_or_default()
    }

    pub fn is_convolution(&self) -> bool {
        self.im2col.is_some()
    }

    pub fn is_windowed(&self) -> bool {
        (self.im2col.as_ref()).is_some_and(|im2col| !im2col.windows.is_empty())
    }

    /// The left operand at (batch, row, depth). The shader covers the depth in steps of `tile`.
    pub fn left<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        point: Point<'e>,
        tile: usize,
        form: Form,
    ) -> Vec<Id> {
        let mut runs = point.runs(&self.depth, self.left_grain(), tile);
        let pitch = runs[0].width;
        if let Some(im2col) = &self.im2col {
            runs = runs.iter().map(|run| im2col.locate(run)).collect();
        }
        emitter.read_runs(&self.left, &runs, pitch, form)
    }

    /// The right operand. The shader covers the depth and the columns in steps of `tile`.
    pub fn right<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        mut point: Point<'e>,
        tile: [usize; 2],
        form: Form,
    ) -> Vec<Id> {
        let [depth_tile, column_tile] = tile;
        let (batch, outer, inner) = (
            point.coordinates[0],
            point.coordinates[1],
            point.coordinates[2],
        );
        if self.im2col.is_some() {
            point = point.at([batch * &self.columns + outer, inner]);
        }
        let runs = if self.right_along_depth {
            point.runs(&self.depth, &self.depth, depth_tile)
        } else {
            point.require_covered(outer, &self.depth, depth_tile);
            point.runs(&self.columns, &self.columns, column_tile)
        };
        match &self.blocks {
            Some(blocks) => blocks.read(emitter, &runs[0], form),
            None => emitter.read_runs(&self.right, &runs, runs[0].width, form),
        }
    }

    /// The points of the epilogue at (batch, row, column). The shader covers the columns in steps of
    /// `tile`.
    pub fn results<'e>(&self, point: Point<'e>, tile: usize) -> Vec<Point<'e>> {
        let runs = point.runs(&self.columns, &self.columns, tile);
        let among_groups = |run: &Point<'e>| {
            let at = &run.coordinates;
            run.at([at[1], at[0] * &self.columns + at[2]])
        };
        match self.im2col {
            Some(_) => runs.iter().map(among_groups).collect(),
            None => runs,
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
/// zero. `merged_groups.glsl` mends what that does to an infinity or NaN.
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
    fn locate<'e>(&self, run: &Point<'e>) -> Point<'e> {
        let (group, row, depth) = (run.coordinates[0], run.coordinates[1], run.coordinates[2]);
        let sizes = self.windows.iter().map(|window| Dim::from(window.size));
        let sizes: Vec<Dim> = sizes.chain([self.tap_depth.clone()]).collect();
        let taps = depth.split(&sizes);
        let channel = taps[self.windows.len()];

        let mut point = run.at(row.split(&self.pixels));
        for (axis, (window, tap)) in (1..).zip(self.windows.iter().zip(taps)) {
            point.slide(axis, window, tap, &self.input[axis]);
        }
        if self.tap_depth == self.channels {
            point.coordinates.push(group * &self.channels + channel);
        } else {
            point.coordinates.push(group * COLOURS);
            point.width = COLOURS;
        }
        point
    }
}
