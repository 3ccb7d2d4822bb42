//! Text generation, and the settings and callbacks that it shares with generation on token ids.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyBool;
use tachylite::GenerationOptions;
use tachylite::text::{self, Message, Speech};

use crate::session::Cancellation;
use crate::settings::TextSettings;
use crate::value::Tensor;
use crate::{raise, signals};

/// Read from a dictionary that has all the package's `GenerationOptions`. What is `None` stays as it is.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    max_new_tokens: Option<usize>,
    end_tokens: Option<Vec<u32>>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<u64>,
    beams: Option<usize>,
    length_penalty: Option<f32>,
    early_stopping: Option<bool>,
}

impl Settings {
    pub fn amend(self, mut options: GenerationOptions) -> GenerationOptions {
        macro_rules! amend {
            ($($name:ident),*) => {
                $(if let Some(value) = self.$name {
                    options = options.$name(value);
                })*
            };
        }
        // Beams come first, so that asking for sampling as well is refused and not overridden.
        amend!(beams, length_penalty, early_stopping);
        amend!(max_new_tokens, end_tokens, repetition_penalty);
        amend!(temperature, top_k, top_p, min_p, seed);
        options
    }
}

/// A Python function that generation calls without holding the GIL. Returning `False` ends one
/// sequence, and raising ends them all.
pub struct Callback {
    function: Option<Py<PyAny>>,
    raised: OnceLock<PyErr>,
}

impl Callback {
    pub fn new(function: Option<Py<PyAny>>) -> Self {
        let raised = OnceLock::new();
        Self { function, raised }
    }

    pub fn call(&self, number: usize, item: impl for<'py> IntoPyObject<'py>) -> ControlFlow<()> {
        let Some(function) = &self.function else {
            return ControlFlow::Continue(());
        };
        let call = |py: Python<'_>| match function.call1(py, (number, item)) {
            Ok(answer) => !answer.is(PyBool::new(py, false)),
            Err(error) => self.raised.set(error).is_err(),
        };
        match self.raised.get().is_none() && Python::attach(call) {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    }

    pub fn finish<Output>(self, outcome: PyResult<Output>) -> PyResult<Output> {
        self.raised.into_inner().map_or(outcome, Err)
    }
}

/// The role and the content of each message.
type Messages = Vec<(String, String)>;

fn messages(pairs: Messages) -> Vec<Message> {
    let message = |(role, content)| Message::new(role, content);
    pairs.into_iter().map(message).collect()
}

#[derive(FromPyObject)]
enum Prompt<'py> {
    /// With whether it is raw.
    Text(String, bool),
    /// Features, their language, and whether to translate.
    Speech(PyRef<'py, Tensor>, Option<String>, bool),
    Tokens(Vec<u32>),
    Messages(Messages),
}

impl Prompt<'_> {
    fn convert(self) -> tachylite::Result<text::Prompt> {
        Ok(match self {
            Self::Text(text, false) => text::Prompt::Text(text),
            Self::Text(text, true) => text::Prompt::Raw(text),
            Self::Speech(features, language, translate) => {
                let speech = Speech::new(features.value.to_tensor()?).translate(translate);
                language.into_iter().fold(speech, Speech::language).into()
            }
            Self::Tokens(tokens) => text::Prompt::Tokens(tokens),
            Self::Messages(pairs) => messages(pairs).into(),
        })
    }
}

/// The text, the tokens, and why they end.
type Reply = (String, Vec<u32>, &'static str);

fn fields(reply: text::Reply) -> Reply {
    (reply.text, reply.tokens, reply.finish_reason.name())
}

#[pyclass(frozen, module = "tachylite._native")]
pub struct TextModel(text::TextModel);

#[pymethods]
impl TextModel {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        settings: TextSettings,
        template_variables: Option<String>,
    ) -> PyResult<Self> {
        signals::run_in_background(py, move || {
            let mut model = text::TextModel::load(path, &settings.options()?)?;
            if let Some(json) = template_variables {
                model.set_template_variables(&json)?;
            }
            Ok(Self(model))
        })
    }

    fn context_length(&self) -> Option<usize> {
        self.0.context_length()
    }

    fn has_chat_template(&self) -> bool {
        self.0.has_chat_template()
    }

    fn targets(&self) -> Vec<String> {
        let targets = self.0.sessions()[0].targets();
        targets.into_iter().map(|target| target.name).collect()
    }

    fn encode(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        py.detach(|| self.0.encode(text)).map_err(raise)
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        py.detach(|| self.0.decode(&tokens)).map_err(raise)
    }

    fn apply_chat_template(&self, py: Python<'_>, pairs: Messages) -> PyResult<String> {
        (py.detach(|| self.0.apply_chat_template(&messages(pairs)))).map_err(raise)
    }

    fn chat(&self, py: Python<'_>) -> PyResult<Chat> {
        let (chat, defaults) = (py.detach(|| self.0.chat()), self.0.generation_options());
        chat.map(|chat| Chat { chat, defaults }).map_err(raise)
    }

    fn generate_batch(
        &self,
        py: Python<'_>,
        prompts: Vec<Prompt<'_>>,
        settings: Settings,
        on_text: Option<Py<PyAny>>,
        cancellation: Option<&Cancellation>,
    ) -> PyResult<Vec<Reply>> {
        let prompts = prompts.into_iter().map(Prompt::convert);
        let prompts = (prompts.collect::<tachylite::Result<Vec<_>>>()).map_err(raise)?;
        let (options, callback) = (
            settings.amend(self.0.generation_options()),
            Callback::new(on_text),
        );
        let replies =
            signals::run_cancellable(py, &Cancellation::or_new(cancellation), |cancellation| {
                let mut model = self.0.clone();
                model.set_cancellation(Some(cancellation.clone()));
                model.generate_batch(prompts, &options, |number, text| {
                    callback.call(number, text)
                })
            });
        Ok(callback.finish(replies)?.into_iter().map(fields).collect())
    }
}

/// The package keeps the messages, as a list that its users may change.
#[pyclass(module = "tachylite._native")]
pub struct Chat {
    chat: text::Chat,
    defaults: GenerationOptions,
}

#[pymethods]
impl Chat {
    fn reused_tokens(&self) -> usize {
        self.chat.reused_tokens()
    }

    fn send(
        &mut self,
        py: Python<'_>,
        earlier: Messages,
        text: String,
        settings: Settings,
        on_text: Option<Py<PyAny>>,
        cancellation: Option<&Cancellation>,
    ) -> PyResult<Reply> {
        let (options, callback) = (
            settings.amend(self.defaults.clone()),
            Callback::new(on_text),
        );
        *self.chat.messages_mut() = messages(earlier);
        let reply =
            signals::run_cancellable(py, &Cancellation::or_new(cancellation), |cancellation| {
                self.chat.set_cancellation(Some(cancellation.clone()));
                self.chat
                    .send(text, &options, |text| callback.call(0, text))
            });
        callback.finish(reply).map(fields)
    }
}
