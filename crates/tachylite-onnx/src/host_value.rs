//! Inputs and outputs that a target cannot take: sequences, optionals, maps, strings, narrow numbers.
//!
//! They cross as the ordinary tensors inside them, followed by one more, the [`Manifest`], which
//! says how those fit together. A plan is guarded on its manifest like on any input that it reads,
//! so nothing beyond the importer knows about structure.

use prost::Message;
use tachylite_frontend::carrier;
use tachylite_host::ragged;
use tachylite_ir::{DType, Error, Result, StorageFormat, Tensor, bail, ensure, error};

use crate::file::{element_code, element_type};
use crate::model::{Container, Port};
use crate::operators::MAX_LISTED;

/// An input or output of any kind, in host memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostValue {
    /// A tensor.
    Tensor(Tensor),
    /// Any number of values.
    Sequence(Vec<HostValue>),
    /// One value or none.
    Optional(Option<Box<HostValue>>),
    /// A vector of keys, and one of their values. An input's keys are distinct and ascending. In an
    /// output, a matrix of values stands for a sequence of maps, one for each row.
    Map(Tensor, Tensor),
}

/// A tensor of narrow numbers as one of the type that carries their codes. Any other stays as it is.
fn to_codes(tensor: &Tensor) -> Result<Tensor> {
    let Some(narrow) = StorageFormat::of(tensor.dtype()) else {
        return Ok(tensor.clone());
    };
    let codes = Vec::from_iter(tensor.as_bytes().iter().map(|&code| narrow.extend(code)));
    Tensor::from_bytes(carrier(tensor.dtype()), tensor.shape(), &codes)
}

/// How a list of tensors makes up the inputs or outputs.
#[derive(Message)]
pub(crate) struct Manifest {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
}

/// The next tensor of the list, or a sequence or a map, or else an empty optional.
#[derive(Message)]
pub(crate) struct Entry {
    /// The ONNX code of the element type that the tensor stands for.
    #[prost(int32, optional, tag = "1")]
    element_type: Option<i32>,
    #[prost(bool, tag = "2")]
    pub is_sequence: bool,
    #[prost(message, repeated, tag = "3")]
    pub members: Vec<Entry>,
    /// Whether the members are the keys and the values of a map.
    #[prost(bool, tag = "4")]
    pub is_map: bool,
    /// Whether the tensor's rows are the members of a sequence.
    #[prost(bool, tag = "5")]
    pub is_stacked: bool,
    /// Whether the sequence is the next two tensors, a ragged tensor's elements and layout.
    #[prost(bool, tag = "6")]
    is_ragged: bool,
}

impl Entry {
    pub fn tensor(dtype: DType) -> Self {
        Self {
            element_type: Some(element_code(dtype)),
            ..Self::default()
        }
    }

    pub fn sequence(members: Vec<Self>) -> Self {
        Self {
            is_sequence: true,
            members,
            ..Self::default()
        }
    }

    pub fn stacked(self) -> Self {
        Self {
            is_stacked: true,
            ..self
        }
    }

    pub fn ragged() -> Self {
        Self {
            is_ragged: true,
            ..Self::sequence(Vec::new())
        }
    }

    pub fn map(keys: Self, values: Self) -> Self {
        Self {
            is_map: true,
            members: vec![keys, values],
            ..Self::default()
        }
    }

    pub fn dtype(&self) -> Result<Option<DType>> {
        self.element_type
            .map(|code| element_type(code.into()))
            .transpose()
    }
}

impl Manifest {
    pub fn write(entries: Vec<Entry>) -> Tensor {
        Tensor::vector(Self { entries }.encode_to_vec())
    }

    pub fn read(tensor: &Tensor) -> Result<Self> {
        Self::decode(tensor.as_bytes())
            .map_err(|cause| error!(InvalidInput, "not a manifest: {cause}"))
    }
}

pub(crate) fn flatten(ports: &[Port], inputs: &[HostValue]) -> Result<Vec<Tensor>> {
    ensure!(
        inputs.len() == ports.len(),
        InvalidInput,
        "the model takes {} inputs, not {}",
        ports.len(),
        inputs.len()
    );
    let (mut tensors, mut entries) = (Vec::new(), Vec::new());
    for (port, input) in ports.iter().zip(inputs) {
        let entry = take_apart(input, &port.containers, port.dtype, &mut tensors);
        entries
            .push(entry.map_err(|error| error.context(format_args!("the input {:?}", port.name)))?);
    }
    tensors.push(Manifest::write(entries));
    Ok(tensors)
}

/// The members as the rows of one tensor, if they are many, and numbers of one type and shape.
fn stack(members: &[HostValue]) -> Option<Result<Tensor>> {
    let HostValue::Tensor(first) = members.get(MAX_LISTED)? else {
        return None;
    };
    let (dtype, shape) = (first.dtype(), first.shape());
    let is_plain = dtype != DType::String && StorageFormat::of(dtype).is_none();
    let rows = members.iter().map(|member| match member {
        HostValue::Tensor(row) if is_plain && row.dtype() == dtype && row.shape() == shape => {
            Some(row.as_bytes())
        }
        _ => None,
    });
    let bytes = rows.collect::<Option<Vec<_>>>()?.concat();
    Some(Tensor::from_bytes(
        dtype,
        [&[members.len()], shape].concat(),
        &bytes,
    ))
}

