//! The cache folder of each system.

use std::fs;

use crate::{DENSE, Outcome, case, tachylite};

#[test]
fn loading_makes_the_users_cache_folder_and_leaves_nothing_in_it() {
    let home = tempfile::tempdir().unwrap();
    let (variable, cache) = match std::env::consts::OS {
        "windows" => ("LOCALAPPDATA", "tachylite"),
        "macos" => ("HOME", "Library/Caches/tachylite"),
        _ => ("HOME", ".cache/tachylite"),
    };
    // A `doc_string` of 2^17 bytes makes the file too large to be simply read.
    let mut model = fs::read(case(DENSE)).unwrap();
    model.extend([6 << 3 | 2, 0x80, 0x80, 8]);
    model.extend([b' '].repeat(1 << 17));
    fs::write(home.path().join("modèle.onnx"), model).unwrap();

    let user = home.path().join("Zoë 王");
    let printed = tachylite(&["run", "modèle.onnx", "--target=cpu"])
        .current_dir(&home)
        .env_remove("TACHYLITE_CACHE_DIR")
        .env_remove("XDG_CACHE_HOME")
        .env(variable, &user)
        .succeeds();
    assert!(printed.report.contains("ran on cpu"));
    assert_eq!(fs::read_dir(user.join(cache)).unwrap().count(), 0);
}
