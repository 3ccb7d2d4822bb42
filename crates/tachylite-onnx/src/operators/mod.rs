//! The operators. Each is one function, and one row of the `table`.
//!
//! A function covers every version of its operator. Where only the spelling changed, as when
//! `axes` moved from an attribute to an input, it takes whichever the node has; where the meaning
//! changed, it asks for the node's opset.

mod activation;
mod attention;
mod causal_conv;
mod control;
mod convolution;
mod creation;

mod elementwise;
mod gather;
mod image;
mod linear;
mod linear_attention;
mod loops;
mod microsoft;
mod ml;
mod normalization;
mod packing;
mod pooling;
mod quantization;
mod random;
mod rearrange;
mod recurrent;
mod reduction;
mod regions;
mod resize;
mod sampling;
mod schema;
mod selection;
mod sequence;
mod shape;
mod signal;
mod softmax;
mod state_window;
mod table;
mod text;
mod training;

mod window;

use std::ops::RangeInclusive;

use tachylite_ir::{Result, StorageFormat};

use crate::import::{Item, Node, Outputs};
pub(crate) use microsoft::grouped_query::shared_buffers;
pub(crate) use microsoft::nchwc;
pub(crate) use random::lacks_seed;
pub(crate) use sequence::MAX_LISTED;
use table::TABLE;

/// The versions of the default domain that the functions here implement.
pub(crate) const OPSETS: RangeInclusive<i64> = 1..=29;

/// Appends a node's instructions and gives its outputs.
pub(crate) type Lowering = for<'a> fn(Node<'a>) -> Result<Vec<Item>>;

/// The lowering of a call to a model-local function.
pub(crate) const CALL: Lowering = control::call;

pub(crate) struct Operator {
    /// With its domain in front, unless that is the default one.
    pub name: &'static str,
    /// The most inputs.
    inputs: usize,
    /// Lists of the attributes that the lowering reads, with spaces between the names.
    attributes: &'static [&'static str],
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

/// The name of every supported operator, after its domain unless that is the default one.
pub fn operator_names() -> impl Iterator<Item = &'static str> {
    TABLE.iter().map(|operator| operator.name)
}

/// Applies an operator that only moves the elements of the input at `position`, which may
/// therefore be narrow numbers.
fn moving<'a, T: Outputs>(
    node: Node<'a>,
    position: usize,
    operator: fn(Node<'a>) -> T,
) -> Result<Vec<Item>> {
    let dtype = node.dtype_of(position);
    if StorageFormat::of(dtype).is_none() {
        return operator(node).into_items();
    }
    let codes = operator(node.seeing_codes()).into_items()?;
    Ok(codes
        .iter()
        .map(|codes| Item::of_type(dtype, node.tensor(codes)))
        .collect())
}
