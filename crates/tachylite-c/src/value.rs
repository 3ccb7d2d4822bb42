//! `OrtValue`: a tensor, a sequence, a map, or the nothing of an optional.

use std::ffi::c_int;
use std::sync::Arc;

use ort_sys::{ONNXType, OrtValue};
use tachylite::{Map, Port};

use crate::abi::handles;
use crate::memory_info::MemoryInfo;
use crate::status::{Result, status};
use crate::tensor::Tensor;

/// Clones share the elements, as a binding does with the values that it is given.
#[derive(Clone)]
pub enum Value {
    Tensor(Arc<Tensor>),
    /// A sequence or a map. C gets only copies of what is in it, so it never changes.
    Container(Arc<tachylite::Value>),
    Nothing,
}

handles!(Value: OrtValue);

impl From<Tensor> for Box<Value> {
    fn from(tensor: Tensor) -> Self {
        Box::new(Value::Tensor(Arc::new(tensor)))
    }
}

impl Value {
    /// A result of a run, in memory that no input shares. `gpu` describes a buffer's memory.
    pub fn from_result(result: tachylite::Value, gpu: &MemoryInfo) -> Result<Self> {
        Ok(match result {
            tachylite::Value::Tensor(tensor) => Self::Tensor(Tensor::from_result(tensor)?.into()),
            tachylite::Value::Buffer(buffer) => {
                Self::Tensor(Tensor::on_gpu(buffer, gpu.clone()).into())
            }
            tachylite::Value::Optional(None) => Self::Nothing,
            tachylite::Value::Optional(Some(inner)) => Self::from_result(*inner, gpu)?,
            container => Self::Container(detached(container)?.into()),
        })
    }

    /// The value for an input. C does not tell an optional that has a value from that value.
    pub fn lend(&self, port: &Port) -> Result<tachylite::Value> {
        let value = match self {
            Self::Tensor(tensor) => tensor.lend()?,
            Self::Container(container) => tachylite::Value::clone(container),
            Self::Nothing => return Ok(tachylite::Value::Optional(None)),
        };
        Ok(match port.is_optional() {
            true => tachylite::Value::Optional(Some(Box::new(value))),
            false => value,
        })
    }

    pub fn tensor(&self) -> Result<&Arc<Tensor>> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            _ => Err(status!(ORT_FAIL, "the value is not a tensor")),
        }
    }
}

/// The same value, with a copy of whatever may lie in the caller's memory. A map's keys never do.
pub fn detached(value: tachylite::Value) -> tachylite::Result<tachylite::Value> {
    use tachylite::Value::{Optional, Sequence};
    Ok(match value {
        tachylite::Value::Tensor(tensor) => tensor.into_exclusive()?.into(),
        tachylite::Value::Map(map) => {
            Map::new(map.keys().clone(), map.values().clone().into_exclusive()?)?.into()
        }
        Sequence(items) => Sequence(items.into_iter().map(detached).collect::<Result<_, _>>()?),
        Optional(Some(inner)) => detached(*inner)?,
        other => other,
    })
}

pub fn kind(value: &Value) -> Result<c_int> {
    let kind = match value {
        Value::Tensor(_) => ONNXType::ONNX_TYPE_TENSOR,
        Value::Container(container) if container.as_map().is_ok() => ONNXType::ONNX_TYPE_MAP,
        Value::Container(_) => ONNXType::ONNX_TYPE_SEQUENCE,
        Value::Nothing => ONNXType::ONNX_TYPE_UNKNOWN,
    };
    Ok(kind as c_int)
}
