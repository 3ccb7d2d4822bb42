//! `OrtSession`: making one, and asking it about its model.

use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::sync::Arc;

use ort_sys::OrtLoggingLevel::{ORT_LOGGING_LEVEL_ERROR, ORT_LOGGING_LEVEL_INFO};
use ort_sys::{OrtErrorCode, OrtMemoryInfo, OrtSession};
use parking_lot::Mutex;
use tachylite::compat::{CPU_PROVIDER, Provider, SessionConfig};
use tachylite::{ErrorKind, Metadata, Model, Options, Port};

use crate::abi::{Array, handles};
use crate::allocator::Allocator;
use crate::custom;
use crate::environment::{Environment, Unused};
use crate::logging::Logger;
use crate::memory_info::HOST;
use crate::options::SessionOptions;
use crate::profile::Profile;
use crate::status::{Result, Status, require, status};
use crate::type_info::TypeInfo;

/// Each set of defaults that runs override is compiled apart. So many are kept.
const MOST_VARIANTS: usize = 8;

/// An asynchronous run holds a clone, so the session may be released meanwhile.
#[derive(Clone)]
pub struct Session(pub Arc<Loaded>);

handles!(Session: OrtSession);

pub struct Loaded {
    pub engine: tachylite::Session,
    /// The inputs that have an initializer.
    pub defaults: Vec<Port>,
    options: Options,
    /// Sessions that take some defaults as inputs, by their positions, the latest used last.
    variants: Mutex<Vec<(Vec<usize>, tachylite::Session)>>,
    pub profile: Mutex<Option<Profile>>,
    profile_start: u64,
    logger: Logger,
}

impl Loaded {
    /// The session whose inputs also include the defaults at these positions.
    pub fn overriding(&self, positions: Vec<usize>) -> Result<tachylite::Session> {
        let mut variants = self.variants.lock();
        let variant = match variants.iter().position(|(known, _)| *known == positions) {
            Some(found) => variants.remove(found).1,
            None => {
                let require =
                    |model: Model, &at: &usize| model.without_default(self.defaults[at].name());
                let model = positions
                    .iter()
                    .try_fold(self.engine.model().clone(), require)?;
                tachylite::Session::new(model, &self.options)?
            }
        };
        if variants.len() == MOST_VARIANTS {
            variants.remove(0);
        }
        variants.push((positions, variant.clone()));
        Ok(variant)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Some(Err(failure)) = self.profile.get_mut().take().map(Profile::finish) {
            self.logger
                .log(ORT_LOGGING_LEVEL_ERROR, "ReleaseSession", failure);
        }
    }
}

pub fn load(
    environment: &Environment,
    path: PathBuf,
    options: Option<&SessionOptions>,
) -> Result<Box<Session>> {
    create(environment, options, |config| {
        config.load(&path).map_err(|error| match error.kind() {
            ErrorKind::Io if !path.exists() => Status::new(OrtErrorCode::ORT_NO_SUCHFILE, error),
            _ => unreadable(error),
        })
    })
}

pub fn read(
    environment: &Environment,
    data: Array<*const c_void>,
    length: usize,
    options: Option<&SessionOptions>,
) -> Result<Box<Session>> {
    let file = data.bytes(length)?;
    require!(length > 0, "the model has no bytes");
    create(environment, options, |config| {
        config.read(file.to_vec()).map_err(unreadable)
    })
}

pub fn load_sharing_weights(
    environment: &Environment,
    path: PathBuf,
    options: Option<&SessionOptions>,
    _: Option<&Unused>,
) -> Result<Box<Session>> {
    load(environment, path, options)
}

pub fn read_sharing_weights(
    environment: &Environment,
    data: Array<*const c_void>,
    length: usize,
    options: Option<&SessionOptions>,
    _: Option<&Unused>,
) -> Result<Box<Session>> {
    read(environment, data, length, options)
}

/// The header has one code for a file that is no model, and another for a model that is malformed.
fn unreadable(error: tachylite::Error) -> Status {
    match error.kind() == ErrorKind::InvalidModel && error.to_string().contains("not an ONNX model")
    {
        true => Status::new(OrtErrorCode::ORT_INVALID_PROTOBUF, error),
        false => error.into(),
    }
}

