//! The Hub's interface: a `HEAD` request says what a name stands for, a `GET` brings it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest;
use ureq::http::StatusCode;

use super::Error;
use super::address::{Address, is_file_name, is_hash};
use super::http::{Answer, Client, Method, header};
use super::retry::Retry;
use super::settings::Settings;

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED_IN_NAMES.remove(b'/');

const PIECE_BYTES: usize = 1 << 16;

/// What the server says of a file. `commit` and `etag` are safe to use as file names.
pub(super) struct RemoteFile {
    url: String,
    pub commit: String,
    pub etag: String,
    /// The header that gave the tag.
    etag_header: &'static str,
    pub size: Option<u64>,
}

/// The end of a transfer that failed.
pub(super) enum Interrupted {
    Source(Error),
    Sink(io::Error),
}

impl From<Error> for Interrupted {
    fn from(error: Error) -> Self {
        Self::Source(error)
    }
}

impl From<io::Error> for Interrupted {
    fn from(error: io::Error) -> Self {
        Self::Sink(error)
    }
}

pub(super) struct Server<'a>(Client<'a>);

impl<'a> Server<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self(Client::new(settings))
    }

    pub fn describe(&self, address: &Address) -> Result<RemoteFile, Error> {
        let [owner, repository, revision] = escaped_names(address);
        let path = utf8_percent_encode(&address.path, ESCAPED_IN_PATHS);
        let endpoint = &self.0.settings.endpoint;
        let first = format!("{endpoint}/{owner}/{repository}/resolve/{revision}/{path}");
        // The redirect to where a file is stored describes it. That of a renamed repository does not.
        let is_described = |answer: &Answer| {
            let is_stored = header(answer, "x-linked-etag").is_some() || self.0.leads_away(answer);
            is_stored && description(&first, answer).is_some()
        };
        let (url, answer) = self.0.follow(Method::Head, &first, is_described)?;
        description(&url, &answer).ok_or_else(|| {
            let reason = "the answer lacks the commit and ETag that a Hub gives";
            Error::server(&first, reason)
        })
    }

    /// The JSON that lists the files of a revision, after its URL.
    #[cfg(feature = "text")]
    pub fn describe_revision(&self, address: &Address) -> Result<(String, Vec<u8>), Error> {
        let [owner, repository, revision] = escaped_names(address);
        let endpoint = &self.0.settings.endpoint;
        let url = format!("{endpoint}/api/models/{owner}/{repository}/revision/{revision}");
        let (_, answer) = (self.0).follow(Method::Get { from_byte: 0 }, &url, |_| false)?;
        let json = answer.into_body().read_to_vec();
        let json = json.map_err(|cause| Error::network(&url, Retry::Soon, cause))?;
        Ok((url, json))
    }

    /// Adds what is missing of `file` to its start in `partial`, and fails unless that then has the
    /// promised size and hash. Whatever a failure leaves there can be resumed.
    pub fn download(
        &self,
        file: &RemoteFile,
        partial: &mut File,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Interrupted> {
        let kept = partial.seek(SeekFrom::End(0))?;
        let length = match file.size {
            Some(size) if kept >= size => kept,
            _ => self.transfer(file, partial, kept, progress)?,
        };
        let url = &file.url;
        let flaw = match file.size {
            Some(size) if length < size => {
                let reason = format!("received {length} of {size} bytes");
                return Err(Error::network(url, Retry::Soon, reason).into());
            }
            Some(size) if length > size => "the contents are longer than was promised",
            _ if has_hash(partial, &file.etag)? => return Ok(()),
            _ => "the contents do not have the hash that was promised",
        };
        partial.set_len(0)?;
        Err(match kept {
            0 => Error::server(url, flaw).into(),
            // The fault may be in the part that was kept.
            _ => Error::network(url, Retry::Soon, flaw).into(),
        })
    }

    /// Makes one request for the bytes after those that are `kept`, and gives the new length.
    fn transfer(
        &self,
        file: &RemoteFile,
        partial: &mut File,
        kept: u64,
        progress: &mut dyn FnMut(u64),
    ) -> Result<u64, Interrupted> {
        let outage =
            |reason: &dyn ToString| Error::network(&file.url, Retry::Soon, reason.to_string());
        // The first answer is to the URL that was described, and must describe the same file.
        let mut has_changed = None;
        let is_other =
            |answer: &Answer| etag(answer, file.etag_header).is_some_and(|etag| etag != file.etag);
        let method = Method::Get { from_byte: kept };
        let (_, answer) = self.0.follow(method, &file.url, |answer| {
            *has_changed.get_or_insert_with(|| is_other(answer))
        })?;
        let range = header(&answer, "content-range").unwrap_or_default();
        let is_the_rest = range.starts_with(&format!("bytes {kept}-"));
        let start = match answer.status() {
            _ if has_changed == Some(true) => Err("the file has changed on the server"),
            // A server may ignore the range.
            StatusCode::OK => Ok(0),
            StatusCode::PARTIAL_CONTENT if is_the_rest => Ok(kept),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                Err("the server cannot send the rest of the file")
            }
            status => return Err(Error::server(&file.url, status).into()),
        };
        partial.set_len(start.unwrap_or(0))?;
        let mut length = start.map_err(|reason| outage(&reason))?;
        partial.seek(SeekFrom::Start(length))?;

        let (mut body, mut piece) = (answer.into_body().into_reader(), vec![0; PIECE_BYTES]);
        while file.size.is_none_or(|size| length <= size) {
            let count = body.read(&mut piece).map_err(|error| outage(&error))?;
            if count == 0 {
                break;
            }
            partial.write_all(&piece[..count])?;
            length += count as u64;
            progress(length);
        }
        Ok(length)
    }
}

fn escaped_names(address: &Address) -> [String; 3] {
    [&address.owner, &address.repository, &address.revision]
        .map(|name| utf8_percent_encode(name, ESCAPED_IN_NAMES).to_string())
}

fn etag<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    Some(
        header(answer, name)?
            .trim_start_matches("W/")
            .trim_matches('"'),
    )
}

fn description(url: &str, answer: &Answer) -> Option<RemoteFile> {
    let (etag_header, etag) = (["x-linked-etag", "etag"].into_iter())
        .find_map(|name| Some((name, etag(answer, name)?)))?;
    // The length of a redirect is that of its own text.
    let length = header(answer, "content-length").filter(|_| answer.status().is_success());
    let size = header(answer, "x-linked-size").or(length);
    let commit = header(answer, "x-repo-commit")?;
    (is_hash(commit, 40) && is_file_name(etag)).then(|| RemoteFile {
        url: url.to_owned(),
        commit: commit.to_owned(),
        etag: etag.to_owned(),
        etag_header,
        size: size.and_then(|size| size.parse().ok()),
    })
}

/// The tag of a large file is its SHA-256. Any other tag says nothing of the contents.
fn has_hash(file: &mut File, etag: &str) -> io::Result<bool> {
    if !is_hash(etag, 2 * digest::SHA256_OUTPUT_LEN) {
        return Ok(true);
    }
    let (mut hash, mut piece) = (digest::Context::new(&digest::SHA256), vec![0; PIECE_BYTES]);
    file.rewind()?;
    while let count @ 1.. = file.read(&mut piece)? {
        hash.update(&piece[..count]);
    }
    let bytes = hash.finish();
    let digits = bytes.as_ref().iter().map(|byte| format!("{byte:02x}"));
    Ok(etag.eq_ignore_ascii_case(&String::from_iter(digits)))
}
