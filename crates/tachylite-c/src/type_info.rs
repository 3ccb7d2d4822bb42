//! `OrtTypeInfo` and the views of it: the type of a port or of a value.

use std::ffi::{CStr, CString, c_char, c_int};

use ort_sys::{
    ONNXType, OrtMapTypeInfo, OrtOptionalTypeInfo, OrtSequenceTypeInfo, OrtTensorTypeAndShapeInfo,
    OrtTypeInfo,
};
use tachylite::{Container, DType, Extent, Port};

use crate::abi::{Array, Out, c_string, handles};
use crate::element;
use crate::status::{Result, status};
use crate::value::Value;

#[derive(Clone, Default, PartialEq)]
pub struct TensorInfo {
    pub element: c_int,
    /// -1 for any size. `None` if even the rank is unknown, which C sees as no axes.
    pub dims: Option<Vec<i64>>,
    /// The names of the first axes. The others have none.
    names: Vec<CString>,
}

#[derive(Clone, PartialEq)]
pub enum TypeInfo {
    Tensor(TensorInfo),
    Sequence(Box<Self>),
    Optional(Box<Self>),
    /// The type of the keys, and that of the values.
    Map(DType, Box<Self>),
    Unknown,
}

handles!(TensorInfo: OrtTensorTypeAndShapeInfo);
handles!(TypeInfo: OrtTypeInfo, OrtSequenceTypeInfo, OrtOptionalTypeInfo, OrtMapTypeInfo);

impl TensorInfo {
    pub fn new(dtype: impl Into<Option<DType>>, dims: Option<Vec<i64>>) -> Self {
        let (element, names) = (element::number(dtype), Vec::new());
        Self {
            element,
            dims,
            names,
        }
    }

    fn dims(&self) -> &[i64] {
        self.dims.as_deref().unwrap_or_default()
    }
}

impl TypeInfo {
    pub fn of_port(port: &Port) -> Self {
        let axis = |extent: &Extent| match extent {
            Extent::Fixed(size) => (*size as i64, CString::default()),
            Extent::Named(name) => (-1, c_string(&**name)),
            _ => (-1, CString::default()),
        };
        let (dims, names) = port.shape().unwrap_or_default().iter().map(axis).unzip();
        let tensor = TensorInfo {
            names,
            ..TensorInfo::new(port.dtype(), port.shape().and(Some(dims)))
        };
        let wrap = |inner, container: &Container| match container {
            Container::Sequence => Self::Sequence(Box::new(inner)),
            Container::Optional => Self::Optional(Box::new(inner)),
            Container::Map(keys) => Self::Map(*keys, Box::new(inner)),
            _ => Self::Unknown,
        };
        port.containers().iter().rfold(Self::Tensor(tensor), wrap)
    }

    /// The type of a container or of what is in one, which has no shapes.
    pub fn of_member(value: &tachylite::Value) -> Self {
        let tensor = |dtype: Option<DType>| Self::Tensor(TensorInfo::new(dtype, None));
        match value {
            tachylite::Value::Tensor(member) => tensor(Some(member.dtype())),
            tachylite::Value::Map(map) => Self::Map(
                map.keys().dtype(),
                tensor(Some(map.values().dtype())).into(),
            ),
            tachylite::Value::Sequence(members) => {
                Self::Sequence(members.first().map_or(tensor(None), Self::of_member).into())
            }
            _ => Self::Unknown,
        }
    }
}

pub fn of_value(value: &Value) -> Result<Box<TypeInfo>> {
    Ok(Box::new(match value {
        Value::Tensor(_) => TypeInfo::Tensor(*of_tensor(value)?),
        Value::Container(container) => TypeInfo::of_member(container),
        Value::Nothing => TypeInfo::Unknown,
    }))
}

pub fn of_tensor(value: &Value) -> Result<Box<TensorInfo>> {
    let tensor = value.tensor()?;
    Ok(TensorInfo::new(tensor.dtype, Some(tensor.dims.to_vec())).into())
}

