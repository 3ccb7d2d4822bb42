//! Sequences of a small language model: batches, forks, long prompts and failures.

use anyhow::Result;
use fastrand::Rng;
use insta::assert_snapshot;
use tachylite::{Cancellation, Decoder, ErrorKind, Session, Target};
use tachylite_tests::language_model::{Oracle, Values, language_model, tokens};
use tachylite_tests::{gpu, only, targets};

/// A decoder and the oracle, at the same place.
struct Sequence(Decoder, Oracle);

impl Sequence {
    fn new(values: Values, target: &Target) -> Result<(Self, Session)> {
        let model = language_model(values);
        let session = Session::new(&model, &only(target))?;
        Ok((Self(Decoder::new(&session)?, Oracle::new(&model)?), session))
    }

    fn fork(&self) -> Result<Self> {
        Ok(Self(self.0.fork()?, self.1.clone()))
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.1.check(tokens, self.0.feed(tokens)?)
    }
}

/// Sequences fork, join and leave at random, while those that are there take their steps together.
fn shuffle_sequences(values: Values, target: &Target) -> Result<Option<String>> {
    let (empty, session) = Sequence::new(values, target)?;
    let (mut random, mut sequences) = (Rng::with_seed(2), vec![empty.fork()?, empty.fork()?]);
    for (sequence, length) in sequences.iter_mut().zip([58, 125]) {
        sequence.feed(&tokens(length, 0))?;
    }
    for round in 0..24 {
        let chosen = random.usize(..sequences.len());
        match round % 4 {
            1 if sequences.len() > 3 => drop(sequences.swap_remove(chosen)),
            2 if round % 8 == 2 => sequences.push(empty.fork()?),
            _ => sequences.push(sequences[chosen].fork()?),
        }
        let mut feed = |sequence: &Sequence| match sequence.0.position() {
            0 => tokens(3, random.u64(..)),
            _ => tokens(1, random.u64(..)),
        };
        let feeds = Vec::from_iter(sequences.iter().map(&mut feed));
        let decoders = sequences.iter_mut().map(|sequence| &mut sequence.0);
        let rows = Decoder::feed_batch(decoders.zip(feeds.iter().map(Vec::as_slice)))?;
        for ((sequence, tokens), logits) in sequences.iter_mut().zip(&feeds).zip(rows) {
            sequence.1.check(tokens, logits)?;
        }
    }
    assert!(
        session
            .plans()
            .iter()
            .all(|plan| plan.fallbacks().is_empty())
    );
    Ok(empty.0.slow_path())
}

#[test]
fn sequences_of_different_lengths_share_steps_and_blocks() -> Result<()> {
    for target in [targets(), vec![Target::reference()]].concat() {
        for values in [Values::Plain, Values::Recurrent] {
            assert_eq!(shuffle_sequences(values, &target)?, None, "{target}");
        }
    }
    Ok(())
}

#[test]
fn sequences_on_both_sides_of_a_switch_keep_to_their_own_on_cpu() -> Result<()> {
    for values in [Values::SwitchByShape(64), Values::SwitchByData(64)] {
        assert_eq!(shuffle_sequences(values, &Target::cpu())?, None);
    }
    Ok(())
}

#[test]
fn sequences_leave_the_pools_when_a_step_cannot_be_paged_one_driver() -> Result<()> {
    for target in targets() {
        let reason = shuffle_sequences(Values::ReadsCacheAfter(130), &target)?;
        assert_eq!(
            reason.as_deref(),
            Some("the KV cache is not paged: \"past_value\" is read by more than attention")
        );
    }
    Ok(())
}

#[test]
fn a_batch_runs_the_kernels_of_one_sequence_on_cpu() -> Result<()> {
    let (mut first, _) = Sequence::new(Values::Plain, &Target::cpu())?;
    let mut others = [first.fork()?, first.fork()?, first.fork()?];
    first.feed(&[1, 2])?;
    for (sequence, length) in others.iter_mut().zip([3, 70, 200]) {
        sequence.feed(&tokens(length, 0))?;
    }
    let attentions = |kernels: Vec<tachylite::KernelProfile>| {
        (kernels
            .iter()
            .filter(|kernel| kernel.name.contains("attention")))
        .count()
    };
    let batch = others
        .iter_mut()
        .map(|sequence| (&mut sequence.0, &[5][..]));
    assert_eq!(attentions(Decoder::profile_batch(batch)?), 1);
    assert_eq!(attentions(first.0.profile(&tokens(1300, 0))?), 3);
    others[1].feed(&[6])?;
    first.feed(&[6])
}

