//! What a file keeps when it is renamed, and shares with its hard links.

use std::fs::Metadata;
use std::io;
use std::path::Path;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Identity {
    /// Its volume, and its number there.
    Number(u64, u64),
    /// Its canonical path, on a file system that numbers no files, such as WebDAV.
    #[cfg(windows)]
    Path(std::path::PathBuf),
}

impl Identity {
    #[cfg(unix)]
    pub fn new(_path: &Path, metadata: &Metadata) -> io::Result<Self> {
        use std::os::unix::fs::MetadataExt;
        Ok(Self::Number(metadata.dev(), metadata.ino()))
    }

    #[cfg(windows)]
    pub fn new(path: &Path, _metadata: &Metadata) -> io::Result<Self> {
        let file = winapi_util::file::information(winapi_util::Handle::from_path_any(path)?)?;
        Ok(match file.file_index() {
            0 | u64::MAX => Self::Path(path.canonicalize()?),
            index => Self::Number(file.volume_serial_number(), index),
        })
    }
}
