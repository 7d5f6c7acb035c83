//! Earlier answers, kept as a source of drafts for the requests that may share a cached prefix.

use std::collections::VecDeque;

use super::corpus::Corpus;
use crate::Digest;
use crate::cache::Content;

/// The most tokens of all answers together, which take about 10 MB with their index.
const MAX_TOKENS: usize = 1 << 17;
/// The history may hold one token for so many bytes of the prefix cache's budget.
const BYTES_PER_TOKEN: u64 = 1 << 10;
/// The history is forgotten a volume at a time, and a volume holds this share of it.
const VOLUME_DIVISOR: usize = 4;
const MAX_VOLUMES: usize = 256;
/// The prompt's last tokens are kept before an answer, so that the answer's start can be matched.
const LEAD_IN: usize = 2;
/// How many of its latest volumes a request looks in.
pub(super) const VOLUMES_SEARCHED: usize = 2;

pub(in crate::generate) struct History {
    /// The least recently written first.
    volumes: VecDeque<Volume>,
    max_tokens: usize,
}

/// Answers to requests with one adapter and one cache salt.
struct Volume {
    adapter: Option<Digest>,
    salt: Option<Digest>,
    answers: Corpus,
}

impl History {
    /// With no memory for a prefix cache, requests share nothing, so no answer is kept either.
    pub fn new(prefix_cache_bytes: u64) -> Self {
        let max_tokens = (prefix_cache_bytes / BYTES_PER_TOKEN).min(MAX_TOKENS as u64) as usize;
        Self { volumes: VecDeque::new(), max_tokens }
    }

    /// Keeps the answer that follows the first `prompt_len` tokens of `content`, or its end if it is
    /// longer than a volume.
    pub fn add(&mut self, content: &Content, prompt_len: usize) {
        let volume_len = self.max_tokens / VOLUME_DIVISOR;
        let start = prompt_len.max(content.tokens.len().saturating_sub(volume_len));
        let (context, answer) = content.tokens.split_at(start);
        if answer.len() < 2 {
            return;
        }
        let latest = self.volumes.iter().rposition(|volume| volume.serves(content));
        let open = latest.filter(|&at| self.volumes[at].answers.len() + answer.len() <= volume_len);
        let mut volume = open.and_then(|at| self.volumes.remove(at)).unwrap_or_else(|| Volume {
            adapter: content.adapter,
            salt: content.salt,
            answers: Corpus::default(),
        });
        volume.answers.add_text(&context[start.saturating_sub(LEAD_IN)..], answer);
        self.volumes.push_back(volume);
        while self.tokens() > self.max_tokens || self.volumes.len() > MAX_VOLUMES {
            self.volumes.pop_front();
        }
    }

    /// Forgets the answers that were generated with `adapter`, or all for `None`.
    pub fn forget(&mut self, adapter: Option<Digest>) {
        self.volumes.retain(|volume| adapter.is_some() && volume.adapter != adapter);
    }

    /// The answers that a sequence with `content` may draft from, the latest first.
    pub(super) fn answers_for(&self, content: &Content) -> [Option<&Corpus>; VOLUMES_SEARCHED] {
        let mut volumes = self.volumes.iter().rev().filter(|volume| volume.serves(content));
        std::array::from_fn(|_| volumes.next().map(|volume| &volume.answers))
    }

    fn tokens(&self) -> usize {
        self.volumes.iter().map(|volume| volume.answers.len()).sum()
    }
}

impl Volume {
    fn serves(&self, content: &Content) -> bool {
        (self.adapter, self.salt) == (content.adapter, content.salt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(first: u32, salt: Option<Digest>) -> Content {
        Content { tokens: Vec::from_iter(first..first + 50), salt, ..Content::default() }
    }

    fn knows(history: &History, content: &Content) -> bool {
        let corpora = history.answers_for(content).into_iter().flatten();
        corpora.into_iter().any(|corpus| corpus.find(&content.tokens[..20], None).is_some())
    }

    #[test]
    fn old_answers_give_way_to_new_ones_under_any_number_of_salts() {
        for salts in [1, 7, 1000] {
            let mut history = History::new(2000 * BYTES_PER_TOKEN);
            let salt = |number: u32| Some(blake3::hash(&(number % salts).to_le_bytes()).into());
            let answers = Vec::from_iter((0..1000).map(|number| answer(50 * number, salt(number))));
            for content in &answers {
                history.add(content, 10);
                assert!(history.tokens() <= 2000 && knows(&history, content), "{salts}");
            }
            assert!(!knows(&history, &answers[0]), "{salts}");
        }
    }

    #[test]
    fn a_prompt_is_not_kept() {
        let mut history = History::new(u64::MAX);
        history.add(&answer(0, None), 30);
        assert!(!knows(&history, &answer(0, None)));
    }
}
