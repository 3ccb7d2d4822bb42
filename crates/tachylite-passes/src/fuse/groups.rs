//! Fusion groups: deciding which instructions share a kernel.
//!
//! Groups are totally ordered by [`Order`], and a group depends only on earlier groups. An
//! elementwise instruction may therefore join the last group that it depends on, and no other:
//! this keeps the kernels acyclic without any search.

use tachylite_ir::{Instruction, Module, Op, Result, ScalarOp, Type, ValueId, ensure};

use super::in_place_concat::InPlaceConcats;
use crate::Limits;
use crate::quantized::is_byte;
use crate::rewrite::splat_value;
use crate::users::Users;

/// The instructions of one kernel. They all have as many elements, in the same order.
#[derive(Clone, Debug)]
pub(super) struct Group {
    /// The anchor if there is one, then elementwise instructions in order.
    pub members: Vec<Member>,
    /// The number of loads, taking one for each operand that comes from outside.
    loads: usize,
    takes_epilogue: bool,
    order: Order,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    pub value: ValueId,
    /// The uses outside the group. A member with any must be stored.
    pub outside_uses: usize,
}

/// A group without an anchor comes just after the last anchor that it depends on, so that side work
/// on early values never keeps an instruction from joining a later anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Order {
    last_anchor: Option<ValueId>,
    group: usize,
}

impl Group {
    /// The members that something outside uses.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        let used = self.members.iter().filter(|member| member.outside_uses > 0);
        used.map(|member| member.value)
    }

    /// The buffers that the kernel takes if nothing is inlined into it.
    pub fn buffers(&self) -> usize {
        self.loads + self.results().count()
    }

    /// The member that a value is, or is a reshape of.
    pub fn position_of(&self, module: &Module, mut value: ValueId) -> Option<usize> {
        while let Op::Reshape(_) = module[value].op {
            value = module[value].inputs[0];
        }
        self.members.iter().position(|member| member.value == value)
    }

    /// This group with one more member, unless that needs the group's own results in another order.
    fn with_member(
        &self,
        module: &Module,
        member: Member,
        orders: &[Option<Order>],
    ) -> Option<Self> {
        let mut grown = self.clone();
        for &input in &module[member.value].inputs {
            match self.position_of(module, input) {
                Some(position) => grown.members[position].outside_uses -= 1,
                None if orders[input.index()] == Some(self.order) => return None,
                None => grown.loads += usize::from(splat_value(module, input).is_none()),
            }
        }
        grown.members.push(member);
        Some(grown)
    }
}

/// For each value, the last anchor that it is or depends on.
fn last_anchors(module: &Module) -> Vec<Option<ValueId>> {
    let mut anchors: Vec<Option<ValueId>> = Vec::with_capacity(module.len());
    for (value, Instruction { op, inputs, .. }) in module.iter() {
        anchors.push(match op.is_leaf() || op.is_view() || op.is_elementwise() {
            true => inputs
                .iter()
                .filter_map(|input| anchors[input.index()])
                .max(),
            false => Some(value),
        });
    }
    anchors
}

/// Whether the value is a cast to a wider type that, after a scale and a shift, only the epilogue
/// of a later kernel reads, as with a quantised residual; or a cast of bytes that only a reduction
/// reads. That kernel should load the narrow type and cast it.
fn widens_for_later(
    module: &Module,
    users: &Users,
    last_anchors: &[Option<ValueId>],
    value: ValueId,
) -> bool {
    const LONGEST_CHAIN: usize = 3;
    let Op::Elementwise(ScalarOp::Cast(wide)) = module[value].op else {
        return false;
    };
    let next = |&link: &ValueId| {
        let is_elementwise = |user: &ValueId| module[*user].op.is_elementwise();
        users.only(link).filter(is_elementwise)
    };
    let mut chain = std::iter::successors(next(&value), next).take(LONGEST_CHAIN);
    let narrow = module.ty(module[value].inputs[0]).dtype;
    let reader = std::iter::successors(users.only(value), |&view| users.only(view))
        .find(|&user| !module[user].op.is_view());
    let is_reduced = reader.is_some_and(|user| matches!(module[user].op, Op::Reduce { .. }));
    wide.bits() > narrow.bits()
        && ((is_byte(narrow) && is_reduced)
            || chain.any(|link| last_anchors[link.index()] > last_anchors[value.index()]))
}

/// The groups of a module, each after those that it depends on.
pub(super) fn form_groups(
    module: &Module,
    users: &Users,
    limits: &dyn Limits,
    in_place: &InPlaceConcats,
    max_members: usize,
) -> Result<Vec<Group>> {
    let uses = users.counts_through(module, |user| matches!(module[user].op, Op::Reshape(_)));
    let last_anchors = last_anchors(module);
    let mut groups: Vec<Group> = Vec::new();
    // For each value, the last group that it depends on.
    let mut orders: Vec<Option<Order>> = Vec::with_capacity(module.len());
    for (value, instruction) in module.iter() {
        let (op, inputs) = (&instruction.op, &instruction.inputs);
        let latest = inputs
            .iter()
            .filter_map(|input| orders[input.index()])
            .max();
        if op.is_leaf() || op.is_view() {
            orders.push(latest);
            continue;
        }
        ensure!(
            matches!(instruction.ty, Type::Tensor(_)),
            Unsupported,
            "{} gives a tuple, which no kernel can",
            op.name()
        );
        let member = Member {
            value,
            outside_uses: uses[value.index()],
        };
        let is_anchor = !op.is_elementwise();
        let grown = (latest.map(|order| &groups[order.group]))
            .filter(|group| !is_anchor && group.takes_epilogue && group.members.len() < max_members)
            .filter(|_| !widens_for_later(module, users, &last_anchors, value))
            .and_then(|group| group.with_member(module, member, &orders))
            .filter(|group| group.buffers() <= limits.max_buffers());
        let group = grown.unwrap_or_else(|| Group {
            members: vec![member],
            loads: inputs.len(),
            takes_epilogue: !is_anchor
                || (limits.fuses_epilogue(op) && in_place.slot_of_concat(value).is_none()),
            order: Order {
                last_anchor: match is_anchor {
                    true => Some(value),
                    false => latest.and_then(|order| order.last_anchor),
                },
                group: groups.len(),
            },
        });
        orders.push(Some(group.order));
        match groups.get_mut(group.order.group) {
            Some(existing) => *existing = group,
            None => groups.push(group),
        }
    }
    groups.sort_by_key(|group| group.order);
    Ok(groups)
}
