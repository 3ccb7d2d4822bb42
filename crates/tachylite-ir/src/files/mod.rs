//! The contents of files, as bytes that nothing done to the files can change.
//!
//! Mapping a user's file would be cheapest, but writing to it would then change a live model, and
//! cutting it short would raise `SIGBUS`. Reading it would keep every weight in memory beside its
//! packed form. So a large file gets a [`private_copy`] on disk, and that is mapped.

mod identity;
mod mapping;
mod private_copy;

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::path::{self, Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;

use self::identity::Identity;
pub use self::mapping::release_pages;
pub use self::private_copy::cache_directory;
use crate::{Error, Result, ensure, error};

/// A file of up to this size is read, which is quicker than a copy and costs little memory.
const LARGEST_READ_BYTES: u64 = 64 << 10;

/// From this size, keeping a file in memory for want of a disk is worth a warning.
const WARNING_BYTES: u64 = 32 << 20;

/// Loads the files of one model or tensor, each once, however many names it has.
#[derive(Default)]
pub struct Loader {
    method: Method,
    files: Vec<LoadedFile>,
    known: HashMap<Stamp, Bytes>,
}

#[derive(Default)]
enum Method {
    #[default]
    Copy,
    Read,
    Map,
}

impl Loader {
    /// A loader that reads files of any size into memory, for contents that are dropped soon.
    pub fn in_memory() -> Self {
        Self {
            method: Method::Read,
            ..Self::default()
        }
    }

    /// A loader that maps the files themselves.
    ///
    /// # Safety
    ///
    /// No file that it loads may be written or cut short while any of its bytes are alive.
    pub unsafe fn in_place() -> Self {
        Self {
            method: Method::Map,
            ..Self::default()
        }
    }

    /// The contents of a file. Fails if it is written meanwhile.
    pub fn load(&mut self, path: &Path) -> Result<Bytes> {
        let file = open(path)?;
        let stamp_now = || Stamp::new(path, &file.metadata()?);
        let stamp = stamp_now().map_err(unreadable(path))?;
        if let Some(bytes) = self.known.get(&stamp) {
            return Ok(bytes.clone());
        }
        let bytes = (self.contents(&file, path, stamp.length)).map_err(unreadable(path))?;
        ensure_unchanged(stamp_now().is_ok_and(|now| now == stamp), path)?;
        self.known.insert(stamp.clone(), bytes.clone());
        self.files.push(LoadedFile {
            path: path::absolute(path).map_err(unreadable(path))?,
            stamp,
            bytes: bytes.clone(),
        });
        Ok(bytes)
    }

    /// The files in the order that they were loaded. Fails if one of several has changed since, for
    /// then the others may belong to its successor.
    pub fn finish(self) -> Result<Vec<LoadedFile>> {
        if self.files.len() > 1 {
            for file in &self.files {
                ensure_unchanged(file.is_unchanged(), &file.path)?;
            }
        }
        Ok(self.files)
    }

    fn contents(&self, file: &File, path: &Path, length: u64) -> io::Result<Bytes> {
        match self.method {
            Method::Copy if length > LARGEST_READ_BYTES => match private_copy::make(file, length) {
                // SAFETY: nothing else can open the copy, and nothing writes through this handle.
                Ok(copy) => unsafe { mapping::map(&copy) },
                Err(causes) => {
                    let message = format!(
                        "{path:?} stays in memory, since no folder can take a copy of it ({causes}); \
                         set TACHYLITE_CACHE_DIR to one on a local disk"
                    );
                    match length >= WARNING_BYTES {
                        true => tracing::warn!("{message}"),
                        false => tracing::info!("{message}"),
                    }
                    read(file, length)
                }
            },
            Method::Copy | Method::Read => read(file, length),
            // SAFETY: the caller of `in_place` keeps the file as it is.
            Method::Map => unsafe { mapping::map(file) },
        }
    }
}

/// A file as it was when it was loaded.
pub struct LoadedFile {
    path: PathBuf,
    stamp: Stamp,
    bytes: Bytes,
}

impl LoadedFile {
    /// What it held.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether its path still leads to the same file, with the same length and time of writing.
    pub fn is_unchanged(&self) -> bool {
        self.stamp.is_at(&self.path)
    }

    /// Whether `path` leads to this file under any name, or to one that has taken its place.
    pub fn is_at(&self, path: &Path) -> bool {
        let places = (path.canonicalize().ok()).zip(self.path.canonicalize().ok());
        self.stamp.is_at(path) || places.is_some_and(|(theirs, ours)| theirs == ours)
    }
}

/// Tells files apart, and the versions of one, without reading them.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Stamp {
    identity: Identity,
    length: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn new(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        Ok(Self {
            identity: Identity::new(path, metadata)?,
            length: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }

    fn is_at(&self, path: &Path) -> bool {
        let found = (path.metadata()).and_then(|metadata| Self::new(path, &metadata));
        found.is_ok_and(|found| found == *self)
    }
}

/// The first bytes of a file: enough to tell what kind it is.
pub fn read_start(path: &Path) -> Result<Bytes> {
    read(&open(path)?, 4096).map_err(unreadable(path))
}

fn open(path: &Path) -> Result<File> {
    // Asked before opening, which would wait for ever on a pipe.
    let is_file = path.metadata().map_err(unreadable(path))?.is_file();
    ensure!(is_file, Io, "cannot read {path:?}: not a regular file");
    File::open(path).map_err(unreadable(path))
}

fn read(mut file: &File, most_bytes: u64) -> io::Result<Bytes> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(most_bytes.try_into().unwrap_or(usize::MAX))?;
    file.rewind()?;
    file.take(most_bytes).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

fn ensure_unchanged(is_unchanged: bool, path: &Path) -> Result<()> {
    ensure!(
        is_unchanged,
        Io,
        "{path:?} changed while it was being loaded"
    );
    Ok(())
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::OutOfMemory => error!(OutOfMemory, "too little memory to read {path:?}"),
        _ => error!(Io, "cannot read {path:?}: {cause}"),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_with_several_names_is_loaded_once() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("data"), [1; 8]).unwrap();
        fs::hard_link(folder.path().join("data"), folder.path().join("link")).unwrap();
        let mut loader = Loader::default();
        let [first, others @ ..] = ["data", "././data", "link"]
            .map(|name| loader.load(&folder.path().join(name)).unwrap());
        assert_eq!(others.map(|other| other.as_ptr()), [first.as_ptr(); 2]);
        assert_eq!(loader.finish().unwrap().len(), 1);
    }

    #[test]
    fn files_from_before_and_after_an_export_are_not_mixed() {
        let folder = tempfile::tempdir().unwrap();
        let [model, data] = ["model", "data"].map(|name| folder.path().join(name));
        let mut loader = Loader::default();
        fs::write(&model, "old").unwrap();
        loader.load(&model).unwrap();
        for path in [&model, &data] {
            fs::write(path, "newer").unwrap();
        }
        loader.load(&data).unwrap();
        let error = loader.finish().err().unwrap().to_string();
        assert!(error.contains("changed while it was being loaded"));
    }
}
