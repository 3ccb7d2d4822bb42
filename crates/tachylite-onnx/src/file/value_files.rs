//! The `.pb` files that hold inputs and outputs.

use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{Error, ErrorKind, Loader, Result, Tensor, error};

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
    let parsed = parse(
        loader.load(path)?,
        &mut ExternalData::beside(path, &mut loader),
    );
    parsed.map_err(as_input).map_err(in_file(path))
}

/// Reads a `.pb` file that holds one tensor, and gives its name too.
pub fn read_tensor(path: &Path) -> Result<(String, Tensor)> {
    read(path, |bytes, external_data| {
        let message: proto::Tensor = decode(bytes, "tensor")?;
        let tensor = tensor::owned(&message, external_data)?;
        Ok((message.name, tensor))
    })
}

/// Reads a `.pb` file that holds a container, or else a tensor. The file cannot tell which.
pub fn read_value(path: &Path, container: Option<Container>) -> Result<HostValue> {
    read(path, |bytes, external_data| {
        value(bytes, container, external_data)
    })
}

/// As [`read_value`], from the contents of a file that has no external data.
pub fn decode_value(bytes: Vec<u8>, container: Option<Container>) -> Result<HostValue> {
    value(bytes.into(), container, &mut ExternalData::default()).map_err(as_input)
}

fn value(
    bytes: Bytes,
    container: Option<Container>,
    external_data: &mut ExternalData,
) -> Result<HostValue> {
    match container {
        None => tensor::owned(&decode(bytes, "tensor")?, external_data).map(HostValue::Tensor),
        Some(kind) if bytes.is_empty() => {
            contents(&proto::Container::default(), kind, external_data)
        }
        Some(kind) => contents(&decode(bytes, "sequence or optional")?, kind, external_data),
    }
}

fn contents(
    message: &proto::Container,
    kind: Container,
    external_data: &mut ExternalData,
) -> Result<HostValue> {
    let mut members = Vec::new();
    for member in &message.tensors {
        members.push(HostValue::Tensor(tensor::owned(member, external_data)?));
    }
    for member in &message.sequences {
        members.push(contents(member, Container::Sequence, external_data)?);
    }
    for member in &message.optionals {
        members.push(contents(member, Container::Optional, external_data)?);
    }
    Ok(match kind {
        Container::Sequence => HostValue::Sequence(members),
        Container::Optional => HostValue::Optional(members.pop().map(Box::new)),
    })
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
        };
    }
    message
}
