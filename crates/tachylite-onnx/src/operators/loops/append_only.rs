//! Data-flow analysis that finds the carried values to which a loop only appends, or only prepends.
//!
//! What such a value holds cannot affect a trip. So each trip starts with an empty one, and the loop
//! collects the new parts as it does scanned outputs.

use std::ptr::fn_addr_eq;

use tachylite_ir::{Dim, Result};

use crate::import::{Item, Node};
use crate::model::{Attribute, Body, NodeDefinition, Slot};
use crate::operators::find;
use crate::operators::sequence::{concat_rows, forms};
use crate::operators::shape::concatenated;

/// A carried value that the body of a `Loop` only appends to and passes on.
#[derive(Clone)]
pub struct Accumulator {
    /// Among the carried values.
    pub position: usize,
    initial: Item,
    /// The axis along which a tensor grows. A sequence has none.
    pub axis: Option<i64>,
    /// Whether a tensor grows at its start instead of its end.
    prepends: bool,
}

impl Accumulator {
    pub fn find(node: Node, body: &Body, position: usize, initial: &Item) -> Option<Self> {
        let input = *body.inputs.get(2 + position)?;
        let axis = match initial {
            Item::Tensor(_) => {
                let mut readers = body.nodes.iter().filter(|reader| reads(reader, input));
                Some(concat_axis(readers.next()?)?)
            }
            _ => initial.is_sequence().then_some(None)?,
        };
        let is_passed_on = |&prepends: &bool| {
            Flow {
                node,
                axis,
                prepends,
            }
            .output_of(body, input)
                == Some(1 + position)
        };
        Some(Self {
            position,
            initial: initial.clone(),
            axis,
            prepends: [false, true].into_iter().find(is_passed_on)?,
        })
    }

    /// What each trip starts with.
    pub fn empty(&self, node: Node) -> Item {
        match self.axis {
            Some(_) => (node
                .tracer
                .zeros(node.tensor(&self.initial).dtype(), &[Dim::ZERO]))
            .into(),
            None => Item::Sequence([].into()),
        }
    }

    /// What a trip has made of that, as a sequence.
    pub fn new_parts(&self, result: Item) -> Item {
        match self.axis {
            Some(_) => Item::Sequence([result].into()),
            None => result,
        }
    }

    /// The value after the loop, given the new parts of all trips. Those of a tensor must be stacked.
    pub fn last(&self, node: Node, parts: Item) -> Result<Item> {
        let (Some(axis), Item::Stacked(rows)) = (self.axis, &parts) else {
            return forms::joined(node, &[self.initial.clone(), parts]);
        };
        let (initial, rows) = (node.tensor(&self.initial), node.tracer.value(*rows));
        if node.tracer.equal(rows.dim(0), 0) {
            return Ok(initial.into());
        }
        let parts = match self.prepends {
            true => vec![concat_rows(rows.reverse(0), axis)?, initial],
            false => vec![initial, concat_rows(rows, axis)?],
        };
        Ok(concatenated(parts, axis)?.into())
    }
}

#[derive(Clone, Copy)]
struct Flow<'a> {
    node: Node<'a>,
    axis: Option<i64>,
    prepends: bool,
}

impl Flow<'_> {
    /// The position of the one output that a value becomes, if the body does nothing else with it.
    fn output_of(self, body: &Body, mut value: Slot) -> Option<usize> {
        let mut earlier = Vec::new();
        for definition in &body.nodes {
            if earlier.iter().any(|&slot| reads(definition, slot)) {
                return None;
            }
            if reads(definition, value) {
                earlier.push(value);
                value = (*definition.outputs.get(self.passed_on(definition, value)?)?)?;
            }
        }
        let is_leaked = earlier.iter().any(|slot| body.outputs.contains(slot));
        only_position(&body.outputs, &value).filter(|_| !is_leaked)
    }

    /// The same for one node.
    fn passed_on(self, definition: &NodeDefinition, value: Slot) -> Option<usize> {
        let subgraph = |name| match definition.attribute(name)? {
            Attribute::Graph(id) => Some(self.node.body(*id)),
            _ => None,
        };
        if is(definition, "If") && !definition.inputs.contains(&Some(value)) {
            let [then, otherwise] =
                ["then_branch", "else_branch"].map(|name| self.output_of(subgraph(name)?, value));
            return then.filter(|_| then == otherwise);
        }
        let position = only_position(&definition.inputs, &Some(value))?;
        if is(definition, "Loop") && position >= 2 && !definition.captures.contains(&value) {
            let body = subgraph("body")?;
            let output = self.output_of(body, *body.inputs.get(position)?)?;
            return (output == position - 1).then_some(position - 2);
        }
        let appends = match self.axis {
            Some(axis) => concat_axis(definition) == Some(axis),
            None => {
                is(definition, "SequenceInsert")
                    && definition.inputs.iter().skip(2).all(Option::is_none)
            }
        };
        let end = match self.prepends && self.axis.is_some() {
            true => definition.inputs.len() - 1,
            false => 0,
        };
        (position == end && (appends || is(definition, "Identity"))).then_some(0)
    }
}

/// A name alone would not do, since a function or a custom operator may have any.
fn is(definition: &NodeDefinition, operator: &str) -> bool {
    find("", operator).is_some_and(|operator| fn_addr_eq(operator.lowering, definition.lowering))
}

fn reads(definition: &NodeDefinition, value: Slot) -> bool {
    definition.reads().any(|slot| slot == value)
}

fn concat_axis(definition: &NodeDefinition) -> Option<i64> {
    match definition.attribute("axis")? {
        Attribute::Int(axis) if is(definition, "Concat") => Some(*axis),
        _ => None,
    }
}

fn only_position<T: PartialEq>(list: &[T], wanted: &T) -> Option<usize> {
    let first = list.iter().position(|member| member == wanted)?;
    (!list[first + 1..].contains(wanted)).then_some(first)
}
