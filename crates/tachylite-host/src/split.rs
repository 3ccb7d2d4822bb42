//! Cutting strings into pieces, which lie along a new last axis that is as long as the longest row.

use std::sync::Arc;

use tachylite_ir::{HostContext, HostKernel, Result, Tensor, host_function};

use crate::Pattern;

/// ASCII's "start of text" and "end of text".
const MARKS: [&str; 2] = ["\x02", "\x03"];

/// One row for each element of a shape, filled up with `padding`.
fn padded(shape: &[usize], rows: &[Vec<&str>], padding: &str) -> Result<Tensor> {
    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    let pieces = (0..rows.len().saturating_mul(width))
        .map(|place| rows[place / width].get(place % width).unwrap_or(&padding));
    Tensor::from_strings([shape, &[width]].concat(), pieces)
}

/// At most `most` words, the last of which is all the rest.
fn words(text: &str, most: usize) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let parts = rest.split_once(char::is_whitespace);
        let (word, after) = parts
            .filter(|_| words.len() + 1 < most)
            .unwrap_or((rest, ""));
        words.push(word);
        rest = after.trim_start();
    }
    words
}

/// Gives at most `most` pieces of each string, and their number. An empty delimiter stands for any
/// run of white space.
pub fn split_strings(delimiter: String, most: usize) -> Arc<dyn HostKernel> {
    host_function("split_strings", move |inputs, _| {
        let texts = &inputs[0];
        let rows = Vec::from_iter(texts.strings()?.map(|text| {
            match delimiter.is_empty() || text.is_empty() {
                true => words(text, most),
                false => text.splitn(most, &delimiter).collect(),
            }
        }));
        let counts = Vec::from_iter(rows.iter().map(|row| row.len() as i64));
        Ok(vec![
            padded(texts.shape(), &rows, "")?,
            Tensor::new(texts.shape(), counts)?,
        ])
    })
}

/// What a [`Tokenizer`] takes for a token.
pub enum Tokens {
    /// Each character.
    Characters,
    /// Each match of a pattern.
    Matching(Pattern),
    /// What is left when the text is cut at each pattern in turn.
    Between(Vec<Pattern>),
}

/// Cuts texts into tokens.
pub struct Tokenizer {
    /// What the tokens are.
    pub tokens: Tokens,
    /// The fewest characters of a token that is kept: at least 1.
    pub shortest: usize,
    /// Whether each row begins and ends with a control character, unless no row has a token.
    pub has_marks: bool,
    /// What fills up the shorter rows.
    pub padding: String,
}

/// The position after the character that begins at `position`, unless the text ends there.
fn after_character(text: &str, position: usize) -> Option<usize> {
    Some(position + text[position..].chars().next()?.len_utf8())
}

impl Tokenizer {
    fn is_long_enough(&self, token: &str) -> bool {
        token.chars().nth(self.shortest - 1).is_some()
    }

    fn matches<'a>(&self, pattern: &Pattern, text: &'a str) -> Vec<&'a str> {
        let (mut tokens, mut from) = (Vec::new(), Some(0));
        while let Some(found) = from.and_then(|from| pattern.find(text, from)) {
            let token = &text[found.clone()];
            from = if self.is_long_enough(token) {
                tokens.push(token);
                Some(found.end)
            } else {
                after_character(text, found.start)
            };
        }
        tokens
    }

    fn cut<'a>(&self, separator: &Pattern, text: &'a str, tokens: &mut Vec<&'a str>) {
        let mut from = Some(0);
        while let Some(start) = from {
            let found = separator.find(text, start);
            let token = &text[start..found.as_ref().map_or(text.len(), |found| found.start)];
            tokens.extend(self.is_long_enough(token).then_some(token));
            from = found.and_then(|found| match found.is_empty() {
                true => after_character(text, found.end),
                false => Some(found.end),
            });
        }
    }

    fn tokenize<'a>(&self, text: &'a str) -> Vec<&'a str> {
        match &self.tokens {
            Tokens::Characters => text.split_inclusive(|_| true).collect(),
            Tokens::Matching(pattern) => self.matches(pattern, text),
            Tokens::Between(separators) => {
                separators.iter().fold(vec![text], |pieces, separator| {
                    let mut tokens = Vec::with_capacity(pieces.len());
                    for piece in pieces {
                        self.cut(separator, piece, &mut tokens);
                    }
                    tokens
                })
            }
        }
    }
}

impl HostKernel for Tokenizer {
    fn name(&self) -> &str {
        "tokenize"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let rows = (inputs[0].strings()?)
            .map(|text| context.check_cancellation().map(|()| self.tokenize(text)));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        if self.has_marks && !rows.iter().all(Vec::is_empty) {
            for row in &mut rows {
                row.insert(0, MARKS[0]);
                row.push(MARKS[1]);
            }
        }
        Ok(vec![padded(inputs[0].shape(), &rows, &self.padding)?])
    }
}
