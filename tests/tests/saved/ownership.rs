//! What is done to a model's files after loading, and what saving may do to them.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tachylite::{ErrorKind, Model, Session, Tensor};
use tachylite_tests::onnx_file::{FLOAT, INT64, external, graph, model, node, tensor};
use tachylite_tests::{only, run, targets};

use crate::{cpu, open, saved};

const WIDTH: usize = 64;

/// A table small enough to be read, and one large enough to be copied.
const ROWS: [usize; 2] = [10, 5000];

#[derive(Clone, Copy, Debug)]
enum Form {
    Onnx,
    ExternalData,
    Saved,
}

const FORMS: [Form; 3] = [Form::Onnx, Form::ExternalData, Form::Saved];

/// Writes, into the files that are there, a model that gathers from a table filled with `value`.
fn export(folder: &Path, form: Form, rows: usize, value: f32) -> Result<PathBuf> {
    let shape = [rows as i64, WIDTH as i64];
    let elements = value.to_le_bytes().repeat(rows * WIDTH);
    let table = match form {
        Form::Onnx | Form::Saved => tensor(FLOAT, &shape, elements),
        Form::ExternalData => {
            fs::write(folder.join("weights"), elements)?;
            external(&shape, "weights", 0)
        }
    };
    let gather = graph([node("Gather", "table,ids", "y")], "y").input("ids", INT64, &[-1]);
    let mut file = Vec::from(model(gather.constant("table", table), 17));
    if let Form::Saved = form {
        file = saved(&open(file)?)?;
    }
    fs::write(folder.join("model"), file)?;
    Ok(folder.join("model"))
}

#[track_caller]
fn assert_gathers(session: &Session, count: usize, value: f32) {
    let outputs = run(session, &[Tensor::vector(vec![-1_i64; count])]).unwrap();
    let expected = vec![value; count * WIDTH];
    assert_eq!(outputs[0].as_slice::<f32>().unwrap(), expected);
}

#[test]
fn nothing_done_to_its_files_changes_a_model() -> Result<()> {
    for (form, rows) in FORMS
        .into_iter()
        .flat_map(|form| ROWS.map(|rows| (form, rows)))
    {
        let folder = tempfile::tempdir()?;
        let model = Model::load(export(folder.path(), form, rows, 1.0)?)?;
        let open_all = || {
            let open = |target| Session::new(&model, &only(target)).unwrap();
            Vec::from_iter(targets().iter().map(open))
        };
        let live = open_all();
        let check = |sessions: &[Session], count| {
            (sessions.iter()).for_each(|session| assert_gathers(session, count, 1.0));
        };
        check(&live, 2);
        assert!(!model.files_have_changed());

        export(folder.path(), form, rows, 2.0)?;
        check(&live, 2);
        export(folder.path(), form, 1, 3.0)?;
        assert!(model.files_have_changed());
        check(&live, 2);
        // One id needs a plan of its own.
        check(&live, 1);
        folder.close()?;
        check(&open_all(), 2);
        let file = Model::from_bytes(saved(&live[0])?)?;
        assert_gathers(&Session::new(file, &cpu())?, 2, 1.0);
    }
    Ok(())
}

