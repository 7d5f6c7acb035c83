//! Which token may come next in a window's output.

use std::sync::Arc;

use super::SpeechVocabulary;

/// An output is given up once this many tokens of text repeat a phrase. Half a minute of speech seldom
/// has as many in all.
const LOOP_TOKENS: usize = 160;
const LONGEST_PHRASE: usize = LOOP_TOKENS / 4;

/// Holds an output to its form: segments of text, each between two timestamps, with time never going back.
#[derive(Clone)]
pub struct TimestampRules {
    vocabulary: Arc<SpeechVocabulary>,
    output: Vec<u32>,
    text: Vec<u32>,
}

impl TimestampRules {
    /// The rules for an output that has not begun.
    pub fn new(vocabulary: &Arc<SpeechVocabulary>) -> Self {
        Self { vocabulary: vocabulary.clone(), output: Vec::new(), text: Vec::new() }
    }

    /// The first timestamp. Where all timestamps together are likelier than any other token, one comes next.
    pub fn first_timestamp(&self) -> u32 {
        self.vocabulary.first_timestamp
    }

    /// For each token, whether it may come next.
    pub fn allowed(&self) -> Vec<bool> {
        let SpeechVocabulary { size, ref suppressed, latest_start, .. } = *self.vocabulary;
        let (end, first) = (self.vocabulary.end as usize, self.first_timestamp() as usize);
        // The token before the timestamps would ask for an output without them.
        let untimed = first - 1;
        let is_timestamp = |token: &u32| *token as usize >= first;
        let latest = self.output.iter().copied().rfind(is_timestamp).unwrap_or(0) as usize;
        let (others, timestamps) = match &self.output[..] {
            [] => (0..0, first..size.min(first + latest_start as usize + 1)),
            // A segment has ended, so the output ends or the next segment starts.
            [.., text, last] if is_timestamp(last) && !is_timestamp(text) => {
                (end..untimed, latest..size)
            }
            [.., last] if is_timestamp(last) => (0..untimed, 0..0),
            _ => (0..untimed, latest + 1..size),
        };
        let mut allowed = vec![false; size];
        allowed[others].fill(true);
        allowed[timestamps].fill(true);
        let lists = if self.output.is_empty() { &suppressed[..] } else { &suppressed[..1] };
        for &token in lists.iter().flatten().filter(|&&token| token as usize != end) {
            allowed[token as usize] = false;
        }
        allowed
    }

    /// Takes the next token, and says whether the output is caught in a loop.
    pub fn accept(&mut self, token: u32) -> bool {
        self.output.push(token);
        self.text.extend((token < self.vocabulary.end).then_some(token));
        let Some(recent) = self.text.last_chunk::<LOOP_TOKENS>() else { return false };
        (1..=LONGEST_PHRASE).any(|phrase| recent[phrase..] == recent[..LOOP_TOKENS - phrase])
    }
}
