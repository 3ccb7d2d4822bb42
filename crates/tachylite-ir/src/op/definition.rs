//! What defines an operator. No field has a default, so a definition that lacks one does not compile.

use crate::text::Visitor;
use crate::{Dim, Result, TensorType, Type};

/// All that the compiler knows of an operator whose attributes are an `A`.
///
/// The attributes are the fields of the operator's variant of [`Op`](super::Op): `()` if it has none,
/// the field itself if it has one, and a tuple if it has more.
pub struct Definition<A> {
    /// The name in the text form.
    pub(crate) name: &'static str,
    /// Builds the attributes by asking the visitor for each, in the order of the text form. This one
    /// function parses them, prints them, and finds and replaces the dims in them.
    pub(crate) attributes: fn(&mut Visitor<'_, '_, A>) -> Result<A>,
    /// The type of the result, or why the inputs do not fit.
    pub(crate) infer: fn(&A, &[&TensorType]) -> Result<Type>,
    pub(crate) kind: OpKind,
    pub(crate) access: Access,
    pub(crate) folding: Folding,
    pub(crate) half_precision: fn(&A) -> HalfPrecision,
    /// The arithmetic operations, from the inputs' types and the number of elements in the result. A
    /// multiply-add counts as two. Placement and profiles use this.
    pub(crate) flops: fn(&A, &[&TensorType], &Dim) -> Dim,
}

/// The part that an operator plays in lowering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpKind {
    /// It has no inputs.
    Leaf,
    /// It only changes how its input is indexed, and becomes the [`Layout`](crate::Layout) of a
    /// load or a store.
    View,
    /// It becomes one node of a kernel's [`Expr`](crate::Expr).
    Elementwise,
    /// It is the main operator of a kernel. Each target says which prologues and epilogues its kernel
    /// takes.
    Anchor,
    /// The session runs it between regions, and no target has a kernel for it.
    Host,
    /// Only lowering makes it.
    Lowered,
}

/// Which elements of an operator's inputs each element of its result depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Those at the same position. A slice of the result needs only the same slice of each input.
    Pointwise,
    /// The same row, along the last axis, of each input. A slice along any other axis needs only the
    /// same slice of each input.
    Rowwise,
    /// One element of each input, so a small result costs little however large the inputs are.
    Indexed,
    /// A sum of products, which reads each element many times and is bound by arithmetic.
    Contraction,
    /// Nothing is promised.
    General,
}

/// When constant folding may evaluate an operator whose inputs are all constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folding {
    /// At any size, since it takes about one pass over its inputs.
    Always,
    /// If its flops are few enough for the reference evaluator.
    IfCheap,
    /// If its inputs and its result are small.
    IfSmall,
    /// Never.
    Never,
}

/// What an operator computes in when an `f32` model is converted to 16-bit floats: its place in the
/// allow and deny lists of automatic mixed precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HalfPrecision {
    /// In 16 bits, which make it faster.
    Always,
    /// In 16 bits if an input has them and none may be out of their range.
    FollowsInputs,
    /// As [`Self::FollowsInputs`], and its result fits 16 bits whatever its inputs are.
    Normalizes,
    /// In `f32`.
    Never,
    /// In `f32`, and so is what follows it, since its result may be out of the 16-bit range.
    MayOverflow,
}

/// For [`Definition::flops`] of an operator whose cost is its memory traffic.
pub(super) fn no_flops<A>(_: &A, _: &[&TensorType], _: &Dim) -> Dim {
    Dim::ZERO
}

/// For [`Definition::flops`] of an operator that does a little arithmetic for each element.
pub(super) fn flop_per_element<A>(_: &A, _: &[&TensorType], elements: &Dim) -> Dim {
    elements.clone()
}
