//! From the package's settings to the facade's options.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tachylite::compat::{Provider, SessionConfig};
use tachylite::{Model, Options, Target};

use crate::custom::{self, Library};
use crate::raise;
use crate::value::Tensor;

/// Read from the attributes of the package's `Settings`. What is `None` stays as the model was saved.
#[derive(FromPyObject)]
pub struct Settings {
    #[pyo3(from_py_with = session_config)]
    pub config: SessionConfig,
    keep_precision: Vec<String>,
    offload_copy: Option<bool>,
    weight_budget: Option<u64>,
    pin_nodes: BTreeMap<String, usize>,
    pin_operators: BTreeMap<String, usize>,
}

/// Read from the attributes of the package's `Config`.
#[derive(FromPyObject)]
struct Config<'py> {
    providers: Vec<(String, BTreeMap<String, String>)>,
    entries: BTreeMap<String, String>,
    threads: i64,
    unoptimized: bool,
    dims: BTreeMap<String, usize>,
    denoted_dims: BTreeMap<String, usize>,
    initializers: BTreeMap<String, PyRef<'py, Tensor>>,
    external_files: BTreeMap<String, PyBackedBytes>,
    libraries: Vec<PyRef<'py, Library>>,
    functions: Vec<Bound<'py, PyAny>>,
}

fn session_config(object: &Bound<'_, PyAny>) -> PyResult<SessionConfig> {
    let config: Config<'_> = object.extract()?;
    let provider = |(name, options)| Provider { name, options };
    // Loading may outlive the call, and so must not read the caller's arrays.
    let copy = |(name, tensor): (_, PyRef<'_, Tensor>)| {
        let tensor = tensor
            .value
            .to_tensor()
            .and_then(tachylite::Tensor::into_exclusive);
        Ok((name, tensor.map_err(raise)?))
    };
    let files = config.external_files.into_iter();
    Ok(SessionConfig {
        providers: config.providers.into_iter().map(provider).collect(),
        entries: config.entries,
        threads: config.threads,
        unoptimized: config.unoptimized,
        dims: config.dims,
        denoted_dims: config.denoted_dims,
        initializers: (config.initializers.into_iter().map(copy)).collect::<PyResult<_>>()?,
        external_files: files
            .map(|(name, bytes)| (name, bytes[..].into()))
            .collect(),
        operators: (config.libraries.iter())
            .fold(custom::functions(config.functions)?, |all, library| {
                all.and(&library.operators)
            }),
    })
}

impl Settings {
    pub fn options(self, model: &Model) -> tachylite::Result<Options> {
        let configure = |mut target: Target| {
            if let Some(enabled) = self.offload_copy {
                target = target.offload_copy(enabled);
            }
            self.weight_budget
                .into_iter()
                .fold(target, Target::weight_budget)
        };
        let mut options = self.config.options(model)?;
        let targets = options.get_targets();
        options = options.targets(targets.into_iter().map(configure));
        for name in self.keep_precision {
            options = options.keep_precision(name);
        }
        for (name, target_id) in self.pin_nodes {
            options = options.pin_node(name, target_id);
        }
        for (name, target_id) in self.pin_operators {
            options = options.pin_operator(name, target_id);
        }
        Ok(options)
    }
}

/// A text model's targets, precision, threads and weight budget.
#[derive(FromPyObject)]
pub struct TextSettings(Option<String>, Option<String>, usize, Option<u64>);

impl TextSettings {
    pub fn options(self) -> tachylite::Result<Options> {
        let Self(targets, precision, threads, weight_budget) = self;
        let configure = |target: Target| {
            (weight_budget.into_iter()).fold(target.threads(threads), Target::weight_budget)
        };
        let targets = Target::parse_list(targets.as_deref().unwrap_or("auto"))?;
        let options = Options::new().targets(targets.into_iter().map(configure));
        Ok(match precision {
            Some(precision) => options.precision(precision.parse()?),
            None => options,
        })
    }
}
