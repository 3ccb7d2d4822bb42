//! The `.pb` files that hold inputs and outputs.

use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{DType, Error, ErrorKind, Loader, Result, Tensor, error};

use super::external_data::ExternalData;
use super::{decode, in_file, proto, tensor};
use crate::{Container, HostValue};

fn as_input(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidModel => error!(InvalidInput, "{error}"),
        _ => error,
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(Bytes, &mut ExternalData) -> Result<T>) -> Result<T> {
    let mut loader = Loader::in_memory();
    let file = loader.load(path)?;
    let mut external_data = ExternalData {
        origin: Some((path, &mut loader)),
        ..ExternalData::default()
    };
    parse(file, &mut external_data)
        .map_err(as_input)
        .map_err(in_file(path))
}

/// Reads a `.pb` file that holds one tensor, and gives its name too.
pub fn read_tensor(path: &Path) -> Result<(String, Tensor)> {
    read(path, |bytes, external_data| {
        let message: proto::Tensor = decode(bytes, "tensor")?;
        let tensor = tensor::owned(&message, external_data)?;
        Ok((message.name, tensor))
    })
}

/// Reads a `.pb` file that holds a container, or else a tensor. The file cannot tell which, nor
/// the type of an empty map's values, which is then `dtype`.
pub fn read_value(
    path: &Path,
    container: Option<Container>,
    dtype: Option<DType>,
) -> Result<HostValue> {
    read(path, |bytes, external_data| {
        value(bytes, container, dtype, external_data)
    })
}

/// As [`read_value`], from the contents of a file that has no external data.
pub fn decode_value(bytes: Vec<u8>, container: Option<Container>) -> Result<HostValue> {
    value(bytes.into(), container, None, &mut ExternalData::default()).map_err(as_input)
}

fn value(
    bytes: Bytes,
    container: Option<Container>,
    dtype: Option<DType>,
    external_data: &mut ExternalData,
) -> Result<HostValue> {
    match container {
        None => tensor::owned(&decode(bytes, "tensor")?, external_data).map(HostValue::Tensor),
        Some(Container::Map(_)) => map(&decode(bytes, "map")?, dtype, external_data),
        Some(kind) if bytes.is_empty() => {
            contents(&proto::Container::default(), kind, dtype, external_data)
        }
        Some(kind) => contents(
            &decode(bytes, "sequence or optional")?,
            kind,
            dtype,
            external_data,
        ),
    }
}

fn contents(
    message: &proto::Container,
    kind: Container,
    dtype: Option<DType>,
    external_data: &mut ExternalData,
) -> Result<HostValue> {
    let mut members = Vec::new();
    for member in &message.tensors {
        members.push(HostValue::Tensor(tensor::owned(member, external_data)?));
    }
    for member in &message.sequences {
        members.push(contents(member, Container::Sequence, dtype, external_data)?);
    }
    for member in &message.maps {
        members.push(map(member, dtype, external_data)?);
    }
    for member in &message.optionals {
        members.push(contents(member, Container::Optional, dtype, external_data)?);
    }
    Ok(match kind {
        Container::Optional => HostValue::Optional(members.pop().map(Box::new)),
        _ => HostValue::Sequence(members),
    })
}

fn map(
    message: &proto::Map,
    declared: Option<DType>,
    external_data: &mut ExternalData,
) -> Result<HostValue> {
    let keys = match tensor::element_type(message.key_type.into())? {
        DType::String => Tensor::from_strings([message.string_keys.len()], &message.string_keys)?,
        _ => Tensor::vector(&message.keys[..]),
    };
    let members = message.values.iter().flat_map(|values| &values.tensors);
    let members = members.map(|member| tensor::owned(member, external_data));
    let members: Vec<_> = members.collect::<Result<_>>()?;
    let dtype = (members.first().map(Tensor::dtype).or(declared)).unwrap_or(DType::F32);
    require!(
        members.len() == keys.len()
            && (members.iter()).all(|member| member.dtype() == dtype && member.len() == 1),
        "each key of a map should have one element of {dtype}"
    );
    let values = match dtype {
        DType::String => {
            let strings = members.iter().flat_map(Tensor::to_strings).flatten();
            Tensor::from_strings(keys.shape(), strings)?
        }
        // onnxruntime's maps hold Python's floats, which `onnx` writes as doubles.
        DType::F64 if declared == Some(DType::F32) => {
            let doubles = members.iter().flat_map(Tensor::to_f64_vec);
            Tensor::vector(Vec::from_iter(doubles.map(|value| value as f32)))
        }
        _ => {
            let bytes = Vec::from_iter(members.iter().flat_map(Tensor::as_bytes).copied());
            Tensor::from_bytes(dtype, keys.shape(), &bytes)?
        }
    };
    Ok(HostValue::Map(keys, values))
}

/// The contents of a `.pb` file that holds the tensor.
pub fn encode_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    tensor::message(name, tensor).encode_to_vec()
}

/// The contents of a `.pb` file that holds the value.
pub fn encode_value(name: &str, value: &HostValue) -> Vec<u8> {
    match value {
        HostValue::Tensor(tensor) => encode_tensor(name, tensor),
        HostValue::Sequence(members) => holding(name, members).encode_to_vec(),
        HostValue::Optional(member) => holding(name, member.as_deref()).encode_to_vec(),
        HostValue::Map(keys, values) => map_message(name, keys, values).encode_to_vec(),
    }
}

fn holding<'a>(name: &str, members: impl IntoIterator<Item = &'a HostValue>) -> proto::Container {
    let mut message = proto::Container {
        name: name.to_owned(),
        ..Default::default()
    };
    for member in members {
        message.elem_type = match member {
            HostValue::Tensor(member) => {
                message.tensors.push(tensor::message("", member));
                proto::Container::TENSOR
            }
            HostValue::Sequence(members) => {
                message.sequences.push(holding("", members));
                proto::Container::SEQUENCE
            }
            HostValue::Optional(member) => {
                message.optionals.push(holding("", member.as_deref()));
                proto::Container::OPTIONAL
            }
            HostValue::Map(keys, values) => {
                message.maps.push(map_message("", keys, values));
                proto::Container::MAP
            }
        };
    }
    message
}

fn map_message(name: &str, keys: &Tensor, values: &Tensor) -> proto::Map {
    let dtype = values.dtype();
    let members: Vec<_> = match values.to_strings() {
        Ok(strings) => (strings.into_iter())
            .flat_map(|text| Tensor::from_strings([], [text]).map(HostValue::Tensor))
            .collect(),
        Err(_) => (values.as_bytes().chunks(dtype.bytes_for(1)))
            .flat_map(|bytes| Tensor::from_bytes(dtype, [], bytes).map(HostValue::Tensor))
            .collect(),
    };
    let string_keys = keys.to_strings().into_iter().flatten().map(String::from);
    proto::Map {
        name: name.to_owned(),
        key_type: tensor::element_code(keys.dtype()),
        keys: keys.as_slice().unwrap_or_default().to_vec(),
        string_keys: string_keys.collect(),
        values: Some(holding("", &members)),
    }
}
