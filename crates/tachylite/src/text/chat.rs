//! A conversation, with prefix caching: a turn feeds only the tokens that the KV cache lacks.
//!
//! A template may rewrite earlier turns, as those that drop a model's reasoning do, and a reply's text
//! may tokenise differently than it was generated. So each turn renders the whole conversation, and
//! keeps the cache up to the first token that differs.

use std::ops::ControlFlow;

use tachylite_ir::Result;

use super::reply::ReplyWriter;
use super::{Message, Reply, TextModel};
use crate::generation::check_prompt_length;
use crate::{Cancellation, Decoder, GenerationOptions};

/// A conversation with a [`TextModel`], which keeps its KV cache between turns.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use tachylite::text::{Message, TextModel};
///
/// let model = TextModel::load("SmolLM2-135M-Instruct", &tachylite::Options::new())?;
/// let mut chat = model.chat()?;
/// chat.messages_mut().push(Message::system("Answer briefly."));
/// for question in ["What is the capital of France?", "And of Spain?"] {
///     let reply = chat.send(question, &model.generation_options(), |_| ControlFlow::Continue(()))?;
///     println!("{}", reply.text);
/// }
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Debug)]
pub struct Chat {
    model: TextModel,
    messages: Vec<Message>,
    decoder: Decoder,
    /// The last prompt and its reply. The decoder and the checkpoint have the start of these.
    tokens: Vec<u32>,
    /// For a decoder that cannot be truncated, a fork from before the last reply.
    checkpoint: Option<Decoder>,
    reused_tokens: usize,
}

impl Chat {
    pub(super) fn new(model: TextModel) -> Result<Self> {
        model.template()?;
        Ok(Self {
            decoder: model.configured(Decoder::new(&model.session)?),
            model,
            messages: Vec::new(),
            tokens: Vec::new(),
            checkpoint: None,
            reused_tokens: 0,
        })
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The conversation, to change in any way: to add a system message, or to drop old turns.
    pub fn messages_mut(&mut self) -> &mut Vec<Message> {
        &mut self.messages
    }

    /// How many tokens of the last turn's prompt were in the cache already.
    pub fn reused_tokens(&self) -> usize {
        self.reused_tokens
    }

    /// As [`TextModel::set_cancellation`], for this chat.
    pub fn set_cancellation(&mut self, cancellation: Option<Cancellation>) {
        self.model.set_cancellation(cancellation);
    }

    /// Adds a user's message and the model's reply, which is [streamed](TextModel::stream).
    ///
    /// After an error, such as a conversation that has outgrown the model's context, the messages
    /// are as they were, and the chat can go on.
    pub fn send(
        &mut self,
        text: impl Into<String>,
        options: &GenerationOptions,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let messages = [&self.messages[..], &[Message::user(text)]].concat();
        let prompt = self.model.tokens_of_chat(&messages, true)?;
        check_prompt_length(prompt.len(), self.model.context_length())?;
        self.rewind_to(&prompt, options)?;
        if self.decoder.is_recurrent() {
            self.save_checkpoint(&messages, &prompt)?;
        }

        let mut writer = ReplyWriter::new(&self.model.tokenizer, &[], options)?;
        let completion = self.decoder.generate(&prompt, options, |token| {
            self.tokens.push(token);
            writer.push(token, &mut on_text)
        })?;
        let reply = writer.finish(completion, on_text)?;
        self.messages = messages;
        self.messages.push(Message::assistant(&reply.text));
        Ok(reply)
    }

    /// Leaves in the decoder as much as it can keep of the start of `prompt`.
    fn rewind_to(&mut self, prompt: &[u32], options: &GenerationOptions) -> Result<()> {
        // The last token is fed in any case, for its logits.
        let shared = match options.crosses_rope_switch(self.decoder.position(), prompt.len()) {
            true => 0,
            false => common_prefix(&self.tokens, &prompt[..prompt.len() - 1]),
        };
        let checkpoint = (self.checkpoint.take()).filter(|saved| saved.position() <= shared);
        if self.decoder.position() > shared {
            match checkpoint {
                Some(saved) => self.decoder = saved,
                None if self.decoder.is_recurrent() => self.decoder.truncate(0)?,
                None => self.decoder.truncate(shared)?,
            }
        }
        self.decoder
            .set_cancellation(self.model.cancellation.clone());
        self.tokens = prompt.to_vec();
        self.reused_tokens = self.decoder.position();
        Ok(())
    }

    /// Forks the decoder at the end of the user's message. What a template writes after that, to
    /// start a reply, is often not what it writes before the same reply in the next turn.
    fn save_checkpoint(&mut self, messages: &[Message], prompt: &[u32]) -> Result<()> {
        let history = self.model.tokens_of_chat(messages, false)?;
        let end = common_prefix(&history, &prompt[..prompt.len() - 1]);
        if self.decoder.position() < end {
            self.decoder
                .feed_greedy(&prompt[self.decoder.position()..end])?;
        }
        self.checkpoint = Some(self.decoder.fork()?);
        Ok(())
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
