//! A model's tokenizer, with its chat template and its end tokens.

use std::path::Path;

use mlxcel_core::{Config, Error, ErrorKind, Result, read_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Prompt;
use crate::template::Templates;

/// Turns prompts into token ids, and ids into text.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    templates: Templates,
    /// `bos_token` and its kin, as templates see them.
    special_tokens: Map<String, Value>,
    end_tokens: Vec<u32>,
    /// Models often have more rows than their tokenizer has tokens.
    vocab_size: usize,
}

/// A prompt as the model sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EncodedPrompt {
    /// The text, after any chat template.
    pub text: String,
    /// Its tokens.
    pub token_ids: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum TokenIds {
    One(i64),
    Many(Vec<i64>),
}

impl Tokenizer {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let damaged = |error| Error::model(format!("{} is damaged: {error}", path.display()));
        let mut inner: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(damaged)?;
        // Some files keep the settings that they were trained with.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;

        let read = |name: &str| Config::read_if_present(&folder.join(name));
        let (settings, config) = (read("tokenizer_config.json")?, read("config.json")?);
        let special_tokens = special_tokens([&read("special_tokens_map.json")?, &settings]);
        let mut end_tokens = Vec::from_iter(
            special_tokens.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?)),
        );
        for config in [&config, &read("generation_config.json")?] {
            let ids = match config.optional("eos_token_id")? {
                Some(TokenIds::One(id)) => vec![id],
                Some(TokenIds::Many(ids)) => ids,
                None => Vec::new(),
            };
            end_tokens.extend(ids.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
        let vocab_size = config.optional("vocab_size")?.unwrap_or(0);
        Ok(Self {
            inner,
            templates: Templates::read(folder, &settings)?,
            special_tokens,
            end_tokens,
            vocab_size,
        })
    }

    /// Whether the model comes with a chat template. Base models often do not.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// The text and the tokens that the model would see for `prompt`.
    pub fn encode(&self, prompt: &Prompt) -> Result<EncodedPrompt> {
        let (text, add_start) = match prompt {
            Prompt::Tokens(ids) => return self.spell_out(ids),
            // A template writes the start token itself, if the model wants one.
            Prompt::Chat(chat) => (self.templates.render(chat, &self.special_tokens)?, false),
            Prompt::Text(text) => (text.clone(), true),
        };
        let encoding = self
            .inner
            .encode_fast(text.as_str(), add_start)
            .map_err(|error| Error::input(format!("cannot tokenize the prompt: {error}")))?;
        let token_ids = match (encoding.get_ids(), encoding.get_special_tokens_mask()) {
            ([added, written, ..], [1, 0, ..]) if added == written => {
                encoding.get_ids()[1..].to_vec()
            }
            (ids, _) => ids.to_vec(),
        };
        Ok(EncodedPrompt { text, token_ids })
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|error| {
            Error::new(ErrorKind::InvalidModel, format!("the tokenizer cannot decode: {error}"))
        })
    }

    /// Every token that the tokenizer or a config calls the end of an answer.
    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    fn spell_out(&self, ids: &[u32]) -> Result<EncodedPrompt> {
        if let Some(id) = ids
            .iter()
            .find(|&&id| id as usize >= self.vocab_size && self.inner.id_to_token(id).is_none())
        {
            let highest = self.vocab_size.max(self.inner.get_vocab_size(true)).saturating_sub(1);
            return Err(Error::input(format!(
                "token id {id} is out of range: this model's ids are 0 to {highest}"
            )));
        }
        Ok(EncodedPrompt { text: self.decode(ids)?, token_ids: ids.to_vec() })
    }
}

/// The `*_token` fields, each a string or an object with `content`. Later files win.
fn special_tokens(files: [&Config; 2]) -> Map<String, Value> {
    let mut tokens = Map::new();
    for file in files {
        for name in file.keys().filter(|name| name.ends_with("_token")) {
            if let Some(text) =
                file.raw(name).and_then(|token| token.as_str().or(token["content"].as_str()))
            {
                tokens.insert(name.into(), text.into());
            }
        }
    }
    tokens
}
