//! Autoregressive generation on token ids: greedy, sampled, or by beam search.

mod beams;
mod options;
mod penalties;
mod sampler;

use std::ops::ControlFlow;

use tachylite_ir::{Result, ensure};

pub use self::options::GenerationOptions;
use self::sampler::Sampler;
use crate::Decoder;

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model gave one of its [end tokens](GenerationOptions::end_tokens).
    EndToken,
    /// There are as many tokens as [`GenerationOptions::max_new_tokens`] allows.
    MaxNewTokens,
    /// The sequence is as long as the model's context.
    ContextLength,
    /// The caller's callback ended it.
    Stopped,
}

impl FinishReason {
    /// Its name in snake case, such as `end_token`.
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken => "end_token",
            Self::MaxNewTokens => "max_new_tokens",
            Self::ContextLength => "context_length",
            Self::Stopped => "stopped",
        }
    }
}

/// The tokens that a model added to a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The new tokens, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// Why there are no more.
    pub finish_reason: FinishReason,
}

/// A prompt and the tokens that have been added to it.
#[derive(Clone)]
struct Sequence {
    tokens: Vec<u32>,
    prompt_length: usize,
    /// The most tokens that there may be, the prompt's included, and why.
    limit: (usize, FinishReason),
}

impl Sequence {
    fn new(decoder: &Decoder, prompt: &[u32], options: &GenerationOptions) -> Result<Self> {
        let (length, position) = (prompt.len(), decoder.position());
        check_prompt_length(length, decoder.context_length())?;
        ensure!(
            position < length,
            InvalidInput,
            "the decoder has {position} tokens already, so a prompt of {length} adds none"
        );
        let context = decoder.context_length().unwrap_or(usize::MAX);
        let limit = match (options.max_new_tokens).map(|count| length.saturating_add(count)) {
            Some(wanted) if wanted <= context => (wanted, FinishReason::MaxNewTokens),
            _ => (context, FinishReason::ContextLength),
        };
        Ok(Self {
            tokens: prompt.to_vec(),
            prompt_length: length,
            limit,
        })
    }

    fn new_tokens(&self) -> &[u32] {
        &self.tokens[self.prompt_length..]
    }

    /// A decoder that has the start of the sequence, and the tokens that it is to be fed.
    fn step<'a>(
        &'a self,
        decoder: &'a mut Decoder,
        options: &GenerationOptions,
    ) -> Result<(&'a mut Decoder, &'a [u32])> {
        if options.crosses_rope_switch(decoder.position(), self.tokens.len()) {
            decoder.truncate(0)?;
        }
        let unseen = &self.tokens[decoder.position()..];
        Ok((decoder, unseen))
    }

    /// Appends a token, and says why if that is the last.
    fn push(&mut self, token: u32, options: &GenerationOptions) -> Option<FinishReason> {
        self.tokens.push(token);
        match options.end_tokens.contains(&token) {
            true => Some(FinishReason::EndToken),
            false => (self.tokens.len() == self.limit.0).then_some(self.limit.1),
        }
    }

    fn complete(&self, finish_reason: FinishReason) -> Completion {
        Completion {
            tokens: self.new_tokens().to_vec(),
            finish_reason,
        }
    }
}

pub(crate) fn check_prompt_length(length: usize, context_length: Option<usize>) -> Result<()> {
    let context = context_length.unwrap_or(usize::MAX);
    ensure!(length > 0, InvalidInput, "the prompt has no tokens");
    ensure!(
        length < context,
        InvalidInput,
        "a prompt of {length} tokens leaves no room for a reply in the model's context of {context}"
    );
    Ok(())
}

