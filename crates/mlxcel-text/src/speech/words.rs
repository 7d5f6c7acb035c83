//! Groups a segment's tokens into words.

use std::ops::Range;

use mlxcel_base::Result;

use super::languages::is_unspaced;
use super::{Language, SpeechVocabulary};

/// Marks that belong to the word after them, and marks that belong to the word before.
const OPENING: &str = "\"'“¡¿([{-";
const CLOSING: &str = "\"'.。,，!！?？:：”)]}、";
/// A character has four bytes at most, and so as many tokens.
const LONGEST_CHARACTER: usize = 4;

/// The words of the text among `tokens`, each with the range of its tokens.
pub(super) fn words(
    vocabulary: &SpeechVocabulary,
    language: &Language,
    tokens: &[u32],
) -> Result<Vec<(String, Range<usize>)>> {
    let mut pieces = Vec::new();
    let mut first = 0;
    for end in 1..=tokens.len() {
        let text = vocabulary.decode(&tokens[first..end])?;
        let is_cut = text.ends_with(char::REPLACEMENT_CHARACTER) && end - first < LONGEST_CHARACTER;
        if !is_cut || end == tokens.len() {
            pieces.extend((!text.is_empty()).then_some((text, first..end)));
            first = end;
        }
    }
    Ok(join(pieces, is_unspaced(&language.code)))
}

/// Joins `pieces` of whole characters into words.
fn join(pieces: Vec<(String, Range<usize>)>, is_unspaced: bool) -> Vec<(String, Range<usize>)> {
    let is_only = |text: &str, marks: &str| text.chars().all(|mark| marks.contains(mark));
    let mut words: Vec<(String, Range<usize>)> = Vec::new();
    for (piece, tokens) in pieces {
        let starts_word =
            if is_unspaced { !is_only(&piece, CLOSING) } else { piece.starts_with(' ') };
        let opens = |word: &str| word.starts_with(' ') && is_only(word.trim(), OPENING);
        match words.last_mut() {
            Some((word, range)) if !starts_word || opens(word) => {
                word.push_str(&piece);
                range.end = tokens.end;
            }
            _ => words.push((piece, tokens)),
        }
    }
    words.retain_mut(|(word, _)| {
        *word = word.trim().into();
        !word.is_empty()
    });
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(pieces: &[&str], is_unspaced: bool) -> Vec<(String, Range<usize>)> {
        let numbered = pieces.iter().enumerate().map(|(at, piece)| (piece.to_string(), at..at + 1));
        join(numbered.collect(), is_unspaced)
    }

    #[test]
    fn punctuation_stays_with_its_word() {
        let words = joined(&[" ¿", "Qu", "é", "?", " (", " 3", ".", "5", ")", " ok"], false);
        assert_eq!(words, [("¿Qué?".into(), 0..4), ("( 3.5)".into(), 4..9), ("ok".into(), 9..10)]);
        let characters = joined(&["你", "好", "。", "再见"], true);
        assert_eq!(characters, [("你".into(), 0..1), ("好。".into(), 1..3), ("再见".into(), 3..4)]);
    }
}
