//! The operands of a GEMM, `[batch, rows, depth] x [batch, depth, columns]`, and how hooks load
//! them. Rows, columns and depth are M, N and K.

use tachylite_ir::{
    Constant, DType, Dim, Expr, Gate, Layout, Norm, Op, Operand, Projection, Result, Scalar,
    ScalarOp, Shape, error,
};
use tachylite_target::Buffer;

use super::conv::ImplicitIm2col;
use super::gathered::Gathering;
use super::quantized::QuantizedOperand;
use crate::kernel::{KernelContext, Weight, groups, is_adjacent_along, regroup};
use crate::link::{Emitter, Epilogue, Form, Id, Index, Point, accesses, width_dividing};

pub(super) struct GemmOperands {
    pub batches: Dim,
    pub rows: Dim,
    pub columns: Dim,
    pub depth: Dim,
    /// Whether the right operand is read at (batch, column, depth), and not (batch, depth, column).
    pub right_along_depth: bool,
    /// The rearranged weights that the right operand is read from, if any.
    pub weights: Vec<Weight>,
    /// Present if it is read from their codes.
    pub quantized: Option<QuantizedOperand>,
    /// The norm of the left operand's one row, and its epsilon.
    pub norm: Option<(Norm, Scalar)>,
    /// If there is one, each even column is the gate of the next, and the two give one result.
    pub gate: Option<Gate>,
    pub epilogue: Epilogue,
    pub left: Expr,
    pub right: Expr,
    /// Present for a convolution. Its weights and its result then have no batch axis: the groups lie
    /// one after the other along their channels.
    pub im2col: Option<ImplicitIm2col>,
    /// The convolution with the model's own groups, if groups of floats were merged.
    pub unmerged: Option<Box<Self>>,
    /// Present for a gathered matmul. Its left operand and its result then have no batch axis, and the
    /// right operand's is that of the matrices.
    pub gathering: Option<Gathering>,
}

impl GemmOperands {
    pub fn matmul(
        context: KernelContext,
        accumulator: DType,
        projection: Option<Projection>,
    ) -> Result<Self> {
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
        let gate = projection.and_then(|projection| projection.gate);
        let is_gated = gate.is_some();
        let quantized = QuantizedOperand::of(context, &context.fused.operands[1], is_gated)?;
        if is_gated && quantized.is_none() {
            right.expr = interleaved(&right)?;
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
        let (quantized, weights) = match quantized {
            Some((quantized, weights)) => (Some(quantized), weights),
            None => (None, Vec::from_iter(weight.map(Weight::from))),
        };
        Ok(Self {
            batches: shape[..batch_axes].iter().product(),
            rows: shape[batch_axes..last].iter().product(),
            columns: right.shape[batch_axes + 1].clone(),
            depth: left.shape[last].clone(),
            right_along_depth: right_along_depth || quantized.is_some(),
            weights,
            quantized,
            norm: projection.and_then(|projection| Some((projection.norm?, projection.epsilon))),
            gate,
            epilogue: Epilogue::new(context.fused, &result_groups),
            left: regroup(left, &result_groups),
            right: regroup(&right, &right_groups),
            im2col: None,
            unmerged: None,
            gathering: None,
        })
    }

    /// The size of the right operand's batch axis.
    pub fn matrices(&self) -> &Dim {
        (self.gathering.as_ref()).map_or(&self.batches, |gathering| &gathering.matrices)
    }

    /// The words of a `Batch` of `batch.glsl`.
    pub fn batch<'e>(&self, emitter: &'e Emitter<'e>, batch: Index<'e>) -> Vec<Id> {
        match &self.gathering {
            Some(gathering) => gathering.batch(emitter, batch),
            None => vec![batch.id(), emitter.size(&self.rows)],
        }
    }

