//! `hf:` models, against a stand-in for the Hub on the loopback interface.

mod server;

use std::fs;

use self::server::Mishap::{Cut, CutAndChanged, RangeIgnored, Status, WrongRange};
use self::server::{COMMIT, CUT, HASH, Hub, file};
use crate::Outcome;

const MODEL: &str = "hf:maker/net/onnx/model.onnx";
const AT_ONCE: &str = "Retry-After: 0\r\n";

#[test]
fn fetches_a_model_and_its_data_into_the_standard_layout_once() {
    let hub = Hub::start();
    hub.run(MODEL).succeeds();
    let repository = hub.repository();
    assert_eq!(
        fs::read_to_string(repository.join("refs/main")).unwrap(),
        COMMIT
    );
    let weights = hub.weights();
    assert!(weights.is_file());
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(weights).unwrap(),
        std::path::Path::new("../../../blobs").join(HASH)
    );

    hub.requests();
    hub.run(MODEL).succeeds();
    let requests = hub.requests();
    assert!(!requests.is_empty() && requests.iter().all(|request| request.starts_with("head")));
}

#[test]
fn the_token_goes_to_the_hub_and_no_further() {
    for model in [MODEL, "hf:maker/emigrated/onnx/model.onnx"] {
        let hub = Hub::start();
        hub.run(model).env("HF_TOKEN", "made-up").succeeds();
        let host = format!("host: 127.0.0.1:{}", hub.port);
        let (own, others): (Vec<_>, Vec<_>) =
            (hub.requests().into_iter()).partition(|head| head.lines().any(|line| line == host));
        assert!(
            own.iter()
                .all(|head| head.contains("authorization: bearer made-up"))
        );
        assert!(
            !others.is_empty() && !others.concat().contains("made-up"),
            "{others:?}"
        );
    }
}

#[test]
fn no_token_is_sent_if_that_is_disabled() {
    let hub = Hub::start();
    fs::write(hub.home.path().join("token"), "from-a-file").unwrap();
    for token in ["", "made-up"] {
        let mut command = hub.run(MODEL);
        command.env("HF_TOKEN", token);
        command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").succeeds();
        assert!(!hub.requests().concat().contains("authorization"));
    }
    hub.run(MODEL)
        .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")
        .succeeds();
    assert!(hub.requests().concat().contains("bearer from-a-file"));
}

#[test]
fn a_renamed_repository_is_followed() {
    let hub = Hub::start();
    hub.run("hf:maker/renamed/onnx/model.onnx").succeeds();
    assert!(
        hub.home
            .path()
            .join("hub/models--maker--renamed/refs/main")
            .is_file()
    );
}

#[test]
fn a_pull_request_is_a_revision_in_either_spelling() {
    let [plain, escaped] =
        ["refs/pr/1", "refs%2Fpr%2F1"].map(|name| format!("hf:maker/net@{name}/onnx/model.onnx"));
    for (first, second) in [(&plain, &escaped), (&escaped, &plain)] {
        let hub = Hub::start();
        hub.run(first).succeeds();
        assert!(hub.repository().join("refs/refs/pr/1").is_file());
        hub.run(second).env("HF_HUB_OFFLINE", "1").succeeds();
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

    hub.state.lock().unwrap().is_down = true;
    assert!(
        run("0")
            .succeeds()
            .notes
            .contains("using the copy in the cache")
    );
}

#[test]
fn a_download_that_fails_is_tried_again_from_where_it_was() {
    let rate_limit = "RateLimit: \"resolvers\";r=0;t=0\r\n";
    for (mishaps, starts) in [
        (&[Cut, Cut][..], &[0, CUT, 2 * CUT][..]),
        (&[Status(502, "")], &[0, 0]),
        (
            &[Cut, Status(429, AT_ONCE), Status(429, rate_limit)],
            &[0, CUT, CUT, CUT],
        ),
        (&[Cut, RangeIgnored], &[0, CUT]),
    ] {
        let hub = Hub::with(mishaps);
        hub.run(MODEL).succeeds();
        assert_eq!(hub.starts(), starts);
        assert_eq!(fs::read(hub.weights()).unwrap(), file("weights.bin"));
    }
}

#[test]
fn a_file_that_has_changed_is_not_joined_to_the_old_one() {
    let hub = Hub::with(&[CutAndChanged]);
    hub.run(MODEL).succeeds();
    assert_eq!(
        fs::read(hub.weights()).unwrap(),
        vec![0; file("weights.bin").len()]
    );
}

#[test]
fn a_later_command_resumes_unless_the_start_is_of_no_use() {
    let hub = Hub::with(&[Cut, Status(404, "")]);
    hub.run(MODEL).fails(1, "404");
    assert!(!hub.weights().exists());
    hub.run(MODEL).succeeds();
    assert_eq!(hub.starts(), [0, CUT, CUT]);

    for mishaps in [&[][..], &[WrongRange], &[Status(416, "")]] {
        let hub = Hub::with(mishaps);
        let blobs = hub.repository().join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(format!("{HASH}.incomplete")), "wrong").unwrap();
        hub.run(MODEL).succeeds();
        assert_eq!(hub.starts(), [5, 0]);
        assert_eq!(fs::read(hub.weights()).unwrap(), file("weights.bin"));
    }
}

