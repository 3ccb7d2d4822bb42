//! Compiles `shaders/*.comp` into the SPIR-V that `tachylite-vulkan` embeds.
//!
//! The SPIR-V is committed, so building Tachylite needs no shader compiler.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shaderc::{
    CompileOptions, Compiler, EnvVersion, OptimizationLevel, ResolvedInclude, ShaderKind, TargetEnv,
};

const SOURCES: &str = "shaders";
const BINARIES: &str = "crates/tachylite-vulkan/spirv";

/// Brings the committed SPIR-V up to date or, with `check`, fails if it is not.
pub fn run(root: &Path, check: bool) -> Result<()> {
    let binaries = root.join(BINARIES);
    let compiled = compile_all(&root.join(SOURCES))?;

    let mut stale = Vec::new();
    for (name, spirv) in &compiled {
        let path = binaries.join(name);
        if fs::read(&path).ok().as_ref() != Some(spirv) {
            if !check {
                fs::write(&path, spirv).with_context(|| format!("writing {}", path.display()))?;
            }
            stale.push(name.clone());
        }
    }
    for path in files_with_extension(&binaries, "spv")? {
        let name = file_name(&path);
        if !compiled.contains_key(&name) {
            if !check {
                fs::remove_file(&path).with_context(|| format!("removing {}", path.display()))?;
            }
            stale.push(name);
        }
    }

    ensure!(
        !check || stale.is_empty(),
        "{BINARIES} is not what {SOURCES}/ compiles to: {stale:?}; run `cargo xtask shaders`"
    );
    println!("{} shaders, {} changed", compiled.len(), stale.len());
    Ok(())
}

/// Each shader's SPIR-V, by the name of its file.
fn compile_all(sources: &Path) -> Result<BTreeMap<OsString, Vec<u8>>> {
    let compiler = Compiler::new()?;
    let mut options = CompileOptions::new()?;
    // Vulkan 1.2 is the oldest version with buffer device addresses in its core.
    options.set_target_env(TargetEnv::Vulkan, EnvVersion::Vulkan1_2 as u32);
    // An optimiser would inline the hooks, which are found by name and replaced later.
    options.set_optimization_level(OptimizationLevel::Zero);
    options.set_warnings_as_errors();
    options.set_include_callback(|name, _, _, _| {
        let content = fs::read_to_string(sources.join("include").join(name));
        Ok(ResolvedInclude {
            resolved_name: format!("{SOURCES}/include/{name}"),
            content: content.map_err(|error| error.to_string())?,
        })
    });

    let mut compiled = BTreeMap::new();
    for path in files_with_extension(sources, "comp")? {
        let source = fs::read_to_string(&path)?;
        let name = format!("{SOURCES}/{}", file_name(&path).display());
        let spirv = compiler
            .compile_into_spirv(&source, ShaderKind::Compute, &name, "main", Some(&options))
            .with_context(|| format!("compiling {name}"))?;
        let binary_name = file_name(&path.with_extension("spv"));
        compiled.insert(binary_name, spirv.as_binary_u8().to_vec());
    }
    Ok(compiled)
}

fn files_with_extension(directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(directory).with_context(|| format!("listing {}", directory.display()))?;
    let mut paths = entries
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    Ok(paths)
}

fn file_name(path: &Path) -> OsString {
    path.file_name().unwrap_or_default().to_owned()
}
