//! Logits processors: the repetition penalty, and tokens that are forbidden or forced.
//!
//! They apply in the order of transformers'. Ids outside the vocabulary are ignored, as there.

use super::options::Constraints;
use super::{GenerationOptions, Sequence};

const FORBIDDEN: f32 = f32::NEG_INFINITY;

/// Whether [`apply`] may change anything.
pub(super) fn has_any(options: &GenerationOptions) -> bool {
    options.repetition_penalty != 1.0 || options.constraints != Constraints::default()
}

/// Adjusts the scores of the token that follows `sequence`.
pub(super) fn apply(scores: &mut [f32], sequence: &Sequence, options: &GenerationOptions) {
    let (rules, tokens) = (&options.constraints, &sequence.tokens[..]);
    let new_count = sequence.new_tokens().len();
    penalize(scores, tokens, options.repetition_penalty);

    let ngrams =
        (rules.no_repeat_ngram_size > 0).then(|| tokens.windows(rules.no_repeat_ngram_size));
    let words = rules.bad_words_ids.iter().map(Vec::as_slice);
    for word in ngrams.into_iter().flatten().chain(words) {
        if let Some((last, start)) = word.split_last()
            && tokens.ends_with(start)
        {
            set(scores, &[*last], FORBIDDEN);
        }
    }
    if tokens.len() < rules.min_length || new_count < rules.min_new_tokens {
        set(scores, &options.end_tokens, FORBIDDEN);
    }
    let first = rules.forced_bos_token_id.filter(|_| tokens.len() == 1);
    let last = (rules.forced_eos_token_id).filter(|_| tokens.len() + 1 == sequence.limit.0);
    if let Some(forced) = last.or(first) {
        scores.fill(FORBIDDEN);
        set(scores, &[forced], 0.0);
    }
    set(scores, &rules.suppress_tokens, FORBIDDEN);
    if new_count == 0 {
        set(scores, &rules.begin_suppress_tokens, FORBIDDEN);
    }
}

fn penalize(scores: &mut [f32], tokens: &[u32], penalty: f32) {
    if penalty == 1.0 {
        return;
    }
    // All are read before any is written, so a token that occurs twice is penalised once.
    let read = |&token: &u32| Some((token as usize, *scores.get(token as usize)?));
    for (token, score) in Vec::from_iter(tokens.iter().filter_map(read)) {
        scores[token] = match score < 0.0 {
            true => score * penalty,
            false => score / penalty,
        };
    }
}

fn set(scores: &mut [f32], tokens: &[u32], value: f32) {
    for &token in tokens {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FinishReason;

    /// The scores after `tokens`, of which the first is the prompt and there may be 6.
    fn adjusted(tokens: &[u32], options: &GenerationOptions) -> [f32; 4] {
        let sequence = Sequence {
            tokens: tokens.to_vec(),
            prompt_length: 1,
            limit: (6, FinishReason::MaxNewTokens),
        };
        let mut scores = [4.0, -4.0, 2.0, 1.0];
        apply(&mut scores, &sequence, options);
        scores
    }

    #[test]
    fn a_repeated_token_is_penalised_once() {
        let options = GenerationOptions::new().repetition_penalty(2.0);
        assert_eq!(adjusted(&[0, 1, 0, 9], &options), [2.0, -8.0, 2.0, 1.0]);
    }

    #[test]
    fn constraints_leave_these_tokens() {
        for (rules, tokens, expected) in [
            (
                r#"{"suppress_tokens": [1, 9]}"#,
                &[0, 0][..],
                &[0, 2, 3][..],
            ),
            (r#"{"begin_suppress_tokens": [1]}"#, &[0], &[0, 2, 3]),
            (r#"{"begin_suppress_tokens": [1]}"#, &[0, 0], &[0, 1, 2, 3]),
            (
                r#"{"bad_words_ids": [[0], [2, 1], [1, 3], []]}"#,
                &[2],
                &[2, 3],
            ),
            (r#"{"no_repeat_ngram_size": 2}"#, &[1, 2, 1], &[0, 1, 3]),
            (r#"{"min_length": 3}"#, &[0, 0], &[0, 1, 2]),
            (r#"{"min_length": 2}"#, &[0, 0], &[0, 1, 2, 3]),
            (r#"{"min_new_tokens": 2}"#, &[0, 0], &[0, 1, 2]),
            (r#"{"forced_bos_token_id": 1}"#, &[0], &[1]),
            (r#"{"forced_eos_token_id": 2}"#, &[0; 4], &[0, 1, 2, 3]),
            (r#"{"forced_eos_token_id": 2}"#, &[0; 5], &[2]),
        ] {
            let mut options = GenerationOptions::new().end_tokens([3]);
            options.constraints = serde_json::from_str(rules).unwrap();
            assert!(has_any(&options));
            let scores = adjusted(tokens, &options);
            let left = Vec::from_iter((0..4).filter(|&token| scores[token] > FORBIDDEN));
            assert_eq!(left, expected, "{rules} after {tokens:?}");
        }
    }
}
