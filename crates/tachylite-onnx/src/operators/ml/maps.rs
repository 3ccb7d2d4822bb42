//! Making maps of scores, and features of maps.

use std::collections::BTreeMap;

use tachylite_ir::{Result, Tensor};

use super::{expect_features, labels};
use crate::import::{Item, Node};

/// The distinct labels in ascending order, and the column of each.
fn sorted<Label: Ord>(labels: &[Label]) -> (Vec<&Label>, Vec<i64>) {
    BTreeMap::from_iter(labels.iter().zip(0..))
        .into_iter()
        .unzip()
}

pub fn zip(node: Node) -> Result<Item> {
    let scores = node.input(0);
    let scores = match scores.rank() {
        1 => scores.unsqueeze(0),
        _ => scores,
    };
    scores.sizes::<2>()?;
    expect_features(scores, &labels(node)?.0.count())?;
    let (keys, columns) = match node.texts("classlabels_strings") {
        Some(labels @ [_, ..]) => {
            let (keys, columns) = sorted(labels);
            (Tensor::from_strings([keys.len()], keys)?, columns)
        }
        _ => {
            let (keys, columns) = sorted(node.required("classlabels_int64s", Node::ints)?);
            let keys = Vec::from_iter(keys.into_iter().copied());
            (Tensor::vector(keys), columns)
        }
    };
    let values = match columns.iter().copied().eq(0..columns.len() as i64) {
        true => scores.slice(1, 0, columns.len()),
        false => scores.gather(1, node.tracer.constant(Tensor::vector(columns))),
    };
    Ok(Item::map(node.literal(keys), values.into()))
}
