//! Beam search, with transformers' rules for finishing and ranking.
//!
//! A beam is a fork of its parent's decoder, so beams share the KV cache of the tokens they have in common.

use tachylite_ir::{Result, error};

use super::sampler::likeliest;
use super::{Completion, GenerationOptions, Sequence, penalties};
use crate::Decoder;
use crate::decoder::highest_logit;

struct Beam {
    sequence: Sequence,
    log_probability: f32,
}

/// A beam with one more token.
struct Extension {
    parent: usize,
    token: u32,
    log_probability: f32,
}

/// The best continuation that the search finds. `decoder` is left at the end of the prompt.
pub(super) fn search(
    decoder: &mut Decoder,
    prompt: Sequence,
    options: &GenerationOptions,
) -> Result<Completion> {
    let width = options.beams;
    let rank = |beam: &Beam| {
        let length = beam.sequence.new_tokens().len() as f32;
        beam.log_probability / length.powf(options.length_penalty)
    };
    let mut logits = Decoder::feed_batch([prompt.step(decoder, options)?])?;
    let mut decoders = vec![decoder.fork()?];
    let mut beams = vec![Beam {
        sequence: prompt,
        log_probability: 0.0,
    }];
    let mut finished: Vec<(f32, Completion)> = Vec::new();
    loop {
        let (mut children, mut parents) = (Vec::new(), Vec::new());
        for (place, extension) in extensions(&beams, logits, options)?.iter().enumerate() {
            let mut child = Beam {
                sequence: beams[extension.parent].sequence.clone(),
                log_probability: extension.log_probability,
            };
            match child.sequence.push(extension.token, options) {
                Some(reason) if place < width => {
                    finished.push((rank(&child), child.sequence.complete(reason)));
                }
                None if children.len() < width => {
                    children.push(child);
                    parents.push(extension.parent);
                }
                _ => {}
            }
        }
        beams = children;
        finished.sort_by(|a, b| b.0.total_cmp(&a.0));
        finished.truncate(width);
        let may_improve = |best: &Beam| match finished.get(width - 1) {
            Some(&(worst, _)) => !options.early_stopping && rank(best) > worst,
            None => true,
        };
        if !beams.first().is_some_and(may_improve) {
            let best = finished.into_iter().next().map(|(_, best)| best);
            return best.ok_or_else(|| error!(InvalidInput, "every token is forbidden"));
        }

        let forks = parents.iter().map(|&parent| decoders[parent].fork());
        decoders = forks.collect::<Result<_>>()?;
        let steps = beams.iter().zip(&mut decoders);
        let steps = steps.map(|(beam, decoder)| beam.sequence.step(decoder, options));
        logits = Decoder::feed_batch(steps.collect::<Result<Vec<_>>>()?)?;
    }
}

/// The likeliest extensions, best first: enough to fill the beams even if every end token is among them.
fn extensions(
    beams: &[Beam],
    logits: Vec<Vec<f32>>,
    options: &GenerationOptions,
) -> Result<Vec<Extension>> {
    let count = options.beams * (1 + options.end_tokens.len());
    let mut extensions = Vec::new();
    for (parent, (beam, mut scores)) in beams.iter().zip(logits).enumerate() {
        highest_logit(&scores)?;
        log_softmax(&mut scores);
        penalties::apply(&mut scores, &beam.sequence, options);
        extensions.extend(likeliest(&scores, count).iter().map(|candidate| Extension {
            parent,
            token: candidate.token,
            log_probability: beam.log_probability + candidate.score,
        }));
    }
    extensions.sort_by(|a, b| b.log_probability.total_cmp(&a.log_probability));
    extensions.truncate(count);
    Ok(extensions)
}

fn log_softmax(logits: &mut [f32]) {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = logits
        .iter()
        .map(|logit| f64::from((logit - highest).exp()));
    let log_total = weights.sum::<f64>().ln() as f32;
    for logit in logits {
        *logit = *logit - highest - log_total;
    }
}
