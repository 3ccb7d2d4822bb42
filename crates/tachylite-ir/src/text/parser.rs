//! The state of parsing, and the tokens that every part of the grammar uses.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Constant, Error, ExpandedSize, Module, Result, error};

/// How deeply dims, constants, kernels and modules may nest. Code that walks them recurses, so this
/// bounds its stack; real models stay under ten.
pub(super) const MAX_DEPTH: usize = 48;

pub(super) fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

pub(crate) struct Parser<'a> {
    text: &'a str,
    /// What is left to read. It never starts with a space or a comment.
    rest: &'a str,
    depth: usize,
    /// The modules read so far, by name and number, with how deeply others nest in each.
    pub modules: HashMap<(String, usize), (Arc<Module>, usize)>,
    /// How deeply modules nest in the one being read.
    pub module_depth: usize,
    /// The constants that `$N` stands for.
    pub numbered: Vec<Constant>,
    /// The modules and the numbers of the constants that have been used.
    pub used_modules: HashSet<*const Module>,
    pub used_constants: HashSet<usize>,
    pub expanded_size: ExpandedSize,
}

/// A place in the text, as the text that follows it.
#[derive(Clone, Copy)]
pub(crate) struct Mark<'a>(&'a str);

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut parser = Self {
            text,
            rest: text,
            depth: 0,
            modules: HashMap::new(),
            module_depth: 0,
            numbered: Vec::new(),
            used_modules: HashSet::new(),
            used_constants: HashSet::new(),
            expanded_size: ExpandedSize::default(),
        };
        parser.advance(0);
        parser
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start();
        while self.rest.starts_with("//") {
            self.rest = (self.rest.split_once('\n')).map_or("", |(_, rest)| rest.trim_start());
        }
        token
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn mark(&self) -> Mark<'a> {
        Mark(self.rest)
    }

    pub fn rewind(&mut self, mark: Mark<'a>) {
        self.rest = mark.0;
    }

    /// Puts a line and column in front of an error.
    pub fn locate(&self, mark: Mark<'a>, error: Error) -> Error {
        let before = &self.text[..self.text.len() - mark.0.len()];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        error.context(format_args!("line {line}, column {column}"))
    }

    pub fn error(&self, mark: Mark<'a>, message: impl Display) -> Error {
        self.locate(mark, error!(InvalidModel, "{message}"))
    }

    /// The error for text at `mark` that is not what the grammar wants there.
    pub fn expected(&self, mark: Mark<'a>, wanted: impl Display) -> Error {
        /// Enough of the text to recognise it by.
        const SHOWN: usize = 24;
        let found = mark.0.chars().take_while(|c| !c.is_whitespace());
        match found.take(SHOWN).collect::<String>() {
            found if found.is_empty() => self.error(mark, format!("expected {wanted} at the end")),
            found => self.error(mark, format!("expected {wanted}, not {found:?}")),
        }
    }

    /// Whether the next token is this punctuation or this whole word.
    pub fn sees(&self, token: &str) -> bool {
        self.rest.strip_prefix(token).is_some_and(|after| {
            !(token.ends_with(is_word_character) && after.starts_with(is_word_character))
        })
    }

    /// Reads a token if it is next.
    pub fn eat(&mut self, token: &str) -> bool {
        let is_next = self.sees(token);
        if is_next {
            self.advance(token.len());
        }
        is_next
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        match self.eat(token) {
            true => Ok(()),
            false => Err(self.expected(self.mark(), format_args!("`{token}`"))),
        }
    }

    /// Reads the longest run of the given characters, which may be empty.
    pub fn run(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.advance(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()))
    }

    /// Reads a word that `meaning` accepts.
    pub fn word<T>(
        &mut self,
        wanted: &str,
        meaning: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<T> {
        let mark = self.mark();
        let word = Some(self.run(is_word_character)).filter(|word| !word.is_empty());
        (word.and_then(meaning)).ok_or_else(|| self.expected(mark, wanted))
    }

    /// Reads the name of one of the options.
    pub fn choice<T: Copy>(&mut self, options: &[(&str, T)]) -> Result<T> {
        let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
        self.word(&format!("one of {}", names.join(", ")), |word| {
            let option = options.iter().find(|(name, _)| *name == word);
            option.map(|(_, value)| *value)
        })
    }

    pub fn integer<T: FromStr>(&mut self) -> Result<T> {
        let mark = self.mark();
        let sign = if self.eat("-") { "-" } else { "" };
        let digits = self.run(is_word_character);
        (format!("{sign}{digits}").parse()).map_err(|_| self.expected(mark, "an integer in range"))
    }

    /// Reads quoted text with Rust's escapes.
    pub fn string(&mut self) -> Result<String> {
        let mark = self.mark();
        let unquoted = self.rest.strip_prefix('"').and_then(unescape);
        let (text, rest) = unquoted.ok_or_else(|| self.expected(mark, "a quoted string"))?;
        self.advance(self.rest.len() - rest.len());
        Ok(text)
    }

    /// Reads a word or a quoted string.
    pub fn name(&mut self) -> Result<String> {
        match self.sees("\"") {
            true => self.string(),
            false => self.word("a name", |word| Some(word.to_owned())),
        }
    }

    /// Reads one or more items with commas between them.
    pub fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Reads any number of items between two brackets.
    pub fn enclosed<T>(
        &mut self,
        [open, close]: [&str; 2],
        item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let items = match self.sees(close) {
            true => Vec::new(),
            false => self.separated(item)?,
        };
        self.expect(close)?;
        Ok(items)
    }

    /// Reads `[item, ..]`.
    pub fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.enclosed(["[", "]"], item)
    }

    /// Reads `key=`, ready for the value.
    pub fn key(&mut self, key: &str) -> Result<&mut Self> {
        self.expect(key)?;
        self.expect("=")?;
        Ok(self)
    }

    /// Reads `key=value` if it is next.
    pub fn optional<T>(
        &mut self,
        key: &str,
        value: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.sees(key).then(|| value(self.key(key)?)).transpose()
    }

    /// Reads a part of the grammar that may contain itself.
    pub fn nested<T>(&mut self, part: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(self.error(self.mark(), "the text nests too deeply"));
        }
        self.depth += 1;
        let result = part(self);
        self.depth -= 1;
        result
    }
}

/// The text up to the closing quote, and what follows that.
fn unescape(quoted: &str) -> Option<(String, &str)> {
    let (mut text, mut characters) = (String::new(), quoted.chars());
    loop {
        text.push(match characters.next()? {
            '"' => return Some((text, characters.as_str())),
            '\\' => match characters.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                '0' => '\0',
                'u' => {
                    let (digits, rest) = characters.as_str().strip_prefix('{')?.split_once('}')?;
                    characters = rest.chars();
                    char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
                }
                escaped @ ('\\' | '"' | '\'') => escaped,
                _ => return None,
            },
            plain => plain,
        });
    }
}
