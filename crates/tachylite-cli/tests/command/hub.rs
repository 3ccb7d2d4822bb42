//! `hf:` models, against a stand-in for the Hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use tempfile::TempDir;

use crate::{Outcome, case, tachylite};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const MODEL: &str = "hf:maker/net/onnx/model.onnx";

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Down,
    CutShort,
    WrongHash,
    EtagIsAPath,
}

#[derive(Default)]
struct State {
    fault: Fault,
    /// Each request's head, in lower case.
    requests: Vec<String>,
}

/// Serves a model with external data as the Hub does: the small file behind a redirect within the
/// site, the large one behind a redirect to another host.
struct Hub {
    port: u16,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming() {
                answer(stream.unwrap(), port, &mut shared.lock().unwrap());
            }
        });
        Self {
            port,
            state,
            home: TempDir::new().unwrap(),
        }
    }

    fn run(&self, model: &str) -> Command {
        let mut command = tachylite(&["run", model, "--target", "cpu"]);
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

    fn set(&self, fault: Fault) {
        self.state.lock().unwrap().fault = fault;
    }

    /// The requests since the last call.
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--maker--net")
    }
}

fn answer(mut stream: TcpStream, port: u16, state: &mut State) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    state.requests.push(head.join("\n").to_lowercase());
    let (method, rest) = head[0].split_once(' ').unwrap();
    let (path, _) = rest.split_once(' ').unwrap();

    let read =
        |name| fs::read(case("file_external_data_at_offsets_in_one_file").with_file_name(name));
    let (model, weights) = (read("model.onnx").unwrap(), read("weights.bin").unwrap());
    let etag = match state.fault {
        Fault::WrongHash => &"0".repeat(64),
        Fault::EtagIsAPath => "../../elsewhere",
        _ => "large",
    };
    let commit = format!("X-Repo-Commit: {COMMIT}\r\n");
    let (status, headers, body) = match path {
        _ if state.fault == Fault::Down => (503, String::new(), vec![]),
        "/maker/net/resolve/main/onnx/model.onnx" => (307, "Location: /small\r\n".into(), vec![]),
        "/small" => (200, format!("{commit}ETag: W/\"small\"\r\n"), model),
        _ if path == format!("/maker/net/resolve/{COMMIT}/onnx/weights.bin") => {
            let file = format!(
                "X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}\r\n",
                weights.len()
            );
            (
                302,
                format!("{commit}{file}Location: http://localhost:{port}/large\r\n"),
                vec![],
            )
        }
        "/large" if state.fault == Fault::CutShort => (200, String::new(), weights[..9].to_vec()),
        "/large" => (200, String::new(), weights),
        _ if path.starts_with("/maker/private/") => (401, String::new(), vec![]),
        _ => (404, String::new(), vec![]),
    };
    let length = format!("Content-Length: {}\r\nConnection: close\r\n", body.len());
    write!(stream, "HTTP/1.1 {status} -\r\n{headers}{length}\r\n").unwrap();
    if method == "GET" {
        stream.write_all(&body).unwrap();
    }
}

#[test]
fn fetches_a_model_and_its_data_into_the_standard_layout_once() {
    let hub = Hub::start();
    hub.run(MODEL).succeeds();
    let repository = hub.repository();
    assert_eq!(
        fs::read_to_string(repository.join("refs/main")).unwrap(),
        COMMIT
    );
    let weights = repository.join(format!("snapshots/{COMMIT}/onnx/weights.bin"));
    assert!(weights.is_file());
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(weights).unwrap(),
        PathBuf::from("../../../blobs/large")
    );

    hub.requests();
    hub.run(MODEL).succeeds();
    let requests = hub.requests();
    assert!(!requests.is_empty() && requests.iter().all(|request| request.starts_with("head")));
}

#[test]
fn the_token_goes_to_the_hub_and_no_further() {
    let hub = Hub::start();
    hub.run(MODEL).env("HF_TOKEN", "made-up").succeeds();
    let requests = hub.requests();
    assert!(
        requests
            .iter()
            .any(|request| request.contains("host: localhost"))
    );
    for request in requests {
        let to_the_hub = request.contains("host: 127.0.0.1");
        assert_eq!(
            request.contains("authorization: bearer made-up"),
            to_the_hub,
            "{request}"
        );
    }
}

#[test]
fn the_cache_serves_when_offline_or_when_the_hub_is_down() {
    let hub = Hub::start();
    let cache = hub.home.path().join("other");
    let run = |offline| {
        let mut command = hub.run(MODEL);
        command
            .env("HF_HUB_CACHE", &cache)
            .env("HF_HUB_OFFLINE", offline);
        command
    };
    run("1").fails(1, "not in the cache");
    assert!(hub.requests().is_empty());

    run("0").succeeds();
    assert!(cache.join("models--maker--net").is_dir() && !hub.repository().exists());
    hub.requests();
    run("true").succeeds();
    assert!(hub.requests().is_empty());

    hub.set(Fault::Down);
    assert!(
        run("0")
            .succeeds()
            .notes
            .contains("using the copy in the cache")
    );
}

#[test]
fn a_bad_download_leaves_nothing_behind() {
    let hub = Hub::start();
    for (fault, message) in [
        (Fault::CutShort, "received 9 of"),
        (Fault::WrongHash, "hash"),
        (Fault::EtagIsAPath, "ETag"),
    ] {
        hub.set(fault);
        hub.run(MODEL).fails(1, message);
        let mut blobs = fs::read_dir(hub.repository().join("blobs")).unwrap();
        assert!(blobs.all(|blob| blob.unwrap().file_name() == "small"));
    }
    hub.set(Fault::None);
    hub.run(MODEL).succeeds();
}

#[test]
fn refusals_are_explained() {
    let hub = Hub::start();
    hub.run("hf:maker/net/other.onnx").fails(1, "404");
    hub.run("hf:maker/private/model.onnx").fails(1, "HF_TOKEN");
    hub.run("hf:maker/net").fails(1, "OWNER/REPO/PATH");
}
