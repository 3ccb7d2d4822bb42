//! Atomic writes: a temporary file beside the destination is renamed over it, so that a failure leaves
//! the old file whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tachylite_ir::{Error, Result, error};
use tempfile::TempPath;

/// A file that has been written and is not yet renamed. Dropping it deletes it.
pub struct AtomicFile {
    /// `None` for a pipe or a device, which was written to directly.
    temporary: Option<TempPath>,
    path: PathBuf,
}

impl AtomicFile {
    /// Writes what is to replace the file at `path`, or the file that a link there leads to.
    pub fn write(path: &Path, contents: &[u8]) -> Result<Self> {
        let fill = |file: &mut File| file.write_all(contents);
        // Opening the old file shows that it may be written to.
        let write = || match File::options().write(true).open(path) {
            Ok(old) if old.metadata()?.is_file() => Self::beside(&fs::canonicalize(path)?, fill),
            Ok(mut stream) => {
                let (temporary, path) = (None, path.to_owned());
                fill(&mut stream).map(|()| Self { temporary, path })
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::beside(path, fill),
            Err(error) => Err(error),
        };
        write().map_err(|cause| failure(path, cause))
    }

    /// Has `fill` write what is to replace the file at `path`, or a link there.
    pub(crate) fn fill(
        path: &Path,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<Self> {
        Self::beside(path, fill).map_err(|cause| failure(path, cause))
    }

    fn beside(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(".tachy-").suffix(".partial");
        // A temporary file is otherwise private. The process's mask still applies.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let (mut file, temporary) =
            (builder.tempfile_in(path.parent().unwrap_or(&path))?).into_parts();
        if let Ok(old) = path.metadata() {
            if !old.is_file() {
                return Err(io::Error::other("not a regular file"));
            }
            file.set_permissions(old.permissions())?;
        }
        fill(&mut file)?;
        file.sync_all()?;
        let temporary = Some(temporary);
        Ok(Self { temporary, path })
    }

    /// Renames the file to its destination.
    pub fn commit(self) -> Result<()> {
        let renamed = (self.temporary).map_or(Ok(()), |temporary| temporary.persist(&self.path));
        renamed.map_err(|cause| failure(&self.path, cause.error))
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot write {path:?}: {cause}")
}
