//! Vulkan tools: the shader compiler, software drivers, and the validation layer.

use std::env::consts::ARCH;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::conda;
use crate::workspace::Workspace;

/// The committed SPIR-V is what exactly these versions write.
const COMPILER: [&str; 3] = ["shaderc=2026.3", "glslang=16.6.0", "spirv-tools=2026.4"];

/// Unlike the lavapipe of Debian 12, this one has cooperative matrices.
const RUNTIME: [&str; 3] = [
    "mesa-lavapipe=26.2",
    "vulkan-validation-layers=1.4",
    "libvulkan-loader=1.4",
];

const LAYER: &str = "VK_LAYER_KHRONOS_validation";

/// Returns the folder that holds the shaderc library.
pub fn install_shaderc(workspace: &Workspace) -> Result<PathBuf> {
    let install = |prefix: &Path| conda::create(prefix, &COMPILER);
    let prefix = workspace.installed("shaderc", &COMPILER.join(" "), install)?;
    Ok(prefix.join("lib"))
}

/// conda-forge's loader, validation layer and lavapipe.
pub struct Runtime {
    prefix: PathBuf,
}

impl Runtime {
    pub fn install(workspace: &Workspace) -> Result<Self> {
        ensure!(cfg!(target_os = "linux"), "this is set up on Linux only");
        let prefix = workspace.installed("lavapipe", &RUNTIME.join(" "), |prefix| {
            conda::create(prefix, &RUNTIME)?;
            // The search path is inherited by cargo and the linker, so it gets as few of the
            // environment's libraries as will do. The layer needs a newer libstdc++ than a
            // system's driver may have loaded before it.
            fs::create_dir(prefix.join("exposed"))?;
            #[cfg(unix)]
            for name in [
                "libvulkan.so.1",
                "libVkLayer_khronos_validation.so",
                "libstdc++.so.6",
            ] {
                let (library, link) = (prefix.join("lib"), prefix.join("exposed"));
                std::os::unix::fs::symlink(library.join(name), link.join(name))?;
            }
            Ok(())
        })?;
        Ok(Self { prefix })
    }

    /// The runtime, if it is installed already.
    pub fn find(workspace: &Workspace) -> Option<Self> {
        let is_installed = workspace.is_installed("lavapipe", &RUNTIME.join(" "));
        is_installed.then(|| Self {
            prefix: workspace.cached("lavapipe"),
        })
    }

    pub fn lavapipe(&self) -> Result<PathBuf> {
        lavapipe_under(&self.prefix).context("its package has no driver manifest")
    }
}

/// The manifest of the lavapipe that is installed under `prefix`.
pub fn lavapipe_under(prefix: &Path) -> Option<PathBuf> {
    let folder = prefix.join("share/vulkan/icd.d");
    let names = [format!("lvp_icd.{ARCH}.json"), "lvp_icd.json".to_owned()];
    names
        .into_iter()
        .map(|name| folder.join(name))
        .find(|path| path.exists())
}

/// The variables that choose a driver and put the validation layer in front of it.
pub struct Environment(Vec<(&'static str, OsString)>);

/// What `tachylite devices` finds in an [`Environment`].
pub struct Probe {
    /// The name of the device that `gpu` stands for, or why there is none.
    pub device: Result<String, String>,
    pub hardware: bool,
    pub validated: bool,
}

impl Environment {
    /// Without a `manifest` the system's drivers are used; without a `runtime`, its layer.
    pub fn new(manifest: Option<&Path>, runtime: Option<&Runtime>) -> Result<Self> {
        let mut variables = vec![
            ("VK_INSTANCE_LAYERS", LAYER.into()),
            ("VK_KHRONOS_VALIDATION_REPORT_FLAGS", "error".into()),
            ("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true".into()),
            // Breaking raises SIGTRAP, so an error fails whichever test or command made it.
            (
                "VK_KHRONOS_VALIDATION_DEBUG_ACTION",
                "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK".into(),
            ),
        ];
        if let Some(manifest) = manifest {
            // Loaders older than 1.3.207 know only the second name.
            variables.push(("VK_DRIVER_FILES", manifest.into()));
            variables.push(("VK_ICD_FILENAMES", manifest.into()));
            // Most kernels run once, on a few elements, so optimising them does not repay its time.
            variables.push(("GALLIVM_PERF", "nopt".into()));
        }
        if let Some(Runtime { prefix }) = runtime {
            let mut libraries = vec![prefix.join("exposed")];
            libraries.extend(
                std::env::var_os("LD_LIBRARY_PATH")
                    .iter()
                    .flat_map(std::env::split_paths),
            );
            variables.push(("LD_LIBRARY_PATH", std::env::join_paths(libraries)?));
            variables.push((
                "VK_LAYER_PATH",
                prefix.join("share/vulkan/explicit_layer.d").into(),
            ));
        }
        Ok(Self(variables))
    }

    /// One in which the loader finds no driver.
    pub fn without_drivers() -> Self {
        let names = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"];
        Self(names.map(|name| (name, "/no/driver.json".into())).into())
    }

    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs(self.0.iter().map(|(name, value)| (name, value)))
    }

    /// Asks the `tachylite` command what it sees. The loader goes on without a layer that it cannot
    /// load, so its log is the only evidence of validation.
    pub fn probe(&self, tachylite: &Path) -> Result<Probe> {
        let mut command = Command::new(tachylite);
        command
            .args(["devices", "--json"])
            .env("VK_LOADER_DEBUG", "layer");
        let output = self.apply(&mut command).output()?;
        let (report, log) = (&output.stdout, String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(report).with_context(|| {
            let (status, report) = (output.status, String::from_utf8_lossy(report));
            format!("`tachylite devices` ended with {status}: {report}{log}")
        })?;
        let best = &report["gpus"][0];
        let reason = || {
            report["no_gpu_reason"]
                .as_str()
                .unwrap_or("no device")
                .to_owned()
        };
        Ok(Probe {
            device: best["name"].as_str().map(str::to_owned).ok_or_else(reason),
            hardware: best["software"] == false,
            validated: log
                .lines()
                .any(|line| line.contains("Insert instance layer") && line.contains(LAYER)),
        })
    }
}
