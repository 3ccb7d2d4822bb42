//! Tachylite's reference evaluator.
