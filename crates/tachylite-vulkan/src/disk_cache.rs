//! The disk cache of compiled pipelines and autotuning results, with one file for each.
//!
//! So threads and processes never contend, and a model reads only what it uses. A file starts with
//! a checksum, because drivers crash on damaged data. Any of them may be deleted at any time, so a
//! failure here is logged and costs only time.

use std::ffi::OsStr;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

/// Room for some thousands of pipelines; a model has a few dozen.
const CAPACITY_BYTES: u64 = 256 << 20;
const EXTENSION: &str = "cache";
const PARTIAL_EXTENSION: &str = "partial";

pub(crate) struct DiskCache {
    directory: PathBuf,
    driver: [u8; 16],
    grown: AtomicBool,
}

impl DiskCache {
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
            let suffix = format!(".{PARTIAL_EXTENSION}");
            // tempfile's own ways to make and rename a file take no long path on Windows.
            let mut options = fs::File::options();
            options.write(true).create_new(true);
            // A pipeline tells of the model that it is for.
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            let mut file = (tempfile::Builder::new().suffix(&suffix))
                .make_in(&self.directory, |path| options.open(path))?;
            file.write_all(&self.hash(data).to_le_bytes())?;
            file.write_all(data)?;
            fs::rename(&file, self.path(key))?;
            file.disable_cleanup(true);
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

    /// Another process may be trimming too, so any file may vanish meanwhile. What a killed process
    /// left half written counts as well.
    fn trim_to(&self, capacity: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            let is_ours = |found: &OsStr| found == EXTENSION || found == PARTIAL_EXTENSION;
            if path.extension().is_some_and(is_ours)
                && let Ok(metadata) = path.metadata()
            {
                files.push((metadata.modified()?, metadata.len(), path));
            }
        }
        files.sort();
        let mut kept = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            kept += bytes;
            if kept > capacity
                && let Err(error) = fs::remove_file(path)
                && error.kind() != io::ErrorKind::NotFound
            {
                return Err(error);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_may_be_long_and_in_any_script() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join(["Кэш 缓存"; 40].join("/"));
        let files = DiskCache::new(&directory, "pipelines", [0; 16]);
        for data in [b"old", b"new"] {
            files.write(&0, data);
            assert_eq!(files.read(&0).unwrap(), data);
        }
    }

    #[test]
    #[cfg(unix)]
    fn only_the_owner_may_read_a_file() {
        use std::os::unix::fs::MetadataExt;

        let directory = tempfile::tempdir().unwrap();
        let files = DiskCache::new(directory.path(), "pipelines", [0; 16]);
        files.write(&0, b"data");
        assert_eq!(fs::metadata(files.path(&0)).unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn damaged_files_and_other_drivers_files_are_misses() {
        let directory = tempfile::tempdir().unwrap();
        let files = DiskCache::new(directory.path(), "tests", [1; 16]);
        files.write(&0, b"compiled");
        assert_eq!(files.read(&0).unwrap(), b"compiled");
        let other_driver = DiskCache::new(directory.path(), "tests", [2; 16]);
        assert_eq!(other_driver.read(&0), None);

        let mut bytes = fs::read(files.path(&0)).unwrap();
        bytes.pop();
        fs::write(files.path(&0), bytes).unwrap();
        assert_eq!(files.read(&0), None);
    }

    #[test]
    fn the_cache_stays_within_its_size_and_spares_what_is_not_its_own() {
        let directory = tempfile::tempdir().unwrap();
        let files = DiskCache::new(directory.path(), "tests", [1; 16]);
        files.write(&0, b"new");
        let names = ["old.cache", "killed.partial", "notes.txt"];
        let paths = names.map(|name| files.directory.join(name));
        for path in &paths {
            let file = fs::File::create(path).unwrap();
            file.set_len(CAPACITY_BYTES).unwrap();
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        files.trim();
        assert_eq!(paths.map(|path| path.exists()), [false, false, true]);
        assert_eq!(files.read(&0).unwrap(), b"new");
    }

    #[test]
    fn those_who_share_a_folder_read_whole_entries_or_none() {
        let directory = tempfile::tempdir().unwrap();
        let work = |byte: u8| {
            let files = DiskCache::new(directory.path(), "tests", [1; 16]);
            for key in (0..8).cycle().take(100) {
                files.write(&key, &[byte; 1000]);
                let is_whole = |data: Vec<u8>| data == [data[0]; 1000];
                assert!(files.read(&key).is_none_or(is_whole));
                files.trim_to(4000).unwrap();
            }
        };
        std::thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || work(byte));
            }
        });
    }

    #[test]
    fn trimming_keeps_what_fits() {
        let directory = tempfile::tempdir().unwrap();
        let files = DiskCache::new(directory.path(), "tests", [1; 16]);
        (0..5).for_each(|key| files.write(&key, &[0; 92]));
        files.trim_to(250).unwrap();
        let kept = (0..5).filter_map(|key| files.read(&key));
        assert_eq!(kept.count(), 2);
    }
}
