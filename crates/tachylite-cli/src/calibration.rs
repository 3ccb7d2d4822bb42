//! `--calibration DIR`

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tachylite::{Calibration, Model, Session};

use crate::inputs::{self, InputFile};

/// Runs a session on each sample in a folder. A sample is a tensor file or a folder of them.
pub fn calibrate(session: &Session, folder: &Path) -> Result<Calibration> {
    let mut samples = Vec::new();
    for entry in entries(folder)? {
        let mut files = match entry.is_dir() {
            true => entries(&entry)?,
            false => vec![entry.clone()],
        };
        files.retain(|file| is_input(file));
        samples.extend((!files.is_empty()).then_some((entry, files)));
    }
    ensure!(
        !samples.is_empty(),
        "{} has no samples: each is a .npy, .npz or .pb file, or a folder of them",
        folder.display()
    );

    let style = ProgressStyle::with_template("calibrating {wide_bar} {pos}/{len} {eta}")?;
    let bar = ProgressBar::new(samples.len() as u64).with_style(style);
    // Samples are read as they are needed, since all of them together may not fit in memory.
    let (mut current, mut unread) = (folder, Ok(()));
    let values = samples.iter().map_while(|(entry, files)| {
        current = entry;
        bar.inc(1);
        let files = Vec::from_iter(files.iter().map(|file| input_file(session.model(), file)));
        let values = inputs::sample(session.model(), &files);
        values.map_err(|error| unread = Err(error)).ok()
    });
    let calibration = session.calibrate(values);
    let outcome = unread.and_then(|()| Ok(calibration?));
    outcome.with_context(|| format!("calibrating with {}", current.display()))
}

/// A file that is named after an input is that input, since in any other order tensors of one
/// type, such as tokens and their mask, would swap places unnoticed.
fn input_file<'a>(model: &Model, file: &'a Path) -> InputFile<'a> {
    let is_named = |name: &&str| model.inputs().iter().any(|port| port.name() == *name);
    let stem = file.file_stem().and_then(OsStr::to_str);
    let is_archive = file.extension() == Some("npz".as_ref());
    (stem.filter(is_named).filter(|_| !is_archive), file)
}

/// What a folder holds, with `input_2` before `input_10`.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.with_context(|| format!("listing {}", folder.display()))?;
    paths.sort();
    paths.sort_by_key(|path| path.as_os_str().len());
    Ok(paths)
}

/// The data sets of ONNX's tests hold outputs too.
fn is_input(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_tensor = [".npy", ".npz", ".pb"].iter().any(|it| name.ends_with(it));
    is_tensor && !name.starts_with("output_") && !name.starts_with('.')
}
