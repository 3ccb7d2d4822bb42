//! Chat templates, which must render as they do in transformers, and cannot run away.

use serde_json::json;
use tachylite::text::Message;
use tachylite::{ErrorKind, Result};

use crate::{Folder, assert_fails};

fn render(template: &str) -> Result<String> {
    let mut model = Folder::with_model()
        .file("chat_template.jinja", template)
        .load();
    model.set_template_variables(r#"{"tool": {"z": "<é>", "a": [1, 2.5, null, true, {}]}}"#)?;
    model.apply_chat_template(&[Message::system(" be brief "), Message::user("x</think>y")])
}

#[test]
fn the_environment_is_that_of_transformers() {
    for (template, expected) in [
        (
            "  {% if add_generation_prompt %}\r\na\r\n  {% endif %}\r\nb\r\n",
            "a\nb",
        ),
        ("{{ messages[0].content.strip().title() }}", "Be Brief"),
        (
            "{{ messages[::-1][0]['content'].split('</think>')[-1] }}",
            "y",
        ),
        (
            "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}",
            "system",
        ),
        (
            "{{ 'a' if tools is iterable }}{{ 'b' if messages is iterable }}",
            "b",
        ),
        ("a {%- generation -%} b {%- endgeneration %}", "ab"),
        (
            "{{ tools is none }} {{ strftime_now('%d %b %Y') | length }}",
            "True 11",
        ),
        (
            "{{ tool | tojson }}",
            r#"{"z": "<é>", "a": [1, 2.5, null, true, {}]}"#,
        ),
        (
            "{{ tool | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":[1,2.5,null,true,{}],"z":"<\u00e9>"}"#,
        ),
        (
            "{{ {'k': [1, []]} | tojson(indent=1) }}",
            "{\n \"k\": [\n  1,\n  []\n ]\n}",
        ),
    ] {
        assert_eq!(render(template).unwrap(), expected, "{template}");
    }
}

#[test]
fn a_template_may_refuse_and_may_be_wrong() {
    let refusal = render("{{ raise_exception('no system role') }}");
    assert_fails(
        refusal,
        ErrorKind::InvalidInput,
        "refuses the messages: no system role",
    );
    for template in [
        "{% if %}",
        "{% include 'config.json' %}",
        "{{ strftime_now('%') }}",
    ] {
        assert_fails(
            render(template),
            ErrorKind::InvalidModel,
            "the chat template fails",
        );
    }
}

#[test]
fn a_template_cannot_run_away() {
    let doubled = |start: &str, twice: &str| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for _ in range(50) %}}\
             {{% set n.x = {twice} %}}{{% endfor %}}{{{{ n.x | tojson }}}}"
        )
    };
    for template in [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ [1] | tojson(indent=999999999999) }}",
        &doubled("'x'", "n.x + n.x"),
        &doubled("[]", "[n.x, n.x]"),
    ] {
        assert_fails(
            render(template),
            ErrorKind::InvalidModel,
            "the chat template",
        );
    }
}

#[test]
fn templates_and_special_tokens_are_found_however_they_were_saved() {
    let template = "{{ bos_token }}{{ eos_token }}";
    let tokens = json!({"bos_token": {"content": "<user>", "lstrip": false}, "eos_token": "old"});
    let named =
        json!([{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]);
    let folder = |in_config| {
        let config = json!({"chat_template": in_config, "bos_token": null, "eos_token": "</s>"});
        (Folder::with_model().json("special_tokens_map.json", tokens.clone()))
            .json("tokenizer_config.json", config)
    };
    for folder in [
        folder(json!(template)),
        folder(named),
        folder(json!("old")).file("chat_template.jinja", format!("\u{feff}{template}")),
        folder(json!(null)).json("chat_template.json", json!({"chat_template": template})),
    ] {
        assert_eq!(
            folder.load().apply_chat_template(&[]).unwrap(),
            "<user></s>"
        );
    }
}
