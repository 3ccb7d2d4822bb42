//! onnxruntime's session options, and the settings that a user gives from outside a program.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tachylite_ir::{Loader, Result, Tensor, bail, ensure};

use super::{Provider, providers};
use crate::custom::Operators;
use crate::model::onnx;
use crate::{Extent, Model, Options, Target, saved};

/// A setting of Tachylite's own: its config entry, and the environment variable that overrides that.
type Setting = (&'static str, &'static str);

const TARGETS: Setting = ("tachylite.targets", "TACHYLITE_TARGETS");
const PRECISION: Setting = ("tachylite.precision", "TACHYLITE_PRECISION");

/// Where the external data of a model that comes as bytes is.
const EXTERNAL_FOLDER: &str = "session.model_external_initializers_file_folder_path";

const WITHOUT_CPU: &str = "session.disable_cpu_ep_fallback";

/// The values of config entries that ask for a file which only onnxruntime can write. Any entry that this
/// module does not name only tunes onnxruntime.
const UNSUPPORTED: [(&str, &str); 2] = [
    ("session.save_model_format", "ORT"),
    ("ep.context_enable", "1"),
];

/// What a program that was written for onnxruntime says about a session.
#[derive(Clone, Debug, Default)]
pub struct SessionConfig {
    /// In order of preference. With none, the model runs where it was saved to, or else on `auto`.
    pub providers: Vec<Provider>,
    /// The config entries.
    pub entries: BTreeMap<String, String>,
    /// The CPU's threads. 0 or less means all.
    pub threads: i64,
    /// Whether the optional passes are skipped.
    pub unoptimized: bool,
    /// Sizes for named axes. A name that the model lacks is ignored.
    pub dims: BTreeMap<String, usize>,
    /// Likewise for named axes by their denotations, such as `DATA_BATCH`, in any case.
    pub denoted_dims: BTreeMap<String, usize>,
    /// Tensors that replace the model's initializers of the same names.
    pub initializers: Vec<(String, Tensor)>,
    /// The contents of files of external data, by their locations.
    pub external_files: BTreeMap<String, Arc<[u8]>>,
    /// The custom operators that the model may use.
    pub operators: Operators,
}

impl SessionConfig {
    /// Loads a model from a file.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let (path, mut loader) = (path.as_ref(), Loader::default());
        if !self.supplies_weights() {
            return self.operators.load(path);
        }
        self.assemble(loader.load(path)?, Some(path), loader)
    }

    /// Reads a model from the contents of its file.
    pub fn read(&self, file: Vec<u8>) -> Result<Model> {
        let folder = self.entries.get(EXTERNAL_FOLDER);
        let path = folder.map(|folder| Path::new(folder).join("model"));
        if !self.supplies_weights() && (path.is_none() || saved::is_saved(&file)) {
            return self.operators.read(file);
        }
        self.assemble(file.into(), path.as_deref(), Loader::default())
    }

    fn supplies_weights(&self) -> bool {
        !self.initializers.is_empty() || !self.external_files.is_empty()
    }

    /// External data that the config lacks is looked for beside `path`.
    fn assemble(&self, file: Bytes, path: Option<&Path>, mut loader: Loader) -> Result<Model> {
        ensure!(
            !saved::is_saved(&file),
            Unsupported,
            "the weights of a saved model cannot be replaced"
        );
        let copied = |(location, bytes): (&String, &Arc<[u8]>)| {
            (location.clone(), Bytes::from_owner(bytes.clone()))
        };
        let files = tachylite_onnx::Files {
            model: tachylite_onnx::with_initializers(file, &self.initializers),
            external: self.external_files.iter().map(copied).collect(),
            ..Default::default()
        };
        let origin = path.map(|path| (path, &mut loader));
        let graph = tachylite_onnx::Graph::read(files, origin, &self.operators.0)?;
        loader.finish()?;
        Ok(Model::new(onnx::unchanged(graph)))
    }

    /// The options for a model. The environment overrides the config entries, those the providers, and all
    /// of them what the model was saved with.
    pub fn options(&self, model: &Model) -> Result<Options> {
        for (key, value) in UNSUPPORTED {
            ensure!(
                !self.has_entry(key, value),
                Unsupported,
                "the config entry {key}={value} is not supported; a session can be saved instead"
            );
        }
        let mut options = model.options();
        let threads = usize::try_from(self.threads).unwrap_or(0);
        let targets = self.targets(&options)?.into_iter();
        options = options.targets(targets.map(|target| target.threads(threads)));
        if let Some(precision) = self.setting(PRECISION, str::parse)? {
            options = options.precision(precision);
        }
        let axes = || (model.inputs().iter()).flat_map(|port| port.shape().unwrap_or_default());
        let denotations = model.definition.graph().map(|graph| graph.denotations());
        let denoted = (denotations.unwrap_or_default().iter()).filter_map(|(denotation, name)| {
            let mut given = self.denoted_dims.iter();
            Some((
                name,
                given
                    .find(|(other, _)| other.eq_ignore_ascii_case(denotation))?
                    .1,
            ))
        });
        for (name, &size) in denoted.chain(&self.dims) {
            if axes().any(|axis| matches!(axis, Extent::Named(other) if other == name)) {
                options = options.dim(name, size);
            }
        }
        options.unoptimized |= self.unoptimized;
        options.scalars_take_any_shape = true;
        Ok(options)
    }

    fn targets(&self, saved: &Options) -> Result<Vec<Target>> {
        let mut targets = match self.setting(TARGETS, Target::parse_list)? {
            Some(targets) => return Ok(targets),
            None => providers::targets(&self.providers)?.unwrap_or_else(|| saved.get_targets()),
        };
        if self.has_entry(WITHOUT_CPU, "1") {
            targets.retain(Target::is_device);
            ensure!(
                !targets.is_empty(),
                InvalidInput,
                "{WITHOUT_CPU} is set, but the session has no GPU"
            );
        }
        Ok(targets)
    }

    fn has_entry(&self, key: &str, value: &str) -> bool {
        self.entries.get(key).is_some_and(|given| given == value)
    }

    fn setting<T>(&self, setting: Setting, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
        let (entry, variable) = setting;
        let from_outside = env::var_os(variable).filter(|text| !text.is_empty());
        let (place, parsed) = match (from_outside, self.entries.get(entry)) {
            (Some(text), _) => (variable, parse(&text.to_string_lossy())),
            (None, Some(text)) => (entry, parse(text)),
            (None, None) => return Ok(None),
        };
        parsed.map(Some).map_err(|error| error.context(place))
    }
}

/// The device of a GPU provider with this `device_id`.
pub(super) fn device(device_id: usize) -> Result<Target> {
    let mut provider = Provider::new(super::GPU_PROVIDER);
    (provider.options).insert("device_id".into(), device_id.to_string());
    let config = SessionConfig {
        providers: vec![provider],
        ..SessionConfig::default()
    };
    let mut targets = config.targets(&Options::new())?.into_iter();
    match targets.find(Target::is_device) {
        Some(target) => Ok(target),
        None => bail!(Device, "there is no GPU to hold the value"),
    }
}
