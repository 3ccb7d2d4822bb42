//! Text generation: a language model with its tokenizer, chat template and generation config.
//!
//! ```no_run
//! use tachylite::Options;
//! use tachylite::text::TextModel;
//!
//! let model = TextModel::load("SmolLM2-135M-Instruct", &Options::new())?;
//! let options = model.generation_options().max_new_tokens(100);
//! println!("{}", model.generate("Why is the sky blue?", &options)?.text);
//! # Ok::<(), tachylite::Error>(())
//! ```

mod chat;
mod config;
mod encoder;
pub(crate) mod folder;
mod prompt;
mod reply;
mod template;
mod tojson;
mod tokenizer;
mod whisper;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, thread};

use tachylite_ir::{Result, bail, error};

pub use self::chat::Chat;
use self::config::Config;
use self::encoder::Encoder;
use self::folder::Files;
pub use self::prompt::{Message, Prompt, Speech};
pub use self::reply::Reply;
use self::reply::ReplyWriter;
use self::template::Template;
use self::tokenizer::Tokenizer;
use crate::execute::no_thread;
use crate::{Cancellation, Decoder, GenerationOptions, Model, Options, Session};

/// A language model that takes and gives text. Clones are cheap, and threads may share one.
#[derive(Clone)]
pub struct TextModel {
    session: Session,
    encoder: Option<Encoder>,
    tokenizer: Arc<Tokenizer>,
    template: Option<Template>,
    config: Arc<Config>,
    cancellation: Option<Cancellation>,
}

