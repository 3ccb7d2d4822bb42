//! Top-k, nucleus (top-p) and min-p sampling.
//!
//! Each filter is a threshold that selection finds in linear time, so the vocabulary is never sorted.
//! Candidates stay in the order of their ids, and a seed's tokens do not depend on how selection works.

use tachylite_ir::Result;

use super::GenerationOptions;
use crate::decoder::{highest_logit, likeliest_token};

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub token: u32,
    /// A logit, or a probability up to a common factor.
    pub score: f32,
}

pub(super) struct Sampler(fastrand::Rng);

impl Sampler {
    /// The sampler for one of the prompts of a batch.
    pub fn new(seed: Option<u64>, number: usize) -> Self {
        let seeded = |seed: u64| fastrand::Rng::with_seed(seed.wrapping_add(number as u64));
        Self(seed.map_or_else(fastrand::Rng::new, seeded))
    }

    pub fn choose(&mut self, logits: &[f32], options: &GenerationOptions) -> Result<u32> {
        if !options.is_sampling() {
            return likeliest_token(logits);
        }
        let candidates = distribution(logits, options)?;
        let mut left = self.0.f64() * total(&candidates);
        let drawn = candidates.iter().position(|candidate| {
            left -= f64::from(candidate.score);
            left < 0.0
        });
        // Rounding may leave a remainder.
        Ok(candidates[drawn.unwrap_or(candidates.len() - 1)].token)
    }
}

/// The tokens that may be drawn, with their weights.
fn distribution(logits: &[f32], options: &GenerationOptions) -> Result<Vec<Candidate>> {
    let highest = highest_logit(logits)?;
    let count = match options.top_k {
        0 => logits.len(),
        count => count,
    };
    let mut candidates = likeliest(logits, count);
    for Candidate { score, .. } in &mut candidates {
        *score = ((*score - highest) / options.temperature).exp();
    }
    // The likeliest token has the weight 1.
    let mut least = options.min_p.max(f32::MIN_POSITIVE);
    if options.top_p < 1.0 {
        least = least.max(least_in_nucleus(&candidates, options.top_p));
    }
    candidates.retain(|candidate| candidate.score >= least);
    Ok(candidates)
}

/// The `count` best tokens and any that tie with the last, in the order of their ids. Forbidden
/// tokens are left out.
pub(super) fn likeliest(scores: &[f32], count: usize) -> Vec<Candidate> {
    let narrow = |kept: &mut Vec<Candidate>| {
        let mut ranked = kept.clone();
        let least = ranked.select_nth_unstable_by(count - 1, best_first).1.score;
        kept.retain(|candidate| candidate.score >= least);
        least
    };
    let (mut kept, mut least, mut room) = (Vec::new(), f32::MIN, count.saturating_mul(2));
    for (token, &score) in (0..).zip(scores) {
        if score >= least {
            kept.push(Candidate { token, score });
            if kept.len() == room {
                least = narrow(&mut kept);
                room = 2 * kept.len();
            }
        }
    }
    if kept.len() > count {
        narrow(&mut kept);
    }
    kept
}

/// The least weight among the fewest best candidates that hold a share of the total, by quickselect.
fn least_in_nucleus(candidates: &[Candidate], share: f32) -> f32 {
    let mut missing = f64::from(share) * total(candidates);
    let mut undecided = &mut candidates.to_vec()[..];
    while undecided.len() > 1 {
        let middle = undecided.len() / 2;
        undecided.select_nth_unstable_by(middle, best_first);
        let (better, worse) = undecided.split_at_mut(middle);
        let held = total(better);
        (undecided, missing) = match held >= missing {
            true => (better, missing),
            false => (worse, missing - held),
        };
    }
    undecided[0].score
}

fn best_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.score.total_cmp(&a.score)
}

fn total(candidates: &[Candidate]) -> f64 {
    (candidates
        .iter()
        .map(|candidate| f64::from(candidate.score)))
    .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The filters one after another, on a sorted vocabulary.
    fn by_sorting(logits: &[f32], options: &GenerationOptions) -> Vec<u32> {
        let weight = |&logit: &f32| f64::from(logit / options.temperature).exp();
        let mut ranked = Vec::from_iter((0..).zip(logits.iter().map(weight)));
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if options.top_k > 0 {
            ranked.truncate(options.top_k);
        }
        let (sum, best) = (ranked.iter().map(|pair| pair.1).sum::<f64>(), ranked[0].1);
        let mut before = 0.0;
        ranked.retain(|&(_, weight)| {
            let is_in_nucleus = before == 0.0 || before / sum < options.top_p.into();
            before += weight;
            is_in_nucleus && weight / best >= options.min_p.into()
        });
        let mut tokens = Vec::from_iter(ranked.iter().map(|pair| pair.0));
        tokens.sort_unstable();
        tokens
    }

    #[test]
    fn selection_keeps_the_tokens_that_sorting_does() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..300 {
            let logits = Vec::from_iter((0..random.usize(1..300)).map(|_| 8.0 * random.f32()));
            let options = GenerationOptions::new()
                .temperature(0.5 + random.f32())
                .top_k(random.choice([0, 1, 7, 50, usize::MAX]).unwrap())
                .top_p(random.choice([0.0, 0.3, 0.9, 1.0]).unwrap())
                .min_p(random.choice([0.0, 0.1, 1.0]).unwrap());
            let kept = distribution(&logits, &options).unwrap();
            let kept = Vec::from_iter(kept.iter().map(|candidate| candidate.token));
            assert_eq!(kept, by_sorting(&logits, &options), "{options:?}");
        }
    }

    #[test]
    fn tokens_are_drawn_as_often_as_they_are_likely() {
        let logits = [0.1_f32, 0.0, 0.6, 0.3].map(|probability| 2.0 * probability.ln());
        let options = GenerationOptions::new().temperature(2.0);
        let (mut sampler, mut counts) = (Sampler::new(Some(1), 0), [0.0_f32; 4]);
        for _ in 0..10_000 {
            counts[sampler.choose(&logits, &options).unwrap() as usize] += 1.0;
        }
        assert_eq!(
            counts.map(|count| (count / 500.0).round()),
            [2.0, 0.0, 12.0, 6.0]
        );
        assert_eq!(counts[1], 0.0);
    }
}
