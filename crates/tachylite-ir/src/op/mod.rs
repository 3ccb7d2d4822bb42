//! The operators: a small closed set, to which the frontend lowers.
//!
//! Each operator has one [`Definition`], in the file of its family, and one row in the table below.
//! The definition gives its name, text form, type inference rule, and the properties that passes,
//! placement and the cost model ask about, as an ODS record does in MLIR.
//!
//! Broadcasts are explicit and types are never promoted.

#[macro_use]
mod infer;
#[macro_use]
mod table;

pub mod attention;
pub mod check;
pub mod composite;
pub mod contraction;
pub mod control;
mod definition;
pub mod elementwise;
pub mod fused;
pub mod host;
pub mod leaf;
pub mod movement;
pub mod recurrent;
pub mod reduction;
pub mod sorting;
pub mod view;
pub mod window;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{
    ArgReduce, Attention, Check, Constant, Conv, DType, Dim, Fused, Host, Module, Norm, Padding,
    PagedAttention, Projection, Recurrent, Reduction, Result, Scalar, ScalarOp, Shape, Slice,
    Symbol, TensorType, Type, Window, text,
};

pub use definition::{Access, Definition, Folding, HalfPrecision, OpKind};

operators! {
    Parameter { name: Arc<str>, ty: TensorType } = leaf::PARAMETER,
    Literal(constant: Constant) = leaf::LITERAL,
    Iota { dtype: DType, length: Dim } = leaf::IOTA,
    DimValue(dim: Dim) = leaf::DIM_VALUE,

    Reshape(shape: Shape) = view::RESHAPE,
    Transpose(permutation: Vec<usize>) = view::TRANSPOSE,
    Broadcast(shape: Shape) = view::BROADCAST,
    Slice(slice: Slice) = view::SLICE,

    Elementwise(op: ScalarOp) = elementwise::ELEMENTWISE,
    BitCast(dtype: DType) = elementwise::BIT_CAST,
    Check(check: Check) = check::CHECK,

    Concat { axis: usize } = movement::CONCAT,
    Append = movement::APPEND,
    Pad { padding: Vec<Padding>, value: Scalar } = movement::PAD,
    Gather { axis: usize } = movement::GATHER,
    GatherElements = movement::GATHER_ELEMENTS,
    GatherReduce { reduction: Reduction, axis: usize } = movement::GATHER_REDUCE,
    Scatter { combine: Option<Reduction> } = movement::SCATTER,
    ScatterInPlace = movement::SCATTER_IN_PLACE,
    Compress { length: Dim } = movement::COMPRESS,

    Reduce { reduction: Reduction, axes: Vec<usize> } = reduction::REDUCE,
    WindowReduce { reduction: Reduction, windows: Vec<Window> } = reduction::WINDOW_REDUCE,
    Scan { reduction: Reduction } = reduction::SCAN,

    ArgReduce(wanted: ArgReduce) = sorting::ARG_REDUCE,
    TopK { largest: bool, count: Dim } = sorting::TOP_K,
    NonZero = sorting::NONZERO,
    NonMaxSuppression = sorting::NON_MAX_SUPPRESSION,

    MatMul { accumulator: DType } = contraction::MATMUL,
    GatherMatMul = contraction::GATHER_MATMUL,
    Projection(projection: Projection) = contraction::PROJECTION,
    Conv(conv: Conv) = contraction::CONV,

    Softmax = composite::SOFTMAX,
    LogSoftmax = composite::LOG_SOFTMAX,
    Normalize { norm: Norm, epsilon: Scalar } = composite::NORMALIZE,
    Determinant = composite::DETERMINANT,
    Inverse = composite::INVERSE,
    Attention(attention: Attention) = attention::ATTENTION,
    PagedAttention(attention: PagedAttention) = attention::PAGED_ATTENTION,
    Recurrent(layer: Recurrent) = recurrent::RECURRENT,

    If { then_branch: Arc<Module>, else_branch: Arc<Module> } = control::IF,
    Loop { body: Arc<Module> } = control::LOOP,
    SelectModule { modules: Vec<Arc<Module>>, results: Vec<TensorType> } = control::SELECT_MODULE,
    RunOnTarget { target_id: usize, body: Arc<Module> } = control::RUN_ON_TARGET,
    GetTupleElem { index: usize } = control::GET_TUPLE_ELEM,

    Host(host: Host) = host::HOST,

    Fused(kernel: Arc<Fused>) = fused::FUSED,
    Assemble = fused::ASSEMBLE,
}