impl TextModel {
    /// Loads a model from its folder, or from its decoder's ONNX file if the folder has several.
    /// With the feature `hub`, `hf:OWNER/REPO[/PATH]` names either on the Hugging Face Hub.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let files = Files::find(path.as_ref())?;
        let config = Config::read(&files)?;
        let template = Template::new(&config);
        let open = |path: &Path| Session::new(Model::load(path)?, options);
        thread::scope(|scope| {
            // A large vocabulary takes about as long to load as a small model.
            let reader = thread::Builder::new().name("tachylite-tokenizer".to_owned());
            let reader = reader.spawn_scoped(scope, || Tokenizer::read(&files.tokenizer));
            let reader = reader.map_err(no_thread)?;
            let sessions = open(&files.decoder).and_then(|session| {
                let encoder = Encoder::open(&files, &session, open)?;
                Ok((session, encoder))
            });
            // The tokenizers crate panics on some malformed files.
            let malformed = |_| error!(InvalidModel, "{:?} is malformed", files.tokenizer);
            let tokenizer = reader.join().map_err(malformed).flatten()?;
            let (session, encoder) = sessions?;
            Ok(Self {
                config: config.with_tokenizer(&tokenizer).into(),
                template: template.filter(|_| encoder.is_none()),
                tokenizer: tokenizer.into(),
                session,
                encoder,
                cancellation: None,
            })
        })
    }

    /// The model's own settings, from its generation config.
    pub fn generation_options(&self) -> GenerationOptions {
        self.config.options.clone()
    }

    /// The most tokens that a prompt and its reply may have together, if the model says.
    pub fn context_length(&self) -> Option<usize> {
        self.config.context_length
    }

    /// The sessions that run it: the decoder's, and then those of an encoder-decoder's other files.
    pub fn sessions(&self) -> Vec<&Session> {
        let others = self.encoder.iter().flat_map(Encoder::sessions);
        [&self.session].into_iter().chain(others).collect()
    }

    /// Whether it can [chat](Self::chat). Without a template it continues text.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Gives the chat template more variables, as a JSON object: `{"enable_thinking": false}`.
    pub fn set_template_variables(&mut self, json: &str) -> Result<()> {
        let template = self.template.as_mut().ok_or_else(no_template)?;
        template.set_variables(json)
    }

    /// Makes this clone's generation fail with [`ErrorKind::Cancelled`](crate::ErrorKind) soon after
    /// the token is cancelled.
    pub fn set_cancellation(&mut self, cancellation: Option<Cancellation>) {
        self.cancellation = cancellation;
    }

    /// The tokens of a text, with any that the tokenizer puts around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(text, true)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens)
    }

    /// The prompt that the chat template makes of a conversation, up to where the model replies.
    pub fn apply_chat_template(&self, messages: &[Message]) -> Result<String> {
        self.template()?.render(messages, true)
    }

    /// Starts a conversation. Fails if the model has no chat template.
    pub fn chat(&self) -> Result<Chat> {
        Chat::new(self.clone())
    }

    /// The reply to a prompt.
    pub fn generate(
        &self,
        prompt: impl Into<Prompt>,
        options: &GenerationOptions,
    ) -> Result<Reply> {
        self.stream(prompt, options, |_| ControlFlow::Continue(()))
    }

    /// As [`generate`](Self::generate), and calls `on_text` with each new piece of the text, which
    /// is whole characters. The call may end the reply.
    pub fn stream(
        &self,
        prompt: impl Into<Prompt>,
        options: &GenerationOptions,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        Ok((self.generate_batch([prompt], options, |_, text| on_text(text))?).remove(0))
    }

    /// As [`stream`](Self::stream) for several prompts, which share each step and leave the batch
    /// as they end. `on_text` also gets the number of the prompt.
    pub fn generate_batch(
        &self,
        prompts: impl IntoIterator<Item = impl Into<Prompt>>,
        options: &GenerationOptions,
        mut on_text: impl FnMut(usize, &str) -> ControlFlow<()>,
    ) -> Result<Vec<Reply>> {
        options.check()?;
        let (mut starts, mut writers) = (Vec::new(), Vec::new());
        for prompt in prompts {
            let prompt = prompt.into();
            let (decoder, tokens) = self.start(&prompt)?;
            let is_continued = self.encoder.is_none() && self.conversation(&prompt).is_none();
            let before = if is_continued { &tokens[..] } else { &[] };
            writers.push(ReplyWriter::new(&self.tokenizer, before, options)?);
            starts.push((decoder, tokens));
        }
        let starts = (starts.iter_mut()).map(|(decoder, tokens)| (decoder, &tokens[..]));
        let completions = Decoder::generate_batch(starts, options, |number, token| {
            writers[number].push(token, |text| on_text(number, text))
        })?;
        let finish = |(number, (writer, completion)): (usize, (ReplyWriter<'_>, _))| {
            writer.finish(completion, |text| on_text(number, text))
        };
        (writers.into_iter().zip(completions).enumerate().map(finish)).collect()
    }

    /// A decoder for a prompt, and the tokens that it is to continue.
    fn start(&self, prompt: &Prompt) -> Result<(Decoder, Vec<u32>)> {
        let Some(encoder) = &self.encoder else {
            let decoder = self.configured(Decoder::new(&self.session)?);
            return Ok((decoder, self.tokens_of(prompt)?));
        };
        let source = match prompt {
            Prompt::Speech(speech) => encoder.speech_inputs(&speech.features)?,
            _ => encoder.text_inputs(&self.tokens_of(prompt)?)?,
        };
        let first = self.config.decoder_start_token()?;
        let cancellation = self.cancellation.clone().unwrap_or_default();
        let mut decoder =
            self.configured(encoder.run(source, first, &self.session, &cancellation)?);
        let tokens = match prompt {
            Prompt::Speech(speech) => {
                whisper::prompt(speech, &self.config, &self.tokenizer, &mut decoder)?
            }
            _ => self.config.decoder_prompt()?,
        };
        // A decoder that was traced with a cache and one new token has no causal mask.
        while decoder.position() + 1 < tokens.len() {
            decoder.feed_greedy(&[tokens[decoder.position()]])?;
        }
        Ok((decoder, tokens))
    }

    fn configured(&self, mut decoder: Decoder) -> Decoder {
        if let Some(length) = self.config.context_length {
            decoder.set_context_length(length);
        }
        decoder.set_cancellation(self.cancellation.clone());
        decoder
    }

    /// The prompt's messages, if it goes through the chat template.
    fn conversation(&self, prompt: &Prompt) -> Option<Vec<Message>> {
        match prompt {
            Prompt::Text(text) if self.has_chat_template() => Some(vec![Message::user(text)]),
            Prompt::Messages(messages) => Some(messages.clone()),
            _ => None,
        }
    }

    fn tokens_of(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match (self.conversation(prompt), prompt) {
            (Some(messages), _) => self.tokens_of_chat(&messages, true),
            (_, Prompt::Text(text) | Prompt::Raw(text)) => self.encode(text),
            (_, Prompt::Tokens(tokens)) => Ok(tokens.clone()),
            _ => bail!(InvalidInput, "the model takes text, not speech"),
        }
    }

    fn tokens_of_chat(&self, messages: &[Message], starts_reply: bool) -> Result<Vec<u32>> {
        // A template writes its own special tokens.
        (self.tokenizer).encode(&self.template()?.render(messages, starts_reply)?, false)
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().ok_or_else(no_template)
    }
}

fn no_template() -> crate::Error {
    error!(
        InvalidInput,
        "the model has no chat template, so it takes a prompt and not a conversation"
    )
}

impl fmt::Debug for TextModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("TextModel"))
            .field("session", &self.session)
            .finish_non_exhaustive()
    }
}
