//! Incremental detokenisation: a reply's text, in whole characters, as its tokens come.
//!
//! A token's text depends on its neighbours: a character may span several, and a decoder may drop the
//! space before the first. So new tokens are decoded together with those of the piece before them.

use std::ops::ControlFlow;

use tachylite_ir::{Error, Result};

use super::tokenizer::Tokenizer;
use crate::{Completion, FinishReason, GenerationOptions};

/// What a decoder gives for bytes that are not a whole character.
const PARTIAL: char = char::REPLACEMENT_CHARACTER;

/// Beyond this many tokens without a whole character at their end, decoding is tried only when
/// their number doubles. Any run of invalid bytes then takes linear time.
const MOST_EAGER_TOKENS: usize = 8;

/// What a model added to a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The new text, without special tokens.
    pub text: String,
    /// The new tokens, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// Why there are no more.
    pub finish_reason: FinishReason,
}

pub(super) struct ReplyWriter<'a> {
    tokenizer: &'a Tokenizer,
    end_tokens: &'a [u32],
    /// The tokens of the last piece, and those that have come since.
    previous: Vec<u32>,
    pending: Vec<u32>,
    text: String,
    error: Option<Error>,
}

impl<'a> ReplyWriter<'a> {
    /// `before` are the tokens of the text that the reply continues, if it does.
    pub fn new(
        tokenizer: &'a Tokenizer,
        before: &[u32],
        options: &'a GenerationOptions,
    ) -> Result<Self> {
        let mut previous = Vec::new();
        for &token in before.iter().rev().take(char::MAX_LEN_UTF8) {
            previous.insert(0, token);
            if !tokenizer.decode(&previous)?.contains(PARTIAL) {
                break;
            }
        }
        Ok(Self {
            tokenizer,
            end_tokens: &options.end_tokens,
            previous,
            pending: Vec::new(),
            text: String::new(),
            error: None,
        })
    }

    /// Takes a token, and calls `on_text` if that completes some characters.
    pub fn push(
        &mut self,
        token: u32,
        on_text: impl FnOnce(&str) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        if self.end_tokens.contains(&token) || !self.tokenizer.has_text(token) {
            return ControlFlow::Continue(());
        }
        self.pending.push(token);
        let count = self.pending.len();
        if count > MOST_EAGER_TOKENS && !count.is_power_of_two() {
            return ControlFlow::Continue(());
        }
        match self.pending_text() {
            Ok(piece) if piece.ends_with(PARTIAL) => ControlFlow::Continue(()),
            Ok(piece) => self.write(&piece, on_text),
            Err(error) => {
                self.error = Some(error);
                ControlFlow::Break(())
            }
        }
    }

    /// Writes what was held back, in which a character that was cut short is U+FFFD.
    pub fn finish(
        mut self,
        completion: Completion,
        on_text: impl FnOnce(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        self.error.take().map_or(Ok(()), Err)?;
        _ = self.write(&self.pending_text()?, on_text);
        Ok(Reply {
            text: self.text,
            tokens: completion.tokens,
            finish_reason: completion.finish_reason,
        })
    }

    fn pending_text(&self) -> Result<String> {
        let both = [&self.previous[..], &self.pending].concat();
        let both = self.tokenizer.decode(&both)?;
        match both.strip_prefix(&self.tokenizer.decode(&self.previous)?) {
            Some(piece) => Ok(piece.to_owned()),
            // Byte fallback replaces a whole run of bytes if any of it is invalid.
            None => self.tokenizer.decode(&self.pending),
        }
    }

    fn write(
        &mut self,
        piece: &str,
        on_text: impl FnOnce(&str) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.previous = std::mem::take(&mut self.pending);
        self.text += piece;
        match piece {
            "" => ControlFlow::Continue(()),
            _ => on_text(piece),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const WORD: u32 = 256;
    const SPECIAL: u32 = 257;

    /// Llama 2's kind: a token for each byte, and words that begin with a mark for the space.
    fn with_byte_fallback() -> Tokenizer {
        let names = (0..256).map(|byte| format!("<0x{byte:02X}>"));
        let steps = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let decoder = json!({"type": "Sequence", "decoders": steps});
        tokenizer(names.chain(["▁hi".to_owned()]), &decoder)
    }

    /// GPT-2's kind, in which these letters stand for the bytes of "€€", cut in the wrong places.
    fn byte_level() -> Tokenizer {
        let decoder =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        tokenizer(["âĤ", "¬âĤ", "¬"].map(str::to_owned), &decoder)
    }

    fn tokenizer(names: impl IntoIterator<Item = String>, decoder: &Value) -> Tokenizer {
        let names = names.into_iter().chain(["<s>".to_owned()]);
        let vocabulary = Value::from_iter(names.zip(0..));
        let special = json!({
            "id": vocabulary["<s>"], "content": "<s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        let json = json!({"model": model, "decoder": decoder, "added_tokens": [special]});
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json.to_string()).unwrap();
        Tokenizer::read(file.path()).unwrap()
    }

    fn pieces(tokenizer: &Tokenizer, before: &[u32], tokens: &[u32]) -> Vec<String> {
        let (options, mut pieces) = (GenerationOptions::new(), Vec::new());
        let mut keep = |piece: &str| {
            pieces.push(piece.to_owned());
            ControlFlow::Continue(())
        };
        let mut writer = ReplyWriter::new(tokenizer, before, &options).unwrap();
        for &token in tokens {
            assert!(writer.push(token, &mut keep).is_continue());
        }
        let (tokens, finish_reason) = (tokens.to_vec(), FinishReason::MaxNewTokens);
        let reply = writer.finish(
            Completion {
                tokens,
                finish_reason,
            },
            keep,
        );
        assert_eq!(reply.unwrap().text, pieces.concat());
        pieces
    }

    #[test]
    fn pieces_are_whole_characters_with_their_spaces() {
        let tokenizer = with_byte_fallback();
        let tokens = [
            WORD, SPECIAL, WORD, 0xe2, 0x82, 9999, 0xac, 0xc3, 0xa9, WORD,
        ];
        assert_eq!(
            pieces(&tokenizer, &[], &tokens),
            ["hi", " hi", "€", "é", " hi"]
        );
        assert_eq!(pieces(&tokenizer, &[WORD], &[WORD]), [" hi"]);
        assert_eq!(pieces(&tokenizer, &[0xc3, 0xa9], &[0xc3, 0xa9]), ["é"]);
        assert_eq!(
            pieces(&tokenizer, &[], &[0xc3, 0xa9, 0xc3]),
            ["é", "\u{fffd}"]
        );
    }

    #[test]
    fn no_run_of_partial_characters_is_garbled_or_takes_quadratic_time() {
        let tokens = [&[0][..], &[1; 20_000], &[2]].concat();
        assert_eq!(
            pieces(&byte_level(), &[], &tokens).concat(),
            "€".repeat(20_001)
        );
    }
}