#[test]
fn a_digest_follows_the_contents_of_every_file() -> Result<()> {
    for form in FORMS {
        let load = |value| {
            let folder = tempfile::tempdir()?;
            anyhow::Ok(Model::load(export(folder.path(), form, ROWS[1], value)?)?)
        };
        assert_eq!(load(1.0)?.digest(), load(1.0)?.digest(), "{form:?}");
        assert_ne!(load(1.0)?.digest(), load(2.0)?.digest(), "{form:?}");
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn files_are_mapped_themselves_only_on_request() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = export(folder.path(), Form::ExternalData, ROWS[1], 1.0)?;
    let weights = folder.path().canonicalize()?.join("weights");
    let is_mapped = || {
        let mappings = fs::read_to_string("/proc/self/maps").unwrap();
        mappings.contains(weights.to_str().unwrap())
    };
    let _copied = Model::load(&path)?;
    assert!(!is_mapped());
    // SAFETY: nothing else knows the folder.
    let in_place = unsafe { Model::load_in_place(&path) }?;
    assert!(is_mapped());
    assert_gathers(&Session::new(in_place, &cpu())?, 2, 1.0);
    Ok(())
}

#[test]
fn saving_spares_the_onnx_file_and_its_data_under_any_name() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    let path = export(folder.path(), Form::ExternalData, ROWS[0], 1.0)?;
    let session = Session::new(Model::load(path)?.with_seed(1), &cpu())?;
    #[cfg(unix)]
    std::os::unix::fs::symlink(folder.path(), at("here"))?;
    let assert_spared = |name: &str, reason: &str| {
        let before = fs::read(at(name)).unwrap();
        let error = session.save(at(name)).unwrap_err();
        assert!(error.to_string().contains(reason), "{name}: {error}");
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(fs::read(at(name)).unwrap(), before);
    };
    for (name, reason) in [("model", "the model itself"), ("weights", "external data")] {
        let [hard, moved] = ["hard", "moved"].map(|kind| format!("{name}.{kind}"));
        fs::hard_link(at(name), at(&hard))?;
        // A symbolic link takes a privilege on Windows, where a name has other spellings instead.
        #[cfg(unix)]
        let aliases = {
            std::os::unix::fs::symlink(name, at(&format!("{name}.soft")))?;
            [format!("{name}.soft"), format!("here/./{name}")]
        };
        #[cfg(windows)]
        let aliases = [name.to_uppercase(), format!(r".\{name}. ")];
        for alias in [name, &hard, &aliases[0], &aliases[1]] {
            assert_spared(alias, reason);
        }
        fs::rename(at(name), at(&moved))?;
        assert_spared(&moved, reason);
        fs::write(at(name), "a later export")?;
        assert_spared(name, reason);
    }
    Ok(())
}

#[test]
fn a_saved_model_may_be_saved_over_itself() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = export(folder.path(), Form::Saved, ROWS[1], 1.0)?;
    Session::new(Model::load(&path)?, &cpu())?.save(&path)?;
    assert_gathers(&Session::new(Model::load(&path)?, &cpu())?, 2, 1.0);
    Ok(())
}

#[test]
fn saving_over_an_open_file_leaves_its_reader_the_old_one() -> Result<()> {
    let [old, new] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let path = export(old.path(), Form::Saved, ROWS[1], 1.0)?;
    let session = Session::new(
        Model::load(export(new.path(), Form::Onnx, 1, 2.0)?)?,
        &cpu(),
    )?;
    let (before, mut reader, mut read) = (fs::read(&path)?, File::open(&path)?, Vec::new());

    // Windows renames over an open file on NTFS, but not on FAT or under Wine 8.
    let [from, to] = ["from", "to"].map(|name| new.path().join(name));
    let _open = [File::create(&from)?, File::create(&to)?];
    let is_possible = fs::rename(from, to).is_ok();
    assert_eq!(session.save(&path).is_ok(), is_possible);

    reader.read_to_end(&mut read)?;
    assert!(read == before);
    let in_file = if is_possible { 2.0 } else { 1.0 };
    assert_gathers(&Session::new(Model::load(&path)?, &cpu())?, 2, in_file);
    assert_eq!(fs::read_dir(&old)?.count(), 1);
    Ok(())
}

/// Windows may refuse. The model and its file must then be whole, and nothing left beside them.
#[test]
fn saving_over_a_mapped_file_changes_no_model() -> Result<()> {
    let [old, new] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let path = export(old.path(), Form::Saved, ROWS[1], 1.0)?;
    // SAFETY: saving replaces a file, and never writes into it.
    let mapped = Session::new(unsafe { Model::load_in_place(&path) }?, &cpu())?;
    let session = Session::new(
        Model::load(export(new.path(), Form::Onnx, 1, 2.0)?)?,
        &cpu(),
    )?;
    let in_file = match session.save(&path) {
        Err(error) if cfg!(windows) && error.kind() == ErrorKind::Io => 1.0,
        saved => saved.map(|()| 2.0)?,
    };
    assert_gathers(&mapped, 2, 1.0);
    assert_gathers(&Session::new(Model::load(&path)?, &cpu())?, 2, in_file);
    assert_eq!(fs::read_dir(&old)?.count(), 1);
    Ok(())
}
