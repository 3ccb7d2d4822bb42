//! Which sample of the tests a slow target runs. It turns with the commit, so that in time all are run.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use walkdir::WalkDir;

use crate::workspace::Workspace;

const VARIABLE: &str = "TACHYLITE_SAMPLE";

/// The variable that tells the tests, and its value: the user's, or else one derived from the source.
pub fn choose(workspace: &Workspace) -> Result<(&'static str, String)> {
    let root = workspace.root();
    let number = match (env::var(VARIABLE), commit(root)) {
        (Ok(number), _) => number,
        (_, Some(commit)) => commit.to_string(),
        _ => hash_of_source(root)?.to_string(),
    };
    eprintln!("{VARIABLE}={number} picks this run's sample of the tests");
    Ok((VARIABLE, number))
}

/// The first digits of the commit's hash.
fn commit(root: &Path) -> Option<u32> {
    let mut git = Command::new("git");
    git.args(["--git-dir=.git", "rev-parse", "HEAD"])
        .current_dir(root);
    let hash = String::from_utf8(git.output().ok()?.stdout).ok()?;
    u32::from_str_radix(hash.get(..6)?, 16).ok()
}

/// Stands in for the commit where there is no git, or no repository.
fn hash_of_source(root: &Path) -> Result<u32> {
    let mut hasher = DefaultHasher::new();
    for entry in WalkDir::new(root.join("crates")).sort_by_file_name() {
        let path = entry?.into_path();
        if path
            .extension()
            .is_some_and(|kind| kind == "rs" || kind == "spv")
        {
            fs::read(path)?.hash(&mut hasher);
        }
    }
    Ok((hasher.finish() >> 40) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_repository_the_source_turns_the_sample() -> Result<()> {
        let root = tempfile::tempdir()?;
        fs::create_dir(root.path().join("crates"))?;
        let hash_with = |source: &str| {
            fs::write(root.path().join("crates/lib.rs"), source)?;
            hash_of_source(root.path())
        };
        assert_eq!(commit(root.path()), None);
        assert_eq!(hash_with("mod a;")?, hash_with("mod a;")?);
        assert_ne!(hash_with("mod a;")?, hash_with("mod b;")?);
        Ok(())
    }
}
