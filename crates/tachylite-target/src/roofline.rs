//! The roofline cost model: an operator's arithmetic and memory traffic, over a target's rates.

use tachylite_ir::{Access, Dim, Fused, Layout, Node, Op, Result, Sizes, TensorType};

use crate::{Buffer, Kernel};

/// A target's rough rates. Only their order of magnitude matters.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// Arithmetic in a large matmul.
    pub flops_per_second: f64,
    /// Reads and writes of its own memory.
    pub bytes_per_second: f64,
    /// Copies to and from the host; infinite if it computes in host memory.
    pub transfer_bytes_per_second: f64,
    /// The fixed cost of starting a run and waiting for it.
    pub seconds_per_run: f64,
}

impl Speed {
    /// The time that the work takes if only arithmetic or memory limits it.
    pub fn seconds(&self, work: Work) -> f64 {
        let computing = work.flops as f64 / self.flops_per_second;
        computing.max(work.bytes as f64 / self.bytes_per_second)
    }
}

/// The two numbers that bound a kernel's time from below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Arithmetic operations, counting a multiply-add as two.
    pub flops: u64,
    /// Bytes moved if each element is read or written once.
    pub bytes: u64,
}

impl Work {
    /// The work of an operator on its own, which writes its result to memory.
    pub fn of_op(
        op: &Op,
        inputs: &[&TensorType],
        result: &TensorType,
        sizes: &Sizes,
    ) -> Result<Self> {
        let result_bytes = result.bytes(sizes)? as u64;
        let mut bytes = result_bytes;
        for (position, input) in inputs.iter().enumerate() {
            let whole = input.bytes(sizes)? as u64;
            bytes = bytes.saturating_add(match op.access() {
                _ if (op, position) == (&Op::GatherMatMul, 1) => {
                    let taken = input.shape.with(0, inputs[2].shape.count()).count();
                    whole.min(input.dtype.bytes_for(taken.length(sizes)?) as u64)
                }
                Access::Indexed => whole.min(result_bytes),
                _ => whole,
            });
        }
        let flops = op.flops(inputs, &result.shape.count()).length(sizes)? as u64;
        Ok(Self { flops, bytes })
    }

    /// The work of a fused kernel: its anchor's arithmetic, and its loads and stores. A quantised
    /// weight counts as its codes, scales and zero points.
    pub fn of_kernel(kernel: &Kernel, sizes: &Sizes) -> Result<Self> {
        Self::of_fused(&kernel.fused, &kernel.inputs, sizes)
    }

    /// As [`Work::of_kernel`], with as many of the kernel's inputs as are known.
    pub fn of_fused(fused: &Fused, inputs: &[Buffer], sizes: &Sizes) -> Result<Self> {
        let count = match fused.anchor {
            Some(Op::ScatterInPlace) => fused.operands[2].shape.count(),
            _ => fused.shape.count(),
        };
        let mut bytes = 0_usize;
        for (position, expr) in fused.exprs().enumerate() {
            let selected = selected_elements(fused, position);
            let selected = selected.map_or(Ok(usize::MAX), |count| count.length(sizes))?;
            for (_, node, dtype) in expr.iter() {
                if let Node::Load { input, layout } = node {
                    let elements = distinct_elements(layout).length(sizes)?.min(selected);
                    bytes = bytes.saturating_add(match inputs.get(*input) {
                        Some(Buffer::Constant(weight))
                            if let Some(parts) = weight.as_quantized() =>
                        {
                            (parts.bytes() as u128 * elements as u128 / weight.count() as u128)
                                as usize
                        }
                        _ => dtype.bytes_for(elements),
                    });
                }
            }
        }
        for store in &fused.stores {
            bytes = bytes.saturating_add(store.ty.dtype.bytes_for(count.length(sizes)?));
        }
        Ok(Self {
            flops: fused.flops().length(sizes)? as u64,
            bytes: bytes as u64,
        })
    }
}

/// The most elements that a kernel reads of the operand at this position, if data selects them.
fn selected_elements(fused: &Fused, position: usize) -> Option<Dim> {
    let shape = |position: usize| &fused.operands[position].shape;
    match (fused.anchor.as_ref()?, position) {
        (Op::ScatterInPlace, 0) => Some(Dim::ZERO),
        (Op::PagedAttention(attention), 1 | 2) => {
            let slots = shape(3).count() * attention.block_size;
            Some(shape(position).with(0, slots).count())
        }
        (Op::GatherMatMul, 1) => Some(shape(1).with(0, shape(2).count()).count()),
        (anchor, _) => (anchor.access() == Access::Indexed).then(|| fused.shape.count()),
    }
}

fn distinct_elements(layout: &Layout) -> Dim {
    let moving = layout.axes.iter().flatten().filter(|mode| mode.stride != 0);
    moving.map(|mode| &mode.size).product()
}
