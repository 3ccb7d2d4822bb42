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
            Ok(old) if is_regular(&old)? => Self::beside(&fs::canonicalize(path)?, fill),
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
        // tempfile's own way makes a private file, which Windows also marks as temporary.
        let create = |path: &Path| File::create_new(path);
        let (mut file, temporary) =
            (builder.make_in(path.parent().unwrap_or(&path), create)?).into_parts();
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
        let Some(mut temporary) = self.temporary else {
            return Ok(());
        };
        // On Windows `TempPath::persist` takes no long path, and replaces no file that is open.
        fs::rename(&temporary, &self.path).map_err(|cause| failure(&self.path, cause))?;
        temporary.disable_cleanup(true);
        Ok(())
    }
}

fn is_regular(file: &File) -> io::Result<bool> {
    // The metadata of a pipe is like a file's there, and a device has none.
    #[cfg(windows)]
    return Ok(winapi_util::file::typ(file)?.is_disk());
    #[cfg(not(windows))]
    Ok(file.metadata()?.is_file())
}

fn failure(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot write {path:?}: {cause}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_written_to_directly() -> Result<()> {
        let device = if cfg!(windows) { "NUL" } else { "/dev/null" };
        let written = AtomicFile::write(Path::new(device), b"contents")?;
        assert!(written.temporary.is_none());
        written.commit()
    }
}
