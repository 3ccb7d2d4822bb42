//! A value for every input of a model: from the files that were given, or else generated.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use tachylite::{Container, DType, Element, Extent, Map, Model, Port, Tensor, Value, bf16, f16};

use crate::tensor_file::{self, Contents, Stored};
use crate::text::{tell, type_of};

/// A tensor file, and the name of the input that it is for, if it is given by name.
pub type InputFile<'a> = (Option<&'a str>, &'a Path);

/// A value for each of the model's inputs, given any number of `[NAME=]FILE`.
pub fn gather(
    model: &mut Model,
    arguments: &[PathBuf],
    dims: &[(&str, usize)],
    seed: u64,
) -> Result<Vec<Value>> {
    let ports = all_ports(model);
    let files = arguments.iter().map(|argument| split(argument, &ports));
    let given = bind(model, &files.collect::<Result<Vec<_>>>()?)?;
    let ports = model.inputs();

    let known = ports.iter().zip(&given);
    let mut sizes: HashMap<&str, usize> = known
        .flat_map(|(port, value)| value.iter().flat_map(move |value| named_sizes(port, value)))
        .collect();
    sizes.extend(dims.iter().copied());
    if let Some((name, length)) = mask_length(model, &sizes) {
        sizes.entry(name).or_insert(length);
    }

    let mut random = Rng::with_seed(seed);
    let mut values = Vec::new();
    for (port, value) in ports.iter().zip(given) {
        // Each input has a stream of its own, so that giving one leaves the others as they were.
        let mut random = random.fork();
        values.push(match value {
            Some(value) => value,
            None if port.is_optional() => Value::Optional(None),
            None if let (&[Container::Map(key)], Some(dtype)) =
                (port.containers(), port.dtype()) =>
            {
                let name = port.name();
                tell(
                    "note",
                    format_args!("generated input {name:?}: an empty map"),
                );
                Map::new(empty(key)?, empty(dtype)?)?.into()
            }
            None => {
                let name = port.name();
                let tensor = generate(port, &sizes, &mut random)
                    .with_context(|| format!("cannot generate input {name:?}"))?;
                let described = type_of(&tensor);
                tell(
                    "note",
                    format_args!("generated input {name:?}: {described}, seed {seed}"),
                );
                tensor.into()
            }
        });
    }
    Ok(values)
}

fn empty(dtype: DType) -> tachylite::Result<Tensor> {
    match dtype {
        DType::String => Tensor::from_strings([0], [""; 0]),
        _ => Tensor::from_bytes(dtype, [0], &[]),
    }
}

/// The same inputs, but for those with the dimension `dim`, which are generated with that size.
pub fn resized(model: &Model, inputs: &[Value], dim: &str, size: usize) -> Result<Vec<Value>> {
    let pairs = || model.inputs().iter().zip(inputs);
    let mut sizes: HashMap<&str, usize> = pairs()
        .flat_map(|(port, value)| named_sizes(port, value))
        .collect();
    ensure!(
        sizes.insert(dim, size).is_some(),
        "no input has a dimension {dim:?}"
    );
    let mask = mask_length(model, &sizes).filter(|&(name, _)| name != dim);
    sizes.extend(mask);
    let is_resized = |(name, given)| name == dim || given != sizes[name];
    let mut random = Rng::with_seed(0);
    let resize = |(port, value)| match named_sizes(port, value).any(is_resized) {
        true => generate(port, &sizes, &mut random).map(Value::from),
        false => Ok(value.clone()),
    };
    pairs().map(resize).collect()
}

/// The dimension that is the length of a decoder's mask, and the size with which it covers the
/// cache and the new tokens.
fn mask_length<'a>(model: &'a Model, sizes: &HashMap<&str, usize>) -> Option<(&'a str, usize)> {
    let shape = |name: &str| (model.inputs().iter().find(|port| port.name() == name))?.shape();
    let (tokens, cache) = (shape("input_ids")?, shape(model.cache_pairs().first()?.1)?);
    let is_own = |extent: &&Extent| matches!(extent, Extent::Named(_)) && !tokens.contains(extent);
    let past = cache.iter().rfind(is_own)?;
    let total = shape("attention_mask")?.last().filter(is_own);
    match total.filter(|&total| total != past)? {
        Extent::Named(name) => Some((
            name,
            size(past, sizes).saturating_add(size(tokens.last()?, sizes)),
        )),
        _ => None,
    }
}

