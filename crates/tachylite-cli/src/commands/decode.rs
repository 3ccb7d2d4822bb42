//! `tachylite decode`: greedy decoding over a KV cache, with the times of prefill and decode.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use tachylite::{Decoder, KernelProfile, Model, Session};

use super::perf::seconds;
use crate::arguments::{CompileArguments, report_fallbacks};
use crate::model;
use crate::text::{figure, table, targets_of};

/// With fewer, one slow round could be the median.
const FEWEST_ROUNDS: usize = 3;

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file, a saved model, or hf:OWNER/REPO/PATH for one on the Hugging Face Hub
    model: PathBuf,

    /// The prompt's token ids
    #[arg(long, value_name = "ID,..", value_delimiter = ',', required = true)]
    prompt: Vec<u32>,

    /// How many tokens to generate
    #[arg(long, value_name = "N", default_value = "64")]
    tokens: NonZeroUsize,

    /// Decodes this many sequences in each step; each has one token less of the prompt than the one before
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=4096))]
    sequences: u16,

    /// After a warm-up, repeats the generation for this many seconds, and reports the median times
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<Duration>,

    /// Lists the kernels of one decode step, halfway through the generation
    #[arg(long)]
    profile: bool,

    /// Prints one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compiler: CompileArguments,
}

/// Scripts rely on the names of these fields.
#[derive(Serialize)]
struct DecodeReport {
    targets: String,
    /// Those of the first sequence.
    tokens: Vec<u32>,
    plans: u64,
    sequences: usize,
    /// From opening the model's file to the first token.
    first_token_ms: f64,
    /// Prefill: from the first sequence's prompt to its first token.
    prompt_ms: f64,
    /// Decode: the mean for each later step, if there are any.
    token_ms: Option<f64>,
    kernels: Vec<Kernels>,
}

/// The launches of one algorithm and shape, taken together.
#[derive(Serialize)]
struct Kernels {
    name: String,
    count: usize,
    ms: f64,
    bytes: u64,
}

/// One pass from the prompt to the last token.
struct Round {
    tokens: Vec<u32>,
    prefill: Duration,
    decode: Duration,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let path = model::locate(&arguments.model)?;
    let start = Instant::now();
    let model = Model::load(path)?;
    let session = Session::new(&model, &arguments.compiler.amend(model.options(), true)?)?;
    let decoders = (0..arguments.sequences).map(|_| Decoder::new(&session));
    let mut decoders = decoders.collect::<Result<Vec<_>, _>>()?;
    let loading = start.elapsed();
    let mut rounds = vec![generate(&mut decoders, arguments)?];
    let (tokens, first_token) = (rounds[0].tokens.clone(), loading + rounds[0].prefill);
    report_fallbacks(&session);
    if let Some(span) = arguments.seconds {
        let start = Instant::now();
        rounds.clear();
        while rounds.len() < FEWEST_ROUNDS || start.elapsed() < span {
            rounds.push(generate(&mut decoders, arguments)?);
        }
        let is_steady = rounds.iter().all(|round| round.tokens == tokens);
        ensure!(is_steady, "a repeat gave other tokens");
    }
    let median_ms = |time: fn(&Round) -> Duration| {
        let mut times = Vec::from_iter(rounds.iter().map(time));
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64() * 1e3
    };
    let later = tokens.len() - 1;
    let mut kernels = Vec::new();
    if arguments.profile {
        let (earlier, next) = tokens.split_at(later / 2);
        for (number, decoder) in decoders.iter_mut().enumerate() {
            decoder.truncate(0)?;
            decoder.feed(&[arguments.prompt_of(number), earlier].concat())?;
        }
        let feeds = decoders.iter_mut().map(|decoder| (decoder, &next[..1]));
        kernels = group_by_name(Decoder::profile_batch(feeds)?);
    }
    let report = DecodeReport {
        targets: targets_of(&session),
        plans: session.statistics().plans_compiled,
        sequences: decoders.len(),
        first_token_ms: first_token.as_secs_f64() * 1e3,
        prompt_ms: median_ms(|round| round.prefill),
        token_ms: (later > 0).then(|| median_ms(|round| round.decode) / later as f64),
        tokens,
        kernels,
    };
    match arguments.json {
        true => writeln!(out, "{}", serde_json::to_string(&report)?)?,
        false => report.print(out)?,
    }
    Ok(())
}

