//! What a model's JSON files say about generation and chat.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tachylite_ir::{Result, error};

use super::folder::{
    Files, GENAI_CONFIG, GENERATION_CONFIG, MODEL_CONFIG, PROCESSOR_TEMPLATE, SPECIAL_TOKENS,
    TEMPLATE, TOKENIZER_CONFIG, read_json, read_text,
};
use super::tokenizer::Tokenizer;
use crate::GenerationOptions;

/// The names that architectures give their context length.
const CONTEXT_LENGTHS: [&str; 5] = [
    "context_length",
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
];

/// Settings of transformers' that would change the tokens, with the values at which they do not.
const UNSUPPORTED: [(&str, f64); 8] = [
    ("diversity_penalty", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("guidance_scale", 1.0),
    ("penalty_alpha", 0.0),
    ("typical_p", 1.0),
];

pub(super) struct Config {
    pub options: GenerationOptions,
    pub context_length: Option<usize>,
    pub template: Option<String>,
    /// The text of each special token that has a role, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    decoder_start_token: Option<u32>,
    /// The tokens that follow it, by position. Whisper's language may be open.
    pub forced_tokens: BTreeMap<usize, Option<u32>>,
    /// Whether a Whisper model is told the language and the task.
    pub is_multilingual: bool,
}

/// Settings from several files, of which a later one overrides an earlier one.
#[derive(Default)]
struct Settings(Map<String, Value>);

impl Settings {
    fn add(&mut self, object: &Value) {
        let entries = object.as_object().into_iter().flatten();
        let given = entries.filter(|(_, value)| !value.is_null());
        (self.0).extend(given.map(|(name, value)| (name.clone(), value.clone())));
    }

    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).map(T::deserialize).transpose();
        value.map_err(|cause| error!(InvalidModel, "the model's config has a bad {name}: {cause}"))
    }

    fn update<T: DeserializeOwned>(&self, name: &str, setting: &mut T) -> Result<()> {
        if let Some(value) = self.get(name)? {
            *setting = value;
        }
        Ok(())
    }
}

impl Config {
    pub fn read(files: &Files) -> Result<Self> {
        let read = |name| {
            let object = files.config(name).map(read_json).transpose()?;
            Ok::<_, crate::Error>(object.map_or(Value::Null, Value::Object))
        };
        let (model, genai) = (read(MODEL_CONFIG)?, read(GENAI_CONFIG)?);
        let (generation, tokenizer) = (read(GENERATION_CONFIG)?, read(TOKENIZER_CONFIG)?);

        let mut all = Settings::default();
        for source in [&model["text_config"], &model, &generation, &genai["model"]] {
            all.add(source);
        }
        // As in transformers, the model's config has a say in generation only if it is alone.
        let mut search = Settings::default();
        search.add(if generation.is_null() {
            &model
        } else {
            &generation
        });
        search.add(&genai["search"]);

        let mut context_length: Option<usize> = None;
        for name in CONTEXT_LENGTHS.iter().rev() {
            context_length = all.get(name)?.or(context_length);
        }
        let mut options = generation_options(&search)?;
        options.end_tokens = match all.0.get("eos_token_id") {
            Some(Value::Array(_)) => all.get("eos_token_id")?.unwrap_or_default(),
            // Some configs write -1 for a token that the model lacks.
            Some(token) if *token == -1 => Vec::new(),
            _ => Vec::from_iter(all.get("eos_token_id")?),
        };
        options.rope_switch = rope_switch(&all)?;
        // It counts the prompt, which only beside an encoder is known: it is the start token.
        if let (Some(_), Some(length @ 2_usize..)) = (&files.encoder, search.get("max_length")?) {
            options.max_new_tokens.get_or_insert(length - 1);
        }
        let forced: Option<Vec<_>> = search.get("forced_decoder_ids")?;
        // The vocabulary of Whisper's English models is one token smaller.
        let is_english = all.get("vocab_size")? == Some(51_864);
        Ok(Self {
            options,
            context_length,
            template: match files.config(TEMPLATE) {
                Some(path) => Some(read_text(path)?),
                None => template_in(&tokenizer).or(template_in(&read(PROCESSOR_TEMPLATE)?)),
            },
            special_tokens: special_tokens([&read(SPECIAL_TOKENS)?, &tokenizer]),
            decoder_start_token: (all.get("decoder_start_token_id")?).or(match files.encoder {
                Some(_) => all.get("bos_token_id")?,
                None => None,
            }),
            forced_tokens: forced.into_iter().flatten().collect(),
            is_multilingual: all.get("is_multilingual")?.unwrap_or(!is_english),
        })
    }

