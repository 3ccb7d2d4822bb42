//! Turning fusion groups into kernels: their prologues, their epilogues and the layouts of their
//! stores.

use tachylite_ir::{
    Expr, Fused, Layout, Module, NodeId, Op, Operand, Result, Shape, Store, ValueId, bail,
    inverse_permutation,
};

use super::groups::Group;
use super::in_place_concat::{InPlaceConcats, Place};
use super::values::{Values, is_contiguous_load};
use crate::Limits;
use crate::rewrite::splat_value;
use crate::users::Users;

pub(super) struct Fuser<'a> {
    module: &'a Module,
    users: &'a Users,
    limits: &'a dyn Limits,
    in_place: &'a InPlaceConcats,
    max_inlined_nodes: usize,
    /// For each value, how many instructions and outputs read it, through any views.
    readers: Vec<usize>,
    values: Values<'a>,
}

/// What may still be inlined into the kernel being built.
struct InlineBudget {
    buffers: usize,
    nodes: usize,
}

impl InlineBudget {
    /// Spends the budget for an expression in place of one load, if enough is left.
    fn take(&mut self, expr: &Expr) -> bool {
        let buffers = self
            .buffers
            .checked_sub(expr.loads().count().saturating_sub(1));
        let (Some(buffers), Some(nodes)) = (buffers, self.nodes.checked_sub(expr.len() - 1)) else {
            return false;
        };
        *self = Self { buffers, nodes };
        true
    }
}

impl<'a> Fuser<'a> {
    pub fn new(
        module: &'a Module,
        users: &'a Users,
        limits: &'a dyn Limits,
        in_place: &'a InPlaceConcats,
        max_inlined_nodes: usize,
    ) -> Result<Self> {
        Ok(Self {
            module,
            users,
            limits,
            in_place,
            max_inlined_nodes,
            readers: users.counts_through(module, |user| module[user].op.is_view()),
            values: Values::new(module)?,
        })
    }

    pub fn finish(self) -> Result<Module> {
        self.values.finish()
    }

    /// Emits a group's kernel, or keeps its expression for its readers to inline.
    pub fn add(&mut self, group: &Group) -> Result<()> {
        let head = group.members[0].value;
        if let Some(slot) = self.in_place.slot_of_concat(head) {
            return self.values.assemble(head, slot);
        }
        let (mut kernel, nodes) = self.compute(group)?;
        let results: Vec<_> = group.results().collect();
        if let (None, &[result]) = (&kernel.anchor, &results[..])
            && (self.readers[result.index()] == 1 || is_checked_load(&kernel.epilogue))
        {
            let shape = self.module.ty(result).shape.clone();
            if let Some(expr) = (kernel.epilogue).try_map_layouts(|layout| layout.reshape(&shape)) {
                self.values.define(result, Operand { shape, expr });
                return Ok(());
            }
        }

        let mut stored = Vec::new();
        let members = group.members.iter().zip(nodes);
        for (member, node) in members.filter(|(member, _)| member.outside_uses > 0) {
            let (place, layout) = self.destination(&kernel, member.value);
            let ty = place.buffer_type(self.module);
            kernel.stores.push(Store { node, layout, ty });
            stored.push(place);
        }
        self.values.emit(kernel, head, &stored)
    }

    /// The group's kernel without its stores, and the node of each member.
    fn compute(&mut self, group: &Group) -> Result<(Fused, Vec<NodeId>)> {
        let module = self.module;
        let mut kernel = Fused {
            anchor: None,
            operands: Vec::new(),
            shape: module.ty(group.members[0].value).shape.clone(),
            epilogue: Expr::default(),
            stores: Vec::new(),
        };
        let mut budget = InlineBudget {
            buffers: self.limits.max_buffers().saturating_sub(group.buffers()),
            nodes: self.max_inlined_nodes,
        };
        let mut nodes = Vec::new();
        for member in &group.members {
            let instruction = &module[member.value];
            if !instruction.op.is_elementwise() {
                for (position, &input) in instruction.inputs.iter().enumerate() {
                    let operand = self.operand(&instruction.op, position, input, &mut budget)?;
                    kernel.operands.push(operand);
                }
                kernel.anchor = Some(instruction.op.clone());
                nodes.push(kernel.epilogue.anchor(module.ty(member.value).dtype));
                continue;
            }
            let mut operands = Vec::new();
            for &input in &instruction.inputs {
                operands.push(match group.position_of(module, input) {
                    Some(position) => nodes[position],
                    None => self.read_in_epilogue(&mut kernel, input, &mut budget)?,
                });
            }
            nodes.push(match &instruction.op {
                Op::Elementwise(op) => kernel.epilogue.apply(*op, &operands)?,
                Op::Check(check) => {
                    let origin = instruction.origin.clone();
                    kernel.epilogue.check(check.clone(), operands[0], origin)?
                }
                other => bail!(Internal, "{} is not elementwise", other.name()),
            });
        }
        Ok((kernel, nodes))
    }

