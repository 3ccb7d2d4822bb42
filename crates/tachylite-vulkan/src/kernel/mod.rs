//! One family of kernels per module: each picks a shader and its tiles, and fills its hooks.
//!
//! Tiles come from the kernel's shape and the device's properties alone. Sizes steer that choice,
//! but a linked kernel is right for any.

mod attention;
mod cooperative_group;
mod depthwise_conv;
mod elementwise;
mod fragment_layout;
mod gemm;
mod limits;
mod multiply_add;
mod reduce;
mod scan;
mod scatter;
mod softmax_norm;
mod sort;
mod weight;

use std::ops::Range;

use tachylite_ir::{
    Constant, DType, Dim, Expr, Fused, Layout, Node, Op, Operand, Result, Sizes, bail, error,
};
use tachylite_target::{Buffer, Kernel};

use crate::driver::Hardware;
use crate::link::{Emitter, Linked, Template};
pub(crate) use fragment_layout::FragmentLayout;
pub(crate) use gemm::CodeBits;
pub(crate) use limits::supports;
pub(crate) use weight::Weight;

/// Threads in a workgroup that has no tile to go by. Every device allows this many.
const DEFAULT_THREADS: usize = 128;

/// Threads per compute unit that it takes to hide the latency of memory.
const SATURATING_THREADS: usize = 1024;

/// A kernel, and what its tiles are chosen for.
#[derive(Clone, Copy)]
pub(crate) struct KernelContext<'a> {
    pub kernel: &'a Kernel,
    pub fused: &'a Fused,
    pub hardware: &'a Hardware,
    pub fragment_layout: Option<&'a FragmentLayout>,
    pub code_bits: &'a CodeBits,
    pub sizes: &'a Sizes,
    /// How many of the tilings that are expected to be fastest to pass over.
    pub rank: usize,
    /// The scratch bytes that would hardly add to the module's memory.
    pub scratch_room: usize,
    /// Whether a tensor is too large for 32-bit offsets.
    pub is_wide: bool,
}

/// The type of the right operand, if a kernel could make use of [`KernelContext::fragment_layout`].
pub(crate) fn fragment_layout_wanted(fused: &Fused) -> Option<DType> {
    let multiplies = matches!(
        fused.anchor,
        Some(Op::MatMul { .. } | Op::Conv(_) | Op::Attention(_))
    );
    multiplies.then(|| fused.operands[1].dtype())
}

/// Makes a fused kernel into shaders, to be run one after the other. Most kernels need only one.
pub(crate) fn link(context: KernelContext) -> Result<Vec<Linked>> {
    let only = match &context.fused.anchor {
        None => elementwise::elementwise(context),
        Some(Op::Gather { axis }) => elementwise::gather(context, *axis),
        Some(Op::Concat { axis }) => elementwise::concat(context, *axis),
        Some(Op::Pad { padding, value }) => elementwise::pad(context, padding, *value),
        Some(Op::Reduce { reduction, axes }) => return reduce::reduce(context, *reduction, axes),
        Some(Op::WindowReduce { reduction, windows }) => {
            return reduce::pool(context, *reduction, windows);
        }
        Some(Op::BitCast(dtype)) => elementwise::bit_cast(context, *dtype),
        Some(Op::Scan { reduction }) => return scan::link(context, *reduction),
        Some(Op::Scatter { combine }) => return scatter::link(context, *combine),
        Some(Op::TopK { largest, .. }) => return sort::top_k(context, *largest),
        Some(Op::NonMaxSuppression) => return sort::suppress(context),
        Some(Op::Softmax) => softmax_norm::softmax(context),
        Some(Op::Normalize { norm, epsilon }) => softmax_norm::normalize(context, *norm, *epsilon),
        Some(Op::Attention(attention)) => attention::link(context, attention),
        Some(Op::MatMul { accumulator }) => return gemm::matmul(context, *accumulator),
        Some(Op::Conv(conv)) if depthwise_conv::suits(context, conv) => {
            depthwise_conv::link(context, conv)
        }
        Some(Op::Conv(conv)) => return gemm::conv(context, conv),
        Some(other) => bail!(Internal, "{} is not an anchor", other.name()),
    };
    Ok(vec![only?])
}

