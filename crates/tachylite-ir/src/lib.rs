//! Tachylite's intermediate representation.
