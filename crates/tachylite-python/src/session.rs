//! Sessions. Whatever may take long lets go of the interpreter.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tachylite::{Extent, Model, Options, Target};

use crate::raise;
use crate::value::{self, Buffer, Tensor};

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

/// Read from the attributes of the package's `Settings`.
#[derive(FromPyObject)]
struct Settings {
    targets: String,
    precision: String,
    threads: Option<usize>,
    optimize: bool,
    offload_copy: bool,
    weight_budget: Option<u64>,
    dims: BTreeMap<String, usize>,
    pin_nodes: BTreeMap<String, usize>,
    pin_operators: BTreeMap<String, usize>,
}

impl Settings {
    fn options(self) -> tachylite::Result<Options> {
        let configure = |mut target: Target| {
            if target.is_gpu() {
                target = target.offload_copy(self.offload_copy);
                target = self
                    .weight_budget
                    .into_iter()
                    .fold(target, Target::weight_budget);
            }
            self.threads.into_iter().fold(target, Target::threads)
        };
        let mut options = Options::new()
            .targets(
                Target::parse_list(&self.targets)?
                    .into_iter()
                    .map(configure),
            )
            .precision(self.precision.parse()?)
            .optimize(self.optimize);
        for (name, size) in self.dims {
            options = options.dim(name, size);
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

#[derive(IntoPyObject)]
enum Size {
    Fixed(usize),
    Named(String),
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct Port(tachylite::Port);

#[pymethods]
impl Port {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn dtype(&self) -> Option<&'static str> {
        self.0.dtype().map(tachylite::DType::name)
    }

    #[getter]
    fn shape(&self) -> Vec<Option<Size>> {
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => Some(Size::Fixed(*size)),
            Extent::Named(name) => Some(Size::Named(name.clone())),
            _ => None,
        };
        self.0
            .shape()
            .unwrap_or_default()
            .iter()
            .map(size)
            .collect()
    }

    #[getter]
    fn is_sequence(&self) -> bool {
        self.0.is_sequence()
    }

    #[getter]
    fn is_optional(&self) -> bool {
        self.0.is_optional()
    }
}

fn ports(ports: &[tachylite::Port]) -> Vec<Port> {
    ports.iter().cloned().map(Port).collect()
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct Session {
    session: tachylite::Session,
    options: Options,
}

impl Session {
    fn open(model: Model, options: Options) -> tachylite::Result<Self> {
        let session = tachylite::Session::new(model, &options)?;
        Ok(Self { session, options })
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, source: Source, settings: Settings) -> PyResult<Self> {
        let open = || {
            let model = match source {
                Source::Bytes(bytes) => Model::from_bytes(&*bytes),
                Source::Path(path) => Model::load(path),
            };
            Self::open(model?, settings.options()?)
        };
        py.detach(open).map_err(raise)
    }

    fn without_defaults(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Self> {
        let model = self.session.model().clone();
        let model = names
            .iter()
            .try_fold(model, |model, name| model.without_default(name));
        py.detach(|| Self::open(model?, self.options.clone()))
            .map_err(raise)
    }

    fn inputs(&self) -> Vec<Port> {
        ports(self.session.model().inputs())
    }

    fn defaults(&self) -> Vec<Port> {
        ports(&self.session.model().defaults())
    }

    fn outputs(&self) -> Vec<Port> {
        ports(self.session.model().outputs())
    }

    fn targets(&self) -> Vec<String> {
        self.session
            .targets()
            .into_iter()
            .map(|target| target.name)
            .collect()
    }

    fn plans(&self) -> Vec<String> {
        self.session
            .plans()
            .iter()
            .map(ToString::to_string)
            .collect()
    }

    fn upload(&self, py: Python<'_>, target_id: usize, tensor: &Tensor) -> PyResult<Buffer> {
        py.detach(|| self.session.upload(target_id, &tensor.0))
            .map(Buffer)
            .map_err(raise)
    }

    fn run(&self, py: Python<'_>, inputs: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<Py<PyAny>>> {
        let inputs = inputs.iter().zip(self.session.model().inputs());
        let inputs = inputs.map(|(object, port)| value::from_python(object, port));
        let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
        let outputs = py
            .detach(|| self.session.run_ordered(&inputs))
            .map_err(raise)?;
        outputs
            .into_iter()
            .map(|output| value::to_python(py, output))
            .collect()
    }
}
