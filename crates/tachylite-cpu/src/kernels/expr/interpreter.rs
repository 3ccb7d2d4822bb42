//! A vectorised interpreter, as in numexpr: each step of an expression is one loop over a block.
//!
//! Each step leaves a matrix. That is usually a register in scratch memory, but a load of rows that
//! are already in their compute type leaves them where they are, a broadcast row is held once, and
//! a value that is about to be stored is computed straight into its destination. A value that is
//! the same everywhere is computed once for all the parts of a block.

use tachylite_ir::{NodeId, ScalarOp};

use super::bound::BoundExpr;
use super::steps::{self, Action, Step};
use crate::base::matrix::{AnyMatrixPtr, Block, MatrixPtr};
use crate::base::partition::pieces;
use crate::base::view::{Grouping, View};
use crate::elements::{self, ComputeType, apply, fill};
use crate::kernels::binder::Binder;
use crate::kernels::worker::{Slot, Worker};

/// The fewest values in a register: 4 KiB of `f32`, so that a handful stay in L1 while each
/// loop is long enough to hide the cost of choosing it.
pub const BLOCK: usize = 1024;

/// An expression with few or narrow registers has longer ones, while they fit half of a small L1.
const MAX_BLOCK: usize = 4 * BLOCK;
const REGISTER_BYTES: usize = 16 << 10;

/// The width of a block when some view is transposed. A square reads and writes whole cache lines.
const TRANSPOSED_COLUMNS: usize = 32;

/// In rows shorter than this, a uniform value is written out, so that its users have one long loop.
const SHORT_ROW: usize = 64;

