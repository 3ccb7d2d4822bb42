//! A vectorised interpreter, as in numexpr: each step of an expression is one loop over a block.
//!
//! Each step leaves a matrix. That is usually a register in scratch memory, but a load of rows that
//! are already in their compute type leaves them where they are, a broadcast row is held once, and
//! a value that is about to be stored is computed straight into its destination. A value that is
//! the same everywhere is computed once for all the parts of a block.

use tachylite_ir::{DType, Node, NodeId, Scalar, ScalarOp};

use super::bound::BoundExpr;
use super::check::Checker;
use super::peephole::{self, Superinstruction};
use crate::base::matrix::{AnyMatrixPtr, Block, MatrixPtr};
use crate::base::partition::pieces;
use crate::base::view::{Grouping, View};
use crate::elements::{self, ComputeType, apply, fill};
use crate::kernels::binder::Binder;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::VectorOp;

/// The values in a register: 4 KiB of `f32`, so that a handful stay in L1 while each
/// loop is long enough to hide the cost of choosing it.
pub const BLOCK: usize = 1024;

/// The width of a block when some view is transposed. A square reads and writes whole cache lines.
const TRANSPOSED_COLUMNS: usize = 32;

/// For each node, the last that uses it; itself if it is only stored; `None` if it is unneeded.
fn last_uses(
    bound: &BoundExpr<'_>,
    result: Option<NodeId>,
    superinstructions: &[Option<Superinstruction>],
) -> Vec<Option<NodeId>> {
    let mut last_uses = vec![None; bound.expr.len()];
    let kept = |node| Some(node) == result || bound.stores.iter().any(|store| store.0 == node);
    for (node, ..) in bound.expr.iter().rev() {
        if kept(node) {
            last_uses[node.index()].get_or_insert(node);
        }
        if last_uses[node.index()].is_some() {
            let superinstruction = superinstructions[node.index()].as_ref();
            for operand in superinstruction.map_or(bound.operands(node), |(_, operands)| operands) {
                last_uses[operand.index()].get_or_insert(node);
            }
        }
    }
    last_uses
}

enum Action {
    Given,
    Constant(Scalar),
    Load(View),
    Index(View),
    /// An operator with the type of its last operand, and the nodes it reads.
    Apply((ScalarOp, DType), [usize; 3]),
    Map(VectorOp, [usize; 3]),
    Check(Box<Checker>, usize),
}

struct Step {
    node: usize,
    dtype: DType,
    action: Action,
    register: Slot<()>,
    stores: Vec<View>,
    /// Whether it leaves one row of one number, in a register that no other step uses.
    is_uniform: bool,
}

impl Action {
    fn is_uniform(&self, earlier: &[Step]) -> bool {
        match self {
            Self::Constant(_) => true,
            Self::Load(view) => view.rows.stride() == Some(0) && view.columns.stride() == Some(0),
            Self::Apply(_, nodes) | Self::Map(_, nodes) => {
                (earlier.iter()).all(|step| step.is_uniform || !nodes.contains(&step.node))
            }
            Self::Given | Self::Index(_) | Self::Check(..) => false,
        }
    }
}

impl Step {
    fn views(&self) -> impl Iterator<Item = &View> {
        let load = match &self.action {
            Action::Load(view) => Some(view),
            _ => None,
        };
        load.into_iter().chain(&self.stores)
    }
}

/// An expression ready to run on blocks of a matrix.
pub struct Interpreter {
    steps: Vec<Step>,
    /// Where each node's values are for the block in hand.
    values: Slot<AnyMatrixPtr>,
    block_columns: usize,
}

impl Interpreter {
    /// The interpreter that performs the expression's stores.
    pub fn new(binder: &mut Binder<'_>, bound: &BoundExpr<'_>, grouping: &Grouping) -> Self {
        Self::build(binder, bound, grouping, None)
    }

    /// The interpreter whose last node is read with [`Self::evaluate`].
    pub fn prologue(binder: &mut Binder<'_>, bound: &BoundExpr<'_>, grouping: &Grouping) -> Self {
        Self::build(binder, bound, grouping, Some(bound.expr.last()))
    }