    /// Fills the hooks of `batch.glsl`.
    pub fn fill_batch_hooks<'e>(&self, emitter: &'e Emitter<'e>) {
        emitter.size_hook("hook_batches", &self.batches);
        emitter.hook("hook_batch", |_, [batch]| self.batch(emitter, batch));
    }

    /// The weight that the right operand is a view of, and that view as `[batch, columns, depth]`.
    pub fn right_weight(&self, context: KernelContext) -> Option<(Constant, Layout)> {
        let (input, layout) = self.right.as_load().filter(|_| self.quantized.is_none())?;
        let constant = match context.kernel.inputs.get(input) {
            Some(Buffer::Constant(constant)) => constant,
            Some(_) => return None,
            None => self.weights.first()?.constant(),
        };
        let shape = [self.matrices(), &self.columns, &self.depth].map(Dim::clone);
        let view = match (&self.im2col, self.right_along_depth) {
            (Some(_), _) => layout.reshape(&shape)?,
            (None, true) => layout.clone(),
            (None, false) => layout.transpose(&[0, 2, 1]),
        };
        let is_static = view.evaluate(&Default::default()).is_ok();
        (is_static && self.depth != 0 && !view.is_broadcast()).then(|| (constant.clone(), view))
    }

    /// The stretch of the left operand's depth that no run may straddle.
    fn left_contiguous_depth(&self) -> &Dim {
        (self.im2col.as_ref()).map_or(&self.depth, |im2col| &im2col.tap_depth)
    }

    /// The loads that so many neighbours along the depth of the left operand take.
    pub fn left_accesses(&self, neighbours: usize) -> usize {
        let width = width_dividing(self.left_contiguous_depth(), neighbours);
        accesses(&self.left, width).max(1) * neighbours / width
    }

    /// What a profile adds about quantised weights, a norm and a gate.
    pub fn features(&self) -> String {
        let features = [
            (self.quantized.as_ref()).map(|quantized| format!(", {}-bit codes", quantized.bits)),
            self.norm.map(|_| ", norm".into()),
            self.gate.map(|_| ", gate".into()),
        ];
        features.into_iter().flatten().collect()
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
        let point = match &self.gathering {
            Some(gathering) => gathering.locate_left(emitter, &point),
            None => point,
        };
        let mut runs = point.runs(&self.depth, self.left_contiguous_depth(), tile);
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
        match &self.quantized {
            Some(quantized) => quantized.read(emitter, &runs[0], form),
            None => emitter.read_runs(&self.right, &runs, runs[0].width, form),
        }
    }

    /// The points of the epilogue at (batch, row, column). The shader covers the columns in steps of
    /// `tile`.
    pub fn results<'e>(
        &self,
        emitter: &'e Emitter<'e>,
        point: Point<'e>,
        tile: usize,
    ) -> Vec<Point<'e>> {
        if let Some(gathering) = &self.gathering {
            let located = gathering.locate_result(emitter, &point);
            return located.runs(&self.columns, &self.columns, tile);
        }
        if self.gate.is_some() {
            let (at, results) = (&point.coordinates, self.columns.div_floor(2));
            let gated = Point::new([at[0], at[1], at[2] / 2], point.width / 2);
            return gated.runs(&results, &results, tile / 2);
        }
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

    /// The results that the sums of neighbouring columns give.
    pub fn gated(&self, emitter: &Emitter, dtype: DType, sums: &[Id]) -> Vec<Id> {
        let Some(gate) = self.gate else {
            return sums.to_vec();
        };
        let apply = |op, operands: &[Id]| emitter.apply(op, dtype, operands);
        let activate = |sum| match gate {
            Gate::Silu => apply(ScalarOp::Mul, &[sum, apply(ScalarOp::Sigmoid, &[sum])]),
            Gate::Gelu => apply(ScalarOp::Gelu, &[sum]),
            Gate::GeluTanh => apply(ScalarOp::GeluTanh, &[sum]),
        };
        let results = sums
            .chunks(2)
            .map(|pair| apply(ScalarOp::Mul, &[activate(pair[0]), pair[1]]));
        results.collect()
    }
}

/// The view of a matrix in which the halves of its columns alternate.
fn interleaved(matrix: &Operand) -> Result<Expr> {
    let (depth, half) = (&matrix.shape[0], matrix.shape[1].div_floor(2));
    let halves = Shape::new([depth.clone(), 2.into(), half]);
    let view = |layout: &Layout| {
        layout
            .reshape(&halves)?
            .transpose(&[0, 2, 1])
            .reshape(&matrix.shape)
    };
    (matrix.expr.try_map_layouts(view))
        .ok_or_else(|| error!(Internal, "a gate's weights cannot be interleaved"))
}
