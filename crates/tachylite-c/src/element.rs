//! Element types: ONNX's numbers for them, and the packing of those that are narrower than a byte.

use std::ffi::c_int;

use ort_sys::ONNXTensorElementDataType::{self, *};
use tachylite::DType;

use crate::status::{Result, status};

const TYPES: [(ONNXTensorElementDataType, DType); 24] = [
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, DType::F32),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, DType::I64),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, DType::U8),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, DType::I8),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, DType::U16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, DType::I16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, DType::I32),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING, DType::String),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, DType::Bool),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, DType::F16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, DType::F64),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, DType::U32),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, DType::U64),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, DType::BF16),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN, DType::F8E4M3FN),
    (
        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ,
        DType::F8E4M3FNUZ,
    ),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2, DType::F8E5M2),
    (
        ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ,
        DType::F8E5M2FNUZ,
    ),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4, DType::U4),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4, DType::I4),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1, DType::F4E2M1),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2, DType::U2),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2, DType::I2),
    (ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0, DType::F8E8M0),
];

pub fn dtype(number: c_int) -> Result<DType> {
    let found = TYPES.iter().find(|(known, _)| *known as c_int == number);
    (found.map(|(_, dtype)| *dtype)).ok_or_else(|| {
        status!(
            ORT_NOT_IMPLEMENTED,
            "there are no tensors of element type {number}"
        )
    })
}

/// 0, for undefined, if there is no type or the header has none like it.
pub fn number(dtype: impl Into<Option<DType>>) -> c_int {
    let dtype = dtype.into();
    let found = TYPES.iter().find(|(_, known)| Some(*known) == dtype);
    found.map_or(0, |(number, _)| *number as c_int)
}

/// How many elements share a byte in C, lowest bits first. In the facade each has its own.
pub fn per_byte(dtype: DType) -> usize {
    match dtype {
        DType::I4 | DType::U4 | DType::F4E2M1 => 2,
        DType::I2 | DType::U2 => 4,
        _ => 1,
    }
}

/// The bytes that so many elements take in C, or `usize::MAX` if that overflows.
pub fn bytes_for(dtype: DType, count: usize) -> usize {
    dtype.bytes_for(count.div_ceil(per_byte(dtype)))
}

pub fn pack(dtype: DType, elements: &[u8]) -> Vec<u8> {
    let bits = 8 / per_byte(dtype);
    let push = |byte: u8, element: &u8| byte << bits | element & ((1 << bits) - 1);
    let groups = elements.chunks(per_byte(dtype));
    groups.map(|group| group.iter().rfold(0, push)).collect()
}

pub fn unpack(dtype: DType, bytes: &[u8], count: usize) -> Vec<u8> {
    let (per_byte, bits) = (per_byte(dtype), 8 / per_byte(dtype));
    let element = |index: usize| {
        let at_top = bytes[index / per_byte] << (8 - bits * (index % per_byte + 1));
        match dtype {
            DType::I4 | DType::I2 => (at_top.cast_signed() >> (8 - bits)).cast_unsigned(),
            _ => at_top >> (8 - bits),
        }
    };
    (0..count).map(element).collect()
}
