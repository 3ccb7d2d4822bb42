//! `Run` and `RunAsync`: from named values, through the facade, into new or preallocated outputs.

use std::borrow::Cow;
use std::ffi::c_void;
use std::thread;
use std::time::Instant;

use ort_sys::{OrtStatusPtr, OrtValue, RunAsyncCallbackFn};
use tachylite::compat::{self, Location, RunControl};
use tachylite::{Cancellation, Extent, Port};

use crate::Few;
use crate::abi::{Array, Returned, catching};
use crate::adapter::Adapter;
use crate::memory_info::{HOST, MemoryInfo};
use crate::pairs::Texts;
use crate::run_options::RunOptions;
use crate::session::{Loaded, Session};
use crate::status::{Result, Status, require, status};
use crate::tensor::Tensor;
use crate::value::{Value, detached};

type Inputs<'call> = Array<'call, *const *const OrtValue>;
type Slots<'call> = Array<'call, *mut *mut OrtValue>;

/// What a run takes from its options.
#[derive(Default)]
pub struct Control {
    termination: Option<Cancellation>,
    adapters: Vec<Adapter>,
}

impl Control {
    pub fn of(options: Option<&RunOptions>) -> Self {
        options.map_or_else(Self::default, |options| Self {
            termination: Some(options.termination.lock().clone()),
            adapters: options.adapters.clone(),
        })
    }
}

/// An output that a run is asked for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub name: &'a str,
    /// A tensor to fill.
    pub into: Option<&'a Value>,
    /// Where to make one otherwise.
    pub memory: &'a MemoryInfo,
}

impl Wanted<'_> {
    fn tensor(&self) -> Option<&Tensor> {
        match self.into {
            Some(Value::Tensor(tensor)) => Some(tensor),
            _ => None,
        }
    }
}

/// Runs a session. An output that was filled in place has no new value.
pub fn execute<'a>(
    session: &Loaded,
    control: &'a Control,
    inputs: impl Iterator<Item = (&'a str, &'a Value)> + Clone,
    outputs: &[Wanted],
) -> Result<Few<Option<Value>>> {
    require!(
        !outputs.is_empty(),
        "At least one output should be requested."
    );
    let parameters = control.adapters.iter().flat_map(|adapter| adapter.0.iter());
    let inputs = inputs.chain(parameters.map(|(name, value)| (name.as_str(), value)));
    let engine = engine_for(session, inputs.clone().map(|(name, _)| name))?;
    let inputs = in_order(&engine, inputs)?;
    let select = |output: &Wanted| {
        let position = compat::output_position(&engine, output.name)?;
        let location = match output.tensor() {
            Some(tensor) => match compat::past_of(&engine, position) {
                Some(past) if tensor.is_lent_as(&inputs[past]) => Location::InPlace,
                _ => Location::Host,
            },
            None if output.memory.is_host_accessible() => Location::Host,
            None => Location::Device,
        };
        Ok((position, location))
    };
    let selected: Few<_> = outputs.iter().map(select).collect::<Result<_>>()?;

    let cancellation = control.termination.as_ref();
    cancellation.map_or(Ok(()), Cancellation::check)?;
    let mut profile = session
        .profile
        .lock()
        .is_some()
        .then(|| (Instant::now(), Vec::new()));
    let control = RunControl {
        cancellation,
        interruptible: false,
        profile: profile.as_mut().map(|(_, kernels)| kernels),
    };
    let results = compat::run(&engine, &inputs, &selected, control);
    let results = results.map_err(|error| explained(error, engine.inputs(), &inputs))?;
    if let Some((start, kernels)) = profile
        && let Some(profile) = &mut *session.profile.lock()
    {
        profile.add_run(start, &kernels);
    }
    cancellation.map_or(Ok(()), Cancellation::check)?;
    drop(inputs);
    deliver(results, outputs, &selected)
}

