//! The tokens that a drafter's head scores.

use std::collections::BTreeSet;
use std::ops::Range;

/// The logit of a token that a drafter does not score. It is finite, so that there is still a draft
/// token if a grammar allows none of the scored ones.
pub(crate) const UNLIKELY: f32 = -1e4;

/// The list starts with a quarter of the vocabulary, within these bounds.
const FEWEST_COMMON: usize = 16_384;
const MOST_COMMON: usize = 32_768;
/// Added tokens end a vocabulary, but for the padding after them.
const LAST_IDS: usize = 2048;
/// How far back a sequence's own tokens are collected, so that the work does not grow with it.
const RECENT_TOKENS: usize = 2048;
/// The list must have held all but [`MOST_MISSES`] of a sequence's last tokens.
const TRIAL_TOKENS: usize = 48;
const MOST_MISSES: usize = 6;
/// Gathering a token's weights reads about as much as this many tokens in a range, since the CPU
/// kernels store tokens in tiles.
const GATHER_COST: usize = 16;

/// The tokens that a draft is likely to need. A small drafter spends much of its time on reading its
/// head, and so reads only their weights.
///
/// BPE numbers tokens by frequency, so the list has the lowest ids. It also has the highest, where
/// added tokens lie, and the recent tokens of the sequences themselves.
#[derive(Clone, Debug)]
pub struct Shortlist {
    /// The ids outside this range are all listed.
    pub(crate) rare: Range<u32>,
    /// The listed ids within `rare`, in order.
    pub(crate) recent: Vec<u32>,
}

impl Shortlist {
    /// The list for drafts that continue `sequences`. `None` if the whole vocabulary should be scored:
    /// it is small, or some sequence keeps using new rare tokens, as text in most languages does.
    pub(crate) fn new<'a>(
        vocab_size: usize,
        sequences: impl IntoIterator<Item = &'a [u32]>,
    ) -> Option<Self> {
        if vocab_size <= 2 * FEWEST_COMMON + LAST_IDS {
            return None;
        }
        let common = (vocab_size / 4).clamp(FEWEST_COMMON, MOST_COMMON);
        let rare = common as u32..(vocab_size - LAST_IDS) as u32;
        let mut recent = BTreeSet::new();
        for tokens in sequences {
            let tokens = &tokens[tokens.len().saturating_sub(RECENT_TOKENS)..];
            let (earlier, trial) = tokens.split_at(tokens.len().saturating_sub(TRIAL_TOKENS));
            let is_rare = |token: &u32| rare.contains(token);
            let mut own = BTreeSet::from_iter(earlier.iter().copied().filter(is_rare));
            let misses = trial.iter().filter(|token| is_rare(token) && own.insert(**token)).count();
            if misses > MOST_MISSES {
                return None;
            }
            recent.append(&mut own);
        }
        let saves_enough = recent.len() * GATHER_COST <= rare.len() / 2;
        saves_enough.then(|| Self { rare, recent: Vec::from_iter(recent) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QWEN: usize = 151_936;

    fn list(sequences: &[Vec<u32>]) -> Option<Shortlist> {
        Shortlist::new(QWEN, sequences.iter().map(Vec::as_slice))
    }

    #[test]
    fn a_list_has_the_common_the_added_and_each_sequences_own_tokens() {
        let list = list(&[vec![5, 90_000, 151_645, 40_000], vec![70_000, 90_000, 9]]).unwrap();
        assert_eq!(list.recent, [40_000, 70_000, 90_000]);
        assert!([0, 32_767, 151_643, 151_935].iter().all(|id| !list.rare.contains(id)));
    }

    #[test]
    fn a_small_vocabulary_is_left_whole() {
        assert!(Shortlist::new(32_768, [&[1, 2][..]]).is_none());
    }

    #[test]
    fn text_of_rare_tokens_gets_the_whole_vocabulary_while_they_are_new() {
        let (english, chinese) = (Vec::from_iter(100..600), Vec::from_iter(100_000..100_008));
        let turning = [&english[..], &chinese].concat();
        assert!(list(&[english.clone(), turning.clone()]).is_none());
        let quoting = [turning, english, chinese.clone()].concat();
        assert_eq!(list(&[quoting]).unwrap().recent, chinese);
    }

    #[test]
    fn a_list_that_would_save_little_is_not_made() {
        let of_batch = |size: u32| {
            let sequence = |index| (40_000 + 500 * index..).take(500).chain(0..100).collect();
            list(&Vec::from_iter((0..size).map(sequence)))
        };
        assert!(of_batch(4).is_some() && of_batch(8).is_none());
    }
}
