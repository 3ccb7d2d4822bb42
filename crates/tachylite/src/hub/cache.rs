//! The cache's layout, which is shared with the Hub's other clients.
//!
//! ```text
//! models--OWNER--REPO/blobs/ETAG              the contents, or another client's link to them
//! models--OWNER--REPO/blobs/ETAG.incomplete   their start, from which a download resumes
//! models--OWNER--REPO/snapshots/COMMIT/PATH   a link to a blob
//! models--OWNER--REPO/refs/REVISION           the commit that a branch or tag last named
//! .locks/models--OWNER--REPO/ETAG.lock        held by whoever is downloading that blob
//! ```
//!
//! A blob gets its name only when it is whole, so whatever can be found is complete.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Error;
use super::address::{Address, is_file_name};
use super::server::{Interrupted, RemoteFile};
use crate::atomic_file::AtomicFile;

/// The part of the cache that concerns one file.
pub(super) struct Cache<'a> {
    address: &'a Address,
    repository: PathBuf,
    locks: PathBuf,
}

impl<'a> Cache<'a> {
    pub fn new(root: &Path, address: &'a Address) -> Self {
        let folder = format!("models--{}--{}", address.owner, address.repository);
        Self {
            address,
            repository: root.join(&folder),
            locks: root.join(".locks").join(folder),
        }
    }

    /// The file as of the last time its revision was looked up, and that commit.
    pub fn find(&self) -> Option<(PathBuf, String)> {
        let (folder, commit) = self.find_snapshot()?;
        let path = folder.join(&self.address.path);
        path.is_file().then_some((path, commit))
    }

    /// As [`Cache::find`], for the folder of all the repository's files.
    pub fn find_snapshot(&self) -> Option<(PathBuf, String)> {
        let commit = if self.address.names_a_commit() {
            self.address.revision.clone()
        } else {
            fs::read_to_string(self.reference()).ok()?.trim().to_owned()
        };
        let folder = self.snapshot(&commit);
        (is_file_name(&commit) && folder.is_dir()).then_some((folder, commit))
    }

    /// Enters `file`, calling `download` on as much as there is of its contents unless that is all.
    pub fn store(
        &self,
        file: &RemoteFile,
        download: impl FnOnce(&mut File) -> Result<(), Interrupted>,
    ) -> Result<PathBuf, Error> {
        let path = self.snapshot(&file.commit).join(&self.address.path);
        match self.fill(&path, &file.etag, download) {
            Ok(()) => {
                self.remember(&file.commit);
                Ok(path)
            }
            Err(Interrupted::Source(error)) => Err(error),
            Err(Interrupted::Sink(reason)) => Err(Error::Cache {
                path: self.repository.clone(),
                reason,
            }),
        }
    }

    fn fill(
        &self,
        path: &Path,
        etag: &str,
        download: impl FnOnce(&mut File) -> Result<(), Interrupted>,
    ) -> Result<(), Interrupted> {
        if path.is_file() {
            return Ok(());
        }
        let lock = open(&self.locks.join(format!("{etag}.lock")))?;
        lock.lock()?;

        let blob = self.repository.join("blobs").join(etag);
        if !blob.is_file() {
            let partial = blob.with_added_extension("incomplete");
            let mut file = open(&partial)?;
            if let Err(error) = download(&mut file) {
                if file.metadata().is_ok_and(|left| left.len() == 0) {
                    // The download's error is the one worth reporting.
                    let _ = fs::remove_file(&partial);
                }
                return Err(error);
            }
            file.sync_all()?;
            drop(file);
            fs::rename(&partial, &blob)?;
        }
        // Whoever held the lock before may have made the link.
        if !path.is_file() {
            self.link(path, etag)?;
        }
        Ok(())
    }

    fn link(&self, path: &Path, etag: &str) -> io::Result<()> {
        create_parent(path)?;
        if path.is_symlink() {
            fs::remove_file(path)?;
        }
        let blob = Path::new("blobs").join(etag);
        #[cfg(unix)]
        {
            // A relative link survives moving the cache.
            let up = "../".repeat(self.address.path.split('/').count() + 1);
            if std::os::unix::fs::symlink(Path::new(&up).join(&blob), path).is_ok() {
                return Ok(());
            }
        }
        // Where there are no links the Python client also moves the blob into the snapshot.
        fs::rename(self.repository.join(blob), path)
    }

    /// Records the commit that the revision names.
    pub fn remember(&self, commit: &str) {
        // A cache that is read-only still serves what it has.
        if let Err(error) = self.write_reference(commit) {
            tracing::warn!("the cache does not record the revision: {error}");
        }
    }

    fn write_reference(&self, commit: &str) -> io::Result<()> {
        let reference = self.reference();
        let known = fs::read_to_string(&reference).is_ok_and(|known| known == commit);
        if known || self.address.names_a_commit() {
            return Ok(());
        }
        create_parent(&reference)?;
        let written = AtomicFile::write(&reference, commit.as_bytes());
        (written.and_then(AtomicFile::commit)).map_err(io::Error::other)
    }

    fn reference(&self) -> PathBuf {
        self.repository.join("refs").join(&self.address.revision)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.repository.join("snapshots").join(commit)
    }
}

/// Opens a file as it is, or makes it.
fn open(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    let mut options = File::options();
    (options.read(true).write(true).create(true).truncate(false)).open(path)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