impl Op {
    /// The name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Elementwise(op) => op.name(),
            _ => self.defined_name(),
        }
    }

    /// The type of the result for tensor inputs of the given types, or why they do not fit.
    pub fn infer(&self, inputs: &[&TensorType]) -> Result<Type> {
        let ty = self.infer_unchecked(inputs)?;
        ty.tensors().iter().try_for_each(infer::check_sizes)?;
        // The session passes strings around, but no target can.
        let takes_strings = matches!(ty, Type::Tuple(_)) && self.kind() == OpKind::Host
            || matches!(self, Self::Parameter { .. } | Self::Literal(_));
        for TensorType { dtype, .. } in inputs.iter().copied().chain(ty.tensors()) {
            require!(
                !dtype.is_storage() || (*dtype == DType::String && takes_strings),
                "{} does not compute in {dtype}",
                self.name()
            );
        }
        Ok(ty)
    }

    /// Whether the operator, or any that is nested in it, meets a condition.
    pub fn contains(&self, condition: fn(&Self) -> bool) -> bool {
        let mut nested = self.modules().into_iter().flat_map(|module| module.iter());
        condition(self) || nested.any(|(_, instruction)| instruction.op.contains(condition))
    }

    /// Whether the result follows from the inputs alone.
    pub fn is_pure(&self) -> bool {
        !self.contains(|op| matches!(op, Self::Host(host) if !host.kernel.is_pure()))
    }

    /// Whether the operator is an [`OpKind::Leaf`].
    pub fn is_leaf(&self) -> bool {
        self.kind() == OpKind::Leaf
    }

    /// Whether the operator is an [`OpKind::View`].
    pub fn is_view(&self) -> bool {
        self.kind() == OpKind::View
    }

    /// Whether the operator is [`OpKind::Elementwise`].
    pub fn is_elementwise(&self) -> bool {
        self.kind() == OpKind::Elementwise
    }

    /// Whether the result takes the memory of the first input, which is a state.
    pub fn is_in_place(&self) -> bool {
        matches!(self, Self::Append | Self::ScatterInPlace)
    }

    /// The symbols that the operator mentions, those of nested modules included.
    pub fn symbols(&self) -> BTreeSet<Symbol> {
        let nested = self.modules().into_iter();
        let symbols = RefCell::new(BTreeSet::from_iter(nested.flat_map(|body| body.symbols())));
        self.map_own_dims(&|dim| {
            symbols.borrow_mut().extend(dim.symbols());
            dim.clone()
        });
        symbols.into_inner()
    }

    /// This operator with every dim in it replaced, those of nested modules included.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mut op = self.map_own_dims(map);
        for module in op.modules_mut() {
            *module = Arc::new(module.map_dims(map));
        }
        op
    }
}

impl From<ScalarOp> for Op {
    fn from(op: ScalarOp) -> Self {
        Self::Elementwise(op)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_operators_share_a_name() {
        let scalar_ops = ScalarOp::PLAIN.iter().map(|op| op.name()).chain(["cast"]);
        let mut seen = BTreeSet::new();
        for name in Op::PARSERS.iter().map(|(name, _)| *name).chain(scalar_ops) {
            assert!(seen.insert(name), "{name} is defined twice");
        }
    }
}
