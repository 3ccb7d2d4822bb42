//! A chat on standard input, with a line for each of the user's turns.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use signal_hook::consts::SIGINT;
use tachylite::text::{Chat, Message, Reply, TextModel};
use tachylite::{Cancellation, ErrorKind, GenerationOptions};

use super::Arguments;
use super::printer::Printer;
use crate::text::tell;

const CLEAR: &str = "/clear";

/// Replies to each line. Without a chat template, each is a prompt of its own.
pub fn converse(
    arguments: &Arguments,
    model: &TextModel,
    options: &GenerationOptions,
    printer: &mut Printer,
) -> Result<()> {
    let opening = Vec::from_iter(arguments.system.iter().map(Message::system));
    let is_chat = !opening.is_empty() || (model.has_chat_template() && !arguments.raw);
    let mut chat = is_chat.then(|| model.chat()).transpose()?;
    let restart = |chat: &mut Chat| chat.messages_mut().clone_from(&opening);
    chat.iter_mut().for_each(restart);

    let is_interactive = io::stdin().is_terminal();
    let interrupt = Interrupt::new(is_interactive)?;
    printer.interrupt();
    if is_interactive {
        let help = "Ctrl-C stops a reply, and Ctrl-D ends";
        match is_chat {
            true => tell("note", format_args!("{CLEAR} starts again, {help}")),
            false => tell("note", format_args!("each line is a new prompt; {help}")),
        }
    }
    let mut failures = 0;
    while !printer.is_closed()
        && let Some(line) = read_line(is_interactive)?
    {
        match line.trim() {
            "" => continue,
            CLEAR => {
                chat.iter_mut().for_each(restart);
                continue;
            }
            _ => printer.show_waiting("generating"),
        }
        let outcome = interrupt.during(|cancellation| match &mut chat {
            Some(chat) => send(chat, &line, options, cancellation, printer),
            None => {
                let mut model = model.clone();
                model.set_cancellation(Some(cancellation));
                model.stream(arguments.prompt(&line), options, |text| printer.piece(text))
            }
        });
        match outcome {
            Ok(reply) => printer.reply(&reply),
            Err(error) => {
                printer.interrupt();
                match error.kind() {
                    ErrorKind::Cancelled => continue,
                    ErrorKind::InvalidInput | ErrorKind::OutOfMemory => tell("error", error),
                    _ => return Err(error.into()),
                }
                failures += 1;
            }
        }
    }
    ensure!(
        is_interactive || failures == 0,
        "{failures} of the lines got no reply"
    );
    Ok(())
}

/// What the user saw of a reply before stopping it stays in the conversation.
fn send(
    chat: &mut Chat,
    line: &str,
    options: &GenerationOptions,
    cancellation: Cancellation,
    printer: &mut Printer,
) -> tachylite::Result<Reply> {
    let mut seen = String::new();
    chat.set_cancellation(Some(cancellation));
    let outcome = chat.send(line, options, |text| {
        seen += text;
        printer.piece(text)
    });
    if outcome.is_err() && !seen.is_empty() {
        (chat.messages_mut()).extend([Message::user(line), Message::assistant(seen)]);
    }
    outcome
}

fn read_line(is_interactive: bool) -> Result<Option<String>> {
    if is_interactive {
        _ = write!(io::stderr(), "> ");
    }
    let line = io::stdin().lines().next().transpose();
    line.context("reading standard input")
}

/// Ctrl-C at a terminal stops a reply. Between replies, a second time, or in a script, it ends the
/// process as usual.
struct Interrupt {
    is_idle: Arc<AtomicBool>,
}

impl Interrupt {
    fn new(is_interactive: bool) -> Result<Self> {
        let is_idle = Arc::new(AtomicBool::new(true));
        if is_interactive {
            signal_hook::flag::register_conditional_default(SIGINT, is_idle.clone())?;
            signal_hook::flag::register(SIGINT, is_idle.clone())?;
        }
        Ok(Self { is_idle })
    }

    fn during<Output>(&self, job: impl FnOnce(Cancellation) -> Output) -> Output {
        const INTERVAL: Duration = Duration::from_millis(10);
        let is_idle = self.is_idle.clone();
        is_idle.store(false, Ordering::Relaxed);
        let output =
            job(Cancellation::new().polling(INTERVAL, move || is_idle.load(Ordering::Relaxed)));
        self.is_idle.store(true, Ordering::Relaxed);
        output
    }
}
