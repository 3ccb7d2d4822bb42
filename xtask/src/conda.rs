//! Packages from conda-forge, through whichever of its clients the machine has.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{self, Run};

pub fn client() -> Option<&'static str> {
    let clients = ["micromamba", "mamba", "conda"];
    clients.into_iter().find(|client| process::exists(client))
}

/// Makes an environment in `prefix`, which must not exist.
pub fn create(prefix: &Path, packages: &[&str]) -> Result<()> {
    let client = client().context("this needs micromamba, mamba or conda on the PATH")?;
    Command::new(client)
        .args(["create", "--yes", "--quiet", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(packages)
        .run()
}
