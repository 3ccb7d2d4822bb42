//! Text for people: messages, figures and tables.
//!
//! Names come from models, so their control characters are escaped before a terminal sees them.

use std::fmt::Display;
use std::io::{self, Write};

use tachylite::{Session, TargetInfo, Tensor};

/// Writes a labelled message to standard error.
pub fn tell(label: &str, message: impl Display) {
    let lines: Vec<_> = message.to_string().lines().map(printable).collect();
    // If standard error is closed there is nowhere left to say so.
    let _ = writeln!(io::stderr(), "{label}: {}", lines.join("\n"));
}

pub fn printable(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        if letter.is_control() {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// A tensor's type as the IR spells it: `f32[1, 1000]`.
pub fn type_of(tensor: &Tensor) -> String {
    format!("{}{:?}", tensor.dtype(), tensor.shape())
}

/// A session's targets with their devices.
pub fn targets_of(session: &Session) -> String {
    let describe = |target: &TargetInfo| format!("{} ({})", target.name, target.description);
    let targets: Vec<String> = session.targets().iter().map(describe).collect();
    targets.join(", ")
}

/// About four significant digits; whole numbers are exact.
pub fn figure(value: f64) -> String {
    let magnitude = value.abs();
    if !value.is_finite() || (value.fract() == 0.0 && magnitude < 1e15) {
        format!("{value}")
    } else if (1e-3..1e6).contains(&magnitude) {
        let decimals = (3.0 - magnitude.log10().floor()).max(0.0) as usize;
        format!("{value:.decimals$}")
    } else {
        format!("{value:.3e}")
    }
}

/// Writes rows in columns. Those that `flush_right` picks are aligned as numbers.
pub fn table(
    out: &mut dyn Write,
    rows: impl IntoIterator<Item = Vec<String>>,
    flush_right: impl Fn(usize) -> bool,
) -> io::Result<()> {
    let escape = |row: Vec<String>| row.iter().map(|cell| printable(cell)).collect();
    let rows: Vec<Vec<String>> = rows.into_iter().map(escape).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            // Beyond this a cell juts out, instead of pushing every row off the screen.
            const WIDEST_COLUMN: usize = 100;
            *width = cell.chars().count().clamp(*width, WIDEST_COLUMN);
        }
    }
    for row in &rows {
        let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
            if flush_right(column) {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            }
        };
        let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(pad).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_four_digits() {
        let figures = [
            0.0,
            0.012_345_6,
            -1.234_56,
            1234.56,
            8_589_934_593.0,
            1.5e-7,
            f64::NAN,
        ];
        let expected = [
            "0",
            "0.01235",
            "-1.235",
            "1235",
            "8589934593",
            "1.500e-7",
            "NaN",
        ];
        assert_eq!(figures.map(figure), expected);
    }

    #[test]
    fn names_cannot_drive_the_terminal() {
        let rows = [["é\u{1b}[2J", "1"], ["a\nb", "10"]];
        let mut out = Vec::new();
        table(
            &mut out,
            rows.map(|row| row.map(String::from).into()),
            |column| column == 1,
        )
        .unwrap();
        assert_eq!(
            String::from_utf8(out).unwrap(),
            "é\\u{1b}[2J   1\na\\nb        10\n"
        );
    }
}
