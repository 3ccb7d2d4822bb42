//! Matching what a caller gives to what a model declares.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use tachylite_ir::{Argument, DType, Result, Tensor, TensorType, bail, ensure, error};
use tachylite_target::Data;

use crate::execute::RuntimeTensor;
use crate::{Container, Extent, Model, Port, Value};

/// The items quoted, with commas between them.
pub(crate) fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("{name:?}")).collect();
    match names.is_empty() {
        true => "none".to_owned(),
        false => names.join(", "),
    }
}

/// The ports with each pinned name replaced by its size.
pub(crate) fn with_dims(ports: &[Port], dims: &BTreeMap<String, usize>) -> Result<Vec<Port>> {
    let mut pinned = ports.to_vec();
    let mut names = BTreeMap::new();
    for extent in pinned
        .iter_mut()
        .flat_map(|port| port.shape.iter_mut().flatten())
    {
        if let Extent::Named(name) = extent
            && let Some(&size) = *names.entry(name.clone()).or_insert(dims.get(name))
        {
            *extent = Extent::Fixed(size);
        }
    }
    if let Some(unknown) = dims.keys().find(|name| !names.contains_key(*name)) {
        let known = quoted(names.keys().map(String::as_str));
        bail!(
            InvalidInput,
            "no input has the dim {unknown:?}; the dims are {known}"
        );
    }
    Ok(pinned)
}

/// The position of the port with this name. `kind` says what the ports are.
pub(crate) fn position(ports: &[Port], name: &str, kind: &str) -> Result<usize> {
    let found = ports.iter().position(|port| port.name == name);
    found.ok_or_else(|| {
        let known = quoted(ports.iter().map(Port::name));
        error!(
            InvalidInput,
            "there is no {kind} {name:?}; the {kind}s are {known}"
        )
    })
}

/// Named values in the order of the ports.
pub(crate) fn in_order(
    ports: &[Port],
    named: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
) -> Result<Vec<Value>> {
    let mut values = vec![None; ports.len()];
    for (name, value) in named {
        let name = name.as_ref();
        let earlier = values[position(ports, name, "input")?].replace(value.into());
        ensure!(
            earlier.is_none(),
            InvalidInput,
            "the input {name:?} is given twice"
        );
    }
    let required = |(value, port): (Option<Value>, &Port)| {
        let Port { name, .. } = port;
        value.ok_or_else(|| {
            error!(
                InvalidInput,
                "the input {name:?}, {}, is missing",
                port.type_text()
            )
        })
    };
    values.into_iter().zip(ports).map(required).collect()
}

/// The state from which runs draw their seeds, once a front has been told to make them repeatable.
pub(crate) static SEEDS: Mutex<Option<u64>> = Mutex::new(None);

fn next_seed() -> u32 {
    let Some(state) = &mut *SEEDS.lock() else {
        return RandomState::new().hash_one(()) as u32;
    };
    // Knuth's linear congruential generator, whose high bits are the good ones.
    *state =
        (state.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1_442_695_040_888_963_407);
    (*state >> 32) as u32
}

/// The values as run-time tensors, followed by a new seed if the model takes one.
pub(crate) fn to_runtime(
    model: &Model,
    ports: &[Port],
    values: &[Value],
) -> Result<Vec<RuntimeTensor>> {
    let mut converted = declared_to_runtime(model, ports, values)?;
    if model.seed_port().is_some() {
        let seed = Tensor::scalar(next_seed());
        converted.push(RuntimeTensor::new(Data::Host(seed)));
    }
    Ok(converted)
}

fn declared_to_runtime(
    model: &Model,
    ports: &[Port],
    values: &[Value],
) -> Result<Vec<RuntimeTensor>> {
    ensure!(
        values.len() == ports.len(),
        InvalidInput,
        "the model takes {} inputs, not {}",
        ports.len(),
        values.len()
    );
    if let Some(flattening) = model.flattening() {
        for (value, port) in values
            .iter()
            .zip(ports)
            .filter(|(_, port)| matches!(port.containers(), [] | [Container::Optional]))
        {
            if let Value::Tensor(tensor) = value {
                check(std::slice::from_ref(port), std::slice::from_ref(tensor))?;
            }
        }
        return Ok(flattening
            .flatten(values)?
            .into_iter()
            .map(|tensor| RuntimeTensor::new(Data::Host(tensor)))
            .collect());
    }
    let converted = |(value, port): (&Value, &Port)| match value {
        Value::Tensor(tensor) => Ok(RuntimeTensor::new(Data::Host(tensor.clone()))),
        Value::Buffer(buffer) => Ok(RuntimeTensor::borrowed(Data::Device(buffer.inner.clone()))),
        other => Err(mismatch(port, other.kind())),
    };
    values.iter().zip(ports).map(converted).collect()
}

/// Checks that each argument has the type and shape that its port declares. One element with any number
/// of axes passes for a scalar.
pub(crate) fn check(ports: &[Port], arguments: &[impl Argument]) -> Result<()> {
    for (port, argument) in ports.iter().zip(arguments) {
        let sizes = argument.shape();
        let admits = |(extent, size): (&Extent, &usize)| match extent {
            Extent::Fixed(fixed) => fixed == size,
            Extent::Named(_) | Extent::Unknown => true,
        };
        let shape_fits = |shape: &[Extent]| match shape {
            [] => sizes.iter().all(|&size| size == 1),
            _ => shape.len() == sizes.len() && shape.iter().zip(sizes).all(admits),
        };
        let dtype_fits = port.dtype.is_none_or(|dtype| dtype == argument.dtype());
        if !dtype_fits || !port.shape().is_none_or(shape_fits) {
            return Err(mismatch(port, TensorType::of(argument)));
        }
    }
    Ok(())
}

fn mismatch(port: &Port, actual: impl std::fmt::Display) -> tachylite_ir::Error {
    let (name, expected) = (&port.name, port.type_text());
    error!(
        InvalidInput,
        "the input {name:?} should be {expected}, but is {actual}"
    )
}

/// An argument whose type is known before its elements are.
pub(crate) struct Placeholder {
    dtype: DType,
    shape: Vec<usize>,
    /// Whether something has asked for the elements.
    pub was_read: Cell<bool>,
}

impl Placeholder {
    /// The placeholder for a port whose type and shape are fixed, but for axes of the `dynamic_size`.
    pub fn new(port: &Port, dynamic_size: Option<usize>) -> Option<Self> {
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => Some(*size),
            Extent::Named(_) | Extent::Unknown => dynamic_size,
        };
        Some(Self {
            dtype: port.dtype?,
            shape: port.shape()?.iter().map(size).collect::<Option<_>>()?,
            was_read: Cell::new(false),
        })
    }
}

impl Argument for Placeholder {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn contents(&self) -> Result<Tensor> {
        self.was_read.set(true);
        bail!(InvalidInput, "the input's elements are not known yet")
    }
}
