//! Putting nodes in an order that can be run. The standard demands one, but not every tool obeys.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use tachylite_ir::{Result, bail};

use crate::model::Step;

/// The steps with producers before their users, and otherwise in the file's order.
pub(super) fn sorted(steps: Vec<Step>) -> Result<Vec<Step>> {
    let mut producers = HashMap::new();
    for (position, step) in steps.iter().enumerate() {
        producers.extend(step.outputs.iter().flatten().map(|&slot| (slot, position)));
    }
    let needs = |position: usize| {
        let reads = steps[position].reads();
        reads.filter_map(|slot| producers.get(&slot).copied())
    };
    let mut users = vec![Vec::new(); steps.len()];
    let mut awaited = vec![0_usize; steps.len()];
    for (position, count) in awaited.iter_mut().enumerate() {
        for producer in needs(position) {
            users[producer].push(position);
            *count += 1;
        }
    }

    let free = (0..steps.len()).filter(|&position| awaited[position] == 0);
    let mut ready: BinaryHeap<_> = free.map(Reverse).collect();
    let mut order = Vec::with_capacity(steps.len());
    while let Some(Reverse(position)) = ready.pop() {
        order.push(position);
        for &user in &users[position] {
            awaited[user] -= 1;
            if awaited[user] == 0 {
                ready.push(Reverse(user));
            }
        }
    }

    if let Some(mut stuck) = awaited.iter().position(|&count| count > 0) {
        // That node may only be downstream of the cycle, so walk back until one repeats.
        let mut seen = vec![false; steps.len()];
        while !std::mem::replace(&mut seen[stuck], true) {
            stuck = needs(stuck)
                .find(|&step| awaited[step] > 0)
                .unwrap_or(stuck);
        }
        let origin = &steps[stuck].origin;
        bail!(InvalidModel, "{origin}: is part of a cycle");
    }
    let mut steps: Vec<_> = steps.into_iter().map(Some).collect();
    let take = |position: usize| steps[position].take();
    Ok(order.into_iter().filter_map(take).collect())
}
