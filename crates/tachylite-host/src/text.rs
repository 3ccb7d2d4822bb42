//! Joining strings, changing their case, and dropping stop words.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashSet;
use tachylite_ir::{HostContext, HostKernel, Result, Tensor, host_function};

/// Joins the strings of two tensors of one shape, pair by pair.
pub fn join_strings() -> Arc<dyn HostKernel> {
    host_function("join_strings", |inputs, context| {
        let pairs = inputs[0].strings()?.zip(inputs[1].strings()?);
        let joined = pairs.map(|(left, right)| [left, right].concat());
        Ok(vec![Tensor::from_strings(context.shape(0), joined)?])
    })
}

/// A change of case. Each character becomes one, as with C's `towlower` and `towupper`.
#[derive(Clone, Copy)]
pub enum Case {
    /// None.
    Unchanged,
    /// To small letters.
    Lower,
    /// To capitals.
    Upper,
}

impl Case {
    fn apply(self, text: &str) -> Cow<'_, str> {
        let lower = |letter: char| letter.to_lowercase().next().unwrap_or(letter);
        let upper = |letter: char| {
            let mut capitals = letter.to_uppercase();
            (capitals.next().filter(|_| capitals.len() == 0)).unwrap_or(letter)
        };
        match self {
            Self::Unchanged => text.into(),
            Self::Lower if text.is_ascii() => text.to_ascii_lowercase().into(),
            Self::Upper if text.is_ascii() => text.to_ascii_uppercase().into(),
            Self::Lower => text.chars().map(lower).collect(),
            Self::Upper => text.chars().map(upper).collect(),
        }
    }
}

/// Drops the stop words from one row of strings, and changes the case of the rest. If none is left,
/// the row holds the empty string.
pub struct Normalizer {
    stop_words: HashSet<Box<str>>,
    /// The case in which strings are compared with the stop words.
    compared_in: Case,
    case: Case,
}

impl Normalizer {
    /// A normaliser whose results are in the given case.
    pub fn new(stop_words: &[String], is_case_sensitive: bool, case: Case) -> Self {
        let compared_in = match is_case_sensitive || stop_words.is_empty() {
            true => Case::Unchanged,
            false => Case::Lower,
        };
        let stop_words = stop_words.iter().map(|word| compared_in.apply(word).into());
        Self {
            stop_words: stop_words.collect(),
            compared_in,
            case,
        }
    }
}

impl HostKernel for Normalizer {
    fn name(&self) -> &str {
        "normalize_strings"
    }

    fn run(&self, inputs: &[Tensor], _: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let is_kept = |text: &&str| !self.stop_words.contains(&*self.compared_in.apply(text));
        let mut kept = Vec::from_iter(inputs[0].strings()?.filter(is_kept));
        kept.resize(kept.len().max(1), "");
        let mut shape = inputs[0].shape().to_vec();
        shape.pop();
        shape.push(kept.len());
        let changed = kept.into_iter().map(|text| self.case.apply(text));
        Ok(vec![Tensor::from_strings(shape, changed)?])
    }
}
