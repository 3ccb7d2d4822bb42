//! A language model in a repository: listing the files, and fetching those that it needs.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::address::{Address, is_hash};
use super::cache::Cache;
use super::retry::Backoff;
use super::server::Server;
use super::settings::Settings;
use super::{Error, Progress, locate, locate_model};
use crate::Result;
use crate::text::folder::{Tree, names_in};

/// What the Hub says of a revision.
#[derive(serde::Deserialize)]
struct Revision {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(serde::Deserialize)]
struct Sibling {
    rfilename: String,
}

/// Fetches a language model with its tokenizer and configs, all from one commit, and returns the path
/// that [`TextModel::load`](crate::text::TextModel::load) takes. Other variants are not fetched.
///
/// The name is `OWNER/REPO[@REVISION]`, which a subfolder or a decoder's file may follow.
pub fn fetch_text_model(name: &str, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
    let (address, settings) = (Address::parse_folder(name)?, Settings::from_env());
    let (commit, names) = list(&address, &settings)?;
    let root = Address {
        path: String::new(),
        ..address.clone()
    };
    let mut tree = Tree {
        root: format!("hf:{}/{}", address.owner, address.repository),
        names,
        fetch: &mut |name| match root.beside(name, &commit)? {
            file if name.ends_with(".onnx") => locate_model(&file, &settings, &mut progress),
            file => Ok(locate(&file, &settings, &mut progress)?.0),
        },
    };
    let files = tree.model_at(&address.path)?;
    // Until now the revision has named the commit whose files are all there.
    Cache::new(&settings.cache, &address).remember(&commit);
    Ok(files.decoder)
}

/// The commit of a revision, and its files. Without the server, those that are in the cache.
fn list(address: &Address, settings: &Settings) -> Result<(String, BTreeSet<String>), Error> {
    let cached = Cache::new(&settings.cache, address).find_snapshot();
    let cached = cached.map(|(folder, commit)| (commit, names_in(&folder)));
    if settings.offline {
        return cached.ok_or_else(|| Error::Offline(address.to_string()));
    }
    let (server, mut backoff) = (Server::new(settings), Backoff::default());
    let (url, json) = loop {
        match (server.describe_revision(address), &cached) {
            (Err(error @ Error::Network { .. }), Some(cached)) => {
                tracing::warn!("{error}; using the copy in the cache");
                return Ok(cached.clone());
            }
            (Err(error), _) if backoff.waits_after(&error) => {}
            (answer, _) => break answer?,
        }
    };
    let revision = serde_json::from_slice::<Revision>(&json).ok();
    let revision = (revision.filter(|revision| is_hash(&revision.sha, 40))).ok_or_else(|| {
        Error::server(
            &url,
            "the answer lacks the commit and files that a Hub gives",
        )
    })?;
    let names = revision.siblings.into_iter().map(|file| file.rfilename);
    Ok((revision.sha, names.collect()))
}
