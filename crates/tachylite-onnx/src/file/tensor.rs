//! Tensors and their types, as ONNX stores them.

use prost::bytes::Bytes;
use tachylite_ir::{
    Constant, Contents, DType, Result, Scalar, StorageFormat, Tensor, TensorMut, bail,
    element_count, ensure, error,
};

use super::external_data::ExternalData;
use super::proto;
use crate::model::{Container, Extent, Port};

/// ONNX's element types, each at the position of its code.
const ELEMENT_TYPES: [(&str, Option<DType>); 29] = [
    ("undefined", None),
    ("float", Some(DType::F32)),
    ("uint8", Some(DType::U8)),
    ("int8", Some(DType::I8)),
    ("uint16", Some(DType::U16)),
    ("int16", Some(DType::I16)),
    ("int32", Some(DType::I32)),
    ("int64", Some(DType::I64)),
    ("string", Some(DType::String)),
    ("bool", Some(DType::Bool)),
    ("float16", Some(DType::F16)),
    ("double", Some(DType::F64)),
    ("uint32", Some(DType::U32)),
    ("uint64", Some(DType::U64)),
    ("complex64", None),
    ("complex128", None),
    ("bfloat16", Some(DType::BF16)),
    ("float8e4m3fn", Some(DType::F8E4M3FN)),
    ("float8e4m3fnuz", Some(DType::F8E4M3FNUZ)),
    ("float8e5m2", Some(DType::F8E5M2)),
    ("float8e5m2fnuz", Some(DType::F8E5M2FNUZ)),
    ("uint4", Some(DType::U4)),
    ("int4", Some(DType::I4)),
    ("float4e2m1", Some(DType::F4E2M1)),
    ("float8e8m0", Some(DType::F8E8M0)),
    ("uint2", Some(DType::U2)),
    ("int2", Some(DType::I2)),
    ("float6e2m3", Some(DType::F6E2M3)),
    ("float6e3m2", Some(DType::F6E3M2)),
];

/// The most bytes that a sparse tensor may take once dense; a tiny file can ask for any number.
const MAX_DENSIFIED_BYTES: usize = 1 << 30;

/// The element type with the given ONNX code.
pub(crate) fn element_type(code: i64) -> Result<DType> {
    require!(code > 0, "{code} is not an element type");
    match ELEMENT_TYPES.get(code as usize) {
        Some((_, Some(dtype))) => Ok(*dtype),
        Some((name, None)) => bail!(Unsupported, "the element type {name} is not supported"),
        None => bail!(Unsupported, "the element type {code} is not supported"),
    }
}

pub(crate) fn element_code(dtype: DType) -> i32 {
    let position = (ELEMENT_TYPES.iter()).position(|(_, known)| *known == Some(dtype));
    position.unwrap_or(0) as i32
}

pub(super) fn message(name: &str, tensor: &Tensor) -> proto::Tensor {
    let mut message = proto::Tensor {
        name: name.to_owned(),
        data_type: element_code(tensor.dtype()),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        ..Default::default()
    };
    match (tensor.to_strings(), StorageFormat::of(tensor.dtype())) {
        (Ok(strings), _) => message.string_data = strings.into_iter().map(Vec::from).collect(),
        (_, Some(narrow)) => message.raw_data = Some(packed(tensor.as_bytes(), narrow).into()),
        _ => message.raw_data = Some(Bytes::copy_from_slice(tensor.as_bytes())),
    }
    message
}

/// Files keep narrow codes end to end, low bits first.
fn packed(codes: &[u8], narrow: StorageFormat) -> Vec<u8> {
    let bits = narrow.bits() as usize;
    let mut bytes = vec![0; (codes.len() * bits).div_ceil(8) + 1];
    for (start, &code) in (0..).step_by(bits).zip(codes) {
        let [low, high] = ((u16::from(code) & ((1 << bits) - 1)) << (start % 8)).to_le_bytes();
        bytes[start / 8] |= low;
        bytes[start / 8 + 1] |= high;
    }
    bytes.pop();
    bytes
}

fn unpacked(bytes: &[u8], count: usize, narrow: StorageFormat) -> Vec<u8> {
    let code = |start: usize| {
        let pair = [
            bytes[start / 8],
            bytes.get(start / 8 + 1).copied().unwrap_or(0),
        ];
        narrow.extend((u16::from_le_bytes(pair) >> (start % 8)) as u8)
    };
    (0..count)
        .map(|position| code(position * narrow.bits() as usize))
        .collect()
}

