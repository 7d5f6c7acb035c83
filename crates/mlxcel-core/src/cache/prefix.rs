//! How much of a cached sequence a new prompt can start from.

use super::sequence::Sequence;

/// What stood at one position: a token's id, or for an image a hash of its content.
pub(crate) type Mark = u64;

/// The start that a prompt shares with a cached sequence.
#[derive(Clone, Copy, Default)]
pub(crate) struct Match {
    pub shared: usize,
    /// `shared` if the state can rewind to there, and 0 if not.
    pub usable: usize,
}

impl Sequence {
    /// `long_rope` says which of LongRoPE's tables the prompt needs.
    pub fn matches(&self, prompt: &[Mark], long_rope: bool) -> Match {
        if self.long_rope != long_rope {
            return Match::default();
        }
        // The last token is always read, since its logits were not kept.
        let reusable = &prompt[..prompt.len() - 1];
        let same = self.marks.iter().zip(reusable).take_while(|(a, b)| a == b).count();
        let split = self.both_ways.iter().find(|run| run.contains(&same));
        let shared = split.map_or(same, |run| run.start);
        Match { shared, usable: if self.can_rewind(shared) { shared } else { 0 } }
    }
}
