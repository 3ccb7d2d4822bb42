//! The Hub's HTTP interface: a `HEAD` request says what a name stands for, a `GET` brings it.

use std::io::{self, Read, Write};
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Error;
use super::address::{Address, is_file_name, is_hash};
use super::settings::Settings;

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_');

/// A renamed repository takes one redirect and a small file another.
const MOST_REDIRECTS: usize = 8;

/// What the server says of a file. `commit` and `etag` are safe to use as file names.
pub(super) struct RemoteFile {
    url: String,
    pub commit: String,
    pub etag: String,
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

pub(super) struct Server<'a> {
    settings: &'a Settings,
    agent: Agent,
}

impl<'a> Server<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        #[allow(
            deprecated,
            reason = "its successor, aws-lc, is slow to build and can need CMake"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("tachylite/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from a content network, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(settings.download_timeout))
            .timeout_per_read(Some(settings.download_timeout));
        let agent = config.build().new_agent();
        Self { settings, agent }
    }

    pub fn describe(&self, address: &Address) -> Result<RemoteFile, Error> {
        let Address {
            owner,
            repository,
            revision,
            path,
        } = address;
        let endpoint = &self.settings.endpoint;
        let route = format!("/{owner}/{repository}/resolve/{revision}/{path}");
        let mut url = format!(
            "{endpoint}{}",
            utf8_percent_encode(&route, ESCAPED_IN_PATHS)
        );
        for _ in 0..MOST_REDIRECTS {
            let request = self.agent.head(&url).config().max_redirects(0);
            let request = request.timeout_per_read(Some(self.settings.metadata_timeout));
            let response = self.send(request.build(), &url)?;
            // A redirect to another host is the answer: it carries the file's description.
            match header(&response, "location").filter(|location| location.starts_with('/')) {
                Some(location) => url = format!("{}{location}", origin(endpoint)),
                None => return description(url, &response),
            }
        }
        Err(refusal(&url, "too many redirects"))
    }

    /// Copies `file` to `sink`, and fails unless it has the promised size and hash.
    pub fn download(
        &self,
        file: &RemoteFile,
        sink: &mut dyn Write,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Interrupted> {
        let url = &file.url;
        let mut body = self
            .send(self.agent.get(url), url)?
            .into_body()
            .into_reader();
        let mut hash = digest::Context::new(&digest::SHA256);
        let mut buffer = vec![0; 1 << 16];
        let mut received = 0;
        loop {
            progress(received);
            let count = body.read(&mut buffer).map_err(|error| outage(url, error))?;
            if count == 0 {
                break;
            }
            sink.write_all(&buffer[..count])?;
            hash.update(&buffer[..count]);
            received += count as u64;
        }

        if let Some(size) = file.size.filter(|&size| size != received) {
            return Err(outage(url, format!("received {received} of {size} bytes")).into());
        }
        // The tag of a large file is its SHA-256.
        let digits = hash.finish();
        let digits: String = digits
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        if is_hash(&file.etag, digits.len()) && !file.etag.eq_ignore_ascii_case(&digits) {
            return Err(refusal(url, "the contents do not have the hash that was promised").into());
        }
        Ok(())
    }

    fn send(
        &self,
        mut request: RequestBuilder<WithoutBody>,
        url: &str,
    ) -> Result<Response<Body>, Error> {
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|error| outage(url, error))?;
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                let hint = "the repository does not exist, or HF_TOKEN must give access to it";
                Err(refusal(url, format!("{status}: {hint}")))
            }
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(outage(url, status))
            }
            status if status.is_client_error() => Err(refusal(url, status)),
            _ => Ok(response),
        }
    }
}

fn description(url: String, response: &Response<Body>) -> Result<RemoteFile, Error> {
    let etag = header(response, "x-linked-etag").or_else(|| header(response, "etag"));
    let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
    // The length of a redirect is that of its own text.
    let length = header(response, "content-length").filter(|_| response.status().is_success());
    let size = header(response, "x-linked-size").or(length);
    match (header(response, "x-repo-commit"), etag) {
        (Some(commit), Some(etag)) if is_hash(commit, 40) && is_file_name(etag) => Ok(RemoteFile {
            commit: commit.to_owned(),
            etag: etag.to_owned(),
            size: size.and_then(|size| size.parse().ok()),
            url,
        }),
        _ => Err(refusal(
            &url,
            "the answer lacks the commit and ETag that a Hub gives",
        )),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of `url`.
fn origin(url: &str) -> &str {
    let path = url.match_indices('/').nth(2);
    path.map_or(url, |(start, _)| &url[..start])
}

fn outage(url: &str, reason: impl ToString) -> Error {
    let (url, reason) = (url.to_owned(), reason.to_string());
    Error::Network { url, reason }
}

fn refusal(url: &str, reason: impl ToString) -> Error {
    let (url, reason) = (url.to_owned(), reason.to_string());
    Error::Server { url, reason }
}