/// The shape, and the number of bytes that a tensor of it takes.
fn measure(dtype: DType, dims: &[i64]) -> Result<(Vec<usize>, usize)> {
    let shape: Result<Vec<_>, _> = dims.iter().map(|&size| usize::try_from(size)).collect();
    let shape =
        shape.map_err(|_| error!(InvalidModel, "the shape {dims:?} has a negative size"))?;
    let bytes = dtype.bytes_for(element_count(&shape));
    require!(bytes < usize::MAX, "the shape {dims:?} overflows");
    Ok((shape, bytes))
}

/// A tensor that is not sparse. Integers of fewer than 8 bits stay packed, as the file has them.
pub(super) fn dense(tensor: &proto::Tensor, external_data: &mut ExternalData) -> Result<Constant> {
    let dtype = element_type(tensor.data_type.into())?;
    let (shape, size) = measure(dtype, &tensor.dims)?;
    if dtype == DType::String {
        let given = tensor.string_data.len();
        require!(
            given == size,
            "the shape {shape:?} holds {size} strings, but the data has {given}"
        );
        let strings = tensor
            .string_data
            .iter()
            .map(|bytes| String::from_utf8_lossy(bytes));
        return Tensor::from_strings(shape, strings).map(Constant::from);
    }
    let packing = StorageFormat::of(dtype).filter(|narrow| narrow.bits() < 8);
    let expected = packing.map_or(size, |narrow| (size * narrow.bits() as usize).div_ceil(8));
    let bytes = match &tensor.raw_data {
        _ if tensor.is_external() => external_data.bytes_of(tensor, expected)?,
        Some(raw) if !raw.is_empty() => raw.clone(),
        _ => typed_field(tensor, dtype).into(),
    };
    require!(
        bytes.len() == expected,
        "{dtype}{shape:?} takes {expected} bytes, but the data has {}",
        bytes.len()
    );
    if dtype == DType::Bool {
        // Any byte but 0 is true, and a copy makes them all 1.
        return Tensor::from_bytes(dtype, shape, &bytes).map(Constant::from);
    }
    match packing {
        None => Constant::from_shared(dtype, shape, bytes),
        Some(StorageFormat::Integer { bits, .. }) => {
            let bytes = Constant::from_shared(DType::U8, vec![expected], bytes)?;
            Constant::packed(dtype, shape, bits, bytes)
        }
        Some(format) => Constant::from_shared(dtype, shape, unpacked(&bytes, size, format).into()),
    }
}

/// The elements of a tensor, copied so that they do not keep the whole file in memory.
pub(super) fn owned(tensor: &proto::Tensor, external_data: &mut ExternalData) -> Result<Tensor> {
    let shared = elements(tensor, external_data)?;
    match shared.dtype() {
        DType::String => Ok(shared),
        dtype => Tensor::from_bytes(dtype, shared.shape(), shared.as_bytes()),
    }
}

fn elements(tensor: &proto::Tensor, external_data: &mut ExternalData) -> Result<Tensor> {
    let constant = dense(tensor, external_data)?;
    let stored = |constant: &Constant| {
        (constant.stored()?).ok_or_else(|| error!(Internal, "a file gave a lazy constant"))
    };
    match (constant.contents(), StorageFormat::of(constant.dtype())) {
        (Contents::Packed { bytes, .. }, Some(format)) => {
            let codes = unpacked(stored(bytes)?.as_bytes(), constant.count(), format);
            Tensor::from_owner(constant.dtype(), constant.shape(), codes)
        }
        _ => stored(&constant),
    }
}

/// The elements as little-endian bytes. Narrow types are stored as the low bits of wider ones.
fn typed_field(tensor: &proto::Tensor, dtype: DType) -> Vec<u8> {
    fn narrowed<T: bytemuck::Pod>(words: &[T], dtype: DType) -> Vec<u8> {
        let low_bytes = |word| &bytemuck::bytes_of(word)[..dtype.bytes_for(1)];
        words.iter().flat_map(low_bytes).copied().collect()
    }
    match dtype {
        DType::F32 => bytemuck::cast_slice(&tensor.float_data).to_vec(),
        DType::F64 => bytemuck::cast_slice(&tensor.double_data).to_vec(),
        DType::I64 => bytemuck::cast_slice(&tensor.int64_data).to_vec(),
        DType::U32 | DType::U64 => narrowed(&tensor.uint64_data, dtype),
        // These have a word each, while 2-bit and 4-bit codes come in packed bytes.
        _ if let Some(narrow) = StorageFormat::of(dtype).filter(|narrow| narrow.bits() == 6) => {
            packed(&narrowed(&tensor.int32_data, dtype), narrow)
        }
        _ => narrowed(&tensor.int32_data, dtype),
    }
}

