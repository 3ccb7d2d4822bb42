//! The `tachylite` command, run as a user or a script would run it.

mod cache;
mod compile;
mod decode;
mod generate;
mod hub;
#[cfg(target_os = "linux")]
mod loading;
mod log;
mod precision;
mod reports;
mod run;

use std::path::{Path, PathBuf};
use std::process::Command;

use tachylite_vulkan::testing::has_device as has_gpu;

/// Gives `relu(x w + b)`, for `x: f32[3, 8]`.
const DENSE: &str = "file_domain_spelt_ai_onnx_in_opset_import";
/// Takes `ids: i64[batch, sequence]`.
const ATTENTION: &str = "dynamic_batch_and_sequence_self_attention";

/// The model of one of the small cases.
fn case(name: &str) -> PathBuf {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases");
    cases.join(name).join("model.onnx")
}

fn tachylite(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tachylite"));
    command.args(arguments).env_remove("TACHYLITE_LOG");
    command
}

/// `verb` on a case, from within its folder. `options` are split at spaces.
fn on_case(verb: &str, name: &str, options: &str) -> Command {
    let mut command = tachylite(&[verb, "model.onnx"]);
    command.args(options.split_whitespace());
    command.current_dir(case(name).parent().unwrap());
    command
}

/// Hides every Vulkan driver from `command`.
fn without_vulkan(command: &mut Command) -> &mut Command {
    let nothing = Path::new(env!("CARGO_MANIFEST_DIR")).join("no-such-driver.json");
    command
        .env("VK_DRIVER_FILES", &nothing)
        .env("VK_ICD_FILENAMES", &nothing)
}

struct Printed {
    report: String,
    notes: String,
}

impl Printed {
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.report).unwrap()
    }
}

trait Outcome {
    fn exits(&mut self, code: i32) -> Printed;

    #[track_caller]
    fn succeeds(&mut self) -> Printed {
        self.exits(0)
    }

    #[track_caller]
    fn fails(&mut self, code: i32, message: &str) {
        let notes = self.exits(code).notes;
        assert!(notes.contains(message), "{message:?} is not in {notes:?}");
    }
}

impl Outcome for Command {
    #[track_caller]
    fn exits(&mut self, code: i32) -> Printed {
        let output = self.output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            output.status.code(),
            Some(code),
            "{self:?}\n{report}{notes}"
        );
        Printed { report, notes }
    }
}
