//! Translating labels and categories through look-up tables.

use tachylite_frontend::Value;
use tachylite_host::{Lookup, OneHot};
use tachylite_ir::{DType, Result, StorageFormat, Tensor, TensorType, error};

use super::listed;
use crate::import::Node;
use crate::operators::text::map_elements;

/// The first of the named attributes that has elements.
fn elements(node: Node, names: &[&str]) -> Result<Tensor> {
    let constant = listed(node, names)
        .ok_or_else(|| error!(InvalidModel, "the attribute {} is missing", names[0]))?;
    let dtype = constant.dtype();
    let stored = (constant.stored()?).filter(|_| StorageFormat::of(dtype).is_none());
    stored.ok_or_else(|| error!(InvalidModel, "a table cannot hold {dtype}"))
}

fn translate<'a>(
    node: Node<'a>,
    keys_and_values: impl FnOnce() -> Result<[Tensor; 2]>,
) -> Result<Value<'a>> {
    let kernel = node.cached(|| {
        let [keys, values] = keys_and_values()?;
        let (name, usual) = match values.dtype() {
            DType::String => ("default_string", Tensor::from_strings([], ["_Unused"])?),
            dtype if dtype.is_float() => ("default_float", Tensor::scalar(-0.0_f32)),
            _ => ("default_int64", Tensor::scalar(-1_i64)),
        };
        let default = elements(node, &["default_tensor", name]).unwrap_or(usual);
        Lookup::new(&keys, &values, &default)
    })?;
    let dtype = kernel.dtype();
    Ok(map_elements(kernel, &[node.input(0)], dtype))
}

/// Two lists as keys and values, in whichever direction the input's type calls for.
fn either_way(node: Node, strings: Tensor, numbers: Tensor) -> [Tensor; 2] {
    match node.dtype_of(0) {
        DType::String => [strings, numbers],
        _ => [numbers, strings],
    }
}

pub fn encode(node: Node) -> Result<Value> {
    translate(node, || {
        // The first version numbers its classes.
        if let Ok(classes) = elements(node, &["classes_strings"]) {
            let numbers = Tensor::vector(Vec::from_iter(0..classes.len() as i64));
            return Ok(either_way(node, classes, numbers));
        }
        let keys = ["keys_tensor", "keys_strings", "keys_int64s", "keys_floats"];
        let values = [
            "values_tensor",
            "values_strings",
            "values_int64s",
            "values_floats",
        ];
        Ok([elements(node, &keys)?, elements(node, &values)?])
    })
}

pub fn map_categories(node: Node) -> Result<Value> {
    translate(node, || {
        let strings = elements(node, &["cats_strings"])?;
        Ok(either_way(node, strings, elements(node, &["cats_int64s"])?))
    })
}

pub fn one_hot(node: Node) -> Result<Value> {
    let kernel = node.cached(|| {
        let categories = elements(node, &["cats_int64s", "cats_strings"])?;
        let (dtype, given) = (categories.dtype(), node.dtype_of(0));
        require!(
            (dtype == DType::String) == (given == DType::String),
            "the categories are of {dtype}, but the input is of {given}"
        );
        OneHot::new(&categories, node.flag("zeros", true))
    })?;
    let x = node.input(0);
    let shape = [x.shape(), vec![kernel.width().into()]].concat();
    let ty = TensorType::new(DType::F32, shape);
    Ok(node.tracer.call(kernel, &[x], &[ty])[0])
}