pub(super) fn sparse(
    tensor: &proto::SparseTensor,
    external_data: &mut ExternalData,
) -> Result<Constant> {
    let values = elements(&tensor.values, external_data)?;
    let indices = elements(&tensor.indices, external_data)?;
    let (shape, bytes) = measure(values.dtype(), &tensor.dims)?;
    ensure!(
        bytes <= MAX_DENSIFIED_BYTES,
        Unsupported,
        "a sparse tensor of the shape {shape:?} is too large to make dense"
    );
    // An index is either one position in the flattened tensor, or one for each axis.
    let width = values.dtype().bytes_for(1);
    let sizes = match indices.shape() {
        [_] => vec![bytes / width],
        _ => shape.clone(),
    };
    require!(
        !sizes.is_empty() && indices.len() == values.len() * sizes.len(),
        "sparse indices of the shape {:?} do not fit {} values",
        indices.shape(),
        values.len()
    );
    let indices: Vec<_> = Scalar::elements_of(&indices).map(Scalar::to_i64).collect();
    let mut result = TensorMut::zeroed(values.dtype(), shape)?;
    for (index, value) in (indices.chunks(sizes.len())).zip(values.as_bytes().chunks(width)) {
        let mut position = 0;
        for (&coordinate, &size) in index.iter().zip(&sizes) {
            require!(
                bytes > 0 && (0..size as i64).contains(&coordinate),
                "the sparse index {index:?} is out of range"
            );
            position = position * size + coordinate as usize;
        }
        result.as_bytes_mut()[position * width..][..width].copy_from_slice(value);
    }
    Ok(result.freeze().into())
}

/// The denotation and the name of each axis that has both.
pub(super) fn denotations(info: &proto::ValueInfo) -> impl Iterator<Item = (String, String)> {
    let shape = (info.ty.as_ref()).and_then(|ty| ty.tensor_type.as_ref()?.shape.as_ref());
    (shape.into_iter().flat_map(|shape| &shape.dim))
        .filter(|dim| !dim.denotation.is_empty() && !dim.dim_param.is_empty())
        .map(|dim| {
            (
                String::from_utf8_lossy(&dim.denotation).into(),
                dim.dim_param.clone(),
            )
        })
}

pub(super) fn port(info: &proto::ValueInfo) -> Result<Port> {
    let (mut declared, mut containers) = (info.ty.as_ref(), Vec::new());
    while let Some(ty) = declared {
        ensure!(
            ty.sparse_tensor_type.is_none(),
            Unsupported,
            "only constants may be sparse"
        );
        let (container, inner) = match (&ty.sequence_type, &ty.optional_type, &ty.map_type) {
            (Some(sequence), ..) => (Container::Sequence, &sequence.elem_type),
            (_, Some(optional), _) => (Container::Optional, &optional.elem_type),
            (.., Some(map)) => (
                Container::Map(element_type(map.key_type.into())?),
                &map.value_type,
            ),
            _ => break,
        };
        containers.push(container);
        declared = inner.as_ref();
    }
    let tensor = declared.and_then(|ty| ty.tensor_type.as_ref());
    let code = tensor.map(|ty| ty.elem_type).filter(|&code| code != 0);
    // Some converters write -1 for a size that is not known.
    let extent = |dim: &proto::Dimension| match dim.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Extent::Fixed(size),
        _ if dim.dim_param.is_empty() => Extent::Unknown,
        _ => Extent::Named(dim.dim_param.clone()),
    };
    let shape = tensor.and_then(|ty| ty.shape.as_ref());
    Ok(Port {
        name: info.name.clone(),
        containers,
        dtype: code.map(|code| element_type(code.into())).transpose()?,
        shape: shape.map(|shape| shape.dim.iter().map(extent).collect()),
    })
}
