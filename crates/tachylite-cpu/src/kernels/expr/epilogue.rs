//! Epilogues: the elementwise work on an anchor's result.
//!
//! An epilogue that starts with a bias, a residual or a clamp hands those to the microkernel as
//! post-ops. If nothing else is left, the microkernel stores straight to the output. Integer sums
//! start with a [`Requantization`] instead. The rest runs in an [`Interpreter`] while the block is
//! still in the cache.

use tachylite_ir::{DType, Node, NodeId, Result, ScalarOp};

use super::bound::BoundExpr;
use super::interpreter::Interpreter;
use super::requantize::Requantization;
use crate::base::matrix::{AnyMatrixPtr, Block, MatrixPtr};
use crate::base::view::{Grouping, View};
use crate::elements::ComputeType;
use crate::kernels::binder::Binder;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Bounds, PostOps, VectorOp};

#[derive(Default)]
struct PostOpViews {
    bias: Option<View>,
    residual: Option<View>,
    low: Option<f32>,
    high: Option<f32>,
    /// Whether the microkernel takes the next two.
    takes_bf16: bool,
    bf16_residual: Option<View>,
    bf16_output: Option<View>,
}

pub struct Epilogue {
    post_op_views: PostOpViews,
    /// The output, if the anchor's values can wait there. It is row-major. Its cache misses then
    /// overlap with the anchor's arithmetic.
    destination: Option<View>,
    /// Whether the anchor leaves as `f32` what should be `i32`.
    has_float_sums: bool,
    requantization: Option<Requantization>,
    /// What is left to do.
    rest: Option<Interpreter>,
}

impl PostOpViews {
    /// Takes over the start of a kernel's epilogue, and returns what is left.
    fn absorb_all<'a>(
        &mut self,
        binder: &Binder<'a>,
        grouping: &Grouping,
    ) -> Result<BoundExpr<'a>> {
        let mut bound = BoundExpr::epilogue(binder)?;
        while let Some(next) = (bound.given).and_then(|value| self.absorb(&bound, value, grouping))
        {
            bound.given = Some(next);
        }
        Ok(bound)
    }

    /// Takes over the one use of `value`, if registers can do it. Returns the node that results.
    fn absorb(
        &mut self,
        bound: &BoundExpr<'_>,
        value: NodeId,
        grouping: &Grouping,
    ) -> Option<NodeId> {
        let mut uses = bound.expr.iter().filter_map(|(id, node, _)| match node {
            Node::Apply(op, operands) if operands.contains(&value) => Some((id, op, operands)),
            _ => None,
        });
        let (user, op, operands) = uses.next()?;
        if uses.next().is_some() || bound.stores.iter().any(|(node, _)| *node == value) {
            return None;
        }
        // Sums of 16-bit floats are `f32` already.
        if *op == ScalarOp::Cast(DType::F32) {
            return Some(user);
        }
        let other = *operands.iter().find(|&&operand| operand != value)?;
        let other = match (&bound.expr[other], bound.expr[other].operands()) {
            (Node::Apply(ScalarOp::Cast(DType::F32), _), &[narrow])
                if bound.expr.dtype(narrow) == DType::BF16 =>
            {
                narrow
            }
            _ => other,
        };
        let unclamped = self.low.is_none() && self.high.is_none();
        match (op, &bound.expr[other]) {
            (ScalarOp::Add, Node::Load { .. }) if unclamped => {
                let view = bound.reads[other.index()].as_ref()?.view(grouping);
                let is_bias = view.rows.stride() == Some(0) && self.bias.is_none();
                let slot = match view.dtype {
                    DType::F32 if is_bias => &mut self.bias,
                    DType::F32 => &mut self.residual,
                    DType::BF16 if self.takes_bf16 => &mut self.bf16_residual,
                    _ => return None,
                };
                if slot.is_some() || !view.is_row_major() {
                    return None;
                }
                *slot = Some(view);
            }
            (ScalarOp::Max | ScalarOp::Min, Node::Constant(bound)) if !bound.to_f64().is_nan() => {
                let slot = match op {
                    ScalarOp::Max if unclamped => &mut self.low,
                    ScalarOp::Min if self.high.is_none() => &mut self.high,
                    _ => return None,
                };
                *slot = Some(bound.to_f64() as f32);
            }
            _ => return None,
        }
        Some(user)
    }
}

fn has_integer_operands(binder: &Binder<'_>) -> bool {
    ComputeType::of(binder.fused.operands[0].dtype()) == ComputeType::I32
}

impl Epilogue {
    /// The kernel's epilogue, for an anchor that calls [`Self::output`].
    pub fn new(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        let bound = BoundExpr::epilogue(binder)?;
        Ok(Self::after(PostOpViews::default(), binder, bound, grouping))
    }

    /// Like [`Self::new`], for an anchor that works in `f32` even on small integers.
    pub fn after_floats(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        Ok(Self {
            has_float_sums: has_integer_operands(binder),
            ..Self::new(binder, grouping)?
        })
    }

    /// The kernel's epilogue, for an anchor that sums floats and calls [`Self::post_ops`].
    pub fn with_post_ops(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        if has_integer_operands(binder) {
            return Self::after_floats(binder, grouping);
        }
        let mut post_op_views = PostOpViews::default();
        let bound = post_op_views.absorb_all(binder, grouping)?;
        Ok(Self::after(post_op_views, binder, bound, grouping))
    }