    fn build(
        binder: &mut Binder<'_>,
        bound: &BoundExpr<'_>,
        grouping: &Grouping,
        result: Option<NodeId>,
    ) -> Self {
        let superinstructions = peephole::recognize(bound);
        let last_uses = last_uses(bound, result, &superinstructions);
        let (mut steps, mut free) = (Vec::<Step>::new(), Vec::new());
        for (id, node, dtype) in bound.expr.iter() {
            if last_uses[id.index()].is_none() {
                continue;
            }
            let read = bound.reads[id.index()]
                .as_ref()
                .map(|access| access.view(grouping));
            let operands = bound.operands(id);
            let action = match (node, read, operands) {
                _ if let Some((function, nodes)) = superinstructions[id.index()] => {
                    Action::Map(function, nodes.map(NodeId::index))
                }
                (Node::Apply(op, _), _, [.., last]) => {
                    let nodes = std::array::from_fn(|at| operands.get(at).unwrap_or(last).index());
                    Action::Apply((*op, bound.expr.dtype(*last)), nodes)
                }
                (_, _, [operand]) if let Some(checker) = &bound.checkers[id.index()] => {
                    Action::Check(Box::new(checker.clone()), operand.index())
                }
                (Node::Constant(value), ..) => Action::Constant(*value),
                (Node::Index(_), Some(view), _) => Action::Index(view),
                (_, Some(view), _) => Action::Load(view),
                _ => Action::Given,
            };
            let stores = bound.stores.iter().filter(|(node, _)| *node == id);
            let stores = Vec::from_iter(stores.map(|(_, access)| access.view(grouping)));
            let is_uniform = stores.is_empty() && result != Some(id) && action.is_uniform(&steps);
            let reused = if is_uniform { None } else { free.pop() };
            steps.push(Step {
                node: id.index(),
                dtype,
                action,
                // A register may be reused for values of any type.
                register: reused.unwrap_or_else(|| binder.values(DType::F64, BLOCK)),
                stores,
                is_uniform,
            });
            // Registers are freed only now, so that no step overwrites an operand that is narrower.
            let dead = steps.iter().filter(|step| last_uses[step.node] == Some(id));
            free.extend(
                dead.filter(|step| !step.is_uniform)
                    .map(|step| step.register),
            );
        }
        let transposed = steps.iter().flat_map(Step::views).any(View::is_transposed);
        Self {
            steps,
            values: binder.scratch(bound.expr.len()),
            block_columns: if transposed {
                TRANSPOSED_COLUMNS
            } else {
                BLOCK
            },
        }
    }

    /// Cuts a block into parts that fit a register, each with its corner within the block. None
    /// is wider than the first.
    fn parts(&self, block: &Block) -> impl Iterator<Item = (Block, (usize, usize))> {
        let Block { rows, columns } = block.clone();
        let width = self
            .block_columns
            .max(BLOCK / rows.len().max(1))
            .min(columns.len())
            .max(1);
        pieces(rows.clone(), BLOCK / width).flat_map(move |part_rows| {
            let (top, left) = (part_rows.start - rows.start, columns.start);
            pieces(columns.clone(), width).map(move |part| {
                (
                    Block::new(part_rows.clone(), part.clone()),
                    (top, part.start - left),
                )
            })
        })
    }

    /// Performs the stores of a block. `given` holds the block's values of the expression's given
    /// node.
    ///
    /// # Safety
    /// The block must lie within the matrix, and no other thread may store to it.
    pub unsafe fn run(&self, worker: &Worker<'_>, block: &Block, given: AnyMatrixPtr) {
        for (part, corner) in self.parts(block) {
            // SAFETY: the part is within the block, and fits a register.
            unsafe { self.run_part(worker, &part, given, corner, None) };
        }
    }

    /// The values of a prologue over a block, if they can be read where they lie.
    pub fn in_place(&self, worker: &Worker<'_>, block: &Block) -> Option<AnyMatrixPtr> {
        match &self.steps.last()?.action {
            Action::Load(view) => worker.in_place(view, block),
            _ => None,
        }
    }

    /// The values of a prologue over a block: where they lie if they can be read there, and else
    /// computed into `buffer`.
    ///
    /// # Safety
    /// The block must lie within the matrix, and `buffer` must have room for it.
    pub unsafe fn evaluate(
        &self,
        worker: &Worker<'_>,
        block: &Block,
        buffer: Slot<()>,
    ) -> AnyMatrixPtr {
        if let Some(matrix) = self.in_place(worker, block) {
            return matrix;
        }
        let last = &self.steps[self.steps.len() - 1];
        let output = MatrixPtr::dense(worker.scratch(buffer), block.columns.len());
        for (part, corner) in self.parts(block) {
            let output = output.skip(corner.0, corner.1, ComputeType::of(last.dtype).size());
            // SAFETY: the part is within the block, and fits a register.
            unsafe { self.run_part(worker, &part, output, corner, Some(output)) };
        }
        output
    }

