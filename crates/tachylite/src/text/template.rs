//! Chat templates: Jinja, in the environment that transformers gives them.
//!
//! A template comes with a model and is not trusted. It can reach no file, and fuel bounds its time
//! and its memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::merge_maps;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use regex_lite::Regex;
use tachylite_ir::{Result, error};

use super::Message;
use super::config::Config;
use super::tojson::tojson;

/// A unit of fuel pays for an instruction, or for 64 bytes. A template gets a fixed amount, and more
/// for each message and for each byte of them.
const FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
const FUEL_PER_BYTE: u64 = 4;

/// Low enough for the stack of any thread.
const MOST_NESTED_CALLS: usize = 100;

#[derive(Clone)]
pub(super) struct Template {
    source: Arc<str>,
    special_tokens: Value,
    variables: Value,
}

impl Template {
    /// A fault in the template shows when it is rendered, so the model can still continue raw text.
    pub fn new(config: &Config) -> Option<Self> {
        // transformers' `generation` block only marks the assistant's words for training.
        let marker = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").ok()?;
        let source = config.template.as_ref()?.replace("\r\n", "\n");
        Some(Self {
            source: marker.replace_all(&source, "${1}with$2").into(),
            special_tokens: Value::from_pairs(config.special_tokens.clone()),
            variables: context!(),
        })
    }

    pub fn set_variables(&mut self, json: &str) -> Result<()> {
        let variables: BTreeMap<String, Value> = serde_json::from_str(json).map_err(|cause| {
            error!(
                InvalidInput,
                "template variables are a JSON object: {cause}"
            )
        })?;
        self.variables = Value::from_pairs(variables);
        Ok(())
    }

    /// The conversation as text, and then, if it `starts_reply`, the start of the assistant's turn.
    pub fn render(&self, messages: &[Message], starts_reply: bool) -> Result<String> {
        let fuel =
            |message: &Message| FUEL_PER_MESSAGE + FUEL_PER_BYTE * message.content.len() as u64;
        let fuel = FUEL + messages.iter().map(fuel).sum::<u64>();
        let messages = messages.iter().map(|Message { role, content }| {
            Value::from_pairs([("role", role.as_str()), ("content", content)])
        });
        let conversation = context! {
            messages => Value::from_iter(messages),
            add_generation_prompt => starts_reply,
        };
        let variables = merge_maps([
            context!(tools => (), documents => ()),
            self.special_tokens.clone(),
            self.variables.clone(),
            conversation,
        ]);
        let text = environment(fuel).and_then(|jinja| jinja.render_str(&self.source, variables));
        text.map_err(|cause| match (cause.kind(), cause.detail()) {
            (REFUSAL, Some(reason)) => {
                error!(
                    InvalidInput,
                    "the chat template refuses the messages: {reason}"
                )
            }
            (ErrorKind::OutOfFuel, _) => {
                error!(
                    InvalidModel,
                    "the chat template takes too much time or memory"
                )
            }
            _ => error!(InvalidModel, "the chat template fails: {cause}"),
        })
    }
}

/// The kind of error that `raise_exception` gives, which nothing else in this environment does.
const REFUSAL: ErrorKind = ErrorKind::WriteFailure;

fn environment(fuel: u64) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    jinja.set_fuel(Some(fuel));
    jinja.set_recursion_limit(MOST_NESTED_CALLS);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // minijinja iterates over `none`, and templates ask this before they count their `tools`.
    jinja.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    jinja.add_filter("tojson", tojson);
    jinja.add_function("raise_exception", |reason: String| {
        Err::<Value, _>(Error::new(REFUSAL, reason))
    });
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
            .map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))
    });
    Ok(jinja)
}
