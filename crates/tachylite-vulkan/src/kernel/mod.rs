//! Kernels: each module picks a shader and its tiles for an operator, and fills the shader's hooks.
//!
//! [`anchor`] finds the module for an operator. Tiles follow from the kernel's shape and the
//! device's properties alone. Sizes steer that choice, but a linked kernel is right for any.

mod attention;
mod context;
mod cooperative_group;
mod coopmat;
mod depthwise_conv;
mod dispatch;
mod elementwise;
mod fragment_layout;
mod fragment_probe;
mod gemm;
mod movement;
mod multiply_add;
mod panels;
mod reduce;
mod scan;
mod scatter;
mod softmax_norm;
mod sort;
mod weight;

use std::ops::Range;

use tachylite_ir::{DType, Expr, Op, Operand, Result, TensorType};

use crate::driver::Hardware;
use crate::link::Linked;
pub(crate) use attention::overlap_kv_writes;
pub(crate) use context::KernelContext;
pub(crate) use dispatch::{fragment_type, link, supports};
pub(crate) use fragment_layout::FragmentLayout;
pub(crate) use fragment_probe::FragmentLayouts;
pub(crate) use weight::Weight;

/// The kernel for an operator that anchors fused kernels, and its limits. The defaults set none.
trait Anchor {
    /// Whether there is a kernel for inputs of this type, on a device that can store them.
    fn supports(&self, _dtype: DType) -> bool {
        true
    }

    /// Whether the kernel of a composite fits these inputs. If not, the passes decompose it.
    fn fits(&self, _hardware: &Hardware, _inputs: &[&TensorType]) -> bool {
        true
    }

    /// Whether the kernel should compute the operand at this position as it loads it.
    fn fuses_prologue(&self, _position: usize, _operand: &Operand) -> bool {
        true
    }

    /// Whether the kernel computes every element of its result, so that more work can follow it.
    fn fuses_epilogue(&self) -> bool {
        true
    }

    /// Whether `link` reads [`KernelContext::fragment_layout`], which takes a probe to find.
    fn uses_fragment_layout(&self) -> bool {
        false
    }

    /// The passes of the kernel, which run one after the other. Most kernels have one.
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>>;
}

/// The kernel of each operator. This is the target's one list of operators.
fn anchor(op: &Op) -> Option<Box<dyn Anchor + '_>> {
    Some(match *op {
        Op::BitCast(dtype) => Box::new(movement::BitCast { dtype }),
        Op::Concat { axis } => Box::new(movement::Concat { axis }),
        Op::Gather { axis } => Box::new(movement::Gather { axis }),
        Op::Pad { ref padding, value } => Box::new(movement::Pad { padding, value }),
        Op::Scatter { combine } => Box::new(scatter::Scatter { combine }),
        Op::ScatterInPlace => Box::new(scatter::ScatterInPlace),
        Op::Reduce {
            reduction,
            ref axes,
        } => Box::new(reduce::Reduce { reduction, axes }),
        Op::WindowReduce {
            reduction,
            ref windows,
        } => Box::new(reduce::Pooling { reduction, windows }),
        Op::Scan { reduction } => Box::new(scan::Scan { reduction }),
        Op::TopK { largest, .. } => Box::new(sort::TopK { largest }),
        Op::NonMaxSuppression => Box::new(sort::Nms),
        Op::MatMul { accumulator } => Box::new(gemm::MatMul { accumulator }),
        Op::GatherMatMul => Box::new(gemm::GatherMatMul),
        Op::Projection(projection) => Box::new(gemm::FusedProjection(projection)),
        Op::Conv(ref conv) => Box::new(gemm::Convolution(conv)),
        Op::Softmax => Box::new(softmax_norm::SoftmaxNorm::softmax()),
        Op::Normalize { norm, epsilon } => Box::new(softmax_norm::SoftmaxNorm::norm(norm, epsilon)),
        Op::Attention(ref attention) => Box::new(attention::FlashAttention::Dense(attention)),
        Op::PagedAttention(ref attention) => Box::new(attention::FlashAttention::Paged(attention)),
        _ => return None,
    })
}

/// Threads in a workgroup that has no tile to go by. Every device allows this many.
const DEFAULT_THREADS: usize = 128;

/// A prologue that is evaluated many times per element may still be a cast, a shift and a scale.
const SHORT_PROLOGUE: usize = 8;

/// Runs of neighbouring axes, as `Layout::regroup` takes them.
fn groups(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Vec<usize>> {
    ranges.into_iter().map(Vec::from_iter).collect()
}

/// An operand's prologue, with each group of its axes merged into one.
fn regroup(operand: &Operand, groups: &[Vec<usize>]) -> Expr {
    operand.expr.map_layouts(|layout| layout.regroup(groups))
}

/// An operand's prologue over its row-major index.
fn flatten(operand: &Operand) -> Expr {
    regroup(operand, &[(0..operand.shape.len()).collect()])
}

/// Whether neighbours along an axis are neighbours in memory, for some load of an expression.
fn is_adjacent_along(expr: &Expr, axis: usize) -> bool {
    let mut innermost = expr
        .loads()
        .filter_map(|(_, layout)| layout.axes[axis].last());
    innermost.any(|mode| mode.stride == 1 || mode.stride == -1)
}

/// Whether a prologue is cheap enough for a kernel that loads each element many times.
fn is_short(operand: &Operand) -> bool {
    operand.expr.len() <= SHORT_PROLOGUE
}

/// Whether an operand is only a view, with coalesced loads along an axis counted from the end. Tiled
/// kernels prefetch without waiting for the data, so they fuse little else.
fn is_coalesced_view(operand: &Operand, from_end: usize) -> bool {
    let axis = operand.shape.len() - from_end;
    operand.expr.as_load().is_some()
        && (operand.shape[axis] == 1 || is_adjacent_along(&operand.expr, axis))
}

/// The largest power of two that is at most `value`, and at least 1.
fn floor_power_of_two(value: usize) -> usize {
    1 << value.max(1).ilog2()
}
