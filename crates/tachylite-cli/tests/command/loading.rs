//! What loading a large file costs, and what happens where it cannot be copied.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use crate::{Outcome, case};

const PADDING_BYTES: u64 = 48 << 20;

#[test]
fn a_large_file_stays_out_of_memory_unless_no_disk_can_take_it() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let original = case("file_external_data_at_offsets_in_one_file");
    for entry in fs::read_dir(original.parent().unwrap()).unwrap() {
        let path = entry.unwrap().path();
        let copy = folder.path().join(path.file_name().unwrap());
        if fs::copy(&path, &copy).is_ok() && path != original {
            let mut data = OpenOptions::new().append(true).open(copy).unwrap();
            data.write_all(&vec![1; PADDING_BYTES as usize]).unwrap();
        }
    }
    let is_in_memory = |limit: &str, cache: &Path| {
        let printed = Command::new("sh")
            .args(["-c", &format!("{limit} exec \"$@\""), "sh"])
            .arg(env!("CARGO_BIN_EXE_tachylite"))
            .args("perf model.onnx --target cpu --json --warm-up 0 --iterations 1".split(' '))
            .current_dir(folder.path())
            .env_remove("TACHYLITE_LOG")
            .env("TACHYLITE_CACHE_DIR", cache)
            .env("TMPDIR", folder.path())
            .succeeds();
        let bytes = |measure: &str| printed.json()[measure].as_u64().unwrap();
        let is_resident = bytes("peak_memory_bytes") - bytes("memory_before_bytes") > PADDING_BYTES;
        assert_eq!(printed.notes.contains("stays in memory"), is_resident);
        is_resident
    };
    let cache = folder.path().join("cache");
    assert!(!is_in_memory("", &cache));
    assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);
    // Nobody can make a folder inside a file, so the next folder takes the copy.
    assert!(!is_in_memory("", &folder.path().join("model.onnx/cache")));
    assert!(is_in_memory("ulimit -f 1 &&", &cache));
}
