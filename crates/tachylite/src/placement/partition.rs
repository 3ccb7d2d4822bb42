//! Graph partitioning: grouping assigned instructions into regions.
//!
//! An instruction's *phase* is the most changes of target on any path to it, and a region is all
//! that has one phase and one target. Every edge between regions then leads to a later phase, so
//! regions never form a cycle, and those of one phase are independent.

use std::collections::BTreeMap;

use tachylite_ir::{Op, ValueId};

use super::assign::Assignments;
use super::graph::{Class, Graph};

/// Something that runs as a whole. Within a phase, units run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unit {
    /// A region on the target with this id.
    Region(usize),
    /// An instruction that is outside all regions, with the members of its tuple.
    Outer(ValueId),
}

/// The members of each unit, by phase.
pub(super) struct Partition(pub BTreeMap<(usize, Unit), Vec<ValueId>>);

impl Partition {
    pub fn new(graph: &Graph, assignments: &Assignments) -> Self {
        let mut units: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut keys: Vec<Option<(usize, Unit)>> = vec![None; graph.module.len()];
        let mut earliest = 0;
        for (value, instruction) in graph.module.iter() {
            let unit = match (
                &assignments[value.index()],
                graph.class(value),
                &instruction.op,
            ) {
                (Some(assignment), ..) => Unit::Region(assignment.target),
                // Parameters are there from the start.
                (_, Class::Dead | Class::Duplicated, _) | (.., Op::Parameter { .. }) => continue,
                (.., Op::GetTupleElem { .. }) => Unit::Outer(instruction.inputs[0]),
                _ => Unit::Outer(value),
            };
            let producers = graph
                .operands(value)
                .filter_map(|operand| keys[operand.index()]);
            let after = |(phase, producer): (usize, Unit)| phase + usize::from(producer != unit);
            let phase = producers.map(after).fold(earliest, usize::max);
            if matches!(instruction.op, Op::Compress { .. }) {
                // Any later instruction may use the size that it defines.
                earliest = phase + 1;
            }
            keys[value.index()] = Some((phase, unit));
            units.entry((phase, unit)).or_default().push(value);
        }
        Self(units)
    }

    /// The target and the members of each region, in an order that they can run in.
    pub fn regions(&self) -> impl Iterator<Item = (usize, &[ValueId])> {
        self.0.iter().filter_map(|((_, unit), members)| match unit {
            Unit::Region(target) => Some((*target, &members[..])),
            Unit::Outer(_) => None,
        })
    }
}
