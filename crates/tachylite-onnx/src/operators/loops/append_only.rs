//! Data-flow analysis that finds the sequences to which a loop only appends.
//!
//! Their earlier members cannot affect a trip. So each trip starts with an empty sequence, and the loop
//! collects the new members as it does scanned outputs.

use std::ptr::fn_addr_eq;

use crate::import::Node;
use crate::model::{Attribute, Body, NodeDefinition, Slot};
use crate::operators::find;

/// Whether the body of a `Loop` does nothing with a carried value but append to it and pass it on.
pub fn is_append_only(node: Node, body: &Body, carried: usize) -> bool {
    let input = body.inputs.get(2 + carried);
    input.and_then(|&input| output_of(node, body, input)) == Some(1 + carried)
}

/// The position of the one output that a sequence becomes, if that is all that the body does with it.
fn output_of(node: Node, body: &Body, mut sequence: Slot) -> Option<usize> {
    let mut earlier = Vec::new();
    for definition in &body.nodes {
        if definition.reads().any(|slot| earlier.contains(&slot)) {
            return None;
        }
        if definition.reads().any(|slot| slot == sequence) {
            earlier.push(sequence);
            sequence = (*definition
                .outputs
                .get(passed_on(node, definition, sequence)?)?)?;
        }
    }
    let is_leaked = earlier.iter().any(|slot| body.outputs.contains(slot));
    only_position(&body.outputs, &sequence).filter(|_| !is_leaked)
}

/// The same for one node.
fn passed_on(node: Node, definition: &NodeDefinition, sequence: Slot) -> Option<usize> {
    let is = |name| {
        find("", name).is_some_and(|operator| fn_addr_eq(operator.lowering, definition.lowering))
    };
    let subgraph = |name| match definition.attributes.iter().find(|(own, _)| own == name)? {
        (_, Attribute::Graph(id)) => Some(node.body(*id)),
        _ => None,
    };
    if is("If") {
        let [then, otherwise] =
            ["then_branch", "else_branch"].map(|name| output_of(node, subgraph(name)?, sequence));
        return then.filter(|_| then == otherwise);
    }
    let position = only_position(&definition.inputs, &Some(sequence))?;
    if is("Loop") && !definition.captures.contains(&sequence) {
        let carried = position.checked_sub(2)?;
        return is_append_only(node, subgraph("body")?, carried).then_some(carried);
    }
    let appends = is("SequenceInsert") && definition.inputs.iter().skip(2).all(Option::is_none);
    (position == 0 && (appends || is("Identity"))).then_some(0)
}

fn only_position<T: PartialEq>(list: &[T], wanted: &T) -> Option<usize> {
    let first = list.iter().position(|member| member == wanted)?;
    (!list[first + 1..].contains(wanted)).then_some(first)
}
