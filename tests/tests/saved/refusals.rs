//! Files that cannot be opened, or written.

use std::fs;

use anyhow::Result;
use tachylite::{ErrorKind, Model, Session};

use crate::{case, cpu, forge, program, saved};

fn small_file() -> Result<Vec<u8>> {
    saved(&Session::new(
        case("cast_through_int_drops_fraction")?,
        &cpu(),
    )?)
}

#[track_caller]
fn assert_refused(file: &[u8], kind: ErrorKind, reason: &str) {
    let error = Model::from_bytes(file).unwrap_err();
    assert!(error.to_string().contains(reason), "{error}");
    assert_eq!(error.kind(), kind);
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() -> Result<()> {
    let file = small_file()?;
    for length in 1..file.len() {
        assert_refused(&file[..length], ErrorKind::InvalidModel, "cut short");
    }
    assert_refused(
        &[&file[..], b"\n"].concat(),
        ErrorKind::InvalidModel,
        "corrupt",
    );
    Ok(())
}

#[test]
fn a_file_with_any_byte_changed_is_refused() -> Result<()> {
    let mut file = small_file()?;
    for position in 8..file.len() {
        let bit = 1 << (position % 8);
        file[position] ^= bit;
        assert_refused(&file, ErrorKind::InvalidModel, "corrupt");
        file[position] ^= bit;
    }
    Ok(())
}

#[test]
fn another_kind_of_file_is_refused_by_its_path() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.tachy");
    for (contents, reason) in [
        ("", "the saved model is empty"),
        ("<html>", "not a saved model"),
    ] {
        fs::write(&path, contents)?;
        let error = Model::load(&path).unwrap_err().to_string();
        assert_eq!(error, format!("{}: {reason}", path.display()));
    }
    Ok(())
}

#[test]
fn what_a_newer_release_adds_is_named() -> Result<()> {
    let file = saved(&Session::new(
        program::every_operator()?,
        &program::options(),
    )?)?;
    let changes: [(&[u8], &[u8], &str); 4] = [
        (b"\r\n\x01", b"\r\n\x02", "version 2"),
        (b"pinned_nodes", b"future_thing", "future_thing"),
        (b"\"operator\":\"gelu\"", b"\"operator\":\"zelu\"", "zelu"),
        (b"\"name\":\"ref\"", b"\"name\":\"npu\"", "npu"),
    ];
    for (old, new, reason) in changes {
        let newer = forge(file.clone(), old, new);
        assert_refused(&newer, ErrorKind::Unsupported, "needs a newer Tachylite");
        assert_refused(&newer, ErrorKind::Unsupported, reason);
    }
    Ok(())
}

#[test]
fn a_manifest_that_points_nowhere_is_refused() -> Result<()> {
    let file = saved(&Session::new(
        program::every_operator()?,
        &program::options(),
    )?)?;
    let forged = forge(file, b"\"inputs\":[0]", b"\"inputs\":[9]");
    assert_refused(&forged, ErrorKind::InvalidModel, "before it is added");
    Ok(())
}

#[test]
fn a_failure_to_write_leaves_nothing_behind() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("folder"))?;
    let session = Session::new(case("cast_through_int_drops_fraction")?, &cpu())?;
    for name in ["folder", "absent/model.tachy"] {
        let error = session.save(folder.path().join(name)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains("cannot write"), "{error}");
    }
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}
