//! `tachylite generate`, on a model that predicts the last digit of the sum of the digits so far.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Outcome, tachylite};

/// The model's files. The token 0 ends a reply, and 7 is made of control characters.
pub fn files() -> [(&'static str, Vec<u8>); 3] {
    let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tachylite/examples/digits.onnx");
    let tokens = [
        "0",
        "1",
        "2",
        "3",
        "4",
        "5",
        "6",
        "\u{1b}\u{9b}\t\n",
        "8",
        "9",
    ];
    let tokenizer = json!({
        "model": {"type": "BPE", "vocab": Value::from_iter(tokens.into_iter().zip(0..)), "merges": []},
        "decoder": {"type": "Fuse"},
    });
    let template = "{{ messages | map(attribute='content') | join }}{{ end | default(1) }}";
    let config = json!({"chat_template": template, "eos_token": "0"});
    [
        ("onnx/model.onnx", fs::read(model).unwrap()),
        ("tokenizer.json", tokenizer.to_string().into()),
        ("tokenizer_config.json", config.to_string().into()),
    ]
}

fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("onnx")).unwrap();
    for (name, contents) in files() {
        fs::write(folder.path().join(name), contents).unwrap();
    }
    folder
}

/// `options` are split at spaces.
fn generate(folder: &TempDir, options: &str) -> Command {
    let mut command = tachylite(&["generate", ".", "--target=cpu", "--threads=1"]);
    command.args(options.split_whitespace()).current_dir(folder);
    // The model has no attention, so there is a warning that its cache is not paged.
    command.env("TACHYLITE_LOG", "error");
    command
}

#[test]
fn replies_are_all_that_is_printed() {
    let folder = folder();
    for (options, expected) in [
        ("--prompt=2", "3624\n"),
        ("--prompt=2 --raw", "2486\n"),
        ("--prompt=2 --system=3", "6248\n"),
        (r#"--prompt=2 --template-variables={"end":6}"#, "8624\n"),
        ("--prompt=2 --prompt=4 --prompt=8", "3624\n5\n9862\n"),
        ("--prompt=2 --beams=2", "3624\n"),
        ("--prompt=2 --temperature=9 --min-p=0.95", "3624\n"),
        ("--prompt=6", "\\u{1b}\\u{9b}\t\n486\n"),
    ] {
        let printed = generate(&folder, options)
            .arg("--max-new-tokens=4")
            .succeeds();
        assert_eq!(
            (&*printed.report, &*printed.notes),
            (expected, ""),
            "{options}"
        );
    }
    let printed = generate(&folder, "--prompt=6 --max-new-tokens=2 --json").succeeds();
    assert!(!printed.report.trim_end().contains(char::is_control));
    let text = "\u{1b}\u{9b}\t\n4";
    assert_eq!(
        printed.json(),
        json!({"text": text, "tokens": [7, 4], "finish_reason": "max_new_tokens"})
    );
}

#[test]
fn a_seed_repeats_a_sample() {
    let folder = folder();
    let sample = |seed| {
        let options = format!("--prompt=2 --prompt=2 --top-k=0 --max-new-tokens=9 --seed={seed}");
        generate(&folder, &options).succeeds().report
    };
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(5));
}

#[test]
fn each_line_of_input_is_a_turn() {
    let folder = folder();
    let chat = |options: &str, lines: &str| {
        let path = folder.path().join("lines");
        fs::write(&path, lines).unwrap();
        let mut command = generate(&folder, options);
        command
            .arg("--max-new-tokens=2")
            .stdin(fs::File::open(path).unwrap());
        command
    };
    assert_eq!(
        chat("", "2\r\n\n2\n/clear\n2").succeeds().report,
        "36\n48\n36\n"
    );
    assert_eq!(chat("--raw", "2\n2\n").succeeds().report, "24\n24\n");

    fs::write(folder.path().join("config.json"), r#"{"n_positions": 6}"#).unwrap();
    let printed = chat("", "2\n222\n2\n").exits(1);
    assert_eq!(printed.report, "36\n4\n");
    assert!(printed.notes.contains("context of 6") && printed.notes.contains("cut short"));
}

#[test]
fn an_endless_reply_ends_when_its_reader_has_gone() {
    let folder = folder();
    let mut command = generate(&folder, "--prompt=2");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 4])
        .unwrap();
    assert!(child.wait().unwrap().success());
}

#[cfg(target_os = "linux")]
#[test]
fn ctrl_c_at_a_terminal_stops_a_reply_and_then_the_chat() {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::process::ExitStatusExt;

    use rustix::process::{Pid, Signal, kill_process};
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = fs::File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let folder = folder();
    let mut command = generate(&folder, "");
    command.stdin(ioctl_tiocgptpeer(&keyboard, flags).unwrap());
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut screen = BufReader::new(child.stdout.take().unwrap());
    let interrupt = || kill_process(Pid::from_child(&child), Signal::INT).unwrap();

    keyboard.write_all(b"2\n/clear\n4\n").unwrap();
    screen.read_exact(&mut [0; 4]).unwrap();
    interrupt();
    assert_eq!(screen.lines().nth(1).unwrap().unwrap(), "5");
    interrupt();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
}

#[test]
fn mistakes_are_explained() {
    let folder = folder();
    generate(&folder, "--prompt=2 --top-p=2").fails(1, "top-p must be from 0 to 1");
    generate(&folder, "--prompt=2 --beams=2 --temperature=1").fails(1, "cannot sample");
    generate(&folder, "--prompt=2 --template-variables=1").fails(1, "JSON object");
    generate(&folder, "--language=de").fails(2, "--features");
    let features = crate::case(crate::DENSE).with_file_name("test_data_set_0/input_0.pb");
    (generate(&folder, "--features").arg(features)).fails(1, "takes text, not speech");
}
