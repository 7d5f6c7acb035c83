//! Tokens with an index, in which to find how an ending went on when it last occurred.

use foldhash::HashMap;

/// The lengths of ending that are indexed. A match is then followed back to its true length.
const ORDERS: [usize; 9] = [1, 2, 3, 4, 6, 8, 12, 20, 32];
/// The longest match that is told apart from longer ones.
pub(super) const MAX_MATCH: usize = 32;
/// How far past the place where a copy broke off it may resume, as it does after an edit.
const NEAR: usize = 48;
/// Stands for unknown text. No match reaches across it, and it is never drafted.
pub(super) const GAP: u32 = u32::MAX;

/// A lookup takes a few hash probes, however many tokens there are.
///
/// An ending that has occurred once is indexed only at its shortest such length. Its longer endings
/// are indexed when the shorter one occurs again, so most tokens take two or three entries.
#[derive(Default)]
pub(super) struct Corpus {
    tokens: Vec<u32>,
    /// By the hash of an ending.
    index: HashMap<u32, Occurrence>,
}

#[derive(Clone, Copy)]
struct Occurrence {
    /// The position of the token after the ending's latest occurrence.
    next: u32,
    support: Support,
}

/// What the earlier occurrences of an ending say about the token after it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Support {
    /// There is only one.
    Once,
    /// There are several, and the same token followed each.
    Unanimous,
    Disputed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Match {
    /// The token that followed the match, and its position in the corpus.
    pub token: u32,
    pub position: usize,
    pub len: usize,
    pub support: Support,
    /// Whether the match lies just past the cursor.
    pub is_near: bool,
}

impl Corpus {
    /// A corpus of `tokens`, which come after `context`. Only `tokens` can be drafted.
    pub fn after(context: &[u32], tokens: &[u32]) -> Self {
        let mut corpus = Self::default();
        corpus.index.reserve(2 * tokens.len());
        corpus.add_text(context, tokens);
        corpus
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Adds another text, as [`Self::after`] takes it.
    pub fn add_text(&mut self, context: &[u32], tokens: &[u32]) {
        self.tokens.push(GAP);
        self.tokens.extend(context);
        tokens.iter().for_each(|&token| self.push(token));
    }

    pub fn push(&mut self, token: u32) {
        let position = self.tokens.len();
        self.tokens.push(token);
        for (level, &order) in ORDERS.iter().enumerate() {
            let Some(key) = hash_of_ending(&self.tokens[..position], order) else { return };
            let new = Occurrence { next: position as u32, support: Support::Once };
            let entry = self.index.entry(key).or_insert(new);
            let earlier = *entry;
            if earlier.next == new.next {
                return;
            }
            let agrees = self.tokens[earlier.next as usize] == token;
            let support = match earlier.support {
                Support::Once | Support::Unanimous if agrees => Support::Unanimous,
                _ => Support::Disputed,
            };
            *entry = Occurrence { support, ..new };
            // The earlier occurrence can now be found only by a longer ending.
            if let (Support::Once, Some(&longer)) = (earlier.support, ORDERS.get(level + 1))
                && let Some(key) = hash_of_ending(&self.tokens[..earlier.next as usize], longer)
            {
                self.index.entry(key).or_insert(earlier);
            }
        }
    }

    /// The longest match with the end of `text`. Among equals, the first one past `cursor` wins, and
    /// otherwise the latest.
    pub fn find(&self, text: &[u32], cursor: Option<usize>) -> Option<Match> {
        let mut best = None;
        for order in ORDERS {
            let found = hash_of_ending(text, order).and_then(|key| self.index.get(&key));
            let Some(&Occurrence { next, support }) = found else { break };
            let found = self.match_at(next as usize, text, support, false);
            // Two endings can share a hash.
            if found.len >= order {
                best = Some(found);
            }
        }
        let best = best?;
        let mut near = cursor.into_iter().flat_map(|at| at..self.tokens.len().min(at + NEAR));
        let near = near.find(|&position| self.match_len(position, text) >= best.len);
        let best = near.map_or(best, |position| self.match_at(position, text, best.support, true));
        (best.token != GAP).then_some(best)
    }

    fn match_at(&self, position: usize, text: &[u32], support: Support, is_near: bool) -> Match {
        let len = self.match_len(position, text);
        Match { token: self.tokens[position], position, len, support, is_near }
    }

    fn match_len(&self, position: usize, text: &[u32]) -> usize {
        let pairs = self.tokens[..position].iter().rev().zip(text.iter().rev()).take(MAX_MATCH);
        pairs.take_while(|(a, b)| a == b).count()
    }
}

/// `None` if `text` does not end in `len` known tokens.
fn hash_of_ending(text: &[u32], len: usize) -> Option<u32> {
    let ending = text.get(text.len().checked_sub(len)?..)?;
    let mix = |hash: u64, &token: &u32| {
        (token != GAP).then(|| (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(MULTIPLIER))
    };
    ending.iter().try_fold(MULTIPLIER, mix).map(|hash| (hash >> 32) as u32)
}

/// 2⁶⁴ over the golden ratio, which spreads neighbouring ids far apart.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn next(corpus: &[u32], text: &[u32], cursor: Option<usize>) -> Option<(u32, usize)> {
        Corpus::after(&[], corpus).find(text, cursor).map(|found| (found.token, found.len))
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(next(&[1, 2, 3, 4, 5, 7, 3, 4, 9], &[1, 2, 3, 4], None), Some((5, 4)));
        assert_eq!(next(&[3, 4, 5, 6, 3, 4, 9], &[8, 3, 4], None), Some((9, 2)));
        assert_eq!(next(&[1, 2, 3], &[3], None), None);
    }

    #[test]
    fn a_copy_resumes_just_past_its_cursor() {
        assert_eq!(next(&[3, 5, 3, 6, 3, 7], &[3], Some(3)), Some((6, 1)));
    }

    #[test]
    fn a_gap_is_neither_drafted_nor_matched_across() {
        assert_eq!(next(&[2, 9, 1, 2, GAP, 3], &[1, 2], None), None);
        assert_eq!(next(&[1, GAP, 3, 4], &[1, 3], None), Some((4, 1)));
    }

    #[test]
    fn support_says_whether_the_occurrences_agree() {
        let support = |corpus: &[u32]| Corpus::after(&[], corpus).find(&[1], None).unwrap().support;
        assert_eq!(support(&[1, 2]), Support::Once);
        assert_eq!(support(&[1, 2, 1, 2]), Support::Unanimous);
        assert_eq!(support(&[1, 3, 1, 2, 1, 2]), Support::Disputed);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_index_finds_every_indexed_length_that_a_scan_does(
            tokens in prop::collection::vec(0..3_u32, 1..400),
            text in prop::collection::vec(0..3_u32, 1..40),
        ) {
            let scan = |at: usize| {
                tokens[..at].iter().rev().zip(text.iter().rev()).take_while(|(a, b)| a == b).count()
            };
            let longest = (0..tokens.len()).map(scan).max().unwrap();
            let indexed = ORDERS.into_iter().rfind(|&order| order <= longest).unwrap_or(0);
            let found = Corpus::after(&[], &tokens).find(&text, None);
            prop_assert!(found.map_or(0, |found| found.len) >= indexed);
            if let Some(Match { token, position, len, .. }) = found {
                // The corpus begins with a gap.
                prop_assert_eq!((token, len), (tokens[position - 1], scan(position - 1).min(MAX_MATCH)));
            }
        }
    }
}
