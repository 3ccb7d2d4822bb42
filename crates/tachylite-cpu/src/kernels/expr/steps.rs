//! Instruction selection and register allocation: from an expression to the interpreter's steps.

use tachylite_ir::{DType, Node, NodeId, Scalar, ScalarOp};

use super::bound::BoundExpr;
use super::check::Checker;
use super::peephole;
use super::threshold::Threshold;
use crate::base::view::{Grouping, View};
use crate::elements::ComputeType;
use crate::kernels::binder::Buffer;
use crate::microkernels::{Dequantizer, Quantizer, VectorOp};

pub(super) enum Action {
    Given,
    Constant(Scalar),
    Load(View),
    /// A load of row-major bytes, straight to floats.
    Dequantize(View, Dequantizer),
    /// A store of row-major bytes, straight from floats. It leaves no value.
    Quantize(View, Quantizer),
    /// Offsets, as `i32` or `i64`.
    Index(View),
    /// An operator with the type of its last operand.
    Apply((ScalarOp, DType)),
    Map(VectorOp),
    Check(Box<Checker>),
    Threshold(Box<Threshold>),
}

pub(super) struct Step {
    pub action: Action,
    pub compute_type: ComputeType,
    /// The positions of the steps that it reads. The last is repeated if there are only one or two.
    pub operands: Option<[usize; 3]>,
    pub stores: Vec<View>,
    /// Whether it leaves one number everywhere, in a register that no other step uses.
    pub is_uniform: bool,
    pub register: usize,
}

impl Step {
    fn new(action: Action, dtype: DType, operands: Option<[usize; 3]>) -> Self {
        Self {
            action,
            compute_type: ComputeType::of(dtype),
            operands,
            stores: Vec::new(),
            is_uniform: false,
            register: 0,
        }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let load = match &self.action {
            Action::Load(view) => Some(view),
            _ => None,
        };
        load.into_iter().chain(&self.stores)
    }

    /// Whether its values are always in memory of their own, and never in its register.
    pub fn is_in_place(&self) -> bool {
        let is_direct = |view: &View| ComputeType::is_native(view.dtype) && view.is_row_major();
        matches!(self.action, Action::Given | Action::Quantize(..)) || self.views().any(is_direct)
    }
}

/// The steps that perform an expression's stores, and leave `result` in the last of them.
pub(super) fn select(
    bound: &BoundExpr<'_>,
    grouping: &Grouping,
    inputs: &[Buffer],
    result: Option<NodeId>,
) -> Vec<Step> {
    let superinstructions = peephole::recognize(bound);
    let mut is_read = vec![false; bound.expr.len()];
    let operands = bound.expr.iter().flat_map(|(id, ..)| bound.operands(id));
    for node in operands.chain(&result) {
        is_read[node.index()] = true;
    }
    let has_bytes = |view: &View| view.dtype.bits() == 8 && view.is_row_major();
    // For each node, the position of the step that leaves its values.
    let (mut steps, mut positions) = (Vec::<Step>::new(), Vec::<usize>::new());
    for (id, node, dtype) in bound.expr.iter() {
        let (superinstruction, is_read) = (&superinstructions[id.index()], is_read[id.index()]);
        let nodes = (superinstruction.as_ref()).map_or(bound.operands(id), |(_, nodes)| nodes);
        let mut operands: Option<[usize; 3]> = (nodes.last())
            .map(|last| std::array::from_fn(|at| positions[nodes.get(at).unwrap_or(last).index()]));
        let stores = bound.stores.iter().filter(|(node, _)| *node == id);
        let mut stores = Vec::from_iter(stores.map(|(_, access)| access.view(grouping)));
        let read = (bound.reads[id.index()].as_ref()).map(|access| access.view(grouping));
        let action = match (superinstruction, node, read, operands) {
            (Some((VectorOp::Dequantize(dequantizer), _)), _, _, Some([codes, ..]))
                if let Action::Load(view) = &steps[codes].action
                    && has_bytes(view) =>
            {
                operands = None;
                Action::Dequantize(view.clone(), *dequantizer)
            }
            (Some((VectorOp::Quantize(quantizer), _)), ..)
                if !is_read && matches!(&stores[..], [view] if has_bytes(view)) =>
            {
                Action::Quantize(stores.remove(0), *quantizer)
            }
            (Some((function, _)), ..) => Action::Map(*function),
            _ if let Some(threshold) = Threshold::find(bound, grouping, inputs, id) => {
                operands = None;
                Action::Threshold(Box::new(threshold))
            }
            // A cast needs no step if it changes no value, or only as its stores do.
            (_, Node::Apply(ScalarOp::Cast(_), _), _, Some([source, ..]))
                if steps[source].compute_type == ComputeType::of(dtype)
                    && (ComputeType::holds_all(dtype)
                        || !is_read && stores.iter().all(|view| view.dtype == dtype)) =>
            {
                steps[source].stores.append(&mut stores);
                positions.push(source);
                continue;
            }
            (_, Node::Apply(op, _), _, Some(_)) => {
                Action::Apply((*op, bound.expr.dtype(nodes[nodes.len() - 1])))
            }
            (.., Some(_)) if let Some(checker) = &bound.checkers[id.index()] => {
                Action::Check(Box::new(checker.clone()))
            }
            (_, Node::Constant(value), ..) => Action::Constant(*value),
            (_, Node::Index(_), Some(view), _) if matches!(dtype, DType::I32 | DType::I64) => {
                Action::Index(view)
            }
            (_, Node::Index(_), Some(view), _) => {
                operands = Some([steps.len(); 3]);
                steps.push(Step::new(Action::Index(view), DType::I64, None));
                Action::Apply((ScalarOp::Cast(dtype), DType::I64))
            }
            (_, _, Some(view), _) => Action::Load(view),
            _ => Action::Given,
        };
        positions.push(steps.len());
        steps.push(Step {
            stores,
            ..Step::new(action, dtype, operands)
        });
    }
    without_dead_steps(steps, result.map(|node| positions[node.index()]))
}

