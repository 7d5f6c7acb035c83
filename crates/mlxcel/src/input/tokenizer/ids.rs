//! From text to token ids, with memory that does not grow with the text.

use std::ops::Range;

use mlxcel_core::{Error, ErrorKind, Result};
use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use super::text::Tokenizer;
use crate::input::conversation::EscapeMark;

/// Tokenizing takes some 250 bytes for each of the text, so a long one goes in windows.
const WINDOW_BYTES: usize = 64 << 10;
/// Neighbouring windows share this much. A cut changes only the tokens near it.
const OVERLAP_BYTES: usize = 2 << 10;

/// A token's first byte in the text, and its id.
type Placed = (usize, u32);

/// When to give up on a prompt, before it costs much time or memory.
#[derive(Clone, Copy)]
pub(crate) struct Bounds<'a> {
    pub context: usize,
    /// Asked before each image.
    pub is_abandoned: &'a dyn Fn() -> bool,
}

/// The tokens of a text, and how many of them begin before each of some offsets in it.
pub(super) struct Counted {
    pub ids: Vec<u32>,
    pub counts: Vec<usize>,
}

impl Counted {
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

impl Tokenizer {
    /// The tokens of `text` alone, with no start token.
    pub fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        self.plain_ids_within(text, usize::MAX)
    }

    pub(crate) fn plain_ids_within(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        Ok(self.ids_of(text, None, &[], most)?.ids)
    }

    /// Adds the tokenizer's start token, unless `ids` begins with it, and any that it ends with.
    /// Returns how many went in front.
    pub(super) fn frame(&self, ids: &mut Vec<u32>) -> Result<usize> {
        let framed = self.inner.encode_fast("a", true).map_err(failed)?;
        let (all, added) = (framed.get_ids(), framed.get_special_tokens_mask());
        let first = added.iter().position(|&flag| flag == 0).unwrap_or(all.len());
        let end = added.iter().rposition(|&flag| flag == 0).map_or(all.len(), |last| last + 1);
        let opening = if ids.starts_with(&all[..first]) { &[] } else { &all[..first] };
        *ids = [opening, ids, &all[end..]].concat();
        Ok(opening.len())
    }

    /// Gives up as soon as the tokens are sure to exceed `context`.
    pub(super) fn ids_of(
        &self,
        text: &str,
        mark: Option<EscapeMark>,
        offsets: &[usize],
        context: usize,
    ) -> Result<Counted> {
        let window = |start: usize| start..text.floor_char_boundary(start + WINDOW_BYTES);
        let mut range = window(0);
        let mut current = self.tokens_in(text, range.clone(), mark)?;
        let mut counted = Counted::new(offsets);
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
        // In a very long word, a cut can move every token after it.
        if !is_seamless {
            counted = Counted::new(offsets);
            current = self.tokens_in(text, 0..text.len(), mark)?;
        }
        current.into_iter().for_each(|token| counted.push(token, offsets));
        Ok(counted)
    }

    /// The steps of `tokenizers`' own encoding, with the marks dropped after added tokens are found.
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

    /// A vocabulary may be able to build an added token from its letters, which then stay apart.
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
