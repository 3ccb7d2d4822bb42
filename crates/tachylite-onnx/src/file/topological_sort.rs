//! Topological sorting of nodes. The standard demands that order, but not every tool obeys.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use tachylite_ir::{Result, bail};

use crate::model::NodeDefinition;

/// The nodes with producers before their users, and otherwise in the file's order.
pub(super) fn sorted(nodes: Vec<NodeDefinition>) -> Result<Vec<NodeDefinition>> {
    let mut producers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        producers.extend(node.outputs.iter().flatten().map(|&slot| (slot, position)));
    }
    let needs = |position: usize| {
        let reads = nodes[position].reads();
        reads.filter_map(|slot| producers.get(&slot).copied())
    };
    let mut users = vec![Vec::new(); nodes.len()];
    let mut in_degrees = vec![0_usize; nodes.len()];
    for (position, count) in in_degrees.iter_mut().enumerate() {
        for producer in needs(position) {
            users[producer].push(position);
            *count += 1;
        }
    }

    let free = (0..nodes.len()).filter(|&position| in_degrees[position] == 0);
    let mut ready: BinaryHeap<_> = free.map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(position)) = ready.pop() {
        order.push(position);
        for &user in &users[position] {
            in_degrees[user] -= 1;
            if in_degrees[user] == 0 {
                ready.push(Reverse(user));
            }
        }
    }

    if let Some(mut stuck) = in_degrees.iter().position(|&count| count > 0) {
        // That node may only be downstream of the cycle, so walk back until one repeats.
        let mut seen = vec![false; nodes.len()];
        while !std::mem::replace(&mut seen[stuck], true) {
            stuck = needs(stuck)
                .find(|&node| in_degrees[node] > 0)
                .unwrap_or(stuck);
        }
        let origin = &nodes[stuck].origin;
        bail!(InvalidModel, "{origin}: is part of a cycle");
    }
    let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
    let take = |position: usize| nodes[position].take();
    Ok(order.into_iter().filter_map(take).collect())
}
