//! Finding a model in a folder, and reading its configs.

use serde_json::json;
use tachylite::ErrorKind::{InvalidInput, InvalidModel, Io};
use tachylite::text::TextModel;

use crate::{Folder, TOKENS, assert_fails, greedy, tokenizer, with_cache};

fn reply(model: &TextModel) -> Vec<u32> {
    let options = model.generation_options().max_new_tokens(8);
    model.generate("abc", &options).unwrap().tokens
}

fn genai(file: &str) -> serde_json::Value {
    json!({"model": {"decoder": {"filename": file}, "eos_token_id": [0]}})
}

#[test]
fn the_decoder_is_the_plain_variant_or_the_only_one_or_the_one_named() {
    for (path, decoder, others) in [
        ("", "model.onnx", &["model_q4.onnx", "onnx/model.onnx"][..]),
        (
            "",
            "decoder_model_merged.onnx",
            &["decoder_with_past_model.onnx"],
        ),
        ("", "decoder_with_past_model.onnx", &["decoder_model.onnx"]),
        ("", "onnx/model.onnx", &["onnx/model_fp16.onnx"]),
        ("", "onnx/model_q4.onnx", &["onnx/model_q4.onnx_data"]),
        ("onnx", "onnx/model_q4.onnx", &[]),
        (
            "onnx/model_q4.onnx",
            "onnx/model_q4.onnx",
            &["onnx/model.onnx"],
        ),
        (
            "mine.onnx",
            "mine.onnx",
            &["model.onnx", "encoder_model.onnx"],
        ),
    ] {
        let folder = Folder::new().file(decoder, with_cache());
        let folder =
            (others.iter()).fold(folder, |folder, other| folder.file(other, "not a model"));
        assert_eq!(
            reply(&folder.load_at(path).unwrap()),
            greedy(&[3, 4, 5], 8),
            "{decoder}"
        );
    }
}

#[test]
fn genai_folders_are_found_below_a_repository() {
    let variant = |folder: Folder, home: &str| {
        (folder.json(&format!("{home}/genai_config.json"), genai("phi.onnx")))
            .json(&format!("{home}/tokenizer.json"), tokenizer(TOKENS))
            .file(&format!("{home}/phi.onnx"), with_cache())
    };
    let folder = variant(Folder::new(), "cpu/int4");
    assert_eq!(reply(&folder.load()), greedy(&[3, 4, 5], 8));
    let folder = variant(folder, "gpu/f16");
    assert_fails(folder.load_at(""), InvalidInput, r#""cpu/int4", "gpu/f16""#);
    assert_eq!(
        reply(&folder.load_at("gpu").unwrap()),
        greedy(&[3, 4, 5], 8)
    );
}

#[test]
fn what_is_missing_or_malformed_is_named() {
    let (empty, whole) = (Folder::new, Folder::with_model);
    let several = empty()
        .file("onnx/model_q4.onnx", "")
        .file("onnx/model_fp16.onnx", "");
    assert_fails(
        several.load_at(""),
        InvalidInput,
        r#""onnx/model_fp16.onnx", "onnx/model_q4.onnx""#,
    );
    assert_fails(whole().load_at("other"), Io, "other");
    assert_fails(
        empty().file("a/model.onnx", "").load_at("a"),
        InvalidModel,
        "no tokenizer.json",
    );
    let panicking = json!({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "?"}});
    for (folder, words) in [
        (empty().file("model.safetensors", ""), "export one"),
        (
            whole().json("genai_config.json", genai("../model.onnx")),
            "is missing",
        ),
        (
            whole().json("genai_config.json", json!({"model": 1})),
            "filename",
        ),
        (whole().file("config.json", "{"), "config.json"),
        (
            whole().json("config.json", json!({"top_p": "high"})),
            "top_p",
        ),
        (whole().file("tokenizer.json", "{}"), "tokenizer.json"),
        (whole().json("tokenizer.json", panicking), "tokenizer.json"),
    ] {
        assert_fails(folder.load_at(""), InvalidModel, words);
    }
}

#[test]
fn defaults_come_from_the_most_particular_config() {
    let endless = reply(&Folder::with_model().json("config.json", json!({})).load());
    let until = |end: u32| {
        endless
            .split_inclusive(|&token| token == end)
            .next()
            .unwrap()
    };
    let (first, later) = (endless[0], endless[2]);
    assert_ne!(first, later);
    let lacks_end = Folder::with_model().json("config.json", json!({"eos_token_id": -1}));
    assert_eq!(reply(&lacks_end.load()), endless);

    let names_end = json!({"eos_token": TOKENS[later as usize]});
    let folder = Folder::with_model().json("tokenizer_config.json", names_end);
    let folder = folder.json(
        "config.json",
        json!({"text_config": {"max_position_embeddings": 30}}),
    );
    assert_eq!(reply(&folder.load()), until(later));
    assert_eq!(folder.load().context_length(), Some(30));

    let samples = json!({"do_sample": true, "top_k": -1, "temperature": 9, "eos_token_id": [99]});
    let folder = folder.json("generation_config.json", samples);
    let model = folder.load();
    let options = model.generation_options().seed(1).max_new_tokens(8);
    assert_ne!(model.generate("abc", &options).unwrap().tokens, endless);

    let config = json!({
        "model": {"decoder": {"filename": "model.onnx"}, "eos_token_id": first, "context_length": 20},
        "search": {"do_sample": false, "num_beams": null, "max_length": 20},
    });
    let model = folder.json("genai_config.json", config).load();
    assert_eq!(
        (reply(&model), model.context_length()),
        (vec![first], Some(20))
    );
}

#[test]
fn a_tokenizer_that_was_saved_truncating_does_not() {
    let mut saved = tokenizer(TOKENS);
    saved["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let model = Folder::with_model().json("tokenizer.json", saved).load();
    assert_eq!(model.encode("abc").unwrap(), [3, 4, 5]);
}