    /// Likewise for a GEMM microkernel of `bf16`, which can also add and store that type.
    pub fn with_bf16_post_ops(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        let mut post_op_views = PostOpViews {
            takes_bf16: true,
            ..PostOpViews::default()
        };
        let bound = post_op_views.absorb_all(binder, grouping)?;
        if let [(node, access)] = &bound.stores[..]
            && (Some(*node), access.dtype) == (bound.given, DType::BF16)
            && access.view(grouping).is_row_major()
        {
            post_op_views.bf16_output = Some(access.view(grouping));
            return Ok(Self {
                post_op_views,
                destination: None,
                ..Self::store(access.view(grouping))
            });
        }
        Ok(Self::after(post_op_views, binder, bound, grouping))
    }

    /// No epilogue: values go to a row-major view.
    pub fn store(view: View) -> Self {
        Self {
            post_op_views: PostOpViews::default(),
            destination: Some(view),
            has_float_sums: false,
            requantization: None,
            rest: None,
        }
    }

    fn after(
        post_op_views: PostOpViews,
        binder: &mut Binder<'_>,
        mut bound: BoundExpr<'_>,
        grouping: &Grouping,
    ) -> Self {
        let requantization = Requantization::take(binder, &mut bound, grouping);
        if requantization.is_some() {
            return Self {
                post_op_views,
                destination: None,
                has_float_sums: false,
                requantization,
                rest: (!bound.stores.is_empty())
                    .then(|| Interpreter::new(binder, &bound, grouping)),
            };
        }
        let compute_type = |node| ComputeType::of(bound.expr.dtype(node));
        // The values may also be stored in several types, of which the interpreter writes the others.
        let only_stores = (bound.stores.iter()).all(|(node, _)| Some(*node) == bound.given);
        let destination = match (&bound.stores[..], bound.given) {
            ([(node, access), others @ ..], Some(given))
                if compute_type(*node) == compute_type(given)
                    && (others.is_empty() || only_stores) =>
            {
                Some(access.view(grouping))
            }
            _ => None,
        };
        let is_done = only_stores && bound.stores.len() == 1;
        let destination =
            destination.filter(|view| ComputeType::is_native(view.dtype) && view.is_row_major());
        let rest =
            (destination.is_none() || !is_done).then(|| Interpreter::new(binder, &bound, grouping));
        // The rest may still have to read the input whose place the output takes.
        let is_read = |view: &View| binder.inputs.iter().any(|input| input.place == view.place);
        let destination = destination.filter(|view| only_stores || !is_read(view));
        Self {
            post_op_views,
            destination,
            has_float_sums: false,
            requantization,
            rest,
        }
    }

    /// Where the anchor should put a block: in the output itself, or else in `buffer`.
    pub fn output(&self, worker: &Worker<'_>, block: &Block, buffer: Slot<()>) -> AnyMatrixPtr {
        let in_place = self
            .destination
            .as_ref()
            .and_then(|view| worker.in_place(view, block));
        in_place.unwrap_or_else(|| MatrixPtr::dense(worker.scratch(buffer), block.columns.len()))
    }

    /// What a microkernel should do with a block's sums, ending with a store to [`Self::output`].
    pub fn post_ops(&self, worker: &Worker<'_>, block: &Block, buffer: Slot<()>) -> PostOps {
        let PostOpViews {
            bias,
            residual,
            low,
            high,
            bf16_residual,
            bf16_output,
            ..
        } = &self.post_op_views;
        let halves = |view: &Option<View>| {
            let view = view.as_ref()?;
            Some(view.matrix(worker.base(view.place), block)?.cast())
        };
        let matrix = |view: &Option<View>| Some(worker.in_place(view.as_ref()?, block)?.cast());
        let bounds = (
            low.unwrap_or(f32::NEG_INFINITY),
            high.unwrap_or(f32::INFINITY),
        );
        PostOps {
            initial: matrix(bias),
            residual: matrix(residual),
            clamp: low.or(*high).map(|_| bounds),
            output: self.output(worker, block, buffer).cast(),
            bf16_residual: halves(bf16_residual),
            bf16_output: halves(bf16_output),
        }
    }

    /// Does the rest, once a block's values are in the matrix that [`Self::output`] gave.
    ///
    /// # Safety
    /// The block must lie within the result, and no other thread may work on it.
    pub unsafe fn complete(&self, worker: &Worker<'_>, block: &Block, values: AnyMatrixPtr) {
        if self.has_float_sums {
            let values = values.cast();
            // SAFETY: the matrix holds the block, and both types are as wide.
            unsafe {
                worker.microkernels.map(
                    VectorOp::ToI32(Bounds::EXACT),
                    [values; 3],
                    values,
                    block.extent(),
                )
            };
        }
        // SAFETY: the contract is the same.
        unsafe {
            if let Some(requantization) = &self.requantization {
                requantization.run(worker, block, values);
            }
            if let Some(interpreter) = &self.rest {
                interpreter.run(worker, block, values);
            }
        }
    }
}
