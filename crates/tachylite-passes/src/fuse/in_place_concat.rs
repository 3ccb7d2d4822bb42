//! Deciding which concatenations happen in place.
//!
//! The last concatenation that uses a value claims it for a [`Region`] of its buffer. An earlier
//! one that is itself claimed, or whose inputs already lie side by side, is a region too. So a
//! network that keeps appending to a list of features copies none of them.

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

/// Positions along the axis of a concatenation that has a buffer of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Region {
    pub whole: ValueId,
    axis: usize,
    start: Dim,
}

/// A value, and where it is stored: in a region, or else in a buffer of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub value: ValueId,
    pub region: Option<Region>,
}

impl Place {
    pub fn own(value: ValueId) -> Self {
        let region = None;
        Self { value, region }
    }

    pub fn buffer_type(&self, module: &Module) -> TensorType {
        let whole = (self.region.as_ref()).map_or(self.value, |region| region.whole);
        module.ty(whole).clone()
    }

    /// Where each element of the value is in the buffer.
    pub fn layout(&self, module: &Module) -> Layout {
        let (buffer, shape) = (self.buffer_type(module).shape, &module.ty(self.value).shape);
        let stride = |axis: usize| buffer[axis + 1..].iter().product::<Dim>();
        let offset = (self.region.as_ref()).map(|region| &region.start * stride(region.axis));
        let axes = shape.iter().enumerate().map(|(axis, size)| {
            let (size, stride) = (size.clone(), stride(axis));
            vec![Mode { size, stride }]
        });
        Layout::new(offset.unwrap_or(Dim::ZERO), axes)
    }
}

/// Where the inputs of a concatenation are if it lies in the given region.
pub(super) fn places_of_inputs(module: &Module, concat: ValueId, region: &Region) -> Vec<Place> {
    let mut next = region.clone();
    let place = |&value: &ValueId| {
        let region = Some(next.clone());
        next.start = &next.start + &module.ty(value).shape[next.axis];
        Place { value, region }
    };
    module[concat].inputs.iter().map(place).collect()
}

/// The plan for all concatenations. One that it leaves out is a kernel.
#[derive(Default)]
pub(super) struct Joins {
    concats: HashMap<ValueId, Region>,
    parts: HashMap<ValueId, Region>,
}

impl Joins {
    /// Only what has no kernel to fall back on: each append.
    pub fn required(module: &Module, users: &Users, _: &dyn Limits) -> Self {
        let mut joins = Self::default();
        for (whole, _) in module
            .iter()
            .filter(|(_, instruction)| instruction.op == Op::Append)
        {
            let (axis, start) = (0, Dim::ZERO);
            joins.claim(module, users, whole, Region { whole, axis, start });
        }
        joins
    }

    pub fn plan(module: &Module, users: &Users, limits: &dyn Limits) -> Self {
        let mut joins = Self::required(module, users, limits);
        for (concat, instruction) in module.iter().rev() {
            let Op::Concat { axis } = instruction.op else {
                continue;
            };
            if !(instruction.inputs.iter()).all(|&input| is_aligned(module.ty(input), axis)) {
                continue;
            }
            let own = Region {
                whole: concat,
                axis,
                start: Dim::ZERO,
            };
            let claimed = joins
                .parts
                .get(&concat)
                .filter(|region| region.axis == axis);
            let region = (claimed.cloned())
                .or_else(|| joins.region_around_inputs(module, concat, DEEPEST_NESTING))
                .or_else(|| joins.saves_work(module, users, limits, &own).then_some(own));
            if let Some(region) = region {
                joins.claim(module, users, concat, region);
            }
        }
        joins
    }

    /// Puts a concatenation in a region, and with it those of its inputs that are still free.
    fn claim(&mut self, module: &Module, users: &Users, concat: ValueId, region: Region) {
        let places = places_of_inputs(module, concat, &region);
        let is_append = module[concat].op == Op::Append;
        for Place { value, region } in places.into_iter().skip(usize::from(is_append)) {
            // An output needs a buffer of its own.
            if let Some(region) = region.filter(|_| !users.is_output(value)) {
                self.parts.entry(value).or_insert(region);
            }
        }
        self.concats.insert(concat, region);
    }

    /// Where a concatenation is, if it happens in place.
    pub fn region_of_concat(&self, concat: ValueId) -> Option<&Region> {
        self.concats.get(&concat)
    }

    /// Where a value's kernel should store it, if a concatenation has claimed it.
    pub fn region_of_part(&self, value: ValueId) -> Option<&Region> {
        self.parts.get(&value)
    }

    /// The region of a concatenation whose inputs already lie side by side. They may do so within
    /// further concatenations, which is how one with too many inputs for a kernel is split.
    fn region_around_inputs(
        &self,
        module: &Module,
        concat: ValueId,
        depth: usize,
    ) -> Option<Region> {
        let Op::Concat { axis } = module[concat].op else {
            return None;
        };
        let region_of = |value: ValueId| match self.parts.get(&value) {
            Some(region) => Some(region.clone()),
            None => self.region_around_inputs(module, value, depth.checked_sub(1)?),
        };
        let first = region_of(module[concat].inputs[0]).filter(|first| first.axis == axis)?;
        let is_there = |place: &Place| region_of(place.value) == place.region;
        (places_of_inputs(module, concat, &first)
            .iter()
            .all(is_there))
        .then_some(first)
    }

    /// Whether at least half the inputs would need no copy, since each copy is a kernel.
    fn saves_work(
        &self,
        module: &Module,
        users: &Users,
        limits: &dyn Limits,
        own: &Region,
    ) -> bool {
        let places = places_of_inputs(module, own.whole, own);
        let is_free = |place: &&Place| {
            let can_store = |anchor: &Op| {
                limits.fuses_epilogue(anchor) && limits.fuses_store(anchor, &place.layout(module))
            };
            let is_nested = module[place.value].op == module[own.whole].op;
            !self.parts.contains_key(&place.value)
                && !users.is_output(place.value)
                && (is_nested || anchor_behind(module, place.value).is_some_and(can_store))
        };
        2 * places.iter().filter(is_free).count() >= places.len()
    }
}

fn is_aligned(ty: &TensorType, axis: usize) -> bool {
    let run = ty.shape[axis..].iter().product::<Dim>();
    run != 0 && (run * ty.dtype.bytes_for(1)).is_multiple_of(ALIGNMENT_BYTES)
}

/// The anchor whose kernel is likely to compute a value.
fn anchor_behind(module: &Module, mut value: ValueId) -> Option<&Op> {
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
