//! Streams text from gpt2 or SmolLM2 on the best device.
//!
//! ```sh
//! cargo run --release --example generate -- smollm2 "Why is the sky blue?"
//! cargo run --release --example generate -- gpt2 "Once upon a time" my-export.onnx
//! ```

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, bail, ensure};
use tachylite::{Decoder, Session, hub};
use tokenizers::Tokenizer;

const MOST_NEW_TOKENS: usize = 128;

struct LanguageModel {
    repository: &'static str,
    file: &'static str,
    /// What the model was trained to find before and after a prompt.
    frame: [&'static str; 2],
    last_token: &'static str,
    /// The longest sequence that it knows, which its ONNX file does not say.
    positions: usize,
}

const GPT2: LanguageModel = LanguageModel {
    repository: "openai-community/gpt2",
    file: "onnx/decoder_model_merged.onnx",
    frame: ["", ""],
    last_token: "<|endoftext|>",
    positions: 1024,
};

const SMOLLM2: LanguageModel = LanguageModel {
    repository: "HuggingFaceTB/SmolLM2-135M-Instruct",
    file: "onnx/model.onnx",
    frame: ["<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"],
    last_token: "<|im_end|>",
    positions: 8192,
};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (model, prompt) = match (arguments.next().as_deref(), arguments.next()) {
        (Some("gpt2"), Some(prompt)) => (GPT2, prompt),
        (Some("smollm2"), Some(prompt)) => (SMOLLM2, prompt),
        _ => bail!("usage: generate gpt2|smollm2 PROMPT [MODEL.onnx]"),
    };
    let on_the_hub = |file| format!("{}/{file}", model.repository);
    let announce = |progress: hub::Progress<'_>| {
        if progress.received == 0 {
            eprintln!("downloading {}", progress.file);
        }
    };
    let file = match arguments.next() {
        Some(file) => PathBuf::from(file),
        None => hub::fetch_model(&on_the_hub(model.file), announce)
            .context("no ONNX file; `cargo xtask generate` exports one from the model's weights")?,
    };
    let tokenizer = hub::fetch(&on_the_hub("tokenizer.json"), announce)?;
    let tokenizer = Tokenizer::from_file(tokenizer).map_err(Error::from_boxed)?;
    stream(&Session::load(file)?, &tokenizer, &model, &prompt)
}

/// Prints the likeliest continuation, each piece as soon as it is whole characters.
fn stream(
    session: &Session,
    tokenizer: &Tokenizer,
    model: &LanguageModel,
    prompt: &str,
) -> Result<()> {
    let encoding = tokenizer.encode(model.frame.join(prompt), false);
    let encoding = encoding.map_err(Error::from_boxed)?;
    ensure!(
        encoding.len() + MOST_NEW_TOKENS <= model.positions,
        "the prompt is too long"
    );
    let last_token = tokenizer.token_to_id(model.last_token);

    let mut decoder = Decoder::new(session)?;
    let mut token = likeliest(&decoder.feed(encoding.get_ids())?)?;
    let mut text = tokenizer.decode_stream(true);
    let (start, mut count) = (Instant::now(), 0);
    while Some(token) != last_token && count < MOST_NEW_TOKENS {
        if let Some(piece) = text.step(token).map_err(Error::from_boxed)? {
            print!("{piece}");
            stdout().flush()?;
        }
        token = likeliest(&decoder.feed(&[token])?)?;
        count += 1;
    }

    let device = &session.targets()[0].description;
    println!("\n\n{device}: {count} tokens in {:.2?}", start.elapsed());
    Ok(())
}

fn likeliest(logits: &[f32]) -> Result<u32> {
    let best = (0..).zip(logits).max_by(|(_, a), (_, b)| a.total_cmp(b));
    Ok(best.context("the model gave no logits")?.0)
}
