//! A model's tokenizer, with its chat template and its end tokens.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::OnceLock;

use llguidance::toktrie::TokTrie;
use mlxcel_core::{Config, Error, ErrorKind, Result};
use mlxcel_vision::{Piece, Processor};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::files::{self, Loaded};
use crate::Chat;
use crate::input::schema::{Compiler, Schema};
use crate::input::template::Templates;

/// Turns prompts into token ids, and ids into text.
pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    pub(super) templates: Templates,
    /// `bos_token` and its kin, as templates see them.
    pub(super) special_tokens: Map<String, Value>,
    end_tokens: Vec<u32>,
    tidies_spaces: bool,
    /// Models often have more rows than their tokenizer has tokens.
    vocab_size: usize,
    pub(super) processor: Option<Processor>,
    pub(super) max_image_tiles: NonZeroUsize,
    /// Each token's bytes. Few requests need these, and they take a while to work out.
    words: OnceLock<Vec<Vec<u8>>>,
    compiler: OnceLock<Result<Compiler>>,
}

/// A prompt as the model sees it.
#[derive(Clone)]
pub struct EncodedPrompt {
    /// The text, after any chat template.
    pub text: String,
    /// Its tokens, with every placeholder of its images.
    pub token_ids: Vec<u32>,
    /// The parts of its images, each with the position of its first placeholder.
    pub(crate) pieces: Vec<(usize, Piece)>,
    /// The tokens at its end that open the assistant's turn. The history may spell them otherwise.
    pub(crate) generation_prompt_len: usize,
}

