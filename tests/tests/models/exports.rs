//! Language models as their real exporters leave them, against what onnxruntime generates.
//!
//! `tests/testdata/exports` writes the folders, and its `recording.py` describes the expected values.
//! The recorded tokens are fed whatever the logits say, so that one near tie does not end a test.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tachylite::{Decoder, Model, Session, Target, Tensor, onnx};
use tachylite_tests::models::Accuracy;
use tachylite_tests::{Sample, announce, gpu, only, prepared};

/// These attend in another type than their KV cache has, so it stays contiguous.
const NOT_PAGED: [&str; 1] = ["optimum_llama_half"];

/// One sequence: the tokens of each step, and a row of logits for each.
struct Sequence {
    steps: Vec<Vec<u32>>,
    logits: Tensor,
}

impl Sequence {
    fn read(folder: &Path, index: usize) -> Result<Self> {
        let read = |name| recorded(folder, &format!("{name}_{index}"));
        let tokens = read("tokens")?;
        let (tokens, mut start) = (tokens.as_slice::<u32>()?, 0);
        let step = |&end: &u32| tokens[std::mem::replace(&mut start, end as usize)..start].to_vec();
        Ok(Self {
            steps: read("ends")?.as_slice()?.iter().map(step).collect(),
            logits: read("logits")?,
        })
    }

    /// In 16 bits or fewer, another token may win where onnxruntime has it all but tied.
    fn check(&self, rows: &[Vec<f32>], accuracy: Accuracy) -> Result<()> {
        accuracy.check(
            &Tensor::new(self.logits.shape(), rows.concat())?,
            &self.logits,
        )?;
        let expected = self
            .logits
            .as_slice::<f32>()?
            .chunks(self.logits.shape()[1]);
        for (step, (row, expected)) in rows.iter().zip(expected).enumerate() {
            let (token, wanted) = (best(row), best(expected));
            let tie = match accuracy {
                Accuracy::Fine => 0.0,
                Accuracy::Coarse => 2e-2 * expected[wanted].abs(),
            };
            ensure!(
                expected[wanted] - expected[token] <= tie,
                "step {step} gives the token {token}, not {wanted}"
            );
        }
        Ok(())
    }
}

fn recorded(folder: &Path, name: &str) -> Result<Tensor> {
    Ok(onnx::read_tensor(folder.join(format!("recorded/{name}.pb")))?.1)
}

fn best(logits: &[f32]) -> usize {
    let best = (0..logits.len()).max_by(|&left, &right| logits[left].total_cmp(&logits[right]));
    best.expect("there are logits")
}

/// An export's files on one target.
struct Export<'a> {
    folder: &'a Path,
    target: &'a Target,
    sessions: Vec<Session>,
}

type Inputs = Vec<(String, Tensor)>;

impl Export<'_> {
    fn has(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    fn open(&mut self, file: &str) -> Result<Session> {
        let session = Session::new(Model::load(self.folder.join(file))?, &only(self.target))?;
        self.sessions.push(session.clone());
        Ok(session)
    }

    /// Runs a file, and adds its outputs to `known` under the names that a decoder has for them.
    fn run(&mut self, file: &str, known: &mut Inputs, past: &str) -> Result<()> {
        let session = self.open(file)?;
        let mut inputs = taken_by(&session, known);
        for port in session.model().inputs() {
            if !inputs.iter().any(|(name, _)| name == port.name()) {
                inputs.push((port.name().into(), recorded(self.folder, port.name())?));
            }
        }
        let outputs = session.run(inputs)?;
        for (name, value) in outputs.names().zip(&outputs) {
            let name = name.replace("last_", "encoder_").replace("present", past);
            if name.contains("encoder") || name.contains("cross") {
                known.push((name.replace("_state", "_states"), value.to_tensor()?));
            }
        }
        Ok(())
    }

    /// The files that decode, and the inputs that stay the same for them.
    fn decoders(&mut self) -> Result<(&'static [&'static str], Inputs)> {
        let mut known = Inputs::new();
        if self.has("encoder.onnx") {
            self.run("encoder.onnx", &mut known, "past")?;
            return Ok((&["decoder.onnx"], known));
        }
        if !self.has("encoder_model.onnx") {
            return Ok((&["model.onnx"], known));
        }
        self.run("encoder_model.onnx", &mut known, "")?;
        if let Ok(mask) = recorded(self.folder, "attention_mask") {
            known.push(("encoder_attention_mask".into(), mask));
        }
        // Only the file without a cache computes cross-attention's keys, which any token gives.
        known.push(("input_ids".into(), Tensor::new([1, 1], vec![0_i64])?));
        self.run("decoder_model.onnx", &mut known, "past_key_values")?;
        known.retain(|(name, _)| name != "input_ids");
        known.push(("use_cache_branch".into(), Tensor::vector([true])));
        let files = &["decoder_with_past_model.onnx", "decoder_model_merged.onnx"];
        Ok((files, known))
    }

    fn check(&mut self) -> Result<()> {
        let accuracy = match &*fs::read_to_string(self.folder.join("recorded/accuracy"))? {
            "fine" => Accuracy::Fine,
            _ => Accuracy::Coarse,
        };
        let indices = (0..).take_while(|index| self.has(&format!("recorded/ends_{index}.pb")));
        let sequences = indices.map(|index| Sequence::read(self.folder, index));
        let sequences = sequences.collect::<Result<Vec<_>>>()?;
        ensure!(sequences.len() > 1, "too little is recorded");

        let (files, known) = self.decoders()?;
        for file in files {
            let session = self.open(file)?;
            let start = || Decoder::with_inputs(&session, taken_by(&session, &known));
            for (index, sequence) in sequences.iter().enumerate() {
                let mut decoder = start()?;
                let rows = sequence.steps.iter().map(|tokens| decoder.feed(tokens));
                let rows = rows.collect::<Result<Vec<_>, _>>()?;
                (sequence.check(&rows, accuracy))
                    .with_context(|| format!("{file}, sequence {index}"))?;
            }
            let decoders = sequences.iter().map(|_| start());
            let rows = in_a_batch(decoders.collect::<Result<_, _>>()?, &sequences)?;
            for (index, (sequence, rows)) in sequences.iter().zip(rows).enumerate() {
                (sequence.check(&rows, accuracy))
                    .with_context(|| format!("{file}, sequence {index} of a batch"))?;
            }
            let reason = start()?.slow_path();
            let is_listed = NOT_PAGED.iter().any(|name| self.folder.ends_with(name));
            ensure!(
                reason.is_some() == is_listed,
                "{file} has the slow path {reason:?}"
            );
        }
        for plan in self.sessions.iter().flat_map(Session::plans) {
            ensure!(plan.fallbacks().is_empty(), "{:?}", plan.fallbacks());
        }
        Ok(())
    }
}

