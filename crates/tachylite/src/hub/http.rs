//! Requests and redirects. The token goes to the Hub's own scheme, host and port, and to no other.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Error;
use super::retry::Retry;
use super::settings::Settings;

/// A renamed repository takes one redirect and a small file another.
const MOST_REDIRECTS: usize = 8;

pub(super) type Answer = Response<Body>;

#[derive(Clone, Copy)]
pub(super) enum Method {
    Head,
    Get { from_byte: u64 },
}

pub(super) struct Client<'a> {
    pub settings: &'a Settings,
    agent: Agent,
}

impl<'a> Client<'a> {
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
            .max_redirects(0)
            .timeout_connect(Some(settings.download_timeout))
            .timeout_per_read(Some(settings.download_timeout));
        let agent = config.build().new_agent();
        Self { settings, agent }
    }

    /// Follows redirects up to an answer that is none, or that `is_final`, and gives it with its URL.
    ///
    /// Errors name the first URL, since a later one may be signed.
    pub fn follow(
        &self,
        method: Method,
        first: &str,
        mut is_final: impl FnMut(&Answer) -> bool,
    ) -> Result<(String, Answer), Error> {
        let mut url = first.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let answer = self.send(method, &url);
            let answer = answer.map_err(|error| Error::network(first, retry_of(&error), error))?;
            self.check_status(first, &answer)?;
            let goes_on = !is_final(&answer) && answer.status().is_redirection();
            match header(&answer, "location").filter(|_| goes_on) {
                Some(location) => url = resolve(&url, location),
                None => return Ok((url, answer)),
            }
        }
        Err(Error::server(first, "too many redirects"))
    }

    /// Whether an answer redirects to another site than the Hub.
    pub fn leads_away(&self, answer: &Answer) -> bool {
        let endpoint = &self.settings.endpoint;
        header(answer, "location")
            .is_some_and(|location| !self.is_hub(&resolve(endpoint, location)))
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url).is_some_and(|own| Some(own) == origin(&self.settings.endpoint))
    }

    fn send(&self, method: Method, url: &str) -> Result<Answer, ureq::Error> {
        let mut request = match method {
            Method::Head => (self.agent.head(url).config())
                .timeout_per_read(Some(self.settings.metadata_timeout))
                .build(),
            Method::Get { from_byte: 0 } => self.agent.get(url),
            Method::Get { from_byte } => {
                (self.agent.get(url)).header("range", format!("bytes={from_byte}-"))
            }
        };
        if let Some(token) = &self.settings.token
            && self.is_hub(url)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        // Sizes and ranges are then those of the file.
        request.header("accept-encoding", "identity").call()
    }

    fn check_status(&self, url: &str, answer: &Answer) -> Result<(), Error> {
        let status = answer.status();
        let is_busy =
            [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        Err(match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let hint = match self.settings.withholds_token {
                    true => "it needs the token that HF_HUB_DISABLE_IMPLICIT_TOKEN withholds",
                    false => "HF_TOKEN must give access to it",
                };
                let reason = format!("{status}: the repository does not exist, or {hint}");
                Error::server(url, reason)
            }
            _ if is_busy || status.is_server_error() => match seconds_to_wait(answer) {
                None => Error::network(url, Retry::Soon, status),
                Some(seconds) => {
                    let reason = format!("{status}: the server asks for a wait of {seconds} s");
                    Error::network(url, Retry::After(Duration::from_secs(seconds)), reason)
                }
            },
            // Whoever asked for a range deals with that.
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
            _ if status.is_client_error() => Error::server(url, status),
            _ => return Ok(()),
        })
    }
}

pub(super) fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// From `Retry-After`, or from the Hub's `RateLimit: "resolvers";r=0;t=SECONDS`.
fn seconds_to_wait(answer: &Answer) -> Option<u64> {
    let until_reset = || {
        let mut fields = header(answer, "ratelimit")?.split(';').map(str::trim);
        fields.find(|&field| field == "r=0")?;
        fields.find_map(|field| field.strip_prefix("t=")?.parse().ok())
    };
    let retry_after = header(answer, "retry-after").and_then(|text| text.trim().parse().ok());
    retry_after.or_else(until_reset)
}

/// A bad address or certificate will be no better in a moment.
fn retry_of(error: &ureq::Error) -> Retry {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
    match error {
        // So TLS reports its failures.
        Io(cause) if cause.kind() == io::ErrorKind::InvalidData => Retry::Never,
        Io(_) | Timeout(_) | Protocol(_) => Retry::Soon,
        HostNotFound | ConnectionFailed | ConnectProxyFailed(_) => Retry::Soon,
        _ => Retry::Never,
    }
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> Option<(String, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?.to_lowercase();
    let port = (uri.port_u16()).unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some((scheme, uri.host()?.to_lowercase(), port))
}

/// The URL that a `Location` stands for in the answer to `base`.
fn resolve(base: &str, location: &str) -> String {
    let base = base.split(['?', '#']).next().unwrap_or(base);
    let mut slashes = base.match_indices('/').map(|(position, _)| position);
    let kept = match location {
        _ if origin(location).is_some() => Some(0),
        _ if location.starts_with("//") => slashes.next(),
        _ if location.starts_with('/') => slashes.nth(2),
        _ => match slashes.skip(2).last() {
            Some(last) => Some(last + 1),
            None => return format!("{base}/{location}"),
        },
    };
    format!("{}{location}", &base[..kept.unwrap_or(base.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_relative_to_its_request() {
        for (base, location, expected) in [
            ("http://a:1/b/c?d/e", "https://x/y", "https://x/y"),
            ("http://a:1/b/c?d/e", "//x/y", "http://x/y"),
            ("http://a:1/b/c?d/e", "/y?z", "http://a:1/y?z"),
            ("http://a:1/b/c?d/e", "y", "http://a:1/b/y"),
            ("http://a:1", "/y", "http://a:1/y"),
            ("http://a:1", ".x", "http://a:1/.x"),
        ] {
            assert_eq!(resolve(base, location), expected);
        }
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let hub = origin("https://hub.test");
        assert_eq!(origin("https://HUB.test:443/a"), hub);
        for other in [
            "http://hub.test",
            "https://hub.test:444",
            "https://hub.test@other.test",
        ] {
            assert_ne!(origin(other), hub);
        }
    }
}
