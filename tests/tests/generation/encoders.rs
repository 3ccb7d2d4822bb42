//! Encoder-decoder models. An encoder sums its input, and cross-attention's key is twice that.

use serde_json::json;
use tachylite::ErrorKind::{InvalidInput, InvalidModel};
use tachylite::Tensor;
use tachylite::text::{Speech, TextModel};
use tachylite_tests::onnx_file::{BOOL, FLOAT, INT64, Message, graph, node};

use crate::{Folder, assert_fails, file_of, go_on, greedy, logits_after, scoring, tokenizer};

const PAST: &str = "past_key_values.0.decoder.key";
const PAST_CROSS: &str = "past_key_values.0.encoder.key";
const PRESENT: &str = "present.0.decoder.key";
const PRESENT_CROSS: &str = "present.0.encoder.key";

fn cross_key(name: &str) -> Message {
    node("Add", "encoder_hidden_states,encoder_hidden_states", name)
}

/// Nodes that add `cross` to the sum of the tokens, and put the tokens in `present`.
fn attending(past: &str, present: &str, cross: &str) -> [Message; 3] {
    [
        node("Concat", &format!("{past},new"), present).int("axis", 1),
        node("ReduceSum", present, "own"),
        node("Add", &format!("own,{cross}"), "sum"),
    ]
}

fn text_encoder() -> Vec<u8> {
    let nodes = [
        node("Mul", "input_ids,attention_mask", "seen"),
        node("Cast", "seen", "numbers").int("to", FLOAT),
        node("ReduceSum", "numbers", "last_hidden_state"),
    ];
    let encoder = graph(nodes, "last_hidden_state").input("input_ids", INT64, &[1, -1]);
    file_of(encoder.input("attention_mask", INT64, &[1, -1]))
}

fn merged_decoder() -> Vec<u8> {
    let branch = node("If", "use_cache_branch", PRESENT_CROSS)
        .subgraph(
            "then_branch",
            graph([node("Identity", PAST_CROSS, "kept")], "kept"),
        )
        .subgraph("else_branch", graph([cross_key("made")], "made"));
    let nodes = [branch]
        .into_iter()
        .chain(attending(PAST, PRESENT, PRESENT_CROSS));
    let decoder = scoring(nodes, &format!("logits,{PRESENT},{PRESENT_CROSS}"))
        .input("encoder_hidden_states", FLOAT, &[1, 1])
        .input(PAST, FLOAT, &[1, -1])
        .input(PAST_CROSS, FLOAT, &[1, -1]);
    file_of(decoder.input("use_cache_branch", BOOL, &[1]))
}

fn decoder_with_past(past: &str, present: &str, cross: &str) -> Vec<u8> {
    let decoder = scoring(
        attending(past, present, cross),
        &format!("logits,{present}"),
    );
    file_of(
        decoder
            .input(past, FLOAT, &[1, -1])
            .input(cross, FLOAT, &[1, -1]),
    )
}

#[test]
fn t5_gives_the_same_tokens_merged_or_not() {
    let config = json!({"decoder_start_token_id": 2, "eos_token_id": 0, "max_length": 6});
    let folder = || {
        let folder = Folder::new().json("generation_config.json", config.clone());
        folder.file("onnx/encoder_model_q4.onnx", text_encoder())
    };
    let first = scoring(
        [cross_key(PRESENT_CROSS), node("Identity", "new", "sum")],
        PRESENT_CROSS,
    );
    let first = first.input("encoder_hidden_states", FLOAT, &[1, 1]);
    for folder in [
        folder().file("onnx/decoder_model_merged_q4.onnx", merged_decoder()),
        (folder().file("onnx/decoder_model_q4.onnx", file_of(first))).file(
            "onnx/decoder_with_past_model_q4.onnx",
            decoder_with_past(PAST, PRESENT, PAST_CROSS),
        ),
    ] {
        let model = folder.load();
        let options = model.generation_options();
        let replies = model.generate_batch(["ab", "edc"], &options, |_, text| go_on(text));
        let tokens = Vec::from_iter(replies.unwrap().into_iter().map(|reply| reply.tokens));
        assert_eq!(tokens, [greedy(&[14, 2], 5), greedy(&[36, 2], 5)]);

        // A decoder alone, after a prompt of the same sum, searches the same table.
        let options = options.beams(3).max_new_tokens(5);
        let alone = Folder::with_model().load().generate("ee<model>", &options);
        assert_eq!(model.generate("ab", &options).unwrap(), alone.unwrap());

        let speech = Speech::new(Tensor::vector([0.0_f32]));
        assert_fails(model.generate(speech, &options), InvalidInput, "takes text");
    }
    let mismatched = folder().file("onnx/decoder_model_merged.onnx", merged_decoder());
    assert_fails(
        mismatched.load_at(""),
        InvalidModel,
        "encoder_model.onnx\" is missing",
    );
    let alone = Folder::new().file("decoder_model_merged.onnx", merged_decoder());
    assert_fails(alone.load_at(""), InvalidModel, "no encoder_model.onnx");
}

