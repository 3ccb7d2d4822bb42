//! Sequences and optionals, which exist only while importing.
//!
//! A short sequence is a list of values. A long one is packed into tensors, so that one plan serves every
//! length. An operator that cannot work on that [form](forms) lists it again.

pub mod forms;

use std::rc::Rc;

use tachylite_frontend::{Dependence, Iteration, Value, normalize_axis};
use tachylite_host::ragged;
use tachylite_ir::{DType, Dim, Result, Scalar, bail, ensure};

use crate::import::{Item, Node};
use crate::model::BodyId;

/// The most members that splitting a tensor, or a batch of maps, may give.
const MAX_MEMBERS: i64 = 1 << 16;

/// An input or a split with more members than this is stacked, if they have one shape.
pub const MAX_LISTED: usize = 8;

fn members(node: Node) -> Result<Rc<[Item]>> {
    match node.required_item(0)? {
        sequence if sequence.is_sequence() => forms::listed(node, &sequence),
        Item::Map(parts) if let Some(rows) = rows_of_maps(node, &parts) => {
            let count = node.tracer.pin(&rows.dim(0));
            ensure!(
                count <= MAX_MEMBERS,
                Unsupported,
                "at most {MAX_MEMBERS} maps can be taken apart"
            );
            let map = |row| Item::map(parts[0].clone(), rows.at(0, row).into());
            Ok((0..count).map(map).collect())
        }
        _ => bail!(InvalidModel, "input 0 is not a sequence"),
    }
}

/// The values, if the parts of an [`Item::Map`] stand for a sequence of maps.
fn rows_of_maps<'a>(node: Node<'a>, [_, values]: &[Item; 2]) -> Option<Value<'a>> {
    Some(node.seeing_codes().tensor(values)).filter(|values| values.rank() == 2)
}

/// Sequences hold only tensors and maps, which also keeps them from nesting without end.
fn sequence_of(node: Node, members: Vec<Item>) -> Item {
    for member in &members {
        if !matches!(member, Item::Map(parts) if rows_of_maps(node, parts).is_none()) {
            node.seeing_codes().tensor(member);
        }
    }
    Item::Sequence(members.into())
}

/// A position that may count from the end of `length` members, and must be below `limit`.
fn position(given: Value, length: usize, limit: usize) -> Result<usize> {
    let given = given.to_int()?;
    let position = if given < 0 {
        given + length as i64
    } else {
        given
    };
    ensure!(
        (0..limit as i64).contains(&position),
        InvalidInput,
        "a sequence of {length} has no position {given}"
    );
    Ok(position as usize)
}

pub fn construct(node: Node) -> Item {
    sequence_of(node, node.items(0))
}

pub fn length(node: Node) -> Result<Value> {
    let length = match node.required_item(0)? {
        Item::Stacked(rows) | Item::Ragged([_, rows]) => node.tracer.value(rows).dim(0),
        _ => members(node)?.len().into(),
    };
    Ok(node.tracer.size(DType::I64, &length))
}

pub fn at(node: Node) -> Result<Item> {
    let (tracer, given) = (node.tracer, node.input(1));
    let checked = |rows: Value| {
        given
            .reshape(&[])
            .indices_into(&rows.dim(0))
            .wrap_negative(&rows.dim(0))
    };
    Ok(match node.required_item(0)? {
        Item::Stacked(rows) => match (tracer.value(rows), checked(tracer.value(rows))) {
            (rows, position) if position.dependence() <= Dependence::Sizes => {
                rows.at(0, position.to_dim()?).into()
            }
            (rows, position) => rows.gather(0, position).into(),
        },
        Item::Ragged(parts) => {
            let [elements, layout] = parts.map(|part| tracer.value(part));
            let (start, row) = node.data_dependent_size(|| {
                let (position, counts) = (checked(layout).cast(DType::I64), layout.at(1, 0));
                let before = counts.only_if(counts.positions(0).less(position), 0);
                (before.sum(0).opaque(), vec![layout.gather(0, position)])
            })?;
            forms::ragged_member(elements, start, &row[0].to_dims()?).into()
        }
        _ => {
            let members = members(node)?;
            members[position(given, members.len(), members.len())?].clone()
        }
    })
}

