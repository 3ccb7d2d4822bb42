"""The benchmarks. `cargo xtask bench NAME` runs the module of that name."""