/// genai's form, whose encoder gives cross-attention's keys, and whose config lists no prompt.
fn whisper() -> Folder {
    let nodes = [
        node("Flatten", "audio_features", "row"),
        node("ReduceSum", "row", "present_key_cross_0"),
    ];
    let encoder = graph(nodes, "present_key_cross_0").input("audio_features", FLOAT, &[-1, 2, 1]);
    let decoder = decoder_with_past("past_key_self_0", "present_key_self_0", "past_key_cross_0");
    let config = json!({"model": {
        "encoder": {"filename": "encoder.onnx"}, "decoder": {"filename": "decoder.onnx"},
        "bos_token_id": 0, "eos_token_id": 0,
    }});
    let tokens = [
        "</s>",
        "<|startoftranscript|>",
        "<|en|>",
        "<|de|>",
        "<|translate|>",
        "<|transcribe|>",
        "<|notimestamps|>",
        "a",
    ];
    (Folder::new().json("genai_config.json", config))
        .json("tokenizer.json", tokenizer(tokens))
        .file("encoder.onnx", file_of(encoder))
        .file("decoder.onnx", decoder)
}

#[test]
fn whispers_prompt_has_the_language_and_the_task() {
    let speech = |sum: u32| Speech::new(Tensor::new([2, 1], [f64::from(sum), 0.0]).unwrap());
    let write = |model: &TextModel, speech: Speech| {
        let options = model.generation_options().max_new_tokens(4);
        model.generate(speech, &options).map(|reply| reply.tokens)
    };
    let model = whisper().load();
    let detected = [20, 21, 22, 23].map(|sum| {
        let logits = logits_after(&[sum, 1]);
        let language = if logits[2] > logits[3] { 2 } else { 3 };
        assert_eq!(
            write(&model, speech(sum)).unwrap(),
            greedy(&[sum, 1, language, 5, 6], 4)
        );
        language
    });
    assert!(detected.contains(&2) && detected.contains(&3));
    let translated = write(&model, speech(20).language("de").translate(true));
    assert_eq!(translated.unwrap(), greedy(&[20, 1, 3, 4, 6], 4));
    assert_fails(
        write(&model, speech(20).language("transcribe")),
        InvalidInput,
        "no language",
    );
    assert_fails(
        write(&model, Speech::new(Tensor::scalar(1.0_f32))),
        InvalidInput,
        "[bins, frames]",
    );
    assert_fails(
        model.generate("a", &model.generation_options()),
        InvalidInput,
        "speech",
    );

    for (config, prompt) in [
        (
            json!({"forced_decoder_ids": [[1, 2], [2, 4]]}),
            &[20, 1, 2, 4, 6][..],
        ),
        (
            json!({"forced_decoder_ids": [[1, null], [2, 4]]}),
            &[20, 1, detected[0], 4, 6],
        ),
        (json!({"is_multilingual": false}), &[20, 1, 6]),
    ] {
        let model = whisper().json("generation_config.json", config).load();
        assert_eq!(write(&model, speech(20)).unwrap(), greedy(prompt, 4));
    }
}
