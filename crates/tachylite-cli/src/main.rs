//! The `tachylite` command.

fn main() {}
