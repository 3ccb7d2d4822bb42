//! What a model is asked.

use crate::Tensor;

/// What a model replies to. A string converts to [`Prompt::Text`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A user's message if the model has a chat template, and otherwise the same as [`Prompt::Raw`].
    Text(String),
    /// Text to continue as it is, or the input of an encoder such as T5's.
    Raw(String),
    /// As [`Prompt::Raw`], already tokenised.
    Tokens(Vec<u32>),
    /// A conversation, for the chat template.
    Messages(Vec<Message>),
    /// A recording, for Whisper.
    Speech(Speech),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<Message>> for Prompt {
    fn from(messages: Vec<Message>) -> Self {
        Self::Messages(messages)
    }
}

impl From<Speech> for Prompt {
    fn from(speech: Speech) -> Self {
        Self::Speech(speech)
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or any other role that the template knows.
    pub role: String,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A message of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let (role, content) = (role.into(), content.into());
        Self { role, content }
    }

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// Up to 30 seconds of speech, to be written down.
#[derive(Clone, Debug)]
pub struct Speech {
    pub(super) features: Tensor,
    pub(super) language: Option<String>,
    pub(super) translates: bool,
}

impl Speech {
    /// From Whisper's `input_features`: a log-mel spectrogram `[bins, 3000]` or `[1, bins, 3000]`.
    pub fn new(features: Tensor) -> Self {
        Self {
            features,
            language: None,
            translates: false,
        }
    }

    /// The code of the language that is spoken, such as `de`. By default the model detects it.
    #[must_use]
    pub fn language(mut self, code: impl Into<String>) -> Self {
        self.language = Some(code.into());
        self
    }

    /// Whether to write it in English, whatever is spoken.
    #[must_use]
    pub fn translate(mut self, enabled: bool) -> Self {
        self.translates = enabled;
        self
    }
}
