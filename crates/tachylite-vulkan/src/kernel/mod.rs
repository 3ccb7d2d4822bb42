//! One family of kernels per module: each picks a shader and its tiles, and fills its hooks.
//!
//! Tiles come from the kernel's shape and the device's properties alone. Sizes steer that choice,
//! but a linked kernel is right for any.

mod attention;
mod contraction;
mod cost;
mod depthwise;
mod fold;
mod limits;
mod map;
mod product;
mod row;
mod tiling;

use std::ops::Range;

use tachylite_ir::{Constant, DType, Dim, Expr, Fused, Layout, Op, Operand, Result, Sizes, bail};
use tachylite_target::{Buffer, Kernel};

use crate::driver::Hardware;
use crate::link::{Emitter, Linked, Template};
use contraction::Contraction;
pub(crate) use limits::supports;

/// Threads in a workgroup that has no tile to go by. Every device allows this many.
const DEFAULT_THREADS: usize = 128;

/// Threads per compute unit that it takes to hide the latency of memory.
const SATURATING_THREADS: usize = 1024;

/// A kernel, and what its tiles are chosen for.
#[derive(Clone, Copy)]
struct Job<'a> {
    kernel: &'a Kernel,
    fused: &'a Fused,
    hardware: &'a Hardware,
    sizes: &'a Sizes,
}

/// Makes a fused kernel into a shader for a device, tuned for sizes near the given ones.
pub(crate) fn link(kernel: &Kernel, hardware: &Hardware, sizes: &Sizes) -> Result<Linked> {
    let job = Job {
        kernel,
        fused: &kernel.fused,
        hardware,
        sizes,
    };
    match &job.fused.anchor {
        None => map::elementwise(job),
        Some(Op::Gather { axis }) => map::gather(job, *axis),
        Some(Op::Concat { axis }) => map::concat(job, *axis),
        Some(Op::Pad { padding, value }) => map::pad(job, padding, *value),
        Some(Op::Reduce { reduction, axes }) => fold::reduce(job, *reduction, axes),
        Some(Op::WindowReduce { reduction, windows }) => fold::pool(job, *reduction, windows),
        Some(Op::Softmax) => row::softmax(job),
        Some(Op::Normalize { norm, epsilon }) => row::normalize(job, *norm, *epsilon),
        Some(Op::Attention(attention)) => attention::link(job, attention),
        Some(Op::MatMul { accumulator }) => contract(job, Contraction::matmul(job), *accumulator),
        Some(Op::Conv(conv)) if depthwise::suits(job, conv) => depthwise::link(job, conv),
        Some(Op::Conv(conv)) => contract(job, Contraction::conv(job, conv)?, conv.accumulator),
        Some(other) => bail!(Internal, "{} is not an anchor", other.name()),
    }
}

fn contract(job: Job, contraction: Contraction, accumulator: DType) -> Result<Linked> {
    match accumulator {
        DType::F32 => product::link(job, &contraction),
        _ => fold::contract(job, &contraction, accumulator),
    }
}

impl<'a> Job<'a> {
    fn emitter(self, template: &'static Template) -> Emitter<'a> {
        Emitter::new(template, self.kernel, self.hardware)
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
    fn widest_lanes(self) -> usize {
        let nodes = self.fused.exprs().flat_map(Expr::iter);
        let loads = nodes.filter(|(_, node, _)| matches!(node, tachylite_ir::Node::Load { .. }));
        let stores = self.fused.stores.iter().map(|store| store.ty.dtype);
        let bits = loads
            .map(|(_, _, dtype)| dtype)
            .chain(stores)
            .map(DType::bits);
        (128 / bits.max().unwrap_or(32)).min(8)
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
            true => {
                Constant::recipe(Op::Reshape(operand.shape.clone()), vec![constant.clone()]).ok()
            }
        }
    }

    /// A weight rearranged by `op`, and the operand that loads it from [`Emitter::with_weight`].
    fn rearrange(self, weight: Constant, op: Op) -> Result<(Constant, Operand)> {
        let weight = Constant::recipe(op, vec![weight])?;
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
