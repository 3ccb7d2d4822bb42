//! Conversations, which must give what a fresh sequence would, from the cache that they keep.

use std::ops::ControlFlow;

use serde_json::json;
use tachylite::text::{Chat, Message, TextModel};
use tachylite::{Cancellation, ErrorKind, GenerationOptions};
use tachylite_tests::onnx_file::{FLOAT, integers, node};

use crate::{Folder, assert_fails, file_of, go_on, greedy, recurrent, scoring, with_cache};

/// It starts a reply with a token that earlier replies lack, as templates for reasoning do.
const TEMPLATE: &str = "{% for message in messages %}\
    {{ '<user>' if message.role == 'user' else '<model>' }}{{ message.content }}{% endfor %}\
    {{ '<model>' + opening if add_generation_prompt }}";

fn model(file: Vec<u8>, opening: &str) -> TextModel {
    let config =
        json!({"eos_token_id": 0, "max_position_embeddings": 40, "suppress_tokens": [0, 1, 2]});
    let folder = Folder::new()
        .file("model.onnx", file)
        .json("config.json", config);
    let mut model = folder.file("chat_template.jinja", TEMPLATE).load();
    (model.set_template_variables(&json!({"opening": opening}).to_string())).unwrap();
    model
}

fn options(model: &TextModel) -> GenerationOptions {
    model.generation_options().max_new_tokens(3)
}

/// Takes a turn, and gives the number of tokens that it reused.
#[track_caller]
fn turn(model: &TextModel, chat: &mut Chat, text: &str) -> usize {
    let mut messages = [chat.messages(), &[Message::user(text)]].concat();
    let expected = model.generate(messages.clone(), &options(model)).unwrap();
    assert_eq!(
        chat.send(text, &options(model), |text| go_on(text))
            .unwrap(),
        expected
    );
    messages.push(Message::assistant(expected.text));
    assert_eq!(chat.messages(), messages);
    chat.reused_tokens()
}

#[test]
fn a_text_is_a_users_message_unless_it_is_raw() {
    let folder =
        Folder::with_model().file("chat_template.jinja", TEMPLATE.replace("opening", "''"));
    let model = folder.load();
    let options = model.generation_options().max_new_tokens(5);
    let prompts = ["ab".into(), tachylite::text::Prompt::Raw("ab".into())];
    let replies = model
        .generate_batch(prompts, &options, |_, text| go_on(text))
        .unwrap();
    for (reply, prompt) in replies.iter().zip([&[1, 3, 4, 2][..], &[3, 4]]) {
        assert_eq!(reply.tokens, greedy(prompt, 5));
        assert_eq!(reply.text, model.decode(&reply.tokens).unwrap());
    }
}

#[test]
fn a_turn_feeds_only_what_the_cache_lacks() {
    for (file, opening, reused) in [
        // All but the last token of the reply, which was never fed.
        (with_cache(), "", [0, 6, 13]),
        (recurrent(), "", [0, 6, 13]),
        // Up to the opening; or up to the end of the user's message, where the fork was made.
        (with_cache(), "<user>", [0, 4, 11]),
        (recurrent(), "<user>", [0, 3, 10]),
    ] {
        let model = model(file, opening);
        let mut chat = model.chat().unwrap();
        assert_eq!(
            ["ab", "cd", "ee"].map(|text| turn(&model, &mut chat, text)),
            reused
        );
    }
}

#[test]
fn earlier_turns_may_be_changed() {
    for (file, reused) in [(with_cache(), 2), (recurrent(), 0)] {
        let model = model(file, "");
        let mut chat = model.chat().unwrap();
        turn(&model, &mut chat, "ab");
        chat.messages_mut()[0].content = "ac".to_owned();
        assert_eq!(turn(&model, &mut chat, "d"), reused);
        // The same prompt again, which the cache holds whole.
        chat.messages_mut().truncate(2);
        assert!(turn(&model, &mut chat, "d") > reused);
    }
}

#[test]
fn a_chat_goes_on_after_an_error() {
    for file in [with_cache(), recurrent()] {
        let model = model(file, "");
        let (mut chat, options) = (model.chat().unwrap(), options(&model));
        turn(&model, &mut chat, "ab");
        let too_long = chat.send("a".repeat(40), &options, |text| go_on(text));
        assert_fails(too_long, ErrorKind::InvalidInput, "context of 40");
        assert_eq!(turn(&model, &mut chat, "c"), 6);

        let cancellation = Cancellation::new();
        chat.set_cancellation(Some(cancellation.clone()));
        let cancelled = chat.send("dd", &options, |_| {
            cancellation.cancel();
            ControlFlow::Continue(())
        });
        assert_fails(cancelled, ErrorKind::Cancelled, "cancelled");
        assert_eq!(chat.messages().len(), 4);
        chat.set_cancellation(None);
        turn(&model, &mut chat, "e");
    }
}

#[test]
fn the_cache_is_computed_again_across_the_switch_of_long_rope() {
    // Past 5 tokens, this model caches twice each new one.
    let nodes = [
        node("Concat", "past_0,new", "all").int("axis", 1),
        node("Size", "all", "length"),
        node("Greater", "length,switch", "is_long"),
        node("Add", "new,new", "twice"),
        node("Where", "is_long,twice,new", "keys"),
        node("Concat", "past_0,keys", "present_0").int("axis", 1),
        node("ReduceSum", "present_0", "sum"),
    ];
    let graph = scoring(nodes, "logits,present_0").input("past_0", FLOAT, &[1, -1]);
    let config =
        json!({"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": 5});
    let model = Folder::new()
        .file(
            "model.onnx",
            file_of(graph.constant("switch", integers(&[], &[5]))),
        )
        .json("config.json", config)
        .file("chat_template.jinja", "{{ messages[-1].content }}")
        .load();
    let mut chat = model.chat().unwrap();
    for text in ["abc", "abcd"] {
        let mut tokens = model.encode(text).unwrap();
        while tokens.len() < text.len() + 6 {
            let sum = tokens.iter().sum::<u32>() * if tokens.len() > 5 { 2 } else { 1 };
            tokens.extend(greedy(&[sum], 1));
        }
        let options = model.generation_options().max_new_tokens(6);
        let reply = chat.send(text, &options, |text| go_on(text)).unwrap();
        assert_eq!(reply.tokens, tokens[text.len()..]);
    }
}

#[test]
fn a_model_without_a_template_cannot_chat() {
    assert_fails(
        Folder::with_model().load().chat(),
        ErrorKind::InvalidInput,
        "no chat template",
    );
}
