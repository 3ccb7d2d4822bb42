//! What a kernel module is given: the fused kernel, the device, and the sizes to choose tiles for.

use tachylite_ir::{
    Constant, DType, Dim, Expr, Fused, Layout, Node, Op, Operand, Result, Sizes, error,
};
use tachylite_target::{Buffer, Kernel};

use super::FragmentLayout;
use crate::driver::Hardware;
use crate::link::{Emitter, Template};

/// Threads per compute unit that it takes to hide the latency of memory.
const SATURATING_THREADS: usize = 1024;

/// A kernel that is being linked.
#[derive(Clone, Copy)]
pub(crate) struct KernelContext<'a> {
    pub kernel: &'a Kernel,
    pub fused: &'a Fused,
    /// The kernels of its step, which run at the same time.
    pub concurrent: &'a [Kernel],
    pub hardware: &'a Hardware,
    pub fragment_layout: Option<&'a FragmentLayout>,
    pub sizes: &'a Sizes,
    /// Which of the candidate tilings to take, counted from the one that is expected to be fastest.
    pub tiling_rank: usize,
    /// The scratch bytes that would hardly add to the module's memory.
    pub scratch_budget: usize,
    /// Whether a tensor is too large for 32-bit offsets.
    pub needs_64_bit_offsets: bool,
}

impl<'a> KernelContext<'a> {
    pub fn emitter(self, template: &'static Template) -> Emitter<'a> {
        self.emitter_reading(template, &self.kernel.inputs)
    }

    /// As [`Self::emitter`], with other inputs than the kernel's own.
    pub fn emitter_reading(self, template: &'static Template, inputs: &[Buffer]) -> Emitter<'a> {
        Emitter::new(template, inputs, &self.kernel.outputs, self.hardware)
            .with_64_bit_offsets(self.needs_64_bit_offsets)
    }

    /// The candidate at `tiling_rank`, or else the last. Candidates come best first.
    pub fn choose<Tiling>(self, candidates: impl IntoIterator<Item = Tiling>) -> Result<Tiling> {
        let chosen = candidates.into_iter().take(self.tiling_rank + 1).last();
        chosen.ok_or_else(|| {
            error!(
                Unsupported,
                "no tile of {} fits the device",
                self.fused.name()
            )
        })
    }

    /// The value of a dim to choose tiles for, at least 1.
    pub fn estimate(self, dim: &Dim) -> usize {
        let size = dim.evaluate(self.sizes).unwrap_or(1);
        size.clamp(1, i32::MAX.into()) as usize
    }

    /// How many threads keep the whole device busy.
    pub fn saturating_threads(self) -> usize {
        self.hardware.compute_units as usize * SATURATING_THREADS
    }

    /// The widest vector that a thread should take: 16 bytes of the widest type that it moves.
    pub fn max_vector_width(self) -> usize {
        // A gather reads one index for a whole vector.
        let is_gather = matches!(self.fused.anchor, Some(Op::Gather { .. }));
        let exprs = self.fused.exprs().enumerate();
        let exprs = exprs.filter(|&(position, _)| !(is_gather && position == 1));
        let nodes = exprs.flat_map(|(_, expr)| expr.iter());
        let loads = nodes.filter(|(_, node, _)| matches!(node, Node::Load { .. }));
        let stores = self.fused.stores.iter().map(|store| store.ty.dtype);
        let dtypes = loads.map(|(_, _, dtype)| dtype).chain(stores);
        128 / dtypes.map(DType::bits).max().unwrap_or(32)
    }

    /// The vector width of a kernel whose result does not depend on it.
    pub fn preferred_vector_width(self) -> usize {
        match (self.hardware.vector_width, self.max_vector_width()) {
            (Some(width), widest @ ..=2) => width.min(widest),
            (width, widest) => width.unwrap_or(widest),
        }
    }

    /// The types of the first two operands.
    pub fn operand_types(self) -> [DType; 2] {
        [0, 1].map(|position| self.fused.operands[position].dtype())
    }

    /// Whether a GEMM's operands and accumulators have at most 32 bits.
    pub fn fits_32_bits(self, accumulator: DType) -> bool {
        let mut dtypes = self.operand_types().into_iter().chain([accumulator]);
        dtypes.all(|dtype| dtype.bits() <= 32)
    }

    /// Whether a GEMM could use the dot product of four 8-bit integers.
    pub fn has_dot_products(self, accumulator: DType) -> bool {
        self.hardware.dot_products
            && self.fits_32_bits(accumulator)
            && self.operand_types().map(DType::bits) == [8, 8]
    }

    /// The constant that an operand loads whole and unchanged, if it does.
    pub fn weight(self, operand: &Operand) -> Option<Constant> {
        let (input, layout) = operand.expr.as_load()?;
        let Buffer::Constant(constant) = &self.kernel.inputs[input] else {
            return None;
        };
        let is_whole =
            layout.is_contiguous() && constant.ty().shape.count() == operand.shape.count();
        match is_whole {
            false => None,
            true if constant.ty().shape == operand.shape => Some(constant.clone()),
            true => Constant::lazy(Op::Reshape(operand.shape.clone()), vec![constant.clone()]).ok(),
        }
    }

    /// A weight rearranged by `op`, and the operand that loads it from [`Emitter::with_weights`].
    pub fn rearrange(self, weight: Constant, op: Op) -> Result<(Constant, Operand)> {
        let weight = Constant::lazy(op, vec![weight])?;
        let shape = weight.ty().shape.clone();
        let mut expr = Expr::default();
        expr.load(
            self.kernel.inputs.len(),
            Layout::contiguous(&shape),
            weight.dtype(),
        );
        Ok((weight, Operand { shape, expr }))
    }
}
