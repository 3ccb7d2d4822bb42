//! Dims as text, such as `2*s0*s1 + div(s2 + 1, 2) - 3`.

use std::fmt;

use super::{Atom, Dim, Symbol};

impl fmt::Display for Symbol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "s{}", self.0)
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(formatter, "{symbol}"),
            Self::Quotient(left, right) => write!(formatter, "div({left}, {right})"),
            Self::Min(left, right) => write!(formatter, "min({left}, {right})"),
            Self::Max(left, right) => write!(formatter, "max({left}, {right})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.as_constant() {
            return write!(formatter, "{value}");
        }
        if self.is_too_long() {
            return formatter.write_str("(too long)");
        }
        for (position, term) in self.terms().iter().enumerate() {
            formatter.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = term.coefficient.unsigned_abs();
            let mut separator = "";
            if magnitude != 1 || term.factors.is_empty() {
                write!(formatter, "{magnitude}")?;
                separator = "*";
            }
            for factor in &term.factors {
                write!(formatter, "{separator}{factor}")?;
                separator = "*";
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
