//! A cursor in a reply that is still being written.

use crate::formats::MarkerTokens;

/// Limits on looking ahead, over white space and over a word. They keep a new piece of a reply from
/// making the parser rescan much of the text.
const MAX_BLANKS: usize = 64;
const MAX_WORD_BYTES: usize = 512;

/// Why scanning stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Halt {
    /// The outcome depends on text that has not arrived yet.
    Incomplete,
    /// The text is not what was expected.
    Mismatch,
}

pub(super) type Scan<T> = Result<T, Halt>;

#[derive(Clone, Debug, Default)]
pub(super) struct Scanner {
    pub text: String,
    pub at: usize,
    pub has_ended: bool,
    /// Whether the reply ended before the model was done.
    pub is_cut_off: bool,
    tokens: MarkerTokens,
    /// The ascending offsets at which `text` has a marker's token, and not just its spelling.
    token_starts: Vec<usize>,
}

impl Scanner {
    pub fn new(tokens: MarkerTokens) -> Self {
        Self { tokens, ..Self::default() }
    }

    /// Appends the `piece` of text that the token `id` completes.
    pub fn push_token(&mut self, id: u32, piece: &str) {
        self.text += piece;
        if let Some(marker) = self.tokens.spelling(id).filter(|marker| piece.ends_with(marker)) {
            self.token_starts.push(self.text.len() - marker.len());
        }
    }

    pub fn char_at(&self, place: usize) -> Scan<char> {
        self.text[place..].chars().next().ok_or(self.out_of_text())
    }

    pub fn peek(&self) -> Scan<char> {
        self.char_at(self.at)
    }

    pub fn skip_space(&mut self) {
        self.at = self.text.len() - self.text[self.at..].trim_start().len();
    }

    /// The place after the white space at `place`.
    pub fn past_space(&self, place: usize) -> usize {
        let blanks = self.text[place..].chars().take(MAX_BLANKS).take_while(|c| c.is_whitespace());
        place + blanks.map(char::len_utf8).sum::<usize>()
    }

    /// Where `marker` ends, if it starts right at `place`.
    pub fn marker_at(&self, mut place: usize, marker: &str) -> Scan<usize> {
        // This shortcut matters, since every character of prose is tried against many markers.
        if let (Some(expected), Some(found)) =
            (marker.as_bytes().first(), self.text.as_bytes().get(place))
            && expected != found
            && !expected.is_ascii_whitespace()
        {
            return Err(Halt::Mismatch);
        }
        for (index, word) in marker.split_whitespace().enumerate() {
            if index > 0 {
                place = self.past_space(place);
            }
            let rest = &self.text[place..];
            let is_whole = rest.starts_with(word);
            let is_only_spelt = |(offset, ..): (usize, u32, &str)| {
                offset < rest.len() && self.token_starts.binary_search(&(place + offset)).is_err()
            };
            if !is_whole && !word.starts_with(rest) || self.tokens.within(word).any(is_only_spelt) {
                return Err(Halt::Mismatch);
            }
            if !is_whole {
                return Err(self.out_of_text());
            }
            place += word.len();
        }
        Ok(place)
    }

    /// Whether `marker` comes next after `place`, white space aside.
    pub fn is_next(&self, place: usize, marker: &str) -> Scan<bool> {
        Ok(matched(self.marker_at(self.past_space(place), marker))?.is_some())
    }

    /// The first of `markers` that starts right at `place`.
    pub fn which_at<'a>(
        &self,
        place: usize,
        markers: impl IntoIterator<Item = &'a str>,
    ) -> Scan<Option<&'a str>> {
        for marker in markers {
            if matched(self.marker_at(place, marker))?.is_some() {
                return Ok(Some(marker));
            }
        }
        Ok(None)
    }

    /// Consumes white space and `marker`.
    pub fn expect(&mut self, marker: &str) -> Scan<()> {
        self.skip_space();
        self.at = self.marker_at(self.at, marker)?;
        Ok(())
    }

    /// Consumes white space, and `marker` if that comes next.
    pub fn accept(&mut self, marker: &str) -> Scan<bool> {
        Ok(matched(self.expect(marker))?.is_some())
    }

    /// The end of the run of characters that `belong`, which must start at `place` and not be
    /// empty.
    pub fn word_at(&self, place: usize, belong: impl Fn(char) -> bool) -> Scan<usize> {
        let within_limit = &self.text[place..self.text.floor_char_boundary(place + MAX_WORD_BYTES)];
        match within_limit.find(|character| !belong(character)) {
            Some(0) => Err(Halt::Mismatch),
            Some(length) => Ok(place + length),
            None if place + within_limit.len() < self.text.len() => Err(Halt::Mismatch),
            None if self.has_ended && !within_limit.is_empty() => Ok(self.text.len()),
            None => Err(self.out_of_text()),
        }
    }

    /// Consumes white space and a word, and returns the word.
    pub fn word(&mut self, belong: impl Fn(char) -> bool) -> Scan<&str> {
        self.skip_space();
        let start = self.at;
        self.at = self.word_at(start, belong)?;
        Ok(&self.text[start..self.at])
    }

    /// Consumes text up to and including `marker`. The text must be short, on one line, and without
    /// a `{`.
    pub fn until(&mut self, marker: &str) -> Scan<()> {
        let start = self.at;
        let mut place = start;
        loop {
            if let Some(end) = matched(self.marker_at(place, marker))? {
                self.at = end;
                return Ok(());
            }
            let character = self.char_at(place)?;
            place += character.len_utf8();
            if matches!(character, '\n' | '{') || place - start > MAX_WORD_BYTES {
                return Err(Halt::Mismatch);
            }
        }
    }

    fn out_of_text(&self) -> Halt {
        if self.has_ended { Halt::Mismatch } else { Halt::Incomplete }
    }
}

/// Turns a mismatch into `None`, for a choice among several things that may come.
pub(super) fn matched<T>(scan: Scan<T>) -> Scan<Option<T>> {
    match scan {
        Err(Halt::Mismatch) => Ok(None),
        found => found.map(Some),
    }
}
