//! The small models of `tests/cases`, each shaped after a fault that engines are prone to.

use std::fs;
use std::path::Path;

use tachylite::compare::Tolerance;
use tachylite::{DType, Options, Target};
use tachylite_tests::{backend, gpu, only, oracle};

fn tolerance(dtype: DType) -> Tolerance {
    match dtype {
        DType::F16 => Tolerance::new(1e-2, 1e-3),
        _ => Tolerance::new(1e-3, 1e-5),
    }
}

fn check(options: &Options) {
    let folders = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("cases")).unwrap();
    let folders: Vec<_> = folders.map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() >= 47, "cases are missing");
    let failures = folders.iter().filter_map(|folder| {
        let error = backend::check(folder, options, &tolerance).err()?;
        Some(format!("{}: {error:#}\n", folder.display()))
    });
    let failures = String::from_iter(failures);
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn reference_on_cpu() {
    check(&oracle());
}

#[test]
fn on_cpu() {
    check(&only(&Target::cpu()));
}

#[test]
fn on_gpu() {
    gpu().iter().map(only).for_each(|options| check(&options));
}
