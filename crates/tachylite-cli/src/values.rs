//! The tensors inside a value, which may be a sequence, an optional or a map.

use std::fmt;

use anyhow::Result;
use tachylite::{DType, Map, Tensor, Value};

/// Where a tensor lies in a value: its index in each sequence around it, and its part of a map.
///
/// It is shown as the end of a file's name, `_2_keys`, or with `{:#}` as in code, `[2].keys`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IndexPath {
    indices: Vec<usize>,
    part: Option<&'static str>,
}

impl fmt::Display for IndexPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [open, close, dot] = match formatter.alternate() {
            true => ["[", "]", "."],
            false => ["_", "", "_"],
        };
        for index in &self.indices {
            write!(formatter, "{open}{index}{close}")?;
        }
        (self.part.iter()).try_for_each(|part| write!(formatter, "{dot}{part}"))
    }
}

pub fn leaves(value: &Value) -> Result<Vec<(IndexPath, Tensor)>> {
    match value {
        Value::Optional(None) => Ok(Vec::new()),
        Value::Optional(Some(inner)) => leaves(inner),
        Value::Map(map) => Ok(parts(map, map.values().clone())),
        Value::Sequence(items) if let Some(table) = as_table(items) => Ok(table),
        Value::Sequence(items) => {
            let mut found = Vec::new();
            for (index, item) in items.iter().enumerate() {
                for (mut path, tensor) in leaves(item)? {
                    path.indices.insert(0, index);
                    found.push((path, tensor));
                }
            }
            Ok(found)
        }
        _ => Ok(vec![(IndexPath::default(), value.to_tensor()?)]),
    }
}

fn parts(map: &Map, values: Tensor) -> Vec<(IndexPath, Tensor)> {
    let path = |part| IndexPath {
        indices: Vec::new(),
        part: Some(part),
    };
    vec![(path("keys"), map.keys().clone()), (path("values"), values)]
}

/// Maps of numbers that all have the same keys, as a classifier's do, make one matrix of values.
fn as_table(items: &[Value]) -> Option<Vec<(IndexPath, Tensor)>> {
    let first = items.first()?.as_map().ok()?;
    let (dtype, mut bytes) = (first.values().dtype(), Vec::new());
    for item in items {
        let map = item.as_map().ok()?;
        if map.keys() != first.keys() || map.values().dtype() != dtype || dtype == DType::String {
            return None;
        }
        bytes.extend(map.values().as_bytes());
    }
    let values = Tensor::from_bytes(dtype, [items.len(), first.keys().len()], &bytes).ok()?;
    Some(parts(first, values))
}
