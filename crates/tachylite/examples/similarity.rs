//! Embeds sentences with MiniLM on the best device, and prints how alike they are.
//!
//! ```sh
//! cargo run --release --example similarity
//! cargo run --release --example similarity -- "One of your own." "And another."
//! ```

use std::path::Path;
use std::time::Instant;

use anyhow::{Error, Result};
use tachylite::{Session, Tensor, hub};
use tokenizers::{Tokenizer, TruncationParams};

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

/// The model has learnt no positions beyond this.
const MOST_TOKENS: usize = 512;

const SENTENCES: [&str; 5] = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive.",
    "Volcanic glass forms when lava cools quickly.",
];

fn main() -> Result<()> {
    let mut sentences: Vec<String> = std::env::args().skip(1).collect();
    if sentences.is_empty() {
        sentences.extend(SENTENCES.map(String::from));
    }

    let announce = |progress: hub::Progress<'_>| {
        if progress.received == 0 {
            eprintln!("downloading {}", progress.file);
        }
    };
    let model = hub::fetch_model(&format!("{REPOSITORY}/onnx/model.onnx"), announce)?;
    let tokenizer = hub::fetch(&format!("{REPOSITORY}/tokenizer.json"), announce)?;
    let tokens = tokenize(&tokenizer, &sentences).map_err(Error::from_boxed)?;

    let start = Instant::now();
    let session = Session::load(model)?;
    let embeddings = embed(&session, &tokens)?;
    let first = start.elapsed();

    let start = Instant::now();
    embed(&session, &tokens)?;
    let again = start.elapsed();

    for (sentence, embedding) in sentences.iter().zip(&embeddings) {
        for other in &embeddings {
            print!("{:5.2} ", dot(embedding, other));
        }
        println!(" {sentence}");
    }
    let device = &session.targets()[0].description;
    println!("\n{device}: {first:.0?} to load, compile and embed; {again:.1?} to embed again");
    Ok(())
}

fn tokenize(file: &Path, sentences: &[String]) -> tokenizers::Result<Vec<Vec<u32>>> {
    let truncation = TruncationParams {
        max_length: MOST_TOKENS,
        ..TruncationParams::default()
    };
    let mut tokenizer = Tokenizer::from_file(file)?;
    tokenizer
        .with_padding(None)
        .with_truncation(Some(truncation))?;
    let encode = |text: &String| Ok(tokenizer.encode(text.as_str(), true)?.get_ids().to_vec());
    sentences.iter().map(encode).collect()
}

/// A vector of length one for each sentence: the direction of the sum of its tokens' states.
fn embed(session: &Session, sentences: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
    let length = sentences.iter().map(Vec::len).max().unwrap_or(0);
    let padded = |element: fn(u32) -> i64| {
        let rows = sentences.iter().flat_map(|tokens| {
            (0..length).map(move |position| tokens.get(position).map_or(0, |&token| element(token)))
        });
        Tensor::new([sentences.len(), length], rows.collect::<Vec<i64>>())
    };
    let outputs = session.run([
        ("input_ids", padded(i64::from)?),
        ("attention_mask", padded(|_| 1)?),
        ("token_type_ids", padded(|_| 0)?),
    ])?;

    let states = outputs[0].to_tensor()?;
    let width = states.shape()[2];
    let batch = states.as_slice::<f32>()?.chunks(length * width);
    let embeddings = batch.zip(sentences).map(|(states, tokens)| {
        let unpadded = &states[..tokens.len() * width];
        let sum: Vec<f32> = (0..width)
            .map(|at| unpadded[at..].iter().step_by(width).sum())
            .collect();
        let norm = dot(&sum, &sum).sqrt();
        sum.iter().map(|element| element / norm).collect()
    });
    Ok(embeddings.collect())
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter()
        .zip(right)
        .map(|(left, right)| left * right)
        .sum()
}
