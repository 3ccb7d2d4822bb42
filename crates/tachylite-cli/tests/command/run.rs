//! `tachylite run`: inputs, outputs, targets, and what is said of bad ones.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use tachylite::{Tensor, onnx};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::{ATTENTION, DENSE, Outcome, case, has_gpu, on_case, tachylite, without_vulkan};

/// Takes `a` and `b`, both `i64[6]`. Its first output is `-7 a - b`, its second `a + b`.
const INTEGERS: &str = "int64_arithmetic_and_comparison_above_32_bits";
/// Gives `tanh(x) + z`, for `x: f32[in.rows, 3]` and `z: f32[dim__2, 3]`.
const TWO_NAMES: &str = "equal_sizes_under_different_dimension_names";

fn npy(code: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': {shape}, }}\n");
    let length = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat()
}

fn six_times(value: i64) -> Vec<u8> {
    npy("<i8", "(6,)", &value.to_le_bytes().repeat(6))
}

fn write_npz(path: &Path, method: CompressionMethod, arrays: [(&str, i64); 2]) {
    let mut archive = ZipWriter::new(File::create(path).unwrap());
    for (name, value) in arrays {
        // NumPy always writes the headers of large files.
        let options = SimpleFileOptions::default()
            .compression_method(method)
            .large_file(true);
        archive.start_file(format!("{name}.npy"), options).unwrap();
        archive.write_all(&six_times(value)).unwrap();
    }
    archive.finish().unwrap();
}

/// A folder to run in, with `7.npy` and `2.npy` in it.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.write("7.npy", six_times(7));
        scratch.write("2.npy", six_times(2));
        scratch
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn tensor(&self, name: &str) -> Tensor {
        onnx::read_tensor(self.0.path().join(name)).unwrap().1
    }

    fn run(&self, name: &str, options: &str) -> std::process::Command {
        let mut command = tachylite(&["run", "--target", "cpu"]);
        command
            .arg(case(name))
            .args(options.split_whitespace())
            .current_dir(&self.0);
        command
    }

    /// `a - b`, which tells the inputs apart.
    fn difference(&self, options: &str) -> i64 {
        self.run(INTEGERS, options)
            .args(["--output-dir=.", "--output-format=pb"])
            .succeeds();
        let [first, sum] = ["output_0.pb", "output_1.pb"]
            .map(|file| self.tensor(file).as_slice::<i64>().unwrap()[0]);
        let a = -(first + sum) / 6;
        a - (sum - a)
    }
}

#[test]
fn writes_the_expected_outputs_on_every_target() {
    let expected = case(ATTENTION).with_file_name("test_data_set_1/output_0.pb");
    let (_, expected) = onnx::read_tensor(expected).unwrap();
    let gpus = if has_gpu() {
        &["gpu", "gpu:0", "gpu,cpu"][..]
    } else {
        &[]
    };
    for target in ["ref", "cpu", "auto"].iter().chain(gpus) {
        let scratch = Scratch::new();
        let options = "--input test_data_set_1/input_0.pb --output-format pb --threads 2";
        on_case("run", ATTENTION, options)
            .args(["--target", target, "--output-dir"])
            .arg(scratch.0.path().join("new/folder"))
            .succeeds();
        let actual = scratch.tensor("new/folder/output_0.pb");
        assert_eq!(actual.shape(), expected.shape());
        for (actual, expected) in actual.to_f64_vec().iter().zip(expected.to_f64_vec()) {
            assert!(
                (actual - expected).abs() <= 1e-5 + 1e-3 * expected.abs(),
                "{target}"
            );
        }
    }
}

#[test]
fn outputs_are_summarised_and_written_as_npy_by_default() {
    let scratch = Scratch::new();
    let printed = scratch
        .run(INTEGERS, "--input 7.npy --input 2.npy --output-dir .")
        .succeeds();
    assert!(printed.report.contains("i64[6]") && printed.report.contains("[9, 9, 9, 9, 9, 9]"));
    assert_eq!(printed.notes, "");
    assert!(
        scratch
            .read("output_1.npy")
            .ends_with(&9_i64.to_le_bytes().repeat(6))
    );
    assert_eq!(scratch.difference("--input output_1.npy --input 2.npy"), 7);
}

