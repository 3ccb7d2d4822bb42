//! The Python environment for the benchmarks, the makers of test data and the linters.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::process::Run;
use crate::workspace::{Workspace, variable};

pub struct Python {
    interpreter: PathBuf,
    /// `xtask/python`, with the requirements and the linters' settings.
    tooling: PathBuf,
    /// `tests`, with the packages `benchmarks`, `c_clients` and `testdata`.
    packages: PathBuf,
}

impl Python {
    /// The interpreter that `TACHYLITE_PYTHON` names, or else one with the pinned packages.
    pub fn install(workspace: &Workspace) -> Result<Self> {
        let tooling = workspace.root().join("xtask/python");
        let interpreter = match variable("TACHYLITE_PYTHON") {
            Some(interpreter) => interpreter,
            None => {
                let file = tooling.join("requirements.txt");
                let requirements = fs::read_to_string(&file)?;
                interpreter_in(&workspace.installed("python", &requirements, |prefix| {
                    create_environment(prefix, &requirements)?;
                    Command::new(interpreter_in(prefix))
                        .args(["-m", "pip", "install", "--quiet", "--requirement"])
                        .arg(&file)
                        .env("PIP_ROOT_USER_ACTION", "ignore")
                        .run()
                })?)
            }
        };
        Ok(Self {
            interpreter,
            tooling,
            packages: workspace.root().join("tests"),
        })
    }

    /// Adds what only the benchmark needs, unless the interpreter is the user's own.
    pub fn install_peers(&self) -> Result<()> {
        self.add("requirements-peers.txt", &["--no-deps"])
    }

    /// Likewise what only the Python package needs.
    pub fn install_package_tools(&self) -> Result<()> {
        self.add("requirements-package.txt", &["--no-compile"])
    }

    fn add(&self, requirements: &str, options: &[&str]) -> Result<()> {
        if variable("TACHYLITE_PYTHON").is_some() {
            return Ok(());
        }
        let file = self.tooling.join(requirements);
        self.pip_install(&file).args(options).run()
    }

    /// A folder with the packages of `requirements-NAME.txt`, to put before the environment's.
    pub fn install_apart(&self, workspace: &Workspace, name: &str) -> Result<PathBuf> {
        let file = self.tooling.join(format!("requirements-{name}.txt"));
        let requirements = fs::read_to_string(&file)?;
        let spec = format!("{}\n{requirements}", self.interpreter.display());
        workspace.installed(name, &spec, |target| {
            self.pip_install(&file)
                .args(["--no-deps", "--no-compile", "--target"])
                .arg(target)
                .run()
        })
    }

    fn pip_install(&self, requirements: &Path) -> Command {
        let mut command = self.module("pip");
        command.args(["install", "--quiet", "--requirement"]);
        command.arg(requirements);
        command.env("PIP_ROOT_USER_ACTION", "ignore");
        command
    }

    pub fn interpreter(&self) -> &Path {
        &self.interpreter
    }

    pub fn tooling(&self) -> &Path {
        &self.tooling
    }

    pub fn module(&self, name: &str) -> Command {
        let mut command = Command::new(&self.interpreter);
        command.args(["-m", name]);
        command
    }

    /// One of the project's own modules, such as `testdata.export`.
    pub fn script(&self, name: &str) -> Command {
        self.script_with(name, &self.tooling)
    }

    /// Likewise, with a folder of packages that come before the environment's.
    pub fn script_with(&self, name: &str, packages: &Path) -> Command {
        let mut command = self.module(name);
        let mut path = self.packages.clone().into_os_string();
        path.push(if cfg!(windows) { ";" } else { ":" });
        path.push(packages);
        command.env("PYTHONPATH", path);
        command.env("ORT_DISABLE_TELEMETRY", "1");
        command.env("TRANSFORMERS_VERBOSITY", "error");
        command
    }

    /// Brings the small language models of each exporter up to date, and returns their folder.
    ///
    /// The exporters disagree on the version of transformers. So each has a folder of the packages
    /// that it needs besides or instead of the environment's, and they share PyTorch.
    pub fn export_language_models(&self, workspace: &Workspace) -> Result<PathBuf> {
        let folder = workspace.cached("exports");
        for exporter in ["genai", "optimum"] {
            let packages = self.install_apart(workspace, exporter)?;
            self.script_with("testdata.exports", &packages)
                .arg(exporter)
                .arg(&folder)
                .env("OMP_NUM_THREADS", "1")
                .run()?;
        }
        Ok(folder)
    }
}

/// Brings the models that `arguments` choose up to date; by default, all of them.
pub fn export_models(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    Python::install(workspace)?
        .script("testdata.export")
        .arg("--folder")
        .arg(workspace.models(arguments))
        .args(arguments)
        .run()
}

/// On Linux PyPI's PyTorch brings gigabytes of CUDA with it, so conda-forge's is preferred.
fn create_environment(prefix: &Path, requirements: &str) -> Result<()> {
    if !cfg!(target_os = "linux") || conda::client().is_none() {
        let python = if cfg!(windows) { "python" } else { "python3" };
        return Command::new(python).args(["-m", "venv"]).arg(prefix).run();
    }
    let pinned: Vec<String> = requirements
        .lines()
        .filter_map(|line| match line.split_once("==")? {
            ("torch", version) => Some(format!("pytorch={version}=cpu*")),
            ("torchvision", version) => Some(format!("torchvision={version}=cpu*")),
            _ => None,
        })
        .collect();
    let mut packages = vec!["python=3.12", "pip"];
    packages.extend(pinned.iter().map(String::as_str));
    conda::create(prefix, &packages)
}

pub fn interpreter_in(prefix: &Path) -> PathBuf {
    prefix.join(if cfg!(windows) {
        "Scripts/python.exe"
    } else {
        "bin/python"
    })
}