#[test]
fn a_long_prompt_gives_what_one_run_gives_on_cpu() -> Result<()> {
    let switches = [Values::SwitchByShape(600), Values::SwitchByData(600)];
    for values in [Values::Plain, Values::Recurrent]
        .into_iter()
        .chain(switches)
    {
        let (mut sequence, _) = Sequence::new(values, &Target::cpu())?;
        sequence.feed(&tokens(1537, 0))?;
        sequence.feed(&[1])?;
    }
    Ok(())
}

#[test]
fn one_plan_and_one_binding_serve_every_token_one_driver() -> Result<()> {
    for target in targets() {
        let (mut sequence, session) = Sequence::new(Values::Plain, &target)?;
        sequence.feed(&tokens(60, 0))?;
        for token in tokens(10, 1) {
            let logits = sequence.1.feed(&[token])?;
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            assert!(highest - logits[sequence.0.feed_greedy(&[token])? as usize] < 1e-4);
        }
        let plans = session.plans();
        assert_eq!(plans.len(), 2);
        // The past length is the model's first symbol.
        assert!(!plans[1].to_string().contains("[s0"), "{}", plans[1]);
    }
    Ok(())
}

#[test]
fn a_sequence_goes_back_without_disturbing_its_fork() -> Result<()> {
    for target in targets() {
        let (mut sequence, _) = Sequence::new(Values::Plain, &target)?;
        sequence.feed(&tokens(30, 0))?;
        let earlier = sequence.1.clone();
        sequence.feed(&tokens(100, 1))?;
        let mut fork = sequence.fork()?;
        sequence.0.truncate(30)?;
        sequence.1 = earlier;
        sequence.feed(&tokens(100, 2))?;
        fork.feed(&[1])?;
    }
    Ok(())
}

#[test]
fn a_failed_feed_leaves_every_sequence_usable() -> Result<()> {
    let on_cpu =
        [Values::Recurrent, Values::ReadsCacheAfter(0)].map(|values| (values, Target::cpu()));
    for (values, target) in on_cpu
        .into_iter()
        .chain(gpu().map(|gpu| (Values::Recurrent, gpu)))
    {
        let (mut sequence, _) = Sequence::new(values, &target)?;
        sequence.feed(&tokens(5, 0))?;
        let mut other = sequence.fork()?;
        // The first sequence's step and several chunks succeed, before a token is found to be unknown.
        let long = tokens(if target.is_gpu() { 3 } else { 1100 }, 1);
        let long = [&long[..], &[1000]].concat();
        let feeds = [(&mut sequence.0, &[1][..]), (&mut other.0, &long)];
        let error = Decoder::feed_batch(feeds).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_eq!([sequence.0.position(), other.0.position()], [5, 5]);
        sequence.feed(&[2])?;
        other.feed(&[3, 4])?;
    }
    Ok(())
}

#[test]
fn limits_are_named_on_cpu() -> Result<()> {
    let (mut sequence, session) = Sequence::new(Values::Recurrent, &Target::cpu())?;
    sequence.0.set_context_length(8);
    sequence.feed(&tokens(6, 0))?;
    let (mut cancelled, cancellation) = (sequence.fork()?, Cancellation::new());
    cancellation.cancel();
    cancelled.0.set_cancellation(Some(cancellation));
    let errors = [
        sequence.0.feed(&[1, 2, 3]).map(drop),
        sequence.0.feed(&[]).map(drop),
        sequence.0.truncate(2),
        cancelled.0.feed(&[1]).map(drop),
        Decoder::with_inputs(&session, [("past_key", tachylite::Tensor::scalar(1))]).map(drop),
    ];
    assert_snapshot!(errors.map(|error| error.unwrap_err().to_string()).join("\n"), @r#"
    the context has room for 8 tokens, but 3 more after 6 make 9
    there are no tokens to feed
    the model has a recurrent state, so it can go back only to 0 tokens, not 2
    the run was cancelled
    there is no input "past_key"; the inputs are "input_ids", "position_ids"
    "#);
    cancelled.0.set_cancellation(None);
    cancelled.feed(&[3])?;
    sequence.feed(&[1, 2])
}

#[test]
fn threads_share_the_pools_on_cpu() -> Result<()> {
    let (empty, _) = Sequence::new(Values::Recurrent, &Target::cpu())?;
    let run = |seed: u64| {
        let mut sequence = empty.fork()?;
        sequence.feed(&tokens(50 + 200 * seed as usize, seed))?;
        (tokens(20, seed).chunks(1)).try_for_each(|token| sequence.feed(token))
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|seed| scope.spawn(move || run(seed)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}
