//! Regular expressions in RE2's syntax, on lazy DFAs. A search takes linear time.

use std::error::Error;
use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input, MatchKind};
use tachylite_ir::{HostContext, HostKernel, Result, Tensor, error};

/// A pattern of RE2 in Rust's syntax. In RE2 `\w`, `\d`, `\s` and `\b` know only ASCII, classes have no
/// nesting or set operations, and `\Q` quotes up to `\E`.
fn translated(pattern: &str) -> String {
    let literal = |character: char| format!(r"\x{{{:x}}}", u32::from(character));
    let (mut result, mut rest, mut is_in_class) = (String::new(), pattern.chars(), false);
    while let Some(character) = rest.next() {
        let ahead = rest.as_str();
        match character {
            '\\' => match rest.next() {
                Some('w') => result += "[[:word:]]",
                Some('W') => result += "[[:^word:]]",
                Some('d') => result += "[0-9]",
                Some('D') => result += "[^0-9]",
                Some('s') => result += r"[\t\n\f\r ]",
                Some('S') => result += r"[^\t\n\f\r ]",
                Some('b') => result += r"(?-u:\b)",
                Some('B') => result += r"(?-u:\B)",
                Some('Q') => {
                    let (quoted, after) = ahead[1..].split_once(r"\E").unwrap_or((&ahead[1..], ""));
                    result.extend(quoted.chars().map(literal));
                    rest = after.chars();
                }
                Some(mark) if mark.is_ascii_punctuation() => result += &literal(mark),
                other => result.extend([character].into_iter().chain(other)),
            },
            '[' if !is_in_class => {
                // A bracket does not close a class that has no member yet.
                let members = ahead.strip_prefix('^').unwrap_or(ahead);
                rest = members.strip_prefix(']').unwrap_or(members).chars();
                result.extend(["[", &ahead[..ahead.len() - rest.as_str().len()]]);
                is_in_class = true;
            }
            '[' if let Some((name, after)) = named_class(ahead) => {
                result.extend(["[:", name, ":]"]);
                rest = after.chars();
            }
            '[' | '^' | '&' | '~' if is_in_class => result += &literal(character),
            '-' if is_in_class && result.ends_with(['[', '^', '-']) => result += &literal('-'),
            _ => {
                is_in_class &= character != ']';
                result.push(character);
            }
        }
    }
    result
}

/// The name in `:alpha:]`, and what follows.
fn named_class(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix(':')?;
    let after =
        text.trim_start_matches(|letter: char| letter.is_ascii_lowercase() || letter == '^');
    Some((&text[..text.len() - after.len()], after.strip_prefix(":]")?))
}

fn compile(pattern: &str, kind: MatchKind) -> Result<Regex> {
    let mut builder = Regex::builder();
    let built = builder.configure(Regex::config().match_kind(kind));
    built.build(&translated(pattern)).map_err(|failure| {
        let cause = failure.source().unwrap_or(&failure).to_string();
        // The lines before the last show the pattern as it was translated.
        let cause = cause.lines().last().unwrap_or_default();
        let cause = cause.trim_start_matches("error: ");
        error!(Unsupported, "the pattern {pattern:?}: {cause}")
    })
}

/// The end of the longest match that begins at `start`, for a regex that reports all its matches.
fn longest_at(regex: &Regex, text: &str, start: usize) -> Option<usize> {
    let input = Input::new(text).range(start..).anchored(Anchored::Yes);
    regex.search_half(&input).map(|end| end.offset())
}

/// A regular expression that finds the leftmost longest match, as in POSIX.
pub struct Pattern {
    leftmost: Regex,
    longest: Regex,
}

impl Pattern {
    /// Compiles a pattern.
    pub fn new(pattern: &str) -> Result<Self> {
        Ok(Self {
            leftmost: compile(pattern, MatchKind::LeftmostFirst)?,
            longest: compile(pattern, MatchKind::All)?,
        })
    }

    /// The first match that begins at `from` or later.
    pub(crate) fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        let start = self.leftmost.find(Input::new(text).range(from..))?.start();
        Some(start..longest_at(&self.longest, text, start)?)
    }
}

/// Says of each string whether all of it matches a pattern.
pub struct FullMatch(Regex);

impl FullMatch {
    /// Compiles a pattern.
    pub fn new(pattern: &str) -> Result<Self> {
        compile(pattern, MatchKind::All).map(Self)
    }
}

impl HostKernel for FullMatch {
    fn name(&self) -> &str {
        "full_match"
    }

    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
        let matches = inputs[0].strings()?.map(|text| {
            context.check_cancellation()?;
            Ok(longest_at(&self.0, text, 0) == Some(text.len()))
        });
        let matches = matches.collect::<Result<Vec<_>>>()?;
        Ok(vec![Tensor::new(context.shape(0), matches)?])
    }
}
