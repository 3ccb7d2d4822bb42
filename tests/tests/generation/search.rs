//! Greedy decoding, sampling, batches and beam search, on token ids.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use tachylite::ErrorKind::InvalidInput;
use tachylite::{Completion, Decoder, FinishReason, GenerationOptions, Model, Session, Target};
use tachylite_tests::only;

use crate::{assert_fails, best_of, go_on, greedy, logits_after, recurrent, with_cache};

fn session(file: Vec<u8>) -> Session {
    Session::new(
        Model::from_bytes(file).unwrap(),
        &only(&Target::cpu().threads(1)),
    )
    .unwrap()
}

fn generate(session: &Session, prompt: &[u32], options: &GenerationOptions) -> Completion {
    let mut decoder = Decoder::new(session).unwrap();
    decoder.generate(prompt, options, go_on).unwrap()
}

fn up_to(count: usize) -> GenerationOptions {
    GenerationOptions::new()
        .end_tokens([0])
        .max_new_tokens(count)
}

#[test]
fn sequences_leave_a_batch_as_they_end() {
    let session = session(with_cache());
    let prompts = [&[3][..], &[4, 5, 6], &[7, 7], &[5], &[6, 6, 6, 3]];
    let mut decoders = prompts.map(|_| Decoder::new(&session).unwrap());
    decoders[1].feed(&[4]).unwrap();
    let mut streamed = prompts.map(|_| Vec::new());
    let completions =
        Decoder::generate_batch(decoders.iter_mut().zip(prompts), &up_to(6), |n, token| {
            streamed[n].push(token);
            ControlFlow::Continue(())
        });
    assert_eq!(streamed, prompts.map(|prompt| greedy(prompt, 6)));
    let mut reasons = BTreeSet::new();
    for (number, completion) in completions.unwrap().into_iter().enumerate() {
        assert_eq!(completion.tokens, streamed[number]);
        let length = prompts[number].len() + completion.tokens.len();
        assert_eq!(decoders[number].position(), length - 1);
        reasons.insert(completion.finish_reason.name());
    }
    assert_eq!(reasons, ["end_token", "max_new_tokens"].into());
}

#[test]
fn the_context_or_the_caller_ends_a_sequence() {
    let mut decoder = Decoder::new(&session(with_cache())).unwrap();
    let options = GenerationOptions::new();
    decoder.set_context_length(5);
    for (prompt, words) in [(&[3; 5][..], "leaves no room"), (&[], "no tokens")] {
        assert_fails(
            decoder.generate(prompt, &options, go_on),
            InvalidInput,
            words,
        );
    }
    let full = decoder.generate(&[3, 4], &options, go_on).unwrap();
    assert_eq!(
        (full.tokens.len(), full.finish_reason),
        (3, FinishReason::ContextLength)
    );
    assert_fails(
        decoder.generate(&[3, 4], &options, go_on),
        InvalidInput,
        "adds none",
    );

    for beams in [1, 2] {
        decoder.truncate(0).unwrap();
        let options = options.clone().beams(beams);
        let cut = decoder
            .generate(&[3, 4], &options, |_| ControlFlow::Break(()))
            .unwrap();
        assert_eq!(
            (cut.tokens.len(), cut.finish_reason),
            (1, FinishReason::Stopped)
        );
    }
}

#[test]
fn a_seed_gives_the_same_tokens_alone_and_in_a_batch() {
    let session = session(with_cache());
    let options = GenerationOptions::new().max_new_tokens(12).top_p(0.95);
    let alone = [5, 6].map(|seed| generate(&session, &[3], &options.clone().seed(seed)));
    assert_ne!(alone[0], alone[1]);
    let mut decoders = alone.each_ref().map(|_| Decoder::new(&session).unwrap());
    let prompts = decoders.iter_mut().map(|decoder| (decoder, &[3][..]));
    let batch = Decoder::generate_batch(prompts, &options.seed(5), |_, token| go_on(token));
    assert_eq!(batch.unwrap(), alone);

    for options in [up_to(9).top_k(1), up_to(9).temperature(0.0).top_p(0.9)] {
        assert_eq!(generate(&session, &[3], &options).tokens, greedy(&[3], 9));
    }
}

#[test]
fn greedy_decoding_heeds_the_repetition_penalty() {
    let prompt = [4, 5, 6, 7];
    let mut tokens = prompt.to_vec();
    for _ in 0..8 {
        let mut logits = logits_after(&tokens);
        for &token in BTreeSet::from_iter(&tokens) {
            let logit = &mut logits[token as usize];
            *logit = f32::min(*logit * 8.0, *logit / 8.0);
        }
        tokens.push(best_of(logits));
    }
    let (session, options) = (
        session(with_cache()),
        GenerationOptions::new().max_new_tokens(8),
    );
    assert_ne!(generate(&session, &prompt, &options).tokens, tokens[4..]);
    let options = options.repetition_penalty(8.0);
    assert_eq!(generate(&session, &prompt, &options).tokens, tokens[4..]);
}

/// Every continuation that ends, or has `count` tokens, with its log probability.
fn all_continuations(prompt: &[u32], count: usize) -> Vec<(Vec<u32>, f32)> {
    let logits = logits_after(prompt);
    let log_total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    let mut all = Vec::new();
    for (token, logit) in (0..).zip(logits) {
        let rests = match token == 0 || count == 1 {
            true => vec![(Vec::new(), 0.0)],
            false => all_continuations(&[prompt, &[token]].concat(), count - 1),
        };
        let whole = |(rest, score): (Vec<_>, f32)| {
            ([vec![token], rest].concat(), score + logit - log_total)
        };
        all.extend(rests.into_iter().map(whole));
    }
    all
}

#[test]
fn enough_beams_find_the_best_of_all_sequences() {
    for session in [session(with_cache()), session(recurrent())] {
        let mut winners = BTreeSet::new();
        for exponent in [-1.0, 0.0, 1.0] {
            let rank =
                |(tokens, score): &(Vec<u32>, f32)| score / (tokens.len() as f32).powf(exponent);
            let all = all_continuations(&[4, 4], 3).into_iter();
            let (best, _) = all.max_by(|a, b| rank(a).total_cmp(&rank(b))).unwrap();
            let options = up_to(3).beams(64).length_penalty(exponent);
            assert_eq!(generate(&session, &[4, 4], &options).tokens, best);
            winners.insert(best);
        }
        assert!(winners.len() > 1, "the length penalty should matter here");
    }
}

#[test]
fn settings_out_of_range_are_refused() {
    let options = GenerationOptions::new;
    for (options, words) in [
        (options().temperature(-1.0), "temperature"),
        (options().top_p(f32::NAN), "top-p"),
        (options().min_p(1.5), "min-p"),
        (options().repetition_penalty(0.0), "repetition"),
        (options().beams(0), "beams"),
        (options().beams(2).top_k(5), "cannot sample"),
        (options().max_new_tokens(0), "new tokens"),
    ] {
        assert_fails(options.check(), InvalidInput, words);
    }
}
