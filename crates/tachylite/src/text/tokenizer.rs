//! A `tokenizer.json`, read by the tokenizers crate.

use std::path::Path;

use tachylite_ir::{Result, error};

use super::folder::read_text;

pub(super) struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub fn read(path: &Path) -> Result<Self> {
        let invalid = |cause| error!(InvalidModel, "{path:?} is not a tokenizer: {cause}");
        let mut tokenizer: tokenizers::Tokenizer = read_text(path)?.parse().map_err(invalid)?;
        // The file keeps the padding and truncation that it was last used with.
        (tokenizer.with_padding(None).with_truncation(None)).map_err(invalid)?;
        Ok(Self(tokenizer))
    }

    pub fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = (self.0.encode_fast(text, adds_special_tokens))
            .map_err(|cause| error!(InvalidInput, "cannot tokenise the text: {cause}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Leaves out the tokens that [have no text](Self::has_text).
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        (self.0.decode(tokens, true))
            .map_err(|cause| error!(InvalidModel, "the tokenizer cannot decode: {cause}"))
    }

    /// A special token has none, nor has a row of logits that only pads the vocabulary.
    pub fn has_text(&self, token: u32) -> bool {
        let added = self.0.get_added_vocabulary();
        (self.0.id_to_token(token)).is_some_and(|name| !added.is_special_token(&name))
    }

    pub fn token_named(&self, name: &str) -> Option<u32> {
        self.0.token_to_id(name)
    }
}
