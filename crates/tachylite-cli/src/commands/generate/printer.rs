//! Replies on standard output, and a spinner on a terminal's standard error until they come.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tachylite::FinishReason;
use tachylite::text::Reply;

use crate::text::{printable, tell};

pub struct Printer {
    is_json: bool,
    streams: bool,
    style: ProgressStyle,
    /// It clears itself when it is dropped.
    spinner: Option<ProgressBar>,
    is_mid_reply: bool,
    /// The first write that failed.
    failure: Option<io::Error>,
}

impl Printer {
    /// The replies of a batch cannot be streamed, since their pieces would mix.
    pub fn new(is_json: bool, is_single: bool) -> Result<Self> {
        Ok(Self {
            is_json,
            streams: is_single && !is_json,
            style: ProgressStyle::with_template("{spinner} {msg} {elapsed}")?,
            spinner: None,
            is_mid_reply: false,
            failure: None,
        })
    }

    pub fn show_waiting(&mut self, message: &'static str) {
        self.spinner = None;
        let spinner = ProgressBar::new_spinner().with_style(self.style.clone());
        spinner.set_message(message);
        spinner.enable_steady_tick(Duration::from_millis(100));
        self.spinner = Some(spinner);
    }

    /// Takes a piece of a reply, and breaks if nothing more can be written.
    pub fn piece(&mut self, text: &str) -> ControlFlow<()> {
        if self.streams {
            self.is_mid_reply = true;
            self.write(&as_text(text));
        }
        match self.is_closed() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    /// Takes the reply whose pieces have come.
    pub fn reply(&mut self, reply: &Reply) {
        let line = match self {
            Self { is_json: true, .. } => json_line(reply),
            Self { streams: true, .. } => String::new(),
            _ => as_text(&reply.text),
        };
        self.is_mid_reply = false;
        self.write(&(line + "\n"));
        if reply.finish_reason == FinishReason::ContextLength {
            tell(
                "note",
                "the reply was cut short at the end of the model's context",
            );
        }
    }

    /// Ends the spinner, or the line of a reply that broke off.
    pub fn interrupt(&mut self) {
        self.spinner = None;
        if std::mem::take(&mut self.is_mid_reply) {
            self.write("\n");
        }
    }

    pub fn is_closed(&self) -> bool {
        self.failure.is_some()
    }

    /// A reader that has seen enough, such as `head`, is not an error.
    pub fn finish(mut self) -> Result<()> {
        match self.failure.take() {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn write(&mut self, text: &str) {
        self.spinner = None;
        if self.failure.is_none() {
            let mut out = io::stdout();
            self.failure = out
                .write_all(text.as_bytes())
                .and_then(|()| out.flush())
                .err();
        }
    }
}

impl Drop for Printer {
    fn drop(&mut self) {
        self.interrupt();
    }
}

/// Escapes every control character but the newline and the tab.
fn as_text(text: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Vec::from_iter(text.split('\n').map(line)).join("\n")
}

fn json_line(reply: &Reply) -> String {
    let (text, tokens, reason) = (&reply.text, &reply.tokens, reply.finish_reason.name());
    let line = json!({"text": text, "tokens": tokens, "finish_reason": reason}).to_string();
    // JSON itself escapes only the controls below the space.
    let escape = |letter: char| match letter.is_control() {
        true => format!("\\u{:04x}", u32::from(letter)),
        false => letter.to_string(),
    };
    line.chars().map(escape).collect()
}
