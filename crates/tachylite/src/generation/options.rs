//! The settings of generation, which have the meanings and defaults of transformers' `GenerationConfig`.

use tachylite_ir::{Result, ensure};

/// Each beam takes a row of logits and a KV cache.
const MOST_BEAMS: usize = 256;

/// How tokens are chosen, and when generation ends. They are checked when generation starts.
///
/// Decoding is greedy by default. Setting the temperature, top-k, top-p or min-p turns sampling on,
/// and they apply in that order.
///
/// ```
/// let options = tachylite::GenerationOptions::new()
///     .temperature(0.7)
///     .top_p(0.9)
///     .seed(1)
///     .max_new_tokens(200);
/// ```
#[derive(Clone, Debug)]
pub struct GenerationOptions {
    pub(crate) samples: bool,
    pub(crate) temperature: f32,
    pub(crate) top_k: usize,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    pub(crate) seed: Option<u64>,
    pub(crate) repetition_penalty: f32,
    pub(crate) max_new_tokens: Option<usize>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) beams: usize,
    pub(crate) length_penalty: f32,
    pub(crate) early_stopping: bool,
    pub(crate) constraints: Constraints,
    /// A model with LongRoPE rotates every key in another way once its sequence is longer than this.
    pub(crate) rope_switch: Option<usize>,
}

/// The tokens that a model's generation config forbids or demands, under its names.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Constraints {
    pub suppress_tokens: Vec<u32>,
    /// Forbidden as the first new token.
    pub begin_suppress_tokens: Vec<u32>,
    /// Forbidden sequences.
    pub bad_words_ids: Vec<Vec<u32>>,
    pub no_repeat_ngram_size: usize,
    /// End tokens are forbidden until there are so many tokens in all, and so many new ones.
    pub min_length: usize,
    pub min_new_tokens: usize,
    /// The second token of the sequence, and the last that there is room for.
    pub forced_bos_token_id: Option<u32>,
    pub forced_eos_token_id: Option<u32>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            samples: false,
            temperature: 1.0,
            top_k: 50,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            repetition_penalty: 1.0,
            max_new_tokens: None,
            end_tokens: Vec::new(),
            beams: 1,
            length_penalty: 1.0,
            early_stopping: false,
            constraints: Constraints::default(),
            rope_switch: None,
        }
    }
}

impl GenerationOptions {
    /// Greedy decoding with no end tokens, up to the decoder's context length.
    pub fn new() -> Self {
        Self::default()
    }

    /// Samples from the logits divided by this. 0 means greedy decoding, whatever else is set.
    #[must_use]
    pub fn temperature(mut self, temperature: f32) -> Self {
        (self.samples, self.temperature) = (true, temperature);
        self
    }

    /// Samples from this many of the likeliest tokens, or from all if it is 0. The default is 50.
    #[must_use]
    pub fn top_k(mut self, count: usize) -> Self {
        (self.samples, self.top_k) = (true, count);
        self
    }

    /// Samples from the fewest likeliest tokens whose probabilities add up to this.
    #[must_use]
    pub fn top_p(mut self, probability: f32) -> Self {
        (self.samples, self.top_p) = (true, probability);
        self
    }

    /// Samples from the tokens that have at least this share of the likeliest one's probability.
    #[must_use]
    pub fn min_p(mut self, share: f32) -> Self {
        (self.samples, self.min_p) = (true, share);
        self
    }

    /// Makes sampling repeatable. Prompt N of a batch is sampled as it would be alone with `seed + N`.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Divides the positive logits of the tokens in the sequence by this, and multiplies the
    /// negative ones. Above 1 it discourages repetition.
    #[must_use]
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.repetition_penalty = penalty;
        self
    }

    /// The most tokens to add.
    #[must_use]
    pub fn max_new_tokens(mut self, count: usize) -> Self {
        self.max_new_tokens = Some(count);
        self
    }

    /// The tokens that end a sequence.
    #[must_use]
    pub fn end_tokens(mut self, tokens: impl IntoIterator<Item = u32>) -> Self {
        self.end_tokens = tokens.into_iter().collect();
        self
    }

    /// Searches with this many beams, up to 256. More than 1 turns sampling off.
    #[must_use]
    pub fn beams(mut self, count: usize) -> Self {
        self.samples &= count <= 1;
        self.beams = count;
        self
    }

    /// Beam search ranks a finished sequence by its log probability, divided by the number of its
    /// new tokens to this power. The default is 1, and more favours longer sequences.
    #[must_use]
    pub fn length_penalty(mut self, exponent: f32) -> Self {
        self.length_penalty = exponent;
        self
    }

    /// Whether beam search ends once as many sequences have finished as there are beams. By default
    /// it goes on while the best beam outranks one of them.
    #[must_use]
    pub fn early_stopping(mut self, enabled: bool) -> Self {
        self.early_stopping = enabled;
        self
    }

    pub(crate) fn is_sampling(&self) -> bool {
        self.samples && self.temperature > 0.0
    }

    /// Whether the KV cache of a sequence of one length is of no use at the other.
    pub(crate) fn crosses_rope_switch(&self, from: usize, to: usize) -> bool {
        (self.rope_switch).is_some_and(|switch| (from > switch) != (to > switch))
    }

    /// Fails if a setting is out of its range, as generation would.
    pub fn check(&self) -> Result<()> {
        let (share, finite) = (0.0..=1.0, f32::MIN..=f32::MAX);
        let (natural, positive) = (0.0..=f32::MAX, f32::MIN_POSITIVE..=f32::MAX);
        let repetition = self.repetition_penalty;
        for (name, value, range, wanted) in [
            ("the temperature", self.temperature, &natural, "0 or more"),
            ("top-p", self.top_p, &share, "from 0 to 1"),
            ("min-p", self.min_p, &share, "from 0 to 1"),
            ("the repetition penalty", repetition, &positive, "above 0"),
            ("the length penalty", self.length_penalty, &finite, "finite"),
        ] {
            ensure!(
                range.contains(&value),
                InvalidInput,
                "{name} must be {wanted}, not {value}"
            );
        }
        let beams = self.beams;
        ensure!(
            (1..=MOST_BEAMS).contains(&beams),
            InvalidInput,
            "there must be from 1 to {MOST_BEAMS} beams, not {beams}"
        );
        ensure!(
            beams == 1 || !self.is_sampling(),
            InvalidInput,
            "a search with {beams} beams cannot sample: ask for 1 beam, or a temperature of 0"
        );
        ensure!(
            self.max_new_tokens != Some(0),
            InvalidInput,
            "the limit on new tokens must be 1 or more"
        );
        Ok(())
    }
}