fn taken_by(session: &Session, known: &Inputs) -> Inputs {
    let ports = session.model().inputs();
    let is_taken = |(name, _): &&(String, _)| ports.iter().any(|port| port.name() == name);
    known.iter().filter(is_taken).cloned().collect()
}

/// The logits of each sequence, when each joins a step after the one before it.
fn in_a_batch(mut decoders: Vec<Decoder>, sequences: &[Sequence]) -> Result<Vec<Vec<Vec<f32>>>> {
    let mut rows = vec![Vec::new(); sequences.len()];
    for round in 0_usize.. {
        let members = decoders.iter_mut().zip(&mut rows).enumerate();
        let (steps, rows): (Vec<_>, Vec<_>) = members
            .filter_map(|(index, (decoder, rows))| {
                let tokens = sequences[index].steps.get(round.checked_sub(index)?)?;
                Some(((decoder, &tokens[..]), rows))
            })
            .unzip();
        if steps.is_empty() {
            break;
        }
        for (rows, row) in rows.into_iter().zip(Decoder::feed_batch(steps)?) {
            rows.push(row);
        }
    }
    Ok(rows)
}

fn check_all(target: &Target, sample: Sample) -> Result<()> {
    let Some(folder) = prepared("TACHYLITE_EXPORTS", "the exporters' language models") else {
        return Ok(());
    };
    let mut folders = Vec::<PathBuf>::new();
    for entry in fs::read_dir(folder)? {
        folders.extend(Some(entry?.path()).filter(|path| path.is_dir()));
    }
    folders.sort();
    let filter = std::env::var("TACHYLITE_ONLY_EXPORTS").ok();
    let chosen = |(position, folder): (usize, PathBuf)| {
        let name = folder.file_name()?.to_str()?.to_owned();
        let is_chosen =
            (filter.as_ref()).map_or(sample.contains(position), |part| name.contains(part));
        is_chosen.then_some((name, folder))
    };
    let chosen = Vec::from_iter(folders.into_iter().enumerate().filter_map(chosen));
    ensure!(!chosen.is_empty(), "no export is chosen");
    let mut failures = Vec::new();
    for (name, folder) in &chosen {
        let sessions = Vec::new();
        if let Err(error) = (Export {
            folder,
            target,
            sessions,
        })
        .check()
        {
            announce(&format!("{name} on {target}: {error:#}"));
            failures.push(name);
        }
    }
    ensure!(failures.is_empty(), "these failed: {failures:?}");
    Ok(())
}

/// This export takes one token at a time after a past, and the prompt is longer than a chunk.
#[test]
fn a_prompt_that_cannot_be_divided_goes_whole_on_cpu() -> Result<()> {
    let Some(folder) = prepared("TACHYLITE_EXPORTS", "a long prompt") else {
        return Ok(());
    };
    let prompt = Vec::from_iter((0..530).map(|position| position % 300));
    let logits = |name: &str| {
        let model = Model::load(folder.join(name).join("model.onnx"))?;
        let session = Session::new(model, &only(&Target::cpu()))?;
        anyhow::Ok(Tensor::vector(Decoder::new(&session)?.feed(&prompt)?))
    };
    Accuracy::Coarse.check(
        &logits("genai_llama_cpu_f16")?,
        &logits("genai_llama_cpu_f32")?,
    )
}

#[test]
fn give_the_same_tokens_on_cpu() -> Result<()> {
    check_all(
        &Target::cpu(),
        Sample::from_variable("TACHYLITE_EXPORT_STRIDE", 1),
    )
}

#[test]
fn give_the_same_tokens_on_one_driver() -> Result<()> {
    let sample = Sample::from_variable("TACHYLITE_GPU_EXPORT_STRIDE", 41);
    gpu().map_or(Ok(()), |gpu| check_all(&gpu, sample))
}

#[test]
#[ignore = "slow on a software device"]
fn give_the_same_tokens_on_hardware() -> Result<()> {
    gpu().map_or(Ok(()), |gpu| check_all(&gpu, Sample::ALL))
}