    /// Fills in the tokens that only the tokenizer names.
    pub fn with_tokenizer(mut self, tokenizer: &Tokenizer) -> Self {
        if self.options.end_tokens.is_empty() {
            let name = self.special_tokens.get("eos_token");
            (self.options.end_tokens).extend(name.and_then(|name| tokenizer.token_named(name)));
        }
        // genai's config for Whisper gives the end token as the first.
        let start = tokenizer.token_named(super::whisper::START);
        self.decoder_start_token = start.or(self.decoder_start_token);
        self
    }

    /// The token with which an encoder's decoder starts.
    pub fn decoder_start_token(&self) -> Result<u32> {
        (self.decoder_start_token).ok_or_else(|| {
            error!(
                InvalidModel,
                "the model's config has no decoder_start_token_id"
            )
        })
    }

    /// That token, and those that the config forces straight after it.
    pub fn decoder_prompt(&self) -> Result<Vec<u32>> {
        let forced = (1..).map_while(|position| *self.forced_tokens.get(&position)?);
        Ok([self.decoder_start_token()?]
            .into_iter()
            .chain(forced)
            .collect())
    }
}

fn generation_options(search: &Settings) -> Result<GenerationOptions> {
    let mut options = GenerationOptions::new();
    search.update("do_sample", &mut options.samples)?;
    search.update("temperature", &mut options.temperature)?;
    search.update("top_p", &mut options.top_p)?;
    search.update("min_p", &mut options.min_p)?;
    search.update("repetition_penalty", &mut options.repetition_penalty)?;
    search.update("max_new_tokens", &mut options.max_new_tokens)?;
    search.update("num_beams", &mut options.beams)?;
    search.update("length_penalty", &mut options.length_penalty)?;
    if let Some(count) = search.get::<i64>("top_k")? {
        // Configs that are written for vLLM turn it off with -1.
        options.top_k = count.try_into().unwrap_or(0);
    }
    options.early_stopping = search.0.get("early_stopping") == Some(&Value::Bool(true));
    options.constraints = serde::Deserialize::deserialize(&search.0).map_err(|cause| {
        error!(
            InvalidModel,
            "the model's generation config is bad: {cause}"
        )
    })?;
    for (name, neutral) in UNSUPPORTED {
        if search.get(name)?.is_some_and(|value: f64| value != neutral) {
            tracing::warn!("the model's generation config sets {name}, which is not supported");
        }
    }
    Ok(options)
}

/// The length beyond which a model takes the long factors of LongRoPE, if it has them.
fn rope_switch(model: &Settings) -> Result<Option<usize>> {
    const SWITCH: &str = "original_max_position_embeddings";
    let mut rope = Settings(model.0.clone());
    for name in ["rope_scaling", "rope_parameters"] {
        rope.add(model.0.get(name).unwrap_or(&Value::Null));
    }
    Ok(match model.0.get("type").and_then(Value::as_str) {
        _ if rope.0.contains_key("long_factor") => rope.get(SWITCH)?,
        // genai's config lacks the length, which its runtime knows by the type of the model.
        Some("phi3" | "phimoe") => Some(4096),
        Some("phi3small") => Some(8192),
        _ => None,
    })
}

/// A config has one template, or a list of named ones.
fn template_in(config: &Value) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(list) => &list.iter().find(|item| item["name"] == "default")?["template"],
        single => single,
    };
    template.as_str().map(str::to_owned)
}

/// A token is saved as its text, or as an object that has the text and how to match it.
fn special_tokens(configs: [&Value; 2]) -> BTreeMap<String, String> {
    let entries = configs.into_iter().filter_map(Value::as_object).flatten();
    let roles = entries.filter(|(name, _)| name.ends_with("_token"));
    let text = |token: &Value| Some(token.as_str().or(token["content"].as_str())?.to_owned());
    (roles.filter_map(|(name, token)| Some((name.clone(), text(token)?)))).collect()
}