fn unstack(rows: &Tensor) -> Result<Vec<Tensor>> {
    let (dtype, shape) = (rows.dtype(), &rows.shape()[1..]);
    let (count, bytes) = (shape.iter().product::<usize>(), rows.shared_bytes());
    let row = |row: usize| match (dtype, row * count..(row + 1) * count) {
        (DType::String, own) => Tensor::from_strings(shape, own.map(|at| rows.string(at))),
        (_, own) => {
            let own = bytes.slice(dtype.bytes_for(own.start)..dtype.bytes_for(own.end));
            Tensor::from_shared(dtype, shape.to_vec(), own)
        }
    };
    (0..rows.shape()[0]).map(row).collect()
}

fn take_apart(
    value: &HostValue,
    containers: &[Container],
    dtype: Option<DType>,
    tensors: &mut Vec<Tensor>,
) -> Result<Entry> {
    let mut member = |value: &_, containers: &_| take_apart(value, containers, dtype, tensors);
    match (value, containers) {
        (HostValue::Optional(None), [Container::Optional, ..]) => Ok(Entry::default()),
        (HostValue::Optional(Some(value)), [Container::Optional, inner @ ..]) => {
            member(value, inner)
        }
        (_, [Container::Optional, inner @ ..]) => member(value, inner),
        (HostValue::Sequence(members), [Container::Sequence])
            if let Some(rows) = stack(members) =>
        {
            Ok(member(&HostValue::Tensor(rows?), &[])?.stacked())
        }
        (HostValue::Sequence(members), [Container::Sequence, inner @ ..]) => {
            let members = members.iter().map(|value| member(value, inner));
            members.collect::<Result<_>>().map(Entry::sequence)
        }
        (HostValue::Map(keys, values), &[Container::Map(key)]) => {
            let mut part = |tensor: &Tensor, dtype, name| {
                take_apart(&HostValue::Tensor(tensor.clone()), &[], dtype, tensors)
                    .map_err(|error| error.context(name))
            };
            Ok(Entry::map(
                part(keys, Some(key), "its keys")?,
                part(values, dtype, "its values")?,
            ))
        }
        (HostValue::Tensor(tensor), []) => {
            let (actual, expected) = (tensor.dtype(), dtype.unwrap_or(tensor.dtype()));
            ensure!(
                actual == expected,
                InvalidInput,
                "should hold {expected}, not {actual}"
            );
            tensors.push(to_codes(tensor)?);
            Ok(Entry::tensor(actual))
        }
        (_, []) => bail!(InvalidInput, "should be a tensor"),
        (_, [Container::Sequence, ..]) => bail!(InvalidInput, "should be a sequence"),
        (_, [Container::Map(_)]) => bail!(InvalidInput, "should be a map"),
        (_, [Container::Map(_), ..]) => {
            bail!(Unsupported, "a map's values must be single elements")
        }
    }
}

pub(crate) fn unflatten(ports: &[Port], mut results: Vec<Tensor>) -> Result<Vec<HostValue>> {
    let manifest = Manifest::read(&results.pop().ok_or_else(too_few_tensors)?)?;
    let mut tensors = results.into_iter();
    (manifest.entries.iter().zip(ports))
        .map(|(entry, port)| assemble(entry, &port.containers, &mut tensors))
        .collect()
}

pub(crate) fn too_few_tensors() -> Error {
    error!(
        InvalidInput,
        "there are fewer tensors than the manifest lists"
    )
}

fn assemble(
    entry: &Entry,
    containers: &[Container],
    tensors: &mut impl Iterator<Item = Tensor>,
) -> Result<HostValue> {
    let inner = containers.get(1..).unwrap_or_default();
    let mut next = || tensors.next().ok_or_else(too_few_tensors);
    let sequence =
        |members: Vec<_>| HostValue::Sequence(members.into_iter().map(HostValue::Tensor).collect());
    Ok(match entry.dtype()? {
        None if !entry.is_sequence && !entry.is_map => HostValue::Optional(None),
        _ if containers.first() == Some(&Container::Optional) => {
            HostValue::Optional(Some(Box::new(assemble(entry, inner, tensors)?)))
        }
        None if entry.is_ragged => sequence(ragged::members(&next()?, &next()?)?),
        Some(_) if entry.is_stacked => sequence(unstack(&next()?)?),
        None => {
            let members = entry
                .members
                .iter()
                .map(|member| assemble(member, inner, tensors));
            let members: Vec<_> = members.collect::<Result<_>>()?;
            match &members[..] {
                [HostValue::Tensor(keys), HostValue::Tensor(values)] if entry.is_map => {
                    HostValue::Map(keys.clone(), values.clone())
                }
                _ => HostValue::Sequence(members),
            }
        }
        Some(dtype) => {
            let tensor = next()?;
            HostValue::Tensor(match dtype == tensor.dtype() {
                true => tensor,
                false => Tensor::from_bytes(dtype, tensor.shape(), tensor.as_bytes())?,
            })
        }
    })
}
