//! Compiles the one C++ function, and links the library so that the system's loader takes it for any release of onnxruntime.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

const EXCEPTIONS: &str = "src/custom/exceptions.cpp";
const SONAME: &str = "libonnxruntime.so.1";
const INSTALL_NAME: &str = "@rpath/libonnxruntime.dylib";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={EXCEPTIONS}");
    let mut compiler = cc::Build::new();
    if env::var("CARGO_CFG_TARGET_ENV").as_deref() == Ok("msvc") {
        // Without this `catch (...)` takes crashes too. The usual `/EHsc` assumes that C functions never throw.
        compiler.flag("/EHs");
    }
    compiler.cpp(true).file(EXCEPTIONS).compile("exceptions");
    match env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => link_for_linux()?,
        // The name is otherwise the path at which the library was built.
        Ok("macos") => println!("cargo::rustc-link-arg=-Wl,-install_name,{INSTALL_NAME}"),
        _ => {}
    }
    Ok(())
}

fn link_for_linux() -> io::Result<()> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    // Some bindings unload the library, while the threads of its pools live on.
    println!("cargo::rustc-link-arg=-Wl,-soname,{SONAME},-z,nodelete");

    let script = folder.join("versions.map");
    fs::write(&script, versions())?;
    let argument = format!("-Wl,--version-script={}", script.display());
    if links_with(&argument, &folder)? {
        println!("cargo::rustc-link-arg={argument}");
    }

    // Programs look for the library by its soname, so cargo's own folder gets that name too.
    #[cfg(unix)]
    if let Some(profile) = folder.ancestors().nth(3) {
        _ = std::os::unix::fs::symlink("libonnxruntime.so", profile.join(SONAME));
    }
    Ok(())
}

/// A program asks for `OrtGetApiBase@VERS_1.x.y`. The loader needs that version to be defined, but
/// then takes a symbol that has none. So every version is defined, and empty.
fn versions() -> String {
    let release = |minor| (0..10).map(move |patch| format!("VERS_1.{minor}.{patch} {{}};\n"));
    "VERS_1.0 {};\n".to_owned() + &String::from_iter((0..50).flat_map(release))
}

/// LLD takes a version script beside rustc's own, and GNU ld does not. With no versions at all
/// programs still start, after a warning from the loader.
fn links_with(argument: &str, folder: &Path) -> io::Result<bool> {
    let variable = |name| env::var(name).unwrap_or_default();
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let linker = env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}"));
    let status = Command::new(variable("RUSTC"))
        .args(["-", "--crate-type=cdylib", "--target", &variable("TARGET")])
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .args(linker)
        .arg(format!("-Clink-arg={argument}"))
        .arg("--out-dir")
        .arg(folder)
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .status()?;
    Ok(status.success())
}