pub fn insert(node: Node) -> Result<Item> {
    if let (sequence @ (Item::Stacked(_) | Item::Ragged(_)), None) =
        (node.required_item(0)?, node.item(2))
    {
        let last = sequence_of(node, vec![node.required_item(1)?]);
        return forms::joined(node, &[sequence, last]);
    }
    let mut members = members(node)?.to_vec();
    let length = members.len();
    let place = node
        .optional(2)
        .map_or(Ok(length), |given| position(given, length, length + 1))?;
    members.insert(place, node.required_item(1)?);
    Ok(sequence_of(node, members))
}

pub fn erase(node: Node) -> Result<Item> {
    let mut members = members(node)?.to_vec();
    let given = node
        .optional(1)
        .unwrap_or_else(|| node.tracer.number(DType::I64, -1.0));
    members.remove(position(given, members.len(), members.len())?);
    Ok(Item::Sequence(members.into()))
}

/// The rows of a tensor, joined along one of their own axes.
pub fn concat_rows(rows: Value, axis: i64) -> Result<Value> {
    let axis = normalize_axis(axis, rows.rank() - 1)?;
    Ok(rows.move_axis(0, axis).merge(axis..axis + 2))
}

pub fn concat(node: Node) -> Result<Item> {
    let axis = node.required("axis", Node::optional_int)?;
    let (tracer, is_new) = (node.tracer, node.flag("new_axis", false));
    match node.required_item(0)? {
        Item::Stacked(rows) => {
            let rows = tracer.value(rows);
            ensure!(
                tracer.less(0, rows.dim(0)),
                InvalidInput,
                "the sequence is empty"
            );
            return Ok(match is_new {
                true => rows.move_axis(0, rows.axis(axis)?).into(),
                false => concat_rows(rows, axis)?.into(),
            });
        }
        Item::Ragged(parts) => {
            let (kernel, parts) = (
                ragged::concat(axis, is_new),
                parts.map(|part| tracer.value(part)),
            );
            return Ok(node.call_unranked(kernel, &parts, &[parts[0].dtype()])?[0].into());
        }
        _ => {}
    }
    let members = members(node)?;
    let parts = node.seeing_codes().tensors(&members);
    ensure!(!parts.is_empty(), InvalidInput, "the sequence is empty");
    let whole = match is_new {
        true => tracer.stack(&parts, parts[0].unsqueeze(0).axis(axis)?),
        false => tracer.concat(&parts, parts[0].axis(axis)?),
    };
    Ok(match members[0] {
        Item::Coded(dtype, _) => Item::of_type(dtype, whole),
        _ => whole.into(),
    })
}

pub fn split(node: Node) -> Result<Item> {
    let (x, given) = (node.seeing_codes().input(0), node.optional(1));
    let axis = x.axis(node.int("axis", 0))?;
    let drops_axis = given.is_none() && !node.flag("keepdims", true);
    let lengths = match given {
        Some(lengths) if lengths.rank() > 0 => lengths.to_dims()?,
        _ => {
            let chunk = given.map_or(Ok(Dim::ONE), Value::to_dim)?;
            require!(node.tracer.less(0, &chunk), "the pieces must not be empty");
            let count = x.dim(axis).div_ceil(&chunk);
            ensure!(
                !node.tracer.less(MAX_MEMBERS, &count),
                Unsupported,
                "a tensor splits into at most {MAX_MEMBERS} pieces"
            );
            if node.dtype_of(0) == x.dtype()
                && node.tracer.less(MAX_LISTED, &count)
                && node.tracer.equal(&count * &chunk, x.dim(axis))
            {
                let pieces = if drops_axis {
                    x
                } else {
                    x.split_axis(axis, &[count, chunk])
                };
                return Ok(Item::Stacked(pieces.move_axis(axis, 0).id));
            }
            let count = node.tracer.pin(&count);
            let length = |piece| {
                if piece + 1 < count {
                    chunk.clone()
                } else {
                    x.dim(axis) - &chunk * piece
                }
            };
            (0..count).map(length).collect()
        }
    };
    let pieces = x.split(axis, &lengths).into_iter();
    let member = |piece: Value| {
        let piece = if drops_axis {
            piece.squeeze(axis)
        } else {
            piece
        };
        Item::of_type(node.dtype_of(0), piece)
    };
    Ok(Item::Sequence(pieces.map(member).collect()))
}