    /// An input of an anchor: with a prologue if the target takes it, and else stored first.
    fn operand(
        &mut self,
        anchor: &Op,
        position: usize,
        input: ValueId,
        budget: &mut InlineBudget,
    ) -> Result<Operand> {
        let operand = self.values.operand_of(input)?;
        // Any other prologue may also be evaluated on padding, which must not fail.
        let is_exact = matches!(
            (anchor, position),
            (Op::Gather { .. } | Op::GatherElements, 1)
        );
        let is_accepted = is_contiguous_load(&operand)
            || ((is_exact || !operand.expr.has_checks())
                && self.limits.fuses_prologue(anchor, position, &operand)
                && budget.take(&operand.expr));
        match is_accepted {
            true => Ok(operand),
            false => self.values.store(input),
        }
    }

    fn read_in_epilogue(
        &mut self,
        kernel: &mut Fused,
        input: ValueId,
        budget: &mut InlineBudget,
    ) -> Result<NodeId> {
        if let Some(scalar) = splat_value(self.module, input) {
            return Ok(kernel.epilogue.constant(scalar));
        }
        if !budget.take(&self.values.operand_of(input)?.expr) {
            self.values.store(input)?;
        }
        let expr = self.values.reshaped(input, &kernel.shape)?;
        Ok(kernel.epilogue.append(&expr)[expr.last().index()])
    }

    /// Where a member is stored: as the end of the reshapes and transposes that are its only use,
    /// if the kernel can write that order cheaply, and else as itself. An input of a concatenation
    /// goes straight to its slot of that.
    fn destination(&self, kernel: &Fused, member: ValueId) -> (Place, Layout) {
        let mut chain = vec![member];
        while let Some(user) = self.users.only(chain[chain.len() - 1])
            && matches!(self.module[user].op, Op::Reshape(_) | Op::Transpose(_))
        {
            chain.push(user);
        }
        let end = chain[chain.len() - 1];
        let is_worthwhile = |layout: &Layout| {
            // Scattered stores are slow, but still beat a separate copy into an output.
            let keeps_rows = layout
                .flattened()
                .last()
                .is_none_or(|mode| mode.stride == 1);
            let is_possible = |anchor| {
                self.limits.fuses_epilogue(anchor) && self.limits.fuses_store(anchor, layout)
            };
            layout.is_contiguous()
                || ((keeps_rows || self.users.is_output(end))
                    && kernel.anchor.as_ref().is_none_or(is_possible))
        };
        let slots = [self.in_place.slot_of_input(end).cloned(), None];
        let mut places = slots.into_iter().map(|slot| Place { value: end, slot });
        let found = places.find_map(|place| {
            let layout = self.layout_through_views(&chain, &place, &kernel.shape)?;
            is_worthwhile(&layout).then_some((place, layout))
        });
        found.unwrap_or_else(|| (Place::own(member), Layout::contiguous(&kernel.shape)))
    }

    /// Where each coordinate of `shape` lands, given the place of the last of a chain of
    /// invertible views.
    fn layout_through_views(
        &self,
        chain: &[ValueId],
        place: &Place,
        shape: &Shape,
    ) -> Option<Layout> {
        let mut layout = place.layout(self.module);
        for link in chain.windows(2).rev() {
            layout = match &self.module[link[1]].op {
                Op::Transpose(permutation) => layout.transpose(&inverse_permutation(permutation)),
                _ => layout.reshape(&self.module.ty(link[0]).shape)?,
            };
        }
        layout.reshape(shape)
    }
}

/// Whether an expression only checks what it loads, which is cheaper to repeat than to store.
fn is_checked_load(expr: &Expr) -> bool {
    expr.len() == 2 && expr.has_checks()
}