impl<'a> KernelContext<'a> {
    fn emitter(self, template: &'static Template) -> Emitter<'a> {
        Emitter::new(
            template,
            &self.kernel.inputs,
            &self.kernel.outputs,
            self.hardware,
        )
        .with_wide_indices(self.is_wide)
    }

    /// The tiling of this job's rank among candidates that come best first, or else the last.
    fn choose<Tiling>(self, candidates: impl IntoIterator<Item = Tiling>) -> Result<Tiling> {
        let chosen = candidates.into_iter().take(self.rank + 1).last();
        chosen.ok_or_else(|| {
            error!(
                Unsupported,
                "no tile of {} fits the device",
                self.fused.name()
            )
        })
    }

    /// A size to tune for, at least 1.
    fn estimate(self, dim: &Dim) -> usize {
        let size = dim.evaluate(self.sizes).unwrap_or(1);
        size.clamp(1, i32::MAX.into()) as usize
    }

    /// How many threads keep the whole device busy.
    fn saturating_threads(self) -> usize {
        self.hardware.compute_units as usize * SATURATING_THREADS
    }

    /// The most lanes that one thread should take: 16 bytes of the widest type that it moves.
    fn max_vector_width(self) -> usize {
        // The indices of a gather are read one for all lanes.
        let is_gather = matches!(self.fused.anchor, Some(Op::Gather { .. }));
        let exprs = self.fused.exprs().enumerate();
        let exprs = exprs.filter(|&(position, _)| !(is_gather && position == 1));
        let nodes = exprs.flat_map(|(_, expr)| expr.iter());
        let loads = nodes.filter(|(_, node, _)| matches!(node, Node::Load { .. }));
        let stores = self.fused.stores.iter().map(|store| store.ty.dtype);
        let dtypes = loads.map(|(_, _, dtype)| dtype).chain(stores);
        128 / dtypes.map(DType::bits).max().unwrap_or(32)
    }

    /// The lanes of a kernel in which their number has no effect on the result.
    fn preferred_vector_width(self) -> usize {
        match (self.hardware.vector_width, self.max_vector_width()) {
            (Some(width), widest @ ..=2) => width.min(widest),
            (width, widest) => width.unwrap_or(widest),
        }
    }

    /// The types of a product's two operands.
    fn operand_types(self) -> [DType; 2] {
        [0, 1].map(|position| self.fused.operands[position].dtype())
    }

    /// Whether a product's operands and sums each fit a word.
    fn fits_32_bits(self, accumulator: DType) -> bool {
        let mut dtypes = self.operand_types().into_iter().chain([accumulator]);
        dtypes.all(|dtype| dtype.bits() <= 32)
    }

    /// Whether a product could take four bytes of each operand at a time.
    fn has_dot_products(self, accumulator: DType) -> bool {
        self.hardware.dot_products
            && self.fits_32_bits(accumulator)
            && self.operand_types().map(DType::bits) == [8, 8]
    }

    /// The weight that an operand is, if it is one and nothing else.
    fn weight(self, operand: &Operand) -> Option<Constant> {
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
    fn rearrange(self, weight: Constant, op: Op) -> Result<(Constant, Operand)> {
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

/// Runs of neighbouring axes, as [`Layout::regroup`] takes them.
fn groups(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Vec<usize>> {
    ranges.into_iter().map(Vec::from_iter).collect()
}

/// An operand's prologue, with each group of its axes merged into one.
fn regroup(operand: &Operand, groups: &[Vec<usize>]) -> Expr {
    operand.expr.map_layouts(|layout| layout.regroup(groups))
}

/// Whether neighbours along an axis are neighbours in memory, for some load of an expression.
fn is_adjacent_along(expr: &Expr, axis: usize) -> bool {
    let mut innermost = expr
        .loads()
        .filter_map(|(_, layout)| layout.axes[axis].last());
    innermost.any(|mode| mode.stride == 1 || mode.stride == -1)
}

/// The largest power of two that is at most `value`, and at least 1.
fn floor_power_of_two(value: usize) -> usize {
    1 << value.max(1).ilog2()
}
