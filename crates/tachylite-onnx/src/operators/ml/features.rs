//! Preparing features.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Reduction, Result};

use super::{expect_features, table};
use crate::import::Node;

pub fn extract(node: Node) -> Value {
    let [x, columns] = node.inputs();
    let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
    let last = x.last_axis();
    x.gather(last, columns.flatten().position_in("index", &x.dim(last)))
}

pub fn vectorize(node: Node) -> Result<Value> {
    let inputs = node.all_inputs();
    let widths = node.required("inputdimensions", Node::ints)?;
    require!(
        widths.len() == inputs.len(),
        "inputdimensions should have one entry for each input, but is {widths:?}"
    );
    let columns = inputs.into_iter().zip(widths).map(|(x, &width)| {
        let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
        x.cast(DType::F32).merge(1..x.rank()).resized(1, width)
    });
    Ok(node.tracer.concat(&Vec::from_iter(columns), 1))
}

pub fn binarize(node: Node) -> Value {
    let x = node.input(0);
    x.greater(node.float("threshold", 0.0)).cast(x.dtype())
}

/// A table that has one number for all the features of the input, or one for each.
fn per_feature<'a>(node: Node<'a>, names: &[&str]) -> Result<Value<'a>> {
    let numbers = table(node, names)?;
    if numbers.count() != 1 {
        expect_features(node.input(0), &numbers.count())?;
    }
    Ok(numbers)
}

pub fn scale(node: Node) -> Result<Value> {
    let x = node.input(0).cast(DType::F32);
    Ok((x - per_feature(node, &["offset"])?) * per_feature(node, &["scale"])?)
}

pub fn normalize(node: Node) -> Result<Value> {
    let x = node.input(0).cast(DType::F32);
    let last = [x.axis(-1)?];
    let norm = match node.choice("norm", &["MAX", "L1", "L2"])? {
        "MAX" => x.reduce_keepdims(Reduction::Max, &last),
        "L1" => x.abs().reduce_keepdims(Reduction::Sum, &last),
        _ => x.square().reduce_keepdims(Reduction::Sum, &last).sqrt(),
    };
    Ok(x / norm.replace_if(norm.equal(0), 1))
}

pub fn impute(node: Node) -> Result<Value> {
    let x = node.input(0);
    let fillers = per_feature(node, &["imputed_value_floats", "imputed_value_int64s"])?;
    let name = if x.dtype().is_float() {
        "replaced_value_float"
    } else {
        "replaced_value_int64"
    };
    let missing = table(node, &[name]).unwrap_or(node.tracer.number(x.dtype(), 0.0));
    let (missing, fillers) = (missing.cast(x.dtype()), fillers.cast(x.dtype()));
    Ok(match missing.to_floats()?[..] {
        [only] if only.is_nan() => x.only_if(x.equal(x), fillers),
        _ => x.replace_if(x.equal(missing), fillers),
    })
}
