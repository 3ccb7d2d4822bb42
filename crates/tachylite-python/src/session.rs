//! Sessions. Whatever may take long releases the GIL, and stops for Ctrl-C.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tachylite::{Error, ErrorKind, Extent, Model, Options, Precision, Target, Value};

use crate::value::{self, Tensor};
use crate::{InvalidInput, raise, signals};

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
    /// A path, and the digest of the model that was there.
    Pickled(PathBuf, u128),
}

fn load_again(path: &Path, digest: u128) -> tachylite::Result<Model> {
    let model = Model::load(path)?;
    if model.digest() != Some(digest) {
        let message = format!("{path:?} has changed: it is not the model that was pickled");
        return Err(Error::new(ErrorKind::InvalidModel, message));
    }
    Ok(model)
}

/// Read from the attributes of the package's `Settings`. What is `None` stays as the model was saved.
#[derive(FromPyObject)]
pub struct Settings {
    targets: Option<String>,
    precision: Option<String>,
    keep_precision: Vec<String>,
    threads: usize,
    optimize: bool,
    offload_copy: Option<bool>,
    weight_budget: Option<u64>,
    dims: BTreeMap<String, usize>,
    pin_nodes: BTreeMap<String, usize>,
    pin_operators: BTreeMap<String, usize>,
}

impl Settings {
    pub fn amend(self, mut options: Options) -> tachylite::Result<Options> {
        let configure = |mut target: Target| {
            if let Some(enabled) = self.offload_copy {
                target = target.offload_copy(enabled);
            }
            if let Some(bytes) = self.weight_budget {
                target = target.weight_budget(bytes);
            }
            target.threads(self.threads)
        };
        let targets = match &self.targets {
            Some(list) => Target::parse_list(list)?,
            None => options.get_targets(),
        };
        options = options.targets(targets.into_iter().map(configure));
        if let Some(precision) = self.precision {
            options = options.precision(precision.parse()?);
        }
        for name in self.keep_precision {
            options = options.keep_precision(name);
        }
        if !self.optimize {
            options = options.optimize(false);
        }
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
pub struct Cancellation(tachylite::Cancellation);

impl Cancellation {
    pub fn or_new(given: Option<&Self>) -> tachylite::Cancellation {
        given.map(|given| given.0.clone()).unwrap_or_default()
    }
}

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self(tachylite::Cancellation::new())
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct Session {
    pub session: tachylite::Session,
    options: Options,
}

impl Session {
    fn open(model: Model, options: Options) -> tachylite::Result<Self> {
        let session = tachylite::Session::new(model, &options)?;
        Ok(Self { session, options })
    }

    fn values(&self, inputs: &[Bound<'_, PyAny>]) -> PyResult<Vec<Value>> {
        let inputs = inputs.iter().zip(self.session.model().inputs());
        inputs
            .map(|(object, port)| value::from_python(object, port))
            .collect()
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, source: Source, settings: Settings) -> PyResult<Self> {
        let open = move || {
            let model = match source {
                Source::Bytes(bytes) => Model::from_bytes(&*bytes),
                Source::Path(path) => Model::load(path),
                Source::Pickled(path, digest) => load_again(&path, digest),
            };
            let model = model?;
            let options = settings.amend(model.options())?;
            Self::open(model, options)
        };
        signals::run_in_background(py, open)
    }

    /// A session of the same model and options that shares nothing else with this one.
    fn reopened(&self, py: Python<'_>) -> PyResult<Self> {
        let (model, options) = (self.session.model().clone(), self.options.clone());
        signals::run_in_background(py, move || Self::open(model, options))
    }

    fn without_defaults(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Self> {
        let model = self.session.model().clone();
        let model = names
            .iter()
            .try_fold(model, |model, name| model.without_default(name));
        let options = self.options.clone();
        signals::run_in_background(py, move || Self::open(model?, options))
    }

    fn calibrated(&self, py: Python<'_>, samples: Vec<Vec<Bound<'_, PyAny>>>) -> PyResult<Self> {
        if self.options.get_precision() != Precision::Int8 {
            return Err(InvalidInput::new_err(
                "calibration is for the precision int8",
            ));
        }
        let copies = |sample: &Vec<_>| {
            let copies = self.values(sample)?.into_iter().map(value::copied);
            copies.collect::<tachylite::Result<Vec<_>>>().map_err(raise)
        };
        let samples = samples.iter().map(copies);
        let samples = samples.collect::<PyResult<Vec<_>>>()?;
        let (session, options) = (self.session.clone(), self.options.clone());
        signals::run_in_background(py, move || {
            let options = options.calibration(session.calibrate(&samples)?);
            Self::open(session.model().clone(), options)
        })
    }

    fn files_have_changed(&self) -> bool {
        self.session.model().files_have_changed()
    }

    fn digest(&self, py: Python<'_>) -> Option<u128> {
        py.detach(|| self.session.model().digest())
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

    fn cache_pairs(&self) -> Vec<(&str, &str)> {
        self.session.model().cache_pairs()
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

    fn upload(&self, py: Python<'_>, target_id: usize, tensor: &Tensor) -> PyResult<Tensor> {
        let upload = || self.session.upload(target_id, tensor.value.as_tensor()?);
        py.detach(|| Tensor::result(upload()?.into()))
            .map_err(raise)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.session.save(path)).map_err(raise)
    }

    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Bound<'_, PyAny>>,
        cancellation: Option<&Cancellation>,
        is_main_thread: bool,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let inputs = self.values(&inputs)?;
        let run = |cancellation: &_| self.session.run_interruptible(&inputs, cancellation);
        let outputs = match (cancellation.map(|given| given.0.clone()), is_main_thread) {
            (given, true) => signals::run_cancellable(py, &given.unwrap_or_default(), run)?,
            (Some(given), false) => py.detach(|| run(&given)).map_err(raise)?,
            (None, false) => (py.detach(|| self.session.run_ordered(&inputs))).map_err(raise)?,
        };
        outputs
            .into_iter()
            .map(|output| value::to_python(py, output))
            .collect()
    }
}
