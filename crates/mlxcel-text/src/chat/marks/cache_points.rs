//! Finds where later prompts are likely to diverge from this one. A model whose state cannot rewind
//! takes snapshots there.
//!
//! A copy of the conversation is rendered with a random word at each such point. The prompt itself
//! is rendered from what the client sent.

use crate::chat::Chat;
use crate::chat::message::{Content, Part, Position};

/// The most cache marks that count, as in Anthropic's API. If there are more, the last ones count.
const MAX_MARKED: usize = 4;

/// The word that marks the points.
pub(crate) struct CachePoints(String);

impl CachePoints {
    /// Plants the word where the system prompt and the tools end, and at each `cache_control`.
    /// `None` if `chat` has no such point.
    pub fn mark(chat: &mut Chat) -> Option<Self> {
        let mut points = Vec::new();
        for (index, message) in chat.messages.iter().enumerate() {
            points.extend(message.cache_points.iter().map(|&place| {
                // A message's calls are rendered after its text, so a mark on them goes to the next
                // message.
                let is_behind_calls = message.has_calls() && place >= message.content.end();
                if is_behind_calls { (index + 1, Position::START) } else { (index, place) }
            }));
        }
        points.drain(..points.len().saturating_sub(MAX_MARKED));
        let first_turn = chat.messages.iter().take_while(|message| message.is_system()).count();
        if first_turn > 0 || chat.tools.is_some() {
            points.push((first_turn, Position::START));
        }
        points.retain(|(index, _)| *index < chat.messages.len());
        points.sort();
        points.dedup();
        let word = format!("point{}x", fastrand::u64(..));
        for &(index, place) in points.iter().rev() {
            insert(&mut chat.messages[index].content, place, &word);
        }
        (!points.is_empty()).then_some(Self(word))
    }

    /// The points as ascending byte offsets in `text`. `marked` is the rendering of the marked
    /// chat.
    pub fn find(&self, marked: &str, text: &str) -> Vec<usize> {
        // The word can change the rendering elsewhere, as when a template leaves out empty
        // messages. So a point counts only where the two texts agree from their start or from their
        // end.
        let unmarked = marked.replace(&self.0, "");
        let is_same = |(a, b): &(u8, u8)| a == b;
        let same_start = unmarked.bytes().zip(text.bytes()).take_while(is_same).count();
        let same_end = unmarked.bytes().rev().zip(text.bytes().rev()).take_while(is_same).count();
        let place = |(earlier, (start, _)): (usize, (usize, &str))| {
            let offset = start - earlier * self.0.len();
            let rest = unmarked.len() - offset;
            let is_in_end = offset > same_start && rest <= same_end;
            text.floor_char_boundary(if is_in_end {
                text.len() - rest
            } else {
                offset.min(same_start)
            })
        };
        let found = marked.match_indices(&self.0).enumerate().take(MAX_MARKED + 1);
        let mut offsets = Vec::from_iter(found.map(place));
        offsets.sort_unstable();
        offsets
    }
}

/// Inserts `word` at a position. White space at a text's ends stays outside the word, so that a
/// template that trims still trims it.
fn insert(content: &mut Content, Position { part, byte }: Position, word: &str) {
    let text = match content {
        Content::Text(text) => text,
        Content::Parts(parts) => match parts.get_mut(part) {
            Some(Part::Text { text, .. }) => text,
            _ => return parts.insert(part.min(parts.len()), Part::text(word.into())),
        },
    };
    let first = text.len() - text.trim_start().len();
    let end = text[..text.floor_char_boundary(byte)].trim_end().len();
    text.insert_str(end.max(first), word);
}
