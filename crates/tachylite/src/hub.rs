//! Files from the Hugging Face Hub, kept in the cache that its other clients use.
//!
//! A file is named `OWNER/REPO/PATH`, or `OWNER/REPO@REVISION/PATH` for a branch, tag or commit
//! other than `main`. A slash in a revision is written `%2F`, though `refs/pr/1` and
//! `refs/convert/NAME` may stand as they are. Certificates are checked against the system's. These
//! variables are read:
//!
//! | variable | meaning |
//! |---|---|
//! | `HF_HUB_CACHE` | the cache; by default `hub` in `HF_HOME` |
//! | `HF_HOME` | by default `huggingface` in `XDG_CACHE_HOME` or `~/.cache` |
//! | `HF_ENDPOINT` | the server; by default `https://huggingface.co` |
//! | `HF_TOKEN` | the access token; by default the file `HF_TOKEN_PATH`, or `token` in `HF_HOME` |
//! | `HF_HUB_DISABLE_IMPLICIT_TOKEN` | send no token |
//! | `HF_HUB_OFFLINE` | use the cache alone |
//! | `HF_HUB_ETAG_TIMEOUT`, `HF_HUB_DOWNLOAD_TIMEOUT` | seconds of silence to put up with |
//!
//! ```no_run
//! let model = tachylite::hub::fetch_model("Xenova/all-MiniLM-L6-v2/onnx/model.onnx", |_| {})?;
//! # Ok::<(), tachylite::Error>(())
//! ```

mod address;
mod cache;
mod http;
#[cfg(feature = "text")]
mod repository;
mod retry;
mod server;
mod settings;

use std::path::PathBuf;
use std::{io, mem};

use address::Address;
use cache::Cache;
#[cfg(feature = "text")]
pub use repository::fetch_text_model;
use retry::{Backoff, Retry};
use server::Server;
use settings::Settings;

use crate::{ErrorKind, Result};

/// Why a file could not be fetched.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0:?} does not name a file on the Hub: write OWNER/REPO/PATH")]
    Name(String),
    /// The server could not be reached, or the transfer broke off.
    #[error("could not fetch {url}: {reason}")]
    Network {
        url: String,
        reason: String,
        retry: Retry,
    },
    /// The server has no such file, refused it, or sent something else.
    #[error("could not fetch {url}: {reason}")]
    Server { url: String, reason: String },
    #[error("{0} is not in the cache, and HF_HUB_OFFLINE is set")]
    Offline(String),
    #[error("could not write to the cache at {}: {reason}", path.display())]
    Cache { path: PathBuf, reason: io::Error },
    /// The model's external data is not where it may be.
    #[error("{0}")]
    Model(String),
}

impl Error {
    fn network(url: &str, retry: Retry, reason: impl ToString) -> Self {
        let (url, reason) = (url.to_owned(), reason.to_string());
        Self::Network { url, reason, retry }
    }

    fn server(url: &str, reason: impl ToString) -> Self {
        let (url, reason) = (url.to_owned(), reason.to_string());
        Self::Server { url, reason }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Name(_) => ErrorKind::InvalidInput,
            Error::Model(_) => ErrorKind::InvalidModel,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error)
    }
}

/// How far a download has come. The first report about a file has nothing `received`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's path in its repository.
    pub file: &'a str,
    /// Bytes so far.
    pub received: u64,
    /// The size of the file, if the server told it.
    pub total: Option<u64>,
}

/// Returns the path of a file in the cache, after downloading it if it is missing or out of date.
///
/// If the server cannot be reached, a copy in the cache is used, with a warning through `tracing`.
/// Without one, a request is tried up to five more times, and a download that broke off is resumed,
/// by a later call if need be. A failure to fetch or to store the file is of the kind [`ErrorKind::Io`].
pub fn fetch(name: &str, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
    let (path, _) = locate(&Address::parse(name)?, &Settings::from_env(), &mut progress)?;
    Ok(path)
}

/// Like [`fetch`] for an ONNX model, and also fetches the files that hold its external data.
pub fn fetch_model(name: &str, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
    locate_model(&Address::parse(name)?, &Settings::from_env(), &mut progress)
}

fn locate_model(
    address: &Address,
    settings: &Settings,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<PathBuf> {
    let (model, commit) = locate(address, settings, progress)?;
    for location in tachylite_onnx::external_files(&model)? {
        // Asking for the model's own commit keeps the two together while the branch moves on.
        locate(&address.beside(&location, &commit)?, settings, progress)?;
    }
    Ok(model)
}

/// The file's path in the cache, and the commit that it belongs to.
fn locate(
    address: &Address,
    settings: &Settings,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<(PathBuf, String), Error> {
    let cache = Cache::new(&settings.cache, address);
    let cached = cache.find();
    // What a commit holds never changes, so there is nothing to ask the server.
    if settings.offline || (address.names_a_commit() && cached.is_some()) {
        return cached.ok_or_else(|| Error::Offline(address.to_string()));
    }

    let (server, mut backoff, mut has_begun) = (Server::new(settings), Backoff::default(), false);
    loop {
        // Each try asks again what the name stands for, in case that has changed.
        let stored = match (server.describe(address), &cached) {
            (Err(error @ Error::Network { .. }), Some(cached)) if !has_begun => {
                tracing::warn!("{error}; using the copy in the cache");
                return Ok(cached.clone());
            }
            (described, _) => described.and_then(|file| {
                let mut report = |received| {
                    backoff.note_progress(received);
                    let (total, file) = (file.size, &*address.path);
                    progress(Progress {
                        file,
                        received,
                        total,
                    });
                };
                let path = cache.store(&file, |partial| {
                    if !mem::replace(&mut has_begun, true) {
                        report(0);
                    }
                    server.download(&file, partial, &mut report)
                })?;
                Ok((path, file.commit))
            }),
        };
        match &stored {
            Err(error) if backoff.waits_after(error) => {}
            _ => return stored,
        }
    }
}
