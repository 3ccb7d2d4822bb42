//! The state of printing, and the pieces that every part of the grammar uses.

use std::collections::HashMap;
use std::fmt::{self, Display};

use super::parser::is_word_character;
use crate::{Constant, Module};

pub(crate) struct Printer<'a> {
    out: &'a mut dyn fmt::Write,
    /// Whether to print everything that parsing back needs.
    pub is_complete: bool,
    /// The label of each module printed so far, by its address.
    pub labels: HashMap<*const Module, String>,
    /// The constants that are written as `$N`.
    pub numbered: HashMap<Constant, usize>,
    indentation: usize,
}

impl<'a> Printer<'a> {
    pub fn new(formatter: &'a mut fmt::Formatter<'_>) -> Self {
        Self {
            is_complete: formatter.alternate(),
            out: formatter,
            labels: HashMap::new(),
            numbered: HashMap::new(),
            indentation: 0,
        }
    }

    /// Makes `write!` work on a printer.
    pub fn write_fmt(&mut self, arguments: fmt::Arguments<'_>) -> fmt::Result {
        self.out.write_fmt(arguments)
    }

    /// Starts a line.
    pub fn line(&mut self) -> fmt::Result {
        write!(self, "\n{:1$}", "", 2 * self.indentation)
    }

    /// Prints `key=value`, unless the value is the default.
    pub fn unless_default<T: Display + PartialEq>(
        &mut self,
        key: &str,
        value: T,
        default: T,
    ) -> fmt::Result {
        match value == default {
            true => Ok(()),
            false => write!(self, " {key}={value}"),
        }
    }

    /// Prints braces around indented lines.
    pub fn block(&mut self, lines: impl FnOnce(&mut Self) -> fmt::Result) -> fmt::Result {
        write!(self, " {{")?;
        self.indentation += 1;
        lines(self)?;
        self.indentation -= 1;
        self.line()?;
        write!(self, "}}")
    }
}

/// The items with commas between them.
pub(super) fn joined(items: impl IntoIterator<Item: Display> + Clone) -> impl Display {
    fmt::from_fn(move |formatter| {
        for (position, item) in items.clone().into_iter().enumerate() {
            let separator = if position == 0 { "" } else { ", " };
            write!(formatter, "{separator}{item}")?;
        }
        Ok(())
    })
}

/// Any text as one token: bare if it is a word, and else quoted.
pub(super) fn name(text: &str) -> String {
    match !text.is_empty() && text.chars().all(is_word_character) {
        true => text.to_owned(),
        false => format!("{text:?}"),
    }
}
