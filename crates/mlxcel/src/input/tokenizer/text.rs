//! A model's tokenizer, with its chat template and its end tokens.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use llguidance::toktrie::TokTrie;
use mlxcel_core::{Config, Error, ErrorKind, Result};
use mlxcel_image::{ImageProcessor, TileGroup};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::files::{self, Loaded};
use crate::Chat;
use crate::input::conversation::{ChatFormats, Renderer};
use crate::input::grammar::Compiler;
use crate::input::template::Templates;
use crate::markup::MarkerTokens;

/// Turns prompts into token ids, and ids into text.
pub struct Tokenizer {
    pub(super) inner: tokenizers::Tokenizer,
    /// For requests that name no adapter.
    pub(super) templates: Arc<Templates>,
    /// The checkpoint's own. They differ if the default adapter brings others.
    base_templates: Arc<Templates>,
    pub(super) chat_formats: ChatFormats,
    end_tokens: Vec<u32>,
    tidies_spaces: bool,
    /// Models often have more rows than their tokenizer has tokens.
    vocab_size: usize,
    pub(super) processor: Option<ImageProcessor>,
    pub(super) max_image_tiles: NonZeroUsize,
    /// Each token's bytes. Few requests need these, and they take a while to work out.
    words: OnceLock<Vec<Vec<u8>>>,
    marker_tokens: OnceLock<MarkerTokens>,
    compiler: OnceLock<Result<Compiler>>,
    reply_compiler: OnceLock<Result<Compiler>>,
}

/// A prompt as the model sees it.
#[derive(Clone)]
pub struct EncodedPrompt {
    /// The text, after any chat template.
    pub text: String,
    /// Its tokens, with every placeholder of its images.
    pub token_ids: Vec<u32>,
    /// The parts of its images, each with the position of its first placeholder.
    pub(crate) tile_groups: Vec<(usize, TileGroup)>,
    /// The tokens at its end that open the assistant's turn. The history may spell them otherwise.
    pub(crate) generation_prompt_len: usize,
    /// Ascending token counts after which other prompts are likely to go another way.
    pub(crate) snapshot_points: Vec<usize>,
    /// Whether the answer is a text of its own, rather than a continuation.
    pub(crate) is_chat: bool,
    /// The token with which the template closes an answer. Configs often leave it out.
    pub(crate) turn_end: Option<u32>,
}

impl EncodedPrompt {
    pub(super) fn new(text: String, token_ids: Vec<u32>) -> Self {
        Self {
            text,
            token_ids,
            tile_groups: Vec::new(),
            generation_prompt_len: 0,
            snapshot_points: Vec::new(),
            is_chat: false,
            turn_end: None,
        }
    }

    /// The memory that it holds, which is mostly its images' tiles.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        let tiles: usize = self.tile_groups.iter().map(|(_, group)| group.bytes()).sum();
        tiles + self.text.len() + size_of_val(&self.token_ids[..])
    }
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
        let Loaded { inner, named_tokens, tidies_spaces } =
            files::load(folder, &settings, &config)?;
        let mut end_tokens = Vec::from_iter(
            named_tokens.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?)),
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
        let processor =
            mlxcel_vision::image_processor(folder, &config, &|id| inner.id_to_token(id))?;
        if processor.is_none() && max_image_tiles.is_some() {
            return Err(Error::input(
                "the number of image tiles is limited, but this model reads only text",
            ));
        }
        let templates = Arc::new(Templates::read(folder, &settings, named_tokens)?);
        Ok(Self {
            inner,
            base_templates: templates.clone(),
            templates,
            chat_formats: ChatFormats::default(),
            end_tokens,
            tidies_spaces,
            vocab_size,
            processor,
            max_image_tiles: max_image_tiles.unwrap_or(NonZeroUsize::MAX),
            words: OnceLock::new(),
            marker_tokens: OnceLock::new(),
            compiler: OnceLock::new(),
            reply_compiler: OnceLock::new(),
        })
    }

    /// Takes the templates of the adapter for requests that name none, if there is one.
    pub(crate) fn with_default_adapter(mut self, folder: Option<&Path>) -> Result<Self> {
        if let Some(folder) = folder {
            self.templates = self.templates_for_adapter(folder)?;
        }
        Ok(self)
    }

    pub(crate) fn templates_for_adapter(&self, folder: &Path) -> Result<Arc<Templates>> {
        let own = self.base_templates.of_adapter(folder)?;
        Ok(own.map_or_else(|| self.base_templates.clone(), Arc::new))
    }

    /// Whether the model comes with a chat template. Base models often do not.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// The id of the token that the vocabulary spells so.
    #[doc(hidden)]
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// How the vocabulary spells a token.
    #[doc(hidden)]
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// `bos_token` and its kin, and the `chat_template` that `chat` would get.
    #[doc(hidden)]
    pub fn describe(&self, chat: &Chat) -> Map<String, Value> {
        let mut fields = self.templates.named_tokens.clone();
        let template = Renderer::choose(chat, &self.templates).map(|renderer| renderer.template);
        fields.insert("chat_template".into(), template.ok().into());
        fields
    }

    /// Whether the model reads images.
    #[doc(hidden)]
    pub fn takes_images(&self) -> bool {
        self.processor.is_some()
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        const TIDIED: [&str; 10] =
            [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
        let mut text = self.inner.decode(ids, false).map_err(|error| {
            Error::new(ErrorKind::InvalidModel, format!("the tokenizer cannot decode: {error}"))
        })?;
        if self.tidies_spaces {
            for spaced in TIDIED {
                text = text.replace(spaced, spaced.trim());
            }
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

    pub(super) fn marker_tokens(&self) -> &MarkerTokens {
        self.marker_tokens.get_or_init(|| {
            let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
            let writable = added.iter().filter(|(id, _)| self.has_row_for(**id));
            MarkerTokens::among(writable.map(|(id, token)| (*id, token.content.as_str())))
        })
    }

    /// For grammars in which a marker's token is text like any other.
    pub(crate) fn compiler(&self) -> Result<&Compiler> {
        let build = || Compiler::new(self.words(), &self.end_tokens, &MarkerTokens::default());
        self.compiler.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// For grammars with reasoning or calls.
    pub(crate) fn reply_compiler(&self) -> Result<&Compiler> {
        let build = || Compiler::new(self.words(), &self.end_tokens, self.marker_tokens());
        self.reply_compiler.get_or_init(build).as_ref().map_err(Error::clone)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    pub(crate) fn mask_token(&self) -> Option<u32> {
        self.inner.token_to_id("<[MASK]>").filter(|&id| self.has_row_for(id))
    }

    pub(crate) fn has_row_for(&self, id: u32) -> bool {
        self.vocab_size == 0 || (id as usize) < self.vocab_size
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
        Ok(EncodedPrompt::new(self.decode(ids)?, ids.to_vec()))
    }
}
