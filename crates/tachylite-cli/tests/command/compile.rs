//! `compile`, the other commands on what it saves, and the caches on disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{ATTENTION, DENSE, Outcome, case, has_gpu, on_case, tachylite, without_vulkan};

fn compile(name: &str, options: &str, folder: &Path) -> PathBuf {
    let file = folder.join("model.tachy");
    on_case("compile", name, options)
        .arg("-o")
        .arg(&file)
        .succeeds();
    file
}

fn on_file(verb: &str, file: &Path, options: &str) -> Command {
    let mut command = tachylite(&[verb]);
    command.arg(file).args(options.split_whitespace());
    command
}

#[test]
fn a_saved_model_brings_its_options_and_arguments_replace_them() {
    let folder = tempfile::tempdir().unwrap();
    let options = "--target cpu --precision f16 --dim batch=2 --dim sequence=5";
    let file = compile(ATTENTION, options, folder.path());
    for (verb, more) in [("run", ""), ("inspect", "--compiled"), ("verify", "")] {
        let direct = on_case(verb, ATTENTION, &format!("{options} {more}")).succeeds();
        assert_eq!(on_file(verb, &file, more).succeeds().report, direct.report);
    }
    let timed = on_file("perf", &file, "--json --warm-up 0 --iterations 1").succeeds();
    assert_eq!(timed.json()["iterations"], 1);

    let changed = on_file("run", &file, "--target ref --dim batch=3").succeeds();
    assert!(
        changed.report.starts_with("ran on ref"),
        "{}",
        changed.report
    );
    assert!(changed.report.contains("[3, 5, "), "{}", changed.report);
}

#[test]
fn open_sizes_are_compiled_only_for_inputs_that_are_given() {
    let folder = tempfile::tempdir().unwrap();
    let notes = |options| {
        let mut command = on_case("compile", ATTENTION, options);
        command
            .arg("-o")
            .arg(folder.path().join("model.tachy"))
            .succeeds()
            .notes
    };
    assert!(notes("").contains("waits for the first run"));
    assert_eq!(notes("--input test_data_set_0/input_0.pb"), "");
}

#[test]
fn a_model_that_was_saved_for_a_gpu_runs_without_one_if_asked() {
    if !has_gpu() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let file = compile(ATTENTION, "--target gpu --split-batch batch", folder.path());
    without_vulkan(&mut on_file("run", &file, "")).fails(1, "no driver");
    without_vulkan(&mut on_file("run", &file, "--target auto")).succeeds();
}

#[test]
fn a_machine_without_a_gpu_saves_the_settings_for_one() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.tachy");
    let mut command = on_case("compile", DENSE, "--tune --weight-budget 1000 -o");
    without_vulkan(command.arg(&file)).succeeds();
    let expected = r#"[{"name":"auto","tune":true,"weight_budget":1000}]"#;
    assert!(String::from_utf8_lossy(&fs::read(file).unwrap()).contains(expected));
}

#[test]
fn the_source_is_not_written_over() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.onnx");
    fs::copy(case(DENSE), &file).unwrap();
    on_file("compile", &file, "-o")
        .arg(&file)
        .fails(1, "the model itself");
    assert_eq!(fs::read(file).unwrap(), fs::read(case(DENSE)).unwrap());
}

#[test]
#[cfg(unix)]
fn a_process_that_is_killed_while_it_writes_leaves_the_old_file_whole() {
    let folder = tempfile::tempdir().unwrap();
    let file = compile(DENSE, "--target cpu", folder.path());
    let old = fs::read(&file).unwrap();
    // The system kills a process once it has written more than one block of a file.
    let status = Command::new("sh")
        .args(["-c", "ulimit -c 0 && ulimit -f 1 && exec \"$@\"", "sh"])
        .args([
            env!("CARGO_BIN_EXE_tachylite"),
            "compile",
            "--target",
            "cpu",
        ])
        .args([&case(ATTENTION), Path::new("-o"), &file])
        .stderr(std::process::Stdio::null())
        .status()
        .unwrap();
    assert_eq!(status.code(), None, "it should have been killed");
    assert_eq!(fs::read(&file).unwrap(), old);
}

/// Checks a small model's outputs on the GPU, with both caches in a folder.
fn with_caches(folder: &Path) -> Command {
    let mut command = tachylite(&["test", "--target", "gpu", "--tune"]);
    command.arg(case("cast_through_int_drops_fraction").parent().unwrap());
    command.env("TACHYLITE_CACHE_DIR", folder);
    command
}

#[test]
fn the_caches_survive_two_processes_damage_and_a_folder_that_cannot_be_written() {
    if !has_gpu() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    std::thread::scope(|scope| {
        scope.spawn(|| with_caches(folder).succeeds());
        with_caches(folder).succeeds();
    });

    let kinds = ["pipelines", "tilings"].map(|kind| folder.join(kind));
    let entries = kinds.iter().flat_map(|kind| fs::read_dir(kind).unwrap());
    let files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    assert!(files.len() >= 2, "{files:?}");
    let damage = |file: &PathBuf| {
        let mut bytes = fs::read(file).unwrap();
        *bytes.last_mut().unwrap() ^= 0x55;
        fs::write(file, &bytes).unwrap();
        bytes
    };
    let damaged = Vec::from_iter(files.iter().map(damage));
    with_caches(folder).succeeds();
    for (file, damaged) in files.iter().zip(damaged) {
        assert_ne!(
            fs::read(file).unwrap(),
            damaged,
            "{file:?} was not replaced"
        );
    }

    let protect = |is_read_only| {
        for kind in &kinds {
            let mut permissions = kind.metadata().unwrap().permissions();
            permissions.set_readonly(is_read_only);
            fs::set_permissions(kind, permissions).unwrap();
        }
    };
    files.iter().for_each(|file| drop(damage(file)));
    protect(true);
    with_caches(folder).succeeds();
    protect(false);
    // Permissions do not stop an administrator, but nobody can make a folder inside a file.
    with_caches(&files[0]).succeeds();
}
