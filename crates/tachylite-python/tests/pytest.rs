//! Runs the Python tests beside this file, on the library that cargo has just built.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let copy = to.join(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => copy_folder(&entry.path(), &copy)?,
            false => drop(fs::copy(entry.path(), copy)?),
        }
    }
    Ok(())
}

#[test]
fn the_python_package_passes_its_tests() -> io::Result<()> {
    let Some(python) = env::var_os("TACHYLITE_PYTHON") else {
        return writeln!(
            io::stderr(),
            "!!!! SKIPPING Python, which `cargo xtask test` installs"
        );
    };
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let site = tempfile::tempdir()?;
    let package = site.path().join("tachylite");
    copy_folder(&root.join("python/tachylite"), &package)?;
    let library = format!("{DLL_PREFIX}tachylite_python{DLL_SUFFIX}");
    let module = if cfg!(windows) {
        "_native.pyd"
    } else {
        "_native.abi3.so"
    };
    fs::copy(
        env::current_exe()?.with_file_name(library),
        package.join(module),
    )?;

    let status = Command::new(python)
        .args(["-m", "pytest", "--quiet", "-rs", "-p", "no:cacheprovider"])
        .arg(root.join("tests"))
        .env("PYTHONPATH", site.path())
        .status()?;
    assert!(status.success());
    Ok(())
}
