//! Copying on Linux, which tells what a folder is on, how much room it has, and where a file has holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{SeekFrom, fstatvfs, ioctl_ficlone, seek, statfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// tmpfs and ramfs. A copy there would take as much memory as reading does, and hide it.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// File systems on which another machine can take away a file that is open here, and a write can
/// fail after it has returned.
const ON_A_NETWORK: [u32; 9] = [
    0x0000_6969, // NFS
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB 2
    0x00c3_6400, // Ceph
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x1983_0326, // BeeGFS
    0x5346_414f, // OpenAFS
    0x6b41_4653, // the kernel's AFS
];

/// A copy leaves as much room on its disk as it takes, up to this.
const MOST_SPARE_BYTES: u64 = 1 << 30;

pub(super) fn make_in(folder: &Path, source: &File, length: u64) -> io::Result<File> {
    let kind = statfs(folder)?.f_type as u32;
    if IN_MEMORY.contains(&kind) || ON_A_NETWORK.contains(&kind) {
        return Err(io::Error::other("not on a local disk"));
    }
    // Writing past this limit raises `SIGXFSZ`.
    if (getrlimit(Resource::Fsize).current).is_some_and(|limit| length > limit) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let copy = tempfile::tempfile_in(folder)?;
    if ioctl_ficlone(&copy, source).is_err() {
        let disk = fstatvfs(&copy)?;
        let needed = length.min(source.metadata()?.blocks().saturating_mul(512));
        if disk.f_bavail.saturating_mul(disk.f_frsize) < needed + needed.min(MOST_SPARE_BYTES) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        copy_around_holes(source, &copy, length)?;
    }
    copy.set_len(length)?;
    Ok(copy)
}

fn copy_around_holes(source: &File, copy: &File, length: u64) -> io::Result<()> {
    let mut end = 0;
    while end < length {
        let (start, hole) = match seek(source, SeekFrom::Data(end)) {
            Ok(start) => (start, seek(source, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => break,
            // The file system cannot tell where the holes are.
            Err(_) => (end, length),
        };
        end = if hole > start {
            hole.min(length)
        } else {
            length
        };
        super::copy_range(source, copy, start.min(end), end)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn holes_stay_holes() {
        const LENGTH: u64 = 64 << 20;
        let [source, copy] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        source.set_len(LENGTH).unwrap();
        let places = [5000, LENGTH / 2];
        for place in places {
            source.write_all_at(b"data", place).unwrap();
        }
        copy_around_holes(&source, &copy, LENGTH).unwrap();
        for place in places {
            let mut found = [1; 6];
            copy.read_exact_at(&mut found, place - 1).unwrap();
            assert_eq!(&found, b"\0data\0");
        }
        let blocks = |file: &File| file.metadata().unwrap().blocks();
        assert!(blocks(&copy) <= 2 * blocks(&source));
    }

    #[test]
    fn a_folder_in_memory_is_passed_over() {
        let folder = Path::new("/dev/shm");
        if statfs(folder).is_ok_and(|found| found.f_type as u32 == IN_MEMORY[0]) {
            let error = make_in(folder, &tempfile::tempfile().unwrap(), 0).unwrap_err();
            assert_eq!(error.to_string(), "not on a local disk");
        }
    }
}
