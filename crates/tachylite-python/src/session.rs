//! Sessions. Whatever may take long releases the GIL, and stops for Ctrl-C.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyDict, PyList};
use tachylite::compat::{self, Location, RunControl};
use tachylite::{Error, ErrorKind, KernelProfile, Model, Options, Precision, Value};

use crate::errors::{InvalidArgument, raise, raise_from_loading};
use crate::port::Port;
use crate::settings::Settings;
use crate::signals;
use crate::value::{self, Tensor};

#[derive(FromPyObject)]
enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
    /// A path, and the digest of the model that was there.
    Pickled(PathBuf, u128),
}

fn unless_changed(model: Model, path: &Path, digest: u128) -> tachylite::Result<Model> {
    if model.digest() != Some(digest) {
        let message = format!("{path:?} has changed: it is not the model that was pickled");
        return Err(Error::new(ErrorKind::InvalidModel, message));
    }
    Ok(model)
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
        let inputs = inputs.iter().zip(self.session.inputs());
        inputs
            .map(|(object, port)| value::from_python(object, port))
            .collect()
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, source: Source, settings: Settings) -> PyResult<Self> {
        signals::run_in_background(py, move || {
            let model = match source {
                Source::Bytes(bytes) => settings.config.read(bytes.to_vec()),
                Source::Path(path) => settings.config.load(path),
                Source::Pickled(path, digest) => (settings.config.load(&path))
                    .and_then(|model| unless_changed(model, &path, digest)),
            };
            match model {
                Ok(model) => Self::open(model.clone(), settings.options(&model)?).map(Ok),
                Err(error) => Ok(Err(error)),
            }
        })?
        .map_err(raise_from_loading)
    }

    /// A session of the same model and options, on the targets that `settings` ask for.
    fn retargeted(&self, py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let (model, earlier) = (self.session.model().clone(), self.options.clone());
        signals::run_in_background(py, move || {
            let targets = settings.options(&model)?.get_targets();
            Self::open(model, earlier.targets(targets))
        })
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
            return Err(InvalidArgument::new_err(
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

    fn has_external_data(&self) -> bool {
        self.session.model().has_external_data()
    }

    fn digest(&self, py: Python<'_>) -> Option<u128> {
        py.detach(|| self.session.model().digest())
    }

    fn inputs(&self) -> Vec<Port> {
        ports(self.session.inputs())
    }

    fn defaults(&self) -> Vec<Port> {
        ports(&self.session.model().defaults())
    }

    fn outputs(&self) -> Vec<Port> {
        ports(self.session.model().outputs())
    }

    fn inferred_outputs(&self, py: Python<'_>) -> Vec<Port> {
        ports(py.detach(|| self.session.inferred_outputs()))
    }

    /// The keywords of the package's `ModelMetadata`.
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let metadata = self.session.model().metadata().map_err(raise)?;
        let fields = PyDict::new(py);
        fields.set_item("producer_name", metadata.producer_name)?;
        fields.set_item("domain", metadata.domain)?;
        // That is how onnxruntime says that there is none.
        fields.set_item("version", metadata.version.unwrap_or(i64::MAX))?;
        fields.set_item("description", metadata.description)?;
        fields.set_item("graph_name", metadata.graph_name)?;
        fields.set_item("graph_description", metadata.graph_description)?;
        fields.set_item("custom_metadata_map", metadata.properties)?;
        Ok(fields)
    }

    fn providers(&self) -> Vec<(String, BTreeMap<String, String>)> {
        let providers = compat::providers_of(&self.session).into_iter();
        Vec::from_iter(providers.map(|provider| (provider.name, provider.options)))
    }

    /// For each output that may be written over an input in place, that input.
    fn pasts(&self) -> BTreeMap<&str, &str> {
        let outputs = self.session.model().outputs().iter().enumerate();
        let past = |position| {
            Some(self.session.inputs()[compat::past_of(&self.session, position)?].name())
        };
        (outputs.filter_map(|(position, output)| Some((output.name(), past(position)?)))).collect()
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

    /// Gives the outputs at some positions. `on_device` says where each is wanted, unless that is left
    /// to the targets. `profile` gets the name, node, target and seconds of each kernel.
    #[allow(clippy::too_many_arguments)]
    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Bound<'_, PyAny>>,
        positions: Vec<usize>,
        places: Option<Vec<PyBackedStr>>,
        cancellation: Option<&Cancellation>,
        is_main_thread: bool,
        profile: Option<&Bound<'_, PyList>>,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let inputs = self.values(&inputs)?;
        let location = |number: usize| match places
            .as_ref()
            .and_then(|all| all.get(number))
            .map(|place| &**place)
        {
            None => Location::Default,
            Some("device") => Location::Device,
            Some("in place") => Location::InPlace,
            Some(_) => Location::Host,
        };
        let outputs = Vec::from_iter(positions.into_iter().zip((0..).map(location)));
        let mut kernels = profile.map(|_| Vec::new());
        let mut run = |cancellation: Option<&_>| {
            let control = RunControl {
                cancellation,
                interruptible: cancellation.is_some(),
                profile: kernels.as_mut(),
            };
            compat::run(&self.session, &inputs, &outputs, control)
        };
        let outputs = if is_main_thread {
            signals::run_cancellable(py, &Cancellation::or_new(cancellation), |it| run(Some(it)))?
        } else {
            (py.detach(|| run(cancellation.map(|given| &given.0)))).map_err(raise)?
        };
        if let Some((list, kernels)) = profile.zip(kernels) {
            for KernelProfile {
                name,
                node,
                target,
                duration,
                ..
            } in kernels
            {
                list.append((name, node, target, duration.as_secs_f64()))?;
            }
        }
        value::all_to_python(py, outputs)
    }
}
