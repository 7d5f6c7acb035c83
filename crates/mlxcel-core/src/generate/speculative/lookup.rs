//! Prompt lookup: drafts that are copied from earlier in the text.

use super::drafter::{Draft, DraftContext, Drafter};
use super::length::DraftLength;
use crate::Result;
use crate::sampling::NextToken;

/// The lengths of the ending that a lookup tries to find again, the longest first.
const ENDINGS: [usize; 3] = [4, 3, 2];

pub(super) struct PromptLookup;

impl Drafter for PromptLookup {
    fn draft(&self, drafts: &mut [Draft], _context: &mut DraftContext) -> Result<()> {
        for draft in drafts {
            let found = draft.sampler.allowed_start(look_up(&draft.content.tokens, draft.max_len));
            draft.tokens.extend(found.iter().copied().map(NextToken::Known));
        }
        Ok(())
    }

    fn default_len(&self) -> usize {
        8
    }

    fn planned_len(&self, tokens: &[u32], length: &DraftLength) -> usize {
        look_up(tokens, length.worthwhile()).len()
    }

    /// A lookup costs so little that it is judged on every token, whether or not it was verified.
    fn observe_token(&self, tokens: &[u32], next: u32, length: &mut DraftLength) {
        if let [found] = look_up(tokens, 1) {
            length.note_draft_token(*found == next);
        }
    }

    /// The draft's tokens have been judged one by one already.
    fn observe_draft(&self, _drafted: usize, _accepted: usize, _length: &mut DraftLength) {}
}

/// Up to `count` tokens that followed the latest earlier occurrence of the end of `tokens`.
fn look_up(tokens: &[u32], count: usize) -> &[u32] {
    let after = |length: usize| {
        let ending = tokens.get(tokens.len().checked_sub(length)?..)?;
        let start =
            tokens[..tokens.len() - 1].windows(length).rposition(|window| window == ending)?;
        // A short match is weak evidence, and a rejected draft token costs time.
        let trusted = if length == ENDINGS[0] { count } else { count.min(length - 1) };
        Some(&tokens[start + length..tokens.len().min(start + length + trusted)])
    };
    ENDINGS.into_iter().find_map(after).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::look_up;

    #[test]
    fn a_lookup_prefers_the_longest_ending_and_then_the_latest() {
        assert_eq!(look_up(&[1, 2, 3, 4, 5, 6, 7, 3, 4, 9, 1, 2, 3, 4], 3), [5, 6, 7]);
        assert_eq!(look_up(&[3, 4, 5, 6, 3, 4, 9, 8, 3, 4], 3), [9]);
        assert!(look_up(&[1, 2, 3, 1], 3).is_empty() && look_up(&[1], 3).is_empty());
    }
}
