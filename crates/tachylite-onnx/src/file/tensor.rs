//! Tensors and their types, as ONNX stores them.

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{Constant, DType, Result, Scalar, Tensor, TensorMut, bail, ensure, error};

use super::proto;
use super::storage::Storage;
use crate::program::{Extent, Port};

/// ONNX's element types, each at the position of its code.
const ELEMENT_TYPES: [(&str, Option<DType>); 27] = [
    ("undefined", None),
    ("float", Some(DType::F32)),
    ("uint8", Some(DType::U8)),
    ("int8", Some(DType::I8)),
    ("uint16", Some(DType::U16)),
    ("int16", Some(DType::I16)),
    ("int32", Some(DType::I32)),
    ("int64", Some(DType::I64)),
    ("string", None),
    ("bool", Some(DType::Bool)),
    ("float16", Some(DType::F16)),
    ("double", Some(DType::F64)),
    ("uint32", Some(DType::U32)),
    ("uint64", Some(DType::U64)),
    ("complex64", None),
    ("complex128", None),
    ("bfloat16", Some(DType::BF16)),
    ("float8e4m3fn", None),
    ("float8e4m3fnuz", None),
    ("float8e5m2", None),
    ("float8e5m2fnuz", None),
    ("uint4", None),
    ("int4", None),
    ("float4e2m1", None),
    ("float8e8m0", None),
    ("uint2", None),
    ("int2", None),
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

/// The contents of a `.pb` file that holds the tensor.
pub fn encode_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    let code = (ELEMENT_TYPES.iter()).position(|(_, dtype)| *dtype == Some(tensor.dtype()));
    let message = proto::Tensor {
        name: name.to_owned(),
        data_type: code.unwrap_or(0) as i32,
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        raw_data: Some(Bytes::copy_from_slice(tensor.as_bytes())),
        ..Default::default()
    };
    message.encode_to_vec()
}

/// The shape, and the number of bytes that a tensor of it takes.
fn measure(dtype: DType, dims: &[i64]) -> Result<(Vec<usize>, usize)> {
    let shape: Result<Vec<_>, _> = dims.iter().map(|&size| usize::try_from(size)).collect();
    let shape =
        shape.map_err(|_| error!(InvalidModel, "the shape {dims:?} has a negative size"))?;
    let count = (shape.iter()).fold(1_usize, |count, &size| count.saturating_mul(size));
    let bytes = dtype.bytes_for(count);
    require!(bytes < usize::MAX, "the shape {dims:?} overflows");
    Ok((shape, bytes))
}

pub(super) fn dense(tensor: &proto::Tensor, storage: &mut Storage) -> Result<Constant> {
    let dtype = element_type(tensor.data_type.into())?;
    let (shape, expected) = measure(dtype, &tensor.dims)?;
    let bytes = match &tensor.raw_data {
        _ if tensor.is_external() => storage.bytes_of(tensor, expected)?,
        Some(raw) if !raw.is_empty() => raw.clone(),
        _ => typed_field(tensor, dtype).into(),
    };
    require!(
        bytes.len() == expected,
        "{dtype}{shape:?} takes {expected} bytes, but the data has {}",
        bytes.len()
    );
    Constant::from_shared(dtype, shape, bytes)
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
        _ => narrowed(&tensor.int32_data, dtype),
    }
}

pub(super) fn sparse(tensor: &proto::SparseTensor, storage: &mut Storage) -> Result<Constant> {
    let values = tachylite_ref::materialize(&dense(&tensor.values, storage)?)?;
    let indices = tachylite_ref::materialize(&dense(&tensor.indices, storage)?)?;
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

pub(super) fn port(info: &proto::ValueInfo) -> Result<Port> {
    let declared = info.ty.as_ref();
    if let Some(ty) = declared {
        let others = [
            (ty.sequence_type, "a sequence"),
            (ty.map_type, "a map"),
            (ty.sparse_tensor_type, "a sparse tensor"),
            (ty.optional_type, "optional"),
        ];
        if let Some((_, kind)) = others.iter().find(|(field, _)| field.is_some()) {
            bail!(Unsupported, "is {kind}, but only tensors are supported");
        }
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
        dtype: code.map(|code| element_type(code.into())).transpose()?,
        shape: shape.map(|shape| shape.dim.iter().map(extent).collect()),
    })
}
