//! The `.pb` files that hold inputs and outputs.

use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{Error, ErrorKind, Loader, Result, Tensor, error};

use super::storage::Storage;
use super::{decode, in_file, proto, tensor};
use crate::{Container, Datum};

fn as_input(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidModel => error!(InvalidInput, "{error}"),
        _ => error,
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(Bytes, &mut Storage) -> Result<T>) -> Result<T> {
    let mut loader = Loader::in_memory();
    let parsed = parse(loader.load(path)?, &mut Storage::beside(path, &mut loader));
    parsed.map_err(as_input).map_err(in_file(path))
}

/// Reads a `.pb` file that holds one tensor, and gives its name too.
pub fn read_tensor(path: &Path) -> Result<(String, Tensor)> {
    read(path, |bytes, storage| {
        let message: proto::Tensor = decode(bytes, "tensor")?;
        let tensor = tensor::owned(&message, storage)?;
        Ok((message.name, tensor))
    })
}

/// Reads a `.pb` file that holds a container, or else a tensor. The file cannot tell which.
pub fn read_datum(path: &Path, container: Option<Container>) -> Result<Datum> {
    read(path, |bytes, storage| datum(bytes, container, storage))
}

/// As [`read_datum`], from the contents of a file that has no external data.
pub fn decode_datum(bytes: Vec<u8>, container: Option<Container>) -> Result<Datum> {
    datum(bytes.into(), container, &mut Storage::default()).map_err(as_input)
}

fn datum(bytes: Bytes, container: Option<Container>, storage: &mut Storage) -> Result<Datum> {
    match container {
        None => tensor::owned(&decode(bytes, "tensor")?, storage).map(Datum::Tensor),
        Some(kind) if bytes.is_empty() => contents(&proto::Container::default(), kind, storage),
        Some(kind) => contents(&decode(bytes, "sequence or optional")?, kind, storage),
    }
}

fn contents(message: &proto::Container, kind: Container, storage: &mut Storage) -> Result<Datum> {
    let mut members = Vec::new();
    for member in &message.tensors {
        members.push(Datum::Tensor(tensor::owned(member, storage)?));
    }
    for member in &message.sequences {
        members.push(contents(member, Container::Sequence, storage)?);
    }
    for member in &message.optionals {
        members.push(contents(member, Container::Optional, storage)?);
    }
    Ok(match kind {
        Container::Sequence => Datum::Sequence(members),
        Container::Optional => Datum::Optional(members.pop().map(Box::new)),
    })
}

/// The contents of a `.pb` file that holds the tensor.
pub fn encode_tensor(name: &str, tensor: &Tensor) -> Vec<u8> {
    tensor::message(name, tensor).encode_to_vec()
}

/// The contents of a `.pb` file that holds the value.
pub fn encode_datum(name: &str, datum: &Datum) -> Vec<u8> {
    match datum {
        Datum::Tensor(tensor) => encode_tensor(name, tensor),
        Datum::Sequence(members) => holding(name, members).encode_to_vec(),
        Datum::Optional(member) => holding(name, member.as_deref()).encode_to_vec(),
    }
}

fn holding<'a>(name: &str, members: impl IntoIterator<Item = &'a Datum>) -> proto::Container {
    let mut message = proto::Container {
        name: name.to_owned(),
        ..Default::default()
    };
    for member in members {
        message.elem_type = match member {
            Datum::Tensor(member) => {
                message.tensors.push(tensor::message("", member));
                proto::Container::TENSOR
            }
            Datum::Sequence(members) => {
                message.sequences.push(holding("", members));
                proto::Container::SEQUENCE
            }
            Datum::Optional(member) => {
                message.optionals.push(holding("", member.as_deref()));
                proto::Container::OPTIONAL
            }
        };
    }
    message
}
