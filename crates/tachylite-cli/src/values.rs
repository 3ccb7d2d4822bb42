//! The tensors inside a value, which may be a sequence or an optional.

use std::fmt;

use anyhow::Result;
use tachylite::{Tensor, Value};

/// Where a tensor lies in a value: its index in each sequence around it.
///
/// It is shown as the end of a file's name, `_2`, or with `{:#}` as a subscript, `[2]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexPath(Vec<usize>);

impl fmt::Display for IndexPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|index| match formatter.alternate() {
                true => write!(formatter, "[{index}]"),
                false => write!(formatter, "_{index}"),
            })
    }
}

pub fn leaves(value: &Value) -> Result<Vec<(IndexPath, Tensor)>> {
    match value {
        Value::Optional(None) => Ok(Vec::new()),
        Value::Optional(Some(inner)) => leaves(inner),
        Value::Sequence(items) => {
            let mut found = Vec::new();
            for (index, item) in items.iter().enumerate() {
                for (mut indices, tensor) in leaves(item)? {
                    indices.0.insert(0, index);
                    found.push((indices, tensor));
                }
            }
            Ok(found)
        }
        _ => Ok(vec![(IndexPath::default(), value.to_tensor()?)]),
    }
}