/// Puts onnxruntime's words in front of an input that does not fit, since programs look for them.
fn explained(error: tachylite::Error, ports: &[Port], inputs: &[tachylite::Value]) -> Status {
    let misfit = |(port, input): (&Port, &tachylite::Value)| {
        let tensor = input.as_tensor().ok()?;
        let differs = |(extent, &size): (&Extent, _)| matches!(*extent, Extent::Fixed(fixed) if fixed != size);
        match port.shape() {
            _ if port.dtype()? != tensor.dtype() => Some("Unexpected input data type"),
            Some([_, ..]) if port.shape()?.len() != tensor.shape().len() => {
                Some("Invalid rank for input")
            }
            shape => (shape?.iter().zip(tensor.shape()).any(differs))
                .then_some("Got invalid dimensions for input"),
        }
    };
    let words = ports.iter().zip(inputs).find_map(misfit);
    error.at(words).into()
}

/// The session that takes whichever of the model's defaults are among the inputs.
fn engine_for<'a, 'b>(
    session: &'a Loaded,
    names: impl Iterator<Item = &'b str>,
) -> Result<Cow<'a, tachylite::Session>> {
    let position = |name| (session.defaults.iter()).position(|port| port.name() == name);
    let mut overridden: Vec<_> = names.filter_map(position).collect();
    if overridden.is_empty() {
        return Ok(Cow::Borrowed(&session.engine));
    }
    overridden.sort_unstable();
    overridden.dedup();
    session.overriding(overridden).map(Cow::Owned)
}

/// The facade's view of each input. One that is optional, or that nothing reads, may be left out.
fn in_order<'a>(
    engine: &tachylite::Session,
    named: impl Iterator<Item = (&'a str, &'a Value)>,
) -> Result<Few<tachylite::Value>> {
    let ports = engine.inputs();
    let mut given = Few::from_elem(None, ports.len());
    for (index, (name, value)) in named.enumerate() {
        // Most callers keep the model's order, and a language model has many inputs.
        let mut candidates = (index..ports.len()).chain(0..index.min(ports.len()));
        let Some(position) = candidates.find(|&at| ports[at].name() == name) else {
            let known = Vec::from_iter(ports.iter().map(Port::name));
            return Err(status!(
                ORT_INVALID_ARGUMENT,
                "there is no input {name:?}; the inputs are {known:?}"
            ));
        };
        given[position] = Some(value);
    }
    let lend = |(position, (port, value)): (_, (&Port, Option<&Value>))| match value {
        Some(value) => value.lend(port),
        None if port.is_optional() => Value::Nothing.lend(port),
        None => (compat::filler(engine, position))
            .ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "Missing Input: {port}")),
    };
    ports.iter().zip(given).enumerate().map(lend).collect()
}

/// No output is written until all are known to fit, and until no result lies in the caller's memory,
/// since an output may share that with an input.
fn deliver(
    results: Vec<tachylite::Value>,
    outputs: &[Wanted],
    selected: &[(usize, Location)],
) -> Result<Few<Option<Value>>> {
    let (mut stores, mut values) = (Few::new(), Few::new());
    for ((result, output), &(_, location)) in results.into_iter().zip(outputs).zip(selected) {
        values.push(match output.tensor() {
            None => Some(Value::from_result(result, output.memory)?),
            Some(destination) => {
                let in_output = |status| {
                    status!(
                        ORT_INVALID_ARGUMENT,
                        "the output {:?}: {status}",
                        output.name
                    )
                };
                let tachylite::Value::Tensor(result) = detached(result)? else {
                    return Err(in_output(status!(ORT_FAIL, "it is not a tensor")));
                };
                let is_part = location == Location::InPlace && destination.has_room_for(&result);
                if !is_part {
                    destination.check_fits(&result).map_err(in_output)?;
                }
                stores.push((destination, result, is_part));
                None
            }
        });
    }
    for (destination, result, is_part) in stores {
        match is_part {
            true => destination.store_part(&result)?,
            false => destination.store(&result)?,
        }
    }
    Ok(values)
}

fn named<'a>(
    names: &Texts<'a>,
    inputs: &Inputs<'a>,
    count: usize,
) -> Result<Few<(&'a str, &'a Value)>> {
    (0..count)
        .map(|at| Ok((names.get(at)?, inputs.get(at)?)))
        .collect()
}