impl fmt::Debug for EncodedPrompt {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        (formatter
            .debug_struct("EncodedPrompt")
            .field("text", &self.text)
            .field("token_ids", &self.token_ids))
        .finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum TokenIds {
    One(i64),
    Many(Vec<i64>),
}

impl Tokenizer {
    pub(crate) fn read(folder: &Path, max_image_tiles: Option<NonZeroUsize>) -> Result<Self> {
        let read = |name: &str| Config::read_if_present(&folder.join(name));
        let settings = read("tokenizer_config.json")?;
        let config = read("config.json")?;
        let Loaded { inner, named_tokens: special_tokens, tidies_spaces } =
            files::load(folder, &settings, &config)?;
        let mut end_tokens = Vec::from_iter(
            special_tokens.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?)),
        );
        let text_config = config.maybe("text_config", Config::section)?.unwrap_or(config.clone());
        for config in [&config, &text_config, &read("generation_config.json")?] {
            let ids = match config.optional("eos_token_id")? {
                Some(TokenIds::One(id)) => vec![id],
                Some(TokenIds::Many(ids)) => ids,
                None => Vec::new(),
            };
            end_tokens.extend(ids.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
        let vocab_size = text_config.optional("vocab_size")?.unwrap_or(0);
        end_tokens.retain(|&id| vocab_size == 0 || (id as usize) < vocab_size);
        let processor = Processor::read(folder, &config, &|id| inner.id_to_token(id))?;
        if processor.is_none() && max_image_tiles.is_some() {
            return Err(Error::input(
                "the number of image tiles is limited, but this model reads only text",
            ));
        }
        Ok(Self {
            inner,
            templates: Templates::read(folder, &settings)?,
            special_tokens,
            end_tokens,
            tidies_spaces,
            vocab_size,
            processor,
            max_image_tiles: max_image_tiles.unwrap_or(NonZeroUsize::MAX),
            words: OnceLock::new(),
            compiler: OnceLock::new(),
        })
    }

    /// Whether the model comes with a chat template. Base models often do not.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// Whether `chat` has tools that its template would never show to the model.
    #[doc(hidden)]
    pub fn hides_tools(&self, chat: &Chat) -> bool {
        chat.tools.is_some()
            && self.templates.source(chat).is_ok_and(|source| !source.contains("tools"))
    }

    /// The tokens of `text` alone.
    pub(crate) fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_text(text.into(), false, usize::MAX)?.token_ids)
    }

    pub(super) fn encode_text(
        &self,
        text: String,
        add_start: bool,
        context: usize,
    ) -> Result<EncodedPrompt> {
        const USUAL_TOKEN_BYTES: usize = 16;
        if text.len() / USUAL_TOKEN_BYTES > context {
            let longest = self.words().iter().map(Vec::len).fold(1, usize::max);
            check_length(text.len() / longest, context)?;
        }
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
        Ok(EncodedPrompt { text, token_ids, pieces: Vec::new(), generation_prompt_len: 0 })
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        const TIDIED: [&str; 10] =
            [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
        let mut text = self.inner.decode(ids, false).map_err(|error| {
            Error::new(ErrorKind::InvalidModel, format!("the tokenizer cannot decode: {error}"))
        })?;
        for spaced in TIDIED.iter().filter(|_| self.tidies_spaces) {
            text = text.replace(spaced, spaced.trim());
        }
        Ok(text)
    }

    /// The bytes of one token, which need not be whole characters. An unused id has none.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        match self.words().get(id as usize).map(Vec::as_slice) {
            Some([TokTrie::SPECIAL_TOKEN_MARKER, special @ ..]) if !special.is_empty() => special,
            word => word.unwrap_or_default(),
        }
    }

    fn words(&self) -> &[Vec<u8>] {
        self.words.get_or_init(|| {
            let file = serde_json::to_value(&self.inner).unwrap_or_default();
            llguidance::token_bytes_from_tokenizer_json(&file).unwrap_or_else(|_| {
                // Any other kind of decoder works in whole characters. A token before shows a leading space.
                let alone = self.plain_ids("a").unwrap_or_default();
                let word = |id: u32| {
                    let text = self.decode(&[&alone[..], &[id]].concat()).ok()?;
                    Some(text.strip_prefix(&self.decode(&alone).ok()?)?.into())
                };
                (0..self.inner.get_vocab_size(true) as u32)
                    .map(|id| word(id).unwrap_or_default())
                    .collect()
            })
        })
    }

    pub(crate) fn compile(&self, schema: &Value) -> Result<Schema> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(self.words(), &self.end_tokens));
        compiler.as_ref().map_err(Error::clone)?.compile(schema)
    }

    pub(crate) fn mask_token(&self) -> Option<u32> {
        self.inner
            .token_to_id("<[MASK]>")
            .filter(|&id| self.vocab_size == 0 || (id as usize) < self.vocab_size)
    }

    /// Refuses a draft model that means something else by any id that both know.
    pub(crate) fn check_draft(&self, draft: &Self) -> Result<()> {
        let own = self.inner.get_vocab_size(false);
        let other = draft.inner.get_vocab_size(false);
        let differs = |&id: &u32| {
            self.inner.id_to_token(id).zip(draft.inner.id_to_token(id)).is_some_and(|(a, b)| a != b)
        };
        let difference = match (0..self.inner.get_vocab_size(true) as u32).find(differs) {
            _ if own != other => format!("it has {other} tokens, and the model {own}"),
            Some(id) => format!("they disagree on token {id}"),
            None => return Ok(()),
        };
        Err(Error::input(format!(
            "the draft model's vocabulary differs from the model's: {difference}"
        )))
    }

    /// Every token that the tokenizer or a config calls the end of an answer.
    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub(super) fn spell_out(&self, ids: &[u32]) -> Result<EncodedPrompt> {
        if let Some(id) = ids
            .iter()
            .find(|&&id| id as usize >= self.vocab_size && self.inner.id_to_token(id).is_none())
        {
            let highest = self.vocab_size.max(self.inner.get_vocab_size(true)).saturating_sub(1);
            return Err(Error::input(format!(
                "token id {id} is out of range: this model's ids are 0 to {highest}"
            )));
        }
        Ok(EncodedPrompt {
            text: self.decode(ids)?,
            token_ids: ids.to_vec(),
            pieces: Vec::new(),
            generation_prompt_len: 0,
        })
    }
}

pub(super) fn check_length(at_least: usize, context: usize) -> Result<()> {
    if at_least <= context {
        return Ok(());
    }
    let message = format!(
        "the prompt has at least {at_least} tokens, which leaves no room in a context of {context}; \
         shorten it"
    );
    Err(Error::new(ErrorKind::ContextExceeded, message))
}