impl Arguments {
    /// Each sequence leaves out one more token from the start, so that their lengths and tokens differ.
    fn prompt_of(&self, sequence: usize) -> &[u32] {
        &self.prompt[sequence % self.prompt.len()..]
    }
}

fn generate(decoders: &mut [Decoder], arguments: &Arguments) -> Result<Round> {
    let (mut latest, mut prefill) = (Vec::new(), None);
    for (number, decoder) in decoders.iter_mut().enumerate() {
        decoder.truncate(0)?;
        let start = Instant::now();
        latest.push(decoder.feed_greedy(arguments.prompt_of(number))?);
        prefill.get_or_insert(start.elapsed());
    }
    let (mut tokens, start) = (vec![latest[0]], Instant::now());
    while tokens.len() < arguments.tokens.get() {
        latest = Decoder::feed_batch_greedy(decoders.iter_mut().zip(latest.chunks(1)))?;
        tokens.push(latest[0]);
    }
    Ok(Round {
        tokens,
        prefill: prefill.unwrap_or_default(),
        decode: start.elapsed(),
    })
}

/// The kernels by name, slowest first.
fn group_by_name(profile: Vec<KernelProfile>) -> Vec<Kernels> {
    let mut groups: Vec<Vec<KernelProfile>> = Vec::new();
    for kernel in profile {
        match groups.iter_mut().find(|group| group[0].name == kernel.name) {
            Some(group) => group.push(kernel),
            None => groups.push(vec![kernel]),
        }
    }
    let time =
        |group: &[KernelProfile]| -> Duration { group.iter().map(|kernel| kernel.duration).sum() };
    groups.sort_by_key(|group| Reverse(time(group)));
    let total = |group: &Vec<KernelProfile>| Kernels {
        name: group[0].name.clone(),
        count: group.len(),
        ms: time(group).as_secs_f64() * 1e3,
        bytes: group.iter().map(|kernel| kernel.bytes).sum(),
    };
    groups.iter().map(total).collect()
}

impl DecodeReport {
    fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut summary = vec![("target", self.targets.clone())];
        if !self.kernels.is_empty() {
            let header = ["ms", "count", "MB", "kernel"].map(String::from).to_vec();
            let row = |kernels: &Kernels| {
                vec![
                    format!("{:.4}", kernels.ms),
                    kernels.count.to_string(),
                    format!("{:.2}", kernels.bytes as f64 / 1e6),
                    kernels.name.clone(),
                ]
            };
            let rows = std::iter::once(header).chain(self.kernels.iter().map(row));
            table(out, rows, |column| column < 3)?;
            writeln!(out)?;
            let count: usize = self.kernels.iter().map(|kernels| kernels.count).sum();
            let ms = self.kernels.iter().map(|kernels| kernels.ms).sum();
            summary.push(("kernels", format!("{count} in {} ms", figure(ms))));
        }
        let tokens = Vec::from_iter(self.tokens.iter().map(u32::to_string));
        summary.push(("plans", self.plans.to_string()));
        summary.push(("start", format!("{} ms", figure(self.first_token_ms))));
        summary.push(("prompt", format!("{} ms", figure(self.prompt_ms))));
        summary.extend(self.token_ms.map(|ms| {
            let rate = figure(self.sequences as f64 * 1e3 / ms);
            let title = if self.sequences == 1 {
                "each token"
            } else {
                "each step"
            };
            (title, format!("{} ms, {rate} tokens a second", figure(ms)))
        }));
        summary.push(("tokens", tokens.join(",")));
        let rows = summary
            .into_iter()
            .map(|(title, text)| vec![title.to_owned(), text]);
        table(out, rows, |_| false)
    }
}