/// The outputs that `Run` is asked for: a null slot gets a new value.
fn wanted<'a>(
    names: impl Iterator<Item = Result<&'a str>>,
    slots: &Slots<'a>,
) -> Result<Few<Wanted<'a>>> {
    let wanted = |(position, name): (usize, Result<_>)| {
        let (name, into, memory) = (name?, slots.get(position)?, &HOST);
        Ok(Wanted { name, into, memory })
    };
    names.enumerate().map(wanted).collect()
}

fn hand_over(values: Few<Option<Value>>, slots: &Slots) -> Result {
    for (position, value) in values.into_iter().enumerate() {
        let Some(value) = value else { continue };
        match slots.get::<Option<&mut Value>>(position)? {
            Some(earlier) => *earlier = value,
            None => slots.set(position, Box::new(value))?,
        }
    }
    Ok(())
}

#[expect(clippy::too_many_arguments)]
pub fn run(
    session: &Session,
    options: Option<&RunOptions>,
    input_names: Texts,
    inputs: Inputs,
    input_count: usize,
    output_names: Texts,
    output_count: usize,
    slots: Slots,
) -> Result {
    let inputs = named(&input_names, &inputs, input_count)?;
    let outputs = wanted((0..output_count).map(|at| output_names.get(at)), &slots)?;
    let values = execute(
        &session.0,
        &Control::of(options),
        inputs.iter().copied(),
        &outputs,
    )?;
    hand_over(values, &slots)
}

/// What `RunAsync` was given, for the thread that runs it.
struct Job {
    session: Session,
    control: Control,
    inputs: Vec<(String, Value)>,
    output_names: Vec<String>,
    slots: Slots<'static>,
    callback: unsafe extern "C" fn(*mut c_void, *mut *mut OrtValue, usize, OrtStatusPtr),
    user_data: *mut c_void,
}

// SAFETY: the header has the caller keep the slots for the run's own thread, until the callback.
unsafe impl Send for Job {}

impl Job {
    fn run(self) {
        let count = self.output_names.len();
        let outcome = catching(|| {
            let inputs = (self.inputs.iter()).map(|(name, value)| (name.as_str(), value));
            let outputs = wanted(
                self.output_names.iter().map(|name| Ok(name.as_str())),
                &self.slots,
            )?;
            hand_over(
                execute(&self.session.0, &self.control, inputs, &outputs)?,
                &self.slots,
            )
        });
        // After the callback, the caller may free the inputs' allocators, or end the process.
        drop((self.session, self.control, self.inputs));
        let (count, status) = match outcome {
            Ok(()) => (count, OrtStatusPtr::default()),
            Err(status) => (0, OrtStatusPtr::failure(status)),
        };
        // SAFETY: the caller gave the function, and it takes over the status.
        unsafe { (self.callback)(self.user_data, self.slots.address(), count, status) }
    }
}

#[expect(clippy::too_many_arguments)]
pub fn run_async(
    session: &Session,
    options: Option<&RunOptions>,
    input_names: Texts,
    inputs: Inputs,
    input_count: usize,
    output_names: Texts,
    output_count: usize,
    slots: Slots<'static>,
    callback: RunAsyncCallbackFn,
    user_data: *mut c_void,
) -> Result {
    let inputs = named(&input_names, &inputs, input_count)?.into_iter();
    let job = Job {
        session: session.clone(),
        control: Control::of(options),
        inputs: inputs
            .map(|(name, value)| (name.into(), value.clone()))
            .collect(),
        output_names: (output_names
            .read::<&str>(output_count)?
            .into_iter()
            .map(String::from))
        .collect(),
        slots,
        callback: callback.ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "the callback is null"))?,
        user_data,
    };
    let spawned = thread::Builder::new().spawn(|| job.run());
    spawned
        .map(drop)
        .map_err(|cause| status!(ORT_FAIL, "starting a thread: {cause}"))
}
