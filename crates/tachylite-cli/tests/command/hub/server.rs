//! A stand-in for the Hub on the loopback interface.

use std::collections::VecDeque;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;
use tempfile::TempDir;

use crate::{case, generate, tachylite};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// The tag of the large file.
pub const HASH: &str = "3a9fc90f6f64a7e6eebd48d1d8a03158db45c2227a654e6d6e69134b21033042";
/// The bytes that a download which is cut brings.
pub const CUT: usize = 9;

/// What happens to one request for the large file's contents.
#[derive(Clone, Copy)]
pub enum Mishap {
    /// This status, with these headers.
    Status(u16, &'static str),
    Cut,
    /// As [`Mishap::Cut`], after which the file is replaced by one of zeros.
    CutAndChanged,
    RangeIgnored,
    WrongRange,
}

#[derive(Default)]
pub struct State {
    pub is_down: bool,
    /// Replaces the tag of the large file.
    pub etag: Option<&'static str>,
    pub mishaps: VecDeque<Mishap>,
    is_changed: bool,
    /// Each request's head, in lower case.
    requests: Vec<String>,
}

/// Serves a model with external data as the Hub does: the small file behind a redirect within the
/// site, the large one behind a redirect to another site. That differs only in its port.
pub struct Hub {
    pub port: u16,
    pub state: Arc<Mutex<State>>,
    pub home: TempDir,
}

impl Hub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = (listeners.each_ref()).map(|listener| listener.local_addr().unwrap().port());
        let state = Arc::<Mutex<State>>::default();
        for listener in listeners {
            let state = Arc::clone(&state);
            thread::spawn(move || {
                for stream in listener.incoming() {
                    state.lock().unwrap().answer(stream.unwrap(), ports);
                }
            });
        }
        Self {
            port: ports[0],
            state,
            home: TempDir::new().unwrap(),
        }
    }

    /// One on which these befall the next downloads of the large file.
    pub fn with(mishaps: &[Mishap]) -> Self {
        let hub = Self::start();
        hub.state.lock().unwrap().mishaps.extend(mishaps);
        hub
    }

    pub fn run(&self, model: &str) -> Command {
        self.command("run", model)
    }

    pub fn command(&self, verb: &str, model: &str) -> Command {
        let mut command = tachylite(&[verb, model, "--target", "cpu"]);
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy().to_uppercase();
            if text.starts_with("HF_") || text.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command
            .current_dir(self.home.path())
            .env("HF_HOME", self.home.path());
        command.env("HF_ENDPOINT", format!("http://127.0.0.1:{}/", self.port));
        command
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// The first byte that each of them asked of the large file.
    pub fn starts(&self) -> Vec<usize> {
        let requests = self.requests();
        let downloads = requests
            .iter()
            .filter(|head| head.starts_with("get /large"));
        downloads.map(|head| first_byte(head)).collect()
    }

    pub fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--maker--net")
    }

    /// The large file in the cache.
    pub fn weights(&self) -> PathBuf {
        (self.repository()).join(format!("snapshots/{COMMIT}/onnx/weights.bin"))
    }
}

pub fn file(name: &str) -> Vec<u8> {
    fs::read(case("file_external_data_at_offsets_in_one_file").with_file_name(name)).unwrap()
}

fn first_byte(head: &str) -> usize {
    let range = head
        .lines()
        .find_map(|line| line.strip_prefix("range: bytes="));
    range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap())
}

/// A status, headers, a body, and how much of it is sent.
type Answer = (u16, String, Vec<u8>, usize);

fn bare(status: u16, headers: impl Into<String>) -> Answer {
    (status, headers.into(), Vec::new(), 0)
}

impl State {
    fn answer(&mut self, mut stream: TcpStream, [port, storage]: [u16; 2]) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let request = head.join("\n").to_lowercase();
        let (method, rest) = head[0].split_once(' ').unwrap();
        let (path, _) = rest.split_once(' ').unwrap();

        let commit = format!("X-Repo-Commit: {COMMIT}\r\n");
        let moved = |port, rest| {
            bare(
                308,
                format!("Location: http://127.0.0.1:{port}/maker/net{rest}\r\n"),
            )
        };
        let (status, headers, body, sent) = match path {
            _ if self.is_down => bare(503, ""),
            "/maker/net/resolve/main/onnx/model.onnx"
            | "/maker/net/resolve/refs%2Fpr%2F1/onnx/model.onnx" => {
                bare(307, "Location: /small\r\n")
            }
            "/small" => (
                200,
                format!("{commit}ETag: W/\"small\"\r\n"),
                file("model.onnx"),
                usize::MAX,
            ),
            _ if path == format!("/maker/net/resolve/{COMMIT}/onnx/weights.bin") => {
                let (etag, size) = (self.etag.unwrap_or(HASH), file("weights.bin").len());
                let file = format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n");
                bare(
                    302,
                    format!("{commit}{file}Location: http://127.0.0.1:{storage}/large\r\n"),
                )
            }
            "/api/models/maker/chat/revision/main" => {
                let names = generate::files().map(|(name, _)| name);
                let names = names.into_iter().chain(["onnx/model_q4.onnx"]);
                let files = Vec::from_iter(names.map(|name| json!({"rfilename": name})));
                let listing = json!({"sha": COMMIT, "siblings": files}).to_string();
                (200, String::new(), listing.into(), usize::MAX)
            }
            _ if let Some(wanted) =
                path.strip_prefix(&format!("/maker/chat/resolve/{COMMIT}/"))
                && let Some((_, body)) =
                    generate::files().into_iter().find(|file| file.0 == wanted) =>
            {
                let headers = format!("{commit}ETag: \"{}\"\r\n", wanted.replace('/', "-"));
                (200, headers, body, usize::MAX)
            }
            "/large" => self.large(first_byte(&request)),
            _ if let Some(rest) = path.strip_prefix("/maker/renamed") => moved(port, rest),
            _ if let Some(rest) = path.strip_prefix("/maker/emigrated") => moved(storage, rest),
            _ if path.starts_with("/maker/private/") => bare(401, ""),
            _ => bare(404, ""),
        };
        self.requests.push(request);
        let length = format!("Content-Length: {}\r\nConnection: close\r\n", body.len());
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}{length}\r\n").unwrap();
        if method == "GET" {
            // The client may have seen enough.
            _ = stream.write_all(&body[..sent.min(body.len())]);
        }
    }

    fn large(&mut self, asked: usize) -> Answer {
        let mut weights = file("weights.bin");
        if self.is_changed {
            weights.fill(0);
        }
        let (start, sent) = match self.mishaps.pop_front() {
            None => (asked, usize::MAX),
            Some(Mishap::Status(status, headers)) => return bare(status, headers),
            Some(Mishap::Cut) => (asked, CUT),
            Some(Mishap::CutAndChanged) => {
                (self.is_changed, self.etag) = (true, Some("zeros"));
                (asked, CUT)
            }
            Some(Mishap::RangeIgnored) => (0, usize::MAX),
            Some(Mishap::WrongRange) => (asked + 1, usize::MAX),
        };
        let size = weights.len();
        let range = format!("Content-Range: bytes {start}-{}/{size}\r\n", size - 1);
        match start {
            0 => (200, String::new(), weights, sent),
            _ => (206, range, weights.split_off(start), sent),
        }
    }
}
