//! Generates `docs/operators.md`.

use std::fs;
use std::path::{Path, PathBuf};

use tachylite::{gpus, onnx};

use crate::{Outcome, Test};

fn path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/operators.md")
}

fn row(operator: &str, outcomes: &[(&Test, Outcome)]) -> String {
    let own = outcomes
        .iter()
        .filter(|(test, _)| test.operators == operator);
    let tests = if own.clone().any(|(_, outcome)| outcome.is_pass()) {
        Vec::from_iter(own)
    } else {
        let uses = |test: &Test| test.operators.split(',').any(|used| used == operator);
        outcomes.iter().filter(|(test, _)| uses(test)).collect()
    };
    let passed = tests
        .iter()
        .filter(|(_, outcome)| outcome.is_pass())
        .count();
    let on_gpu = tests
        .iter()
        .filter(|(_, outcome)| *outcome == Outcome::Passed)
        .count();
    let targets = match on_gpu {
        _ if passed == 0 => String::new(),
        0 => "CPU".into(),
        _ if on_gpu == passed => "CPU, GPU".into(),
        _ => format!("CPU, GPU in {on_gpu} of those"),
    };
    format!(
        "| `{operator}` | {passed} of {} | {targets} |\n",
        tests.len()
    )
}

pub fn write(outcomes: &[(&Test, Outcome)]) {
    let device = &gpus().unwrap()[0].name;
    let heading = format!(
        "# ONNX operators

These are all the supported operators. [ONNX models](onnx.md#limits) lists the forms of them that are refused.
`TACHYLITE_BLESS=1 cargo xtask test` generates this page.

An operator's tests are its node tests in `onnx`, and the project's own comparisons with onnxruntime. They ran with
`--target gpu,cpu` on {device}.

\"GPU\" means that no test fell back to the CPU. A test falls back if it needs an `f64` function that Vulkan lacks,
or an element type that the device lacks. Whatever the target, operators on sequences and shapes are evaluated while
compiling, and [host kernels](onnx.md#strings-and-look-up-tables) run on the host. The node tests of random operators
fail because they expect NumPy's numbers.

| operator | tests passed | runs on |
|---|---|---|
"
    );
    let rows = onnx::operators().map(|operator| row(operator, outcomes));
    fs::write(path(), heading + &String::from_iter(rows)).unwrap();
}

#[test]
fn the_page_lists_every_operator() {
    let page = fs::read_to_string(path()).unwrap();
    let listed = page
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(onnx::operators()));
}
