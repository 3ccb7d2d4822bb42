//! In-place concatenation: producers write straight into the buffer of the result.
//!
//! The last concatenation that uses a value claims it for a [`Slot`] of its buffer. An earlier one
//! that is itself claimed, or whose inputs already lie side by side, gets a slot too. So a network
//! that keeps appending to a list of features, as DenseNet does, copies none of them.

use std::collections::HashMap;

use tachylite_ir::{Dim, Layout, Mode, Module, Op, TensorType, ValueId};

use crate::Limits;
use crate::users::Users;

/// Kernels that share a buffer must not share a vector of it.
const ALIGNMENT_BYTES: usize = 16;

/// How far back from a value its kernel's anchor is looked for.
const LONGEST_EPILOGUE: usize = 32;

/// How many levels of concatenations are looked through for inputs that lie side by side.
const DEEPEST_NESTING: usize = 2;

/// A position along the axis of `whole`, a concatenation that has a buffer of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Slot {
    pub whole: ValueId,
    axis: usize,
    start: Dim,
}

/// A value, and where it is stored: in a slot, or else in a buffer of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub value: ValueId,
    pub slot: Option<Slot>,
}

impl Place {
    pub fn own(value: ValueId) -> Self {
        let slot = None;
        Self { value, slot }
    }

    pub fn buffer_type(&self, module: &Module) -> TensorType {
        let whole = (self.slot.as_ref()).map_or(self.value, |slot| slot.whole);
        module.ty(whole).clone()
    }

    /// Where each element of the value is in the buffer.
    pub fn layout(&self, module: &Module) -> Layout {
        let (buffer, shape) = (self.buffer_type(module).shape, &module.ty(self.value).shape);
        let stride = |axis: usize| buffer[axis + 1..].iter().product::<Dim>();
        let offset = (self.slot.as_ref()).map(|slot| &slot.start * stride(slot.axis));
        let axes = shape.iter().enumerate().map(|(axis, size)| {
            let (size, stride) = (size.clone(), stride(axis));
            vec![Mode { size, stride }]
        });
        Layout::new(offset.unwrap_or(Dim::ZERO), axes)
    }
}

/// Where the inputs of a concatenation are if it lies in the given slot.
pub(super) fn places_of_inputs(module: &Module, concat: ValueId, slot: &Slot) -> Vec<Place> {
    let mut next = slot.clone();
    let place = |&value: &ValueId| {
        let slot = Some(next.clone());
        next.start = &next.start + &module.ty(value).shape[next.axis];
        Place { value, slot }
    };
    module[concat].inputs.iter().map(place).collect()
}

/// The plan for all concatenations. One that it leaves out is a kernel.
#[derive(Default)]
pub(super) struct InPlaceConcats {
    concats: HashMap<ValueId, Slot>,
    inputs: HashMap<ValueId, Slot>,
}

impl InPlaceConcats {
    /// Only the appends, which have no kernel and so must be in place.
    pub fn required(module: &Module, users: &Users, _: &dyn Limits) -> Self {
        let mut in_place = Self::default();
        for (whole, _) in module
            .iter()
            .filter(|(_, instruction)| instruction.op == Op::Append)
        {
            let (axis, start) = (0, Dim::ZERO);
            in_place.claim(module, users, whole, Slot { whole, axis, start });
        }
        in_place
    }

    pub fn plan(module: &Module, users: &Users, limits: &dyn Limits) -> Self {
        let mut in_place = Self::required(module, users, limits);
        for (concat, instruction) in module.iter().rev() {
            let Op::Concat { axis } = instruction.op else {
                continue;
            };
            if !(instruction.inputs.iter()).all(|&input| is_aligned(module.ty(input), axis)) {
                continue;
            }
            let own = Slot {
                whole: concat,
                axis,
                start: Dim::ZERO,
            };
            let claimed = in_place
                .inputs
                .get(&concat)
                .filter(|slot| slot.axis == axis);
            let slot = (claimed.cloned())
                .or_else(|| in_place.slot_around_inputs(module, concat, DEEPEST_NESTING))
                .or_else(|| {
                    in_place
                        .saves_work(module, users, limits, &own)
                        .then_some(own)
                });
            if let Some(slot) = slot {
                in_place.claim(module, users, concat, slot);
            }
        }
        in_place
    }

