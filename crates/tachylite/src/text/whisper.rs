//! Whisper's prompt: its start token, the language, the task, and the token for no timestamps.
//!
//! They are found by their names in the tokenizer, since genai's config does not list them.

use tachylite_ir::{Result, ensure, error};

use super::Speech;
use super::config::Config;
use super::tokenizer::Tokenizer;
use crate::Decoder;

pub(super) const START: &str = "<|startoftranscript|>";
/// The tokens of the languages lie between the start token and this one.
const TRANSLATE: &str = "<|translate|>";
const TRANSCRIBE: &str = "<|transcribe|>";
const NO_TIMESTAMPS: &str = "<|notimestamps|>";

/// What the caller does not choose is as the config forces it. A language that is still open is
/// the one that `decoder` finds likeliest after the start token, which it then holds.
pub(super) fn prompt(
    speech: &Speech,
    config: &Config,
    tokenizer: &Tokenizer,
    decoder: &mut Decoder,
) -> Result<Vec<u32>> {
    let names = [START, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS];
    let tokens = names.map(|name| tokenizer.token_named(name));
    let (
        true,
        [
            Some(start),
            Some(translate),
            Some(transcribe),
            Some(no_timestamps),
        ],
    ) = (config.is_multilingual, tokens)
    else {
        ensure!(
            speech.language.as_ref().is_none_or(|code| code == "en") && !speech.translates,
            InvalidInput,
            "the model is not multilingual, so it takes no language and cannot translate"
        );
        let mut prompt = config.decoder_prompt()?;
        prompt.extend(tokens[3].filter(|token| !prompt.contains(token)));
        return Ok(prompt);
    };

    let forced = |position| config.forced_tokens.get(&position).copied().flatten();
    let languages = start + 1..translate;
    let language = match (&speech.language, forced(1)) {
        (Some(code), _) => (tokenizer.token_named(&format!("<|{code}|>")))
            .filter(|token| languages.contains(token))
            .ok_or_else(|| {
                error!(
                    InvalidInput,
                    "the model has no language {code:?}; give a code such as en"
                )
            })?,
        (None, Some(language)) => language,
        (None, None) => {
            let logits = decoder.feed(&[start])?;
            let scored = (0..)
                .zip(logits)
                .filter(|(token, _)| languages.contains(token));
            let best = scored.max_by(|a, b| a.1.total_cmp(&b.1));
            best.ok_or_else(|| error!(InvalidModel, "the tokenizer has no languages"))?
                .0
        }
    };
    let task = match speech.translates {
        true => translate,
        false => forced(2).unwrap_or(transcribe),
    };
    Ok(vec![start, language, task, no_timestamps])
}
