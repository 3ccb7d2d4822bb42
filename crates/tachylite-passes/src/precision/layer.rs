//! The layers of a model: its matmuls and convolutions with constant weights.

use tachylite_ir::{Access, Constant, DType, Dim, Instruction, Module, Op, ValueId};

use crate::quantized::to_quantized;

/// A matmul or convolution by float weights that are not quantised yet.
pub(super) struct Layer<'a> {
    pub input: ValueId,
    pub weights: &'a Constant,
    /// The axis of the input that has the channels.
    pub channels: usize,
    /// The axis of the weights that has the output channels.
    pub outputs: usize,
}

impl<'a> Layer<'a> {
    pub fn find(module: &'a Module, value: ValueId) -> Option<Self> {
        let &[input, weights] = &module[value].inputs[..] else {
            return None;
        };
        let weights = plain_weights(module, weights)?;
        let rank = module.ty(input).rank();
        let (channels, outputs) = match &module[value].op {
            _ if is_outer_product(module, value) => return None,
            Op::MatMul { .. } if weights.shape().len() == 2 => (rank - 1, 1),
            Op::Conv(conv) => (conv.layout.channel_axis(rank), 0),
            _ => return None,
        };
        Some(Self {
            input,
            weights,
            channels,
            outputs,
        })
    }
}

/// The constant that a value is, if it has floats of at most 32 bits that were never codes.
pub(super) fn plain_weights(module: &Module, value: ValueId) -> Option<&Constant> {
    let Op::Literal(weights) = &module[value].op else {
        return None;
    };
    let is_plain = weights.dtype().accumulator() == DType::F32 && to_quantized(weights).is_none();
    (is_plain && weights.count() > 0).then_some(weights)
}

pub(super) fn is_contraction(op: &Op) -> bool {
    op.access() == Access::Contraction
}

/// Whether a value is a matmul that sums nothing. Fewer bits would not speed that up, and
/// would ruin the commonest: a rotary embedding's positions times its frequencies.
pub(super) fn is_outer_product(module: &Module, value: ValueId) -> bool {
    let Instruction { op, inputs, .. } = &module[value];
    matches!(op, Op::MatMul { .. }) && module.ty(inputs[0]).shape.last() == Some(&Dim::ONE)
}

/// Every matmul, convolution and attention, in nested modules too.
pub fn contractions(module: &Module) -> Vec<&Instruction> {
    let mut found = Vec::new();
    for (_, instruction) in module.iter() {
        found.extend(is_contraction(&instruction.op).then_some(instruction));
        let nested = instruction.op.modules().into_iter();
        found.extend(nested.flat_map(|nested| contractions(nested)));
    }
    found
}
