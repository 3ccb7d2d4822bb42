//! Generation, on models whose logits are a row of a seeded table, chosen by the sum of the tokens so
//! far. A test can then work out every step, and a wrong token anywhere in a cache shows.

mod chat;
mod encoders;
mod folders;
mod search;
mod templates;

use std::fs;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tachylite::text::TextModel;
use tachylite::{Error, ErrorKind, Result, Target};
use tachylite_tests::only;
use tachylite_tests::onnx_file::{self, FLOAT, INT64, Message, graph, integers, node, tensor};
use tempfile::TempDir;

/// The tokens, of which those in brackets are special. The first ends a sequence.
const TOKENS: [&str; 8] = ["</s>", "<user>", "<model>", "a", "b", "c", "d", "e"];
const ROWS: usize = 101;

static TABLE: LazyLock<Vec<[f32; 8]>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(7);
    Vec::from_iter((0..ROWS).map(|_| [(); 8].map(|()| 4.0 * random.f32() - 2.0)))
});

fn logits_after(tokens: &[u32]) -> [f32; 8] {
    TABLE[tokens.iter().sum::<u32>() as usize % ROWS]
}

fn best_of(logits: [f32; 8]) -> u32 {
    (0..8)
        .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
        .unwrap() as u32
}

/// The likeliest `count` tokens after a prompt, or fewer if the end token comes.
fn greedy(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    while tokens.len() < prompt.len() + count && !tokens[prompt.len()..].ends_with(&[0]) {
        tokens.push(best_of(logits_after(&tokens)));
    }
    tokens.split_off(prompt.len())
}

/// A graph whose `nodes` make a `sum` of the `new` tokens and whatever else, with its logits.
fn scoring(nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    let before = [node("Cast", "input_ids", "new").int("to", FLOAT)];
    let after = [
        node("Cast", "sum", "whole").int("to", INT64),
        node("Mod", "whole,rows", "row"),
        node("Gather", "table,row", "logits"),
    ];
    let bytes = Vec::from_iter(TABLE.iter().flatten().flat_map(|logit| logit.to_le_bytes()));
    graph(before.into_iter().chain(nodes).chain(after), outputs)
        .input("input_ids", INT64, &[1, -1])
        .constant("rows", integers(&[], &[ROWS as i64]))
        .constant("table", tensor(FLOAT, &[ROWS as i64, 8], bytes))
}

fn file_of(graph: Message) -> Vec<u8> {
    onnx_file::model(graph, 18).into()
}

/// A decoder whose cache holds the tokens.
fn with_cache() -> Vec<u8> {
    let nodes = [
        node("Concat", "past_0,new", "present_0").int("axis", 1),
        node("ReduceSum", "present_0", "sum"),
    ];
    file_of(scoring(nodes, "logits,present_0").input("past_0", FLOAT, &[1, -1]))
}

/// One that keeps only their sum.
fn recurrent() -> Vec<u8> {
    let nodes = [
        node("ReduceSum", "new", "added"),
        node("Add", "past_0,added", "sum"),
        node("Identity", "sum", "present_0"),
    ];
    file_of(scoring(nodes, "logits,present_0").input("past_0", FLOAT, &[1, 1]))
}

fn tokenizer(tokens: [&str; 8]) -> Value {
    let special = |(id, name): (usize, &&str)| {
        json!({
            "id": id, "content": name, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let specials = tokens
        .iter()
        .enumerate()
        .filter(|(_, name)| name.starts_with('<'));
    json!({
        "model": {"type": "BPE", "vocab": Value::from_iter(tokens.into_iter().zip(0..)), "merges": []},
        "added_tokens": Value::from_iter(specials.map(special)),
        "decoder": {"type": "Fuse"},
    })
}

struct Folder(TempDir);

impl Folder {
    /// One with a tokenizer and an end token, but no model.
    fn new() -> Self {
        Self(TempDir::new().unwrap())
            .json("tokenizer.json", tokenizer(TOKENS))
            .json("config.json", json!({"eos_token_id": 0}))
    }

    fn with_model() -> Self {
        Self::new().file("model.onnx", with_cache())
    }

    fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    fn json(self, name: &str, contents: Value) -> Self {
        self.file(name, contents.to_string())
    }

    fn load_at(&self, name: &str) -> Result<TextModel> {
        TextModel::load(self.0.path().join(name), &only(&Target::cpu().threads(1)))
    }

    #[track_caller]
    fn load(&self) -> TextModel {
        self.load_at("").unwrap()
    }
}

fn go_on<Item>(_: Item) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

#[track_caller]
fn assert_fails<Output>(outcome: Result<Output, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it should fail");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
