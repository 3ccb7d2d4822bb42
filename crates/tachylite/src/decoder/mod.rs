//! Autoregressive decoding over a KV cache: prefill for a prompt, then a decode step for each token.
//!
//! | module | its job |
//! |---|---|
//! | [`interface`] | what the model takes and gives |
//! | [`schedule`] | divides a feed into steps: chunks of a prompt, and batches of single tokens |
//! | [`paged`] | runs a step over the session's pools, with the plan that [`step`] describes |
//! | [`blocks`], [`pools`] | the blocks that sequences lease, and the memory behind them |
//! | [`contiguous`] | runs a step over a `State`, for a model that cannot be paged |

mod blocks;
mod contiguous;
mod interface;
mod paged;
mod pools;
mod prediction;
mod schedule;
mod step;

use std::fmt;
use std::sync::Arc;

use tachylite_ir::{Result, ensure};
use tachylite_target::Cancellation;

use self::interface::Interface;
use self::paged::PagedSequence;
pub(crate) use self::paged::Paging;
pub(crate) use self::prediction::{highest_logit, likeliest_token};
pub(crate) use self::step::PagedStep;
use crate::{KernelProfile, Session, State, Value};

/// One sequence of a language model: it takes tokens, and scores those that may come next.
///
/// It keeps the model's [KV cache](crate::Model::cache_pairs), and fills in the mask and the
/// positions. The decoders of a session keep their caches in one pool of blocks, and can
/// [share a step](Self::feed_batch). A call that fails leaves the sequence as it was.
///
/// ```
/// use tachylite::{Decoder, Session};
///
/// // This model has ten tokens, and predicts the last digit of the sum of those so far.
/// let session = Session::load("examples/digits.onnx")?;
/// let mut decoder = Decoder::new(&session)?;
/// let mut tokens = vec![1, 2];
/// for _ in 0..4 {
///     tokens.push(decoder.feed_greedy(&tokens[decoder.position()..])?);
/// }
/// assert_eq!(tokens, [1, 2, 3, 6, 2, 4]);
/// # Ok::<(), tachylite::Error>(())
/// ```
pub struct Decoder {
    interface: Arc<Interface>,
    cache: Cache,
    position: usize,
    context_length: Option<usize>,
    cancellation: Option<Cancellation>,
}

enum Cache {
    Paged(PagedSequence),
    Contiguous(State),
}

impl Decoder {
    /// Starts an empty sequence. Fails if the model has no KV cache, or has an input that a decoder
    /// cannot fill in.
    pub fn new(session: &Session) -> Result<Self> {
        Self::with_inputs(session, std::iter::empty::<(&str, Value)>())
    }

    /// As [`Decoder::new`], with inputs that are the same in every step, such as an encoder's keys and
    /// values. Each is copied to a target once. It replaces what the decoder would fill in.
    pub fn with_inputs(
        session: &Session,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Self> {
        let owned = |(name, value): (_, _)| (String::from(AsRef::as_ref(&name)), Into::into(value));
        let interface = Interface::new(session, inputs.into_iter().map(owned).collect())?;
        Ok(Self {
            interface: interface.into(),
            cache: Cache::Paged(PagedSequence::new(session.paging())),
            position: 0,
            context_length: None,
            cancellation: None,
        })
    }

    /// The number of tokens in the sequence.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The most tokens that the sequence may have, if that has been set.
    pub fn context_length(&self) -> Option<usize> {
        self.context_length
    }

    /// Makes it an error to feed more than `length` tokens in all.
    pub fn set_context_length(&mut self, length: usize) {
        self.context_length = Some(length);
    }

    /// Makes later calls fail with [`ErrorKind::Cancelled`](crate::ErrorKind) soon after the token is
    /// cancelled. Compiling is not interrupted.
    pub fn set_cancellation(&mut self, cancellation: Option<Cancellation>) {
        self.cancellation = cancellation;
    }

    /// Whether the model has a state of a fixed size, as linear attention does. Such a sequence can be
    /// [truncated](Self::truncate) only to 0, so [fork](Self::fork) it to go back.
    pub fn is_recurrent(&self) -> bool {
        (self.interface.pairing.pairs.iter()).any(|pair| pair.axis.is_none())
    }

    /// Why the model's steps have turned out to be slower than they might be, if they have: its KV cache
    /// could not be paged, or its sequences could not share a step. Results are right either way.
    pub fn slow_path(&self) -> Option<String> {
        self.interface.session.paging().refusal()
    }

    /// Adds tokens to the sequence, and returns the logits of the next one. Feed a whole prompt for
    /// prefill, and then one token for each decode step.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(Self::feed_batch([(self, tokens)])?.swap_remove(0))
    }

