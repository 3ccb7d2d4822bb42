//! What is worth keeping between processes, one file each: compiled pipelines and tuned tilings.
//!
//! With a file per entry, threads and processes never contend and a model reads only what it uses.
//! A file starts with a checksum, because drivers crash on damaged data. Any of them may be deleted
//! at any time, so a failure here is logged and costs only time.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

/// Room for some thousands of pipelines; a model has a few dozen.
const CAPACITY_BYTES: u64 = 256 << 20;
const EXTENSION: &str = "cache";

pub(crate) struct CacheFiles {
    directory: PathBuf,
    driver: [u8; 16],
    grown: AtomicBool,
}

impl CacheFiles {
    pub fn new(cache_directory: &Path, kind: &str, driver: [u8; 16]) -> Self {
        Self {
            directory: cache_directory.join(kind),
            driver,
            grown: AtomicBool::new(false),
        }
    }

    /// Two keys with one hash cost only time: a driver has its own keys inside a pipeline's data, and
    /// every tiling is right.
    fn path(&self, key: &impl Hash) -> PathBuf {
        let name = format!("{:016x}.{EXTENSION}", self.hash(key));
        self.directory.join(name)
    }

    fn hash(&self, value: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.driver, value).hash(&mut hasher);
        hasher.finish()
    }

    pub fn read(&self, key: &impl Hash) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)).ok()?;
        let (checksum, data) = file.split_first_chunk()?;
        (u64::from_le_bytes(*checksum) == self.hash(data)).then(|| data.to_vec())
    }

    pub fn write(&self, key: &impl Hash, data: &[u8]) {
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.directory)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
            file.write_all(&self.hash(data).to_le_bytes())?;
            file.write_all(data)?;
            file.persist(self.path(key))?;
            Ok(())
        };
        match write() {
            Ok(()) => self.grown.store(true, Ordering::Relaxed),
            Err(error) => {
                let directory = self.directory.display();
                tracing::info!("nothing can be cached in {directory}: {error}");
            }
        }
    }

    /// Deletes the oldest files, if those written since the last call took the cache past its size.
    pub fn trim(&self) {
        if self.grown.swap(false, Ordering::Relaxed)
            && let Err(error) = self.trim_to(CAPACITY_BYTES)
        {
            tracing::info!("the cache could not be trimmed: {error}");
        }
    }

    fn trim_to(&self, capacity: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            if path.extension().is_some_and(|found| found == EXTENSION) {
                let metadata = path.metadata()?;
                files.push((metadata.modified()?, metadata.len(), path));
            }
        }
        files.sort();
        let mut kept = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            kept += bytes;
            if kept > capacity {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_files_and_other_drivers_files_are_misses() {
        let directory = tempfile::tempdir().unwrap();
        let files = CacheFiles::new(directory.path(), "tests", [1; 16]);
        files.write(&0, b"compiled");
        assert_eq!(files.read(&0).unwrap(), b"compiled");
        let other_driver = CacheFiles::new(directory.path(), "tests", [2; 16]);
        assert_eq!(other_driver.read(&0), None);

        let mut bytes = fs::read(files.path(&0)).unwrap();
        bytes.pop();
        fs::write(files.path(&0), bytes).unwrap();
        assert_eq!(files.read(&0), None);
    }

    #[test]
    fn trimming_keeps_what_fits() {
        let directory = tempfile::tempdir().unwrap();
        let files = CacheFiles::new(directory.path(), "tests", [1; 16]);
        (0..5).for_each(|word| files.write(&word, &[0; 92]));
        files.trim_to(250).unwrap();
        let kept = (0..5).filter_map(|word| files.read(&word));
        assert_eq!(kept.count(), 2);
    }
}