pub fn kind(info: &TypeInfo) -> Result<c_int> {
    let kind = match info {
        TypeInfo::Tensor(_) => ONNXType::ONNX_TYPE_TENSOR,
        TypeInfo::Sequence(_) => ONNXType::ONNX_TYPE_SEQUENCE,
        TypeInfo::Optional(_) => ONNXType::ONNX_TYPE_OPTIONAL,
        TypeInfo::Map(..) => ONNXType::ONNX_TYPE_MAP,
        TypeInfo::Unknown => ONNXType::ONNX_TYPE_UNKNOWN,
    };
    Ok(kind as c_int)
}

pub fn as_tensor(info: &TypeInfo) -> Result<Option<&TensorInfo>> {
    Ok(match info {
        TypeInfo::Tensor(tensor) => Some(tensor),
        _ => None,
    })
}

pub fn as_sequence(info: &TypeInfo) -> Result<Option<&TypeInfo>> {
    Ok(matches!(info, TypeInfo::Sequence(_)).then_some(info))
}

pub fn as_optional(info: &TypeInfo) -> Result<Option<&TypeInfo>> {
    Ok(matches!(info, TypeInfo::Optional(_)).then_some(info))
}

pub fn as_map(info: &TypeInfo) -> Result<Option<&TypeInfo>> {
    Ok(matches!(info, TypeInfo::Map(..)).then_some(info))
}

pub fn contained(info: &TypeInfo) -> Result<Box<TypeInfo>> {
    match info {
        TypeInfo::Sequence(inner) | TypeInfo::Optional(inner) | TypeInfo::Map(_, inner) => {
            Ok(inner.clone())
        }
        _ => Err(status!(ORT_INVALID_ARGUMENT, "the type contains no other")),
    }
}

pub fn key_type(info: &TypeInfo) -> Result<c_int> {
    match info {
        TypeInfo::Map(keys, _) => Ok(element::number(*keys)),
        _ => Err(status!(ORT_INVALID_ARGUMENT, "the type is not a map")),
    }
}

/// Denotations are not kept.
pub fn denotation(_: &TypeInfo, text: Out<*const c_char>) -> Result<usize> {
    text.set(c"");
    Ok(0)
}

pub fn rank(info: &TensorInfo) -> Result<usize> {
    Ok(info.dims().len())
}

pub fn read_dims(info: &TensorInfo, dims: Array<*mut i64>, room: usize) -> Result {
    dims.fill(room.min(info.dims().len()), info.dims().iter().copied())
}

pub fn read_names(info: &TensorInfo, names: Array<*mut *const c_char>, room: usize) -> Result {
    let name = |axis| info.names.get(axis).map_or(c"", CString::as_c_str);
    names.fill(room.min(info.dims().len()), (0..).map(name))
}

/// -1 if a size is unknown, as the header says.
pub fn element_count(info: &TensorInfo) -> Result<usize> {
    if info.dims().iter().any(|&size| size < 0) {
        return Ok(usize::MAX);
    }
    (info
        .dims()
        .iter()
        .try_fold(1_usize, |count, &size| count.checked_mul(size as usize)))
    .ok_or_else(|| {
        status!(
            ORT_INVALID_ARGUMENT,
            "the shape {:?} is too large",
            info.dims()
        )
    })
}

pub fn set_element(info: &mut TensorInfo, element: c_int) -> Result {
    info.element = element;
    Ok(())
}

pub fn set_dims(info: &mut TensorInfo, dims: Array<*const i64>, rank: usize) -> Result {
    info.dims = Some(dims.items(rank)?.to_vec());
    Ok(())
}

pub fn set_names(info: &mut TensorInfo, names: Array<*mut *const c_char>, count: usize) -> Result {
    info.names = (names.read::<&CStr>(count)?.into_iter().map(CString::from)).collect();
    let rank = count.max(info.dims().len());
    info.dims.get_or_insert_default().resize(rank, -1);
    Ok(())
}