/// `SequenceMap` as one scan, if all its sequences are stacked.
fn map_rows(node: Node, body: BodyId, inputs: &[Item], length: &Dim) -> Result<Vec<Item>> {
    let mapped = node.tracer.scan(length, Vec::new(), |number, state| {
        let argument = |input: &Item| match *input {
            Item::Stacked(rows) if node.tracer.equal(node.tracer.value(rows).dim(0), length) => {
                Ok(node.tracer.value(rows).gather(0, number).into())
            }
            _ if input.is_sequence() => bail!(Unsupported, "the sequences differ in form"),
            _ => Ok(input.clone()),
        };
        let arguments = inputs.iter().map(argument).collect::<Result<_>>()?;
        let results = node.tensors(&node.run_trip(body, number, arguments)?);
        Ok(Iteration { state, results })
    })?;
    Ok(Vec::from_iter(
        mapped.results.iter().map(|rows| Item::Stacked(rows.id)),
    ))
}

pub fn map(node: Node) -> Result<Vec<Item>> {
    let (body, mut inputs) = (node.required("body", Node::optional_graph)?, node.items(0));
    if let (Some(&Item::Stacked(rows)), None) = (inputs.first(), node.saved()) {
        let length = node.tracer.value(rows).dim(0);
        if let Some(outputs) = node.speculate(|| map_rows(node, body, &inputs, &length))? {
            return Ok(outputs);
        }
    }
    for input in inputs.iter_mut().filter(|input| input.is_sequence()) {
        *input = Item::Sequence(forms::listed(node, input)?);
    }
    let length = members(node)?.len();
    let mut rows = node.saved().unwrap_or_default();
    while rows.len() < length {
        let argument = |input: &Item| match input {
            Item::Sequence(members) if members.len() == length => Ok(members[rows.len()].clone()),
            Item::Sequence(_) => bail!(InvalidInput, "the sequences differ in length"),
            other => Ok(other.clone()),
        };
        let number = node.tracer.size(DType::I64, &rows.len().into());
        match node.run_trip(
            body,
            number,
            inputs.iter().map(argument).collect::<Result<_>>()?,
        ) {
            Ok(outputs) => rows.push(sequence_of(node, outputs)),
            Err(_) if node.tracer.has_graph_break() => return Err(node.graph_break_with(rows)),
            Err(error) => return Err(error),
        }
    }
    let column = |position: usize| {
        let member = |row: &Item| match row {
            Item::Sequence(outputs) => outputs.get(position).cloned(),
            _ => None,
        };
        Item::Sequence(rows.iter().filter_map(member).collect())
    };
    Ok((0..node.body(body).outputs.len()).map(column).collect())
}

pub fn optional(node: Node) -> Item {
    node.item(0).unwrap_or(Item::Absent)
}

pub fn has_element(node: Node) -> Value {
    let is_present = !matches!(optional(node), Item::Absent);
    node.tracer.constant(Scalar::from(is_present))
}

pub fn get_element(node: Node) -> Result<Item> {
    match optional(node) {
        Item::Absent => bail!(InvalidInput, "the optional is empty"),
        element => Ok(element),
    }
}
