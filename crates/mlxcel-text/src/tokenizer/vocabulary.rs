//! Between plain text and token ids.

use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use llguidance::toktrie::TokTrie;
use mlxcel_base::{Config, Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Model, OffsetType, PreTokenizedString, PreTokenizer, Token};

use super::files::{self, LoadedTokenizer};
use crate::chat::EscapeMark;
use crate::formats::MarkerTokens;
use crate::grammar::GrammarCompiler;

/// Tokenizing takes some 250 bytes of memory for each byte of text, so a long text is tokenized in
/// windows of this size.
const WINDOW_BYTES: usize = 64 << 10;
/// Neighbouring windows overlap by this much. Cutting a text changes only the tokens near the cut.
const OVERLAP_BYTES: usize = 2 << 10;

/// A token's first byte in the text, and its id.
type Placed = (usize, u32);

/// The tokens of a text, and for each of some byte offsets, how many tokens begin before it.
pub(super) struct CountedTokens {
    pub ids: Vec<u32>,
    pub counts: Vec<usize>,
}

impl CountedTokens {
    pub fn new(offsets: &[usize]) -> Self {
        Self { ids: Vec::new(), counts: vec![0; offsets.len()] }
    }

    pub fn push(&mut self, (start, id): Placed, offsets: &[usize]) {
        self.ids.push(id);
        for (count, &offset) in self.counts.iter_mut().zip(offsets) {
            *count += usize::from(start < offset);
        }
    }
}

/// A model's tokens: the mapping between text and ids, and the tokens that have a role.
pub struct Vocabulary {
    inner: tokenizers::Tokenizer,
    end_tokens: Vec<u32>,
    tidies_spaces: bool,
    /// The rows of the model's embedding, or 0 if the config does not say. It often exceeds the
    /// tokenizer's size.
    vocab_size: usize,
    /// Each token's bytes. They are computed on first use, since that is slow and few requests need
    /// them.
    words: OnceLock<Vec<Vec<u8>>>,
    marker_tokens: OnceLock<MarkerTokens>,
    compiler: OnceLock<Result<GrammarCompiler>>,
    reply_compiler: OnceLock<Result<GrammarCompiler>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum TokenIds {
    One(i64),
    Many(Vec<i64>),
}

impl Vocabulary {
    /// Also returns `bos_token` and the other named tokens, for the chat template.
    pub(crate) fn read(
        folder: &Path,
        tokenizer_config: &Config,
        config: &Config,
    ) -> Result<(Self, Map<String, Value>)> {
        let LoadedTokenizer { inner, named_tokens, tidies_spaces } =
            files::load(folder, tokenizer_config, config)?;
        let mut end_tokens = Vec::from_iter(
            named_tokens.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?)),
        );
        let text_config = config.maybe("text_config", Config::section)?.unwrap_or(config.clone());
        let generation_config = Config::read_if_present(&folder.join("generation_config.json"))?;
        for config in [config, &text_config, &generation_config] {
            let ids = match config.optional("eos_token_id")? {
                Some(TokenIds::One(id)) => vec![id],
                Some(TokenIds::Many(ids)) => ids,
                None => Vec::new(),
            };
            end_tokens.extend(ids.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
        let vocab_size = text_config.optional("vocab_size")?.unwrap_or(0);
        end_tokens.retain(|&id| vocab_size == 0 || (id as usize) < vocab_size);
        let vocabulary = Self {
            inner,
            end_tokens,
            tidies_spaces,
            vocab_size,
            words: OnceLock::new(),
            marker_tokens: OnceLock::new(),
            compiler: OnceLock::new(),
            reply_compiler: OnceLock::new(),
        };
        Ok((vocabulary, named_tokens))
    }

    /// The id of the token with this name in the vocabulary.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// A token's name in the vocabulary, which may differ from its text, as `Ġthe` does.
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The tokens of `text` alone, with no start token.
    pub fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.plain_ids_within(text, usize::MAX)
    }

    /// Like [`Self::plain_ids`], but fails as soon as a long text is sure to have more than `most`
    /// tokens.
    pub fn plain_ids_within(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        Ok(self.tokenize(text, None, &[], most)?.ids)
    }