/// An expression ready to run on blocks of a matrix.
pub struct Interpreter {
    steps: Vec<Step>,
    registers: Vec<Slot<()>>,
    /// Where each step's values are for the part in hand.
    values: Slot<AnyMatrixPtr>,
    /// The most values in a part, and its width if the block has enough rows.
    part_len: usize,
    part_columns: usize,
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
        let mut steps = steps::select(bound, grouping, &binder.inputs, result);
        // A register may be reused for values of any type.
        let mut sizes = vec![(0, 0); steps::allocate_registers(&mut steps)];
        for step in &steps {
            let ((widest, used), size) = (&mut sizes[step.register], step.compute_type.size());
            *widest = size.max(*widest);
            *used = if step.is_in_place() {
                *used
            } else {
                size.max(*used)
            };
        }
        let used: usize = sizes.iter().map(|(_, used)| used).sum();
        let longest =
            (REGISTER_BYTES / used.max(1)).clamp(BLOCK, MAX_BLOCK) / SHORT_ROW * SHORT_ROW;
        let (part_len, part_columns) =
            match steps.iter().flat_map(Step::views).any(View::is_transposed) {
                true => (BLOCK, TRANSPOSED_COLUMNS),
                false => (longest, longest),
            };
        let register =
            |&(widest, _): &(usize, _)| binder.scratch::<u8>(widest * part_len).untyped();
        Self {
            registers: sizes.iter().map(register).collect(),
            values: binder.scratch(steps.len()),
            steps,
            part_len,
            part_columns,
        }
    }

    /// Cuts a block into parts that fit a register, each with its corner within the block. None
    /// is wider or taller than the first.
    fn for_parts(&self, block: &Block, mut visit: impl FnMut(&Block, (usize, usize))) {
        let Block { rows, columns } = block;
        if rows.len() * columns.len() <= self.part_len {
            if !rows.is_empty() && !columns.is_empty() {
                visit(block, (0, 0));
            }
            return;
        }
        let width = (self.part_columns.max(self.part_len / rows.len())).min(columns.len());
        for part_rows in pieces(rows.clone(), self.part_len / width) {
            for part_columns in pieces(columns.clone(), width) {
                let corner = (
                    part_rows.start - rows.start,
                    part_columns.start - columns.start,
                );
                visit(&Block::new(part_rows.clone(), part_columns), corner);
            }
        }
    }

    /// Performs the stores of a block. `given` holds the block's values of the expression's given
    /// node.
    ///
    /// # Safety
    /// The block must lie within the matrix, and no other thread may store to it.
    pub unsafe fn run(&self, worker: &Worker<'_>, block: &Block, given: AnyMatrixPtr) {
        self.for_parts(block, |part, corner| {
            // SAFETY: the part is within the block, and fits a register.
            unsafe { self.run_part(worker, part, given, corner, None) };
        });
    }

    /// Whether every block of a prologue can be read where it lies.
    pub fn is_in_place(&self) -> bool {
        matches!(&self.steps[..], [step] if step.is_in_place())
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
    /// The block must lie within the matrix. `buffer` must have room for it, unless the prologue
    /// [is in place](Self::is_in_place).
    pub unsafe fn evaluate(
        &self,
        worker: &Worker<'_>,
        block: &Block,
        buffer: Slot<()>,
    ) -> AnyMatrixPtr {
        if let Some(matrix) = self.in_place(worker, block) {
            return matrix;
        }
        let size = self.steps[self.steps.len() - 1].compute_type.size();
        let output = MatrixPtr::dense(worker.scratch(buffer), block.columns.len());
        self.for_parts(block, |part, corner| {
            let output = output.skip(corner.0, corner.1, size);
            // SAFETY: the part is within the block, and fits a register.
            unsafe { self.run_part(worker, part, output, corner, Some(output)) };
        });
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
        let bytes = |view: &View| MatrixPtr {
            start: (view.address(worker.base(view.place), part.rows.start, part.columns.start))
                .cast(),
            stride: view.rows.inner_stride(),
        };
        for (position, step) in self.steps.iter().enumerate() {
            if step.is_uniform && corner != (0, 0) {
                continue;
            }
            let destination = match step.stores.first() {
                Some(store) => worker.in_place(store, part),
                None => result.filter(|_| position + 1 == self.steps.len()),
            };
            // Rows that are all alike are made once, unless they are wanted somewhere.
            let has_one_row = match &step.action {
                _ if step.is_uniform => part.columns.len() >= SHORT_ROW,
                Action::Constant(_) => true,
                Action::Load(view) | Action::Index(view) => {
                    view.rows.inner_stride() == 0 && view.rows.is_run(&part.rows)
                }
                _ => false,
            };
            let register = worker.scratch(self.registers[step.register]);
            let (output, computed) = match destination {
                Some(destination) => (destination, part),
                None if has_one_row => (MatrixPtr::dense(register, 0), first_row),
                None => (MatrixPtr::dense(register, part.columns.len()), part),
            };
            let extent = computed.extent();
            // SAFETY: every matrix holds the part in the compute type of its step, operands were
            // computed by earlier steps, and binding checked that the views lie within their
            // buffers.
            unsafe {
                let operands = match step.operands {
                    Some([x, y, z]) => [*values.add(x), *values.add(y), *values.add(z)],
                    None => [output; 3],
                };
                let mut value = output;
                match &step.action {
                    Action::Given => {
                        value = given.skip(corner.0, corner.1, step.compute_type.size())
                    }
                    Action::Constant(constant) => fill(*constant, output, extent),
                    Action::Load(view) => match worker.in_place(view, part) {
                        Some(matrix) if destination.is_none() => value = matrix,
                        _ => elements::load(
                            microkernels,
                            view,
                            worker.base(view.place),
                            computed,
                            output,
                        ),
                    },
                    Action::Dequantize(view, dequantizer) => {
                        let (codes, dequantizer) = (bytes(view), Some(*dequantizer));
                        let extent = extent.flattened([codes.stride, output.stride]);
                        microkernels.load_bytes(
                            view.dtype,
                            dequantizer,
                            codes,
                            output.cast(),
                            extent,
                        );
                    }
                    Action::Quantize(view, quantizer) => {
                        let (codes, reals) = (bytes(view), operands[0].cast());
                        let extent = extent.flattened([codes.stride, reals.stride]);
                        microkernels.store_bytes(Some(*quantizer), reals, codes, extent);
                    }
                    Action::Index(view) if step.compute_type == ComputeType::I32 => {
                        elements::offsets::<i32>(microkernels, view, computed, output.cast());
                    }
                    Action::Index(view) => {
                        elements::offsets::<i64>(microkernels, view, computed, output.cast());
                    }
                    Action::Map(function) => {
                        let strides = operands.iter().chain([&output]).map(|matrix| matrix.stride);
                        let (floats, extent) =
                            (operands.map(MatrixPtr::cast), extent.flattened(strides));
                        microkernels.map(*function, floats, output.cast(), extent);
                    }
                    Action::Check(checker) => {
                        let dtype = step.compute_type.dtype();
                        checker.run(worker, dtype, operands[0], extent);
                        apply(
                            microkernels,
                            (ScalarOp::Cast(dtype), dtype),
                            operands,
                            output,
                            extent,
                        );
                    }
                    Action::Threshold(threshold) => threshold.run(worker, computed, output.cast()),
                    Action::Apply(op) => apply(microkernels, *op, operands, output, extent),
                }
                *values.add(position) = value;
                let is_stored = destination.is_some_and(|matrix| matrix.start == value.start);
                for store in step.stores.iter().skip(usize::from(is_stored)) {
                    elements::store(microkernels, store, worker.base(store.place), part, value);
                }
            }
        }
    }
}
