//! The kernels, each bound to actual sizes as one or more phases.

mod attention;
pub mod binder;
mod channelwise;
mod contraction;
mod conv_prologue;
mod depth_first;
mod depthwise;
mod elementwise;
mod expr;
mod flash_decoding;
mod gather;
mod gemm;
mod indirection;
mod naive;
mod nms;
mod reduce;
mod rowwise;
mod scatter;
mod winograd;
mod winograd_outliers;
pub mod worker;

use tachylite_ir::{Conv, DType, Op, Result, bail, ensure};

use self::depth_first::Layer;
pub use self::depth_first::form_chains;
pub use self::elementwise::elementwise;
use crate::base::axis::Split;
use crate::base::matrix::{Block, Extent};
use crate::kernels::binder::Binder;
use crate::kernels::expr::BoundExpr;
use crate::kernels::worker::Worker;

/// Work whose chunks are independent of each other.
///
/// What a chunk computes never depends on which thread runs it, or when, and no sum is shared
/// between chunks. That is why every run gives the same bits.
pub trait Launch: Send + Sync {
    fn chunks(&self) -> usize;

    /// The phase as a part of a chain, if it can be one.
    fn layer(&self) -> Option<&dyn Layer> {
        None
    }

    /// For a convolution, a block of its input's pixels by words that has all that a chunk reads.
    fn reads(&self, _chunk: usize) -> Option<Block> {
        None
    }

    /// What a profile adds to the kernel's name.
    fn remark(&self) -> Option<&'static str> {
        None
    }

    /// Computes one chunk.
    ///
    /// # Safety
    /// The worker's buffers must have the sizes that the phase was bound to, and its scratch memory
    /// the size that the phase asked for. No other thread may run this chunk or another phase.
    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize);
}

/// A matrix cut into blocks, numbered row by row.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    rows: Split,
    columns: Split,
}

impl Grid {
    /// Cuts rows, and then columns if it must, to reach about `chunks` blocks. `grain` is the
    /// least that is worth a block, and `most` what scratch memory can hold.
    fn new(extent: Extent, chunks: usize, grain: Extent, most: Extent) -> Self {
        let columns = Split::at_most(extent.columns, grain.columns, most.columns);
        let rows = Split::at_most(extent.rows, grain.rows, most.rows)
            .at_least(chunks.div_ceil(columns.parts()));
        Self {
            rows,
            columns: columns.at_least(chunks.div_ceil(rows.parts())),
        }
    }

    fn len(&self) -> usize {
        self.rows.parts() * self.columns.parts()
    }

    /// The size of the largest block.
    fn largest(&self) -> Extent {
        Extent::new(self.rows.longest(), self.columns.longest())
    }

    fn block(&self, index: usize) -> Block {
        let across = self.columns.parts();
        Block::new(
            self.rows.part(index / across),
            self.columns.part(index % across),
        )
    }
}

/// Succeeds if there are kernels for this operator on these element types.
pub fn supports(op: &Op, mut dtypes: impl Iterator<Item = DType>) -> Result<()> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let is_known = |dtype| {
        matches!(
            dtype,
            Bool | I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | F16 | BF16 | F32 | F64
        )
    };
    if let Some(dtype) = dtypes.find(|&dtype| !is_known(dtype)) {
        bail!(Unsupported, "the CPU target does not compute with {dtype}");
    }
    if let Op::WindowReduce { windows, .. } | Op::Conv(Conv { windows, .. }) = op {
        // Each tap has an entry in a table.
        const MAX_TAPS: usize = 1 << 26;
        let taps = windows
            .iter()
            .map(|window| window.size)
            .fold(1, usize::saturating_mul);
        ensure!(
            taps <= MAX_TAPS,
            Unsupported,
            "the CPU target has no kernel for a window of {taps} positions"
        );
    }
    let is_control = matches!(op, Op::Fused(_)) || !op.modules().is_empty();
    ensure!(
        !is_control,
        Unsupported,
        "the CPU target has no kernel for {}",
        op.name()
    );
    Ok(())
}

/// Adds the phases of the binder's kernel.
pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    if binder.shape.contains(&0) {
        return Ok(());
    }
    let Some(anchor) = &binder.fused.anchor else {
        let (formula, shape) = (BoundExpr::epilogue(binder)?, binder.shape.clone());
        elementwise(binder, &formula, &shape);
        return Ok(());
    };
    match anchor {
        Op::Concat { axis } => elementwise::concat(binder, *axis),
        Op::Pad { padding, value } => elementwise::pad(binder, padding, *value),
        Op::BitCast(_) => elementwise::bit_cast(binder),
        Op::Scatter { combine } => scatter::bind(binder, *combine),
        Op::Scan { reduction } => rowwise::bind(binder, rowwise::RowOp::Scan(*reduction)),
        &Op::TopK { largest, .. } => rowwise::bind(binder, rowwise::RowOp::TopK { largest }),
        Op::NonMaxSuppression => nms::bind(binder),
        Op::Gather { axis } => gather::bind(binder, *axis),
        Op::Reduce { reduction, axes } => reduce::bind(binder, *reduction, axes),
        Op::WindowReduce { reduction, windows } => contraction::pool(binder, *reduction, windows),
        Op::MatMul { .. } => contraction::matmul(binder),
        Op::Conv(conv) => contraction::conv(binder, conv),
        Op::Softmax => rowwise::bind(binder, rowwise::RowOp::Softmax),
        Op::Normalize { norm, epsilon } => rowwise::bind(
            binder,
            rowwise::RowOp::Normalize(*norm, epsilon.to_f64() as f32),
        ),
        Op::Attention(attention) => attention::bind(binder, attention),
        other => bail!(Internal, "{} is not an anchor", other.name()),
    }
}
