//! The C library: its package, and the real clients that test it.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;

use crate::conda;
use crate::process::{Build, Run};
use crate::python::Python;
use crate::workspace::Workspace;

/// The newest package on conda-forge that has the headers and no CUDA.
const HEADERS: &str = "onnxruntime-cpp=1.24.2=*cpu";
const NODE: &str = "onnxruntime-node@1.31.1";
const SHERPA: [&str; 2] = ["sherpa-onnx==2.0.4", "sherpa-onnx-core==2.0.4"];
const LANGUAGE_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Args)]
pub struct Package {
    /// Where to put `lib` [default: target/c-library]
    #[arg(long)]
    prefix: Option<PathBuf>,

    #[command(flatten)]
    library: Library,
}

#[derive(Args)]
pub struct Clients {
    /// Some of cpp, custom, genai, calls, node, rust, sherpa and smollm [default: all]
    clients: Vec<String>,

    /// Then times each under both libraries, in so many rounds
    #[arg(long, default_value = "0")]
    rounds: String,

    /// Instead runs the C++ programs under valgrind, with so many sessions
    #[arg(long, value_name = "SESSIONS")]
    valgrind: Option<String>,

    #[command(flatten)]
    library: Library,
}

#[derive(Args)]
struct Library {
    /// A library that is built already [default: a new release build]
    #[arg(long)]
    library: Option<PathBuf>,
}

impl Library {
    fn path(&self, workspace: &Workspace) -> Result<PathBuf> {
        if let Some(library) = &self.library {
            return Ok(library.clone());
        }
        let mut build = workspace.cargo("build --release --package tachylite-c");
        Ok(Build::of(&mut build)?.program("onnxruntime")?.into())
    }
}

/// Lays the library out as a release of onnxruntime is, but for the headers.
pub fn package(workspace: &Workspace, arguments: &Package) -> Result<()> {
    let default = || workspace.root().join("target/c-library");
    let folder = arguments.prefix.clone().unwrap_or_else(default).join("lib");
    let requirements = include_str!("../python/requirements.txt");
    let version = (requirements
        .lines()
        .find_map(|line| line.strip_prefix("onnxruntime==")))
    .context("onnxruntime is not pinned")?;
    lay_out(&arguments.library.path(workspace)?, &folder, version)?;
    println!("{}", folder.display());
    Ok(())
}

fn lay_out(library: &Path, folder: &Path, version: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    // A file is renamed over, not written to: a program may be running from it.
    let temporary = folder.join(".new");
    let copy = |source: &Path, name: &str| {
        fs::copy(source, &temporary).with_context(|| format!("copying {}", source.display()))?;
        anyhow::Ok(fs::rename(&temporary, folder.join(name))?)
    };
    let extension = library.extension().and_then(OsStr::to_str);
    if extension == Some("dll") {
        copy(library, "onnxruntime.dll")?;
        return copy(&library.with_added_extension("lib"), "onnxruntime.lib");
    }

    let name = |suffix: &str| match extension {
        Some("dylib") => format!("libonnxruntime{suffix}.dylib"),
        _ => format!("libonnxruntime.so{suffix}"),
    };
    let file = name(&format!(".{version}"));
    copy(library, &file)?;

    // Up to 1.18, each release had a soname of its own.
    let old = (0..=18).flat_map(|minor| (0..=3).map(move |patch| format!(".1.{minor}.{patch}")));
    for suffix in old.chain([".1".into(), String::new()]) {
        #[cfg(unix)]
        std::os::unix::fs::symlink(&file, &temporary)?;
        fs::rename(&temporary, folder.join(name(&suffix)))?;
    }

    fs::create_dir_all(folder.join("pkgconfig"))?;
    let description = format!(
        "prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib
includedir=${{prefix}}/include/onnxruntime

Name: onnxruntime
Description: Tachylite, an independent implementation of onnxruntime's C API
Version: {version}
Libs: -L${{libdir}} -lonnxruntime
Cflags: -I${{includedir}}
"
    );
    Ok(fs::write(
        folder.join("pkgconfig/libonnxruntime.pc"),
        description,
    )?)
}

/// Installs what the quick clients need besides the exporters, and returns the folder of all clients.
pub fn install_headers(workspace: &Workspace) -> Result<PathBuf> {
    let create = |prefix: &Path| conda::create(prefix, &["--no-deps", HEADERS]);
    workspace.installed("c-headers", HEADERS, create)?;
    Ok(workspace.cached(""))
}

