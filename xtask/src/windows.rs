//! `cargo xtask windows`: cross-compiles with MinGW, and runs the tests under Wine.
//!
//! The target is GNU's, since the C and C++ parts need Microsoft's SDK to be built for MSVC.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::portability::{cross, std_source};
use crate::process::{self, Build, Run};
use crate::test::CARGO_TEST;
use crate::vulkan::Environment;
use crate::workspace::Workspace;
use crate::{c_library, python, quick, sample};

const TARGET: &str = "x86_64-pc-windows-gnu";
const COMPILER: &str = "x86_64-w64-mingw32-g++";
const PACKAGES: [&str; 3] = ["g++-mingw-w64-x86-64-posix", "wine", "wine64"];

/// The libraries that a program needs if MinGW compiled C++ for it.
const RUNTIME: [&str; 3] = [
    "libstdc++-6.dll",
    "libgcc_s_seh-1.dll",
    "libwinpthread-1.dll",
];

/// Parts of Wine that would offer downloads, add to the user's menus, or wait in a debugger. The
/// desktop would outlive the command that starts it, and hold that command's output open.
const DISABLED: &str = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,explorer.exe=";
const RANDOM_SOURCE: &str = include_str!("../cross/bcryptprimitives.c");

pub fn run(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let wine = Wine::install(workspace)?;
    let cargo_test = || -> Result<Command> {
        let mut cargo = cross(workspace, &format!("{CARGO_TEST} --locked --tests"), TARGET)?;
        // Wine has no Python here.
        cargo.args(["--exclude", "tachylite-python", "--exclude", "xtask"]);
        let search = format!("-Lnative={}", wine.support.display());
        wine.apply(&mut cargo)
            .env("CARGO_ENCODED_RUSTFLAGS", search)
            .env("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER", "wine")
            // insta would ask cargo, which a Windows program cannot start.
            .env("INSTA_WORKSPACE_ROOT", workspace.root());
        Ok(cargo)
    };
    let build = Build::of(cargo_test()?.arg("--no-run"))?;

    let (variable, number) = sample::choose(workspace)?;
    let mut tests = cargo_test()?;
    quick::select(tests.args(["--quiet", "--"]))
        .args(arguments)
        .env(variable, number)
        .run()?;

    run_linked_client(workspace, &wine, build.program("onnxruntime")?)?;
    python::export_models(workspace, &["--models".into(), "minilm".into()])?;
    (wine.apply(&mut Command::new("wine")))
        .arg(build.program("tachylite")?)
        .args(["test", "--whole", "--target", "cpu"])
        .arg(workspace.models(&[]).join("minilm"))
        .run()
}

/// Builds the C++ program in `tests/c_clients/windows`, puts `library` beside it, and runs it.
fn run_linked_client(workspace: &Workspace, wine: &Wine, library: &Path) -> Result<()> {
    let headers =
        c_library::install_headers(workspace)?.join("c-headers/include/onnxruntime/core/session");
    let source = workspace.root().join("tests/c_clients/windows");
    let folder = workspace.root().join("target/cross/client");
    fs::create_dir_all(folder.join("plugins"))?;
    fs::copy(library, folder.join("onnxruntime.dll"))?;

    Command::new("x86_64-w64-mingw32-dlltool")
        .args(["--output-lib", "onnxruntime.lib", "--input-def"])
        .arg(source.join("onnxruntime.def"))
        .current_dir(&folder)
        .run()?;
    for (file, arguments) in [
        ("needed.cc", "-shared -o plugins/needed.dll"),
        (
            "operators.cc",
            "plugins/needed.dll -shared -o plugins/operators.dll",
        ),
        ("program.cc", "onnxruntime.lib -municode -o program.exe"),
    ] {
        (Command::new(COMPILER).arg("-isystem").arg(&headers))
            .arg(source.join(file))
            .args(arguments.split(' '))
            .current_dir(&folder)
            .run()?;
    }
    let printed = (wine.apply(Command::new("wine").arg("program.exe")))
        .arg(
            workspace
                .root()
                .join("crates/tachylite/examples/dense.onnx"),
        )
        .current_dir(&folder)
        .read()?;
    ensure!(
        printed == "3, thrown from a library",
        "the client printed {printed:?}"
    );
    Ok(())
}

struct Wine {
    /// Its drive C: and its registry.
    prefix: PathBuf,
    /// What programs need to be linked and to start.
    support: PathBuf,
}

impl Wine {
    fn install(workspace: &Workspace) -> Result<Self> {
        if !process::exists("wine") || !process::exists(COMPILER) {
            install_packages()?;
        }
        let source = std_source(workspace, TARGET)?;
        let compiler = Command::new(COMPILER).arg("--version").read()?;
        let spec = format!("{compiler} {source:?} {RANDOM_SOURCE}");
        let support = workspace.installed("wine-support", &spec, |folder| {
            fs::create_dir(folder)?;
            gather_runtime(workspace, folder)?;
            source.map_or(Ok(()), |source| build_startup(workspace, &source, folder))
        })?;
        let prefix = workspace.cached("wine");
        let wine = Self { prefix, support };
        // The server would otherwise stop between programs, and fail one that starts just then.
        fs::create_dir_all(&wine.prefix)?;
        (wine.apply(Command::new("wineserver").arg("--persistent"))).run()?;
        // Wine's services would keep a pipe open, if the first program's output were read.
        (wine.apply(Command::new("wine").args(["wineboot", "--init"]))).run()?;
        Ok(wine)
    }

    fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        Environment::without_drivers()
            .apply(command)
            .env_remove("TACHYLITE_REQUIRE_GPU")
            .env("WINEPREFIX", &self.prefix)
            .env("WINEPATH", &self.support)
            .env("WINEDEBUG", "-all")
            .env("WINEDLLOVERRIDES", DISABLED)
            // In the C locale Wine cannot store a name that is not ASCII.
            .env("LC_ALL", "C.UTF-8")
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        _ = self.apply(Command::new("wineserver").arg("--kill")).run();
    }
}

fn install_packages() -> Result<()> {
    ensure!(
        process::exists("apt-get"),
        "this needs Wine and MinGW's C++ compiler, which Debian packages as {PACKAGES:?}"
    );
    let is_root = Command::new("id").arg("-u").read()?.trim() == "0";
    let apt = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        command
    };
    apt().arg("update").run()?;
    (apt().args(["install", "--no-install-recommends"]))
        .args(PACKAGES)
        .run()
}

fn gather_runtime(workspace: &Workspace, folder: &Path) -> Result<()> {
    for name in RUNTIME {
        let path = (Command::new(COMPILER).arg(format!("-print-file-name={name}"))).read()?;
        fs::copy(path.trim(), folder.join(name)).with_context(|| format!("copying {name}"))?;
    }
    Command::new(COMPILER)
        .args(["-shared", "-x", "c"])
        .arg(workspace.root().join("xtask/cross/bcryptprimitives.c"))
        .arg("-o")
        .arg(folder.join("bcryptprimitives.dll"))
        .run()
}

/// rustc links these two objects into every program, and `-Zbuild-std` does not make them.
fn build_startup(workspace: &Workspace, std_source: &Path, folder: &Path) -> Result<()> {
    ["rsbegin", "rsend"].iter().try_for_each(|name| {
        Command::new("rustc")
            .args(["--emit=obj", "--target", TARGET, "--out-dir"])
            .arg(folder)
            .arg(std_source.join(format!("rtstartup/{name}.rs")))
            .env("RUSTC_BOOTSTRAP", "1")
            .current_dir(workspace.root())
            .run()
    })
}
