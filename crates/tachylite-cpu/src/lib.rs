//! Tachylite's CPU target.
