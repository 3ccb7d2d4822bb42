//! Copies of files that have no name, so that nothing else can open them. On Windows a copy may have
//! one, but is opened without sharing.
//!
//! The system may drop a copy's pages from memory, which it cannot do with the heap's unless there is
//! swap. It frees the copy when the last process that maps it ends, however that happens. A file
//! system that can share blocks between files, as Btrfs and XFS can, copies nothing.

#[cfg(target_os = "linux")]
mod linux;

use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

#[cfg(target_os = "linux")]
use self::linux::make_in;

/// `$TACHYLITE_CACHE_DIR` (none if that is empty), else `tachylite` in the user's cache directory.
pub fn cache_directory() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("TACHYLITE_CACHE_DIR") {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let variable = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|path| path.is_absolute());
    let caches = if cfg!(windows) {
        variable("LOCALAPPDATA")
    } else if cfg!(target_os = "macos") {
        Some(env::home_dir()?.join("Library/Caches"))
    } else {
        variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    Some(caches?.join("tachylite"))
}

/// A copy of a file of that length in the first folder that can take it, or why none can.
///
/// The file's own folder is not tried: a server that watches it would see a change on every load.
pub(super) fn make(source: &File, length: u64) -> Result<File, String> {
    let cache = cache_directory().inspect(|folder| {
        // A failure shows when the copy is made.
        let _ = fs::create_dir_all(folder);
    });
    let folders = [
        cache,
        Some(env::temp_dir()),
        cfg!(unix).then(|| "/var/tmp".into()),
    ];
    let mut causes = Vec::new();
    for folder in folders.into_iter().flatten() {
        match make_in(&folder, source, length) {
            Ok(copy) => return Ok(copy),
            Err(cause) => causes.push(format!("{folder:?}: {cause}")),
        }
    }
    Err(causes.join("; "))
}

/// Copies one range of a file to the same place in another.
fn copy_range(mut source: &File, mut copy: &File, start: u64, end: u64) -> io::Result<()> {
    source.seek(SeekFrom::Start(start))?;
    copy.seek(SeekFrom::Start(start))?;
    match io::copy(&mut source.take(end - start), &mut copy)? == end - start {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

#[cfg(not(target_os = "linux"))]
fn make_in(folder: &std::path::Path, source: &File, length: u64) -> io::Result<File> {
    let copy = tempfile::tempfile_in(folder)?;
    copy_range(source, &copy, 0, length)?;
    Ok(copy)
}
