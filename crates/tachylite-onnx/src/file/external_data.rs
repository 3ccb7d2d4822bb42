//! A model's external data.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path};

use prost::bytes::Bytes;
use tachylite_ir::{Loader, Result, bail, error};

use super::path_traversal::checked_path;
use super::proto;
use super::sniff::{OtherFormat, failed_download};

const PIECE_BYTES: u64 = 1 << 18;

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

/// Whether a model's file has the key of a [`location`] anywhere in it. It is read a piece at a time.
pub(super) fn may_name_a_file(model: &Path) -> io::Result<bool> {
    // The field's tag, its length and its text.
    const KEY: &[u8] = b"\x0a\x08location";
    let (mut file, mut window) = (File::open(model)?, Vec::new());
    while file.by_ref().take(PIECE_BYTES).read_to_end(&mut window)? > 0 {
        if memchr::memmem::find(&window, KEY).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(KEY.len()));
    }
    Ok(false)
}

/// The external data of one model.
#[derive(Default)]
pub(super) struct ExternalData<'a> {
    /// The model's path and what loaded it, if it came from a file.
    pub origin: Option<(&'a Path, &'a mut Loader)>,
    /// The files that have been read, by location.
    pub files: BTreeMap<String, Bytes>,
}

impl ExternalData<'_> {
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
            let Some((model, loader)) = &mut self.origin else {
                bail!(
                    InvalidInput,
                    "the external data {location:?} can only be found if the model is loaded by its path"
                );
            };
            let bytes = loader.load(&checked_path(model, location)?)?;
            if let Some(OtherFormat { kind, remedy }) = failed_download(&bytes) {
                bail!(
                    InvalidModel,
                    "the external data {location:?} is {kind}; {remedy}"
                );
            }
            self.files.insert(location.to_owned(), bytes);
        }
        Ok(&self.files[location])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_found_across_the_pieces_of_a_file() {
        let model = tempfile::NamedTempFile::new().unwrap();
        for (text, is_found) in [("\n\x08location", true), ("\n\nallocation", false)] {
            for before in PIECE_BYTES - 11..=PIECE_BYTES {
                std::fs::write(&model, " ".repeat(before as usize) + text).unwrap();
                assert_eq!(may_name_a_file(model.path()).unwrap(), is_found);
            }
        }
    }
}
