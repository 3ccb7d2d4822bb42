//! Making maps of scores, and features of maps.

use std::collections::BTreeMap;
use std::sync::Arc;

use tachylite_frontend::Value;
use tachylite_host::Keys;
use tachylite_ir::{DType, HostKernel, Result, Tensor, bail, host_function};

use super::{expect_features, labels, table};
use crate::import::{Item, Node};
use crate::operators::text::{map_elements, parse};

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
    expect_features(scores, &labels(node)?.count())?;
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

/// The keys and the values of the input.
fn entries(node: Node) -> Result<[Value; 2]> {
    let Item::Map(parts) = node.required_item(0)? else {
        bail!(InvalidModel, "input 0 is not a map");
    };
    let [keys, values] = parts.each_ref().map(|part| node.tensor(part));
    require!(values.rank() == 1, "input 0 is a sequence of maps, not one");
    Ok([keys, values])
}

/// The value of each wanted key, or else `absent`, as one row.
fn look_up<'a>([keys, values]: [Value<'a>; 2], wanted: Value<'a>, absent: Value<'a>) -> Value<'a> {
    let search = host_function("search", |inputs, _| {
        let positions = Keys::new(&inputs[1])?.positions(&inputs[0])?;
        Ok(vec![Tensor::vector(positions)])
    });
    let positions = map_elements(search, &[wanted, keys], DType::I32);
    let choices = keys.tracer.concat(&[absent.flatten(), values], 0);
    choices.gather(0, positions + 1).unsqueeze(0)
}

/// Zero, or the given string.
fn blank<'a>(like: Value<'a>, text: &str) -> Result<Value<'a>> {
    Ok(match like.dtype() {
        DType::String => like.tracer.constant(Tensor::from_strings([], [text])?),
        dtype => like.tracer.number(dtype, 0.0),
    })
}

pub fn vectorize(node: Node) -> Result<Value> {
    let [keys, values] = entries(node)?;
    let vocabulary = match keys.dtype() {
        DType::String => "string_vocabulary",
        _ => "int64_vocabulary",
    };
    Ok(look_up(
        [keys, values],
        table(node, &[vocabulary])?,
        blank(values, "")?,
    ))
}

/// Strings are spelt as onnxruntime spells them here, which is not as in `Cast`.
pub fn cast(node: Node) -> Result<Value> {
    let [keys, values] = entries(node)?;
    require!(
        keys.dtype() == DType::I64,
        "takes keys of i64, not {}",
        keys.dtype()
    );
    let dtype = match node.choice("cast_to", &["TO_FLOAT", "TO_INT64", "TO_STRING"])? {
        "TO_FLOAT" => DType::F32,
        "TO_INT64" => DType::I64,
        _ => DType::String,
    };
    let values = match (values.dtype(), dtype) {
        (DType::String, DType::String) => values,
        (DType::String, _) => parse(values, dtype).cast(dtype),
        (_, DType::String) => map_elements(six_decimals(), &[values], dtype),
        _ => values.cast(dtype),
    };
    if node.choice("map_form", &["DENSE", "SPARSE"])? == "DENSE" {
        return Ok(values.unsqueeze(0));
    }
    let wanted = node
        .tracer
        .iota(DType::I64, node.positive("max_map", Some(1))?);
    let keys = keys.between("key", 0, i64::MAX);
    Ok(look_up([keys, values], wanted, blank(values, "0.f")?))
}

fn six_decimals() -> Arc<dyn HostKernel> {
    host_function("six_decimals", |inputs, context| {
        let spelt = |number: f64| format!("{number:.6}").to_lowercase();
        let strings = inputs[0].to_f64_vec().into_iter().map(spelt);
        Ok(vec![Tensor::from_strings(context.shape(0), strings)?])
    })
}
