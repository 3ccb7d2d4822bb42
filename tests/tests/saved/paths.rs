//! The spellings of a path, of which Windows has many.

use std::fs;
use std::path::Path;

use anyhow::Result;
use tachylite::{Model, Session};
use tachylite_tests::onnx_file::{external, graph, model, node};
use tachylite_tests::run;

use crate::cpu;

/// Enough to get a private copy.
const COUNT: usize = 1 << 15;

/// Writes `data/веса` into the folder, and a model that negates what is at `location`.
fn export(folder: &Path, location: &str) -> Result<()> {
    fs::create_dir_all(folder.join("data"))?;
    fs::write(folder.join("data/веса"), 2_f32.to_le_bytes().repeat(COUNT))?;
    let weights = external(&[COUNT as i64], location, 0);
    let negate = graph([node("Neg", "w", "y")], "y").constant("w", weights);
    Ok(fs::write(
        folder.join("模型"),
        Vec::from(model(negate, 17)),
    )?)
}

fn open(path: impl AsRef<Path>) -> Result<Session> {
    let session = Session::new(Model::load(path)?, &cpu())?;
    assert!(run(&session, &[])?[0].as_slice::<f32>()? == [-2.0; COUNT]);
    Ok(session)
}

#[test]
fn a_path_may_be_long_and_in_any_script() -> Result<()> {
    let root = tempfile::tempdir()?;
    let [short, long] = [1, 60].map(|depth| root.path().join(vec!["été 🙂"; depth].join("/")));
    export(&short, "./data/веса")?;
    export(&long, "./data/веса")?;
    // On Windows the second starts with `\\?\`, after which a slash is no separator.
    for folder in [&short, &short.canonicalize()?] {
        open(folder.join("模型"))?.save(long.join("保存"))?;
        open(long.join("保存"))?;
    }
    assert_eq!(fs::read_dir(&long)?.count(), 3);
    // External data needs links to be followed, which Wine 8 cannot do in a long path.
    if !cfg!(windows) || long.canonicalize().is_ok() {
        open(long.join("模型"))?;
    }
    Ok(())
}

#[test]
#[cfg(windows)]
fn windows_takes_either_separator_and_either_case() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("模型").display().to_string();
    for location in [r"data\веса", r".\DATA/Веса"] {
        export(folder.path(), location)?;
        for path in [
            path.replace('\\', "/"),
            path.to_uppercase(),
            path.to_lowercase(),
        ] {
            open(path)?;
        }
    }
    Ok(())
}

#[test]
#[cfg(windows)]
fn no_spelling_of_windows_leads_out_of_the_models_folder() -> Result<()> {
    let root = tempfile::tempdir()?;
    export(root.path(), "data/веса")?;
    let folder = root.path().join("inner");
    let refusal = |location: &str| {
        export(&folder, location).unwrap();
        Model::load(folder.join("模型")).expect_err(location)
    };
    let outside = root.path().join(r"data\веса").display().to_string();
    let (drive, rooted) = outside.split_at(2);
    for location in [
        r"..\data\веса",
        r"data\..\../data/веса",
        &outside,
        &outside.replace('\\', "/"),
        rooted,
        &format!(r"{drive}data\веса"),
        &format!(r"\\?\{outside}"),
        &format!(r"\\.\{outside}"),
    ] {
        let error = refusal(location).to_string();
        assert!(error.contains("is outside the model's folder"), "{error}");
    }
    // These are plain names to Rust, and not to Windows.
    for location in [r".. \data\веса", "NUL", r"data\NUL"] {
        refusal(location);
    }
    Ok(())
}
