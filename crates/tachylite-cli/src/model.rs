//! Finding the model that an argument names.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tachylite::Model;

/// The model's file, which is downloaded first if `argument` is `hf:OWNER/REPO/PATH`.
pub fn locate(argument: &Path) -> Result<PathBuf> {
    locate_as(argument, Kind::Single)
}

/// As [`locate`], for a language model with its tokenizer and configs.
pub fn locate_text_model(argument: &Path) -> Result<PathBuf> {
    locate_as(argument, Kind::Text)
}

enum Kind {
    Single,
    Text,
}

fn locate_as(argument: &Path, kind: Kind) -> Result<PathBuf> {
    match argument.to_str().and_then(|text| text.strip_prefix("hf:")) {
        Some(name) => download(name, kind),
        None => Ok(argument.to_owned()),
    }
}

/// Fails if writing to `path` would destroy one of the model's own files.
pub fn check_destination(model: &Model, path: &Path) -> Result<()> {
    ensure!(
        !model.is_loaded_from(path),
        "cannot write {path:?}: that is one of the model's own files"
    );
    Ok(())
}

#[cfg(not(feature = "hub"))]
fn download(name: &str, _: Kind) -> Result<PathBuf> {
    anyhow::bail!("downloading {name:?} needs the command's cargo feature `hub`")
}

#[cfg(feature = "hub")]
fn download(name: &str, kind: Kind) -> Result<PathBuf> {
    use indicatif::{ProgressBar, ProgressStyle};
    use tachylite::hub::{self, Progress};

    use crate::text::{printable, tell};

    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    // A bar clears itself when it is dropped, and draws nothing unless there is a terminal.
    let mut bar = ProgressBar::hidden();
    let show = |progress: Progress<'_>| {
        if progress.received == 0 {
            bar.finish_and_clear();
            tell("note", format_args!("downloading {}", progress.file));
            bar = (progress.total).map_or_else(ProgressBar::no_length, ProgressBar::new);
            bar.set_style(style.clone());
            bar.set_message(printable(progress.file));
        }
        bar.set_position(progress.received);
    };
    Ok(match kind {
        Kind::Single => hub::fetch_model(name, show)?,
        Kind::Text => hub::fetch_text_model(name, show)?,
    })
}
