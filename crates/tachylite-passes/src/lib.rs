//! Tachylite's optimisation passes.