/// A dimension whose size nothing gives has size 1.
fn size(extent: &Extent, sizes: &HashMap<&str, usize>) -> usize {
    match extent {
        Extent::Fixed(size) => *size,
        Extent::Named(name) => sizes.get(name.as_str()).copied().unwrap_or(1),
        _ => 1,
    }
}

/// The sizes that a value gives to its port's named dimensions.
fn named_sizes<'a>(port: &'a Port, value: &Value) -> impl Iterator<Item = (&'a str, usize)> {
    let shape = value.as_tensor().map(Tensor::shape).unwrap_or_default();
    let axes = port.shape().unwrap_or_default().iter().zip(shape);
    axes.filter_map(|(extent, &size)| match extent {
        Extent::Named(name) => Some((name.as_str(), size)),
        _ => None,
    })
}

/// A value for each of the model's inputs, with none generated.
pub fn sample(model: &Model, files: &[InputFile<'_>]) -> Result<Vec<Value>> {
    let given = bind(&mut model.clone(), files)?;
    let required = |(value, port): (Option<Value>, &Port)| {
        (value.or(port.is_optional().then_some(Value::Optional(None))))
            .with_context(|| format!("input {:?} is missing", port.name()))
    };
    given
        .into_iter()
        .zip(model.inputs())
        .map(required)
        .collect()
}

/// The inputs, and then those that have a default.
fn all_ports(model: &Model) -> Vec<Port> {
    [model.inputs(), &model.defaults()].concat()
}

/// The value that `files` give each input. Those without a name fill the gaps, in order.
fn bind(model: &mut Model, files: &[InputFile<'_>]) -> Result<Vec<Option<Value>>> {
    let required = model.inputs().len();
    let ports = all_ports(model);
    let mut bound = vec![None; ports.len()];
    let mut unnamed = Vec::new();
    for &file in files {
        for (name, stored) in read(file, &ports)? {
            let Some(name) = name else {
                unnamed.push(stored);
                continue;
            };
            let position = ports.iter().position(|port| port.name() == name);
            let slot =
                &mut bound[position.with_context(|| no_such_input(&name, &ports[..required]))?];
            ensure!(
                slot.replace(stored).is_none(),
                "input {name:?} is given twice"
            );
        }
    }
    let count = unnamed.len() + bound[..required].iter().flatten().count();
    let names = listed(&ports[..required]);
    ensure!(
        count <= required,
        "{count} inputs are given, but the model has {names}"
    );
    for (slot, stored) in bound.iter_mut().filter(|slot| slot.is_none()).zip(unnamed) {
        *slot = Some(stored);
    }

    let mut values = Vec::new();
    for (position, (port, stored)) in ports.iter().zip(bound).enumerate() {
        if position >= required {
            if stored.is_none() {
                continue;
            }
            *model = model.without_default(port.name())?;
        }
        values.push(stored.map(|stored| stored.value_for(port)).transpose()?);
    }
    Ok(values)
}

/// What one file holds, each part with the name of its input if it has one.
fn read((name, path): InputFile<'_>, ports: &[Port]) -> Result<Vec<(Option<String>, Stored)>> {
    Ok(match (tensor_file::read(path)?, name) {
        (Contents::Single(stored), name) => vec![(name.map(str::to_owned), stored)],
        (Contents::Archive(arrays), Some(name)) => {
            let alone = arrays.len() == 1;
            let found = arrays.into_iter().find(|(key, _)| alone || key == name);
            let missing = || format!("{} has no array named {name:?}", path.display());
            let (_, tensor) = found.with_context(missing)?;
            vec![(Some(name.to_owned()), Stored::Array(tensor))]
        }
        (Contents::Archive(arrays), None) => {
            // `numpy.savez` calls the arrays that it was given no name for arr_0, arr_1 and so on.
            let is_name = |key: &String| {
                !key.starts_with("arr_") || ports.iter().any(|port| port.name() == key)
            };
            let part = |(key, tensor)| (Some(key).filter(is_name), Stored::Array(tensor));
            arrays.into_iter().map(part).collect()
        }
    })
}

/// Both a name and a path may hold `=`, so the model's names decide where the one ends.
fn split<'a>(argument: &'a Path, ports: &'a [Port]) -> Result<InputFile<'a>> {
    let text = argument.to_str().unwrap_or_default();
    let named = ports.iter().map(Port::name).filter_map(|name| {
        let path = text.strip_prefix(name)?.strip_prefix('=')?;
        Some((name, Path::new(path)))
    });
    match (
        named.max_by_key(|(name, _)| name.len()),
        text.split_once('='),
    ) {
        (Some((name, path)), _) => Ok((Some(name), path)),
        (None, Some((name, _))) if !argument.exists() => bail!(no_such_input(name, ports)),
        (None, _) => Ok((None, argument)),
    }
}

fn no_such_input(name: &str, ports: &[Port]) -> String {
    format!(
        "there is no input {name:?}: the model has {}",
        listed(ports)
    )
}

fn listed(ports: &[Port]) -> String {
    const MOST_SHOWN: usize = 8;
    let names: Vec<_> = ports
        .iter()
        .take(MOST_SHOWN)
        .map(|port| format!("{:?}", port.name()))
        .collect();
    match ports.len() {
        0 => "none".to_owned(),
        1..=MOST_SHOWN => names.join(", "),
        count => format!("{} and {} more", names.join(", "), count - MOST_SHOWN),
    }
}

/// Floats lie between -1 and 1. Integers are 0 or 1, which suits masks, flags and most indices.
fn generate(port: &Port, sizes: &HashMap<&str, usize>, random: &mut Rng) -> Result<Tensor> {
    let (Some(dtype), Some(extents), false) = (port.dtype(), port.shape(), port.is_sequence())
    else {
        bail!("the model does not declare it as a tensor of known type and rank; use --input");
    };
    let shape = Vec::from_iter(extents.iter().map(|extent| size(extent, sizes)));
    let centred = |random: &mut Rng| random.f32() * 2.0 - 1.0;
    match dtype {
        DType::F16 => filled(shape, || f16::from_f32(centred(random))),
        DType::BF16 => filled(shape, || bf16::from_f32(centred(random))),
        DType::F32 => filled(shape, || centred(random)),
        DType::F64 => filled(shape, || f64::from(centred(random))),
        DType::Bool => filled(shape, || random.bool()),
        DType::I8 => filled(shape, || random.i8(0..2)),
        DType::U8 => filled(shape, || random.u8(0..2)),
        DType::I16 => filled(shape, || random.i16(0..2)),
        DType::U16 => filled(shape, || random.u16(0..2)),
        DType::I32 => filled(shape, || random.i32(0..2)),
        DType::U32 => filled(shape, || random.u32(0..2)),
        DType::I64 => filled(shape, || random.i64(0..2)),
        DType::U64 => filled(shape, || random.u64(0..2)),
        _ => bail!("its elements are {dtype}; use --input"),
    }
}

fn filled<T: Element>(shape: Vec<usize>, element: impl FnMut() -> T) -> Result<Tensor> {
    /// A model's declaration alone must not be able to fill the machine's memory.
    const MOST_BYTES: u64 = 1 << 32;
    let count = shape
        .iter()
        .try_fold(1_usize, |count, &size| count.checked_mul(size));
    let count = count
        .filter(|&count| count as u64 <= MOST_BYTES / size_of::<T>() as u64)
        .with_context(|| format!("{}{shape:?} is larger than 4 GiB", T::DTYPE))?;
    let mut elements = Vec::new();
    elements.try_reserve_exact(count)?;
    elements.resize_with(count, element);
    Ok(Tensor::new(shape, elements)?)
}
