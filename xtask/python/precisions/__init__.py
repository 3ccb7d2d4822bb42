"""The parts of `cargo xtask bench precision`."""
