//! Writing a file beside its place and then renaming it, so that a failure leaves the old one whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tachylite_ir::{Error, Result, error};
use tempfile::TempPath;

/// A file that has been written and is not yet in its place. Dropping it leaves no trace.
pub struct Replacement {
    /// `None` for a pipe or a device, which was written to directly.
    temporary: Option<TempPath>,
    path: PathBuf,
}

impl Replacement {
    /// Writes what is to replace the file at `path`, or the file that a link there leads to.
    pub fn write(path: &Path, contents: &[u8]) -> Result<Self> {
        Self::write_beside(path, contents).map_err(|cause| failure(path, cause))
    }

    fn write_beside(path: &Path, contents: &[u8]) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(".tachylite-").suffix(".partial");
        // A temporary file is otherwise private. The process's mask still applies.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        // Opening the old file shows that it may be written to.
        let (path, permissions) = match File::options().write(true).open(path) {
            Ok(old) if old.metadata()?.is_file() => {
                (fs::canonicalize(path)?, Some(old.metadata()?.permissions()))
            }
            Ok(mut stream) => {
                let (temporary, path) = (None, path.to_owned());
                return stream
                    .write_all(contents)
                    .map(|()| Self { temporary, path });
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                (std::path::absolute(path)?, None)
            }
            Err(error) => return Err(error),
        };
        let (mut file, temporary) =
            (builder.tempfile_in(path.parent().unwrap_or(&path))?).into_parts();
        if let Some(permissions) = permissions {
            file.set_permissions(permissions)?;
        }
        file.write_all(contents)?;
        file.sync_all()?;
        let temporary = Some(temporary);
        Ok(Self { temporary, path })
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<()> {
        let renamed = (self.temporary).map_or(Ok(()), |temporary| temporary.persist(&self.path));
        renamed.map_err(|cause| failure(&self.path, cause.error))
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot write {}: {cause}", path.display())
}