pub fn test_clients(workspace: &Workspace, arguments: &Clients) -> Result<()> {
    let (python, installed) = (Python::install(workspace)?, install_headers(workspace)?);
    let Clients {
        clients, valgrind, ..
    } = arguments;
    let all = clients.is_empty() && valgrind.is_none();
    let wants = |name: &str| all || clients.iter().any(|client| client == name);
    if wants("genai") || wants("smollm") {
        python.export_language_models(workspace)?;
    }
    if wants("smollm") {
        workspace.installed("c-smollm", LANGUAGE_MODEL, |folder| {
            let mut builder = python.script_with(
                "onnxruntime_genai.models.builder",
                &workspace.cached("genai"),
            );
            builder.args([
                "-m",
                LANGUAGE_MODEL,
                "-p",
                "fp32",
                "-e",
                "cpu",
                "--extra_options",
                "hf_token=false",
            ]);
            (builder.arg("-o").arg(folder.join("SmolLM2-135M")))
                .arg("-c")
                .arg(folder.join("checkpoint"))
                .run()
        })?;
    }
    if wants("node") {
        workspace.installed("c-node", NODE, |folder| {
            let mut npm = Command::new("npm");
            npm.args([
                "install",
                "--ignore-scripts",
                "--no-audit",
                NODE,
                "--prefix",
            ])
            .arg(folder)
            .run()
        })?;
    }
    if wants("sherpa") {
        let spec = format!("{} {SHERPA:?}", python.interpreter().display());
        workspace.installed("c-sherpa", &spec, |folder| {
            let mut pip = python.module("pip");
            pip.args(["install", "--quiet", "--no-deps", "--target"])
                .arg(folder)
                .args(SHERPA)
                .run()
        })?;
    }
    if wants("rust") {
        build_rust_client(workspace)?;
    }
    let valgrind = valgrind
        .iter()
        .map(|sessions| OsString::from(format!("--valgrind={sessions}")));
    (python.script("c_clients").args(clients).args(valgrind))
        .args(["--rounds", &arguments.rounds, "--installed"])
        .arg(installed)
        .arg("--library")
        .arg(arguments.library.path(workspace)?)
        .run()
}

/// A copy is built, so that its lock file and its builds stay out of the checkout.
fn build_rust_client(workspace: &Workspace) -> Result<()> {
    let (source, folder) = (
        workspace.root().join("tests/c_clients/rust"),
        workspace.cached("c-rust"),
    );
    fs::create_dir_all(&folder)?;
    for name in ["Cargo.toml", "main.rs"] {
        fs::copy(source.join(name), folder.join(name))?;
    }
    let mut build = workspace.cargo("build --target-dir target");
    build.current_dir(folder).run()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_package_replaces_an_earlier_one_under_every_name() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (library, package) = (folder.path().join("built"), folder.path().join("lib"));
        for contents in ["earlier", "later"] {
            fs::write(&library, contents)?;
            lay_out(&library, &package, "1.32.0")?;
        }
        for suffix in ["", ".1", ".1.17.3", ".1.32.0"] {
            assert_eq!(
                fs::read_to_string(package.join(format!("libonnxruntime.so{suffix}")))?,
                "later"
            );
        }
        let description = fs::read_to_string(package.join("pkgconfig/libonnxruntime.pc"))?;
        assert!(description.contains("Version: 1.32.0\nLibs: -L${libdir} -lonnxruntime"));
        Ok(())
    }

    #[test]
    fn macos_and_windows_get_their_own_names() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let package = folder.path().join("lib");
        for built in ["a.dylib", "a.dll", "a.dll.lib"] {
            fs::write(folder.path().join(built), built)?;
        }
        for library in ["a.dylib", "a.dll"] {
            lay_out(&folder.path().join(library), &package, "1.32.0")?;
        }
        for (name, built) in [
            ("libonnxruntime.dylib", "a.dylib"),
            ("libonnxruntime.1.dylib", "a.dylib"),
            ("onnxruntime.dll", "a.dll"),
            ("onnxruntime.lib", "a.dll.lib"),
        ] {
            assert_eq!(fs::read_to_string(package.join(name))?, built);
        }
        Ok(())
    }
}
