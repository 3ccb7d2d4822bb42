//! The defence against path traversal: where external data may be.
//!
//! A model names its data files itself, so it must not be able to read whatever the user can. Once
//! links are followed, a data file has to be inside the model's folder, or beside the file that the
//! model is a link to, or among the blobs of the Hugging Face cache that the model is in:
//!
//! ```text
//! CACHE/models--OWNER--REPO/snapshots/COMMIT/PATH   a link to the next
//! CACHE/models--OWNER--REPO/blobs/ETAG              the contents, or a link to the next
//! CACHE/blobs/XX/HASH                               contents that repositories share
//! ```
//!
//! The places are compared as they are written, so a link in place of `blobs` opens up nothing.

use std::iter::successors;
use std::path::{Path, PathBuf};

use tachylite_ir::{Result, error};

/// The file with which huggingface_hub marks `CACHE/blobs` as its own.
const STORE_MARKER: &str = ".huggingface-shared-blobs";

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// The file that a model means by a location, if it may read that.
pub(super) fn checked_path(model: &Path, location: &str) -> Result<PathBuf> {
    let folder = folder_of(model);
    let file = follow(&folder.join(location)).map_err(|error| error.context("external data"))?;
    require!(
        file.starts_with(follow(folder)?)
            || follow(model).is_ok_and(|model| file.parent() == model.parent())
            || repositories(model).any(|repository| is_blob(&file, &repository)),
        "the external data {location:?} is a link to a file outside the model's folder"
    );
    Ok(file)
}

fn follow(path: &Path) -> Result<PathBuf> {
    (path.canonicalize()).map_err(|cause| error!(Io, "cannot read {path:?}: {cause}"))
}

fn folder_of(path: &Path) -> &Path {
    let folder = path.parent().filter(|folder| *folder != Path::new(""));
    folder.unwrap_or(Path::new("."))
}

/// The cached repositories that the model is in, or is a link into.
fn repositories(model: &Path) -> impl Iterator<Item = PathBuf> {
    let target = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    let links = successors(Some(model.to_owned()), target).take(MAX_LINKS);
    links.filter_map(|link| {
        let folder = follow(folder_of(&link)).ok()?;
        let repository = folder.ancestors().find_map(|part| {
            let repository = part.parent()?;
            let is_cached = repository.file_name()?.to_str()?.contains("--");
            (is_cached && part.ends_with("snapshots")).then_some(repository)
        });
        repository.map(Path::to_owned)
    })
}

fn is_blob(file: &Path, repository: &Path) -> bool {
    let (folder, store) = (folder_of(file), repository.with_file_name("blobs"));
    folder == repository.join("blobs")
        || (folder.parent() == Some(&store) && store.join(STORE_MARKER).is_file())
}
