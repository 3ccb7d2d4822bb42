//! The commands that report on a model or the machine.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tachylite::{Tensor, onnx};
use tempfile::TempDir;

use crate::{ATTENTION, DENSE, Outcome, case, has_gpu, on_case, tachylite, without_vulkan};

const QUICK: &str = "--iterations 7 --warm-up 0";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn perf_reports_latency_and_kernels() {
    let gpus = if has_gpu() {
        &["gpu", "gpu --offload-copy off"][..]
    } else {
        &[]
    };
    for target in ["cpu"].iter().chain(gpus) {
        let options = format!("{QUICK} --json --target {target}");
        let report = on_case("perf", DENSE, &options).succeeds().json();
        assert_eq!(report["iterations"], 7);
        let times = ["min_ms", "median_ms", "p90_ms", "max_ms"].map(|key| number(&report[key]));
        assert!(times[0] > 0.0 && times.is_sorted() && number(&report["compile_ms"]) > 0.0);
        let kernels = report["kernels"].as_array().unwrap();
        let flops: f64 = kernels.iter().map(|kernel| number(&kernel["flops"])).sum();
        assert!(flops >= 2.0 * 3.0 * 8.0 * 5.0, "{report}");

        let memory = &report["gpu_memory"];
        assert_eq!(memory.is_null(), *target == "cpu");
        if !memory.is_null() {
            let [held, weights, activations] =
                ["held_bytes", "weight_bytes", "activation_bytes"].map(|key| number(&memory[key]));
            assert!(weights >= 4.0 * 8.0 * 5.0 && activations > 0.0, "{memory}");
            assert!(held >= weights + activations, "{memory}");
        }
    }

    let options = format!("{QUICK} --target cpu --peak-gflops 100 --peak-gbps 20");
    let table = on_case("perf", DENSE, &options).succeeds().report;
    assert!(
        ["GFLOP/s", "floor", "median", "p99"]
            .iter()
            .all(|word| table.contains(word))
    );
}

#[test]
fn perf_times_new_sizes() {
    let sweep = |sizes| {
        let options = format!("{QUICK} --json --target cpu --sweep {sizes}");
        on_case("perf", ATTENTION, &options)
    };
    let report = sweep("sequence=5..7").succeeds().json();
    let runs = report["new_sizes"].as_array().unwrap();
    assert!(runs.iter().map(|run| &run["size"]).eq(&[5, 6, 7]));
    assert!(runs.iter().all(|run| number(&run["first_ms"]) > 0.0));

    assert!(sweep("length=5..7").exits(1).notes.contains("\"length\""));
    assert!(sweep("sequence=7..5").exits(2).notes.contains("above"));
}

#[test]
fn perf_writes_a_timeline() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("trace.json");
    let options = format!("{QUICK} --json --target cpu --dim sequence=9 --trace");
    let report = on_case("perf", ATTENTION, &options)
        .arg(&file)
        .succeeds()
        .json();

    let trace: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let slices: Vec<_> = events.filter(|event| event["ph"] == "X").collect();
    let kernels = report["kernels"].as_array().unwrap();
    assert!(slices.len() > 1);
    assert!(
        slices
            .iter()
            .map(|slice| &slice["name"])
            .eq(kernels.iter().map(|kernel| &kernel["name"]))
    );
    assert!(slices.iter().map(|slice| number(&slice["ts"])).is_sorted());
}

#[test]
fn verify_passes_what_is_right_and_fails_what_is_not() {
    let sizes = "--dim batch=2 --dim sequence=9";
    let gpus = if has_gpu() {
        &["gpu", "gpu --precision f16"][..]
    } else {
        &[]
    };
    for target in ["cpu"].iter().chain(gpus) {
        let printed =
            on_case("verify", ATTENTION, &format!("{sizes} --target {target}")).succeeds();
        assert!(printed.report.contains("\nok "), "{}", printed.report);
    }
    let too_strict = format!("{sizes} --target ref --precision f16 --tolerance 1e-6");
    let printed = on_case("verify", ATTENTION, &too_strict).exits(1);
    assert!(printed.report.contains("WRONG") && printed.notes.contains("1 of 1 outputs"));

    let located = on_case(
        "verify",
        ATTENTION,
        &format!("{too_strict} --per-instruction"),
    )
    .exits(1);
    let last = located.report.lines().last().unwrap();
    assert!(
        last.starts_with("first wrong: %") && last.contains("from MatMul"),
        "{last}"
    );
}

#[test]
fn tuning_keeps_the_results_right_with_one_driver() {
    if has_gpu() {
        let case = "preactivation_of_dense_layer_is_also_output";
        let report = on_case("verify", case, "--target gpu --tune")
            .succeeds()
            .report;
        assert!(report.contains("\nok "), "{report}");
    }
}