#[test]
fn tries_and_waits_are_bounded() {
    let hub = Hub::with(&[Status(503, AT_ONCE); 7]);
    hub.run(MODEL).fails(1, "503");
    assert_eq!(hub.starts().len(), 6);

    let hub = Hub::with(&[Status(429, "Retry-After: 86400\r\n")]);
    hub.run(MODEL).fails(1, "a wait of 86400 s");
}

#[test]
fn a_bad_download_leaves_nothing_behind() {
    let hub = Hub::start();
    let wrong_hash = &*"0".repeat(64).leak();
    for (etag, message) in [(wrong_hash, "hash"), ("../../elsewhere", "ETag")] {
        hub.state.lock().unwrap().etag = Some(etag);
        hub.run(MODEL).fails(1, message);
        let mut blobs = fs::read_dir(hub.repository().join("blobs")).unwrap();
        assert!(blobs.all(|blob| blob.unwrap().file_name() == "small"));
    }
    hub.state.lock().unwrap().etag = None;
    hub.run(MODEL).succeeds();
}

/// As huggingface_hub 2.8 leaves a large file that it has from another commit.
#[cfg(unix)]
#[test]
fn a_blob_in_the_shared_store_is_used_and_left_as_it_is() {
    let hub = Hub::start();
    let stored = format!("blobs/ab/{}", "ab".repeat(32));
    let (cache, blob) = (
        hub.home.path().join("hub"),
        hub.repository().join("blobs").join(HASH),
    );
    for file in [&cache.join(&stored), &blob] {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
    }
    fs::write(cache.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    fs::write(cache.join(&stored), file("weights.bin")).unwrap();
    std::os::unix::fs::symlink(format!("../../{stored}"), &blob).unwrap();
    hub.run(MODEL).succeeds();
    assert!(hub.starts().is_empty() && blob.is_symlink());

    fs::remove_file(cache.join(&stored)).unwrap();
    hub.run(MODEL).succeeds();
    assert_eq!(hub.starts(), [0]);
}

#[test]
fn refusals_are_explained() {
    let hub = Hub::start();
    hub.run("hf:maker/net/other.onnx").fails(1, "404");
    hub.run("hf:maker/private/model.onnx").fails(1, "HF_TOKEN");
    hub.run("hf:maker/net").fails(1, "OWNER/REPO/PATH");
}

#[test]
fn a_language_model_is_fetched_without_its_other_variants() {
    let hub = Hub::start();
    let generate = |model: &str| {
        let mut command = hub.command("generate", model);
        command.args(["--prompt=2", "--max-new-tokens=4"]);
        command
    };
    let offline = || {
        generate("hf:maker/chat")
            .env("HF_HUB_OFFLINE", "1")
            .output()
    };
    assert!(!offline().unwrap().status.success());
    assert_eq!(generate("hf:maker/chat").succeeds().report, "3624\n");
    assert!(!hub.requests().concat().contains("q4"));

    assert_eq!(
        generate("hf:maker/chat/onnx/model.onnx").succeeds().report,
        "3624\n"
    );
    assert_eq!(hub.requests().len(), 1);
    generate("hf:maker/chat/onnx/model_q4.onnx").fails(1, "404");
    generate("hf:maker/chat/other").fails(1, "\"hf:maker/chat/other\" has no");

    assert_eq!(offline().unwrap().stdout, b"3624\n");
    hub.state.lock().unwrap().is_down = true;
    assert_eq!(generate("hf:maker/chat").succeeds().report, "3624\n");
}
