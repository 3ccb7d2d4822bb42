//! Slice hoisting: a slice moves towards the inputs, so that only the part of a value that is read is
//! computed. The pass's name is `narrow-to-slices`.
//!
//! A classifier reads one token of its encoder's last layer, and a language model often needs the
//! logits of one position. The rest of that layer is wasted. A backward analysis finds what is
//! demanded of each value, through every operator that treats positions separately.

use tachylite_ir::{Access, Dim, Module, Op, Result, Slice, ValueId};

use crate::rewrite::rebuild;

/// A slice that ends up just after an anchor takes that anchor's epilogue away, so it must shrink its
/// axis by this much to be worth moving.
const MIN_SHRINK_FACTOR: i64 = 4;

/// What all the users of a value read of it.
#[derive(Clone, PartialEq)]
enum Demand {
    Nothing,
    Part(Slice),
    Whole,
}

/// The part that is computed of a value, and the part that this takes of each input.
struct HoistedSlice {
    part: Slice,
    inputs: Vec<Option<Slice>>,
}

/// Computes no more of each value than the slices that follow it keep.
pub fn hoist_slices(module: &Module) -> Result<Module> {
    let hoisted = analyze_demand(module);
    let nested = |_, nested: &Module| hoist_slices(nested);
    rebuild(module, nested, |rewriter, value, mut op, mut inputs| {
        let is_sliced = |position: usize| hoisted[module[value].inputs[position].index()].is_some();
        if let Some(HoistedSlice {
            part,
            inputs: parts,
        }) = &hoisted[value.index()]
        {
            for (position, part) in parts.iter().enumerate() {
                if let Some(part) = part.clone().filter(|_| !is_sliced(position)) {
                    inputs[position] = rewriter.emit(Op::Slice(part), &[inputs[position]])?;
                }
            }
            if let Op::Reshape(shape) | Op::Broadcast(shape) = &mut op {
                *shape = shape.with(part.axis, &part.length);
            }
        }
        match op {
            Op::Slice(_) if is_sliced(0) => Ok(inputs[0]),
            _ => rewriter.emit(op, &inputs),
        }
    })
}

fn analyze_demand(module: &Module) -> Vec<Option<HoistedSlice>> {
    let mut demands = vec![Demand::Nothing; module.len()];
    for output in module.outputs() {
        demands[output.index()] = Demand::Whole;
    }
    let mut hoisted = Vec::with_capacity(module.len());
    for (value, instruction) in module.iter().rev() {
        let sliced = match &demands[value.index()] {
            Demand::Part(part) => parts_of_inputs(module, value, part).map(|inputs| HoistedSlice {
                part: part.clone(),
                inputs,
            }),
            _ => None,
        };
        for (position, &input) in instruction.inputs.iter().enumerate() {
            let part = match (&sliced, &instruction.op) {
                (Some(sliced), _) => sliced.inputs[position].clone(),
                (None, Op::Slice(slice)) if is_thin(module, input, slice) => Some(slice.clone()),
                _ => None,
            };
            let demand = part.map_or(Demand::Whole, Demand::Part);
            let known = &mut demands[input.index()];
            let agrees = *known == Demand::Nothing || *known == demand;
            *known = if agrees { demand } else { Demand::Whole };
        }
        hoisted.push(sliced);
    }
    hoisted.reverse();
    hoisted
}

fn is_thin(module: &Module, input: ValueId, slice: &Slice) -> bool {
    let size = &module.ty(input).shape[slice.axis];
    let is_few =
        |length| (size.as_constant()).is_none_or(|size| length <= size / MIN_SHRINK_FACTOR);
    // Any other symbol may be one that is not yet known further up.
    let is_movable = slice.start.symbols().is_subset(&size.symbols());
    is_movable && slice.length.as_constant().is_some_and(is_few)
}

/// The part of each input that a part of a value takes, where `None` is all of it. Gives nothing
/// if the operator mixes the positions along that axis.
fn parts_of_inputs(module: &Module, value: ValueId, part: &Slice) -> Option<Vec<Option<Slice>>> {
    let (inputs, shape) = (&module[value].inputs, &module.ty(value).shape);
    let along = |axis: usize| {
        Some(Slice {
            axis,
            ..part.clone()
        })
    };
    let same = || Some(part.clone());
    let input_shape = |position: usize| &module.ty(inputs[position]).shape;
    // Rows are the last axis but one, and any before that are batch axes.
    let from_end = shape.len() - part.axis;
    Some(match &module[value].op {
        op if op.access() == Access::Pointwise => vec![same(); inputs.len()],
        op if op.access() == Access::Rowwise && from_end > 1 => vec![same(); inputs.len()],
        Op::MatMul { .. } if from_end > 1 => {
            let is_batched = from_end > 2 && input_shape(1).len() > 2;
            vec![same(), same().filter(|_| is_batched)]
        }
        Op::GatherMatMul if from_end > 1 => vec![same(), None, same()],
        Op::Attention(_) if from_end > 1 => {
            let of_keys = same().filter(|_| from_end > 2);
            [same(), of_keys.clone(), of_keys, same(), same()][..inputs.len()].to_vec()
        }
        // Its queries are the last positions, however many they are.
        Op::PagedAttention(_) if part.axis == 2 && &part.start + &part.length == shape[2] => {
            let has_queries = |position: usize| same().filter(|_| !(1..5).contains(&position));
            (0..inputs.len()).map(has_queries).collect()
        }
        Op::Transpose(permutation) => vec![along(permutation[part.axis])],
        Op::Broadcast(_) => vec![same().filter(|_| input_shape(0)[part.axis] != 1)],
        Op::Reshape(_) => {
            let outer = |shape: &[Dim], axis: usize| shape[..axis].iter().product::<Dim>();
            let is_kept = |&axis: &usize| {
                input_shape(0)[axis] == shape[part.axis]
                    && outer(input_shape(0), axis) == outer(shape, part.axis)
            };
            let axis = (0..input_shape(0).len()).find(is_kept);
            vec![along(axis.filter(|_| !shape.contains(&Dim::ZERO))?)]
        }
        _ => return None,
    })
}
