//! Divides a feed into steps: chunked prefill for each prompt, and a batch for the single tokens.

use std::sync::Arc;

use tachylite_ir::{ErrorKind, Result, Stage, ensure};

use super::blocks::Lease;
use super::interface::{Step, StepArgument};
use super::prediction::Prediction;
use super::{Cache, Decoder, contiguous, paged};
use crate::execute::Context;
use crate::{KernelProfile, State};

/// The most tokens in a step of prefill, which bounds its memory. A GPU needs more to fill its matmuls.
const CHUNK_ON_HOST: usize = 512;
const CHUNK_ON_DEVICE: usize = 2048;

/// Positions and slots are `i32`s.
const LONGEST_SEQUENCE: usize = 1 << 30;

type Feed<'a> = (&'a mut Decoder, &'a [u32]);

/// Feeds every sequence, or none. A feed that is profiled is undone.
pub(super) fn feed<P: Prediction>(
    mut feeds: Vec<Feed<'_>>,
    mut profile: Option<&mut Vec<KernelProfile>>,
) -> Result<Vec<P>> {
    for (decoder, tokens) in &feeds {
        decoder.interface.check_tokens(tokens)?;
        let (position, count) = (decoder.position, tokens.len());
        let limit = decoder
            .context_length
            .unwrap_or(usize::MAX)
            .min(LONGEST_SEQUENCE);
        ensure!(
            position + count <= limit,
            InvalidInput,
            "the context has room for {limit} tokens, but {count} more after {position} make {}",
            position + count
        );
    }
    loop {
        for (decoder, _) in &mut feeds {
            decoder.leave_pools_if_refused()?;
        }
        let checkpoints = Vec::from_iter(feeds.iter().map(|(decoder, _)| decoder.checkpoint()));
        let outcome = run_all(&mut feeds, &mut profile);
        if !matches!(outcome, Ok(Some(_))) || profile.is_some() {
            for ((decoder, _), checkpoint) in feeds.iter_mut().zip(checkpoints) {
                decoder.restore(checkpoint);
            }
        }
        if let Some(predictions) = outcome? {
            return Ok(predictions);
        }
    }
}

/// Gives `None` as soon as a model turns out not to be pageable.
fn run_all<P: Prediction>(
    feeds: &mut [Feed<'_>],
    profile: &mut Option<&mut Vec<KernelProfile>>,
) -> Result<Option<Vec<P>>> {
    let mut predictions = Vec::new();
    for batch in batches(feeds)? {
        let (numbers, mut batch): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let interface = batch[0].0.interface.clone();
        let cancellation = batch[0].0.cancellation.clone();
        let mut context = match profile {
            Some(_) => Context::profiling(interface.session.counters()),
            None => Context::new(interface.session.counters()),
        };
        // A step of single tokens is short, so only one sequence's token can stop it midway.
        context.cancellation = cancellation.as_ref();
        let mut others = batch
            .iter()
            .filter_map(|(decoder, _)| decoder.cancellation.as_ref());
        others.try_for_each(|cancellation| cancellation.check())?;

        let results = match run_together(&mut batch, &context)? {
            None => (batch
                .iter_mut()
                .map(|(decoder, tokens)| decoder.run_in_chunks(tokens, &context)))
            .collect::<Result<_>>()?,
            together => together,
        };
        let Some(results) = results else {
            return Ok(None);
        };
        predictions.extend(numbers.into_iter().zip(results));
        if let Some(profile) = profile {
            profile.extend(context.into_profile());
        }
    }
    predictions.sort_by_key(|&(number, _)| number);
    Ok(Some(
        predictions
            .into_iter()
            .map(|(_, prediction)| prediction)
            .collect(),
    ))
}

/// Feeds with their numbers.
type Batch<'a, 'feed> = Vec<(usize, &'a mut Feed<'feed>)>;

/// Groups the feeds of one token that the same plan would serve. Any other feed is by itself.
fn batches<'a, 'feed>(feeds: &'a mut [Feed<'feed>]) -> Result<Vec<Batch<'a, 'feed>>> {
    let is_alone = feeds.len() == 1;
    let mut batches: Vec<(Option<Arc<Stage>>, Batch<'_, '_>)> = Vec::new();
    for (number, feed) in feeds.iter_mut().enumerate() {
        let (decoder, tokens) = (&*feed.0, feed.1);
        let may_share = !is_alone
            && tokens.len() == 1
            && matches!(decoder.cache, Cache::Paged(_))
            && decoder.interface.session.paging().allows_batches();
        let stage = if may_share {
            decoder.stage(tokens)?
        } else {
            None
        };
        let shared = batches.iter_mut().find(|(other, batch)| {
            Option::zip(stage.as_ref(), other.as_ref())
                .is_some_and(|(own, other)| Arc::ptr_eq(own, other))
                && batch[0].1.0.interface.is_like(&decoder.interface)
        });
        match shared {
            Some((_, batch)) => batch.push((number, feed)),
            None => batches.push((stage, vec![(number, feed)])),
        }
    }
    Ok(batches.into_iter().map(|(_, batch)| batch).collect())
}