    /// As [`Decoder::feed`], but returns the likeliest next token. It is picked where the logits are
    /// computed, so they are not copied. Fails if a logit is NaN or +∞.
    pub fn feed_greedy(&mut self, tokens: &[u32]) -> Result<u32> {
        Ok(Self::feed_batch_greedy([(self, tokens)])?[0])
    }

    /// Feeds several sequences, and returns the logits of each. Those of one session that take one token
    /// share a step, whatever their lengths, so the weights are read once. Any sequences may be given
    /// in each call. If it fails, all are left as they were.
    ///
    /// ```
    /// # use tachylite::{Decoder, Session};
    /// # let session = Session::load("examples/digits.onnx")?;
    /// let mut first = Decoder::new(&session)?;
    /// first.feed(&[1, 2])?;
    /// let mut second = first.fork()?;
    /// let next = Decoder::feed_batch_greedy([(&mut first, &[3][..]), (&mut second, &[4])])?;
    /// assert_eq!(next, [6, 7]);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn feed_batch<'a>(
        feeds: impl IntoIterator<Item = (&'a mut Self, &'a [u32])>,
    ) -> Result<Vec<Vec<f32>>> {
        schedule::feed(feeds.into_iter().collect(), None)
    }

    /// As [`Decoder::feed_batch`], but returns the likeliest next token of each sequence.
    pub fn feed_batch_greedy<'a>(
        feeds: impl IntoIterator<Item = (&'a mut Self, &'a [u32])>,
    ) -> Result<Vec<u32>> {
        schedule::feed(feeds.into_iter().collect(), None)
    }

    /// Times each kernel that [`feed`](Self::feed) would run. The sequence stays as it is.
    pub fn profile(&mut self, tokens: &[u32]) -> Result<Vec<KernelProfile>> {
        Self::profile_batch([(self, tokens)])
    }

    /// Times each kernel that [`feed_batch`](Self::feed_batch) would run. The sequences stay as they are.
    pub fn profile_batch<'a>(
        feeds: impl IntoIterator<Item = (&'a mut Self, &'a [u32])>,
    ) -> Result<Vec<KernelProfile>> {
        let mut profile = Vec::new();
        schedule::feed::<Vec<f32>>(feeds.into_iter().collect(), Some(&mut profile))?;
        Ok(profile)
    }

    /// Another sequence with the same tokens and settings. The two share the blocks of their cache until
    /// one writes to a block, so a fork costs little. To reorder beams, fork some and drop the others.
    pub fn fork(&self) -> Result<Self> {
        Ok(Self {
            interface: self.interface.clone(),
            cache: match &self.cache {
                Cache::Paged(sequence) => Cache::Paged(sequence.clone()),
                Cache::Contiguous(state) => Cache::Contiguous(state.fork()?),
            },
            cancellation: self.cancellation.clone(),
            ..*self
        })
    }

    /// Keeps only the first `length` tokens. A model with a recurrent state can be truncated only
    /// to 0.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        if length >= self.position {
            return Ok(());
        }
        ensure!(
            length == 0 || !self.is_recurrent(),
            InvalidInput,
            "the model has a recurrent state, so it can go back only to 0 tokens, not {length}"
        );
        match &mut self.cache {
            Cache::Paged(sequence) => sequence.truncate(length),
            Cache::Contiguous(state) if length == 0 => state.reset(),
            Cache::Contiguous(state) => contiguous::truncate(state, self.position, length)?,
        }
        self.position = length;
        Ok(())
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Decoder"))
            .field("session", &self.interface.session)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}
