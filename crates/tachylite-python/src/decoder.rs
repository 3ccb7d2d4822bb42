//! Decoders and states. What they keep of an input is copied, since its array may be written later.

use std::collections::BTreeMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tachylite::{Completion, GenerationOptions, Value};

use crate::generation::{Callback, Settings};
use crate::session::{Cancellation, Session};
use crate::value::{self, Tensor};
use crate::{raise, signals};

type Named<'py> = BTreeMap<String, PyRef<'py, Tensor>>;

fn copies(inputs: Named<'_>) -> PyResult<Vec<(String, Value)>> {
    let copy =
        |(name, tensor): (_, PyRef<'_, Tensor>)| Ok((name, value::copied(tensor.value.clone())?));
    let copies = inputs.into_iter().map(copy);
    copies.collect::<tachylite::Result<_>>().map_err(raise)
}

#[pyclass(module = "tachylite._native")]
pub struct Decoder(tachylite::Decoder);

/// A decoder, and the tokens for it.
type Step<'py> = (PyRefMut<'py, Decoder>, Vec<u32>);
type Batch<'a> = Vec<(&'a mut tachylite::Decoder, &'a [u32])>;

/// Does a job on some decoders, which Ctrl-C or `cancellation` stops.
fn run<Output: Send>(
    py: Python<'_>,
    mut steps: Vec<Step<'_>>,
    cancellation: Option<&Cancellation>,
    job: impl FnOnce(Batch<'_>) -> tachylite::Result<Output> + Send,
) -> PyResult<Output> {
    let batch = steps
        .iter_mut()
        .map(|(decoder, tokens)| (&mut decoder.0, &tokens[..]));
    let mut batch: Batch<'_> = batch.collect();
    let given = Cancellation::or_new(cancellation);
    let outcome = signals::run_cancellable(py, &given, |cancellation| {
        for (decoder, _) in &mut batch {
            decoder.set_cancellation(Some(cancellation.clone()));
        }
        job(batch)
    });
    for (decoder, _) in &mut steps {
        decoder.0.set_cancellation(None);
    }
    outcome
}

#[pymethods]
impl Decoder {
    #[new]
    fn new(py: Python<'_>, session: &Session, inputs: Named<'_>) -> PyResult<Self> {
        let inputs = copies(inputs)?;
        let decoder = py.detach(|| tachylite::Decoder::with_inputs(&session.session, inputs));
        decoder.map(Self).map_err(raise)
    }

    fn position(&self) -> usize {
        self.0.position()
    }

    fn context_length(&self) -> Option<usize> {
        self.0.context_length()
    }

    fn set_context_length(&mut self, length: usize) {
        self.0.set_context_length(length);
    }

    fn is_recurrent(&self) -> bool {
        self.0.is_recurrent()
    }

    fn slow_path(&self) -> Option<String> {
        self.0.slow_path()
    }

    fn truncate(&mut self, py: Python<'_>, length: usize) -> PyResult<()> {
        py.detach(|| self.0.truncate(length)).map_err(raise)
    }

    fn fork(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| self.0.fork()).map(Self).map_err(raise)
    }

    /// Each kernel's name, node, target, seconds, operations and bytes.
    #[staticmethod]
    fn profile_batch(py: Python<'_>, steps: Vec<Step<'_>>) -> PyResult<Vec<Py<PyAny>>> {
        let kernels = run(py, steps, None, |batch| {
            tachylite::Decoder::profile_batch(batch)
        })?;
        let fields = |kernel: tachylite::KernelProfile| {
            let seconds = kernel.duration.as_secs_f64();
            (
                kernel.name,
                kernel.node,
                kernel.target,
                seconds,
                kernel.flops,
                kernel.bytes,
            )
                .into_py_any(py)
        };
        kernels.into_iter().map(fields).collect()
    }

    #[staticmethod]
    fn feed_batch(
        py: Python<'_>,
        steps: Vec<Step<'_>>,
        cancellation: Option<&Cancellation>,
    ) -> PyResult<Vec<Tensor>> {
        run(py, steps, cancellation, |batch| {
            let rows = tachylite::Decoder::feed_batch(batch)?.into_iter();
            (rows.map(|row| Tensor::result(tachylite::Tensor::vector(row).into()))).collect()
        })
    }

    #[staticmethod]
    fn feed_batch_greedy(
        py: Python<'_>,
        steps: Vec<Step<'_>>,
        cancellation: Option<&Cancellation>,
    ) -> PyResult<Vec<u32>> {
        run(py, steps, cancellation, |batch| {
            tachylite::Decoder::feed_batch_greedy(batch)
        })
    }

    #[staticmethod]
    fn generate_batch(
        py: Python<'_>,
        prompts: Vec<Step<'_>>,
        settings: Settings,
        on_token: Option<Py<PyAny>>,
        cancellation: Option<&Cancellation>,
    ) -> PyResult<Vec<(Vec<u32>, &'static str)>> {
        let (options, callback) = (
            settings.amend(GenerationOptions::new()),
            Callback::new(on_token),
        );
        let completions = run(py, prompts, cancellation, |batch| {
            tachylite::Decoder::generate_batch(batch, &options, |number, token| {
                callback.call(number, token)
            })
        });
        let fields = |completion: Completion| (completion.tokens, completion.finish_reason.name());
        Ok(callback
            .finish(completions)?
            .into_iter()
            .map(fields)
            .collect())
    }
}

#[pyclass(module = "tachylite._native")]
pub struct State(tachylite::State);

#[pymethods]
impl State {
    #[new]
    fn new(session: &Session, pairs: Vec<(String, String)>) -> PyResult<Self> {
        session.session.new_state(pairs).map(Self).map_err(raise)
    }

    fn run(
        &mut self,
        py: Python<'_>,
        session: &Session,
        inputs: Named<'_>,
    ) -> PyResult<Vec<(String, Py<PyAny>)>> {
        let inputs = copies(inputs)?;
        let outputs = py.detach(|| session.session.run_with_state(&mut self.0, inputs));
        let outputs = outputs.map_err(raise)?;
        let names = Vec::from_iter(outputs.names().map(str::to_owned));
        let named = |(name, output)| Ok((name, value::to_python(py, output)?));
        names.into_iter().zip(outputs).map(named).collect()
    }

    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn truncate(&mut self, length: usize) -> PyResult<()> {
        self.0.truncate(length).map_err(raise)
    }

    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Option<Tensor>> {
        let result = |tensor: tachylite::Tensor| Tensor::result(tensor.into());
        (py.detach(|| self.0.get(name)?.map(result).transpose())).map_err(raise)
    }

    fn set(&mut self, py: Python<'_>, name: &str, tensor: &Tensor) -> PyResult<()> {
        (py.detach(|| {
            self.0
                .set(name, &tensor.value.to_tensor()?.into_exclusive()?)
        }))
        .map_err(raise)
    }
}
