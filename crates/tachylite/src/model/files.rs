//! Loading a model from its files, and noticing when they change.

use std::path::Path;

use tachylite_ir::{Loader, Result, ensure, read_start, release_pages};
use twox_hash::XxHash3_128;

use super::Model;
use super::onnx::{self, CustomOperators};
use crate::log::timed;
use crate::saved::{self, PIECE_BYTES};

impl Model {
    /// Loads a [saved model](crate::Session::save), or an ONNX file and its external data. Once this
    /// returns, the files may be changed or deleted.
    ///
    /// The model maps an unlinked copy of each large file in the cache folder, which takes disk space
    /// and not memory. If no local disk can hold the copy, the file is read into memory.
    ///
    /// If the model has unsupported operators, the error lists them all. You can [supply](crate::custom) them.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path.as_ref(), Loader::default(), &CustomOperators::new())
    }

    /// As [`Model::load`], but maps the files themselves, which saves the time and the disk space
    /// of the copies.
    ///
    /// # Safety
    ///
    /// Nothing may write to the files, or cut them short, while the model or anything made from it is
    /// alive. That would change answers, or end the process with `SIGBUS`. They may be deleted, or
    /// replaced by renaming, as saving does.
    #[allow(unsafe_code)]
    pub unsafe fn load_in_place(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller keeps the files as they are.
        let loader = unsafe { Loader::in_place() };
        Self::load_with(path.as_ref(), loader, &CustomOperators::new())
    }

    pub(crate) fn load_with(path: &Path, loader: Loader, custom: &CustomOperators) -> Result<Self> {
        timed(
            || Self::read(path, loader, custom),
            |_| format!("loaded {path:?}"),
        )
    }

    fn read(path: &Path, mut loader: Loader, custom: &CustomOperators) -> Result<Self> {
        let is_saved = saved::is_saved(&read_start(path)?)
            || path.extension().is_some_and(|found| found == "tachy");
        let model = match is_saved {
            true => saved::open(loader.load(path)?, custom)
                .map_err(|error| error.context(path.display())),
            false => onnx::load(path, &mut loader, custom).map(Self::new),
        }?;
        Ok(Self {
            files: loader.finish()?.into(),
            ..model
        })
    }

    /// Whether a file that the model was loaded from has been written, replaced or deleted since.
    /// That does not affect the model.
    pub fn files_have_changed(&self) -> bool {
        !self.files.iter().all(|file| file.is_unchanged())
    }

    /// Whether the model was loaded from more than one file.
    #[doc(hidden)]
    pub fn has_external_data(&self) -> bool {
        self.files.len() > 1
    }

    /// Whether `path` is a file that the model was loaded from, under any name or link.
    pub fn is_loaded_from(&self, path: impl AsRef<Path>) -> bool {
        self.files.iter().any(|file| file.is_at(path.as_ref()))
    }

    /// A hash of what the model's files held when they were loaded, if it came from files. It is the
    /// same on any machine, and takes a pass over the weights. It is not cryptographic.
    pub fn digest(&self) -> Option<u128> {
        let mut hasher = XxHash3_128::new();
        for file in self.files.iter() {
            hasher.write(&(file.bytes().len() as u64).to_le_bytes());
            for piece in file.bytes().chunks(PIECE_BYTES) {
                hasher.write(piece);
                release_pages(piece);
            }
        }
        (!self.files.is_empty()).then(|| hasher.finish_128())
    }

    /// Fails if `path` is the model's ONNX file or external data. A saved model loses nothing by
    /// being saved over.
    pub(crate) fn check_destination(&self, path: &Path) -> Result<()> {
        let Some((main, external)) = self.files.split_first() else {
            return Ok(());
        };
        ensure!(
            saved::is_saved(main.bytes()) || !main.is_at(path),
            InvalidInput,
            "cannot save to {path:?}: that is the model itself, in ONNX"
        );
        ensure!(
            !external.iter().any(|file| file.is_at(path)),
            InvalidInput,
            "cannot save to {path:?}: that is the model's external data"
        );
        Ok(())
    }
}
