//! `tachylite decode`

use std::io::Write;
use std::path::Path;

use crate::{DENSE, Outcome, on_case, tachylite};

#[test]
fn decoding_gives_the_recorded_tokens() {
    let Some(folder) = std::env::var_os("TACHYLITE_DECODERS") else {
        // The harness would hide `eprintln!`.
        let notice = "\n!!!! SKIPPING a decoder, which `cargo xtask test` writes\n";
        return std::io::stderr().write_all(notice.as_bytes()).unwrap();
    };
    let listing = std::fs::read_to_string(Path::new(&folder).join("merged.txt")).unwrap();
    let [model, prompt, tokens] = listing.lines().collect::<Vec<_>>()[..] else {
        panic!("{listing}");
    };
    let (prompt, tokens) = (prompt.replace(' ', ","), tokens.replace(' ', ","));
    let mut command = tachylite(&["decode", model, "--target=cpu", "--prompt", &prompt]);
    assert!(command.succeeds().report.contains(&tokens));

    let timed = command.args(["--seconds=0", "--profile", "--json"]);
    let report = timed.succeeds().json();
    assert_eq!(report["tokens"].to_string(), format!("[{tokens}]"));
    assert_eq!(report["plans"], 2);
    assert!(report["token_ms"].as_f64().unwrap() > 0.0);
    assert!(report["kernels"].to_string().contains("attention"));
}

#[test]
fn decoding_needs_a_cache_and_a_prompt() {
    on_case("decode", DENSE, "--target=cpu --prompt=1").fails(1, "the model has no cache");
    on_case("decode", DENSE, "").fails(2, "--prompt");
}
