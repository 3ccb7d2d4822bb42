//! `TACHYLITE_LOG`

use crate::{DENSE, Outcome, on_case};

#[test]
fn debug_shows_each_step_of_compiling_in_order() {
    let mut command = on_case("run", DENSE, "--target cpu");
    let log = command.env("TACHYLITE_LOG", "debug").succeeds().notes;
    let mut lines = log.lines();
    for (step, is_timed) in [
        ("loaded \"model.onnx\"", true),
        ("plan cache miss for (f32[3, 8])", false),
        ("specialised", true),
        ("pass simplify", true),
        ("optimised", true),
        ("placed", true),
        ("region_0 on cpu", false),
        ("pass make-kernels", true),
        ("lowered", true),
        ("plan cache hit", false),
        ("bound", true),
    ] {
        let found = lines.any(|line| line.contains(step) && line.ends_with("s)") == is_timed);
        assert!(found, "{step:?} is not in its place in:\n{log}");
    }
}

#[test]
fn an_unknown_level_is_wrong_usage() {
    let mut command = on_case("run", DENSE, "--target cpu");
    command.env("TACHYLITE_LOG", "").succeeds();
    (command.env("TACHYLITE_LOG", "loud")).fails(2, "one of off, error, warn, info, debug, trace");
}
