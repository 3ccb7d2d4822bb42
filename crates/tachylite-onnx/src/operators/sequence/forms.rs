//! Converting between the three forms of a sequence: listed, stacked and ragged.

use std::rc::Rc;

use tachylite_frontend::Value;
use tachylite_host::ragged::{LAYOUT_WIDTH, MAX_RANK};
use tachylite_ir::{DType, Dim, Result, bail, ensure};

use super::MAX_MEMBERS;
use crate::import::{Item, Node};

/// The members one by one, which compiles their number in.
pub fn listed(node: Node, sequence: &Item) -> Result<Rc<[Item]>> {
    let tracer = node.tracer;
    let count = |rows: Value| {
        let count = tracer.pin(&rows.dim(0));
        ensure!(
            count <= MAX_MEMBERS,
            Unsupported,
            "at most {MAX_MEMBERS} members can be taken apart"
        );
        Ok(count)
    };
    match *sequence {
        Item::Sequence(ref members) => Ok(members.clone()),
        Item::Stacked(rows) => {
            let rows = tracer.value(rows);
            Ok((0..count(rows)?)
                .map(|row| rows.at(0, row).into())
                .collect())
        }
        Item::Ragged(parts) => {
            let ([elements, layout], mut start) = (parts.map(|part| tracer.value(part)), 0);
            count(layout)?;
            let member = |row: &[i64]| {
                let sizes = Vec::from_iter(row.iter().map(|&size| Dim::from(size)));
                start += row[0];
                ragged_member(elements, (start - row[0]).into(), &sizes).into()
            };
            Ok(layout.to_ints()?.chunks(LAYOUT_WIDTH).map(member).collect())
        }
        _ => bail!(InvalidModel, "expected a sequence"),
    }
}

/// The member that begins at `start` and has this row of the layout.
pub fn ragged_member<'a>(elements: Value<'a>, start: Dim, row: &[Dim]) -> Value<'a> {
    let shape = &row[2..][..elements.tracer.pin(&row[1]) as usize];
    let count = shape.iter().fold(Dim::ONE, |count, size| count * size);
    elements.slice(0, start, count).reshape(shape)
}

/// The members of some sequences in turn, as runs of one shape that are stacked along the first axis.
fn runs<'a>(node: Node<'a>, sequences: &[Item]) -> Option<Vec<Value<'a>>> {
    let mut runs = Vec::new();
    for sequence in sequences {
        match sequence {
            Item::Stacked(rows) => runs.push(node.tracer.value(*rows)),
            Item::Sequence(members)
                if members
                    .iter()
                    .all(|member| matches!(member, Item::Tensor(_))) =>
            {
                runs.extend(
                    members
                        .iter()
                        .map(|member| node.tensor(member).unsqueeze(0)),
                );
            }
            _ => return None,
        }
    }
    Some(runs)
}

/// The members of some sequences as the rows of one tensor, if there are any and they have one type and
/// shape.
pub fn stacked<'a>(node: Node<'a>, sequences: &[Item]) -> Option<Value<'a>> {
    let runs = runs(node, sequences)?;
    let first = *runs.first()?;
    let is_alike = |run: &Value| {
        (run.dtype(), run.rank()) == (first.dtype(), first.rank())
            && (1..run.rank()).all(|axis| node.tracer.equal(run.dim(axis), first.dim(axis)))
    };
    runs.iter()
        .all(is_alike)
        .then(|| node.tracer.concat(&runs, 0))
}

/// The members of some sequences as the elements and the layout of a ragged tensor, if there are any
/// and they are numbers of one type.
pub fn ragged<'a>(node: Node<'a>, sequences: &[Item]) -> Option<[Value<'a>; 2]> {
    let (tracer, mut parts) = (node.tracer, Vec::new());
    for sequence in sequences {
        if let Item::Ragged(own) = sequence {
            parts.push(own.map(|part| tracer.value(part)));
            continue;
        }
        for run in runs(node, std::slice::from_ref(sequence))? {
            let shape = run.dims(1..);
            if shape.len() > MAX_RANK || run.dtype() == DType::String {
                return None;
            }
            let count = shape.iter().fold(Dim::ONE, |count, size| count * size);
            let mut row = [vec![count, shape.len().into()], shape].concat();
            row.resize(LAYOUT_WIDTH, Dim::ZERO);
            let layout =
                (tracer.vector(DType::I64, &row)).broadcast_to(&[run.dim(0), LAYOUT_WIDTH.into()]);
            parts.push([run.flatten(), layout]);
        }
    }
    let dtype = parts.first()?[0].dtype();
    let joined =
        |which: usize| tracer.concat(&Vec::from_iter(parts.iter().map(|part| part[which])), 0);
    (parts.iter().all(|[elements, _]| elements.dtype() == dtype)).then(|| [0, 1].map(joined))
}

/// The members of some sequences in turn. They stay listed if all of them are.
pub fn joined(node: Node, sequences: &[Item]) -> Result<Item> {
    if sequences
        .iter()
        .any(|part| !matches!(part, Item::Sequence(_)))
    {
        if let Some(rows) = stacked(node, sequences) {
            return Ok(Item::Stacked(rows.id));
        }
        if let Some(parts) = ragged(node, sequences) {
            return Ok(Item::Ragged(parts.map(|part| part.id)));
        }
        ensure!(
            !sequences.iter().any(|part| matches!(part, Item::Ragged(_))),
            Unsupported,
            "the members of a long sequence must have one type, and at most {MAX_RANK} axes"
        );
    }
    let lists = sequences.iter().map(|sequence| listed(node, sequence));
    Ok(Item::Sequence(
        lists.collect::<Result<Vec<_>>>()?.concat().into(),
    ))
}
