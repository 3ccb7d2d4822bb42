//! The operators. Each is one function, and one row of the table at the end of this file.
//!
//! A function covers every version of its operator. Where only the spelling changed, as when
//! `axes` moved from an attribute to an input, it takes whichever the node has; where the meaning
//! changed, it asks for the node's opset.

mod control;
mod convolution;
mod creation;
mod elementwise;
mod gather;
mod linear;
mod normalization;
mod pooling;
mod reduction;
mod shape;
mod window;

use std::ops::RangeInclusive;

use tachylite_ir::{Reduction, Result, ScalarOp};

use crate::import::{Item, Node, Outputs};
use elementwise::{binary, formula, unary, variadic};
use reduction::reduce;

/// The versions of the default domain that the functions here implement.
pub(crate) const OPSETS: RangeInclusive<i64> = 7..=29;

/// Appends a node's instructions and gives its outputs.
pub(crate) type Lowering = for<'a> fn(Node<'a>) -> Result<Vec<Item>>;

/// The lowering of a call to a model-local function.
pub(crate) const CALL: Lowering = control::call;

pub(crate) struct Operator {
    /// With its domain in front, unless that is the default one.
    pub name: &'static str,
    pub lowering: Lowering,
}

pub(crate) fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    let name = match domain {
        "" => name,
        _ => &format!("{domain}.{name}"),
    };
    let position = TABLE.binary_search_by_key(&name, |operator| operator.name);
    position.ok().map(|position| &TABLE[position])
}

/// A row is a name and a function, with any arguments that follow the node.
macro_rules! table {
    ($($name:literal => $($function:ident)::+ $(($($argument:expr),*))?,)*) => {
        &[$(Operator {
            name: $name,
            lowering: |node| $($function)::+(node $($(, $argument)*)?).into_items(),
        }),*]
    };
}

/// In order of name.
static TABLE: &[Operator] = table! {
    "Abs" => unary(ScalarOp::Abs),
    "Acos" => formula(elementwise::acos),
    "Acosh" => formula(elementwise::acosh),
    "Add" => binary(ScalarOp::Add),
    "And" => binary(ScalarOp::And),
    "Asin" => formula(elementwise::asin),
    "Asinh" => formula(elementwise::asinh),
    "Atan" => unary(ScalarOp::Atan),
    "Atanh" => formula(elementwise::atanh),
    "AveragePool" => pooling::average_pool,
    "BatchNormalization" => normalization::batch_normalization,
    "BitShift" => elementwise::bit_shift,
    "BitwiseAnd" => binary(ScalarOp::And),
    "BitwiseNot" => unary(ScalarOp::Not),
    "BitwiseOr" => binary(ScalarOp::Or),
    "BitwiseXor" => binary(ScalarOp::Xor),
    "Cast" => elementwise::cast,
    "CastLike" => elementwise::cast_like,
    "Ceil" => elementwise::rounding(ScalarOp::Ceil),
    "Clip" => elementwise::clip,
    "Concat" => shape::concat,
    "Constant" => creation::constant,
    "ConstantOfShape" => creation::constant_of_shape,
    "Conv" => convolution::conv,
    "Cos" => unary(ScalarOp::Cos),
    "Cosh" => formula(elementwise::cosh),
    "Div" => binary(ScalarOp::Div),
    "Equal" => binary(ScalarOp::Equal),
    "Erf" => unary(ScalarOp::Erf),
    "Exp" => unary(ScalarOp::Exp),
    "Expand" => shape::expand,
    "Expm1" => formula(|x| x.expm1()),
    "Flatten" => shape::flatten,
    "Floor" => elementwise::rounding(ScalarOp::Floor),
    "Gather" => gather::gather,
    "GatherElements" => gather::gather_elements,
    "GatherND" => gather::gather_nd,
    "Gelu" => elementwise::gelu,
    "Gemm" => linear::gemm,
    "GlobalAveragePool" => pooling::global(Reduction::Mean),
    "GlobalMaxPool" => pooling::global(Reduction::Max),
    "Greater" => elementwise::swapped(ScalarOp::Less),
    "GreaterOrEqual" => elementwise::swapped(ScalarOp::LessEqual),
    "Identity" => control::identity,
    "IsInf" => elementwise::is_inf,
    "IsNaN" => elementwise::is_nan,
    "LayerNormalization" => normalization::layer_normalization,
    "Less" => binary(ScalarOp::Less),
    "LessOrEqual" => binary(ScalarOp::LessEqual),
    "Log" => unary(ScalarOp::Log),
    "Log1p" => formula(|x| x.log1p()),
    "MatMul" => linear::matmul,
    "Max" => variadic(ScalarOp::Max),
    "MaxPool" => pooling::max_pool,
    "Mean" => elementwise::mean,
    "Min" => variadic(ScalarOp::Min),
    "Mod" => elementwise::modulo,
    "Mul" => binary(ScalarOp::Mul),
    "Neg" => unary(ScalarOp::Neg),
    "Not" => unary(ScalarOp::Not),
    "Or" => binary(ScalarOp::Or),
    "Pow" => elementwise::pow,
    "Range" => creation::range,
    "Reciprocal" => elementwise::reciprocal,
    "ReduceMax" => reduce(Reduction::Max),
    "ReduceMean" => reduce(Reduction::Mean),
    "ReduceMin" => reduce(Reduction::Min),
    "ReduceProd" => reduce(Reduction::Product),
    "ReduceSum" => reduce(Reduction::Sum),
    "Relu" => elementwise::relu,
    "Reshape" => shape::reshape,
    "Round" => elementwise::rounding(ScalarOp::Round),
    "Shape" => shape::shape,
    "Sigmoid" => unary(ScalarOp::Sigmoid),
    "Sign" => unary(ScalarOp::Sign),
    "Sin" => unary(ScalarOp::Sin),
    "Sinh" => formula(elementwise::sinh),
    "Size" => shape::size,
    "Slice" => shape::slice,
    "Softmax" => normalization::softmax,
    "Split" => shape::split,
    "Sqrt" => unary(ScalarOp::Sqrt),
    "Squeeze" => shape::squeeze,
    "Sub" => binary(ScalarOp::Sub),
    "Sum" => variadic(ScalarOp::Add),
    "Tan" => formula(|x| x.sin() / x.cos()),
    "Tanh" => unary(ScalarOp::Tanh),
    "Tile" => shape::tile,
    "Transpose" => shape::transpose,
    "Unsqueeze" => shape::unsqueeze,
    "Where" => elementwise::select,
    "Xor" => binary(ScalarOp::Xor),
};
