//! Decoders of each form, against the tokens that `decoder_tests.py` has from onnxruntime.

use std::process::Command;

use anyhow::{Context, Result};
use tachylite::compare::deviation;
use tachylite::{Decoder, Model, Options, Precision, Session, Target, Tensor};
use tachylite_tests::{gpu, memory_bytes, only, prepared, targets};

struct Recorded {
    model: Model,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
}

impl Recorded {
    /// If `TACHYLITE_DECODERS` is not set, this says so past the harness's capture.
    fn find(name: &str) -> Result<Option<Self>> {
        let Some(folder) = prepared("TACHYLITE_DECODERS", name) else {
            return Ok(None);
        };
        let text = std::fs::read_to_string(folder.join(format!("{name}.txt")))?;
        let mut lines = text.lines();
        let mut line = || lines.next().context("a line is missing");
        let numbers = |line: &str| line.split(' ').map(str::parse).collect::<Result<_, _>>();
        Ok(Some(Self {
            model: Model::load(line()?)?,
            prompt: numbers(line()?)?,
            tokens: numbers(line()?)?,
        }))
    }

    fn session(&self, options: &Options) -> Result<Session> {
        Ok(Session::new(&self.model, options)?)
    }
}

/// Adds so many tokens to a sequence, of which the decoder has seen all but the last.
fn extend(decoder: &mut Decoder, tokens: &mut Vec<u32>, count: usize) -> Result<()> {
    for _ in 0..count {
        tokens.push(decoder.feed_greedy(&tokens[decoder.position()..])?);
    }
    Ok(())
}

fn gives_the_same_tokens(name: &str, targets: Vec<Target>) -> Result<()> {
    let Some(recorded) = Recorded::find(name)? else {
        return Ok(());
    };
    for target in targets {
        let session = recorded.session(&only(&target))?;
        let mut tokens = recorded.prompt.clone();
        extend(
            &mut Decoder::new(&session)?,
            &mut tokens,
            recorded.tokens.len(),
        )?;
        assert_eq!(tokens[recorded.prompt.len()..], recorded.tokens, "{target}");

        let plans = session.plans();
        assert_eq!(plans.len(), 2, "{target}");
        let text = plans[1].to_string();
        let caches = recorded.model.cache_pairs().len();
        assert_eq!(text.matches("scatter_in_place").count(), caches, "{text}");
    }
    Ok(())
}

macro_rules! decoders {
    ($($test:ident: $name:literal on $targets:expr,)*) => {$(
        #[test]
        fn $test() -> Result<()> {
            gives_the_same_tokens($name, $targets)
        }
    )*};
}

decoders! {
    group_query_attention: "group_query" on targets(),
    multi_head_attention_one_driver: "multi_head" on targets(),
    stacked_keys_and_values_one_driver: "stacked" on targets(),
    standard_attention_on_cpu: "standard" on vec![Target::cpu()],
    merged_decoder_one_driver: "merged" on targets(),
    llama_by_torchscript_on_cpu: "llama" on vec![Target::cpu()],
    llama_by_dynamo_one_driver: "llama_dynamo" on targets(),
    gpt2_on_cpu: "gpt2" on vec![Target::cpu()],
}

#[test]
fn half_precision_stays_close_one_driver() -> Result<()> {
    let Some(recorded) = Recorded::find("group_query")? else {
        return Ok(());
    };
    let last_logits = |options: &Options| -> Result<Tensor> {
        let session = recorded.session(options)?;
        let mut decoder = Decoder::new(&session)?;
        let mut logits = decoder.feed(&recorded.prompt)?;
        for token in recorded.tokens[..3].chunks(1) {
            logits = decoder.feed(token)?;
        }
        Ok(Tensor::vector(logits))
    };
    let exact = last_logits(&only(&Target::reference()))?;
    for target in targets() {
        let rounded = last_logits(&only(&target).precision(Precision::F16))?;
        assert!(deviation(&rounded, &exact)?.norm < 2e-2, "{target}");
    }
    Ok(())
}

#[test]
fn a_decoder_can_go_back_on_cpu() -> Result<()> {
    let Some(recorded) = Recorded::find("merged")? else {
        return Ok(());
    };
    let session = recorded.session(&only(&Target::cpu()))?;
    let mut decoder = Decoder::new(&session)?;
    let all = [&recorded.prompt[..], &recorded.tokens].concat();
    decoder.feed(&all[..10])?;
    decoder.feed(&[1, 2, 3])?;
    for length in [10, 1, 0] {
        assert!(decoder.feed(&[]).is_err() && decoder.feed(&[320]).is_err());
        decoder.truncate(length)?;
        decoder.profile(&[9])?;
        let mut tokens = all[..20].to_vec();
        extend(&mut decoder, &mut tokens, 8)?;
        assert_eq!(tokens, all[..28]);
    }
    Ok(())
}

#[test]
#[ignore = "is slow on a software device"]
fn gpt2_on_hardware() -> Result<()> {
    gives_the_same_tokens("gpt2", Vec::from_iter(gpu()))
}

fn generates_a_thousand(test: &str, name: &str, target: Option<Target>) -> Result<()> {
    const ALONE: &str = "TACHYLITE_TEST_IS_ALONE";
    let (Some(recorded), Some(target)) = (Recorded::find(name)?, target) else {
        return Ok(());
    };
    // Other tests would move the memory of a process that they shared.
    if std::env::var_os(ALONE).is_none() {
        let mut alone = Command::new(std::env::current_exe()?);
        let output = alone.arg(test).env(ALONE, "1").output()?;
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && said.contains("1 passed"),
            "{said}"
        );
        return Ok(());
    }
    let session = recorded.session(&only(&target))?;
    let mut decoder = Decoder::new(&session)?;
    // A prompt of one token needs the most plans, since a past of one has its own.
    let mut tokens = vec![7];
    extend(&mut decoder, &mut tokens, 600)?;
    // A device's memory is not among the anonymous pages, even with some software drivers.
    let on_device = || session.gpu_memory(0).map_or(0, |memory| memory.held_bytes);
    let (before, before_on_device) = (memory_bytes("RssAnon"), on_device());
    assert_eq!(before_on_device > 0, target.is_gpu());
    extend(&mut decoder, &mut tokens, 400)?;
    let growth = memory_bytes("RssAnon").saturating_sub(before);
    assert_eq!(session.statistics().plans_compiled, 3);
    // The caches grow by 0.2 MiB. A binding kept for each token would take 4 MiB or more.
    assert!(growth < 2 << 20, "memory grew by {growth} bytes");
    let growth = on_device().saturating_sub(before_on_device);
    assert!(growth < 2 << 20, "device memory grew by {growth} bytes");
    Ok(())
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn a_thousand_tokens_need_few_plans_and_little_memory_on_cpu() -> Result<()> {
    generates_a_thousand("little_memory_on_cpu", "group_query", Some(Target::cpu()))
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn a_thousand_tokens_need_few_plans_and_little_memory_one_driver() -> Result<()> {
    generates_a_thousand("little_memory_one_driver", "group_query", gpu())
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn a_thousand_tokens_need_as_little_in_a_merged_decoder_on_cpu() -> Result<()> {
    generates_a_thousand("in_a_merged_decoder", "merged", Some(Target::cpu()))
}
