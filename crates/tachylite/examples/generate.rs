//! Streams a language model's reply to a prompt, on the best device.
//!
//! ```sh
//! cargo run --release --example generate -- MODEL_FOLDER "Why is the sky blue?"
//! ```

use std::io::{Write, stdout};
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use tachylite::Options;
use tachylite::text::TextModel;

fn main() -> Result<()> {
    let [_, model, prompt] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: generate MODEL PROMPT");
    };
    let model = TextModel::load(model, &Options::new())?;
    let options = model.generation_options().max_new_tokens(128);
    let reply = model.stream(prompt.as_str(), &options, |text| {
        match write!(stdout(), "{text}").and_then(|()| stdout().flush()) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    })?;
    eprintln!("\n{} tokens", reply.tokens.len());
    Ok(())
}
