//! The build script of each crate that has a say in a saved plan.
//!
//! A plan is used only by the compiler that made it, and a version number does not change by itself.
//! So each of those crates hashes its own source. That needs neither git nor the other crates'
//! folders, which a packaged crate lacks.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

use std::path::Path;
use std::{fs, io};

use twox_hash::XxHash3_128;
use walkdir::WalkDir;

/// Gives the crate that is being built the hash of its source, as `env!("SOURCE_FINGERPRINT")`.
pub fn emit() -> io::Result<()> {
    let fingerprint = of_folder(Path::new("src"))?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=SOURCE_FINGERPRINT={fingerprint:032x}");
    Ok(())
}

/// Hashes the names and the text of the Rust files, whatever a system puts between folders or at the
/// ends of lines.
fn of_folder(folder: &Path) -> io::Result<u128> {
    let mut hasher = XxHash3_128::new();
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy();
        // Editors and archivers leave hidden files beside the real ones.
        if name.ends_with(".rs") && !name.starts_with('.') {
            let text = fs::read_to_string(entry.path())?.replace("\r\n", "\n");
            hasher.write(format!("{} {name}\0{text}\0", entry.depth()).as_bytes());
        }
    }
    Ok(hasher.finish_128())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(files: &[(&str, &str)]) -> u128 {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("inner")).unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        of_folder(folder.path()).unwrap()
    }

    #[test]
    fn it_follows_the_source_and_nothing_else() {
        let (outer, inner) = (("lib.rs", "a\nb"), ("inner/fold.rs", "c"));
        let original = fingerprint(&[outer, inner]);
        assert_eq!(original, fingerprint(&[inner, ("lib.rs", "a\r\nb")]));
        let litter = [outer, inner, ("._lib.rs", "d"), ("lib.rs~", "d")];
        assert_eq!(original, fingerprint(&litter));
        assert_ne!(original, fingerprint(&[outer, ("inner/fold.rs", "d")]));
        assert_ne!(original, fingerprint(&[outer, ("inner/fuse.rs", "c")]));
    }
}