impl Decoder {
    /// Continues a prompt, and calls `on_token` with each new token. The call may end generation.
    ///
    /// `prompt` is the whole sequence, which begins with the tokens that the decoder already has.
    /// Afterwards, even after an error, the decoder has the first [`position`](Self::position)
    /// tokens of the prompt and its continuation. Beam search reports its tokens when it has ended.
    ///
    /// ```
    /// use std::ops::ControlFlow;
    /// use tachylite::{Decoder, GenerationOptions, Session};
    ///
    /// // This model predicts the last digit of the sum of the tokens so far.
    /// let mut decoder = Decoder::new(&Session::load("examples/digits.onnx")?)?;
    /// let options = GenerationOptions::new().end_tokens([8]);
    /// let completion = decoder.generate(&[1, 2], &options, |_| ControlFlow::Continue(()))?;
    /// assert_eq!(completion.tokens, [3, 6, 2, 4, 8]);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerationOptions,
        mut on_token: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let prompts = [(self, prompt)];
        Ok(Self::generate_batch(prompts, options, |_, token| on_token(token))?.remove(0))
    }

    /// As [`generate`](Self::generate) for several decoders of one session, which share each step
    /// and leave the batch as they end. `on_token` also gets the number of the prompt.
    pub fn generate_batch<'a>(
        prompts: impl IntoIterator<Item = (&'a mut Self, &'a [u32])>,
        options: &GenerationOptions,
        mut on_token: impl FnMut(usize, u32) -> ControlFlow<()>,
    ) -> Result<Vec<Completion>> {
        options.check()?;
        let start = |(number, (decoder, prompt)): (usize, (&'a mut Self, _))| {
            Ok(Member {
                number,
                sequence: Sequence::new(decoder, prompt, options)?,
                sampler: Sampler::new(options.seed, number),
                decoder,
            })
        };
        let batch = prompts.into_iter().enumerate().map(start);
        let batch = batch.collect::<Result<Vec<_>>>()?;
        if options.beams == 1 {
            return decode(batch, options, &mut on_token);
        }
        let search = |member: Member<'_>| {
            let mut best = beams::search(member.decoder, member.sequence, options)?;
            let stops = |&token: &u32| on_token(member.number, token).is_break();
            if let Some(last) = best.tokens.iter().position(stops)
                && last + 1 < best.tokens.len()
            {
                best.tokens.truncate(last + 1);
                best.finish_reason = FinishReason::Stopped;
            }
            Ok(best)
        };
        batch.into_iter().map(search).collect()
    }
}

/// One sequence of a batch.
struct Member<'a> {
    number: usize,
    decoder: &'a mut Decoder,
    sequence: Sequence,
    sampler: Sampler,
}

/// Adds a token to every sequence in each step, until all have ended.
fn decode(
    mut batch: Vec<Member<'_>>,
    options: &GenerationOptions,
    on_token: &mut dyn FnMut(usize, u32) -> ControlFlow<()>,
) -> Result<Vec<Completion>> {
    let mut completions = vec![None; batch.len()];
    while !batch.is_empty() {
        let tokens = next_tokens(&mut batch, options)?;
        for (member, token) in batch.iter_mut().zip(tokens) {
            let end = member.sequence.push(token, options);
            let is_stopped = on_token(member.number, token).is_break();
            let end = end.or(is_stopped.then_some(FinishReason::Stopped));
            completions[member.number] = end.map(|reason| member.sequence.complete(reason));
        }
        batch.retain(|member| completions[member.number].is_none());
    }
    Ok(completions.into_iter().flatten().collect())
}

fn next_tokens(batch: &mut [Member<'_>], options: &GenerationOptions) -> Result<Vec<u32>> {
    let steps = (batch.iter_mut()).map(|member| member.sequence.step(member.decoder, options));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    if !options.is_sampling() && !penalties::has_any(options) {
        return Decoder::feed_batch_greedy(steps);
    }
    let logits = Decoder::feed_batch(steps)?;
    let choose = |(member, mut logits): (&mut Member<'_>, Vec<f32>)| {
        penalties::apply(&mut logits, &member.sequence, options);
        member.sampler.choose(&logits, options)
    };
    batch.iter_mut().zip(logits).map(choose).collect()
}
