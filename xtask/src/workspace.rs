//! Where things are: the checkout, and the folder for what is installed or exported.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

/// The file in an installed folder that says what it was made from.
const STAMP: &str = "spec";

/// The checkout, and a cache that all of a user's checkouts share.
///
/// The cache is `TACHYLITE_DEV_DIR`, or `tachylite-dev` in `XDG_CACHE_HOME` or `~/.cache`.
pub struct Workspace {
    root: PathBuf,
    cache: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        // Cargo's run-time value stays right when a built checkout is moved or copied.
        let xtask = variable("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        let caches = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache = variable("TACHYLITE_DEV_DIR").or_else(|| Some(caches?.join("tachylite-dev")));
        Ok(Self {
            root: xtask.parent().context("xtask is in no folder")?.to_owned(),
            cache: std::path::absolute(cache.context("no home folder: set TACHYLITE_DEV_DIR")?)?,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn cached(&self, name: &str) -> PathBuf {
        self.cache.join(name)
    }

    /// The folder of the models that a script's `arguments` ask for.
    pub fn models(&self, arguments: &[OsString]) -> PathBuf {
        let seeded = arguments.iter().any(|argument| argument == "--seeded");
        self.cached(if seeded { "models-seeded" } else { "models" })
    }

    /// Cargo, in the checkout. `arguments` are split at spaces.
    pub fn cargo(&self, arguments: &str) -> Command {
        let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        command.args(arguments.split(' ')).current_dir(&self.root);
        // `cargo run` describes xtask in these. Build scripts that watch them would see a change
        // each time one goes from plain cargo to xtask, and everything after them be built again.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                command.env_remove(&name);
            }
        }
        command
    }

    /// Whether the cached folder `name` was last made from `spec`.
    pub fn is_installed(&self, name: &str, spec: &str) -> bool {
        fs::read_to_string(self.cached(name).join(STAMP)).is_ok_and(|found| found == spec)
    }

    /// The cached folder `name`, made anew by `install` unless it was last made from `spec`.
    pub fn installed(
        &self,
        name: &str,
        spec: &str,
        install: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.cached(name);
        let fill = || {
            fs::create_dir_all(&self.cache)?;
            let lock = fs::File::create(folder.with_extension("lock"))?;
            lock.lock()?;
            if self.is_installed(name, spec) {
                return Ok(());
            }
            if folder.exists() {
                fs::remove_dir_all(&folder)?;
            }
            install(&folder)?;
            anyhow::Ok(fs::write(folder.join(STAMP), spec)?)
        };
        fill().with_context(|| format!("installing {}", folder.display()))?;
        Ok(folder)
    }
}

pub fn variable(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}