    /// Puts a concatenation in a slot, and with it those of its inputs that are still free.
    fn claim(&mut self, module: &Module, users: &Users, concat: ValueId, slot: Slot) {
        let places = places_of_inputs(module, concat, &slot);
        let is_append = module[concat].op == Op::Append;
        for Place { value, slot } in places.into_iter().skip(usize::from(is_append)) {
            // An output needs a buffer of its own.
            if let Some(slot) = slot.filter(|_| !users.is_output(value)) {
                self.inputs.entry(value).or_insert(slot);
            }
        }
        self.concats.insert(concat, slot);
    }

    /// Where a concatenation is, if it happens in place.
    pub fn slot_of_concat(&self, concat: ValueId) -> Option<&Slot> {
        self.concats.get(&concat)
    }

    /// Where a value's kernel should store it, if a concatenation has claimed it.
    pub fn slot_of_input(&self, value: ValueId) -> Option<&Slot> {
        self.inputs.get(&value)
    }

    /// The slot of a concatenation whose inputs already lie side by side. They may do so within
    /// further concatenations, which is how one with too many inputs for a kernel is split.
    fn slot_around_inputs(&self, module: &Module, concat: ValueId, depth: usize) -> Option<Slot> {
        let Op::Concat { axis } = module[concat].op else {
            return None;
        };
        let slot_of = |value: ValueId| match self.inputs.get(&value) {
            Some(slot) => Some(slot.clone()),
            None => self.slot_around_inputs(module, value, depth.checked_sub(1)?),
        };
        let first = slot_of(module[concat].inputs[0]).filter(|first| first.axis == axis)?;
        let is_there = |place: &Place| slot_of(place.value) == place.slot;
        (places_of_inputs(module, concat, &first)
            .iter()
            .all(is_there))
        .then_some(first)
    }

    /// Whether at least half the inputs would need no copy, since each copy is a kernel.
    fn saves_work(&self, module: &Module, users: &Users, limits: &dyn Limits, own: &Slot) -> bool {
        let places = places_of_inputs(module, own.whole, own);
        let is_free = |place: &&Place| {
            let can_store = |anchor: &Op| {
                limits.fuses_epilogue(anchor) && limits.fuses_store(anchor, &place.layout(module))
            };
            let is_nested = module[place.value].op == module[own.whole].op;
            !self.inputs.contains_key(&place.value)
                && !users.is_output(place.value)
                && (is_nested || producing_anchor(module, place.value).is_some_and(can_store))
        };
        2 * places.iter().filter(is_free).count() >= places.len()
    }
}

fn is_aligned(ty: &TensorType, axis: usize) -> bool {
    let run = ty.shape[axis..].iter().product::<Dim>();
    run != 0 && (run * ty.dtype.bytes_for(1)).is_multiple_of(ALIGNMENT_BYTES)
}

/// The anchor whose kernel is likely to compute a value.
fn producing_anchor(module: &Module, mut value: ValueId) -> Option<&Op> {
    let is_computed = |&input: &ValueId| {
        let op = &module[input].op;
        !op.is_leaf() && !matches!(op, Op::Broadcast(_) | Op::Slice(_))
    };
    for _ in 0..LONGEST_EPILOGUE {
        let instruction = &module[Some(value).filter(is_computed)?];
        match instruction.op {
            Op::Elementwise(_) | Op::Check(_) | Op::Reshape(_) | Op::Transpose(_) => {
                value = instruction
                    .inputs
                    .iter()
                    .copied()
                    .filter(is_computed)
                    .max()?;
            }
            _ => return Some(&instruction.op),
        }
    }
    None
}