    /// # Safety
    /// The part must lie within the matrix and fit a register. `given`, from `corner` on, and
    /// `result`, which receives the last step, must hold it. The block's first part must have run.
    unsafe fn run_part(
        &self,
        worker: &Worker<'_>,
        part: &Block,
        given: AnyMatrixPtr,
        corner: (usize, usize),
        result: Option<AnyMatrixPtr>,
    ) {
        let (microkernels, values) = (worker.microkernels, worker.scratch(self.values));
        let first_row = &Block::new(part.rows.start..part.rows.start + 1, part.columns.clone());
        for (position, step) in self.steps.iter().enumerate() {
            let (part, stride) = match step.is_uniform {
                true if corner != (0, 0) => continue,
                true => (first_row, 0),
                false => (part, part.columns.len()),
            };
            let extent = part.extent();
            let register = MatrixPtr::dense(worker.scratch(step.register), stride);
            let destination = match step.stores.first() {
                Some(store) => worker.in_place(store, part),
                None => result.filter(|_| position + 1 == self.steps.len()),
            };
            let output = destination.unwrap_or(register);
            // Rows that are all alike are made once, unless they are wanted somewhere.
            let (alike, alike_part) = match destination {
                Some(_) => (output, part),
                None => (MatrixPtr::dense(register.start, 0), first_row),
            };
            // SAFETY: every matrix holds the part in the compute type of its node, operands were
            // computed by earlier steps, and binding checked that the views lie within their
            // buffers.
            unsafe {
                let value = match &step.action {
                    Action::Given => {
                        given.skip(corner.0, corner.1, ComputeType::of(step.dtype).size())
                    }
                    Action::Constant(value) => {
                        fill(*value, alike, alike_part.extent());
                        alike
                    }
                    Action::Load(view) => {
                        let in_place = worker
                            .in_place(view, part)
                            .filter(|_| destination.is_none());
                        in_place.unwrap_or_else(|| {
                            let repeats =
                                view.rows.inner_stride() == 0 && view.rows.is_run(&part.rows);
                            let (loaded, part) = if repeats {
                                (alike, alike_part)
                            } else {
                                (output, part)
                            };
                            elements::load(
                                microkernels,
                                view,
                                worker.base(view.place),
                                part,
                                loaded,
                            );
                            loaded
                        })
                    }
                    Action::Index(view) => {
                        let mut offsets = [0_i64; BLOCK];
                        let offsets = MatrixPtr::dense(offsets.as_mut_ptr(), extent.columns);
                        elements::offsets(view, part, offsets);
                        let op = (ScalarOp::Cast(step.dtype), DType::I64);
                        apply(microkernels, op, [offsets.cast(); 3], output, extent);
                        output
                    }
                    Action::Map(function, nodes) => {
                        let operands = nodes.map(|node| (*values.add(node)).cast());
                        let strides = operands
                            .iter()
                            .map(|matrix| matrix.stride)
                            .chain([output.stride]);
                        microkernels.map(
                            *function,
                            operands,
                            output.cast(),
                            extent.flattened(strides),
                        );
                        output
                    }
                    Action::Check(checker, node) => {
                        let (operand, copy) = (*values.add(*node), ScalarOp::Cast(step.dtype));
                        checker.run(worker.frame, step.dtype, operand, extent);
                        apply(
                            microkernels,
                            (copy, step.dtype),
                            [operand; 3],
                            output,
                            extent,
                        );
                        output
                    }
                    Action::Apply(op, nodes) => {
                        apply(
                            microkernels,
                            *op,
                            nodes.map(|node| *values.add(node)),
                            output,
                            extent,
                        );
                        output
                    }
                };
                *values.add(step.node) = value;
                let is_stored = destination.is_some_and(|matrix| matrix.start == value.start);
                for store in step.stores.iter().skip(usize::from(is_stored)) {
                    elements::store(microkernels, store, worker.base(store.place), part, value);
                }
            }
        }
    }
}
