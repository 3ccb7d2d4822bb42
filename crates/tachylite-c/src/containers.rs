//! Making sequences and maps, and taking them apart. Both copy the tensors.

use std::ffi::c_int;

use ort_sys::{ONNXType, OrtValue};
use tachylite::{DType, Map};

use crate::abi::Array;
use crate::allocator::Allocator;
use crate::status::{Result, status};
use crate::tensor::Tensor;
use crate::type_info::TypeInfo;
use crate::value::Value;

pub fn create(
    parts: Array<*const *const OrtValue>,
    count: usize,
    kind: c_int,
) -> Result<Box<Value>> {
    let parts = parts.read::<&Value>(count)?;
    let container = match kind {
        _ if kind == ONNXType::ONNX_TYPE_SEQUENCE as c_int => sequence(&parts)?,
        _ if kind == ONNXType::ONNX_TYPE_MAP as c_int => map(&parts)?,
        _ => {
            return Err(status!(
                ORT_FAIL,
                "the type {kind} is neither a sequence nor a map"
            ));
        }
    };
    Ok(Box::new(Value::Container(container.into())))
}

fn sequence(members: &[&Value]) -> Result<tachylite::Value> {
    let member = |value: &&Value| match value {
        Value::Tensor(tensor) => Ok(tensor.snapshot()?.into()),
        Value::Container(map) if map.as_map().is_ok() => Ok(tachylite::Value::clone(map)),
        _ => Err(status!(ORT_FAIL, "a sequence holds only tensors or maps")),
    };
    let members: Vec<_> = members.iter().map(member).collect::<Result<_>>()?;
    let mut types = members.iter().map(TypeInfo::of_member);
    match types.next() {
        Some(first) if types.all(|other| other == first) => Ok(tachylite::Value::Sequence(members)),
        _ => Err(status!(
            ORT_FAIL,
            "a sequence needs at least one member, and all of one type"
        )),
    }
}

fn map(parts: &[&Value]) -> Result<tachylite::Value> {
    let [keys, values] = parts else {
        return Err(status!(
            ORT_FAIL,
            "a map is made of two tensors: its keys and its values"
        ));
    };
    let vector = |value: &Value| -> Result<_> {
        let tensor = value.tensor()?.snapshot()?;
        Ok(tensor.reshape([tensor.len()])?)
    };
    let map = Map::new(vector(keys)?, vector(values)?);
    Ok(map.map_err(|error| status!(ORT_FAIL, "{error}"))?.into())
}

fn contents(value: &Value) -> Result<&tachylite::Value> {
    match value {
        Value::Container(container) => Ok(container),
        _ => Err(status!(
            ORT_FAIL,
            "the value is neither a sequence nor a map"
        )),
    }
}

/// A map has two parts: its keys and its values.
pub fn count(value: &Value) -> Result<usize> {
    Ok(match contents(value)? {
        tachylite::Value::Sequence(members) => members.len(),
        _ => 2,
    })
}

pub fn part(value: &Value, index: c_int, allocator: Allocator) -> Result<Box<Value>> {
    let count = count(value)?;
    let position = usize::try_from(index).unwrap_or(usize::MAX);
    if position >= count {
        return Err(status!(
            ORT_FAIL,
            "there is no part {index} in a value of {count}"
        ));
    }
    let tensor = match contents(value)? {
        tachylite::Value::Sequence(members) => match &members[position] {
            tachylite::Value::Tensor(tensor) => tensor.clone(),
            other => return Ok(Box::new(Value::Container(other.clone().into()))),
        },
        other => {
            let map = other.as_map()?;
            gather(
                [map.keys(), map.values()][position],
                &ascending(map.keys())?,
            )?
        }
    };
    Ok(Tensor::copy_of(&tensor, allocator)?.into())
}

/// The positions of the distinct keys, in the order of C++'s `std::map`.
fn ascending(keys: &tachylite::Tensor) -> Result<Vec<usize>> {
    fn positions(keys: &[impl Ord]) -> Vec<usize> {
        let mut positions = Vec::from_iter(0..keys.len());
        positions.sort_by_key(|&position| &keys[position]);
        positions.dedup_by_key(|position| &keys[*position]);
        positions
    }
    Ok(match keys.dtype() {
        DType::String => positions(&keys.to_strings()?),
        _ => positions(keys.as_slice::<i64>()?),
    })
}

fn gather(vector: &tachylite::Tensor, positions: &[usize]) -> tachylite::Result<tachylite::Tensor> {
    let (dtype, shape) = (vector.dtype(), [positions.len()]);
    if dtype == DType::String {
        let strings = vector.to_strings()?;
        return tachylite::Tensor::from_strings(shape, positions.iter().map(|&at| strings[at]));
    }
    let size = dtype.bytes_for(1);
    let bytes = (positions.iter()).flat_map(|at| &vector.as_bytes()[at * size..][..size]);
    tachylite::Tensor::from_owner(dtype, shape, Vec::from_iter(bytes.copied()))
}