/// Runs several sequences in one step, if the model has such a step.
fn run_together<P: Prediction>(
    batch: &mut [&mut Feed<'_>],
    context: &Context<'_>,
) -> Result<Option<Vec<P>>> {
    if batch.len() == 1 {
        return Ok(None);
    }
    let interface = batch[0].0.interface.clone();
    let mut sequences = Vec::new();
    for (decoder, tokens) in batch.iter_mut().map(|feed| &mut **feed) {
        if let Cache::Paged(sequence) = &mut decoder.cache {
            let past = decoder.position;
            sequence.reserve(past + 1);
            sequences.push((sequence, Step { past, tokens }));
        }
    }
    let predictions = paged::run(&interface, &mut sequences, context)?;
    for feed in batch.iter_mut().filter(|_| predictions.is_some()) {
        feed.0.position += 1;
    }
    Ok(predictions)
}

/// What a decoder needs besides its position, to go back to where it was.
enum Checkpoint {
    /// Its blocks need no saving, since a feed only adds to them.
    Paged {
        state_row: Arc<Lease>,
    },
    Contiguous(State),
}

impl Decoder {
    fn checkpoint(&self) -> (usize, Checkpoint) {
        let checkpoint = match &self.cache {
            Cache::Paged(sequence) => Checkpoint::Paged {
                state_row: sequence.state_row.clone(),
            },
            Cache::Contiguous(state) => Checkpoint::Contiguous(state.checkpoint()),
        };
        (self.position, checkpoint)
    }

    fn restore(&mut self, (position, checkpoint): (usize, Checkpoint)) {
        self.position = position;
        match (checkpoint, &mut self.cache) {
            (Checkpoint::Paged { state_row }, Cache::Paged(sequence)) => {
                sequence.truncate(position);
                sequence.state_row = state_row;
            }
            (Checkpoint::Contiguous(state), cache) => *cache = Cache::Contiguous(state),
            (Checkpoint::Paged { .. }, Cache::Contiguous(_)) => {}
        }
    }

    /// Moves the sequence into a state, if its model has turned out not to be pageable.
    fn leave_pools_if_refused(&mut self) -> Result<()> {
        if let Cache::Paged(sequence) = &self.cache
            && !self.interface.session.paging().allows_paging()
        {
            self.cache = Cache::Contiguous(sequence.to_state(&self.interface, self.position)?);
        }
        Ok(())
    }

    /// Gives `None` if a step cannot be paged.
    fn run_in_chunks<P: Prediction>(
        &mut self,
        mut tokens: &[u32],
        context: &Context<'_>,
    ) -> Result<Option<P>> {
        let (start, all, mut length) = (self.position, tokens, None);
        loop {
            if length.is_none() && self.refuses_several(tokens) {
                self.truncate(start)?;
                (tokens, length) = (all, Some(if start == 0 { all.len() } else { 1 }));
            }
            if let Cache::Paged(sequence) = &mut self.cache {
                sequence.reserve(self.position + tokens.len());
            }
            let (chunk, rest) =
                tokens.split_at(length.map_or_else(|| self.chunk_length(tokens), Ok)?);
            let (interface, step) = (&self.interface, self.step(chunk));
            let prediction = match &mut self.cache {
                Cache::Paged(sequence) => paged::run(interface, &mut [(sequence, step)], context)?
                    .and_then(|mut predictions| predictions.pop()),
                Cache::Contiguous(state) => Some(contiguous::run(interface, state, step, context)?),
            };
            self.position += chunk.len();
            if rest.is_empty() || prediction.is_none() {
                return Ok(prediction);
            }
            tokens = rest;
        }
    }

    fn step<'a>(&self, tokens: &'a [u32]) -> Step<'a> {
        let past = self.position;
        Step { past, tokens }
    }

    fn arguments(&self, tokens: &[u32]) -> Result<Vec<StepArgument>> {
        let (interface, step) = (&self.interface, self.step(tokens));
        match &self.cache {
            Cache::Paged(sequence) => sequence.arguments(interface, step),
            Cache::Contiguous(state) => interface.arguments(step, |number| state.shape(number)),
        }
    }

    /// The optimised model that would take these tokens next, if its guards need no state's elements.
    fn stage(&self, tokens: &[u32]) -> Result<Option<Arc<Stage>>> {
        match (self.interface.session.engine()).stage(&self.arguments(tokens)?) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            outcome => Ok(Some(outcome?.0)),
        }
    }

    /// Whether the model cannot take even two of the tokens now. Some exports make a mask that fits only a
    /// whole prompt, or a single token after it.
    fn refuses_several(&self, tokens: &[u32]) -> bool {
        self.position > 0
            && tokens.len() > 1
            && self.interface.fixed_length().is_none()
            && self.stage(tokens).is_err()
            && self.stage(&tokens[..2]).is_err()
    }

    /// How many of the tokens the next step takes.
    ///
    /// A model may treat every token of a long prompt differently, as Phi's long rotary scaling does. So a
    /// chunk must be long enough to pass the guards that all the tokens at once would pass. A model that
    /// is not causal takes them all.
    fn chunk_length(&self, tokens: &[u32]) -> Result<usize> {
        if let Some(length @ 1..) = self.interface.fixed_length() {
            return Ok(length.min(tokens.len()));
        }
        let mut length = match self.interface.session.engine().has_device() {
            true => CHUNK_ON_DEVICE,
            false => CHUNK_ON_HOST,
        };
        if tokens.len() > length
            && let Some(stage) = self.stage(tokens)?
            && (self.interface.session.paging()).is_causal(&stage, &self.interface.roles)
        {
            while length < tokens.len()
                && (stage.signature.bind(&self.arguments(&tokens[..length])?)?).is_none()
            {
                length *= 2;
            }
            return Ok(length.min(tokens.len()));
        }
        Ok(tokens.len())
    }
}