fn create(
    environment: &Environment,
    given: Option<&SessionOptions>,
    read: impl FnOnce(&SessionConfig) -> Result<Model>,
) -> Result<Box<Session>> {
    let defaults = SessionOptions::default();
    let given = given.unwrap_or(&defaults);
    let unless_cancelled = || match given.load_is_cancelled.is_set() {
        true => Err(status!(
            ORT_MODEL_LOAD_CANCELED,
            "loading the model was cancelled"
        )),
        false => Ok(()),
    };
    let (logger, profile) = (
        given.logger()?,
        given.profile_prefix.as_deref().map(Profile::start),
    );
    unless_cancelled()?;
    // As in onnxruntime, the CPU comes last, and is all that a program gets unasked.
    let mut config = given.config.clone();
    config.providers.push(Provider::new(CPU_PROVIDER));
    config.operators = custom::operators(&given.domains);
    let model = read(&config)?;
    unless_cancelled()?;

    if given.shares_threads {
        config.threads = environment.threads()?.into();
    }
    let options = config.options(&model)?;
    let engine = tachylite::Session::new(&model, &options)?;
    if let Some(path) = &given.optimized_model {
        engine.save(path)?;
    }
    for target in engine.targets() {
        let message = format_args!("a session runs on {}: {}", target.name, target.description);
        logger.log(ORT_LOGGING_LEVEL_INFO, "CreateSession", message);
    }
    Ok(Box::new(Session(Arc::new(Loaded {
        engine,
        defaults: model.defaults(),
        options,
        variants: Mutex::default(),
        profile_start: profile
            .as_ref()
            .map_or(0, |profile| profile.start_time.as_nanos() as u64),
        profile: profile.into(),
        logger,
    }))))
}

/// One of a session's three lists of ports.
pub trait Ports {
    fn of(session: &Loaded) -> &[Port];

    /// The same with all that is known of their types, which may take longer.
    fn typed(session: &Loaded) -> &[Port] {
        Self::of(session)
    }
}

pub enum Inputs {}
pub enum Outputs {}
pub enum Defaults {}

impl Ports for Inputs {
    fn of(session: &Loaded) -> &[Port] {
        session.engine.inputs()
    }
}

impl Ports for Outputs {
    fn of(session: &Loaded) -> &[Port] {
        session.engine.model().outputs()
    }

    fn typed(session: &Loaded) -> &[Port] {
        session.engine.inferred_outputs()
    }
}

impl Ports for Defaults {
    fn of(session: &Loaded) -> &[Port] {
        &session.defaults
    }
}

fn port(ports: &[Port], index: usize) -> Result<&Port> {
    (ports.get(index))
        .ok_or_else(|| status!(ORT_FAIL, "the index {index} is not below {}", ports.len()))
}

pub fn count<List: Ports>(session: &Session) -> Result<usize> {
    Ok(List::of(&session.0).len())
}

pub fn name<List: Ports>(
    session: &Session,
    index: usize,
    allocator: Allocator,
) -> Result<*mut c_char> {
    allocator.text(port(List::of(&session.0), index)?.name())
}

pub fn type_info<List: Ports>(session: &Session, index: usize) -> Result<Box<TypeInfo>> {
    Ok(TypeInfo::of_port(port(List::typed(&session.0), index)?).into())
}

/// Unless they are bound elsewhere, values are the host's.
pub fn memory_infos<List: Ports>(
    session: &Session,
    infos: Array<*mut *const OrtMemoryInfo>,
    room: usize,
) -> Result {
    let count = count::<List>(session)?;
    require!(room == count, "the session has {count} of them, not {room}");
    infos.fill(count, std::iter::repeat(&HOST))
}

pub fn metadata(session: &Session) -> Result<Box<Metadata>> {
    Ok(session.0.engine.model().metadata()?.into())
}

pub fn profiling_start(session: &Session) -> Result<u64> {
    Ok(session.0.profile_start)
}

/// The path is empty if the session is not being profiled.
pub fn end_profiling(session: &Session, allocator: Allocator) -> Result<*mut c_char> {
    let profile = session.0.profile.lock().take();
    let path = profile.map(Profile::finish).transpose()?;
    allocator.text(&path.unwrap_or_default().to_string_lossy())
}
