//! What happens to an anchor's result.
//!
//! An epilogue that starts with a bias, a residual or a clamp hands those to the register tile as
//! its *head*. If nothing else is left, the tile stores straight to the output. Otherwise the
//! rest runs as a [`Interpreter`] while the block is still in the cache.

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
struct Head {
    bias: Option<View>,
    residual: Option<View>,
    low: Option<f32>,
    high: Option<f32>,
}

pub struct Epilogue {
    head: Head,
    /// The output, if the anchor's values can wait there. Every block of it is a strip. Its cache
    /// misses then overlap with the anchor's arithmetic.
    home: Option<View>,
    /// Whether the anchor leaves as `f32` what should be `i32`.
    has_float_sums: bool,
    /// What is left to do.
    rest: Option<Rest>,
}

enum Rest {
    Interpreter(Interpreter),
    Requantize(Box<Requantization>),
}

impl Head {
    /// Takes over the one use of `value`, if registers can do it. Returns the node that results.
    fn absorb(
        &mut self,
        formula: &BoundExpr<'_>,
        value: NodeId,
        grouping: &Grouping,
    ) -> Option<NodeId> {
        let mut uses = formula.expr.iter().filter_map(|(id, node, _)| match node {
            Node::Apply(op, operands) if operands.contains(&value) => Some((id, op, operands)),
            _ => None,
        });
        let (user, op, operands) = uses.next()?;
        if uses.next().is_some() || formula.stores.iter().any(|(node, _)| *node == value) {
            return None;
        }
        let other = *operands.iter().find(|&&operand| operand != value)?;
        let unclamped = self.low.is_none() && self.high.is_none();
        match (op, &formula.expr[other]) {
            (ScalarOp::Add, Node::Load { .. }) if unclamped => {
                let view = formula.reads[other.index()].as_ref()?.view(grouping);
                let is_bias = view.rows.stride() == Some(0) && self.bias.is_none();
                let slot = if is_bias {
                    &mut self.bias
                } else {
                    &mut self.residual
                };
                if slot.is_some() || view.dtype != DType::F32 || !view.is_row_major() {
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

fn has_words(binder: &Binder<'_>) -> bool {
    ComputeType::of(binder.fused.operands[0].dtype()) == ComputeType::I32
}

impl Epilogue {
    /// The kernel's epilogue, for an anchor that calls [`Self::output`].
    pub fn new(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        let formula = BoundExpr::epilogue(binder)?;
        Ok(Self::after(Head::default(), binder, &formula, grouping))
    }

    /// Like [`Self::new`], for an anchor that works in `f32` even on small integers.
    pub fn after_floats(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        Ok(Self {
            has_float_sums: has_words(binder),
            ..Self::new(binder, grouping)?
        })
    }

    /// The kernel's epilogue, for an anchor that sums floats and calls [`Self::finish`].
    pub fn with_head(binder: &mut Binder<'_>, grouping: &Grouping) -> Result<Self> {
        if has_words(binder) {
            return Self::after_floats(binder, grouping);
        }
        let (mut formula, mut head) = (BoundExpr::epilogue(binder)?, Head::default());

        while let Some(next) = formula
            .given
            .and_then(|value| head.absorb(&formula, value, grouping))
        {
            formula.given = Some(next);
        }
        Ok(Self::after(head, binder, &formula, grouping))
    }

    /// No epilogue: lanes go to a view of which every block is a strip.
    pub fn store(view: View) -> Self {
        Self {
            head: Head::default(),
            home: Some(view),
            has_float_sums: false,
            rest: None,
        }
    }

    fn after(
        head: Head,
        binder: &mut Binder<'_>,
        formula: &BoundExpr<'_>,
        grouping: &Grouping,
    ) -> Self {
        let lane = |node| ComputeType::of(formula.expr.dtype(node));
        let (home, is_done) = match (&formula.stores[..], formula.given) {
            ([(node, access)], Some(given)) if lane(*node) == lane(given) => {
                (Some(access.view(grouping)), *node == given)
            }
            _ => (None, false),
        };
        let home = home.filter(|view| ComputeType::is_native(view.dtype) && view.is_row_major());
        let rest =
            (home.is_none() || !is_done).then(|| match Requantization::find(formula, grouping) {
                Some(requantization) => Rest::Requantize(Box::new(requantization)),
                None => Rest::Interpreter(Interpreter::new(binder, formula, grouping)),
            });
        // The rest may still have to read the input whose place the output takes.
        let is_read = |view: &View| binder.inputs.iter().any(|input| input.place == view.place);
        let home = home.filter(|view| rest.is_none() || !is_read(view));
        Self {
            head,
            home,
            has_float_sums: false,
            rest,
        }
    }

    /// Where the anchor should put a block: in the output itself, or else in `spare`.
    pub fn output(&self, worker: &Worker<'_>, block: &Block, spare: Slot<()>) -> AnyMatrixPtr {
        let in_place = self
            .home
            .as_ref()
            .and_then(|view| worker.in_place(view, block));
        in_place.unwrap_or_else(|| MatrixPtr::dense(worker.scratch(spare), block.columns.len()))
    }

    /// What tiles should do with a block's sums, ending with a store to [`Self::output`].
    pub fn finish(&self, worker: &Worker<'_>, block: &Block, spare: Slot<()>) -> PostOps {
        let Head {
            bias,
            residual,
            low,
            high,
        } = &self.head;
        let strip = |view: &Option<View>| Some(worker.in_place(view.as_ref()?, block)?.cast());
        let bounds = (
            low.unwrap_or(f32::NEG_INFINITY),
            high.unwrap_or(f32::INFINITY),
        );
        PostOps {
            start: strip(bias),
            residual: strip(residual),
            clamp: low.or(*high).map(|_| bounds),
            output: self.output(worker, block, spare).cast(),
        }
    }

    /// Does the rest, once a block's values are in the strip that [`Self::output`] gave.
    ///
    /// # Safety
    /// The block must lie within the result, and no other thread may work on it.
    pub unsafe fn complete(&self, worker: &Worker<'_>, block: &Block, values: AnyMatrixPtr) {
        if self.has_float_sums {
            let values = values.cast();
            // SAFETY: the strip holds the block, and both types are as wide.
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
            match &self.rest {
                Some(Rest::Interpreter(program)) => program.run(worker, block, values),
                Some(Rest::Requantize(requantization)) => requantization.run(worker, block, values),
                None => {}
            }
        }
    }
}