    /// The tokens of a short `text` in which the name of an added token is text like any other.
    pub(crate) fn literal_ids(&self, text: &str) -> Result<Vec<u32>> {
        let steps = || -> tokenizers::Result<_> {
            let mut words = PreTokenizedString::from(text);
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| self.tokenize_as_text(word.get()))?;
            words.into_encoding(None, 0, OffsetType::Byte)
        };
        Ok(steps().map_err(failed)?.get_ids().into())
    }

    /// Adds the special tokens that the tokenizer puts around a text. Start tokens that `ids` has
    /// already are not doubled. Returns how many tokens were added in front.
    pub(super) fn add_special_tokens(&self, ids: &mut Vec<u32>) -> Result<usize> {
        let framed = self.inner.encode_fast("a", true).map_err(failed)?;
        let (all, added) = (framed.get_ids(), framed.get_special_tokens_mask());
        let first = added.iter().position(|&flag| flag == 0).unwrap_or(all.len());
        let end = added.iter().rposition(|&flag| flag == 0).map_or(all.len(), |last| last + 1);
        let opening = if ids.starts_with(&all[..first]) { &[] } else { &all[..first] };
        *ids = [opening, ids, &all[end..]].concat();
        Ok(opening.len())
    }

    /// Tokenizes `text` window by window, and counts the tokens before each of `offsets`. Gives up
    /// as soon as the tokens are sure to exceed `context`.
    pub(super) fn tokenize(
        &self,
        text: &str,
        mark: Option<EscapeMark>,
        offsets: &[usize],
        context: usize,
    ) -> Result<CountedTokens> {
        let window = |start: usize| start..text.floor_char_boundary(start + WINDOW_BYTES);
        let mut range = window(0);
        let mut current = self.tokens_in(text, range.clone(), mark)?;
        let mut counted = CountedTokens::new(offsets);
        let mut is_seamless = true;
        while range.end < text.len() {
            let seam = range.end - OVERLAP_BYTES / 2;
            range = window(text.floor_char_boundary(range.end - OVERLAP_BYTES));
            let mut next = self.tokens_in(text, range.clone(), mark)?;
            let is_near = |(start, _): &&Placed| start.abs_diff(seam) < OVERLAP_BYTES / 4;
            is_seamless &= current.iter().any(|token| is_near(&token))
                && current.iter().filter(is_near).eq(next.iter().filter(is_near));
            current.retain(|(start, _)| *start < seam);
            current.into_iter().for_each(|token| counted.push(token, offsets));
            check_length(counted.ids.len(), context)?;
            next.retain(|(start, _)| *start >= seam);
            current = next;
        }
        // In a very long word a cut can move every later token. Two windows then disagree, and the
        // text is tokenized whole.
        if !is_seamless {
            counted = CountedTokens::new(offsets);
            current = self.tokens_in(text, 0..text.len(), mark)?;
        }
        current.into_iter().for_each(|token| counted.push(token, offsets));
        Ok(counted)
    }

    /// Tokenizes `text[range]` in the same steps as `tokenizers`, but drops the escape marks once
    /// added tokens have been found.
    fn tokens_in(
        &self,
        text: &str,
        range: Range<usize>,
        mark: Option<EscapeMark>,
    ) -> Result<Vec<Placed>> {
        let steps = || -> tokenizers::Result<_> {
            let added = self.inner.get_added_vocabulary();
            let mut words =
                added.extract_and_normalize(self.inner.get_normalizer(), &text[range.clone()]);
            if let Some(EscapeMark(mark)) = mark {
                words.normalize(|word| {
                    word.filter(|character| character != mark);
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| match mark {
                Some(_) => self.tokenize_as_text(word.get()),
                None => self.inner.get_model().tokenize(word.get()),
            })?;
            words.into_encoding(None, 0, OffsetType::Byte)
        };
        let encoding = steps().map_err(failed)?;
        let starts = encoding.get_offsets().iter().map(|(start, _)| range.start + start);
        Ok(starts.zip(encoding.get_ids().iter().copied()).collect())
    }

    /// Tokenizes an escaped word. If the merges would rebuild an added token from its letters, the
    /// letters stay apart.
    fn tokenize_as_text(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.inner.get_model();
        let added = self.inner.get_added_vocabulary().get_vocab();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let is_spelt = word.get(token.offsets.0..token.offsets.1) == Some(&token.value);
            if !is_spelt || added.get(&token.value) != Some(&token.id) {
                tokens.push(token);
                continue;
            }
            for letter in token.value.chars() {
                let pieces = model.tokenize(&letter.to_string())?;
                tokens.extend(
                    pieces.into_iter().map(|piece| Token { offsets: token.offsets, ..piece }),
                );
            }
        }
        Ok(tokens)
    }

    /// The tokens that are matched whole before any other, such as special tokens.
    pub(super) fn added_tokens(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().map(|(&id, token)| (id, token))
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
                // llguidance knows only byte-level and byte-fallback decoders. Any other works in
                // whole characters, so each token is decoded, after another token that keeps its
                // leading space.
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
            let writable = self.added_tokens().filter(|(id, _)| self.has_row_for(*id));
            MarkerTokens::among(writable.map(|(id, token)| (id, token.content.as_str())))
        })
    }

    /// The compiler for grammars of a bare answer, in which a marker's token is text like any
    /// other.
    pub(crate) fn compiler(&self) -> Result<&GrammarCompiler> {
        let build =
            || GrammarCompiler::new(self.words(), &self.end_tokens, &MarkerTokens::default());
        self.compiler.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// The compiler for grammars with reasoning or tool calls.
    pub(crate) fn reply_compiler(&self) -> Result<&GrammarCompiler> {
        let build = || GrammarCompiler::new(self.words(), &self.end_tokens, self.marker_tokens());
        self.reply_compiler.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// Whether the tokenizer calls this token special.
    pub fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// A diffusion model's mask token.
    pub fn mask_token(&self) -> Option<u32> {
        self.inner.token_to_id("<[MASK]>").filter(|&id| self.has_row_for(id))
    }

    /// Whether the model's embedding has a row for `id`. A tokenizer may have tokens beyond them.
    pub fn has_row_for(&self, id: u32) -> bool {
        self.vocab_size == 0 || (id as usize) < self.vocab_size
    }

    /// Refuses a draft model whose vocabulary has another size, or another token for any id that
    /// both have.
    pub fn check_draft(&self, draft: &Self) -> Result<()> {
        let size = self.inner.get_vocab_size(false);
        let other = draft.inner.get_vocab_size(false);
        let differs = |&id: &u32| {
            self.inner.id_to_token(id).zip(draft.inner.id_to_token(id)).is_some_and(|(a, b)| a != b)
        };
        let difference = match (0..self.inner.get_vocab_size(true) as u32).find(differs) {
            _ if size != other => format!("it has {other} tokens, and the model {size}"),
            Some(id) => format!("they disagree on token {id}"),
            None => return Ok(()),
        };
        Err(Error::input(format!(
            "the draft model's vocabulary differs from the model's: {difference}"
        )))
    }

    /// Every token that the tokenizer or a config calls the end of an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Refuses an id that neither the model nor the tokenizer has.
    pub(super) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        if let Some(id) = ids
            .iter()
            .find(|&&id| id as usize >= self.vocab_size && self.inner.id_to_token(id).is_none())
        {
            let highest = self.vocab_size.max(self.inner.get_vocab_size(true)).saturating_sub(1);
            return Err(Error::input(format!(
                "token id {id} is out of range: this model's ids are 0 to {highest}"
            )));
        }
        Ok(())
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::input(format!("cannot tokenize the prompt: {error}"))
}

pub(super) fn check_length(at_least: usize, context: usize) -> Result<()> {
    if at_least <= context {
        return Ok(());
    }
    let message = format!(
        "prompt is too long: {at_least} tokens > {context} maximum, and counting stopped beyond the \
         context of {context}; shorten it"
    );
    Err(Error::new(ErrorKind::ContextExceeded, message))
}