fn without_dead_steps(mut steps: Vec<Step>, result: Option<usize>) -> Vec<Step> {
    let mut is_live = vec![false; steps.len()];
    for (position, step) in steps.iter().enumerate().rev() {
        let is_stored = !step.stores.is_empty() || matches!(step.action, Action::Quantize(..));
        is_live[position] |= is_stored || result == Some(position);
        if is_live[position] {
            (step.operands.iter().flatten()).for_each(|&operand| is_live[operand] = true);
        }
    }
    let (mut positions, mut kept) = (Vec::with_capacity(steps.len()), 0);
    steps.retain_mut(|step| {
        let is_live = is_live[positions.len()];
        positions.push(kept);
        kept += usize::from(is_live);
        step.operands = (step.operands).map(|operands| operands.map(|at| positions[at]));
        is_live
    });
    steps
}

/// Finds the uniform steps and gives each step a register. Returns the number of registers.
pub(super) fn allocate_registers(steps: &mut [Step]) -> usize {
    let mut last_uses = Vec::from_iter(0..steps.len());
    for (position, step) in steps.iter().enumerate() {
        (step.operands.iter().flatten()).for_each(|&operand| last_uses[operand] = position);
    }
    let (mut registers, mut free) = (0, Vec::new());
    for position in 0..steps.len() {
        let step = &steps[position];
        let is_uniform = match &step.action {
            Action::Constant(_) => true,
            Action::Load(view) => view.rows.stride() == Some(0) && view.columns.stride() == Some(0),
            Action::Apply(_) | Action::Map(_) => {
                (step.operands.iter().flatten()).all(|&operand| steps[operand].is_uniform)
            }
            _ => false,
        };
        // What is stored, or is a prologue's result, is wanted for every part of a block.
        let is_uniform = is_uniform && step.stores.is_empty() && position + 1 < steps.len();
        let reused = if is_uniform { None } else { free.pop() };
        steps[position].is_uniform = is_uniform;
        steps[position].register = reused.unwrap_or(registers);
        registers += usize::from(reused.is_none());
        // Registers are freed only now, so that no step overwrites its own operand.
        let dead = (0..=position).filter(|&at| last_uses[at] == position && !steps[at].is_uniform);
        free.extend(dead.map(|at| steps[at].register));
    }
    registers
}