#[test]
fn inspect_shows_ports_and_ir() {
    let report = on_case("inspect", ATTENTION, "").succeeds().report;
    assert!(
        report.starts_with("metadata\n")
            && report.contains("i64[batch, sequence]")
            && report.contains("matmul"),
        "{report}"
    );
    let report = on_case("inspect", "file_names_with_slashes_and_non_ascii", "")
        .succeeds()
        .report;
    assert!(
        report.contains("entrée/0") && report.contains("résultat/выход"),
        "{report}"
    );
}

#[test]
fn inspect_shows_where_pins_put_things() {
    let first = if has_gpu() { "gpu" } else { "ref" };
    let pins = format!("--target {first},cpu --pin-operator MatMul=0 --pin-operator Relu=cpu");
    let report = on_case("inspect", DENSE, &format!("--compiled {pins}"))
        .succeeds()
        .report;
    assert!(
        report.matches("run_on_target").count() >= 2 && report.contains("pinned"),
        "{report}"
    );

    let drawing = on_case("inspect", DENSE, &format!("--compiled --dot {pins}"))
        .succeeds()
        .report;
    assert!(
        drawing.starts_with("digraph") && drawing.trim_end().ends_with('}'),
        "{drawing}"
    );
    assert!(
        drawing.contains(first) && drawing.contains("cpu"),
        "{drawing}"
    );
}

#[test]
fn weights_beyond_the_budget_go_to_the_next_target() {
    if !has_gpu() {
        return;
    }
    let options = format!("{QUICK} --json --target gpu,cpu --weight-budget 16B");
    let report = on_case("perf", DENSE, &options).succeeds().json();
    assert_eq!(report["kernels"][0]["target"], "cpu");
    on_case("run", DENSE, "--target gpu --weight-budget 16B").fails(1, "budget");
}

#[test]
fn devices_says_what_there_is_and_why_not() {
    let found = tachylite(&["devices", "--json"]).succeeds().json();
    assert!(number(&found["cpu"]["threads"]) >= 1.0);
    assert_eq!(found["no_gpu_reason"].is_null(), has_gpu());
    assert_eq!(
        tachylite(&["devices"]).succeeds().report.contains("gpu:0"),
        found["gpus"][0].is_object()
    );

    let report = without_vulkan(&mut tachylite(&["devices"]))
        .succeeds()
        .report;
    assert!(
        report.contains("none: ") && report.contains("Vulkan"),
        "{report}"
    );
}

/// Copies the dense case to `folder`, and scales its expected output.
fn copy_case(folder: &Path, scale: f32) {
    fs::create_dir_all(folder.join("test_data_set_0")).unwrap();
    for file in ["model.onnx", "test_data_set_0/input_0.pb"] {
        fs::copy(case(DENSE).with_file_name(file), folder.join(file)).unwrap();
    }
    let file = "test_data_set_0/output_0.pb";
    let (name, right) = onnx::read_tensor(case(DENSE).with_file_name(file)).unwrap();
    let scaled: Vec<f32> = right
        .as_slice::<f32>()
        .unwrap()
        .iter()
        .map(|x| x * scale)
        .collect();
    onnx::write_tensor(
        folder.join(file),
        &name,
        &Tensor::new(right.shape(), scaled).unwrap(),
    )
    .unwrap();
}

#[test]
fn test_runs_every_folder_and_counts_the_failures() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path();
    for (name, scale) in [
        ("right", 1.0),
        ("deep/off", 1.01),
        ("nan", f32::NAN),
        ("bare", 1.0),
    ] {
        copy_case(&root.join(name), scale);
    }
    fs::remove_file(root.join("bare/test_data_set_0/output_0.pb")).unwrap();
    let test = |options: &str| {
        let mut command = tachylite(&["test", "--target", "cpu"]);
        command.args(options.split(' ')).current_dir(root);
        command
    };

    let report = test(".").exits(1).report;
    assert!(report.ends_with("1 passed, 3 failed\n"), "{report}");
    assert!(
        report.contains("off: test_data_set_0: output \"y\""),
        "{report}"
    );
    test("right deep --rtol 0.02").succeeds();
    test("right --whole").succeeds();
    test("deep --whole").exits(1);
    test("nan --whole").exits(1);
    fs::write(
        root.join("deep/off/data.json"),
        r#"{"rtol": 0.02, "url": ""}"#,
    )
    .unwrap();
    test("deep").succeeds();

    test("right absent").fails(1, "absent");
    test("right/test_data_set_0").fails(1, "no model.onnx");
}

#[test]
fn completions_know_the_options() {
    assert!(
        tachylite(&["completions", "bash"])
            .succeeds()
            .report
            .contains("--output-format")
    );
}
