//! `--precision`, with its calibration and its report of layers.

use std::fs;
use std::path::Path;
use std::process::Command;

use tachylite::{Tensor, onnx};
use tempfile::TempDir;

use crate::{ATTENTION, DENSE, Outcome, case, has_gpu, on_case, tachylite};

const GROUPED: &str = "conv2d_grouped_strided_dilated_with_prologue_and_epilogue";
const DEPTHWISE: &str = "conv2d_depthwise_strided_dilated_with_prologue_and_epilogue";

#[test]
fn a_case_s_own_data_sets_calibrate_its_convolutions() {
    // The CPU leaves such small convolutions in floats.
    let targets = ["ref"].into_iter().chain(has_gpu().then_some("gpu"));
    let inputs = [0, 1, 2]
        .map(|k| format!("--input test_data_set_0/input_{k}.pb"))
        .join(" ");
    for (target, case) in targets.flat_map(|target| [(target, GROUPED), (target, DEPTHWISE)]) {
        let options =
            format!("--target {target} --precision int8 --calibration . --tolerance 2e-2 {inputs}");
        let report = on_case("verify", case, &options).succeeds().report;
        assert!(report.contains("100%  Conv"), "{report}");
    }
}

#[test]
fn files_that_are_named_after_inputs_bind_by_name() {
    let folder = TempDir::new().unwrap();
    let sample = folder.path().join("sample");
    fs::create_dir(&sample).unwrap();
    let copy = |position: usize, name: &str| {
        let source = case(GROUPED).with_file_name(format!("test_data_set_0/input_{position}.pb"));
        fs::copy(source, sample.join(name)).unwrap();
    };
    // In the order of their names, the residual would come first.
    copy(0, "first_input.pb");
    copy(1, "second_input.pb");
    copy(2, "residual.pb");
    let mut command = on_case(
        "run",
        GROUPED,
        "--target cpu --precision int8 --calibration",
    );
    command.arg(folder.path()).succeeds();
}

#[test]
fn convolutions_that_are_left_as_they_are_get_a_warning() {
    let printed = on_case("run", GROUPED, "--target cpu --precision int4").succeeds();
    assert!(printed.notes.contains("need int8 and a calibration"));
}

#[test]
fn verify_names_the_layers_with_the_worst_first() {
    let options = "--target ref --precision bf16 --dim sequence=9 --layers 2";
    let report = on_case("verify", ATTENTION, options).succeeds().report;
    let rows = report.lines().skip_while(|line| !line.contains("share"));
    let error = |row: &str| row.split_whitespace().next()?.parse().ok();
    let errors: Vec<f64> = rows.filter_map(error).collect();
    assert!(errors.len() == 2 && errors[0] >= errors[1], "{report}");
}

fn calibrating(folder: &Path) -> Command {
    let mut command = on_case("run", DENSE, "--target cpu --precision int8 --calibration");
    command.arg(folder);
    command
}

#[test]
fn an_equals_sign_in_a_sample_s_path_names_no_input() {
    let folder = TempDir::new().unwrap();
    let samples = folder.path().join("x=1");
    fs::create_dir(&samples).unwrap();
    let tensor = Tensor::new([3, 8], [1.0_f32; 24]).unwrap();
    onnx::write_tensor(samples.join("sample.pb"), "", &tensor).unwrap();
    let mut command = tachylite(&[
        "run",
        "--target=cpu",
        "--precision=int8",
        "--calibration=x=1",
    ]);
    command.arg(case(DENSE)).current_dir(&folder).succeeds();
}

#[test]
fn a_bad_calibration_is_refused_with_the_name_of_its_sample() {
    let folder = TempDir::new().unwrap();
    let (folder, sample) = (folder.path(), folder.path().join("sample.pb"));
    calibrating(&folder.join("missing")).fails(1, "missing");
    calibrating(folder).fails(1, "has no samples");
    fs::write(&sample, "no tensor").unwrap();
    calibrating(folder).fails(1, "sample.pb");
    for (width, element, message) in [(7, 1.0, "sample.pb"), (8, f32::NAN, "infinity or NaN")] {
        let tensor = Tensor::new([3, width], vec![element; 3 * width]).unwrap();
        onnx::write_tensor(&sample, "x", &tensor).unwrap();
        calibrating(folder).fails(1, message);
    }
    on_case("run", DENSE, "--calibration .").fails(1, "is for --precision int8");
}