#[test]
fn a_failed_write_replaces_no_earlier_output() {
    for format in ["npy", "pb"] {
        let scratch = Scratch::new();
        let first = format!("output_0.{format}");
        scratch.write(&first, "earlier");
        fs::create_dir(scratch.0.path().join(format!("output_1.{format}"))).unwrap();
        let options =
            format!("--input 7.npy --input 2.npy --output-dir . --output-format {format}");
        scratch.run(INTEGERS, &options).fails(1, "cannot write");
        assert_eq!(scratch.read(&first), b"earlier");
        assert_eq!(fs::read_dir(&scratch.0).unwrap().count(), 4);
    }
}

#[test]
fn the_model_is_not_written_over() {
    let (scratch, model) = (Scratch::new(), fs::read(case(DENSE)).unwrap());
    scratch.write("output_0.pb", &model);
    for line in [
        "run output_0.pb --target cpu --output-dir . --output-format pb",
        "perf output_0.pb --target cpu --trace ./output_0.pb",
    ] {
        let mut command = tachylite(&Vec::from_iter(line.split(' ')));
        (command.current_dir(&scratch.0)).fails(1, "one of the model's own files");
        assert_eq!(scratch.read("output_0.pb"), model);
    }
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_earlier_files_whole() {
    for (verb, options, name) in [
        ("run", "--output-dir .", "output_0.npy"),
        ("run", "--output-dir . --output-format pb", "output_0.pb"),
        (
            "perf",
            "--iterations 1 --warm-up 0 --trace trace.json",
            "trace.json",
        ),
    ] {
        let scratch = Scratch::new();
        scratch.write(name, "earlier");
        let script =
            format!(r#"trap '' XFSZ; ulimit -f 0; exec "$0" {verb} "$1" --target cpu {options}"#);
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_tachylite")]);
        (shell.arg(case(DENSE)).current_dir(&scratch.0)).fails(1, "cannot write");
        assert_eq!(scratch.read(name), b"earlier");
        assert_eq!(fs::read_dir(&scratch.0).unwrap().count(), 3);
    }
}

#[cfg(unix)]
#[test]
fn an_output_is_written_through_a_link_and_keeps_its_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let scratch = Scratch::new();
    let [file, link] = ["7.npy", "output_1.npy"].map(|name| scratch.0.path().join(name));
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    symlink("7.npy", &link).unwrap();
    (scratch.run(INTEGERS, "--input 7.npy --input 2.npy --output-dir .")).succeeds();
    assert!(link.is_symlink() && scratch.read("7.npy").ends_with(&9_i64.to_le_bytes()));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_name_from_the_model_is_no_path_and_no_escape_code() {
    let scratch = Scratch::new();
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    // A graph whose input is its output.
    let port = field(1, b"../\x1b[2J");
    let graph = [field(11, &port), field(12, &port)].concat();
    scratch.write("model.onnx", field(7, &graph));
    let mut command = tachylite(&["run", "model.onnx", "--input=7.npy", "--output-dir=out"]);
    let printed = command
        .arg("--target=cpu")
        .current_dir(&scratch.0)
        .succeeds();
    assert!(!(printed.report + &printed.notes).contains('\x1b'));

    let list = |folder| fs::read_dir(scratch.0.path().join(folder)).unwrap();
    let written = list("out").map(|entry| entry.unwrap().file_name());
    assert_eq!(Vec::from_iter(written), ["output_0.npy"]);
    assert_eq!(list(".").count(), 4);
}

#[test]
fn inputs_bind_by_name_and_then_in_order() {
    let scratch = Scratch::new();
    assert_eq!(scratch.difference("--input 7.npy --input 2.npy"), 5);
    assert_eq!(scratch.difference("--input b=7.npy --input a=2.npy"), -5);
    assert_eq!(scratch.difference("--input 7.npy --input a=2.npy"), -5);
    scratch.write("size=9.npy", six_times(9));
    assert_eq!(
        scratch.difference("--input size=9.npy --input b=size=9.npy"),
        0
    );
}

#[test]
fn an_input_with_an_initializer_is_given_by_name_or_not_at_all() {
    let scratch = Scratch::new();
    let listed = "file_initializers_also_listed_as_inputs";
    scratch.write("x.npy", npy("<f4", "(3, 8)", &[0; 96]));
    scratch.write("b.npy", npy("<f4", "(5,)", &4_f32.to_le_bytes().repeat(5)));
    assert_eq!(scratch.run(listed, "--input x.npy").succeeds().notes, "");
    let printed = scratch
        .run(listed, "--input b=b.npy --input x.npy")
        .succeeds();
    assert!(
        printed.report.contains("min 4, max 4"),
        "{}",
        printed.report
    );
    scratch
        .run(listed, "--input x.npy --input b.npy")
        .fails(1, "2 inputs are given");
}

#[test]
fn archives_bind_by_the_names_of_their_arrays() {
    let scratch = Scratch::new();
    let folder = scratch.0.path();
    write_npz(
        &folder.join("named.npz"),
        CompressionMethod::Stored,
        [("b", 1), ("a", 4)],
    );
    write_npz(
        &folder.join("plain.npz"),
        CompressionMethod::Deflated,
        [("arr_0", 1), ("arr_1", 4)],
    );
    assert_eq!(scratch.difference("--input named.npz"), 3);
    assert_eq!(scratch.difference("--input plain.npz"), -3);
    assert_eq!(scratch.difference("--input a=named.npz --input 2.npy"), 2);
    scratch
        .run(INTEGERS, "--input a=plain.npz")
        .fails(1, "no array named \"a\"");
}

#[test]
fn missing_inputs_are_generated_from_a_seed() {
    let scratch = Scratch::new();
    let output = |options: &str| {
        let printed = scratch.run(DENSE, options).arg("--output-dir=.").succeeds();
        assert!(printed.notes.contains("generated input \"x\": f32[3, 8]"));
        scratch.read("output_0.npy")
    };
    assert_eq!(output(""), output(""));
    assert_ne!(output(""), output("--seed 1"));

    let printed = scratch.run(ATTENTION, "--dim sequence=5").succeeds();
    assert!(
        printed.report.contains("f32[1, 5, 12]"),
        "{}",
        printed.report
    );
    let printed = scratch
        .run(TWO_NAMES, "--dim in.rows=4 --dim dim__2=4")
        .succeeds();
    assert!(printed.report.contains("f32[4, 3]"), "{}", printed.report);
}

#[test]
fn a_generated_mask_covers_the_cache_and_the_new_tokens() {
    const DECODER: &str = "mask_covers_cache_and_new_tokens";
    let printed = Scratch::new()
        .run(DECODER, "--dim past=4 --dim sequence=3")
        .succeeds();
    assert!(printed.notes.contains("\"attention_mask\": i64[1, 7]"));
    tachylite(&["perf", "--target", "cpu", "--sweep", "past=2..3"])
        .args(["--seconds", "0", "--warm-up", "0"])
        .arg(case(DECODER))
        .succeeds();
}

#[test]
fn a_bad_input_is_one_message() {
    let scratch = Scratch::new();
    scratch.write("floats.npy", npy("<f4", "(6,)", &[0; 24]));
    scratch.write("short.npy", npy("<i8", "(5,)", &[0; 40]));
    scratch.write("cut.npy", &six_times(1)[..90]);
    scratch.write("text.npy", "1 2 3");
    scratch.write("cut.npz", "PK\x03\x04");
    scratch.write("text.pb", "<html>");
    for (inputs, messages) in [
        ("floats.npy", &["i64[6]", "f32[6]"][..]),
        ("short.npy", &["i64[6]", "i64[5]"]),
        ("cut.npy", &["cut.npy", "48 bytes"]),
        ("text.npy", &["not a valid .npy file"]),
        ("cut.npz", &["not a valid .npz file"]),
        ("text.pb", &["text.pb"]),
        ("absent.npy", &["absent.npy"]),
        (".", &["reading ."]),
        ("c=7.npy", &["no input \"c\"", "\"a\", \"b\""]),
        ("b=7.npy", &["\"b\" is given twice"]),
        ("7.npy --input 7.npy", &["3 inputs are given"]),
    ] {
        let notes = scratch
            .run(INTEGERS, &format!("--input b=2.npy --input {inputs}"))
            .exits(1)
            .notes;
        assert!(
            notes.starts_with("error: ") && notes.lines().count() == 1,
            "{notes}"
        );
        assert!(
            messages.iter().all(|message| notes.contains(message)),
            "{inputs}: {notes}"
        );
    }
}

#[test]
fn options_that_do_not_fit_the_model_are_failures() {
    let scratch = Scratch::new();
    for (options, message) in [
        ("--dim length=3", "length"),
        (
            "--dim batch=1000000 --dim sequence=1000000",
            "larger than 4 GiB",
        ),
        (
            "--dim batch=18446744073709551615 --dim sequence=2",
            "larger than 4 GiB",
        ),
        ("--output-dir 7.npy", "making 7.npy"),
        ("--disable-pass polish", "polish"),
        ("--pin-operator MatMul=gpu", "the targets are cpu"),
        ("--pin-node nowhere=cpu", "nowhere"),
    ] {
        scratch.run(ATTENTION, options).fails(1, message);
    }
}

#[test]
fn a_bad_model_is_one_message() {
    let scratch = Scratch::new();
    let whole = fs::read(case(DENSE)).unwrap();
    scratch.write("empty.onnx", "");
    scratch.write("cut.onnx", &whole[..whole.len() / 2]);
    for verb in ["run", "perf", "verify", "inspect"] {
        for model in ["absent.onnx", "empty.onnx", "cut.onnx", "7.npy", "."] {
            let notes = tachylite(&[verb, model])
                .current_dir(&scratch.0)
                .exits(1)
                .notes;
            assert!(
                notes.starts_with("error: ") && notes.lines().count() == 1,
                "{notes}"
            );
            assert!(notes.contains(model), "{notes}");
        }
    }
}

#[test]
fn a_slip_of_the_pen_is_a_usage_error() {
    for options in [
        "--target tpu",
        "--target gpu:first",
        "--target gpu,",
        "--dim batch",
        "--dim batch=-1",
        "--dim =1",
        "--threads 0",
        "--precision f8",
        "--output-format csv",
        "--weight-budget much",
        "--iterations 3",
    ] {
        on_case("run", DENSE, options).fails(2, options.split(' ').next().unwrap());
    }
    for options in [
        "--iterations 0",
        "--seconds=-1",
        "--seconds nan",
        "--peak-gflops 1",
    ] {
        on_case("perf", DENSE, options).exits(2);
    }
    tachylite(&[]).fails(2, "Usage");
    tachylite(&["run"]).fails(2, "<MODEL>");
}

#[test]
fn without_vulkan_auto_is_the_cpu_and_gpu_is_an_error() {
    let printed = without_vulkan(&mut on_case("run", DENSE, "")).succeeds();
    assert!(
        printed.report.starts_with("ran on cpu"),
        "{}",
        printed.report
    );
    without_vulkan(&mut on_case("run", DENSE, "--target gpu")).fails(1, "Vulkan");
    on_case("run", DENSE, "--target gpu:99").exits(1);
}

#[test]
fn a_classifiers_maps_are_shown_and_written_as_one_table() {
    let (scratch, name) = (Scratch::new(), "classifier_ends_in_zipmap");
    let report = scratch.run(name, "--output-dir=.").succeeds().report;
    assert!(
        report.contains("maps.keys    i64[3]     [3, 5, 8]"),
        "{report}"
    );
    assert!(report.contains("maps.values  f32[4, 3]"), "{report}");
    assert!(
        scratch
            .read("output_1_keys.npy")
            .ends_with(&8_i64.to_le_bytes())
    );
    let values = scratch.read("output_1_values.npy");
    assert!(String::from_utf8_lossy(&values).contains("'shape': (4,3,)"));
}
