//! The rule for where external data may be.
//!
//! A model names its data files itself, so it must not be able to read whatever the user can. A
//! data file has to be inside the model's folder once links are followed. If the model is itself a
//! link, as in the Hugging Face cache, the folder that it points into counts too.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use prost::bytes::Bytes;
use tachylite_ir::{Error, Result, bail, error, map_file};

use super::{failed_download, proto};

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| error!(Io, "cannot read {path:?}: {cause}")
}

/// The file that holds an external tensor, as a path that only goes down from the model's folder.
pub(super) fn location(tensor: &proto::Tensor) -> Result<&str> {
    let location = tensor.external_entry("location").unwrap_or_default();
    require!(!location.is_empty(), "external data has no location");
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    require!(
        Path::new(location).components().all(descends),
        "the external data {location:?} is outside the model's folder"
    );
    Ok(location)
}

/// The external data of one model. Each file is mapped once.
pub(super) struct Storage {
    model: Option<PathBuf>,
    /// Those that have been read, by location.
    pub files: BTreeMap<String, Bytes>,
}

impl Storage {
    pub fn beside(model: Option<&Path>) -> Self {
        Self {
            model: model.map(Path::to_owned),
            files: BTreeMap::new(),
        }
    }

    /// The data of an external tensor whose type and shape call for `expected` bytes.
    pub fn bytes_of(&mut self, tensor: &proto::Tensor, expected: usize) -> Result<Bytes> {
        let number = |key: &str, default: usize| match tensor.external_entry(key) {
            None => Ok(default),
            Some(text) => (text.parse())
                .map_err(|_| error!(InvalidModel, "the external data's {key} is {text:?}")),
        };
        let (offset, length) = (number("offset", 0)?, number("length", expected)?);
        let location = location(tensor)?;
        let file = self.file(location)?;
        let end = offset.saturating_add(length);
        require!(
            end <= file.len(),
            "the external data {location:?} is too short: it has {} bytes, not {end}",
            file.len()
        );
        Ok(file.slice(offset..end))
    }

    fn file(&mut self, location: &str) -> Result<&Bytes> {
        if !self.files.contains_key(location) {
            let bytes = map_file(&self.confine(location)?)?;
            if let Some(found) = failed_download(&bytes) {
                bail!(InvalidModel, "the external data {location:?} is {found}");
            }
            self.files.insert(location.to_owned(), bytes);
        }
        Ok(&self.files[location])
    }

    fn confine(&self, location: &str) -> Result<PathBuf> {
        let Some(model) = &self.model else {
            bail!(
                InvalidInput,
                "the external data {location:?} can only be found if the model is loaded by its path"
            );
        };
        let follow = |path: &Path| path.canonicalize().map_err(unreadable(path));
        let folder = model.parent().filter(|folder| *folder != Path::new(""));
        let folder = folder.unwrap_or(Path::new("."));
        let file =
            follow(&folder.join(location)).map_err(|error| error.context("external data"))?;
        require!(
            file.starts_with(follow(folder)?) || file.parent() == follow(model)?.parent(),
            "the external data {location:?} is a link to a file outside the model's folder"
        );
        Ok(file)
    }
}
